"""The first screen's answers: whether the rules helped, and what to run next."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ruleagent.report.command import Commands
from ruleagent.verdict.decision import Margin, strongest
from ruleagent.verdict.standing import EARNS, HARMS, rules_named

_BY_HAND = ("current", "target_only", "recipe")
_SIDES = ("items", "users")


@dataclass(frozen=True)
class Step:
    advice: str
    command: str | None = None


def headline(verdict: str, margins: Mapping[str, Margin]) -> str:
    if verdict != "helped":
        return {"hurt": "No, it hurt.", "no_rules": "No rule was found."}.get(verdict, "Not clearly.")
    rivals = {name: margin for name, margin in margins.items() if name in (*_BY_HAND, "popular")}
    if not rivals:
        return "Yes."
    best = strongest(rivals)
    rival = {"current": "your current rules", "popular": "a list of popular items"}.get(
        best, "weights set by hand"
    )
    if rivals[best].high < 0:
        return f"Yes, but less than {rival}."
    if rivals[best].low <= 0:
        return f"Yes, but not clearly more than {rival}."
    return f"Yes, and more than {rival}."


def compared_first(verdict: str, margins: Mapping[str, Margin]) -> dict[str, bool]:
    """The arms that the headline rests on, and for each whether it is the best by hand."""
    if verdict == "no_rules":
        return {name: False for name, margin in margins.items() if margin.high < 0}
    by_hand = {name: margins[name] for name in _BY_HAND if name in margins}
    best = strongest(by_hand) if by_hand else None
    wanted = ["plain", best, "current"]
    if "popular" in margins and margins["popular"].base > margins[best or "plain"].base:
        wanted.append("popular")
    if verdict == "inconclusive" and margins["plain"].low > 0:
        wanted.append("shuffled")
    return {name: name == best for name in wanted if name is not None and name in margins}


def next_steps(summary: dict[str, Any], margins: Mapping[str, Margin], commands: Commands) -> list[Step]:
    if "current" in margins and margins["current"].high < 0:
        return [Step("Keep your current rules, which did better.")]
    if summary["verdict"] == "helped":
        return _using(summary, commands)
    step = _looking_further(summary, commands)
    return [replace(step, advice=f"Keep training as you do now. {step.advice}")]


def _looking_further(summary: dict[str, Any], commands: Commands) -> Step:
    standing = {rule["id"]: rule["standing"] for rule in summary["rules"] if rule["standing"]}
    earning, harming = ([name for name in standing if standing[name] == each] for each in (EARNS, HARMS))
    unsure, again = summary["verdict"] == "inconclusive", commands.check(commands.rules_found, "checked")
    if 0 < len(harming) < len(standing):
        return Step(f"Take {rules_named(harming)} out, and check the rest, on newer rows if you can:", again)
    if unsure and 0 < len(earning) < len(standing):
        return Step(f"Keep only {rules_named(earning)}, and check again, on newer rows if you can:", again)
    if not summary["settings"]["target"]:
        advice = "To look further, write what a good interaction is in place of CONDITION:"
        return Step(advice, commands.discover("with-target", target="CONDITION"))
    if unsure:
        return Step("When the log has grown, check these rules again:", again)
    if summary["search"] is None:
        return Step("Or let the agent look for rules:", commands.discover("found"))
    return Step(
        "To test a rule that you believe in, write it in mine.yaml:", commands.check("mine.yaml", "checked")
    )


def _using(summary: dict[str, Any], commands: Commands) -> list[Step]:
    rules, log, sides = commands.rules_found, commands.inputs["log"], commands.only(_SIDES)
    if not summary["rules"]:
        return [Step("Train on the run's cleaned log, with its column ra_weight.")]
    tables = {f"{side}_table": side for side in sides}
    return [
        Step(
            "Weight this log, or a newer one, and train with its column ra_weight:",
            commands.written("apply", rules, log, **sides, out="weighted.parquet"),
        ),
        Step("Or print the rules as a query:", commands.written("export", rules, dialect="duckdb", **tables)),
    ]
