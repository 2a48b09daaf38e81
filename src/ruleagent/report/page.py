"""Fills the report's template, which escapes everything that comes from the log, the rules or a model."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files

import numpy as np
import pyarrow as pa
from jinja2 import Environment, PackageLoader, StrictUndefined

from ruleagent.auditing import listing
from ruleagent.backtest.verdict import FELL_BACK, Margin, reconcile_standings
from ruleagent.core.settings import LlmOptions
from ruleagent.logs.times import (
    ANY_ORDER,
    LEAST_EPOCH,
    as_iso,
    count_time_forms,
    infer_time_unit,
    to_microseconds,
)
from ruleagent.logs.values import format_number, round_significant
from ruleagent.report import Json, answers, charts
from ruleagent.report.evidence import MOST_LISTED
from ruleagent.report.redaction import Redactor, redact_action
from ruleagent.report.wording import describe_served, objective_flags, printable, window_dates, window_gain
from ruleagent.rules.amounts import Count
from ruleagent.rules.editing import OUTRANKED
from ruleagent.rules.labels import label_of
from ruleagent.rules.reasons import heading
from ruleagent.rules.schema import RuleSet, is_own_factor, paths, term_of
from ruleagent.rules.vocabulary import Vocabulary

# A page must be smaller than this, so its lists are halved until it is.
MOST_BYTES = 3_000_000
# Rules, rows, refused changes and actions of each kind that are shown, before any halving.
_MOST_SHOWN = 400
# The size in pixels of a row's loss curve, as in lowest.html.
_CURVE_WIDTH, _CURVE_HEIGHT = 96, 28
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
_ACTIVITY_LABELS = {
    "items": "Item popularity (users for each item)",
    "users": "User activity (items for each user)",
}
# What holds of a run unless its evidence says otherwise.
_ASSUMED = {"one_gate": True, "worth_on_test": True, "text_is_private": False}


def render_report(rules: RuleSet, summary: Json, actions: list[Json], evidence: Json, examples: bool) -> str:
    """The HTML of a run's report. Without `examples`, the records are first redacted for sharing."""
    evidence, redactor = _ASSUMED | evidence, None
    if not examples:
        private = frozenset(map(str.casefold, evidence["private_columns"]))
        redactor = Redactor(private, evidence["text_is_private"])
        shared = redactor.redact_rules(rules, evidence["labels"])
        summary = redactor.redact_summary(summary, shared, evidence["notes"])
        evidence = redactor.redact_evidence(evidence, rules, shared)
        rules, actions = shared, list(map(redact_action, actions))
    context, most = _template_context(rules, summary, actions, evidence, redactor), _MOST_SHOWN
    template = _environment().get_template("report.html")
    while len((page := template.render(context, most=most)).encode()) >= MOST_BYTES and most > 1:
        most //= 2
    return page


def _template_context(
    rules: RuleSet, summary: Json, actions: list[Json], evidence: Json, redactor: Redactor | None
) -> Json:
    """The variables that the report's templates read, with all charts drawn."""
    verdict, settings, request = summary["verdict"], summary["settings"], evidence["request"]
    cleans, commands = verdict != "no_rules", answers.Commands.of(request, settings)
    margins = {key: Margin(**margin) for key, margin in summary["interval"].items()}
    cards = list(_rule_cards(rules, summary, evidence, redactor))
    standings = {card["id"]: card["standing"] for card in cards if card["margin"]}
    arms = summary["test"].keys() - (set() if cleans else {"cleaned"})
    unused = () if summary["llm"] else LlmOptions.__optional_keys__
    time_column, audit = summary["data"]["columns"]["time"], summary["audit"]
    return {
        "summary": summary,
        "evidence": evidence,
        "cleans": cleans,
        "headline": answers.headline(verdict, margins),
        "compared_first": answers.compared_first(verdict, margins),
        "next_steps": answers.next_steps(summary, rules, margins, commands),
        "arms": {key: name for key, name in _ARMS.items() if key in arms},
        "margins": margins,
        "fell_back": FELL_BACK if summary["data"]["split"]["fell_back"] else None,
        "objective": objective_flags(settings),
        "served": describe_served(summary),
        "gains": {kind: Margin(**gain) for kind, gain in summary["gain_by_kind"].items()},
        "rules": cards,
        "together": reconcile_standings(verdict, standings) if len(standings) > 1 else None,
        "paying_charts": _weight_charts(evidence) if cleans else {},
        "actions": actions,
        "search_chart": charts.search_chart(actions) if actions else None,
        "audit_headline": audit and listing.audit_headline(summary["data"] | audit),
        "drop_effect": audit and audit["effect"] and Margin(**audit["effect"]),
        "accounts_headline": summary["accounts"] and listing.headline(summary["accounts"]),
        "refused": [] if redactor else _refused_changes(actions),
        "examples": None if redactor else _examples_for_display(evidence["examples"], rules, time_column),
        "settings": {name: value for name, value in settings.items() if name not in unused},
        "command": commands.repeat(request["command"], summary["search"]),
    }


