"""Local `apply`, the exported query and Spark all give a row the weight that a run gives it."""

import duckdb
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
import sqlglot
from sqlglot import exp

import ruleagent
import sided
from awkward import (
    COLUMN_CONDITIONS,
    COLUMN_RULES,
    DWELL,
    ROLES,
    SIGNAL_CONDITIONS,
    SIGNAL_RULES,
    SOURCE,
    as_a_run_judges,
    awkward_log,
)
from generated import dated_log, random_rules
from ruleagent import InputError, Rule, RuleSet

LOG = awkward_log()
TABLE = pa.Table.from_pandas(LOG, preserve_index=False)
SHUFFLED = pa.Table.from_pandas(LOG.sample(frac=1, random_state=1), preserve_index=False)
BOTH = pytest.mark.parametrize("rules", [SIGNAL_RULES, COLUMN_RULES], ids=["signals", "columns"])
SEEDS = pytest.mark.parametrize("seed", range(5))
DATED = dated_log()
DATED_TABLE = pa.Table.from_pandas(DATED.sample(frac=1, random_state=1), preserve_index=False)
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
LOSS_RULES = RuleSet(rules=(Rule(id="1", when="loss_swings(0.6, p70) > 0 or loss_mean > p90", weight=0),))


def expected(rules, log=LOG):
    return [(weight, rule) for weight, rule, *_ in as_a_run_judges(rules, log, **ROLES)]


def results(table, columns=("ra_weight", "ra_rule")):
    return [tuple(row[name] for name in columns) for row in table.sort_by("row").to_pylist()]


def in_full(scored):
    """As `as_a_run_judges` gives them."""
    rows = results(scored, ("ra_weight", "ra_rule", "ra_reason", "ra_confidence"))
    return [row if row[0] is not None else (None,) * 4 for row in rows]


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


def on_duckdb(query, **tables):
    with duckdb.connect() as engine:
        for name, table in tables.items():
            engine.register(name, table)
        return engine.sql(query).to_arrow_table()


@BOTH
def test_every_rule_of_the_fixture_decides_some_row(rules):
    assert {rule for _, rule in expected(rules)} >= {
        rule.id for rule in rules.walk() if rule.weight is not None
    }


@BOTH
def test_local_apply_gives_a_runs_weights_rules_and_reasons_in_any_order_of_rows(rules):
    scored = ruleagent.apply(rules, SHUFFLED, **ROLES)
    assert in_full(scored) == as_a_run_judges(rules, LOG, **ROLES)
    got = results(scored, ("ra_weight", "ra_reason"))
    assert all(reason.startswith("Skipped: no") for weight, reason in got if weight is None)


@SEEDS
def test_generated_rules_give_the_same_bits_in_a_run_in_apply_and_on_duckdb(seed):
    rules = RuleSet.from_yaml(random_rules(seed).to_yaml())
    assert rules == random_rules(seed)
    judged = as_a_run_judges(rules, DATED, **ROLES)
    assert in_full(ruleagent.apply(rules, DATED_TABLE, **ROLES)) == judged
    query = ruleagent.export(rules, dialect="duckdb", **ROLES)
    assert results(on_duckdb(query, events=DATED_TABLE)) == [row[:2] for row in judged]


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_generated_rules_parse_in_the_dialects_that_are_not_run(dialect):
    (query,) = sqlglot.parse(ruleagent.export(random_rules(0, 12), dialect=dialect, **ROLES), read=dialect)
    assert query.named_selects[-2:] == ["ra_weight", "ra_rule"]


def test_more_factors_than_one_expression_holds_multiply():
    rules = [Rule(id=str(n), when=f"row >= {n}", weight=0.9) for n in range(70)]
    scored = ruleagent.apply(
        RuleSet(format_version=2, rules=rules),
        pd.DataFrame({"user": "u", "item": range(70), "row": range(70)}),
    )
    assert scored.ra_weight.tolist() == pytest.approx([0.9 ** (row + 1) for row in range(70)])


@pytest.mark.parametrize("when", SIGNAL_CONDITIONS + COLUMN_CONDITIONS)
def test_each_condition_alone_on_duckdb(when):
    rules = RuleSet(format_version=3, derive=COLUMN_RULES.derive, rules=(Rule(id="1", when=when, weight=0),))
    assert results(
        on_duckdb(ruleagent.export(rules, dialect="duckdb", **ROLES), events=SHUFFLED)
    ) == expected(rules)


