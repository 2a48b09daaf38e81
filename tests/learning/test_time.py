"""Rules on time, where it matters."""

import numpy as np
import pandas as pd

import ruleagent
from crowd import DAY, START


def news(days=12, readers=100, daily=16, topics=4):
    """Readers keep to a topic, and read an article about a day after it appears."""
    random, count = np.random.default_rng(100), 20 * readers
    user, read = random.integers(0, readers, count), random.uniform(0, days, count)
    slot = np.floor((read - random.exponential(1, count)) * daily / topics).astype(int)
    item = slot * topics + user % topics
    return pd.DataFrame({"user": user, "item": item + 9000, "time": START + (read * DAY).astype(int)})


def test_items_that_go_stale_in_days_get_a_steep_decay():
    log = news()
    run = ruleagent.discover(log, horizon="1d", effort="light", threads=1, max_actions=4)
    weights, age = run.scores.ra_weight, (log.time.max() - log.time) / DAY
    assert weights[age.between(5, 10)].mean() < weights[age < 1].mean() / 10
    assert "stale" in {rule.kind for rule in run.rules.rules}
    assert run.summary["test"]["cleaned"]["ndcg@20"] > 2 * run.summary["test"]["plain"]["ndcg@20"]
