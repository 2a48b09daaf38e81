"""Local `apply` and the exported query, on DuckDB and Postgres, give a row the weight that a run gives it."""

from functools import cache

import duckdb
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
import sqlglot
from engine_cases import (
    AGE_RULES,
    AS_OF,
    BOTH,
    DATED_TABLE,
    DECAY_RULES,
    DIRTY_TABLE,
    LOG,
    LOSS_RULES,
    SHUFFLED,
    STEEP_RULES,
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
from sqlglot import exp

import ruleagent
import sided
from awkward import (
    COLUMN_CONDITIONS,
    COLUMN_RULES,
    ROLES,
    SIGNAL_CONDITIONS,
    SIGNAL_RULES,
    SOURCE,
)
from generated import random_format_3, random_rules
from ruleagent import Rule, RuleSet

SEEDS = pytest.mark.parametrize("seed", range(5))


@cache
def shared_database():
    return duckdb.connect(config={"threads": 1})


def on_duckdb(query, **tables):
    # Only its own cursor sees a registered table.
    with shared_database().cursor() as engine:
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
    assert in_full(scored) == judged(rules)
    got = results(scored, ("ra_weight", "ra_reason"))
    assert all(reason.startswith("Skipped: no") for weight, reason in got if weight is None)


@SEEDS
def test_generated_rules_give_the_same_bits_in_a_run_in_apply_and_on_duckdb(seed):
    rules = RuleSet.from_yaml(random_rules(seed).to_yaml())
    assert rules == random_rules(seed)
    assert in_full(ruleagent.apply(rules, DATED_TABLE, **ROLES)) == judged(rules, dated=True)
    query = ruleagent.export(rules, dialect="duckdb", **ROLES)
    assert results(on_duckdb(query, events=DATED_TABLE)) == expected(rules, dated=True)


@SEEDS
def test_generated_drop_rules_take_the_same_rows_in_a_run_in_apply_and_on_duckdb(seed):
    rules, names = random_format_3(seed), ("row", "ra_weight", "ra_rule", "ra_reason", "ra_confidence")
    assert RuleSet.from_yaml(rules.to_yaml()) == rules
    scored = ruleagent.apply(rules, DIRTY_TABLE, **ROLES)
    exported = on_duckdb(ruleagent.export(rules, dialect="duckdb", **ROLES), events=DIRTY_TABLE)
    assert_drops_as_a_run(rules, results(scored, names))
    assert_drops_as_a_run(rules, results(exported, names[:3]))
    issues = {rule.id: rule.issue for rule in rules.drop}
    for table in (scored, exported):
        assert all(issue == issues.get(rule) for rule, issue in results(table, ("ra_rule", "ra_issue")))


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_generated_drop_rules_parse_in_the_dialects_that_are_not_run(dialect):
    for rules in map(random_format_3, range(3)):
        (query,) = sqlglot.parse(ruleagent.export(rules, dialect=dialect, **ROLES), read=dialect)
        assert query.named_selects[-3:] == ["ra_weight", "ra_rule", "ra_issue"]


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
    assert [row[2] for row in in_full(scored)] == [row[2] for row in judged(DECAY_RULES)]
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
    of_log = {node.name for node in query.find_all(exp.Column) if node.table == "ra_log"}
    assert {"who", "what", "when"} <= of_log <= {*LOG.columns, "*"}
    texts = {node.name for node in query.find_all(exp.Literal) if node.is_string}
    assert "r'0" in texts
    assert rules is SIGNAL_RULES or {SOURCE, "back\\slash\\", "o'clock", 'say "hi"'} <= texts | of_log


def load(postgres, table):
    """Makes the awkward log the table `events` on the server."""
    kinds = ["integer", "text", "text", "bigint", "double precision", "varchar(40)", "smallint", "boolean"]
    kinds = [*kinds, "bigint", "text", "bigint"][: table.num_columns]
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
    assert on_postgres(postgres, random_rules(seed)) == expected(random_rules(seed), dated=True)


@SEEDS
def test_generated_drop_rules_on_a_postgres_server(postgres, seed):
    load(postgres, DIRTY_TABLE)
    rows = postgres.execute(ruleagent.export(random_format_3(seed), dialect="postgres", **ROLES)).fetchall()
    assert_drops_as_a_run(random_format_3(seed), [(row[0], *row[-3:-1]) for row in rows])


@pytest.mark.parametrize("time_type", ["bigint", "timestamptz"])
def test_the_query_on_a_postgres_server(postgres, time_type):
    load(postgres, SHUFFLED)
    if time_type == "timestamptz":
        postgres.execute('ALTER TABLE events ALTER "when" TYPE timestamptz USING to_timestamp("when")')
        postgres.execute("ANALYZE events")
    for rules in (SIGNAL_RULES, COLUMN_RULES):
        assert on_postgres(postgres, rules) == expected(rules)
    assert_aged(on_postgres(postgres, AGE_RULES, AS_OF))


def test_decays_on_a_postgres_server_however_old_the_rows(postgres):
    load(postgres, SHUFFLED)
    assert_decayed(on_postgres(postgres, DECAY_RULES))
    assert {weight for weight, _ in on_postgres(postgres, STEEP_RULES, "2090-01-01")} == {2.0**-300, None}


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


PLACED_OR_NOT = pytest.mark.parametrize("rules", [sided.REMEMBERING, sided.RULES], ids=["placed", "by hand"])
FAULTS = (
    (sided.CONFLICTING, "repeats an ID with different values"),
    (sided.STRANGERS, "7 is not 7.0 or 007"),
)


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


def test_a_rule_reads_side_tables_together_with_counts_by_user_and_by_item():
    when = "minutes > 100 and item_pairs > 1 and plan = 'paid' and user_pairs > 2"
    rules = RuleSet(rules=(Rule(id="1", when=when, weight=0.5),))
    query = ruleagent.export(rules, dialect="duckdb", **sided.TABLES)
    result = on_duckdb(query, events=sided.LOG, items=sided.ITEMS, users=sided.USERS)
    assert weights_of(result) == [0.5, 1, 1, 1, 1, 1, 1, 1]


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
    assert {"events", "items", "users"} <= {node.name for node in query.find_all(exp.Table)}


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
