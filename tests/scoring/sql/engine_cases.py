"""The logs, rules and right answers that the tests of all engines share."""

from collections import Counter

import pandas as pd
import pyarrow as pa
import pytest

from awkward import COLUMN_RULES, ROLES, SIGNAL_RULES, as_a_run_judges, awkward_log
from generated import dated_log, dirty_log
from ruleagent import Rule, RuleSet

LOG = awkward_log()
TABLE = pa.Table.from_pandas(LOG, preserve_index=False)
SHUFFLED = pa.Table.from_pandas(LOG.sample(frac=1, random_state=1), preserve_index=False)
BOTH = pytest.mark.parametrize("rules", [SIGNAL_RULES, COLUMN_RULES], ids=["signals", "columns"])
DATED = dated_log()
DATED_TABLE = pa.Table.from_pandas(DATED.sample(frac=1, random_state=1), preserve_index=False)
DIRTY = dirty_log()
DIRTY_TABLE = pa.Table.from_pandas(DIRTY.sample(frac=1, random_state=1), preserve_index=False)
AS_OF = "2023-11-14 23:30"
AGE_RULES = RuleSet(rules=(Rule(id="1", by="age_days", curve=((-1, 2), (0, 1), (1, 0))),))
DECAY_RULES = RuleSet(
    format_version=3,
    rules=(
        Rule(id="age", kind="stale", by="age_days", half_life=0.013, floor=0.02),
        Rule(
            id="item",
            by="item_recent_share(0.03) - 0.3",
            half_life=0.3,
            children=(Rule(id="short", when="length = 1", weight=0.45),),
        ),
        Rule(id="idle", when="paid = true", by="item_idle_days", half_life=0.0007),
        Rule(id="gaps", by="gap_before", half_life=77),
    ),
)
# Together they would underflow, at a date that is thousands of half-lives later.
STEEP_RULES = RuleSet(
    format_version=3,
    rules=[Rule(id=by, by=by, half_life=1) for by in ("age_days", "item_age_days", "item_idle_days")],
)
BASKETS = pa.table(
    {"row": [0, 1], "user_id": ["u", "v"], "item_id": [["a", "b"], ["a"]], "stars": [[1, 5], [2]]}
)
LOSS_RULES = RuleSet(rules=(Rule(id="1", when="loss_swings(0.6, p70) > 0 or loss_mean > p90", weight=0),))


_JUDGED = {}


def judged(rules, dated=False):
    """Each row's weight, rule, reason and confidence in a run on `LOG`, or on `DATED`."""
    if (key := (rules.model_dump_json(), dated)) not in _JUDGED:
        _JUDGED[key] = as_a_run_judges(rules, DATED if dated else LOG, **ROLES)
    return _JUDGED[key]


def expected(rules, dated=False):
    return [(weight, rule) for weight, rule, *_ in judged(rules, dated)]


def results(table, columns=("ra_weight", "ra_rule")):
    return [tuple(row[name] for name in columns) for row in table.sort_by("row").to_pylist()]


def in_full(scored):
    """The results of a scored table, in the form that `judged` gives."""
    rows = results(scored, ("ra_weight", "ra_rule", "ra_reason", "ra_confidence"))
    return [row if row[0] is not None else (None,) * 4 for row in rows]


def assert_drops_as_a_run(rules, rows):
    """`rows` are each a `row` and its results. Copies share a `row`, and any one of them may stay."""
    width = len(rows[0])
    wanted = [
        (row, *own)[:width]
        for row, own in zip(DIRTY.row, as_a_run_judges(rules, DIRTY, **ROLES), strict=True)
    ]
    assert len({rule.id for rule in rules.drop} - {own[2] for own in wanted}) <= 1, "Too few rules fire."

    def counted(rows):
        return Counter(row[:1] if row[1] is None else row for row in rows)

    assert counted(rows) == counted(wanted)


def weights_of(table):
    return [weight for weight, _ in results(table)]


def assert_aged(rows):
    """By `AGE_RULES` as of `AS_OF`, which some pairs are later than."""
    usable = LOG.dropna(subset=["who", "when"]).query("who != ''")
    days = (pd.Timestamp(AS_OF).timestamp() - usable.groupby(["who", "what"]).when.transform("max")) / 86400
    assert days.min() < 0 < days.max()
    weights = [weight for weight, _ in rows if weight is not None]
    assert weights == pytest.approx((1 - days.clip(0)).tolist(), rel=1e-12)


def assert_decayed(rows):
    """By `DECAY_RULES`. Engines may differ in the last bit of a power."""
    wanted = expected(DECAY_RULES)
    assert {rule for _, rule in wanted} >= {rule.id for rule in DECAY_RULES.walk()}
    assert rows == [(weight and pytest.approx(weight, rel=1e-12, abs=0), rule) for weight, rule in wanted]
