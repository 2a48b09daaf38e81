"""One log, written many ways with its telling cells anywhere, gives the clean file's weights or a cause."""

import csv
import gzip
import io
import random
from datetime import UTC, datetime, timedelta, timezone

import duckdb
import pytest

import ruleagent
from helpers import in_small_pieces
from ruleagent import InputError, Rule, RuleSet

ROWS = 150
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


def log_rows(draw):
    """Only one row tells the decimal mark, one the order of dates, and two the encoding."""
    price, date, *accents = draw.sample(range(ROWS), 4)
    return [
        (
            "José" if row in accents else f"u{draw.randrange(9)}",
            f"i{row}",
            2.5 if row == price else draw.choice([7, 1200]),
            "Zürich" if row == accents[0] else draw.choice(["Bern", 'a "b", c;\nd']),
            datetime(2024, 3, 25 if row == date else draw.randint(1, 12), draw.randrange(24), 30, tzinfo=UTC),
        )
        for row in range(ROWS)
    ]


def spelled(time, pattern, draw):
    if pattern == "spreadsheet":
        return repr(25569 + time.timestamp() / 86400)
    if "%" not in pattern:
        return str(
            int(time.timestamp()) * (draw.choice([1, 10**3, 10**6]) if pattern == "mixed units" else 1)
        )
    return time.astimezone(timezone(timedelta(hours=-5 * ("%z" in pattern)))).strftime(pattern)


def written(rows, draw, separator=",", decimal="point", pattern="seconds", ending="\n", quoting=0):
    marks = str.maketrans(".,", ",.") if decimal == "comma" else {}
    file = io.StringIO()
    writer = csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerow(["user", "item", "price", "city", "time"])
    for user, item, price, city, time in rows:
        when = spelled(time, pattern, draw).translate(marks if pattern == "spreadsheet" else {})
        writer.writerow([user, item, f"{price:,}".translate(marks), city, when])
    return file.getvalue()


def facts(path):
    report = ruleagent.inspect(path)
    return [report[key] for key in ("rows", "skipped_rows", "users", "items", "time_range", "signals")]


def exported(text, separator, tmp_path, **habits):
    (tmp_path / "table.csv").write_text(text, "utf-8", newline="")
    query = ruleagent.export(
        RULES, dialect="duckdb", user_col="user", item_col="item", time_col="time", **habits
    )
    with duckdb.connect() as engine:
        engine.execute("SET TimeZone = 'Asia/Tokyo'")
        engine.read_csv(tmp_path / "table.csv", sep=separator, all_varchar=True, header=True).create("events")
        weights = dict(engine.sql(query).select("item", "ra_weight").fetchall())
    return [weights[f"i{row}"] for row in range(ROWS)]


@pytest.mark.parametrize("seed", range(2 * len(DATES)))
def test_every_command_agrees_with_the_clean_file(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    rows, pattern = log_rows(draw), list(DATES)[seed % len(DATES)]
    clean, other = tmp_path / "clean.csv", tmp_path / "other"
    clean.write_text(written(rows, draw), "utf-8")
    wanted, weights = facts(clean), ruleagent.apply(RULES, clean)["ra_weight"].to_pylist()
    assert len(set(weights)) > 50

    separator, decimal = draw.choice(",;\t|"), draw.choice(["point", "comma"])
    text = written(rows, draw, separator, decimal, pattern, draw.choice(["\n", "\r\n"]), draw.randrange(2))
    saved = draw.choice(["", "Orders in March\n\n"]) + text + draw.choice(["", separator * 4 + "\n"])
    data = saved.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]))
    other.write_bytes(draw.choice([bytes, gzip.compress])(data))
    in_small_pieces(monkeypatch, draw.choice([9, 23, 70, 1000]))

    assert facts(other) == wanted
    assert ruleagent.apply(RULES, other)["ra_weight"].to_pylist() == weights
    assert exported(text, separator, tmp_path, decimal=decimal, date_order=DATES[pattern]) == weights


@pytest.mark.parametrize("rows_in_a_piece", [10, 1000])
def test_without_the_telling_date_every_command_refuses(rows_in_a_piece, tmp_path, monkeypatch):
    draw = random.Random(0)
    text = written(log_rows(draw), draw, pattern="%d/%m/%Y %H:%M").replace("25/03", "03/03")
    (tmp_path / "log.csv").write_text(text, "utf-8")
    in_small_pieces(monkeypatch, rows_in_a_piece)
    for command in (ruleagent.inspect, lambda log: ruleagent.apply(RULES, log)):
        with pytest.raises(InputError, match=r"cannot be told apart .*line \d+.* --date-order dmy"):
            command(tmp_path / "log.csv")
    with pytest.raises(duckdb.Error, match="Pass --date-order"):
        exported(text, ",", tmp_path, decimal="point")


def test_one_byte_of_another_encoding_does_not_split_a_user(tmp_path, monkeypatch):
    lines = [f"José,i{row},x\n".encode() for row in range(300)]
    lines[200] = b"Ann,i,caf\xe9\n"
    (tmp_path / "log.csv").write_bytes(b"user,item,note\n" + b"".join(lines))
    in_small_pieces(monkeypatch, 20)
    report = ruleagent.inspect(tmp_path / "log.csv")
    assert (report["users"], "not all UTF-8" in report["notes"][0]) == (2, True)
    rules = RuleSet(rules=(Rule(id="1", when="user_pairs = 299", weight=0),))
    assert ruleagent.apply(rules, tmp_path / "log.csv")["ra_weight"].to_pylist().count(0) == 299
