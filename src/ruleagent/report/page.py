"""Filling the report's template. Everything from the log, the rules or a model is escaped there."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
import pyarrow as pa
from jinja2 import Environment, PackageLoader, StrictUndefined

from ruleagent.auditing import listing
from ruleagent.backtest.verdict import FELL_BACK, Margin, together
from ruleagent.core.settings import LlmOptions
from ruleagent.logs.dates import ANY_ORDER
from ruleagent.logs.times import LEAST_EPOCH, as_iso, tally, to_microseconds, unit_of
from ruleagent.logs.values import format_number, round_significant
from ruleagent.report import Json, answers, charts, pictures
from ruleagent.report.answers import Commands, repeating
from ruleagent.report.evidence import MOST_LISTED
from ruleagent.report.redaction import Redactor, without_words
from ruleagent.report.wording import objective_flags, on_served, printable, window_dates, window_gain
from ruleagent.rules.amounts import Count
from ruleagent.rules.editing import OUTRANKED
from ruleagent.rules.labels import Vocabulary, label_of
from ruleagent.rules.reasons import heading
from ruleagent.rules.schema import Rule, RuleSet, paths, term_of

# MERGED Example rows as the page shows them: with dates, and with the rule that decided each.


def for_reading(examples: Json, rules: RuleSet, time_column: str | None) -> Json:
    names = examples["columns"]
    place = names.index(time_column) if time_column in names else None
    every = [*examples["lowest"], *(row for rows in examples["of_rules"].values() for row in rows)]
    unit = rules.columns.time_unit if rules.columns else None
    dates = {} if place is None else _dates([row["cells"][place] for row in every], unit)
    # The longest first, as one ID may begin another.
    ids = sorted((rule.id for rule in rules.walk()), key=len, reverse=True)

    def shown(row: Json) -> Json:
        cells = [dates.get(cell, cell) if at == place else cell for at, cell in enumerate(row["cells"])]
        deciding = (each for each in ids if row["reason"].startswith((f"Rule {each} ", f"Rule {each}:")))
        return row | {"cells": cells, "rule": next(deciding, "")}

    return examples | {
        "time_place": place,
        "lowest": list(map(shown, examples["lowest"])),
        "of_rules": {name: list(map(shown, rows)) for name, rows in examples["of_rules"].items()},
    }


def _dates(cells: list[str], unit: str | None) -> dict[str, str]:
    """For times that are written as numbers, and are more than a count."""
    array = pa.array([cell or None for cell in cells], pa.large_string())
    if (forms := tally(array))["written"]:
        return {}
    times, _ = to_microseconds(array, unit or unit_of(forms), ANY_ORDER, str)
    dated = np.flatnonzero(times >= LEAST_EPOCH * 1e6)
    return {cells[row]: as_iso(times[row]).replace("T", " ").replace("Z", " UTC") for row in dated}


# MERGED What the page says and shows of each rule.


def cards_of(rules: RuleSet, summary: Json, evidence: Json, redactor: Redactor | None) -> Iterator[Json]:
    data = summary["data"]
    for path, measured in zip(paths(rules.rules), summary["rules"], strict=True):
        rule, detail, term = path[-1], evidence["rules"].get(path[-1].id), term_of(path[-1])
        band, worth = evidence.get("bands", {}).get(rule.id), measured["worth"] or {}
        # The points of a curve on a private column are its values.
        follows = term is not None and not (redactor and redactor.hides(term))
        shown = []
        if detail is not None:
            rows = data["rows"] - data["skipped_rows"]
            shown = [pictures.of_curve(path, detail["along_curve"], band)] if follows else []
            shown += pictures.of_condition(
                path, detail["distributions"], band, measured["share_of_rows"], rows
            )
        yield measured | {
            "label": rule.label or label_of(path, Vocabulary()),
            "depth": len(path) - 1,
            "parent": path[-2].id if len(path) > 1 else None,
            "heading": heading(rule),
            "why": "" if redactor else rule.why or _in_other_words(path),
            "kind": rule.kind,
            "by": rule.by,
            "follows": follows,
            **{key: getattr(rule, key) for key in ("curve", "half_life", "floor")},
            "percentiles": rule.found.percentiles if rule.found else {},
            "margin": Margin(**worth["margin"]) if "margin" in worth else None,
            "folds": band["folds"] if band and not rule.half_life else None,
            "pictures": shown,
            **{key: (detail or {}).get(key) for key in ("overlaps", "mean_factor", "share_changed")},
        }


def _in_other_words(path: tuple[Rule, ...]) -> str:
    """A label that someone wrote need not say what the rule does."""
    rule, words = path[-1], label_of(path, Vocabulary())
    return f"{words}." if rule.label not in ("", words) and (rule.by or rule.weight is not None) else ""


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
