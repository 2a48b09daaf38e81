"""One small log, saved in every way that people have it, gives the same pairs and signals."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

import ruleagent
from helpers import log_of
from ruleagent import InputError
from ruleagent.logs.events import Pairs
from ruleagent.rules.signals.in_duckdb import behaviour_signals

HEADER = ("user_id", "item_id", "rating", "timestamp")
LARGE = "18446744073709551615"
ROWS = [
    ("007", "tea", 4.5, 1700000002),
    ("7", "tea", 2, 1700000001),
    (LARGE, "tea", 1, 1699000000),
    ("7", "café", 3, 1700000003),
]


def text(separator=",", header=HEADER, ending="\n", rows=ROWS, time=str):
    lines = [(*row[:3], time(row[3])) for row in rows]
    return "".join(separator.join(map(str, line)) + ending for line in ([header] if header else []) + lines)


def time_formatter(pattern, hours=0):
    return lambda seconds: datetime.fromtimestamp(seconds, timezone(timedelta(hours=hours))).strftime(pattern)


def json_lines(shape=lambda row: dict(zip(HEADER, row, strict=True))):
    return "".join(json.dumps(shape(row)) + "\n" for row in ROWS).replace(f'"{LARGE}"', LARGE)


def workbook():
    book, file = Workbook(), io.BytesIO()
    book.active.append(["About this export"])
    book.active.append(["Made", "in March"])
    sheet = book.create_sheet("log")
    for row in (["Ratings"], [], HEADER):
        sheet.append(row)
    for user, item, rating, seconds in ROWS:
        when = datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
        sheet.append([7 if user == "7" else user, item, rating, when])
    book.save(file)
    return file.getvalue()


def parquet(rows=ROWS):
    return pd.DataFrame(rows, columns=HEADER).to_parquet()


FILES = {
    "tabs": text("\t"),
    "semicolons and decimal commas": text(";").replace("4.5", "4,5"),
    "tabs and decimal commas": text("\t").replace("4.5", "4,5"),
    "quoted decimal commas": text().replace("4.5", '"4,5"'),
    "bars": text("|"),
    "colons": text("::", header=None),
    "runs of spaces": text("   ", header=None),
    "spaces and a title": "Export of March\n" + text(" "),
    "padding": text(" , "),
    "padded quotes": text(", ").replace("tea", '"tea"'),
    "no header": text(header=None),
    "no header, with dates": text(header=None, time=time_formatter("%d/%m/%Y %H:%M:%S")),
    "crlf": text(ending="\r\n"),
    "cr": text(ending="\r"),
    "blank lines": text(ending="\n\n"),
    "empty cells": text() + ",,,\n",
    "titles": "Export of March\nMade on Monday, at noon\n,,,\n\n" + text(),
    "separator line": "sep=;\n" + text(";"),
    "letter case": text(header=("UserID", "Movie Id", "RATING", "TimeStamp")),
    "typed header": text("\t", header=[f"{name}:token" for name in HEADER]),
    "files end to end": text(rows=ROWS[:2]) + text(rows=ROWS[2:]),
    **{name: text().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    "late latin-1": (text(rows=ROWS[:3]) + "\n" * 2_000_000 + text(rows=ROWS[3:], header=None)).encode(
        "latin-1"
    ),
    "gzip": gzip.compress(text().encode()),
    "json lines": json_lines(),
    "nested json": json_lines(
        lambda row: {"user": {"id": row[0]}, "item": row[1], "x": row[2], "ts": row[3]}
    ),
    "gzipped json": gzip.compress(json_lines().encode()),
    "xlsx": workbook(),
    "parquet": parquet(),
    "milliseconds": text(time=lambda seconds: seconds * 10**3),
    "microseconds": text(time=lambda seconds: seconds * 10**6),
    "nanoseconds": text(time=lambda seconds: seconds * 10**9 + 123),
    "epoch and then iso": text(
        time=lambda at: time_formatter("%Y-%m-%d %H:%M:%S")(at) if at == ROWS[-1][3] else at
    ),
    "spreadsheet days": text(time=lambda seconds: 25569 + seconds / 86400),
    "a zone": text(time=time_formatter("%Y-%m-%dT%H:%M:%S%z", hours=1)),
    "a web server's times": text(time=time_formatter("%d/%b/%Y:%H:%M:%S %z", hours=-5)),
    **{
        pattern: text("\t", time=time_formatter(pattern))
        for pattern in (
            "%Y-%m-%d %H:%M:%S",
            "%Y-%m-%dT%H:%M:%S.000Z",
            "%Y-%m-%d %H:%M:%S UTC",
            "%Y/%m/%d %H:%M:%S",
            "%Y%m%d%H%M%S",
            "%d/%m/%Y %H:%M:%S",
            "%d.%m.%y %H:%M:%S",
            "%m/%d/%Y %I:%M:%S %p",
            "%d-%b-%y %H:%M:%S",
            "%B %d, %Y %I:%M:%S %p",
            "%a, %d %b %Y %H:%M:%S GMT",
            "%a %b %d %H:%M:%S +0000 %Y",
        )
    },
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_is_the_log(source, **options):
    events = log_of(source, **options).events()
    users, items, ratings, times = map(list, zip(*ROWS, strict=True))
    assert (events.users.decode().to_pylist(), events.items.decode().to_pylist()) == (users, items)
    assert events.times.tolist() == [seconds * 10**6 for seconds in times]
    rating = next(values for name, values in events.columns.items() if name not in events.roles.names)
    assert rating.values.tolist() == ratings
    return events


@pytest.mark.parametrize("name", FILES)
def test_every_form_reads_alike(tmp_path, name):
    assert_is_the_log(write(tmp_path / "log", FILES[name]))


def test_the_signals_follow_the_times_that_were_read(tmp_path):
    events = assert_is_the_log(write(tmp_path / "log", text()))
    np.testing.assert_equal(behaviour_signals(Pairs(events), 1, "")["gap_after"], [np.nan] * 3 + [2])


@pytest.mark.parametrize("form", [lambda rows: text(rows=rows), parquet], ids=["text", "parquet"])
def test_folders_globs_and_partitions(tmp_path, form):
    write(tmp_path / "day=1" / "part", form(ROWS[:1]))
    write(tmp_path / "day=2" / "part", form(ROWS[1:]))
    write(tmp_path / "day=2" / "empty", "")
    write(tmp_path / "_SUCCESS", "")
    for source in (tmp_path, tmp_path / "*" / "part", tmp_path / "**" / "par*"):
        columns = assert_is_the_log(source).columns
        assert columns["source_file"].decode().to_pylist() == ["day=1/part"] + ["day=2/part"] * 3
        assert columns["day"].values.tolist() == [1, 2, 2, 2]


def test_a_skipped_row_is_found_in_its_part(tmp_path):
    write(tmp_path / "a.jsonl", json_lines())
    write(tmp_path / "b.jsonl", json_lines() + '\n{"user_id": "a", "item_id": null}\n{"user_id": "a", "it')
    assert ruleagent.inspect(tmp_path)["first_skipped"] == {
        "no item": "line 6 of b.jsonl",
        "not a JSON object": "line 7 of b.jsonl",
    }


@pytest.mark.parametrize(
    ("order", "day"), [("dmy", "2003-02-01"), ("mdy", "2003-01-02"), ("ymd", "2001-02-03")]
)
def test_the_flag_settles_the_order(order, day):
    log = log_of({"user": ["a"], "item": ["b"], "date": ["01/02/03"]}, date_order=order)
    assert log.events().times.tolist() == [pd.Timestamp(day).value // 1000]


def test_a_frames_zone_is_honoured():
    times = pd.to_datetime(["2023-11-14 17:13:20"]).tz_localize("America/New_York")
    assert log_of({"user": ["a"], "item": ["b"], "time": times}).events().times.tolist() == [17 * 10**14]


cells = st.text(st.sampled_from("01aé日 ,;|\t\n\"':=\\"), max_size=6).map(lambda middle: f"0{middle}0")


@given(
    st.lists(
        st.tuples(cells, cells, st.integers(-(10**9), 10**9).map(lambda n: n / 16)), min_size=1, max_size=8
    ),
    st.sampled_from(",;|\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, "json"]),
)
def test_what_is_written_is_read_back(tmp_path_factory, rows, separator, encoding, ending, quoting):
    file, header = io.StringIO(), ("user", "item", "x")
    if quoting == "json":
        file.writelines(json.dumps(dict(zip(header, row, strict=True))) + ending for row in rows)
    else:
        csv.writer(file, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(
            [header, *rows]
        )
    path = write(tmp_path_factory.getbasetemp() / "written", file.getvalue().encode(encoding))
    events = log_of(path, decimal="point").events()
    columns = (
        events.users.decode().to_pylist(),
        events.items.decode().to_pylist(),
        events.columns["x"].values,
    )
    assert list(zip(*columns, strict=True)) == rows


_JUNK = st.text(st.sampled_from('ab1,;: \t\n\r"{}.'), max_size=60)


@given(st.binary(max_size=60) | _JUNK, st.booleans())
def test_any_file_is_refused_or_gives_only_ids_that_it_holds(tmp_path_factory, content, headed):
    if headed and isinstance(content, str):
        content = "user,item,time\n" + content
    try:
        log = log_of(write(tmp_path_factory.getbasetemp() / "anything", content))
    except InputError:
        return
    assert (
        log.usable.sum() + sum(log.skipped_by_cause().values())
        == len(log.raw.origins)
        == log.raw.cells.num_rows
    )
    if isinstance(content, str):
        assert set("".join(log.rows.users.labels.to_pylist())) <= set(content)


@given(st.lists(st.lists(st.sampled_from(["a", "b1", " c ", ""]), min_size=1, max_size=3), max_size=8))
def test_each_ragged_row_is_read_as_written_or_skipped(tmp_path_factory, ragged):
    rows = [["user", "item"], *[["u", "i"]] * 30, *ragged]
    log = log_of(write(tmp_path_factory.getbasetemp() / "ragged", "\n".join(map(",".join, rows))))
    events, cells = log.events(), [[cell.strip() for cell in row] for row in rows]
    whole = {line: row for line, row in enumerate(cells, 1) if len(row) == 2 and all(row)}
    read = zip(events.users.decode().to_pylist(), events.items.decode().to_pylist(), strict=True)
    assert {1: cells[0]} | dict(
        zip(log.raw.origins["line"].to_numpy()[log.usable], map(list, read), strict=True)
    ) == whole


@given(_JUNK)
def test_junk_among_good_rows_leaves_each_of_them_as_it_was(tmp_path_factory, junk):
    good = [(f"u{row}", f"i{row}", f"n{row}") for row in range(80)]
    lines = [",".join(row) for row in [("user", "item", "note"), *good]]
    content = "\n".join([*lines[:41], junk, *lines[41:]])
    try:
        events = log_of(write(tmp_path_factory.getbasetemp() / "junk", content)).events()
    except InputError as error:
        assert '"' in junk and "quot" in str(error)
        return
    read = zip(*(column.decode().to_pylist() for column in events.columns.values()), strict=True)
    assert [row for row in read if row in good] == good


@pytest.mark.parametrize(
    ("kind", "cell", "text"),
    [
        (pa.list_(pa.timestamp("ns")), [1], '["1970-01-01 00:00:00.000000001"]'),
        (
            pa.struct({"at": pa.timestamp("ns"), "n": pa.int8()}),
            (1, 2),
            '{"at": "1970-01-01 00:00:00.000000001", "n": 2}',
        ),
        (pa.map_(pa.string(), pa.duration("ns")), [("wait", 1)], '[["wait", "1"]]'),
    ],
)
def test_nested_nanoseconds_are_read_whole_without_pandas(kind, cell, text):
    log = log_of(pa.table({"user": ["a"], "item": ["b"], "x": pa.array([cell], kind)}))
    assert log.rows.columns["x"].decode().to_pylist() == [text]


def test_a_union_that_holds_nanoseconds_is_read_as_text():
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1], pa.timestamp("ns"))])
    log = log_of(pa.table({"user": ["a"], "item": ["b"], "x": union}))
    assert log.rows.columns["x"].decode().to_pylist() == ["1970-01-01 00:00:00.000000001"]
