"""Logs whose columns have proper types, and rules for them."""

from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ruleagent
from awkward import ROLES, SOURCE
from generated import dirty_log
from ruleagent import RuleSet
from ruleagent.rules.labels import labelled
from ruleagent.rules.vocabulary import Vocabulary

# Of the forms that `discover` writes.
_UNLABELLED = RuleSet.from_yaml("""
format_version: 3
columns: {user: user_id, item: item_id, time: timestamp}
rules:
- {id: '1', kind: weak, when: none(event = 'purchase'), weight: 0.3}
- id: '2'
  kind: stale
  by: age_days
  half_life: 14
  floor: 0.02
- id: '3'
  kind: balance
  by: item_pairs
  curve: [[1, 1], [8, 0.45], [15, 0.25], [24, 0.11], [40, 0.06]]
- id: '4'
  kind: balance
  by: user_pairs
  curve: [[5, 1], [8, 0.8], [11, 0.6], [15, 0.35], [20, 0.2]]
- id: '5'
  kind: balance
  by: count()
  curve: [[1, 1], [2, 1.5], [4, 2.2], [8, 3]]
- {id: '6', when: dwell < 3, weight: 0.1}
""")
SIX_RULES = _UNLABELLED.model_copy(update={"rules": labelled(_UNLABELLED.rules, Vocabulary())})


def _shop_log(rows=700):
    """It has ties in time, gaps, and one stray time that ages must not count from."""
    random = np.random.default_rng(0)
    times = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 200, rows) * 13, "h"))
    times[5] = pd.Timestamp("2099-01-01")
    log = {
        "row": np.arange(rows),
        "user_id": pd.Series(random.integers(0, 40, rows), dtype="Int64").mask(np.arange(rows) % 97 == 1),
        "item_id": [f"i{n}" for n in random.zipf(1.3, rows) % 50],
        "timestamp": times.mask(np.arange(rows) % 89 == 2).astype("datetime64[us]"),
        "event": random.choice(["view", "view", "cart", "purchase"], rows),
        "dwell": pd.Series(random.integers(1, 200, rows) / 10).mask(np.arange(rows) % 13 == 3),
    }
    return pa.Table.from_pandas(pd.DataFrame(log), preserve_index=False)


def _typed_awkward_log():
    """The awkward log with copies, with nothing left to parse or to trim."""
    log = dirty_log()
    log = log.assign(
        who=log.who.mask(log.who == ""),
        when=pd.to_datetime(log.when.astype(float), unit="s").astype("datetime64[us]"),
        joined=pd.to_datetime(log.joined.str[:10], errors="coerce").dt.date,
    )
    log[SOURCE] = log[SOURCE].str.strip().mask(log[SOURCE] == "NA")
    return pa.Table.from_pandas(log.sample(frac=1, random_state=1), preserve_index=False)


SHOP, AWKWARD = _shop_log(), _typed_awkward_log()


def outcomes(table):
    """Each row's number, weight and rule, in order. Copies share a number, and any one of them may stay."""
    rows = zip(*(table[name].to_pylist() for name in ("row", "ra_weight", "ra_rule")), strict=True)
    return sorted(rows, key=lambda row: (row[0], row[1] or 0, row[2] or ""))


def assert_same(got, wanted):
    """A curve or a decay may differ in its last bits."""
    weights = [
        (row, weight and pytest.approx(weight, rel=1e-12, abs=1e-15), rule) for row, weight, rule in wanted
    ]
    assert outcomes(got) == weights


@cache
def _applied(text):
    return outcomes(ruleagent.apply(RuleSet.model_validate_json(text), AWKWARD, **ROLES))


def applied(rules):
    """What `apply` gives the typed awkward log."""
    return _applied(rules.model_dump_json())
