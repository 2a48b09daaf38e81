"""Files in the shapes that public data sets and analytics tools give."""

import bz2
import gzip
import json
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ruleagent
from helpers import in_small_pieces, log_of
from ruleagent import InputError, Rule, RuleSet

NOW = 1_700_000_000
CSV = "user,item\na,x\nb,y\n"
SESSIONS = [
    {
        "session": 1,
        "events": [{"aid": 7, "ts": NOW, "type": "view"}, {"aid": 8, "ts": NOW + 9, "type": "cart"}],
    },
    {"session": 2, "events": []},
    {"session": 3, "events": [{"aid": 7, "ts": NOW + 20, "type": "cart"}]},
]
ON_CARTS = RuleSet(rules=(Rule(id="1", when="\"events.type\" = 'cart'", weight=0.5),))


def saved(tmp_path, content, name="log"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def pairs_of(source, **options):
    events = log_of(source, **options).events()
    return list(zip(events.users.decode().to_pylist(), events.items.decode().to_pylist(), strict=True))


@pytest.mark.parametrize(
    "odd",
    [
        {30: '"open'},
        {30: '"open', 70: 'twelve 12"'},
        {30: '"Go" West', 31: "Go West"},
        {30: '"Heroes"', 90: '7" mix'},
    ],
)
def test_a_tsv_that_does_not_quote_keeps_every_row_and_cell(odd, tmp_path, monkeypatch):
    rows = [(f"u{row % 9}", odd.get(row, f"song {row}")) for row in range(100)]
    path = saved(tmp_path, "user\titem\tplays\n" + "".join(f"{user}\t{item}\t3\n" for user, item in rows))
    assert pairs_of(path) == rows
    in_small_pieces(monkeypatch, 7)
    assert pairs_of(path) == rows
    ruleagent.apply(RuleSet(), path, out=tmp_path / "out.tsv")
    assert pairs_of(tmp_path / "out.tsv") == rows
    monkeypatch.undo()
    assert pairs_of(tmp_path / "out.tsv") == rows


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_packed_files(pack, tmp_path):
    assert pairs_of(saved(tmp_path, pack(CSV.encode()))) == [("a", "x"), ("b", "y")]


def test_a_zip_of_one_file_is_read_and_one_of_several_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        for name in ("data/", "data/log.csv", "__MACOSX/data/._log.csv"):
            archive.writestr(name, CSV)
    assert pairs_of(tmp_path / "log.zip") == [("a", "x"), ("b", "y")]
    with zipfile.ZipFile(tmp_path / "log.zip", "a") as archive:
        archive.writestr("items.csv", CSV)
    with pytest.raises(InputError, match=r"holds 2 files \(data/log.csv, items.csv\)"):
        log_of(tmp_path / "log.zip")


def test_a_gzip_of_one_endless_line_is_refused_before_it_is_unpacked(tmp_path):
    # It is cut off, so reading to its end would give another error.
    endless = gzip.compress(b"a" * 1_000_000) * 4000 + b"\x1f\x8b cut"
    with pytest.raises(InputError, match=r"Line 1 of big\.gz is too long"):
        log_of(saved(tmp_path, endless, "big.gz"))


@pytest.mark.parametrize("indent", [None, 2])
def test_json_arrays_and_objects_that_span_lines(indent, tmp_path):
    records = [{"user": "a", "item": 10**19}, {"user": "b", "item": None}]
    for text in (
        json.dumps(records, indent=indent),
        "\n".join(json.dumps(record, indent=2) for record in records),
    ):
        assert pairs_of(saved(tmp_path, text)) == [("a", str(10**19))]
        assert log_of(tmp_path / "log").first_skipped() == {"no item": "record 2"}


def test_json_below_a_comment_is_not_taken_for_a_table(tmp_path):
    path = saved(tmp_path, "// March\n" + json_lines([{"user": "a", "item": "x"}] * 3))
    assert (pairs_of(path), log_of(path).first_skipped()) == (
        [("a", "x")] * 3,
        {"not a JSON object": "line 1"},
    )


def test_empty_rows_are_no_rows(tmp_path):
    report = ruleagent.inspect(saved(tmp_path, 'user,item,x\na,b,1\n,,\n \n"","",""\nc,d,2\n,\n,,,,\n'))
    assert (report["rows"], report["skipped_rows"]) == (2, 0)


@pytest.mark.parametrize("form", ["json", "parquet", "pandas"])
def test_a_list_of_events_gives_a_row_for_each(form, tmp_path, monkeypatch):
    in_small_pieces(monkeypatch, 1)
    source = pd.DataFrame(SESSIONS) if form == "pandas" else saved(tmp_path, json_lines(SESSIONS))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(SESSIONS), source)
    assert log_of(source).rows.roles.names == ["session", "events.aid", "events.ts"]
    assert pairs_of(source) == [("1", "7"), ("1", "8"), ("3", "7")]
    scored = ruleagent.apply(ON_CARTS, source)
    assert isinstance(scored, pd.DataFrame if form == "pandas" else pa.Table)
    assert pa.table(scored)["ra_weight"].to_pylist() == [1, 0.5, None, 0.5]
    assert pa.table(scored)["ra_reason"][2].as_py().endswith(" 2)")


