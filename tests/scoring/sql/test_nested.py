"""Rules from a nested log run on the nested table."""

import json
from itertools import product

import duckdb
import psycopg
import pyarrow as pa
import pytest
import sqlglot

import ruleagent
from ruleagent import Rule, RuleSet

RECORDS = [{"product_id": f"p{row % 2}", "how": {"stars": row}} for row in range(4)]
RULES = RuleSet(
    columns={"user": "user_id", "item": "props.product_id"},
    rules=(Rule(id="1", when='sum("props.how.stars") > 2', weight=0.5),),
)
WEIGHTS = [1, 0.5, 1, 0.5]
BASKETS = pa.table(
    {"row": [0, 1], "user_id": ["u", "v"], "item_id": [["a", "b"], ["a"]], "stars": [[1, 5], [2]]}
)
LOW = RuleSet(rules=(Rule(id="1", when="stars < 3 and item_pairs = 2", weight=0.5),))


def table_of(cells):
    return pa.table({"row": range(4), "user_id": ["u"] * 4, "props": cells})


# As a run writes them: the file says that no column has a dot in its own name.
OF_A_RUN = RuleSet(columns={"user": "user_id", "item": "props.product_id", "dotted": []}, rules=RULES.rules)
NESTED = [table_of(RECORDS), table_of(list(map(json.dumps, RECORDS)))]
NESTED_AND_FLAT = [*product([RULES, OF_A_RUN], NESTED), (RULES, NESTED[0].flatten().flatten())]


@pytest.mark.parametrize(("rules", "table"), NESTED_AND_FLAT)
def test_fields_on_duckdb(rules, table):
    with duckdb.connect() as engine:
        scored = engine.register("events", table).sql(ruleagent.export(rules, dialect="duckdb"))
        assert scored.order("row").df().ra_weight.tolist() == WEIGHTS


def test_a_run_remembers_which_dots_belong_to_a_name(ratings):
    log = ratings.rename(columns={"rating": "my.rating"}).reset_index(names="row")
    rules = RuleSet(rules=(Rule(id="1", when='"my.rating" < 3', weight=0.5),))
    run = ruleagent.train(log, rules=rules, effort="light", split="random")
    with duckdb.connect() as engine:
        found = (
            engine.register("events", log)
            .sql(ruleagent.export(run.rules, dialect="duckdb"))
            .order("row")
            .df()
        )
    assert found.ra_weight.tolist() == run.scores.ra_weight.tolist()


def test_a_list_of_items_stops_the_query():
    with duckdb.connect() as engine, pytest.raises(duckdb.Error, match="Unnest item_id first"):
        engine.register("events", BASKETS).sql(ruleagent.export(RuleSet(), dialect="duckdb")).fetchall()


@pytest.mark.parametrize("kind", ["jsonb", "text"])
def test_fields_and_a_history_on_postgres(postgres, kind):
    postgres.execute(
        f"DROP TABLE IF EXISTS events; CREATE TABLE events (row int, user_id text, props {kind})"
    )
    for row, record in enumerate(RECORDS):
        postgres.execute("INSERT INTO events VALUES (%s, 'u', %s)", [row, json.dumps(record)])
    for rules in (RULES, OF_A_RUN):
        query = ruleagent.export(rules, dialect="postgres", history_table="events")
        assert [row[-2] for row in sorted(postgres.execute(query), key=lambda row: row[0])] == WEIGHTS
    postgres.execute("ALTER TABLE events ADD item_id text[] DEFAULT '{a}'")
    with pytest.raises(psycopg.DataError, match="Unnest item_id first"):
        postgres.execute(ruleagent.export(RuleSet(), dialect="postgres"))


@pytest.mark.parametrize(("rules", "table"), NESTED_AND_FLAT[1:])
def test_fields_on_spark(spark, rules, table):
    frame = spark.createDataFrame(table)
    frame.createOrReplaceTempView("events")
    for scored in (ruleagent.apply(rules, frame), spark.sql(ruleagent.export(rules, dialect="spark"))):
        assert [row.ra_weight for row in scored.orderBy("row").collect()] == WEIGHTS


def test_spark_gives_a_row_for_each_item_of_a_list(spark):
    scored = ruleagent.apply(LOW, spark.createDataFrame(BASKETS)).orderBy("row", "item_id").toArrow()
    assert scored.to_pylist() == ruleagent.apply(LOW, BASKETS).to_pylist()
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


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_the_dialects_that_are_not_run_parse_and_snowflake_keeps_a_doubles_digits(dialect):
    query = ruleagent.export(RULES, dialect=dialect, time_col="at", history_table="past")
    assert len(sqlglot.parse(query, read=dialect)) == 1 and "'NA'" in query
    assert dialect == "bigquery" or (
        "COALESCE(CASE WHEN ABS(AS_DOUBLE(" in query and "time zone is UTC" in query
    )
