"""Everything that needs Spark. It is one file, so that the JVM starts once however tests are distributed."""

import json
import os
import re
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from column_types import CASES, SEED, assert_agrees, table_of
from engine_cases import (
    AGE_RULES,
    AS_OF,
    BASKETS,
    DATED_TABLE,
    DECAY_RULES,
    DIRTY_TABLE,
    LOSS_RULES,
    SHUFFLED,
    TABLE,
    assert_aged,
    assert_decayed,
    assert_drops_as_a_run,
    expected,
    in_full,
    judged,
    results,
    weights_of,
)
from typed_cases import AWKWARD, SHOP, SIX_RULES, applied, assert_same, outcomes

import ruleagent
import sided
from awkward import COLUMN_RULES, DWELL, ROLES, SIGNAL_CONDITIONS, SIGNAL_RULES, SOURCE, as_a_run_judges
from generated import random_format_3, random_rules
from helpers import ROOT, TARGET, matcher_of, rated_log, require, signal, split_of
from ruleagent import InputError, Rule, RuleSet
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.table import SignalTable

pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")
# The JVM lives for a minute, so it should start fast rather than peak high.
JVM_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xms2g -Xmn1g -XX:-UsePerfData "
    # Spark has so much code that the default sizes keep the JVM collecting it.
    "-XX:ReservedCodeCacheSize=256m -XX:MetaspaceSize=512m"
)
SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.driver.extraJavaOptions": JVM_OPTIONS,
    "spark.sql.session.timeZone": "UTC",
    # Nobody reads the plans, which are long.
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.maxPlanStringLength": "200",
    "spark.log.level": "OFF",
    # On so few rows, planning and compiling a query take far longer than running it.
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.subexpressionElimination.enabled": "false",
    "spark.sql.lightweightPlanChangeValidation": "false",
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.broadcast.compress": "false",
    # No query has parameters, and looking for them parses it once more.
    "spark.sql.legacy.parameterSubstitution.constantsOnly": "true",
}
# Spark plans a step anew for each step that reads it. So the reading of epoch times, and each level of
# percentiles, multiplies a query's cost. Each has a small test, and the large tests do without them.
STAMPED = SHUFFLED.set_column(3, "when", pc.multiply(SHUFFLED["when"], 10**6).cast(pa.timestamp("us", "UTC")))
THRESHOLDS = {"p92.5": "3.6", "p80": "3.2", "p90": "0.4", "p99": "4"}
FIXED_RULES = RuleSet.model_validate_json(
    re.sub(
        r"\bp\d[\d.]*", lambda found: THRESHOLDS[found[0]], COLUMN_RULES.model_dump_json(exclude_unset=True)
    )
)
EVERY_SIGNAL = RuleSet(
    rules=[Rule(id=test, by=test.rsplit(" ", 2)[0], half_life=50) for test in SIGNAL_CONDITIONS]
)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    require(shutil.which("java") or os.environ.get("JAVA_HOME"), "Java is absent, so Spark was not run")
    from pyspark.sql import SparkSession

    settings = SETTINGS | {"spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse"))}
    session = SparkSession.builder.master("local[1]").config(map=settings).getOrCreate()
    yield session
    session.stop()


@pytest.fixture
def spark(session):
    """The session, in ANSI mode whatever an earlier test has set."""
    session.conf.set("spark.sql.ansi.enabled", True)
    return session


def typed_on_spark(spark, rules, log, **options):
    log.createOrReplaceTempView("events")
    return spark.sql(ruleagent.export(rules, dialect="spark", typed=True, **options)).toArrow()


@pytest.mark.parametrize(
    "rules", [EVERY_SIGNAL, random_format_3(0), random_format_3(1)], ids=["signals", "drops", "more drops"]
)
def test_the_typed_query_gives_the_weights_of_apply(spark, rules):
    assert_same(typed_on_spark(spark, rules, spark.createDataFrame(AWKWARD), **ROLES), applied(rules))


def test_the_typed_query_of_six_rules_takes_each_type_of_time_and_refuses_a_wrong_one(spark):
    wanted, log = outcomes(ruleagent.apply(SIX_RULES, SHOP)), spark.createDataFrame(SHOP)
    for kind, unit in (("timestamp", None), ("timestamp_ntz", None), ("bigint", "s")):
        typed = log.withColumn("timestamp", log.timestamp.cast("timestamp").cast(kind))
        assert_same(typed_on_spark(spark, SIX_RULES, typed, time_unit=unit), wanted)
        with pytest.raises(Exception, match="DATATYPE_MISMATCH"):
            typed_on_spark(spark, SIX_RULES, typed, time_unit=None if unit else "s")


