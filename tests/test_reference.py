"""The generated reference: it is current, and it leaves out nothing that is public."""

import inspect
import re
from enum import Enum
from typing import get_args

import griffe
import pytest
from make_reference import PAGE, Reference, UndescribedError
from typer.main import get_command

import ruleagent
from helpers import ROOT
from ruleagent.cli.main import app


@pytest.fixture(scope="module", autouse=True)
def parse_the_source_once():
    package = griffe.load("ruleagent", search_paths=[ROOT / "src"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(griffe, "load", lambda *_, **__: package)
        yield


@pytest.fixture(scope="module")
def sections():
    parts = re.split(r"(?m)^#+ `?(.*?)`?\n", PAGE.read_text("utf-8"))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == str(Reference()), "Run `make reference`."


def test_every_flag_is_named_under_its_command_and_described(sections):
    shared = "".join(text for heading, text in sections.items() if heading.startswith("Options: "))
    for name, command in get_command(app).commands.items():
        section = sections[f"ruleagent {name}"]
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        for flag in (flag for option in options for flag in (*option.opts, *option.secondary_opts)):
            # A switch is named by one of its spellings.
            assert flag.removeprefix("--no").lstrip("-") in section, (name, flag)
            assert re.search(rf"(?m)^\| `[^`]*{flag}[ ,`].*\w.* \|$", section + shared), (name, flag)


def argument_names(function):
    """With the keys of its `**options`."""
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            yield from get_args(parameter.annotation)[0].__annotations__
        elif parameter.name != "self":
            yield parameter.name


def member_names(kind):
    """A class's public fields, attributes and methods, without those that it inherits."""
    if issubclass(kind, Enum):
        return set(kind.__members__)
    fields = set(inspect.get_annotations(kind))
    # These have some of their attributes only once they are made.
    if issubclass(kind, Exception):
        fields |= set(vars(kind("message")))
    if kind is ruleagent.Run:
        fields |= set(vars(ruleagent.load(ROOT / "tests" / "saved_runs" / "1" / "reported")))
    inherited = {member for base in kind.__mro__[1:] for member in dir(base)}
    return {name for name in fields | (set(vars(kind)) - inherited) if not name.startswith("_")}


def test_every_public_name_member_and_argument_is_in_its_own_section(sections):
    assert "`__version__`" in sections["Functions"]
    public = {name: getattr(ruleagent, name) for name in ruleagent.__all__ if name != "__version__"}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    for name in public.keys() - functions:
        section = sections[name]
        for member in member_names(public[name]):
            if callable(method := getattr(public[name], member, None)):
                functions[f"{name}.{member}"] = method
            else:
                assert f"| `{member}` |" in section, (name, member)
    for name, function in functions.items():
        section = sections[name]
        for argument in argument_names(function):
            assert re.search(rf"\b{argument}\b", section), (name, argument)


def test_no_word_of_a_docstring_is_lost_in_parsing(sections):
    for name in set(ruleagent.__all__) & set(sections):
        docstring = inspect.getdoc(getattr(ruleagent, name))
        # These are said once for all functions.
        own = re.sub(r"(?m)^(Args|Attributes):|^    (progress|\*\*options): .*(\n {8}.*)*", "", docstring)
        assert set(re.findall(r"\w+", own)) <= set(re.findall(r"\w+", sections[name])), name


def test_a_command_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr(app.registered_commands[0].callback, "__doc__", None)
    with pytest.raises(UndescribedError, match="ruleagent demo has no description"):
        str(Reference())


def test_an_argument_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr("ruleagent.load", lambda path, lazily=False: None)
    with pytest.raises(UndescribedError, match=r"load\(lazily\) has no description"):
        str(Reference())
