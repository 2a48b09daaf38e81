"""What to do after a run, with the commands that do it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ruleagent.backtest.verdict import HARMS, Margin, earning_and_harming, list_rule_ids
from ruleagent.core.errors import shell_quoted
from ruleagent.core.settings import RESULT_NEUTRAL_SETTINGS, CheckOptions, LlmOptions, Settings
from ruleagent.report import Json
from ruleagent.report.story import RIVALS
from ruleagent.rules.conditions import terms_in
from ruleagent.rules.schema import RuleSet, terms_read
from ruleagent.rules.signals.catalogue import is_stored

# Settings that do not change a run's result, and so are left out of commands.
_NO_EFFECT = {*RESULT_NEUTRAL_SETTINGS, "llm_cache", "examples"}
_SIDES, _NEW = ("items", "users"), "NEW"


@dataclass(frozen=True)
class _Variable:
    """The name of a Python variable in a suggested call, for an input that was an object, not a path."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Commands:
    """Writes shell commands, or Python calls, on a run's own inputs and settings."""

    # The paths of the inputs, and the settings that differ from the defaults.
    inputs: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, request: dict[str, Any], settings: dict[str, Any]) -> "Commands":
        """Builds it from a stored run. In `request`, an input is its path, or None if it was an object."""
        defaults = Settings().model_dump(mode="json")
        idle = _NO_EFFECT.union(() if settings["llm"] else LlmOptions.__annotations__)
        options = {
            name: value
            for name, value in settings.items()
            if name not in idle and value not in (None, defaults.get(name))
        }
        if settings["model"].startswith("own:"):
            options["model"] = _Variable("model")
        inputs = {name: _Variable(name) if path is None else path for name, path in request["inputs"].items()}
        return cls(inputs, options)

    @property
    def in_python(self) -> bool:
        """Whether some argument was an object, so that only a Python call can pass it."""
        return any(isinstance(value, _Variable) for value in (self.inputs | self.options).values())

    @property
    def own_rules(self) -> str | _Variable:
        """How a command refers to the run's own rules."""
        return _Variable("run.rules") if self.in_python else "RUN/rules.yaml"

    def arguments_named(self, names: Collection[str]) -> dict[str, Any]:
        """Those of the run's inputs and options that have these names."""
        return {name: value for name, value in (self.inputs | self.options).items() if name in names}

    def discover(self, out: str, **changes: Any) -> str:
        """The `discover` command on the run's inputs and options, with any changes."""
        named = self.arguments_named({*self.inputs, *self.options} - {"log", "rules"})
        return self.format_call("discover", self.inputs["log"], **named | changes, out=out)

    def check(self, rules: str | _Variable, out: str) -> str:
        """The `check` command for these rules, on the run's inputs and options."""
        in_the_file = ("target", "keep", "derive") if rules == self.own_rules else ()
        named = self.arguments_named(
            {*self.inputs, *CheckOptions.__annotations__} - {"log", "rules", *in_the_file}
        )
        return self.format_call("check", rules, self.inputs["log"], **named, out=out)

    def format_call(self, name: str, /, *leading: Any, **named: Any) -> str:
        """A shell command with these arguments or, if `in_python`, a Python call."""
        if self.in_python:
            words = [*map(repr, leading), *(f"{key}={value!r}" for key, value in named.items())]
            return f"ruleagent.{name}({', '.join(words)})"
        words = [f"./{path}" if path.startswith("-") else path for path in leading]
        for key, values in named.items():
            for value in values if isinstance(values, list) else [values]:
                words += [f"--{key.replace('_', '-')}", *[str(value)] * (value is not True)]
        quoted = (word if re.fullmatch(r"[\w./-]+", word) else shell_quoted(word) for word in words)
        return " ".join(["ruleagent", name, *quoted])

    def repeat(self, command: str, search: Json | None) -> str:
        """The command that repeats the run. An MCP client's search cannot be, so its rules are checked."""
        if search and search["reasoner"] == "mcp":
            return self.check("rules.yaml", "repeated-run")
        if command == "check":
            return self.check(self.inputs["rules"], "repeated-run")
        return self.discover("repeated-run", **self.arguments_named({"rules"}))


@dataclass(frozen=True)
class NextStep:
    """A piece of advice on what to do after a run, with the command that does it."""

    advice: str
    command: str | None = None
    note: str = ""


def next_steps(
    summary: Json, rules: RuleSet, margins: Mapping[str, Margin], commands: Commands
) -> list[NextStep]:
    """What the report advises the user to do next, given the verdict."""
    ahead = [name for name in RIVALS if name in margins and margins[name].high < 0]
    if "current" in ahead:
        return [NextStep("Keep your current rules, which did better.")]
    step = _step_to_look_further(summary, commands)
    if summary["verdict"] != "helped":
        return [replace(step, advice=f"Keep training as you do now. {step.advice}")]
    apply, *others = _steps_to_use_rules(rules, commands)
    as_they_are = replace(apply, advice="Or use the rules as they are.")
    if any(rule["standing"] == HARMS for rule in summary["rules"]):
        return [step, as_they_are]
    if ahead and summary["search"] is None:
        advice = "Something simpler did better. Let the agent look for rules."
        return [NextStep(advice, commands.discover(_NEW)), as_they_are]
    if ahead:
        return [replace(apply, advice="Something simpler did better. You can use the rules all the same.")]
    return [apply, *others]


def _step_to_look_further(summary: Json, commands: Commands) -> NextStep:
    """The best way to improve on this run: prune its rules, set a target, wait for data, or search."""
    standing = {rule["id"]: rule["standing"] for rule in summary["rules"] if rule["standing"]}
    earning, harming = earning_and_harming(standing)
    unsure, again = summary["verdict"] == "inconclusive", commands.check(commands.own_rules, _NEW)
    if 0 < len(harming) < len(standing):
        return NextStep(
            f"Take {list_rule_ids(harming)} out, and check the rest, on newer rows if you can.", again
        )
    if unsure and 0 < len(earning) < len(standing):
        return NextStep(
            f"Keep only {list_rule_ids(earning)}, and check again, on newer rows if you can.", again
        )
    if not summary["settings"]["target"]:
        advice = "To look further, say what a good interaction is."
        return NextStep(
            advice, commands.discover(_NEW, target="CONDITION"), "Write it in place of CONDITION."
        )
    if unsure:
        return NextStep("When the log has grown, check these rules again.", again)
    if summary["search"] is None:
        return NextStep("Let the agent look for rules.", commands.discover(_NEW))
    advice = "To test a rule that you believe in, write it in mine.yaml."
    return NextStep(advice, commands.check("mine.yaml", _NEW))


def _steps_to_use_rules(found: RuleSet, commands: Commands) -> list[NextStep]:
    """How to train with the rules: `apply` them, or `export` a query if they read no stored signal."""
    rules, log, sides = commands.own_rules, commands.inputs["log"], commands.arguments_named(_SIDES)
    if not found.rules:
        return [NextStep("Train on the run's cleaned log, with its column ra_weight.")]
    apply = commands.format_call("apply", rules, log, **sides, out="weighted.parquet")
    advice = "Weight this log, or a newer one, and train with the weights."
    steps = [NextStep(advice, apply, "They are in the column ra_weight.")]
    if any(map(is_stored, [*terms_in(rule.condition for rule in found.drop), *terms_read(found.rules)])):
        return steps
    query = commands.format_call(
        "export", rules, dialect="duckdb", **{f"{side}_table": side for side in sides}
    )
    return [*steps, NextStep("Or run the rules as a query in your warehouse.", query)]
