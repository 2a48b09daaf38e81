"""The first screen's answers: whether the rules helped, and what to run next."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ruleagent.backtest.verdict import HARMS, LISTS, Margin, earning_and_harming, rules_named, strongest
from ruleagent.core.errors import shell_quoted
from ruleagent.core.settings import FREE_TO_CHANGE, CheckOptions, LlmOptions, Settings
from ruleagent.report import Json
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.rules.signals.catalogue import is_stored

# MERGED Commands, or Python calls, on a run's own inputs.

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


_BY_HAND = ("current", "target_only", "recipe")
_RIVALS = dict.fromkeys(_BY_HAND, "weights set by hand") | {
    "current": "your current rules",
    "popular": "a list of popular items",
    "buy_again": "a buy-again list",
}
_SIDES, _NEW = ("items", "users"), "NEW"


@dataclass(frozen=True)
class Step:
    advice: str
    command: str | None = None


def headline(verdict: str, margins: Mapping[str, Margin]) -> str:
    if verdict == "inconclusive" and margins["plain"].low == margins["plain"].high == 0:
        return "No, it changed nothing."
    if verdict != "helped":
        return {"hurt": "No, it hurt.", "no_rules": "No rule was found."}.get(verdict, "Not clearly.")
    rivals = {name: margins[name] for name in _RIVALS if name in margins}
    ahead = {name: margin for name, margin in rivals.items() if margin.high < 0}
    level = {name: margin for name, margin in rivals.items() if margin.low <= 0}
    for words, among in (("but less", ahead), ("but not clearly more", level), ("and more", rivals)):
        if among:
            return f"Yes, {words} than {_RIVALS[strongest(among)]}."
    return "Yes."


def compared_first(verdict: str, margins: Mapping[str, Margin]) -> dict[str, str | None]:
    """The arms that the headline rests on, in the sentence's order, each with any part that it plays."""
    if verdict == "no_rules":
        ahead = [name for name, margin in margins.items() if margin.high < 0]
        return dict.fromkeys(sorted(ahead, key=lambda name: -margins[name].base))
    by_hand = {name: margins[name] for name in _BY_HAND if name in margins}
    first, best = strongest(margins), strongest(by_hand) if by_hand else None
    wanted = [first, "plain", best, "current"]
    wanted += [name for name in _RIVALS if name in margins and verdict == "helped" and margins[name].low <= 0]
    wanted += [
        name for name in LISTS if name in margins and margins[name].base > margins[best or "plain"].base
    ]
    if verdict == "inconclusive" and margins["plain"].low > 0:
        wanted.append("shuffled")
    parts = {best: "the best by hand", first: "the strongest alternative"}
    return {name: parts.get(name) for name in wanted if name is not None and name in margins}


def next_steps(
    summary: Json, rules: RuleSet, margins: Mapping[str, Margin], commands: Commands
) -> list[Step]:
    ahead = [name for name in _RIVALS if name in margins and margins[name].high < 0]
    if "current" in ahead:
        return [Step("Keep your current rules, which did better.")]
    step = _looking_further(summary, commands)
    if summary["verdict"] != "helped":
        return [replace(step, advice=f"Keep training as you do now. {step.advice}")]
    apply, *others = _using(rules, commands)
    as_they_are = replace(apply, advice="Or use the rules as they are:")
    if any(rule["standing"] == HARMS for rule in summary["rules"]):
        return [step, as_they_are]
    if ahead and summary["search"] is None:
        return [
            Step("Something simpler did better. Let the agent look for rules:", commands.discover(_NEW)),
            as_they_are,
        ]
    if ahead:
        return [replace(apply, advice="Something simpler did better. To use the rules all the same:")]
    return [apply, *others]


def _looking_further(summary: Json, commands: Commands) -> Step:
    standing = {rule["id"]: rule["standing"] for rule in summary["rules"] if rule["standing"]}
    earning, harming = earning_and_harming(standing)
    unsure, again = summary["verdict"] == "inconclusive", commands.check(commands.rules_found, _NEW)
    if 0 < len(harming) < len(standing):
        return Step(f"Take {rules_named(harming)} out, and check the rest, on newer rows if you can:", again)
    if unsure and 0 < len(earning) < len(standing):
        return Step(f"Keep only {rules_named(earning)}, and check again, on newer rows if you can:", again)
    if not summary["settings"]["target"]:
        advice = "To look further, write what a good interaction is in place of CONDITION:"
        return Step(advice, commands.discover(_NEW, target="CONDITION"))
    if unsure:
        return Step("When the log has grown, check these rules again:", again)
    if summary["search"] is None:
        return Step("To let the agent look for rules:", commands.discover(_NEW))
    return Step(
        "To test a rule that you believe in, write it in mine.yaml:", commands.check("mine.yaml", _NEW)
    )


def _using(found: RuleSet, commands: Commands) -> list[Step]:
    rules, log, sides = commands.rules_found, commands.inputs["log"], commands.only(_SIDES)
    if not found.rules:
        return [Step("Train on the run's cleaned log, with its column ra_weight.")]
    advice = "Weight this log, or a newer one, and train with its column ra_weight:"
    steps = [Step(advice, commands.written("apply", rules, log, **sides, out="weighted.parquet"))]
    tests = (test for condition in conditions_in(found.rules) for test in comparisons(condition))
    if any(is_stored(test.term) for test in tests):
        return steps
    query = commands.written("export", rules, dialect="duckdb", **{f"{side}_table": side for side in sides})
    return [*steps, Step("Or print the rules as a query:", query)]
