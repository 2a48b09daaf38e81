"""From a Spark frame to rules, and from weights to MLlib's model."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ruleagent
from helpers import ROOT, TARGET, matcher_of, signal, split_of
from ruleagent import Rule, RuleSet
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.table import SignalTable


def test_discover_on_a_spark_frame_brings_over_whole_users_only(spark, ratings):
    frame = spark.createDataFrame(pa.Table.from_pandas(ratings))
    run = ruleagent.discover(frame, target=TARGET, max_search_pairs=2000, max_actions=6, effort="light")
    sizes = run.scores.to_pandas().groupby("user_id").size()
    assert set(sizes) == {18}
    assert 80 < len(sizes) < 150
    assert any("of the Spark frame's users" in note for note in run.summary["notes"])
    weights = run.scores.to_pandas().groupby("rating").ra_weight.mean()
    assert weights[[1, 2]].max() < 0.2 * weights[[4, 5]].min()


@pytest.mark.parametrize("kind", ["time", "cutoff"])
def test_a_spark_samples_signals_are_those_of_the_whole_frame(spark, ratings, kind):
    log = ratings.assign(price=ratings.item_id.str[1:].astype(float))
    options = {"keep": "rating > 1", "derive": "twice = 2 * rating", "split": kind}
    split = split_of(spark.createDataFrame(pa.Table.from_pandas(log)), max_search_pairs=1200, **options)
    train = split.train
    own = PairMatcher(SignalTable(train, rest=split.rest_beside(train)))
    rest = ~log.user_id.isin(split.sample.pairs.user_ids.to_pylist())
    if kind == "cutoff":
        rest &= log.timestamp * 10**6 <= train.events.times.max()
    in_train = (log.timestamp * 10**6).isin(train.events.times)
    whole = matcher_of(log[(rest & (log.rating > 1)) | in_train], derive=options["derive"])
    places = np.isin(whole.signals.pairs.events.times[whole.signals.pairs.order], train.events.times)
    assert 0.1 < places.mean() < 0.4
    for name in (
        "item_pairs",
        "age_days",
        "item_age_days",
        "item_idle_days",
        "item_mean(twice)",
        "vs_item(price)",
    ):
        np.testing.assert_allclose(signal(own, name), np.array(signal(whole, name))[places], atol=1e-8)


@pytest.mark.parametrize("column", ["timestamp", "rating"])
def test_text_is_read_on_the_cluster_as_it_is_in_the_sample(spark, ratings, column):
    spelled = {
        "timestamp": pd.to_datetime(ratings.timestamp, unit="s").dt.strftime("%d/%m/%Y %H:%M"),
        "rating": ratings.rating.astype(str).mask(ratings.index % 50 == 0, "NA"),
    }
    frame = spark.createDataFrame(pa.Table.from_pandas(ratings.assign(**{column: spelled[column]})))
    split = split_of(frame, keep="rating >= 1", max_search_pairs=1200)
    own = PairMatcher(SignalTable(split.everything, rest=split.rest_beside(split.everything)))
    kept = ratings[spelled["rating"] != "NA"] if column == "rating" else ratings
    items = split.everything.item_ids.take(split.everything.interactions.items).to_pylist()
    assert signal(own, "item_pairs") == kept.item_id.value_counts()[items].tolist()


def test_the_manuals_recipe_trains_mllib_on_the_weights(spark, ratings, tmp_path):
    scored = ruleagent.apply(
        RuleSet(rules=(Rule(id="low", when="rating < 4", weight=0.05),)),
        spark.createDataFrame(pa.Table.from_pandas(ratings)),
    )
    scored.write.parquet(str(tmp_path / "scored"))
    manual = (ROOT / "docs" / "production.md").read_text("utf-8")
    recipe, names = re.search(r"MLlib's ALS.*?```python\n(.*?)```", manual, re.DOTALL)[1], {"spark": spark}
    for folder in ("scored", "checkpoints"):
        recipe = recipe.replace(f'"{folder}"', repr(str(tmp_path / folder)))
    # By default it cuts even this log into a hundred blocks.
    exec(recipe.replace("seed=0", "seed=0, numUserBlocks=1, numItemBlocks=1"), names)
    # A user rates as many items of another group as of their own. Only the weights tell which is which.
    of_own_group = [
        int(names["item_ids"][each.item][1:]) // 20 == int(names["user_ids"][row.user]) % 5
        for row in names["best"].collect()
        for each in row.recommendations
    ]
    assert len(of_own_group) == 20 * ratings.user_id.nunique()
    assert np.mean(of_own_group) > 0.9
