"""The public surface, as lines that a later release may add to but never lose.

To pin a release, run `python tests/surface.py > tests/releases/N/surface.txt` on it.
"""

import inspect
from enum import Enum
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from typer.main import get_command

import ruleagent
from ruleagent.cli.main import app

# A run has its attributes only once it is made.
_A_RUN = Path(__file__).parent / "saved_runs" / "1" / "reported"
# Their docstrings say that they are not constructed directly.
_HANDED_OUT = ("Run", "TrainingData")


def surface():
    return sorted({*_python_names(), *_commands()})


def _python_names():
    for name in ruleagent.__all__:
        value = getattr(ruleagent, name)
        yield name
        if inspect.isclass(value):
            yield from _members(name, value)
        elif inspect.isfunction(value):
            yield from _arguments(name, value)
    yield from (f"Run.{name}" for name in vars(ruleagent.load(_A_RUN)) if not name.startswith("_"))


def _members(name, kind):
    for base in kind.__mro__[1:]:
        if base.__name__ in ruleagent.__all__ or (base.__module__ == "builtins" and base is not object):
            yield f"{name} is a {base.__name__}"
    if issubclass(kind, Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        return
    fields = list(inspect.get_annotations(kind))
    if "__init__" in vars(kind) and issubclass(kind, Exception):
        fields += vars(kind("message"))
    if fields and name not in _HANDED_OUT:
        yield from _arguments(name, kind)
    inherited = {member for base in kind.__mro__[1:] for member in dir(base)} - set(fields)
    for member in {*fields, *vars(kind)} - inherited:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if callable(method := getattr(kind, member, None)):
                yield from _arguments(f"{name}.{member}", method)


def _arguments(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind is not each.VAR_KEYWORD]
    needed = [each.name for each in named if each.default is each.empty]
    yield f"{name}() needs only: {', '.join(needed)}".strip()
    for place, each in enumerate(parameters, 1):
        if each.kind is each.VAR_KEYWORD:
            (options,) = get_args(each.annotation)
            yield from (f"{name}({option}=)" for option in options.__annotations__)
            continue
        yield f"{name}({each.name}=)"
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name}() argument {place}: {each.name}"


def _commands():
    root = get_command(app)
    for words, command in {"": root, **root.commands}.items():
        start = f"$ ruleagent {words}".strip()
        needed = [
            each.metavar if _is_argument(each) else each.opts[0] for each in command.params if each.required
        ]
        yield f"{start} needs only: {' '.join(needed)}".strip()
        for option in (each for each in command.params if not _is_argument(each)):
            values = _values(get_type_hints(command.callback)[option.name])
            for flag in (*option.opts, *option.secondary_opts):
                yield from (f"{start} {flag} {value}".strip() for value in values)
                if option.multiple:
                    yield f"{start} {flag} repeats"


def _values(kind):
    """What may follow a flag."""
    if get_origin(kind) is Literal:
        return get_args(kind)
    if get_origin(kind):
        return _values(get_args(kind)[0])
    if issubclass(kind, Enum):
        return [member.value for member in kind]
    return [""] if kind is bool else [f"<{kind.__name__}>"]


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


if __name__ == "__main__":
    print(*surface(), sep="\n")  # noqa: T201
