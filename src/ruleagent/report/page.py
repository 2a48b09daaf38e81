"""Filling the report's template. Everything from the log, the rules or a model is escaped there."""

import base64
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ruleagent.abuse import listing
from ruleagent.backtest.decision import FELL_BACK, Margin
from ruleagent.backtest.standing import together
from ruleagent.core.settings import LlmOptions
from ruleagent.data.values import format_number, round_significant
from ruleagent.report import Json, answers, charts
from ruleagent.report.command import Commands, repeating
from ruleagent.report.examples import MOST_LISTED
from ruleagent.report.quoted_rows import for_reading
from ruleagent.report.redaction import Redactor, without_words
from ruleagent.report.rule_cards import cards_of
from ruleagent.report.wording import objective_flags, on_served, printable, window_dates, window_gain
from ruleagent.rules.amounts import Count
from ruleagent.rules.editing import OUTRANKED
from ruleagent.rules.schema import RuleSet

MOST_BYTES = 3_000_000
_ARMS = {
    "cleaned": "Cleaned",
    "plain": "Plain",
    "current": "Current rules",
    "target_only": "Target only",
    "recipe": "Recipe",
    "shuffled": "Shuffled weights",
    "popular": "Popular list",
    "buy_again": "Buy-again list",
    "served": "Served",
}
# Rules, rows, refused changes and actions of each kind that are shown, before any halving.
_MOST_SHOWN = 400
_CURVE_WIDTH, _CURVE_HEIGHT = 96, 28


@dataclass(frozen=True)
class Page:
    rules: RuleSet
    summary: Json
    actions: list[Json]
    evidence: Json

    def html(self, examples: bool) -> str:
        """Lists are cut shorter until the page is within its size."""
        context, most = self._context(None) if examples else self._for_sharing(), _MOST_SHOWN
        while len((page := _render(context, most)).encode()) >= MOST_BYTES and most > 1:
            most //= 2
        return page

    def _for_sharing(self) -> Json:
        redactor = Redactor.of(self.summary, self.evidence)
        rules = redactor.rules(self.rules, self.evidence.get("labels", {}))
        summary = redactor.summary(self.summary, rules, self.evidence.get("notes", []))
        evidence = redactor.evidence(self.evidence, self.rules, rules)
        return Page(rules, summary, list(map(without_words, self.actions)), evidence)._context(redactor)

    def _context(self, redactor: Redactor | None) -> Json:
        summary, evidence, examples = self.summary, self.evidence, redactor is None
        verdict, request = summary["verdict"], evidence["request"]
        cleans = verdict != "no_rules"
        margins = {key: Margin(**margin) for key, margin in summary["interval"].items()}
        commands = Commands.of(request, summary["settings"])
        cards = list(cards_of(self.rules, summary, evidence, redactor))
        standings = {card["id"]: card["standing"] for card in cards if card["margin"]}
        time_column = summary["data"]["columns"]["time"]
        return {
            "summary": summary,
            "evidence": evidence,
            "cleans": cleans,
            "headline": answers.headline(verdict, margins),
            "compared_first": answers.compared_first(verdict, margins),
            "next_steps": answers.next_steps(summary, self.rules, margins, commands),
            "arms": {
                key: name
                for key, name in _ARMS.items()
                if key in summary["test"] and (cleans or key != "cleaned")
            },
            "margins": margins,
            "fell_back": FELL_BACK if summary["data"]["split"].get("fell_back") else None,
            "windows": summary.get("windows", []),
            "objective": objective_flags(summary["settings"]),
            "served": on_served(summary),
            "one_gate": summary["format_version"] > 2,
            "gains": {kind: Margin(**gain) for kind, gain in summary.get("gain_by_kind", {}).items()},
            # Release 1 measured it on validation.
            "worth_on_test": "best_baseline" in summary,
            "rules": cards,
            "together": together(verdict, standings) if len(standings) > 1 else None,
            "paying_charts": self._paying_charts() if cleans else [],
            "actions": self.actions,
            "search_chart": self._search_chart() if self.actions else None,
            "accounts_headline": summary.get("accounts") and listing.headline(summary["accounts"]),
            "most_listed": MOST_LISTED,
            "refused": self._refused() if examples else [],
            "examples": for_reading(evidence["examples"], self.rules, time_column) if examples else None,
            "settings": {
                name: value
                for name, value in summary["settings"].items()
                if summary["llm"] or name not in LlmOptions.__optional_keys__
            },
            "notes": summary["notes"],
            "command": repeating(commands, request["command"], summary["search"]),
        }

    def _paying_charts(self) -> list[tuple[str, str]]:
        sides = {
            "items": "Item popularity (users for each item)",
            "users": "User activity (items for each user)",
        }
        top = max(1 - group["removed"] for side in sides for group in self.evidence[side]["groups"])
        return [
            (label, charts.mean_weight(self.evidence[side]["groups"], label, top))
            for side, label in sides.items()
        ]

    def _search_chart(self) -> str:
        scores = {step["step"]: step["validation"]["ndcg@20"] for step in self.actions if step["validation"]}
        kept = [step["step"] for step in self.actions if any(trial["kept"] for trial in step["trials"])]
        return charts.search(scores, kept, self.actions[-1]["step"])

    def _refused(self) -> list[Json]:
        """Each change at its latest trial: the closest first, and last those that only lost their turn."""
        latest = {
            trial["change"]: trial | {"step": step["step"]}
            for step in self.actions
            for trial in step["trials"]
        }

        def closeness(trial: Json) -> tuple[bool, bool, float]:
            effect = trial["confirmed"] or trial["tried"]
            return (
                trial["why"] != OUTRANKED,
                trial["confirmed"] is not None,
                effect["z"] if effect else -np.inf,
            )

        return sorted((trial for trial in latest.values() if not trial["kept"]), key=closeness, reverse=True)


