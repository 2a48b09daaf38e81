import gzip

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from helpers import log_of
from ruleagent import InputError
from ruleagent.data.events import Pairs

ROWS = [
    ("007", "café", "4.5", "1700000002"),
    ("7", "tea", "2", "1700000001"),
    ("7", "café", "3", "1700000003"),
]
HEADER = ("user_id", "item_id", "rating", "timestamp")


def text(separator=",", header=HEADER, ending="\n"):
    return "".join(separator.join(row) + ending for row in ([header] if header else []) + ROWS)


def written(tmp_path, content):
    path = tmp_path / "log.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        text(),
        text("\t"),
        text(";").replace("4.5", "4,5"),
        text("|"),
        text("::", header=None),
        text("  ", header=None),
        text(" , "),
        text(header=None),
        text(ending="\r\n"),
        text(ending="\r"),
        text(ending="\n\n"),
        text() + ",,,\n",
        "Export of March\n\n" + text(),
        text(header=("UserID", "Movie Id", "Rating", "TimeStamp")),
        text("\t", header=("user_id:token", "item_id:token", "rating:float", "timestamp:float")),
        text().encode("utf-8-sig"),
        text().encode("utf-16"),
        text().encode("cp1252"),
        gzip.compress(text().encode()),
    ],
)
def test_text_files_read_alike(tmp_path, content):
    events = log_of(written(tmp_path, content)).events()
    assert events.users.decode().to_pylist() == ["007", "7", "7"]
    assert events.items.decode().to_pylist() == ["café", "tea", "café"]
    assert (events.times // 10**6).tolist() == [1700000002, 1700000001, 1700000003]
    (rating,) = (values for name, values in events.columns.items() if name not in events.roles.names)
    assert rating.values.tolist() == [4.5, 2, 3]


def test_user_item_1_text_is_announced_as_a_guess(tmp_path):
    log = log_of(written(tmp_path, "10 20 1\n10 21 1\n11 20 1\n"))
    assert (len(log.events()), log.rows.roles.time) == (3, None)
    assert "Guessed from its position that 'column1' is the user" in log.notes[0]


def test_adjacency_lists(tmp_path):
    events = log_of(written(tmp_path, "0 5 6 7\n1 5\n2 6 8\n")).events()
    assert events.users.decode().to_pylist() == list("000122")
    assert events.items.decode().to_pylist() == list("567568")


def test_parts_of_a_folder_carry_their_file_name(tmp_path):
    for name in ("mon", "tue"):
        (tmp_path / f"{name}.csv").write_text(text(), "utf-8")
    for source in (tmp_path, tmp_path / "*.csv"):
        names = log_of(source).events().columns["source_file"].decode().to_pylist()
        assert names == ["mon.csv"] * 3 + ["tue.csv"] * 3


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table, "parquet"])
def test_large_integer_ids_survive(tmp_path, kind):
    columns = {"user": [16777216, 16777217, 2**63 - 1], "item": ["NA", "007", "7"]}
    if kind == "parquet":
        pd.DataFrame(columns).to_parquet(tmp_path / "log.parquet")
    events = log_of(tmp_path / "log.parquet" if kind == "parquet" else kind(columns)).events()
    assert events.users.decode().to_pylist() == ["16777216", "16777217", str(2**63 - 1)]
    assert events.items.decode().to_pylist() == ["NA", "007", "7"]


def test_awkward_frame_columns():
    frame = pd.DataFrame(
        {
            "user": [1.0, np.nan, 1e15],
            "item": pd.Categorical(["a", "b", "c"]),
            "mixed": [1, "x", None],
            "tags": [[1], [], [2]],
        }
    )
    log = log_of(frame)
    assert log.events().users.decode().to_pylist() == ["1", "1000000000000000"]
    assert log.skipped_by_cause() == {"no user": 1}


def test_bad_rows_are_kept_in_place_with_their_cause(tmp_path):
    log = log_of(written(tmp_path, "user,item,rating\na,x,1\n\nb,y\nc,z,oops,3\n,x,2\nd,NA,2\ne,x,5\n"))
    assert log.skip_causes.tolist() == [
        "",
        "wrong number of cells (line 4)",
        "wrong number of cells (line 5)",
        "no user",
        "no item",
        "",
    ]
    assert log.events().columns["rating"].values.tolist() == [1, 5]


@pytest.mark.parametrize(
    "times",
    [
        [1700000000],
        [1700000000_000],
        [1700000000_000000],
        [1700000000_000000123],
        [1700000000.0],
        ["2023-11-14 22:13:20"],
        ["2023-11-14T23:13:20+01:00"],
        ["2023-11-14T22:13:20.000Z"],
        pd.to_datetime(["2023-11-14 17:13:20"]).tz_localize("America/New_York"),
    ],
)
def test_times(times):
    assert log_of({"user": ["a"], "item": ["b"], "time": times}).events().times.tolist() == [
        1700000000 * 10**6
    ]


def test_flags_override_the_header():
    columns = {"user_id": ["a"], "session": ["s"], "item_id": ["b"], "seen": [5], "time": ["soon"]}
    assert log_of(columns, user_col="session", time_col="seen").rows.roles.names == [
        "session",
        "item_id",
        "seen",
    ]
    assert log_of(columns, ignore=["time"]).rows.roles.time is None


def test_repeats_are_one_pair_whose_last_event_is_the_latest():
    pairs = Pairs(
        log_of({"user": ["a"] * 3, "item": ["x"] * 3, "time": [1700000002, 1700000002, 1700000001]}).events()
    )
    assert (len(pairs), pairs.event_counts.tolist()) == (1, [3])
    assert (pairs.first_event.tolist(), pairs.last_event.tolist()) == ([2], [1])


def test_derived_columns():
    columns = {"user": list("abc"), "item": list("xyz"), "play ms": [5, 0, 3], "length": [10, 0, 0]}
    derived = log_of(columns, derive=['seen = "play ms" / length', "left = -(seen - 1) * 100"]).rows.columns
    np.testing.assert_equal(derived["left"].values, [50, np.nan, np.nan])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("user,item\n", {}, "no rows"),
        ("just\none\ncolumn\n", {}, "only one column"),
        (b"\x00\x01\x02", {}, "neither text nor Parquet"),
        (b"PAR1 broken", {}, "cannot be read"),
        (b"\x1f\x8b broken", {}, "damaged gzip"),
        ('user,item\na,"x\nb,y\n', {}, "line 2"),
        ("user,item,item\na,b,c\n", {}, "2 columns named 'item'"),
        ("movie_id,book_id,user\n1,2,3\n", {}, "Both 'movie_id' and 'book_id'"),
        ("a,b,c,d,e\n1,2,3,4,5\n", {}, "Pass --user-col and --item-col"),
        ("user,item,time\na,b,yesterday\n", {}, "'yesterday' in column 'time'"),
        ("user,item\n,a\n", {}, "1 no user"),
        (text(), {"user_col": "userid"}, "Did you mean 'user_id'"),
        (text(), {"ignore": ["nope"]}, "no column 'nope'"),
        (text(), {"derive": ["x = __import__('os')"]}, "Cannot read --derive"),
        (text(), {"derive": ["x = item_id / 2"]}, "holds text"),
        (text(), {"derive": ["rating = 1"]}, "would replace"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        log_of(written(tmp_path, content), **options).events()
