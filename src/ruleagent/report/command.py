"""Commands, or Python calls, on a run's own inputs."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ruleagent.core.errors import shell_quoted
from ruleagent.core.settings import FREE_TO_CHANGE, CheckOptions, LlmOptions, Settings

_NO_EFFECT = {*FREE_TO_CHANGE, "llm_cache", "examples"}


@dataclass(frozen=True)
class Variable:
    """Something that was passed as an object, which only Python can do."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Commands:
    # The paths of the inputs, and the settings that differ from the defaults.
    inputs: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, request: dict[str, Any], settings: dict[str, Any]) -> "Commands":
        """In `request`, an input is its path, or None for a frame or for rules that were an object."""
        defaults = Settings().model_dump(mode="json")
        idle = _NO_EFFECT.union(() if settings.get("llm") else LlmOptions.__annotations__)
        options = {
            name: value
            for name, value in settings.items()
            if name not in idle and value != defaults.get(name)
        }
        if settings["model"].startswith("own:"):
            options["model"] = Variable("model")
        return cls(
            {name: Variable(name) if path is None else path for name, path in request["inputs"].items()},
            options,
        )

    @property
    def in_python(self) -> bool:
        return any(isinstance(each, Variable) for each in (self.inputs | self.options).values())

    @property
    def rules_found(self) -> str | Variable:
        return Variable("run.rules") if self.in_python else "RUN/rules.yaml"

    def only(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in (self.inputs | self.options).items() if name in names}

    def discover(self, out: str, **changes: Any) -> str:
        named = self.only({*self.inputs, *self.options} - {"log", "rules"})
        return self.written("discover", self.inputs["log"], **named | changes, out=out)

    def check(self, rules: str | Variable, out: str) -> str:
        in_the_file = ("target", "keep", "derive") if rules == self.rules_found else ()
        named = self.only({*self.inputs, *CheckOptions.__annotations__} - {"log", "rules", *in_the_file})
        return self.written("check", rules, self.inputs["log"], **named, out=out)

    def written(self, name: str, /, *leading: Any, **named: Any) -> str:
        if self.in_python:
            words = [*map(repr, leading), *(f"{key}={value!r}" for key, value in named.items())]
            return f"ruleagent.{name}({', '.join(words)})"
        words = [f"./{path}" if path.startswith("-") else path for path in leading]
        for key, values in named.items():
            for value in values if isinstance(values, list) else [values]:
                words += [f"--{key.replace('_', '-')}", *[str(value)] * (value is not True)]
        quoted = (word if re.fullmatch(r"[\w./-]+", word) else shell_quoted(word) for word in words)
        return " ".join(["ruleagent", name, *quoted])


def repeating(commands: Commands, command: str, search: dict[str, Any] | None) -> str:
    # No command can repeat what an outside model did, but one can test its rules again.
    if search and search.get("reasoner") == "mcp":
        return commands.check("rules.yaml", "repeated-run")
    if command == "check":
        return commands.check(commands.inputs["rules"], "repeated-run")
    return commands.discover("repeated-run", **commands.only({"rules"}))