@BOTH
def test_the_query_on_duckdb_keeps_the_tables_columns_and_adds_two(rules):
    query = ruleagent.export(rules, dialect="duckdb", table='"my ""log"".v2"', **ROLES)
    result = on_duckdb(query, **{'my "log".v2': SHUFFLED})
    assert result.column_names == [*LOG.columns, "ra_weight", "ra_rule"]
    assert results(result) == expected(rules)


@pytest.mark.parametrize("form", ["timestamp", "zoned", "milliseconds", "text", "digits"])
def test_the_query_takes_times_of_any_type(form):
    moments = pd.to_datetime(LOG["when"], unit="s")
    when = {
        "timestamp": moments,
        "zoned": moments.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"),
        "digits": pd.to_numeric(moments.dt.strftime("%Y%m%d%H%M%S")).astype("Int64"),
        "milliseconds": LOG["when"] * 1000,
        "text": moments.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    }[form]
    rules = RuleSet(rules=(Rule(id="1", when="gap_before <= 45 or burst_rate > 5", weight=0),))
    query = ruleagent.export(rules, dialect="duckdb", **ROLES)
    assert results(on_duckdb(query, events=LOG.assign(when=when))) == expected(rules)


def test_ages_count_from_a_given_date_in_apply_and_on_duckdb():
    assert_aged(results(ruleagent.apply(AGE_RULES, SHUFFLED, as_of=AS_OF, **ROLES)))
    query = ruleagent.export(AGE_RULES, dialect="duckdb", as_of=AS_OF, **ROLES)
    assert_aged(results(on_duckdb(query, events=SHUFFLED)))


def test_decays_in_apply_and_on_duckdb():
    scored = ruleagent.apply(DECAY_RULES, SHUFFLED, **ROLES)
    assert_decayed(results(scored))
    assert [row[2] for row in in_full(scored)] == [
        row[2] for row in as_a_run_judges(DECAY_RULES, LOG, **ROLES)
    ]
    query = ruleagent.export(DECAY_RULES, dialect="duckdb", **ROLES)
    assert_decayed(results(on_duckdb(query, events=SHUFFLED)))


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_decays_parse_in_the_dialects_that_are_not_run(dialect):
    (query,) = sqlglot.parse(ruleagent.export(DECAY_RULES, dialect=dialect, **ROLES), read=dialect)
    assert len(list(query.find_all(exp.Pow))) == 4


@pytest.mark.parametrize("term", ["item_age_days", "item_idle_days", "item_recent_share(0.02)"])
def test_an_items_recency_counts_from_a_given_date(term):
    usable = LOG.dropna(subset=["who", "when"]).query("who != ''")
    ages = ((pd.Timestamp(AS_OF).timestamp() - usable.when.astype(float)) / 86400).clip(0)
    recent = ages.groupby([usable.what, usable.who]).min().le(0.02).groupby("what").mean()
    values = {
        "item_age_days": ages.groupby(usable.what).transform("max"),
        "item_idle_days": ages.groupby(usable.what).transform("min"),
        "item_recent_share(0.02)": usable.what.map(recent),
    }[term]
    rules = RuleSet(format_version=3, rules=(Rule(id="1", by=term, half_life=1),))
    weights = ruleagent.apply(rules, LOG, as_of=AS_OF, **ROLES).ra_weight.dropna()
    assert weights.tolist() == pytest.approx((0.5**values).tolist(), rel=1e-12)


def test_a_curve_on_fit_is_joined(tmp_path):
    rules = RuleSet(rules=(Rule(id="1", by="fit", curve=((0, 0), (1, 1))),))
    local = ruleagent.apply(rules, TABLE, signals_out=tmp_path / "fit.parquet", **ROLES)
    assert len(set(results(local))) > 100
    query = ruleagent.export(rules, dialect="duckdb", **ROLES)
    assert "-- fit must come from a trained model" in query
    signals = pd.read_parquet(tmp_path / "fit.parquet")
    assert results(on_duckdb(query, events=SHUFFLED, ra_loss_signals=signals)) == results(local)
    with pytest.raises(duckdb.Error, match="Write the table of signals again"):
        on_duckdb(query, events=SHUFFLED, ra_loss_signals=signals[1:])