def test_lists_that_run_side_by_side_are_paired_and_others_stay_cells():
    table = pa.table(
        {"user": ["a", "b"], "item_ids": [[1, 2], [3]], "stars": [[5, 4], [3]], "tags": [["x"], ["y", "z"]]}
    )
    columns = log_of(table).rows.columns
    assert pairs_of(table) == [("a", "1"), ("a", "2"), ("b", "3")]
    assert (columns["stars"].values.tolist(), len(columns["tags"].labels)) == ([5, 4, 3], 2)
    with pytest.raises(InputError, match="item_ids and tags differ in length at row 1"):
        log_of(table, user_col="tags")


def test_a_list_beside_the_item_is_not_opened(tmp_path):
    records = [{"user": "a", "item": "x", "seen": [{"item_id": n, "ts": NOW} for n in range(3)]}]
    assert log_of(saved(tmp_path, json_lines(records))).rows.roles.names == ["user", "item"]


@pytest.mark.parametrize("form", ["json", "arrow"])
def test_nested_names_have_roles(form, tmp_path):
    records = [
        {"userId": "a", "properties": {"products": [{"product_id": "p", "price": 3}]}, "timestamp": NOW}
    ]
    source = pa.Table.from_pylist(records) if form == "arrow" else saved(tmp_path, json_lines(records))
    assert log_of(source).rows.roles.item == "properties.products.product_id"
    assert log_of(source).rows.columns["properties.products.price"].values.tolist() == [3]


@pytest.mark.parametrize("pattern", ["N{}-0 N{}-1 N{}-0", "{}|{}|{}", "['a{}', 'a{}', 'a{}']"])
def test_lists_packed_into_text_are_refused_by_name(pattern):
    cells = [pattern.format(row % 7, (row + 1) % 7, (row + 3) % 7) for row in range(30)]
    with pytest.raises(InputError, match="item holds lists packed into text"):
        log_of({"user": range(30), "item": cells})


def test_ids_that_have_parts_are_no_lists():
    assert len(pairs_of({"user": range(30), "item": [f"v1|{100 + row}|0" for row in range(30)]})) == 30


@pytest.mark.parametrize("signed_in", [0, 3])
def test_an_empty_user_column_loses_to_a_filled_one(signed_in):
    log = {"user_id": ["u"] * signed_in + [None] * (10 - signed_in), "user_pseudo_id": range(10), "item": "x"}
    assert log_of(log).rows.roles.user == "user_pseudo_id"


@pytest.mark.parametrize("first", [lambda row: ("read", "star")[row % 2], str, lambda row: row % 2])
def test_an_event_type_a_row_number_or_a_label_is_not_taken_for_the_user(first, tmp_path):
    text = "".join(f"{first(row)},{100 + row % 9},{500 + row % 17}\n" for row in range(60))
    assert log_of(saved(tmp_path, text)).rows.roles.names == ["column2", "column3"]


