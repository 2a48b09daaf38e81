"""Tables as lakes and analytics tools write them, and guesses that must fit a log's shape."""

import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

import ruleagent
from helpers import log_of
from ruleagent import InputError, Rule, RuleSet

ROW = np.arange(120)
LOG = pd.DataFrame(
    {"user_id": [f"u{n % 12}" for n in ROW], "item_id": [f"i{n * 7 % 23}" for n in ROW], "stars": ROW % 5 + 1}
)
TABLE = pa.Table.from_pandas(LOG, preserve_index=False).replace_schema_metadata()
WEIGHTS = [0.5 if stars < 3 else 1 for stars in LOG.stars]


def weights(log, when="stars < 3", **options):
    rules = RuleSet(rules=(Rule(id="1", when=when, weight=0.5),))
    return pa.table(ruleagent.apply(rules, log, **options))["ra_weight"].to_pylist()


def roles(log, **options):
    return tuple(log_of(log, **options).rows.roles.by_role().values())


def test_a_delta_table_gives_its_live_rows_and_a_glob_of_its_files_is_refused(tmp_path):
    write_deltalake(tmp_path, TABLE, partition_by="stars")
    DeltaTable(tmp_path).delete("user_id = 'u3'")
    scored = ruleagent.apply(RuleSet(rules=(Rule(id="1", when="stars < 3", weight=0),)), tmp_path).to_pandas()
    live = LOG[LOG.user_id != "u3"]
    assert sorted(scored[list(LOG)].values.tolist()) == sorted(live.values.tolist())
    assert (scored.ra_weight == (scored.stars >= 3)).all()
    for part in (tmp_path / "*" / "*.parquet", tmp_path / "stars=1"):
        with pytest.raises(InputError, match=r"Delta format.*Pass that folder itself"):
            ruleagent.inspect(part)


@pytest.mark.parametrize(
    ("name", "mark"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/a.commit")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, name, mark):
    for file in (tmp_path / mark, tmp_path / "data/0.parquet"):
        file.parent.mkdir()
        pq.write_table(TABLE, file)
    for path in (tmp_path, tmp_path / "data"):
        with pytest.raises(InputError, match=name):
            ruleagent.inspect(path)


def test_arrows_rarer_types_are_read(tmp_path):
    viewed = TABLE.cast(
        pa.schema({"user_id": pa.string_view(), "item_id": pa.string_view(), "stars": pa.int64()})
    )
    viewed = viewed.set_column(2, "stars", pa.array(LOG.stars.to_numpy(np.float16)))
    pq.write_table(viewed, tmp_path / "log.parquet")
    wide = pl.from_arrow(TABLE).with_columns(
        user_id=pl.Series([2**100 + n % 12 for n in range(120)], dtype=pl.Int128)
    )
    for log in (viewed, tmp_path / "log.parquet", wide):
        assert weights(log) == WEIGHTS and ruleagent.inspect(log)["users"] == 12


def test_a_null_partition_is_null_and_sidecars_are_passed_over(tmp_path):
    pq.write_to_dataset(
        pa.Table.from_pandas(LOG.assign(item_id=LOG.item_id.mask(ROW < 7))), tmp_path, ["item_id"]
    )
    for name in ("schema.pbtxt", "README.md", "stats.json"):
        (tmp_path / name).write_text("{}")
    report = ruleagent.inspect(tmp_path)
    assert (report["items"], report["skipped_by_cause"]) == (23, {"no item": 7})
    assert "Passed over README.md, schema.pbtxt, stats.json" in report["notes"][0]


@pytest.mark.parametrize("packing", ["zstd", "lz4", "gzip in a zip", "feather", "stream"])
def test_packed_files_are_read(tmp_path, packing):
    file, text = tmp_path / "log", LOG.to_csv(index=False).encode()
    if packing == "feather":
        pyarrow.feather.write_feather(TABLE, file, chunksize=50)
    elif packing == "stream":
        with pa.ipc.new_stream(str(file), TABLE.schema) as stream:
            stream.write_table(TABLE)
    elif packing == "gzip in a zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("day/log.csv.gz", gzip.compress(text))
    else:
        with pa.output_stream(file, compression=packing) as stream:
            stream.write(text)
    assert log_of(file).typed.to_pydict() == TABLE.to_pydict()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"{'user': 'a', 'item': 'b'}\n", "not JSON"),
        (b'10.0.0.1 - - [02/Jan/2020:03:04:05 +0000] "GET /a HTTP/1.1" 200 5\n', "access log"),
        (b"7:\n11,3,2005-01-02\n12,4,2005-01-03\n", "Netflix"),
        (b"Obj\x01\x04\x16avro.schema", "Avro"),
        (b"SQLite format 3\0", "database"),
    ],
)
def test_rare_formats_are_refused_by_name(tmp_path, content, name):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(InputError, match=name):
        ruleagent.inspect(tmp_path / "log")


