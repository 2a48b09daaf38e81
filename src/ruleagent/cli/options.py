"""Arguments and flags that commands share. Those that are settings are built from `Settings`."""

import tomllib
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from typer import Argument, Option, Typer

from ruleagent.cli.terminal import errors_as_messages
from ruleagent.core.errors import InputError, suggest
from ruleagent.core.settings import SIDE_TABLES, Settings

# MERGED Settings from a TOML file. Flags on the command line take precedence.

_TYPES = {name: field.annotation for name, field in Settings.model_fields.items()}
_FILES = ("out", "baseline", "valid", "test", "items", "users")
_PATHS = (*_FILES, *(name for name, kind in _TYPES.items() if kind == Path | None))
REPEATABLE = [name for name, kind in _TYPES.items() if kind == tuple[str, ...]]


def use_config(context: typer.Context, path: Path | None) -> None:
    """One file serves every command: each takes the keys that it has flags for."""
    if path is not None:
        with errors_as_messages():
            context.default_map = _read(path)


def _read(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.expanduser().read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the settings in {path} ({error}). Check the file.") from None
    known = sorted({*_TYPES, *_PATHS})
    values: dict[str, Any] = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        if name not in known:
            raise InputError(f"{path} has the unknown key {key!r}. {suggest(name, known)}")
        if name in values:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        each = value if name in REPEATABLE and isinstance(value, list) else [value]
        if _TYPES.get(name) is bool and isinstance(value, bool):
            values[name] = value
            continue
        if not all(type(one) in ((str,) if name in _PATHS else (str, int, float)) for one in each):
            raise InputError(f"{path} gives {key} the value {value!r}. Write it as it would follow --{key}.")
        # As text, values are checked just as flags are.
        if name in REPEATABLE:
            values[name] = list(map(str, each))
        else:
            values[name] = str(path.parent / Path(value).expanduser() if name in _PATHS else value)
    return values


Log = Annotated[
    str,
    Argument(metavar="LOG", help="A text table, Parquet, JSON or xlsx, or a folder or glob of parts."),
]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
RuleFile = Annotated[Path, Argument(metavar="RULES", help="A rule file.")]
Baseline = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="The weights that you use today, as a rule file. They become an arm of the verdict.",
        rich_help_panel="Measuring",
    ),
]
Valid = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Ready-made validation rows. The final model trains on them too.",
        rich_help_panel="Measuring",
    ),
]
Test = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Ready-made test rows, which nothing trains on. Without --valid, 1/8 of the log is validation.",
        rich_help_panel="Measuring",
    ),
]
Items = Annotated[
    str | None,
    Option(
        metavar="FILE", help="A row for each item. Rules may read its columns.", rich_help_panel=SIDE_TABLES
    ),
]
Users = Annotated[
    str | None,
    Option(
        metavar="FILE", help="A row for each user. Rules may read its columns.", rich_help_panel=SIDE_TABLES
    ),
]
Out = Annotated[Path, Option(metavar="DIR", help="The run folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run or file at --out.")]
Resume = Annotated[
    bool,
    Option(
        "--resume",
        help="Go on with a run that was stopped. With none, start afresh; a finished one is just reported.",
    ),
]
Config = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        callback=use_config,
        is_eager=True,
        help="Take defaults for flags from a TOML file. A key is the name of a flag that takes a value, "
        "other than --rules, and an unknown key is an error. Paths start from the file's folder.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]

Command = Callable[..., None]


def command(app: Typer, *shown: type | str, flags_of: Command | None = None) -> Callable[[Command], Command]:
    """Adds a command whose errors show as messages, with a flag for each setting that is `shown`.

    Pass `...Options` classes, or names. It also gets the keyword-only flags of `flags_of`, a function that
    several commands hand over to. All of these arrive in its `**` argument.
    """
    names = {name for each in shown for name in ([each] if isinstance(each, str) else each.__annotations__)}
    flags = [_flag(name) for name in Settings.model_fields if name in names]
    shared = signature(flags_of).parameters.values() if flags_of else ()

    def add(function: Command) -> Command:
        own = [each for each in signature(function).parameters.values() if each.kind != each.VAR_KEYWORD]
        own += [each for each in shared if each.kind == each.KEYWORD_ONLY]
        parameters = sorted([*flags, *own], key=lambda each: each.kind)
        guarded: Any = errors_as_messages()(function)
        guarded.__signature__ = Signature(parameters)
        guarded.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command()(guarded)
        return function

    return add


def _flag(name: str) -> Parameter:
    field: Any = Settings.model_fields[name]
    kind, default, shown = field.annotation, field.default, field.json_schema_extra
    if name in REPEATABLE:
        kind, default = list[str] | None, None
    elif name == "repeats":
        # Left out, it is what the rule file remembers.
        kind, default = bool | None, None
    elif get_origin(kind) is Union and len({*get_args(kind)} - {NoneType}) > 1:
        # Typer takes no union, such as a number or a word. As text, `Settings` checks it.
        kind = str | None
    option = Option(metavar=shown["metavar"], help=field.description, rich_help_panel=shown["group"])
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])