def test_the_typed_query_joins_side_tables(spark):
    items = spark.createDataFrame(pa.Table.from_pandas(sided.ITEMS))
    items.withColumn("released", items.released.cast("date")).createOrReplaceTempView("items")
    spark.createDataFrame(sided.USERS).createOrReplaceTempView("users")
    result = typed_on_spark(spark, sided.REMEMBERING, spark.createDataFrame(sided.LOG), **sided.TABLES)
    assert weights_of(result) == sided.WEIGHTS


def test_decays_on_spark(spark):
    scored = ruleagent.apply(DECAY_RULES, spark.createDataFrame(STAMPED), **ROLES).toArrow()
    assert_decayed(results(scored))
    assert [row[2] for row in in_full(scored)] == [row[2] for row in judged(DECAY_RULES)]


@pytest.mark.parametrize("rules", [SIGNAL_RULES, FIXED_RULES], ids=["signals", "columns"])
def test_a_spark_frame_gets_the_same_results_without_being_collected(spark, rules, monkeypatch):
    narrow = STAMPED.set_column(4, DWELL, SHUFFLED[DWELL].cast(pa.float32()))
    frame = spark.createDataFrame(narrow)
    with monkeypatch.context() as patch:
        for action in ("collect", "toPandas", "toArrow", "toLocalIterator", "take"):
            patch.setattr(type(frame), action, None)
        scored = ruleagent.apply(rules, frame, **ROLES)
    assert type(scored) is type(frame)
    on_spark, local = scored.toArrow().sort_by("row"), ruleagent.apply(rules, TABLE, **ROLES)
    assert on_spark.column_names == local.column_names
    assert results(on_spark) == expected(rules)
    assert on_spark["ra_confidence"].to_pylist() == pytest.approx(local["ra_confidence"].to_pylist())
    skipped = [
        reason.partition(" (")[0]
        for weight, reason in results(local, ("ra_weight", "ra_reason"))
        if weight is None
    ]
    assert [
        reason for weight, reason in results(on_spark, ("ra_weight", "ra_reason")) if weight is None
    ] == skipped
    assert on_spark[SOURCE].equals(TABLE[SOURCE].cast(pa.string()))


def test_percentiles_of_rows_of_events_and_of_pairs_on_spark(spark):
    conditions = ("any(length > p60)", "slot < p22.5")
    rules = RuleSet(keep="row < p90", rules=[Rule(id=when, when=when, weight=0.5) for when in conditions])
    roles, log = (
        {"user_col": "who", "item_col": "what"},
        TABLE.select(["row", "who", "what", "length", "slot"]),
    )
    scored = ruleagent.apply(rules, spark.createDataFrame(log), **roles).toArrow()
    assert in_full(scored) == as_a_run_judges(rules, log, **roles)
    assert set(weights_of(scored)) == {None, 0.25, 0.5, 1}


def test_generated_rules_on_spark(spark):
    rules = random_rules(100)
    scored = ruleagent.apply(rules, spark.createDataFrame(DATED_TABLE), **ROLES)
    assert in_full(scored.toArrow()) == judged(rules, dated=True)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 5))])
def test_generated_drop_rules_on_spark(spark, seed):
    stamped = pc.multiply(DIRTY_TABLE["when"], 10**6).cast(pa.timestamp("us", "UTC"))
    frame, rules = spark.createDataFrame(DIRTY_TABLE.set_column(3, "when", stamped)), random_format_3(seed)
    scored = ruleagent.apply(rules, frame, **ROLES).toArrow()
    assert_drops_as_a_run(
        rules, results(scored, ("row", "ra_weight", "ra_rule", "ra_reason", "ra_confidence"))
    )


def test_ages_count_from_a_given_date_on_spark(spark):
    scored = ruleagent.apply(AGE_RULES, spark.createDataFrame(SHUFFLED), as_of=AS_OF, **ROLES)
    assert_aged(results(scored.select("row", "ra_weight", "ra_rule").toArrow()))


def test_the_exported_query_on_spark(spark):
    spark.createDataFrame(SHUFFLED).createOrReplaceTempView("events")
    query = ruleagent.export(FIXED_RULES, dialect="spark", **ROLES)
    assert results(spark.sql(query).toArrow()) == expected(FIXED_RULES)


