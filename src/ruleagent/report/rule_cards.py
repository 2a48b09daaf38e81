"""What the page says and shows of each rule."""

from collections.abc import Iterator

from ruleagent.backtest.decision import Margin
from ruleagent.report import Json, pictures
from ruleagent.report.redaction import Redactor
from ruleagent.rules.labels import Vocabulary, label_of
from ruleagent.rules.reasons import heading
from ruleagent.rules.schema import Rule, RuleSet, paths, term_of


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