def test_fields_are_reached_in_json_text_and_in_records():
    records = [
        {"product_id": item, "how": {"stars": stars}}
        for item, stars in zip(LOG.item_id, LOG.stars.tolist(), strict=True)
    ]
    for cells in (records, list(map(json.dumps, records))):
        log = pa.table({"user_id": LOG.user_id, "props": cells})
        assert roles(log)[:2] == ("user_id", "props.product_id")
        assert weights(log, '"props.how.stars" < 3') == WEIGHTS
        assert weights(log.append_column("item_id", TABLE["item_id"]), '"props.how.stars" < 3') == WEIGHTS


def test_durations_are_seconds_and_an_unread_column_comes_back_as_written(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,watched,version\na,x,00:00:03,1.10\na,y,1:02:03,1.9\n")
    assert weights(tmp_path / "log.csv", "watched < 60") == [0.5, 1]
    assert weights(tmp_path / "log.csv", "watched = 3723 and version != '1.10'") == [1, 0.5]
    scored = ruleagent.apply(RuleSet(), tmp_path / "log.csv").to_pydict()
    assert (scored["watched"], scored["version"]) == (["00:00:03", "1:02:03"], ["1.10", "1.9"])


@pytest.mark.parametrize(("date", "clock"), [("date", "time"), ("Order Date", "Order Time")])
def test_a_date_and_a_time_in_two_columns_are_one_time(date, clock):
    log = pd.DataFrame(
        {"user": "u", "item": list("abc"), date: "13/01/2024", clock: ["09:00", "9:00:30", "1:00 PM"]}
    )
    assert roles(log) == ("user", "item", date, clock)
    assert weights(log, "gap_before = 30 or gap_before = 14370") == [1, 0.5, 0.5]
    assert roles(log, time_col=date) == ("user", "item", date)


def test_a_duration_beside_a_date_is_no_time_of_day():
    log = pd.DataFrame(
        {
            "user": "u",
            "item": list("abc"),
            "watch_date": [f"2024-01-1{n}" for n in range(3)],
            "watch_time": "03:45:10",
        }
    )
    assert roles(log) == ("user", "item", "watch_date")


def test_a_named_index_is_a_column_and_case_does_not_count():
    items = pd.DataFrame({"item_id": LOG.item_id.unique()}).assign(Size=1).set_index("item_id")
    indexed = LOG.set_index(["user_id", "item_id"])
    assert weights(indexed, "STARS < 3 and size = 1", items=items, user_col="USER_ID") == WEIGHTS
    assert ruleagent.apply(RuleSet(), indexed).index.equals(indexed.index)
    assert weights(LOG.assign(Stars=5), "Stars < 3") == [1] * 120


def test_small_slips_are_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="path is empty"):
        weights(LOG, history="")
    with pytest.raises(InputError, match=r"no column 'age_days'. For the signal"):
        ruleagent.inspect(LOG, target="age_days > 1")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("ruleagent.logs.formats.writing.write_tables", full_disk)
    with pytest.raises(OSError, match=r"Cannot write .*out.csv: No space left"):
        ruleagent.apply(RuleSet(), LOG, out=tmp_path / "out.csv")