def _rule_cards(rules: RuleSet, summary: Json, evidence: Json, redactor: Redactor | None) -> Iterator[Json]:
    """For each rule, all that its card on the page shows: its definition, figures and charts."""
    rows = summary["data"]["rows"] - summary["data"]["skipped_rows"]
    for path, measured in zip(paths(rules.rules), summary["rules"], strict=True):
        rule, detail, term = path[-1], evidence["rules"].get(path[-1].id), term_of(path[-1])
        band, worth = evidence["bands"].get(rule.id), measured["worth"] or {}
        # The points of a curve on a private column are its values.
        follows = term is not None and not is_own_factor(rule) and not (redactor and redactor.hides(term))
        shown, share = [], measured["share_of_rows"]
        if detail is not None:
            shown = [charts.curve_picture(path, detail["along_curve"], band)] if follows else []
            shown += charts.condition_pictures(path, detail["distributions"], band, share, rows)
        # A label that someone wrote need not say what the rule does, so the rule's own words follow it.
        words = label_of(path, Vocabulary())
        restated = rule.label not in ("", words) and (rule.by or rule.weight is not None)
        yield measured | {
            **{key: getattr(rule, key) for key in ("kind", "by", "curve", "half_life", "floor")},
            "label": rule.label or words,
            "depth": len(path) - 1,
            "parent": path[-2].id if len(path) > 1 else None,
            "heading": heading(rule),
            "why": "" if redactor else rule.why or (f"{words}." if restated else ""),
            "follows": follows,
            "percentiles": rule.found.percentiles if rule.found else {},
            "margin": Margin(**worth["margin"]) if "margin" in worth else None,
            "folds": band["folds"] if band and not rule.half_life else None,
            "pictures": shown,
            **{key: detail and detail[key] for key in ("overlaps", "mean_factor", "share_changed")},
        }


def _weight_charts(evidence: Json) -> dict[str, str]:
    """Charts of mean weight by item popularity and by user activity, on one scale, by their labels."""
    groups = {label: evidence[side]["groups"] for side, label in _ACTIVITY_LABELS.items()}
    top = max(1 - group["removed"] for own in groups.values() for group in own)
    return {label: charts.mean_weight_chart(own, label, top) for label, own in groups.items()}


def _refused_changes(actions: list[Json]) -> list[Json]:
    """The latest trial of each change that was refused: the closest first, and the outranked ones last."""
    latest = {trial["change"]: trial | {"step": step["step"]} for step in actions for trial in step["trials"]}

    def closeness(trial: Json) -> tuple[bool, bool, float]:
        effect = trial["confirmed"] or trial["tried"]
        return trial["why"] != OUTRANKED, trial["confirmed"] is not None, effect["z"] if effect else -np.inf

    return sorted((trial for trial in latest.values() if not trial["kept"]), key=closeness, reverse=True)


def _examples_for_display(examples: Json, rules: RuleSet, time_column: str | None) -> Json:
    """The example rows with their times as dates, and with the ID of the rule that decided each."""
    names = examples["columns"]
    place = names.index(time_column) if time_column in names else None
    every = [*examples["lowest"], *(row for rows in examples["of_rules"].values() for row in rows)]
    unit = rules.columns.time_unit if rules.columns else None
    dates = {} if place is None else _epochs_as_dates([row["cells"][place] for row in every], unit)
    # The longest first, as one ID may begin another.
    ids = sorted((rule.id for rule in rules.walk()), key=len, reverse=True)

    def shown(row: Json) -> Json:
        cells = [dates.get(cell, cell) if at == place else cell for at, cell in enumerate(row["cells"])]
        deciding = (name for name in ids if row["reason"].startswith((f"Rule {name} ", f"Rule {name}:")))
        return row | {"cells": cells, "rule": next(deciding, "")}

    return examples | {
        "time_place": place,
        "lowest": list(map(shown, examples["lowest"])),
        "of_rules": {name: list(map(shown, rows)) for name, rows in examples["of_rules"].items()},
    }


def _epochs_as_dates(cells: list[str], unit: str | None) -> dict[str, str]:
    """Maps the cells that hold Unix times to dates in UTC. Small counts and written dates are left out."""
    array = pa.array([cell or None for cell in cells], pa.large_string())
    if (forms := count_time_forms(array))["written"]:
        return {}
    times, _ = to_microseconds(array, unit or infer_time_unit(forms), ANY_ORDER, str)
    dated = np.flatnonzero(times >= LEAST_EPOCH * 1e6)
    return {cells[row]: as_iso(times[row]).replace("T", " ").replace("Z", " UTC") for row in dated}


def _interval_places(margin: Margin, fitted: Iterable[Margin]) -> list[float]:
    """Where 0, the margin's two ends and the margin lie, in percent of a bar that holds all of `fitted`."""

    def relative(own: Margin) -> list[float]:
        return [value / (own.base or 1) for value in (0, own.low, own.high, own.difference)]

    reach = [value for other in fitted for value in relative(other)]
    low, width = min(reach), np.ptp(reach) or 1
    return [round(4 + 92 * (value - low) / width, 1) for value in relative(margin)]


def _loss_line(losses: list[float], top: float) -> str:
    """The SVG points of a small line of a pair's loss by epoch, where `top` is the full height."""
    across = np.linspace(1, _CURVE_WIDTH - 1, len(losses))
    down = (_CURVE_HEIGHT - 2) * (1 - np.array(losses) / max(top, 1e-9)) + 1
    return " ".join(f"{x:.0f},{y:.1f}" for x, y in zip(across, down, strict=True))


@cache
def _environment() -> Environment:
    """The Jinja environment of the report's templates, with its filters and helpers."""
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
        "gain": lambda margin: margin.formatted[0],
        "interval": lambda margin: "{1} to {2}".format(*margin.formatted),
        "spaced": lambda name: name.replace("_", " "),
    }
    environment.filters.update(formats)
    script = files("ruleagent.report").joinpath("templates", "search.js").read_text("utf-8")
    environment.globals.update(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        text=lambda value, length=600: printable(str(value), length),
        most_listed=MOST_LISTED,
        window_dates=window_dates,
        window_gain=window_gain,
        loss_line=_loss_line,
        interval_places=_interval_places,
    )
    return environment
