"""Rules from a nested log run on the nested table."""

import json
from itertools import product

import duckdb
import psycopg
import pyarrow as pa
import pytest
import sqlglot
from engine_cases import BASKETS

import ruleagent
from ruleagent import Rule, RuleSet

RECORDS = [{"product_id": f"p{row % 2}", "how": {"stars": row}} for row in range(4)]
RULES = RuleSet(
    columns={"user": "user_id", "item": "props.product_id"},
    rules=(Rule(id="1", when='sum("props.how.stars") > 2', weight=0.5),),
)
WEIGHTS = [1, 0.5, 1, 0.5]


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


@pytest.mark.parametrize("dialect", ["bigquery", "snowflake"])
def test_the_dialects_that_are_not_run_parse_and_snowflake_keeps_a_doubles_digits(dialect):
    query = ruleagent.export(RULES, dialect=dialect, time_col="at", history_table="past")
    assert len(sqlglot.parse(query, read=dialect)) == 1 and "'NA'" in query
    assert dialect == "bigquery" or (
        "COALESCE(CASE WHEN ABS(AS_DOUBLE(" in query and "time zone is UTC" in query
    )