PRODUCTS = LOG.rename(columns={"item_id": "product_id"})


@pytest.mark.parametrize("cells", [ROW + 500, ROW % 4 + 1, 7], ids=["serial", "line of an order", "constant"])
def test_a_column_that_cannot_be_the_item_gives_way_or_is_named(cells):
    assert roles(PRODUCTS.assign(item_id=cells))[1] == "product_id"
    with pytest.raises(InputError, match=r"'item_id' is named like the item, but .* 'artist_id' could be"):
        roles(LOG.assign(item_id=cells, artist_id=ROW % 9))
    with pytest.raises(InputError, match="'app_id' is named like the item"):
        roles(LOG.drop(columns="item_id").assign(app_id=cells))
    assert "If it is not the item" in ruleagent.inspect(LOG.assign(item_id=cells))["notes"][0]


def test_users_that_hardly_repeat_do_not_give_way_in_silence():
    sparse = LOG.assign(user_id=[f"u{n * 31 % 120}" for n in ROW])
    assert roles(sparse.assign(client_id=np.resize(["ios", "web"], 120)))[0] == "user_id"
    with pytest.raises(InputError, match=r"'user_id' is named like the user, but .* 'customer_id' could be"):
        roles(sparse.assign(customer_id=ROW % 9))


def test_a_part_whose_name_starts_like_a_sidecars_is_read(tmp_path):
    LOG[:60].to_csv(tmp_path / "license-sales.csv", index=False)
    LOG[60:].to_csv(tmp_path / "web-sales.csv", index=False)
    assert weights(tmp_path) == WEIGHTS


def test_a_record_that_is_sometimes_null_is_no_empty_column(tmp_path):
    rows = ({"user": "u", "item": n, "ad": ad} for n, ad in enumerate([{"name": "x"}, None]))
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert weights(tmp_path / "log.jsonl", '"ad.name" is null') == [1, 0.5]
    with pytest.raises(InputError, match=r"no column 'ad'.*ad\.name"):
        weights(tmp_path / "log.jsonl", "ad is null")


def test_two_plausible_columns_are_both_named_unless_they_say_the_same():
    assert roles(PRODUCTS.assign(sku="s" + PRODUCTS.product_id))[1] == "product_id"
    with pytest.raises(InputError, match="Both 'product_id' and 'sku'"):
        roles(PRODUCTS.assign(sku=ROW % 9))


def test_a_filled_visitor_id_beats_a_partly_empty_user_id():
    assert roles(LOG.assign(user_id=LOG.user_id.mask(ROW % 3 == 0), distinct_id=ROW % 15))[0] == "distinct_id"


def test_a_rating_is_not_taken_for_the_item_by_its_place(tmp_path):
    LOG[["user_id", "stars"]].to_csv(tmp_path / "log.csv", header=False, index=False)
    with pytest.raises(InputError, match="Cannot tell which column"):
        roles(tmp_path / "log.csv")


def test_a_side_table_is_not_joined_on_its_row_number():
    log = pd.DataFrame({"user": "u", "film": [1, 2, 3]})
    films = pd.DataFrame({"id": [1, 2, 3], "film_id": [3, 2, 1], "genre": ["Horror", "Drama", "Comedy"]})
    options = {"when": "genre = 'Horror'", "item_col": "film"}
    assert weights(log, items=films, **options) == [1, 1, 0.5]
    with pytest.raises(InputError, match="Both 'id' and 'ref'"):
        weights(log, items=films.rename(columns={"film_id": "ref"}), **options)
    assert weights(log, items=films.rename(columns={"film_id": "sales_rank"}), **options) == [0.5, 1, 1]
