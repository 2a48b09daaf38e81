"""The command, or the Python call, that repeats a run."""

import re
from collections.abc import Callable
from typing import Any

from ruleagent.core.errors import shell_quoted
from ruleagent.core.settings import FREE_TO_CHANGE, CheckOptions, LlmOptions, Settings

_NO_EFFECT = {*FREE_TO_CHANGE, "llm_cache", "examples"}


def command_of(request: dict[str, Any], summary: dict[str, Any], clean: Callable[[str], str]) -> str:
    """In `request`, an input is its path, or None for a frame or for rules that were an object."""
    settings, defaults = summary["settings"], Settings().model_dump(mode="json")
    if not settings.get("llm"):
        settings = {name: value for name, value in settings.items() if name not in LlmOptions.__annotations__}
    if (summary["search"] or {}).get("reasoner") == "mcp":
        # No command can repeat what an outside model did, but one can test its rules again.
        request = {"command": "check", "inputs": request["inputs"] | {"rules": "rules.yaml"}}
        settings = {name: value for name, value in settings.items() if name in CheckOptions.__annotations__}
    options = {
        name: value
        for name, value in settings.items()
        if name not in _NO_EFFECT and value != defaults.get(name)
    }
    options |= {name: clean(options[name]) for name in ("keep", "target") if name in options}
    name, inputs = request["command"], dict(request["inputs"])
    leading = {key: inputs.pop(key) for key in (("rules", "log") if name == "check" else ("log",))}
    own_model = settings["model"].startswith("own:")
    if own_model or None in (*leading.values(), *inputs.values()):
        words = [key if path is None else repr(path) for key, path in leading.items()]
        words += [f"{key}={key if path is None else repr(path)}" for key, path in inputs.items()]
        words += [
            f"{key}={key if key == 'model' and own_model else repr(value)}" for key, value in options.items()
        ]
        return f"ruleagent.{name}({', '.join(words)})"
    words = [f"./{path}" if path.startswith("-") else path for path in leading.values()]
    for key, values in (inputs | options | {"out": "repeated-run"}).items():
        for value in values if isinstance(values, list) else [values]:
            words += [f"--{key.replace('_', '-')}", *[str(value)] * (value is not True)]
    return " ".join(
        [
            "ruleagent",
            name,
            *(word if re.fullmatch(r"[\w./-]+", word) else shell_quoted(word) for word in words),
        ]
    )
