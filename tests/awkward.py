"""A log and rules that are hard for SQL: nulls, ties in time, repeats, and quotes in names and values."""

import numpy as np
import pandas as pd

from ruleagent import Rule, RuleSet
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Pairs
from ruleagent.logs.formats.reading import read_table
from ruleagent.rules.dropping import dropped_by
from ruleagent.rules.judgement import confidence, judge
from ruleagent.rules.matching import PairMatcher, RowMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.reasons import drop_reason, reason_texts
from ruleagent.rules.signals.catalogue import CATALOGUE
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.inputs import read_log

DWELL, SOURCE = 'dwell "s". `x`', "it's; -- a \\ source"
ROLES = {"user_col": "who", "item_col": "what", "time_col": "when"}
_DWELL, _SOURCE = ('"' + name.replace('"', '""') + '"' for name in (DWELL, SOURCE))
_SOURCES = ["o'clock", 'say "hi"', "back\\slash\\", "${env:HOME}", "Zebra", "é */ x", "NA", " padded ", None]


def awkward_log(seed=0, rows=900):
    random = np.random.default_rng(seed)

    def with_gaps(values, share=0.1):
        return pd.Series(values).where(random.random(rows) > share)

    log = pd.DataFrame(
        {
            "row": np.arange(rows),
            "who": with_gaps(random.choice([f"u'{n}" for n in range(22)] + ["007", "7", ""], rows), 0.02),
            "what": random.choice(["9", "10", "B", "a", "_", "é", "b c", "Z", "11", "x'y", *"klmnopq"], rows),
            "when": with_gaps(1_700_000_000 + 15 * random.integers(0, 25, rows) ** 2, 0.02).astype("Int64"),
            DWELL: with_gaps(random.integers(1, 40, rows) / 10),
            SOURCE: random.choice(np.array(_SOURCES, object), rows),
            "length": random.integers(0, 5, rows),
            "paid": with_gaps(random.random(rows) < 0.3).astype("boolean"),
        }
    )
    return log.assign(slot=log.groupby(["who", "what"], dropna=False).ngroup() % len(SIGNAL_CONDITIONS))


def _tree(conditions):
    """Each condition has a weight of its own, so that a wrong one shows in the result."""
    return tuple(
        Rule(id=f"r'{n}", label="a */ label\n-- ${x}", when=when, weight=round(n / len(conditions), 3))
        for n, when in enumerate(conditions)
    )


_ARGUMENTS = {"column": _DWELL, "days": "0.03", "condition": "length > 1 or paid = true"}
SIGNAL_CONDITIONS = [
    f"{name}({', '.join(map(_ARGUMENTS.get, signal.parameters))}) {test}"
    for name, signal in CATALOGUE.items()
    if signal.sql
    for test in ["> p40" if name in ("count", "same_time_pairs") else "<= p52.5"]
]
COLUMN_CONDITIONS = [
    f"{_DWELL} > p92.5",
    f"sum({_DWELL}) = 3.9",
    f"{_SOURCE} = 'back\\slash\\' and {_DWELL} is null",
    f"any({_SOURCE} = '${{env:HOME}}' and {_DWELL} > p80)",
    f"{_SOURCE} in ['o''clock', 'say \"hi\"'] and (paid = true or watched >= 2)",
    f"{_SOURCE} not in ['Zebra', 'padded'] and length != 2 and paid != true and slot < 4",
    f"{_SOURCE} > 'a' and none(paid = true) and length <= 1",
    f"{_SOURCE} is null and watched is not null",
    "user_mean(paid) > p90 or who = '007'",
    "gap_before is null or gap_after = 0",
]
# Each signal has some of the pairs to itself.
SIGNAL_RULES = RuleSet(
    format_version=3, rules=_tree([f"slot = {n} and {when}" for n, when in enumerate(SIGNAL_CONDITIONS)])
)
COLUMN_RULES = RuleSet(
    keep="what != 'x''y' and (length < p99 or paid = true)",
    derive=(f"watched = -({DWELL!r} + 1) / (0 - length)",),
    rules=(
        Rule(id="group", children=_tree(COLUMN_CONDITIONS)),
        Rule(
            id="parent",
            when="length >= 2",
            weight=0.95,
            children=(Rule(id="c", when="count() > 2", weight=0.5),),
        ),
    ),
)


def as_a_run_judges(rules, frame, **roles):
    """Each row's weight, rule, reason and confidence, by the search's arrays. None for a skipped row."""
    log = read_log(read_table(frame), Settings(derive=rules.derive, keep=rules.keep, **roles), [rules], {})
    if rules.keep:
        keep = RowMatcher(log.events()).freeze_percentiles(parse_condition(rules.keep, columns_only=True))
        log = log.skipping(~RowMatcher(log.rows).mask(keep), "not kept")
    dropping = dropped_by(rules.drop, log.events(), None)
    pairs = Pairs(log.events().where(dropping < 0))
    matcher = PairMatcher(SignalTable(pairs))
    judgement = judge(rules.rules, matcher)
    ids = [*(rule.id for rule in judgement.rules), None]
    why = reason_texts(judgement, matcher, pairs.of_event).to_pylist()
    scores = confidence(judgement.noise, np.full(len(pairs), 0.5))
    results = (
        (judgement.weights[pair], ids[judgement.decider[pair]], text, scores[pair])
        for pair, text in zip(pairs.of_event, why, strict=True)
    )
    of_rules = [(0, rule.id, drop_reason(rule), 0) for rule in rules.drop]
    of_events = (next(results) if place < 0 else of_rules[place] for place in dropping)
    return [next(of_events) if usable else (None,) * 4 for usable in log.usable]