def test_spark_joins_a_models_signals_takes_history_and_checks_drift(spark, tmp_path):
    table = STAMPED.sort_by("row")
    past, today = map(spark.createDataFrame, (table[:600], table[600:]))
    with pytest.raises(InputError, match="Spark trains no model"):
        ruleagent.apply(LOSS_RULES, today, **ROLES)
    on_losses = Rule(id="a", when="loss_mean > p50", weight=0.1, found={"share": 0.05})
    on_fit = Rule(id="b", by="fit", curve=((0, 0), (1, 1)), found={"share": 1, "mean_factor": 0.99})
    rules = RuleSet(rules=(on_losses, on_fit))
    file = tmp_path / "losses.parquet"
    with pytest.warns(ruleagent.DriftWarning) as warned:
        local = ruleagent.apply(rules, TABLE[600:], history=TABLE[:600], signals_out=file, **ROLES)
    with pytest.raises(ruleagent.DriftError) as raised:
        signals = spark.read.parquet(str(file))
        ruleagent.apply(rules, today, history=past, signals=signals, fail_on_drift=True, **ROLES)
    assert str(raised.value) == str(warned[0].message)
    assert "Rule b has a mean factor" in str(raised.value)
    assert in_full(raised.value.result.toArrow()) == in_full(local)


def test_spark_reads_a_time_with_no_zone_as_utc(spark):
    # New York's clocks skip the hour between them.
    time = "TIMESTAMP_NTZ '2024-03-10 01:30' + id * INTERVAL 2 HOURS"
    rows = f"SELECT 'u' AS user, id AS item, {time} AS time FROM range(2)"
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        scored = ruleagent.apply(
            RuleSet(rules=(Rule(id="1", when="gap_before = 7200", weight=0),)), spark.sql(rows)
        )
        assert sorted(scored.select("item", "ra_weight").collect()) == [(0, 1), (1, 0)]
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")


def test_side_tables_on_spark_as_frames_or_sent_from_here(spark):
    log, items, conflicting = (
        spark.createDataFrame(pa.Table.from_pandas(frame, preserve_index=False))
        for frame in (sided.LOG, sided.ITEMS, sided.CONFLICTING)
    )
    horror, _, free, *_ = sided.RULES.rules
    scored = ruleagent.apply(
        RuleSet(format_version=2, rules=(horror, free)), log, items=items, users=sided.USERS
    ).toArrow()
    assert scored.column_names[:-5] == list(sided.LOG.columns)
    assert weights_of(scored) == [0.5, 1, 0.5, 0.0625, 0.125, 1, 1, 1]
    with pytest.raises(Exception, match="repeats an ID with different values"):
        ruleagent.apply(RuleSet(rules=(horror,)), log, items=conflicting).collect()


@pytest.mark.parametrize(
    ("item", "dotted", "exported"),
    [
        ("record", None, False),
        ("json", None, False),
        ("flat", None, True),
        ("json", ["flat.how.stars"], True),
    ],
)
def test_fields_of_records_of_json_and_of_flat_columns(spark, item, dotted, exported):
    records = [{"product_id": f"p{row % 2}", "how": {"stars": row}} for row in range(4)]
    columns = {"record": records, "json": list(map(json.dumps, records))}
    columns |= {"flat.product_id": ["p0", "p1"] * 2, "flat.how.stars": range(4)}
    frame = spark.createDataFrame(pa.table({"row": range(4), "user_id": ["u"] * 4} | columns))
    frame.createOrReplaceTempView("events")
    rules = RuleSet(
        columns={"user": "user_id", "item": f"{item}.product_id", "dotted": dotted},
        rules=[
            Rule(id=form, when=f'sum("{form}.how.stars") > 2', weight=0.5)
            for form in ("record", "json", "flat")
        ],
    )
    scored = (
        spark.sql(ruleagent.export(rules, dialect="spark")) if exported else ruleagent.apply(rules, frame)
    )
    assert weights_of(scored.toArrow()) == [1, 0.125, 1, 0.125]


def test_spark_gives_a_row_for_each_item_of_a_list(spark):
    low = RuleSet(rules=(Rule(id="1", when="stars < 3 and item_pairs = 2", weight=0.5),))
    scored = ruleagent.apply(low, spark.createDataFrame(BASKETS)).orderBy("row", "item_id").toArrow()
    assert scored.to_pylist() == ruleagent.apply(low, BASKETS).to_pylist()
    assert scored["ra_weight"].to_pylist() == [0.5, 1, 0.5]


@pytest.mark.parametrize("ansi", [True, False])
def test_spark_skips_a_zero_date_and_joins_a_date_to_its_time(spark, ansi):
    days = ["2024-03-01"] * 29 + ["0000-00-00"]
    log = pa.table(
        {"user": ["u"] * 30, "item": range(30), "date": days, "time": [f"10:{n:02d}" for n in range(30)]}
    )
    spark.conf.set("spark.sql.ansi.enabled", ansi)
    rules = RuleSet(rules=(Rule(id="1", when="gap_before = 60", weight=0.5),))
    scored = ruleagent.apply(rules, spark.createDataFrame(log), time_col="date", clock_col="time")
    assert [row.ra_weight for row in scored.orderBy("item").collect()] == [1, *[0.5] * 28, None]


