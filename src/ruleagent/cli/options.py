"""Declaring a command's arguments and flags, and reading their defaults from a `--config` file."""

import tomllib
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Union, get_args, get_origin

from typer import Argument, Context, Option, Typer

from ruleagent.cli.terminal import errors_as_messages
from ruleagent.core.errors import InputError, suggest
from ruleagent.core.settings import Settings

# As an option's default: it has none, and must be given.
REQUIRED = Parameter.empty
_TYPES = {name: field.annotation for name, field in Settings.model_fields.items()}
_FILES = ("out", "baseline", "valid", "test", "items", "users")
_PATHS = (*_FILES, *(name for name, kind in _TYPES.items() if kind == Path | None))
_REPEATABLE = [name for name, kind in _TYPES.items() if kind == tuple[str, ...]]

_Command = Callable[..., None]


def command(app: Typer, *declared: Parameter | str | type) -> Callable[[_Command], None]:
    """A decorator that adds a function to `app` as a command, with its errors shown as one-line messages.

    `declared` lists the command's arguments and flags, in the order of `--help`. The name of a setting stands
    for its flag, and an `...Options` class for the flags of all its settings. The function always gets the
    values that it names. Its `**` argument gets the others only if the user gave them, so that an API
    function can apply its own defaults, or those that a rule file remembers.
    """
    parameters = [Parameter("context", Parameter.KEYWORD_ONLY, annotation=Context)]
    for entry in declared:
        if isinstance(entry, type):
            parameters += [_setting_flag(name) for name in _TYPES if name in entry.__annotations__]
        else:
            parameters.append(_setting_flag(entry) if isinstance(entry, str) else entry)

    def register(function: _Command) -> None:
        @wraps(function)
        def run(context: Any, config: None = None, **values: Any) -> None:
            given = [name for name in values if context.get_parameter_source(name).name != "DEFAULT"]
            passed = {*given, *signature(function).parameters}
            with errors_as_messages():
                function(**{name: value for name, value in values.items() if name in passed})

        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command()(run)

    return register


def argument(name: str, metavar: str, text: str, kind: Any = str) -> Parameter:
    """Declares a required positional argument, with `text` as its help."""
    annotation = Annotated[kind, Argument(metavar=metavar, help=text)]
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation)


def option(
    flag: str, metavar: str | None, text: str, kind: Any = str, default: Any = None, group: str | None = None
) -> Parameter:
    """Declares a flag such as `--as-of`, whose value arrives as `as_of`. `group` heads it in `--help`."""
    # Further spellings may follow the first, as in `--quiet -q` and `--repeats/--no-repeats`.
    name = flag.split()[0].partition("/")[0].lstrip("-").replace("-", "_")
    annotation = Annotated[kind, Option(*flag.split(), metavar=metavar, help=text, rich_help_panel=group)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def switch(flag: str, text: str, group: str | None = None) -> Parameter:
    """Declares a flag that takes no value, and is off by default."""
    return option(flag, None, text, bool, False, group)


def _setting_flag(name: str) -> Parameter:
    """Declares the flag for a field of `Settings`, with that field's type, default and help."""
    field: Any = Settings.model_fields[name]
    kind, default, shown = field.annotation, field.default, field.json_schema_extra
    if name in _REPEATABLE:
        kind, default = list[str], None
    elif get_origin(kind) is Union and len({*get_args(kind)} - {NoneType}) > 1:
        # Typer takes no union, such as a number or a word. As text, `Settings` checks it.
        kind = str
    words = name.replace("_", "-")
    flag = f"--{words}/--no-{words}" if kind is bool else f"--{words}"
    return option(flag, shown["metavar"], field.description, kind, default, shown["group"])


def config_option(text: str) -> Parameter:
    """Declares `--config`, which is read first and gives the other flags their defaults."""
    annotation = Annotated[Path, Option(metavar="FILE", help=text, callback=_load_config, is_eager=True)]
    return Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _load_config(context: Context, path: Path | None) -> None:
    """Takes the defaults of a command's flags from a TOML file. Keys that it has no flag for are ignored."""
    if path is not None:
        with errors_as_messages():
            context.default_map = _read_config(path)


def _read_config(path: Path) -> dict[str, Any]:
    """A TOML file's values by the names of their flags, with paths taken from the file's own folder."""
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
        parts = value if name in _REPEATABLE and isinstance(value, list) else [value]
        if _TYPES.get(name) is bool and isinstance(value, bool):
            values[name] = value
        elif not all(type(part) in ((str,) if name in _PATHS else (str, int, float)) for part in parts):
            raise InputError(f"{path} gives {key} the value {value!r}. Write it as it would follow --{key}.")
        # As text, values are checked just as flags are.
        elif name in _REPEATABLE:
            values[name] = list(map(str, parts))
        else:
            values[name] = str(path.parent / Path(value).expanduser() if name in _PATHS else value)
    return values