def test_a_time_column_is_found_by_its_values_or_named():
    days = [f"2024-03-{row % 28 + 1:02d}" for row in range(60)]
    log = {"user": [row % 5 for row in range(60)], "item": [row % 7 for row in range(60)]}
    log["released"] = [days[item] for item in log["item"]]
    assert log_of(log).rows.roles.time is None
    assert "If it is 'released', pass --time-col" in log_of(log).notes[0]
    assert log_of(log | {"t_dat": days}).rows.roles.time == "t_dat"
    assert log_of(log | {"seen_dt": range(NOW, NOW + 60)}).rows.roles.time == "seen_dt"
    assert log_of(log | {"order_no": range(NOW, NOW + 60)}).rows.roles.time is None


def test_one_odd_value_does_not_hide_the_time_in_a_file_with_no_header(tmp_path):
    text = "".join(f"{row % 9},{row % 17},{-5 if row == 3 else NOW + row}\n" for row in range(60))
    log = log_of(saved(tmp_path, text))
    assert (log.rows.roles.time, log.first_skipped()) == ("column3", {"unreadable time": "line 4"})


def test_inspect_gives_the_range_of_times_and_the_columns_that_it_will_not_use():
    log = pd.DataFrame({"user": "u", "item": range(60), "time": range(NOW, NOW + 60), "site": "a", "x": 1})
    log = log.assign(serial=range(60), title=[f"t{row}" for row in range(60)], stars=[1, 5] * 30)
    report = ruleagent.inspect(log, ignore="x")
    assert report["time_range"] == ["2023-11-14T22:13:20Z", "2023-11-14T22:14:19Z"]
    assert {name: why[:12] for name, why in report["unused_columns"].items()} == {
        "site": "the same in ",
        "x": "ignored",
        "serial": "it rises wit",
        "title": "text with 60",
    }


def test_a_ragged_line_does_not_hide_that_a_quote_swallows_rows(tmp_path):
    lines = [f"u\t{item}\t1" for item in ['"Go', *"abc", "d\tx", *"efg", '12"']]
    assert len(pairs_of(saved(tmp_path, "\n".join(["user\titem\tn", *lines])))) == 8
    quoting = "\n".join(["user,item,n", 'u,"a, b",1', *lines]).replace("\t", ",")
    with pytest.raises(InputError, match="from line 3 on"):
        log_of(saved(tmp_path, quoting))


@pytest.mark.parametrize(
    ("record", "roles"),
    [
        (
            {"user_id": None, "customer": {"id": 1}, "line_items": [{"id": 5, "product_id": 2}]},
            ["customer.id", "line_items.product_id"],
        ),
        ({"_id": {"$oid": "a"}, "user": {"$oid": "b"}, "item": "c \ud83d"}, ["user.$oid", "item"]),
        ({"user": "a", "item_id": [1, 2], "timestamp": [NOW, NOW]}, ["user", "item_id", "timestamp"]),
        (
            {"user": "a", "item": "b", "about": {"sent_time_ms": NOW, "time": NOW}},
            ["user", "item", "about.time"],
        ),
    ],
)
def test_roles_in_records(record, roles, tmp_path):
    assert log_of(saved(tmp_path, json_lines([record]))).events().roles.names == roles


@pytest.mark.parametrize("form", [dict, json.dumps], ids=["struct", "text"])
def test_a_record_that_is_split_into_its_fields_has_no_role(form):
    records = [form({"product_id": number, "price": 5}) for number in (1, 2)]
    log = pa.table({"props": records, "who": ["a", "b"], "what": ["x", "y"]})
    assert ruleagent.inspect(log.drop_columns("what"))["users"] == 2
    assert pairs_of(log) == [("a", "1"), ("b", "2")]
    for role in ("user", "time", "clock"):
        options = {"user_col": "who", "time_col": "what", f"{role}_col": "props"}
        with pytest.raises(InputError, match=f"'props' cannot be the {role}: it is a record.*--{role}-col"):
            log_of(log, **options)
    on_price = RuleSet(rules=(Rule(id="1", when='"props.price" > 1', weight=0.5),))
    with pytest.raises(InputError, match="'props' cannot be the item"):
        ruleagent.apply(on_price, log, user_col="who", item_col="props")
    # While no field is named, the whole record may be an ID.
    assert len(set(pairs_of(log, user_col="who", item_col="props"))) == 2
