import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from helpers import log_of, split_of
from ruleagent import InputError
from ruleagent.core.errors import unredacted
from ruleagent.logs.events import Pairs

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


def test_user_item_1_text_is_announced_as_a_guess(tmp_path):
    log = log_of(written(tmp_path, "10 20 1\n10 21 1\n11 20 1\n"))
    assert (len(log.events()), log.rows.roles.time) == (3, None)
    assert "Guessed from its position that 'column1' is the user" in unredacted(log.notes[0])


def test_adjacency_lists(tmp_path):
    events = log_of(written(tmp_path, "0 5 6 7\n1 5\n2 6 8\n")).events()
    assert events.users.decode().to_pylist() == list("000122")
    assert events.items.decode().to_pylist() == list("567568")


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
    assert log.skip_causes.decode().to_pylist() == [
        None,
        "wrong number of cells",
        "wrong number of cells",
        "no user",
        "no item",
        None,
    ]
    assert log.first_skipped() == {
        "wrong number of cells": "line 4",
        "no user": "line 6",
        "no item": "line 7",
    }
    assert log.events().columns["rating"].values.tolist() == [1, 5]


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
    assert (pairs.first_event.tolist(), pairs.latest(np.arange(3.0)).tolist()) == ([2], [1])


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
        (b"\x00\x01\x02", {}, "neither text, Parquet, Arrow nor"),
        (b"PAR1 broken", {}, "cannot be read"),
        (b"\x1f\x8b broken", {}, "damaged gzip"),
        ('"user","item"\n"a","w"\n"a","x\n"b","y"\n', {}, "line 3"),
        ("user,item,item\na,b,c\n", {}, "2 columns named 'item'"),
        ("movie_id,book_id,user\n1,2,3\n", {}, "Both 'movie_id' and 'book_id'"),
        ("a,b,c,d,e\n1,2,3,4,5\n", {}, "Pass --user-col and --item-col"),
        ("user,item,time\na,b,yesterday\n", {}, "'yesterday' in column 'time'"),
        ("user,item\n,a\n", {}, "1 no user"),
        (
            "user,item,time\na,b,01/02/2024\n",
            {},
            r"told apart in '01/02/2024' .* \(line 2\). Pass --date-order",
        ),
        (
            "user,item,time\na,b,13/02/2024\na,c,14/02/2024\na,d,02/15/2024\n",
            {},
            r"line 4\) as day/month/year",
        ),
        ("user,item,time\na,b,Spring 2023\n", {}, "as a time"),
        ("user,item,time\na,b,2023-11-14 10:00 EST\n", {}, "zone in .* EST.* ambiguous"),
        ('[\n{"user": 1,\n"item": 2', {}, "not valid JSON .* line 4"),
        (b"PK\x03\x04 broken", {}, "damaged gzip, zip or workbook"),
        pytest.param(
            "user,item\na," + "b" * 10_000_001, {}, "Line 2 .* the limit is 10,000,000", id="long line"
        ),
        pytest.param("user,item" + ",x" * 5000, {}, "5,002 columns, and the limit is 5,000", id="wide"),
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


def test_a_long_cell_and_a_cell_over_two_lines_keep_line_numbers_true(tmp_path):
    log = log_of(written(tmp_path, f'user,item,note\na,x,"two\nlines"\nb,y,{"z" * 2_000_000}\n\n,y,\n'))
    assert log.first_skipped() == {"no user": "line 6"}
    assert log.raw.cells["note"][0].as_py() == "two\nlines"


def test_skipped_rows_have_no_say_in_a_columns_type(tmp_path):
    log = log_of(written(tmp_path, text() + text() + "Total,,see above,never\n"))
    assert log.first_skipped() == {"repeated header": "line 5", "no item": "line 9"}
    assert log.events().columns["rating"].values.tolist() == [4.5, 2, 3] * 2


@pytest.mark.parametrize(
    ("cells", "options", "expected", "note"),
    [
        (['"1,234.5"', "7"], {}, [1234.5, 7], None),
        (['"1.234,5"', "7"], {}, [1234.5, 7], None),
        (["1.234", "7"], {}, [1.234, 7], None),
        (["1"] * 3000 + ["2.5"], {}, [1] * 3000 + [2.5], None),
        (['"1,234"', "7"], {}, None, "--decimal comma or --decimal point"),
        (['"1,234"', "7"], {"decimal": "comma"}, [1.234, 7], None),
        (['"1,234"', "7"], {"decimal": "point"}, [1234, 7], None),
        (["1"] * 3000 + ["n.a."], {}, None, "'n.a.' (line 3002)"),
    ],
)
def test_numbers_are_read_or_the_doubt_is_named(tmp_path, cells, options, expected, note):
    log = log_of(
        written(tmp_path, "user,item,x\n" + "".join(f"a,b,{cell}\n" for cell in cells)),
        user_col="user",
        item_col="item",
        **options,
    )
    if note is None:
        assert (log.rows.columns["x"].values.tolist(), log.notes) == (expected, ())
    else:
        assert note in unredacted(log.notes[0])


def test_a_held_out_file_follows_the_logs_dates_and_decimals():
    log = {"user": list("aa"), "item": list("xy"), "date": ["01/13/2024", "01/14/2024"], "x": ["1,5", "2"]}
    valid = {"user": ["a"], "item": ["z"], "date": ["02/01/2024"], "x": ["1,234"]}
    events = split_of(pa.table(log), pa.table(valid)).all_pairs.events
    assert (events.times[2] - events.times[1]) / 864e8 == 18
    assert events.columns["x"].values.tolist() == [1.5, 2, 1.234]


def test_a_repeated_cell_counts_for_each_of_its_rows_and_not_for_skipped_ones(tmp_path):
    def read(*last):
        rows = [f"u{row},i,{row % 3}" for row in range(400)]
        return log_of(written(tmp_path, "\n".join(["user,item,rating", *rows, *last])))

    assert read(",i,many").rows.columns["rating"].values[:3].tolist() == [0, 1, 2]
    assert "(line 402)" in read(*["u,i,many"] * 4).notes[-1]
    # Over 1% of the rows, it is no longer a stray word.
    assert read(*["u,i,many"] * 5).notes == read().notes


def test_a_character_may_lie_across_the_chunks_that_are_checked_for_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr("ruleagent.logs.formats.text._BYTES_TO_CHECK", 1)
    (file := tmp_path / "log.csv").write_bytes("user,item\na,é\n".encode())
    assert log_of(file).rows.items.labels.to_pylist() == ["é"]
    # The two bytes of é, with a letter between them.
    file.write_bytes(b"user,item\na,\xc3x\xa9\n")
    assert log_of(file).rows.items.labels.to_pylist() == ["Ãx©"]
