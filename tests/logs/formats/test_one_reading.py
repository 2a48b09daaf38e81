"""One log, written many ways with its telling cells anywhere, gives the clean file's weights or a cause."""

import csv
import gzip
import io
import random
from datetime import UTC, datetime, timedelta, timezone
from functools import cache
from itertools import product

import duckdb
import pytest

import ruleagent
from helpers import in_small_pieces
from ruleagent import InputError, Rule, RuleSet

ROWS = 90
RULES = RuleSet(
    format_version=2,
    rules=(
        Rule(id="price", when="price > 100", weight=0.5),
        Rule(id="age", by="age_days", curve=((0, 1), (400, 0.1))),
        Rule(id="user", when="user_pairs > 16", weight=0.7),
        Rule(id="city", when="city = 'Zürich'", weight=0.9),
        Rule(id="date", when="time < '2024-03-06 12:00'", weight=0.3),
    ),
)
# Each with the order that the exported query must be told.
DATES = {
    "%Y-%m-%dT%H:%M:%S%z": None,
    "%Y-%m-%d %H:%M:%S %z UTC": None,
    "%a %b %d %Y %H:%M:%S GMT%z (Some Time)": None,
    "%b %d, %Y %I:%M %p": None,
    "%Y%m%d%H%M": None,
    "%d/%m/%Y %H:%M": "dmy",
    "%d.%m.%y %H:%M:%S": "dmy",
    "%m/%d/%Y %I:%M:%S %p": "mdy",
    "seconds": None,
    "mixed units": None,
    "spreadsheet": None,
}


def log_rows():
    """Only one row tells the decimal mark, one the order of dates, and two the encoding."""
    draw = random.Random(0)
    price, date, *accents = range(4)
    return [
        (
            "José" if row in accents else f"u{draw.randrange(5)}",
            f"i{row}",
            2.5 if row == price else draw.choice([7, 1200]),
            "Zürich" if row == accents[0] else draw.choice(["Bern", 'a "b", c;\nd']),
            datetime(2024, 3, 25 if row == date else draw.randint(1, 12), draw.randrange(24), 30, tzinfo=UTC),
        )
        for row in range(ROWS)
    ]


def format_time(time, pattern, draw):
    if pattern == "spreadsheet":
        return repr(25569 + time.timestamp() / 86400)
    if "%" not in pattern:
        per_second = draw.choice([1, 10**3, 10**6]) if pattern == "mixed units" else 1
        return str(int(time.timestamp()) * per_second)
    return time.astimezone(timezone(timedelta(hours=-5 * ("%z" in pattern)))).strftime(pattern)


def as_csv(rows, draw, separator=",", decimal="point", pattern="seconds", ending="\n", quoting=0):
    marks = str.maketrans(".,", ",.") if decimal == "comma" else {}
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerow(["user", "item", "price", "city", "time"])
    for user, item, price, city, time in rows:
        when = format_time(time, pattern, draw).translate(marks if pattern == "spreadsheet" else {})
        writer.writerow([user, item, f"{price:,}".translate(marks), city, when])
    return file.getvalue()


def facts(path):
    report = ruleagent.inspect(path)
    return [report[key] for key in ("rows", "skipped_rows", "users", "items", "time_range", "signals")]


def applied_weights(path):
    scored = ruleagent.apply(RULES, path).to_pydict()
    return dict(zip(scored["item"], scored["ra_weight"], strict=True))


@cache
def query_for(**formats):
    return ruleagent.export(
        RULES, dialect="duckdb", user_col="user", item_col="item", time_col="time", **formats
    )


def exported_weights(text, separator, tmp_path, **formats):
    (tmp_path / "table.csv").write_text(text, "utf-8", newline="")
    with duckdb.connect() as engine:
        engine.execute("SET TimeZone = 'Asia/Tokyo'")
        engine.read_csv(tmp_path / "table.csv", sep=separator, all_varchar=True, header=True).create("events")
        return dict(engine.execute(f"SELECT item, ra_weight FROM ({query_for(**formats)})").fetchall())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """What `inspect` and `apply` make of the log as a plain CSV file."""
    path = tmp_path_factory.mktemp("clean") / "clean.csv"
    path.write_text(as_csv(log_rows(), None), "utf-8")
    weights = applied_weights(path)
    assert len(set(weights.values())) > 50
    return facts(path), weights


@pytest.mark.parametrize(("case", "pattern"), list(enumerate(DATES)))
def test_every_command_agrees_with_the_clean_file(case, pattern, clean, tmp_path, monkeypatch):
    """The cases take the separators, decimal marks and encodings in turn, so that each occurs."""
    draw, (wanted, weights), path = random.Random(case), clean, tmp_path / "log"
    rows = draw.sample(log_rows(), ROWS)
    separator, decimal = ",;\t|"[case % 4], ["point", "comma", "point"][case % 3]
    text = as_csv(rows, draw, separator, decimal, pattern, draw.choice(["\n", "\r\n"]), draw.randrange(2))
    saved = draw.choice(["", "Orders in March\n\n"]) + text + draw.choice(["", separator * 4 + "\n"])
    data = saved.encode(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"][case % 5])
    path.write_bytes(draw.choice([bytes, gzip.compress])(data))
    # Written dates cost a query for each piece, so only numeric times come in the smallest.
    in_small_pieces(monkeypatch, draw.choice([40, 70, 1000]) if "%" in pattern else 9)

    assert facts(path) == wanted
    assert applied_weights(path) == weights
    assert exported_weights(text, separator, tmp_path, decimal=decimal, date_order=DATES[pattern]) == weights


def test_without_the_telling_date_every_command_refuses(tmp_path, monkeypatch):
    text = as_csv(log_rows(), None, pattern="%d/%m/%Y %H:%M").replace("25/03", "03/03")
    (tmp_path / "log.csv").write_text(text, "utf-8")
    for rows_in_a_piece, command in product([10, 1000], [ruleagent.inspect, applied_weights]):
        in_small_pieces(monkeypatch, rows_in_a_piece)
        with pytest.raises(InputError, match=r"cannot be told apart .*line \d+.* --date-order dmy"):
            command(tmp_path / "log.csv")
    with pytest.raises(duckdb.Error, match="Pass --date-order"):
        exported_weights(text, ",", tmp_path, decimal="point", date_order=None)


def test_one_byte_of_another_encoding_does_not_split_a_user(tmp_path, monkeypatch):
    lines = [f"José,i{row},x\n".encode() for row in range(300)]
    lines[200] = b"Ann,i,caf\xe9\n"
    (tmp_path / "log.csv").write_bytes(b"user,item,note\n" + b"".join(lines))
    in_small_pieces(monkeypatch, 20)
    report = ruleagent.inspect(tmp_path / "log.csv")
    assert (report["users"], "not all UTF-8" in report["notes"][0]) == (2, True)
    rules = RuleSet(rules=(Rule(id="1", when="user_pairs = 299", weight=0),))
    assert ruleagent.apply(rules, tmp_path / "log.csv")["ra_weight"].to_pylist().count(0) == 299
