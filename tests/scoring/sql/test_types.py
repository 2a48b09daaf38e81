"""Every type of column meets every type of literal and operator. All engines agree, or all refuse."""

import datetime as dt
import os
from decimal import Decimal
from functools import cache

import duckdb
import numpy as np
import psycopg
import pyarrow as pa
import pytest

import ruleagent
from awkward import as_a_run_judges
from ruleagent import InputError, Rule, RuleSet

MOMENTS = [
    dt.datetime(*each)
    for each in [(2014, 12, 31, 23), (2015, 1, 1), (2015, 1, 1, 10), (2015, 1, 13), (2016, 2, 29)]
]
EPOCHS = [int(each.replace(tzinfo=dt.UTC).timestamp()) for each in MOMENTS]


def written(pattern):
    return [each.strftime(pattern) for each in MOMENTS]


# Each with its type in Postgres. A null follows the five values.
TIMES = {
    "timestamp": (MOMENTS, "timestamp"),
    "zoned": (pa.array(MOMENTS, pa.timestamp("us", "UTC")), "timestamptz"),
    "date": ([each.date() for each in MOMENTS], "date"),
    "epoch": (EPOCHS, "bigint"),
    "epoch ms": ([each * 1000.0 for each in EPOCHS], "double precision"),
    "digits": (list(map(int, written("%Y%m%d"))), "integer"),
    "iso": (written("%Y-%m-%dT%H:%M:%SZ"), "text"),
    "day first": (written("%d/%m/%Y %H:%M"), "text"),
    "in words": (written("%b %d, %Y %I:%M %p"), "text"),
    "counts": ([1, 8, 10, 2015, 2016], "integer"),
}
COLUMNS = TIMES | {
    "double": ([0.0, 1.1, 8.0, 1e7, float("nan")], "double precision"),
    "float": (pa.array([0, 1.1, 8, 10, float("inf")], pa.float32()), "real"),
    "decimal": ([Decimal(each) for each in ("0.00", "1.10", "8.00", "10.00", "-3.50")], "numeric(10, 2)"),
    "long": ([8, 2**62, 2**62 + 1, 2**62 + 2, -(2**62)], "bigint"),
    "boolean": ([True, False, True, True, False], "boolean"),
    "t or f": (["t", "f", "t", "f", "f"], "text"),
    "yes or no": (["Yes", "no", "Y", "N", ""], "text"),
    "numbers in text": (["8", " 10 ", "1.1", "1.10", "NA"], "text"),
    "decimal commas": (["8,0", "1,1", "1.234,5", "10", "-3,5"], "text"),
    "codes": (["008", "8", "10", "2015", "12e3"], "text"),
    "words": (["home", "Zebra", "drama queen", "é", "null"], "text"),
    "mixed": (["8", "10", "home", "N", "2015-01-01"], "text"),
    "dates and gaps": (["2015-01-01", "2014-06.csv", "TBA", "0000-00-00", "2015-02-30"], "text"),
    "short years": (["01-Jan-15", "14-Jun-65", "20-Jan-95", "31-Dec-14", ""], "text"),
    "clock": (["00:00:08", "00:01:00", "10:00:00", "1 day 00:00:01", "00:00:00"], "text"),
    "interval": ([dt.timedelta(seconds=each) for each in (8, 60, 36_000, 86_401, 0)], "interval"),
    "list": ([["drama"], ["docudrama", "home"], [], ["a, b", "drama"], ["8"]], "text[]"),
    "list of numbers": ([[8], [18, 80], [], [1, 8, 2], [10]], "integer[]"),
    "empty": (pa.nulls(5, pa.string()), "text"),
}
LITERALS = [
    *("8", "1", "1.1", "2015", "20150101", "1420070400", str(2**62 + 1), "true"),
    *("'8'", "'1.10'", "'008'", "'2015'", "'f'", "'home'", "'00:01:00'"),
    *("'2015-01-01'", "'2015-01-01 10:00'", "'2015-01'", "'Jan 2015'", "'01/02/2015'"),
]
OPERATORS = ["< {}", "<= {}", "> {}", ">= {}", "= {}", "!= {}", "in [{}, '10']", "not in [{}, '10']"]
OTHER_TESTS = ["contains 'drama'", "not contains '8'", "> p50", "is null", "is not null", "* 2 > 16"]
PRIMES = [n for n in range(2, 120) if all(n % factor for factor in range(2, n))]
SEED = int(os.environ.get("RULEAGENT_TEST_SEED", 0))
# As an ordinary column, and as the log's time.
CASES = [*((name, False) for name in COLUMNS), *((name, True) for name in TIMES)]
EVERY_CASE = pytest.mark.parametrize(("name", "as_time"), CASES)
ROWS = 6