def _render(context: Json, most: int) -> str:
    def text(value: object, length: int = 600) -> str:
        return printable(str(value), length)

    script = files("ruleagent.report").joinpath("templates", "search.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _environment().get_template("report.html")
    return template.render(context, most=most, text=text, script=script, script_hash=script_hash)


def _interval_places(margin: Margin, fitted: Iterable[Margin]) -> list[float]:
    """Of 0, its ends and itself, in percent of a bar that holds all of `fitted`. It may lie beyond."""

    def relative(each: Margin) -> list[float]:
        return [value / (each.base or 1) for value in (0, each.low, each.high, each.difference)]

    reach = [value for each in fitted for value in relative(each)]
    low, width = min(reach), np.ptp(reach) or 1
    return [round(4 + 92 * (value - low) / width, 1) for value in relative(margin)]


def _loss_line(losses: list[float], top: float) -> str:
    """The points of a line that fits beside a row."""
    across = np.linspace(1, _CURVE_WIDTH - 1, len(losses))
    down = (_CURVE_HEIGHT - 2) * (1 - np.array(losses) / max(top, 1e-9)) + 1
    return " ".join(f"{x:.0f},{y:.1f}" for x, y in zip(across, down, strict=True))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ruleagent.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats: dict[str, Callable[..., str]] = {
        "count": "{:,}".format,
        "counted": lambda count, noun: Count(noun).exactly(count),
        "metric": "{:.4f}".format,
        "number": "{:g}".format,
        "exact": format_number,
        "near": lambda value: format_number(round_significant(value, 5)),
        "weight": lambda weight: format_number(round_significant(weight, 3)),
        "share": lambda share: "under 0.1%" if 0 < share < 0.0005 else f"{share:.1%}",
        "gain": lambda margin: margin.shown[0],
        "interval": lambda margin: "{1} to {2}".format(*margin.shown),
        "spaced": lambda name: name.replace("_", " "),
    }
    environment.filters.update(formats)
    environment.globals.update(
        window_dates=window_dates,
        window_gain=window_gain,
        loss_line=_loss_line,
        interval_places=_interval_places,
    )
    return environment
