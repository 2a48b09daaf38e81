"""Every type of column meets every type of literal and operator. All engines agree, or all refuse."""

from functools import cache

import duckdb
import pyarrow as pa
import pytest
from column_types import CASES, COLUMNS, assert_agrees, table_of

import ruleagent
from ruleagent.logs import times

EVERY_CASE = pytest.mark.parametrize(("name", "as_time"), CASES)


@pytest.fixture(scope="module", autouse=True)
def dates_parsed_once():
    """Each comparison reads the same few cells again, and each reading would start a database."""
    parse_dates = times.parse_dates
    parsed = cache(lambda texts, kind, order: parse_dates(pa.array(texts, kind), order))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            times, "parse_dates", lambda texts, order: parsed((*texts.to_pylist(),), texts.type, order)
        )
        yield


@pytest.fixture(scope="module")
def duck():
    with duckdb.connect(config={"threads": 1}) as engine:
        yield engine.execute("SET TimeZone = 'Asia/Kolkata'")


@EVERY_CASE
def test_apply_and_duckdb_agree_with_a_run(duck, name, as_time):
    def local(rules, name, roles):
        return enumerate(ruleagent.apply(rules, table_of(name), threads=1, **roles)["ra_weight"].to_pylist())

    def on_duckdb(rules, name, roles):
        query = ruleagent.export(rules, dialect="duckdb", **roles)
        rows = duck.register("events", table_of(name)).execute(query).fetchall()
        return [(row[1], row[-2]) for row in rows]

    assert_agrees(local, name, as_time)
    assert_agrees(on_duckdb, name, as_time)


@EVERY_CASE
def test_postgres_agrees_with_a_run(postgres, name, as_time):
    def on_postgres(rules, name, roles):
        return [
            (row[1], row[-2])
            for row in postgres.execute(ruleagent.export(rules, dialect="postgres", **roles))
        ]

    postgres.execute("SET timezone = 'Asia/Kolkata'; DROP TABLE IF EXISTS events")
    postgres.execute(f"CREATE TABLE events (user_id text, item_id int, x {COLUMNS[name][1]})")
    for row in table_of(name).to_pylist():
        postgres.execute("INSERT INTO events VALUES (%s, %s, %s)", list(row.values()))
    assert_agrees(on_postgres, name, as_time)
