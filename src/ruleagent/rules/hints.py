"""A target worth suggesting, from a column that looks like a rating, an event type or a dwell time.

This is only ever advice to the user. The search does not read column names.
"""

import re

import numpy as np

from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.values import Texts, round_significant
from ruleagent.rules.conditions import Comparison, Condition, OverEvents
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.terms import Column, Percentile, Signal

_RATING = re.compile("rating|stars?$|score$|^overall$")
_DWELL = re.compile(
    "dwell|playtime|watch|timespent|viewtime|^hours|^minutes|^seconds|^duration$|^plays?(count)?$"
)
_EVENT = re.compile("event|action|behaviou?r|^type$|interaction")
# From the strongest sign of liking to the weakest.
_GOOD_EVENTS = (
    "purchas|buy|bought|order|transaction|checkout|convert",
    "cart|^(is)?like|fav|save",
    "watch|play",
)


def suggest_target(matcher: PairMatcher) -> Condition | None:
    """A condition for `--target`, such as `rating >= 4`, from the first column that seems to show liking."""
    events = matcher.signals.pairs.events
    for name in events.columns:
        is_own = name not in (*events.roles.names, *events.origins)
        candidate = _target_on_column(Column(name), matcher) if is_own else None
        if candidate is not None and 0 < matcher.mask(candidate).mean() < 1:
            return candidate
    return None


def _target_on_column(column: Column, matcher: PairMatcher) -> Condition | None:
    """A target on a column that looks like an event type, a purchase flag, a rating or a dwell time."""
    name, values = normalize_name(column.name), matcher.signals.event_values(column)
    if isinstance(values, Texts):
        labels = values.labels.to_pylist() if _EVENT.search(name) else []
        good = (
            label for pattern in _GOOD_EVENTS for label in labels if re.search(pattern, normalize_name(label))
        )
        return next((OverEvents("any", Comparison(column, "=", label)) for label in good), None)
    distinct = np.unique(values.values[~values.missing])
    if distinct.tolist() == [0, 1] and any(re.search(pattern, name) for pattern in _GOOD_EVENTS):
        return OverEvents("any", Comparison(column, "=", True if values.boolean else 1.0))
    if len(distinct) < 2 or not (_RATING.search(name) or _DWELL.search(name)):
        return None
    term = Signal("max", (column,)) if matcher.signals.varies_within_pairs(column) else column
    median = max(matcher.percentile(term, Percentile(50)), float(distinct[1]))
    return Comparison(term, ">=", round_significant(median, 2))
