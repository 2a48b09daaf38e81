"""Columns of every type, comparisons with every type of literal, and a check of an engine against a run."""

import datetime as dt
import os
from decimal import Decimal
from functools import cache

import duckdb
import numpy as np
import psycopg
import pyarrow as pa
import pytest

from awkward import as_a_run_judges
from helpers import log_of
from ruleagent import InputError, Rule, RuleSet
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.matching import RowMatcher, find_faults, refuse_faults
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.types import faults_of

MOMENTS = [
    dt.datetime(*parts)
    for parts in [(2014, 12, 31, 23), (2015, 1, 1), (2015, 1, 1, 10), (2015, 1, 13), (2016, 2, 29)]
]
EPOCHS = [int(moment.replace(tzinfo=dt.UTC).timestamp()) for moment in MOMENTS]


def written(pattern):
    return [moment.strftime(pattern) for moment in MOMENTS]


# Each with its type in Postgres. A null follows the five values.
TIMES = {
    "timestamp": (MOMENTS, "timestamp"),
    "zoned": (pa.array(MOMENTS, pa.timestamp("us", "UTC")), "timestamptz"),
    "date": ([moment.date() for moment in MOMENTS], "date"),
    "epoch": (EPOCHS, "bigint"),
    "epoch ms": ([epoch * 1000.0 for epoch in EPOCHS], "double precision"),
    "digits": (list(map(int, written("%Y%m%d"))), "integer"),
    "iso": (written("%Y-%m-%dT%H:%M:%SZ"), "text"),
    "day first": (written("%d/%m/%Y %H:%M"), "text"),
    "in words": (written("%b %d, %Y %I:%M %p"), "text"),
    "counts": ([1, 8, 10, 2015, 2016], "integer"),
}
COLUMNS = TIMES | {
    "double": ([0.0, 1.1, 8.0, 1e7, float("nan")], "double precision"),
    "float": (pa.array([0, 1.1, 8, 10, float("inf")], pa.float32()), "real"),
    "decimal": ([Decimal(text) for text in ("0.00", "1.10", "8.00", "10.00", "-3.50")], "numeric(10, 2)"),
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
    "interval": ([dt.timedelta(seconds=count) for count in (8, 60, 36_000, 86_401, 0)], "interval"),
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
ROWS = 6


def table_of(name):
    values = pa.array(COLUMNS[name][0])
    cells = pa.concat_arrays([values, pa.nulls(1, values.type)])
    return pa.table({"user_id": ["u"] * ROWS, "item_id": range(ROWS), "x": cells})


def rules_of(tests):
    """A row's weight tells which of them fired, as each has a prime of its own."""
    rules = (Rule(id=str(n), when=f"x {test}", weight=1 / PRIMES[n]) for n, test in enumerate(tests))
    return RuleSet(rules=tuple(rules))


def roles_for(as_time):
    return {"user_col": "user_id", "item_col": "item_id", "time_col": "x" if as_time else ""}


def weights_by(engine, name, as_time, tests):
    """The weights that an engine gives under these tests of the column, or None if it refuses."""
    try:
        return [weight for _, weight in sorted(engine(rules_of(tests), name, roles_for(as_time)))]
    except Exception as error:
        refused = (InputError, duckdb.InvalidInputException, psycopg.errors.InvalidTextRepresentation)
        if not (isinstance(error, refused) or "[USER_RAISED_EXCEPTION]" in str(error)):
            raise
        return None


def a_run(rules, name, roles):
    return enumerate(row[0] for row in as_a_run_judges(rules, table_of(name), **roles))


def suits_type(test, matcher, roles):
    try:
        faults = faults_of(comparisons(parse_condition(f"x {test}")), roles)
        refuse_faults(faults, [find_faults(faults, matcher, True)])
    except InputError:
        return False
    return True


@cache
def trials(name, as_time):
    """Each literal under a random operator, and each operator under some literal.

    Gives those that a run takes, their weights in it, and one test for each way in which it refuses.
    """
    random = np.random.default_rng([SEED, *name.encode(), as_time])
    operators = random.permutation(np.resize(OPERATORS, len(LITERALS)))
    tests = [*map(str.format, operators, LITERALS), *OTHER_TESTS]
    # One run on all that are likely to be taken costs far less than a run on each.
    events = log_of(table_of(name), **roles_for(as_time)).events()
    matcher = RowMatcher(events)
    likely = [test for test in tests if suits_type(test, matcher, events.roles)]
    taken, refused = likely if weights_by(a_run, name, as_time, likely) else [], {}
    for test in [test for test in tests if test not in taken]:
        try:
            a_run(rules_of([test]), name, roles_for(as_time))
            taken.append(test)
        except InputError as error:
            refused[str(error)[-30:]] = test
    weights = weights_by(a_run, name, as_time, taken)
    return taken, [weight and pytest.approx(weight, rel=1e-12, abs=0) for weight in weights], refused.values()


def assert_agrees(engine, name, as_time):
    taken, weights, refused = trials(name, as_time)
    assert weights_by(engine, name, as_time, taken) == weights, taken
    for test in refused:
        assert weights_by(engine, name, as_time, [test]) is None, test
