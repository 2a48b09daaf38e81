"""Fills the report's template, which escapes everything that comes from the log, the rules or a model."""

import base64
import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from ruleagent.auditing import listing
from ruleagent.backtest.verdict import Margin, strongest_arm
from ruleagent.core.settings import LlmOptions
from ruleagent.logs.values import format_number, round_significant
from ruleagent.report import Json, charts, story, wording
from ruleagent.report.evidence import MOST_LISTED
from ruleagent.report.examples import examples_for_display
from ruleagent.report.next_steps import Commands, next_steps
from ruleagent.report.redaction import Redactor, redact_action
from ruleagent.rules.amounts import counted, factor_in_words
from ruleagent.rules.editing import OUTRANKED
from ruleagent.rules.labels import label_of
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.reasons import heading
from ruleagent.rules.schema import RuleSet, is_own_factor, paths, term_of
from ruleagent.rules.vocabulary import Vocabulary

# A page must be smaller than this, so its lists are halved until it is.
MOST_BYTES = 3_000_000
# Rules, rows, refused changes and actions of each kind that are shown, before any halving.
_MOST_SHOWN = 400
# The size in pixels of a row's loss curve, as in lowest.html.
_CURVE_WIDTH, _CURVE_HEIGHT = 96, 28
# What holds of a run unless its evidence says otherwise.
_ASSUMED = {"one_gate": True, "worth_on_test": True, "percentiles_of_all": True, "text_is_private": False}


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
    margins, names, commands = (
        story.margins_of(summary),
        story.names_of(summary),
        Commands.of(request, settings),
    )
    tone, headline = story.headline(verdict, margins, names)
    unused = () if summary["llm"] else LlmOptions.__optional_keys__
    kept_a_change = any(trial["kept"] for step in actions for trial in step["trials"])
    groups = [*evidence["items"]["groups"], *evidence["users"]["groups"]]
    return {
        "summary": summary,
        "evidence": evidence,
        "story": story,
        "has_weights": verdict != "no_rules",
        "changes_weights": any(group["removed"] for group in groups),
        "tone": tone,
        "headline": headline,
        "leading_margins": story.leading_margins(verdict, margins, names),
        "next_steps": next_steps(summary, rules, margins, commands),
        "margins": dict(sorted(margins.items(), key=lambda entry: -entry[1].base)),
        "names": names,
        "best": strongest_arm(margins),
        "served": wording.describe_served(summary),
        "gains": {kind: Margin(**gain) for kind, gain in summary["gain_by_kind"].items()},
        "rules": list(_rule_cards(rules, summary, evidence, redactor)),
        "actions": actions,
        "search_chart": charts.search_chart(actions) if kept_a_change else None,
        "accounts_headline": summary["accounts"] and listing.headline(summary["accounts"]),
        "refused": [] if redactor else _refused_changes(actions),
        "examples": None if redactor else examples_for_display(evidence["examples"], rules, summary),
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
        shown, idle = [], story.touches_nothing(measured)
        if detail is not None and not idle:
            shown = [charts.curve_picture(path, detail["along_curve"], band)] if follows else []
            shown += charts.condition_pictures(
                path, detail["distributions"], band, measured["share_of_rows"], rows
            )
        # A label that someone wrote need not say what the rule does, so the rule's own words follow it.
        words = evidence["labels"].get(rule.id) or label_of(path, Vocabulary())
        restated = not redactor and rule.label not in ("", words) and (rule.by or rule.weight is not None)
        yield measured | {
            **{key: getattr(rule, key) for key in ("kind", "by", "curve", "half_life", "floor")},
            "label": rule.label or words,
            "restated": words if restated else "",
            "depth": len(path) - 1,
            "parent": path[-2].id if len(path) > 1 else None,
            "heading": heading(rule),
            "why": rule.why,
            "idle": idle,
            "reach": story.reach_of(rule, measured),
            "follows": follows,
            # Format 1 stored those of the training rows, though its weights and reasons used the whole log's.
            "percentiles": rule.found.percentiles if rule.found and evidence["percentiles_of_all"] else {},
            "margin": Margin(**worth["margin"]) if "margin" in worth else None,
            "folds": band["folds"] if band and shown and not rule.half_life else None,
            "pictures": shown,
            **{key: detail and detail[key] for key in ("overlaps", "mean_factor")},
        }


def _refused_changes(actions: list[Json]) -> list[Json]:
    """The latest trial of each change that was refused: the closest first, and the outranked ones last."""
    latest = {trial["change"]: trial | {"step": step["step"]} for step in actions for trial in step["trials"]}

    def closeness(trial: Json) -> tuple[bool, bool, float]:
        effect = trial["confirmed"] or trial["tried"]
        return trial["why"] != OUTRANKED, trial["confirmed"] is not None, effect["z"] if effect else -np.inf

    return sorted((trial for trial in latest.values() if not trial["kept"]), key=closeness, reverse=True)


def _interval_places(margin: Margin, fitted: Iterable[Margin]) -> list[float]:
    """Where 0, the margin's two ends and the margin lie, in percent of a bar that holds all of `fitted`."""

    def relative(own: Margin) -> list[float]:
        return [value / (own.base or 1) for value in (0, own.low, own.high, own.difference)]

    reach = [value for other in fitted for value in relative(other)]
    low, width = min(reach), np.ptp(reach) or 1
    return [round(4 + 92 * (value - low) / width, 1) for value in relative(margin)]


def _bar_places(value: float, fitted: Iterable[float | None]) -> list[float]:
    """Where 0 lies, where a bar to `value` starts, and its length, in percent of room for all of `fitted`."""
    reach = [0, *filter(None, fitted)]
    low, width = min(reach), np.ptp(reach) or 1
    return [round(100 * length / width, 1) for length in (-low, min(value, 0) - low, abs(value))]


def _rounded_factor(factor: float) -> str:
    """A factor as a percentage of two digits. Only a factor of 1 is 100%."""
    rounded = round_significant(factor, 2)
    if rounded == 1 != factor:
        return "over 99%" if factor < 1 else "over 100%"
    return factor_in_words(rounded)


def _condition_in_words(text: str, columns_only: bool = True) -> str:
    return Vocabulary().condition_in_words(parse_condition(text, columns_only=columns_only))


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
        "counted": counted,
        "metric": "{:.4f}".format,
        "exact": format_number,
        "near": lambda value: format_number(round_significant(value, 5)),
        "factor": _rounded_factor,
        "share": wording.percent,
        "signed": wording.signed_percent,
        "gain": lambda margin: margin.formatted[0],
        "likely": story.likely_range,
        "spaced": lambda name: name.replace("_", " "),
        "sentence": lambda text: text[:1].upper() + text[1:],
        "bare_ids": wording.with_bare_ids,
        "horizon": wording.spoken_horizon,
        "in_words": _condition_in_words,
    }
    environment.filters.update(formats)
    script = files("ruleagent.report").joinpath("templates", "search.js").read_text("utf-8")
    environment.globals.update(
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        text=lambda value, length=600: wording.printable(str(value), length),
        most_listed=MOST_LISTED,
        window_dates=wording.window_dates,
        loss_line=_loss_line,
        interval_places=_interval_places,
        bar_places=_bar_places,
    )
    return environment