def test_history_gives_the_weights_of_the_two_logs_together():
    past, today, whole = TABLE[:600], TABLE[600:], expected(SIGNAL_RULES)[600:]
    assert results(ruleagent.apply(SIGNAL_RULES, today, history=past, **ROLES)) == whole
    query = ruleagent.export(SIGNAL_RULES, dialect="duckdb", history_table="past", **ROLES)
    assert results(on_duckdb(query, events=today, past=past)) == whole
    assert results(ruleagent.apply(SIGNAL_RULES, today, **ROLES)) != whole


def test_a_rule_on_losses_is_joined_or_openly_left_out(tmp_path):
    local = ruleagent.apply(LOSS_RULES, TABLE, signals_out=tmp_path / "losses.parquet", **ROLES)
    assert {weight for weight, _ in results(local)} == {0, 1, None}
    notes = []
    query = ruleagent.export(LOSS_RULES, dialect="duckdb", progress=notes.append, **ROLES)
    assert "joins the table ra_loss_signals" in notes[0].text
    losses = pd.read_parquet(tmp_path / "losses.parquet")
    assert results(on_duckdb(query, events=SHUFFLED, ra_loss_signals=losses)) == results(local)

    query = ruleagent.export(LOSS_RULES, dialect="duckdb", omit_loss_rules=True, **ROLES)
    assert "-- Left out, as they rest on loss history: rule(s) 1." in query
    assert {weight for weight, _ in results(on_duckdb(query, events=SHUFFLED))} == {1, None}


def test_the_query_finds_the_losses_of_ids_that_are_floats(ratings, tmp_path):
    log = ratings[:800].assign(user_id=ratings.user_id.astype(float)).reset_index(names="row")
    local = ruleagent.apply(LOSS_RULES, log, signals_out=tmp_path / "losses.parquet")
    losses = pd.read_parquet(tmp_path / "losses.parquet")
    result = on_duckdb(ruleagent.export(LOSS_RULES, dialect="duckdb"), events=log, ra_loss_signals=losses)
    assert [weight for weight, _ in results(result)] == local["ra_weight"].tolist()


def test_a_discovered_file_needs_no_flags(run, ratings):
    rules = run.rules.model_copy(update={"rules": (Rule(id="1", when="gap_after > p50", weight=0.5),)})
    result = on_duckdb(ruleagent.export(rules, dialect="duckdb"), events=ratings.reset_index(names="row"))
    assert [weight for weight, _ in results(result)] == ruleagent.apply(rules, ratings)["ra_weight"].tolist()


@BOTH
@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_names_and_values_survive_a_parse_in_the_dialects_that_are_not_run(dialect, rules):
    (query,) = sqlglot.parse(ruleagent.export(rules, dialect=dialect, table="a-b.c.d", **ROLES), read=dialect)
    of_log = {each.name for each in query.find_all(exp.Column) if each.table == "ra_log"}
    assert {"who", "what", "when"} <= of_log <= {*LOG.columns, "*"}
    texts = {each.name for each in query.find_all(exp.Literal) if each.is_string}
    assert "r'0" in texts
    assert rules is SIGNAL_RULES or {SOURCE, "back\\slash\\", "o'clock", 'say "hi"'} <= texts | of_log


def load(postgres, table):
    kinds = ["integer", "text", "text", "bigint", "double precision", "varchar(40)", "smallint", "boolean"]
    kinds = [*kinds, "bigint", "text"][: table.num_columns]
    names = [psycopg.sql.Identifier(name).as_string() for name in table.column_names]
    postgres.execute("DROP TABLE IF EXISTS events")
    postgres.execute(f"CREATE TABLE events ({', '.join(map(' '.join, zip(names, kinds, strict=True)))})")
    with postgres.cursor().copy("COPY events FROM STDIN") as copy:
        for row in table.to_pylist():
            copy.write_row(list(row.values()))
    postgres.execute("ANALYZE events")


def on_postgres(postgres, rules, as_of=None):
    rows = postgres.execute(ruleagent.export(rules, dialect="postgres", as_of=as_of, **ROLES)).fetchall()
    return [row[-2:] for row in sorted(rows, key=lambda row: row[0])]