def cases_for_spark():
    """Each takes seconds, so most are left to `make test-sweep`."""
    usual = [("day first", True, True), ("decimal commas", False, False), ("list", False, True)]
    cases = [(*case, ansi) for case in CASES for ansi in (True, False)]
    return [pytest.param(*case, marks=[pytest.mark.sweep] * (case not in usual)) for case in cases]


@pytest.mark.parametrize(("name", "as_time", "ansi"), cases_for_spark())
def test_spark_agrees_with_a_run(spark, name, as_time, ansi):
    # One mode gets the exported query, and the other a frame.
    exported = (CASES.index((name, as_time)) + ansi + SEED) % 2

    def on_spark(rules, name, roles):
        frame = spark.createDataFrame(table_of(name))
        frame.createOrReplaceTempView("events")
        if exported:
            rows = spark.sql(ruleagent.export(rules, dialect="spark", **roles)).collect()
            return [(row.item_id, row.ra_weight) for row in rows]
        return ruleagent.apply(rules, frame, **roles).select("item_id", "ra_weight").collect()

    spark.conf.set("spark.sql.ansi.enabled", ansi)
    assert_agrees(on_spark, name, as_time)


def with_typed_times(log):
    return pa.Table.from_pandas(log.assign(timestamp=pd.to_datetime(log.timestamp, unit="s", utc=True)))


def test_discover_on_a_spark_frame_brings_over_whole_users_only(spark, ratings):
    frame, options = spark.createDataFrame(with_typed_times(ratings)), {"effort": "light", "split": "time"}
    run = ruleagent.discover(frame, target=TARGET, max_search_pairs=2000, max_actions=6, **options)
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
    split = split_of(spark.createDataFrame(with_typed_times(log)), max_search_pairs=1200, **options)
    train = split.train
    own = PairMatcher(SignalTable(train, rest=split.unsampled_aggregates(train)))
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
def test_text_is_read_on_the_cluster_as_it_is_in_the_sample(spark, column):
    ratings = rated_log(users=66)
    spelled = {
        "timestamp": pd.to_datetime(ratings.timestamp, unit="s").dt.strftime("%d/%m/%Y %H:%M"),
        "rating": ratings.rating.astype(str).mask(ratings.index % 50 == 0, "NA"),
    }
    log = ratings[["user_id", "item_id", "rating"]].assign(**{column: spelled[column]})
    frame = spark.createDataFrame(pa.Table.from_pandas(log))
    split = split_of(frame, keep="rating >= 1", max_search_pairs=1000, split="random")
    assert len(split.all_pairs) < 0.95 * len(log)
    own = PairMatcher(SignalTable(split.all_pairs, rest=split.unsampled_aggregates(split.all_pairs)))
    kept = ratings[spelled["rating"] != "NA"] if column == "rating" else ratings
    items = split.all_pairs.item_ids.take(split.all_pairs.interactions.items).to_pylist()
    assert signal(own, "item_pairs") == kept.item_id.value_counts()[items].tolist()


def test_the_manuals_recipe_trains_mllib_on_the_weights(spark, ratings, tmp_path):
    scored = ruleagent.apply(
        RuleSet(rules=(Rule(id="low", when="rating < 4", weight=0.05),)),
        spark.createDataFrame(with_typed_times(ratings)),
    )
    scored.write.parquet(str(tmp_path / "scored"))
    manual = (ROOT / "docs" / "production.md").read_text("utf-8")
    recipe, names = re.search(r"MLlib's ALS.*?```python\n(.*?)```", manual, re.DOTALL)[1], {"spark": spark}
    for folder in ("scored", "checkpoints"):
        recipe = recipe.replace(f'"{folder}"', repr(str(tmp_path / folder)))
    # By default it cuts even this log into a hundred blocks, and runs more rounds than it needs.
    exec(recipe.replace("seed=0", "seed=0, numUserBlocks=1, numItemBlocks=1, maxIter=4"), names)
    # A user rates as many items of another group as of their own. Only the weights tell which is which.
    of_own_group = [
        int(names["item_ids"][pick.item][1:]) // 20 == int(names["user_ids"][row.user]) % 5
        for row in names["best"].collect()
        for pick in row.recommendations
    ]
    assert len(of_own_group) == 20 * ratings.user_id.nunique()
    assert np.mean(of_own_group) > 0.9