def table_of(name):
    values = pa.array(COLUMNS[name][0])
    cells = pa.concat_arrays([values, pa.nulls(1, values.type)])
    return pa.table({"user_id": ["u"] * ROWS, "item_id": range(ROWS), "x": cells})


def rules_of(tests):
    """A row's weight tells which of them fired, as each has a prime of its own."""
    rules = (Rule(id=str(n), when=f"x {test}", weight=1 / PRIMES[n]) for n, test in enumerate(tests))
    return RuleSet(rules=tuple(rules))


def weights_by(engine, name, as_time, tests):
    """None if it refuses."""
    roles = {"user_col": "user_id", "item_col": "item_id", "time_col": "x" if as_time else ""}
    try:
        return [weight for _, weight in sorted(engine(rules_of(tests), name, roles))]
    except Exception as error:
        refused = (InputError, duckdb.InvalidInputException, psycopg.errors.InvalidTextRepresentation)
        if not (isinstance(error, refused) or "[USER_RAISED_EXCEPTION]" in str(error)):
            raise
        return None


def a_run(rules, name, roles):
    return enumerate(row[0] for row in as_a_run_judges(rules, table_of(name), **roles))


@cache
def trials(name, as_time):
    """Each literal under a random operator, and each operator under some literal.

    Gives those that a run takes, with their weights, and one test for each way in which it refuses.
    """
    random = np.random.default_rng([SEED, *name.encode(), as_time])
    operators = random.permutation(np.resize(OPERATORS, len(LITERALS)))
    tests = [*map(str.format, operators, LITERALS), *OTHER_TESTS]
    taken, refused = [], {}
    for test in tests:
        try:
            a_run(
                rules_of([test]),
                name,
                {"user_col": "user_id", "item_col": "item_id", "time_col": "x" * as_time},
            )
            taken.append(test)
        except InputError as error:
            refused[str(error)[-30:]] = test
    return taken, list(refused.values())


def assert_agrees(engine, name, as_time):
    taken, refused = trials(name, as_time)
    expected = weights_by(a_run, name, as_time, taken)
    assert weights_by(engine, name, as_time, taken) == [
        each and pytest.approx(each, rel=1e-12, abs=0) for each in expected
    ], taken
    for test in refused:
        assert weights_by(engine, name, as_time, [test]) is None, test


@EVERY_CASE
def test_apply_and_duckdb_agree_with_a_run(name, as_time):
    def local(rules, name, roles):
        return enumerate(ruleagent.apply(rules, table_of(name), **roles)["ra_weight"].to_pylist())

    def on_duckdb(rules, name, roles):
        with duckdb.connect() as engine:
            engine.execute("SET TimeZone = 'Asia/Kolkata'").register("events", table_of(name))
            query = ruleagent.export(rules, dialect="duckdb", **roles)
            return engine.sql(query).select("item_id", "ra_weight").fetchall()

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


def cases_for_spark():
    """Each takes seconds, so most are left to `make test-sweep`."""
    usual = [("day first", True), ("decimal commas", False), ("list", False)]
    return [pytest.param(*case, marks=[pytest.mark.sweep] * (case not in usual)) for case in CASES]


@pytest.mark.filterwarnings("ignore:PySpark does not yet fully support pandas")
@pytest.mark.parametrize("ansi", [True, False])
@pytest.mark.parametrize(("name", "as_time"), cases_for_spark())
def test_spark_agrees_with_a_run(spark, name, as_time, ansi):
    # One mode gets the exported query, and the other a frame.
    exported = (CASES.index((name, as_time)) + ansi + SEED) % 2

    def on_spark(rules, name, roles):
        frame = spark.createDataFrame(table_of(name))
        frame.createOrReplaceTempView("events")
        if exported:
            scored = spark.sql(ruleagent.export(rules, dialect="spark", **roles))
        else:
            scored = ruleagent.apply(rules, frame, **roles)
        return scored.select("item_id", "ra_weight").collect()

    spark.conf.set("spark.sql.ansi.enabled", ansi)
    assert_agrees(on_spark, name, as_time)
