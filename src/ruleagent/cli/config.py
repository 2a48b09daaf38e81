"""Settings from a TOML file. Flags on the command line take precedence."""

import tomllib
from pathlib import Path
from typing import Any

import typer

from ruleagent.cli.terminal import errors_as_messages
from ruleagent.core.errors import InputError, suggest
from ruleagent.core.settings import Settings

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