@SEEDS
def test_generated_rules_on_a_postgres_server(postgres, seed):
    load(postgres, DATED_TABLE)
    assert on_postgres(postgres, random_rules(seed)) == expected(random_rules(seed), DATED)


@BOTH
@pytest.mark.parametrize("time_type", ["bigint", "timestamptz"])
def test_the_query_on_a_postgres_server(postgres, rules, time_type):
    load(postgres, SHUFFLED)
    if time_type == "timestamptz":
        postgres.execute('ALTER TABLE events ALTER "when" TYPE timestamptz USING to_timestamp("when")')
        postgres.execute("ANALYZE events")
    assert on_postgres(postgres, rules) == expected(rules)
    assert_aged(on_postgres(postgres, AGE_RULES, AS_OF))


def test_decays_on_a_postgres_server_however_old_the_rows(postgres):
    load(postgres, SHUFFLED)
    assert_decayed(on_postgres(postgres, DECAY_RULES))
    assert {weight for weight, _ in on_postgres(postgres, STEEP_RULES, "2090-01-01")} == {2.0**-300, None}


@pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")
def test_decays_on_spark(spark):
    scored = ruleagent.apply(DECAY_RULES, spark.createDataFrame(SHUFFLED), **ROLES).toArrow()
    assert_decayed(results(scored))
    assert [row[2] for row in in_full(scored)] == [
        row[2] for row in as_a_run_judges(DECAY_RULES, LOG, **ROLES)
    ]


@pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")
@BOTH
def test_a_spark_frame_gets_the_same_results_without_being_collected(spark, rules, monkeypatch):
    narrow = SHUFFLED.set_column(4, DWELL, SHUFFLED[DWELL].cast(pa.float32()))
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


def test_generated_rules_on_spark(spark):
    rules = random_rules(100)
    scored = ruleagent.apply(rules, spark.createDataFrame(DATED_TABLE), **ROLES)
    assert in_full(scored.toArrow()) == as_a_run_judges(rules, DATED, **ROLES)


def test_ages_count_from_a_given_date_on_spark(spark):
    scored = ruleagent.apply(AGE_RULES, spark.createDataFrame(SHUFFLED), as_of=AS_OF, **ROLES)
    assert_aged(results(scored.select("row", "ra_weight", "ra_rule").toArrow()))


def test_the_exported_query_on_spark(spark):
    spark.createDataFrame(SHUFFLED).createOrReplaceTempView("events")
    query = ruleagent.export(COLUMN_RULES, dialect="spark", **ROLES)
    assert results(spark.sql(query).toArrow()) == expected(COLUMN_RULES)


def test_spark_joins_a_models_signals_takes_history_and_checks_drift(spark, tmp_path):
    past, today = map(spark.createDataFrame, (TABLE[:600], TABLE[600:]))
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


def test_booleans_intervals_and_stale_results_on_a_postgres_server(postgres):
    postgres.execute("DROP TABLE IF EXISTS events")
    postgres.execute("CREATE TABLE events (who text, what int, paid boolean, stay interval)")
    postgres.execute("INSERT INTO events VALUES ('u', 1, true, '30 seconds'), ('u', 2, false, '2 days')")
    rules = RuleSet(
        rules=(Rule(id="a", when="sum(paid) > 0", weight=0.5), Rule(id="b", when="stay = 172800", weight=0))
    )
    query = ruleagent.export(rules, dialect="postgres", user_col="who", item_col="what")
    assert sorted(row[1:2] + row[-1:] for row in postgres.execute(query)) == [(1, "a"), (2, "b")]
    postgres.execute("ALTER TABLE events ADD ra_weight real")
    with pytest.raises(psycopg.errors.AmbiguousColumn):
        postgres.execute(query)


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


PLACED_OR_NOT = pytest.mark.parametrize("rules", [sided.REMEMBERING, sided.RULES], ids=["placed", "by hand"])
FAULTS = (
    (sided.CONFLICTING, "repeats an ID with different values"),
    (sided.STRANGERS, "7 is not 7.0 or 007"),
)


def weights_of(table):
    return [weight for weight, _ in results(table)]


