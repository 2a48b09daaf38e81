"""Filling the report's template. Everything from the log, the rules or a model is escaped there."""

import base64
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ruleagent.abuse.listing import headline
from ruleagent.core.settings import LlmOptions
from ruleagent.data.values import format_number, round_significant
from ruleagent.report import charts
from ruleagent.report.command import command_of
from ruleagent.report.distributions import only_tested
from ruleagent.report.evidence import Json, shortened
from ruleagent.report.redaction import IdRemover, without_cells
from ruleagent.rules.editing import OUTRANKED
from ruleagent.rules.labels import Vocabulary, label_of
from ruleagent.rules.reasons import heading
from ruleagent.rules.schema import Rule, RuleSet, paths, term_of
from ruleagent.signals.catalogue import meaning
from ruleagent.verdict.decision import Margin

MOST_BYTES = 3_000_000
_ARMS = {
    "plain": "Plain",
    "popular": "Popular list",
    "shuffled": "Shuffled weights",
    "target_only": "Target only",
    "recipe": "Recipe",
    "current": "Current rules",
    "cleaned": "Cleaned",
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
        start = self.evidence["request"].get("start")
        remover = None
        if not examples:
            data = self.summary["data"]
            title = data.get("side_tables", {}).get("items", {}).get("title")
            remover = IdRemover(self.rules, data["columns"], start and RuleSet.from_yaml(start), title)
        context, most, clean = self._context(remover), _MOST_SHOWN, remover or str
        while len((page := _render(context, most, clean)).encode()) >= MOST_BYTES and most > 1:
            most //= 2
        return page

    def _context(self, remover: IdRemover | None) -> Json:
        summary, evidence, examples = self.summary, self.evidence, remover is None
        cleans = summary["verdict"] != "no_rules"
        arms = {
            key: name
            for key, name in _ARMS.items()
            if key in summary["test"] and (cleans or key != "cleaned")
        }
        return {
            "summary": summary,
            "evidence": evidence,
            "cleans": cleans,
            "arms": arms,
            "arms_chart": self._arms_chart(arms) if len(arms) > 1 else None,
            "margins": {key: Margin(**margin) for key, margin in summary["interval"].items()},
            "best": summary.get("best_baseline", {}).get("arm"),
            "gains": {kind: Margin(**gain) for kind, gain in summary.get("gain_by_kind", {}).items()},
            "multiplies": self.rules.format_version > 1,
            # Release 1 measured it on validation.
            "worth_on_test": "best_baseline" in summary,
            "rules": list(self._rules(remover)),
            "paying_charts": self._paying_charts() if cleans else [],
            "actions": self.actions,
            "search_chart": self._search_chart() if self.actions else None,
            "accounts_headline": summary.get("accounts") and headline(summary["accounts"]),
            "refused": self._refused(),
            "examples": evidence["examples"] if examples else None,
            "settings": {
                name: value
                for name, value in summary["settings"].items()
                if summary["llm"] or name not in LlmOptions.__optional_keys__
            },
            "notes": [note if examples else without_cells(note) for note in summary["notes"]],
            "command": command_of(evidence["request"], summary, remover or str),
        }

    def _arms_chart(self, arms: dict[str, str]) -> str:
        plain, results = self.summary["test"]["plain"]["ndcg@20"], {}
        for key, name in arms.items():
            low, high = self.evidence["arms"][key]["over_plain"]
            results[name] = (self.summary["test"][key]["ndcg@20"], plain + low, plain + high)
        return charts.arms(results)

    def _rules(self, remover: IdRemover | None) -> Iterator[Json]:
        prose = remover.from_prose if remover else str
        for path, measured in zip(paths(self.rules.rules), self.summary["rules"], strict=True):
            rule, detail = path[-1], self.evidence["rules"].get(path[-1].id, {})
            spreads = detail.get("distributions", [])
            spreads = list(map(only_tested, spreads)) if remover else spreads
            yield measured | {
                "label": prose(rule.label),
                "depth": len(path) - 1,
                "parent": path[-2].id if len(path) > 1 else None,
                "heading": heading(rule),
                "why": prose(rule.why),
                "words": None if rule.why else prose(label_of(path, Vocabulary())),
                "kind": rule.kind,
                "by": rule.by,
                "curve": None if remover and remover.reads_ids(term_of(rule)) else _curve_of(rule, detail),
                "overlaps": detail.get("overlaps"),
                "charts": [spread | {"image": _chart_of(spread)} for spread in spreads],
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


def _chart_of(spread: Json) -> str:
    return (charts.categories if "labels" in spread else charts.histogram)(spread)


def _curve_of(rule: Rule, detail: Json) -> Json | None:
    if rule.curve is None or rule.by is None or (term := term_of(rule)) is None:
        return None
    spread = detail.get("along_curve")
    return {
        "points": rule.curve,
        "meaning": meaning(term),
        "mean_factor": detail.get("mean_factor"),
        "spread": spread,
        "image": charts.curve(rule.curve, spread, _printable(rule.by, 50)) if spread else None,
    }


def _printable(text: str, length: int) -> str:
    return shortened("".join(sign if sign.isprintable() else " " for sign in text), length)


def _render(context: Json, most: int, clean: Callable[[str], str]) -> str:
    def text(value: object, length: int = 600) -> str:
        return _printable(clean(str(value)), length)

    script = files("ruleagent.report").joinpath("templates", "search.js").read_text("utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _environment().get_template("report.html")
    return template.render(
        context, most=most, text=text, loss_line=_loss_line, script=script, script_hash=script_hash
    )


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
    formats: dict[str, Callable[[Any], str]] = {
        "count": "{:,}".format,
        "metric": "{:.4f}".format,
        "number": "{:g}".format,
        "exact": format_number,
        "weight": lambda weight: format_number(round_significant(weight, 3)),
        "share": lambda share: "under 0.1%" if 0 < share < 0.0005 else f"{share:.1%}",
        "gain": lambda margin: str(margin).partition(" ")[0],
        "spaced": lambda name: name.replace("_", " "),
    }
    environment.filters.update(formats)
    return environment