@PLACED_OR_NOT
def test_side_tables_are_joined_on_duckdb_and_their_faults_stop_the_query(rules):
    query = ruleagent.export(rules, dialect="duckdb", **sided.TABLES)
    result = on_duckdb(query, events=sided.LOG, items=sided.ITEMS, users=sided.USERS)
    assert result.column_names == [*sided.LOG.columns, "ra_weight", "ra_rule"]
    assert weights_of(result) == sided.WEIGHTS
    for items, message in (*FAULTS, (pa.Table.from_pandas(sided.ITEMS)[:0], "No item of the log")):
        with pytest.raises(duckdb.Error, match=message):
            on_duckdb(query, events=sided.LOG, items=items, users=sided.USERS)


def test_a_query_with_a_history_joins_the_side_tables_to_both():
    rules = RuleSet(format_version=2, rules=(Rule(id="1", when="user_mean(minutes) > 150", weight=0),))
    today, past = sided.LOG[2:3], sided.LOG[:2]
    query = ruleagent.export(rules, dialect="duckdb", history_table="past", items_table="items")
    assert weights_of(on_duckdb(query, events=today, past=past, items=sided.ITEMS)) == [1]
    assert weights_of(on_duckdb(query, events=today, past=past[:0], items=sided.ITEMS)) == [0]


def test_a_name_that_the_log_and_a_side_table_share_is_never_guessed_in_sql():
    tables = {"events": sided.LOG, "items": sided.ITEMS.assign(stars=1)}
    rules = (Rule(id="1", when="stars < 3", weight=0.5), Rule(id="2", when='"items.stars" = 1', weight=3))
    by_hand = RuleSet(format_version=2, rules=rules)
    with pytest.raises(duckdb.BinderException, match="Ambiguous"):
        on_duckdb(ruleagent.export(by_hand, dialect="duckdb", items_table="items"), **tables)
    placed = RuleSet(format_version=2, rules=rules, side_tables={"items": {"columns": ["items.stars"]}})
    result = on_duckdb(ruleagent.export(placed, dialect="duckdb", items_table="items"), **tables)
    local = ruleagent.apply(by_hand, sided.LOG, items=tables["items"]).ra_weight.tolist()
    assert weights_of(result) == local == [3, 3, 3, 1.5, 0.5, 3, 3, 3]


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_side_tables_parse_in_the_dialects_that_are_not_run(dialect):
    (query,) = sqlglot.parse(ruleagent.export(sided.RULES, dialect=dialect, **sided.TABLES), read=dialect)
    assert {"events", "items", "users"} <= {each.name for each in query.find_all(exp.Table)}


@PLACED_OR_NOT
def test_side_tables_on_a_postgres_server(postgres, rules):
    def weights(items):
        for name, frame in {"events": sided.LOG, "items": items, "users": sided.USERS}.items():
            kinds = (
                f'"{key}" {"bigint" if kind == "int64" else "text"}' for key, kind in frame.dtypes.items()
            )
            postgres.execute(f"DROP TABLE IF EXISTS {name}; CREATE TABLE {name} ({', '.join(kinds)})")
            with postgres.cursor().copy(f"COPY {name} FROM STDIN") as copy:
                for row in pa.Table.from_pandas(frame, preserve_index=False).to_pylist():
                    copy.write_row(list(row.values()))
        rows = postgres.execute(ruleagent.export(rules, dialect="postgres", **sided.TABLES)).fetchall()
        return [row[-2] for row in sorted(rows)]

    assert weights(sided.ITEMS) == sided.WEIGHTS
    for items, message in FAULTS:
        with pytest.raises(psycopg.DataError, match=message):
            weights(items)


def test_side_tables_on_spark_as_frames_or_sent_from_here(spark):
    log, items, conflicting = (
        spark.createDataFrame(pa.Table.from_pandas(each, preserve_index=False))
        for each in (sided.LOG, sided.ITEMS, sided.CONFLICTING)
    )
    horror, _, free, *_ = sided.RULES.rules
    scored = ruleagent.apply(
        RuleSet(format_version=2, rules=(horror, free)), log, items=items, users=sided.USERS
    ).toArrow()
    assert scored.column_names[:-4] == list(sided.LOG.columns)
    assert weights_of(scored) == [0.5, 1, 0.5, 0.0625, 0.125, 1, 1, 1]
    with pytest.raises(Exception, match="repeats an ID with different values"):
        ruleagent.apply(RuleSet(rules=(horror,)), log, items=conflicting).collect()
