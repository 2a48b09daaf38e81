"""Tables of items and of users: how they are read and joined, and what is said of them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml

import ruleagent
from helpers import in_small_pieces, invoke
from ruleagent import InputError, Rule, RuleSet
from ruleagent.core.settings import Settings
from ruleagent.learning.candidates import category_tests
from ruleagent.rules.judgement import judge
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.signals.terms import Column
from ruleagent.runs.steps.inputs import read_inputs
from sided import CONFLICTING, ITEMS, LOG, REMEMBERING, RULES, STRANGERS, USERS, WEIGHTS


def halving(when):
    return RuleSet(format_version=2, rules=(Rule(id="1", when=when, weight=0.5),))


def halved(when, log=LOG, **options):
    """The rows that meet a condition under `apply`, and the notes that it gave."""
    notes = []
    scored = ruleagent.apply(halving(when), log, progress=lambda note: notes.append(note.text), **options)
    return np.flatnonzero(np.asarray(scored["ra_weight"]) == 0.5).tolist(), " ".join(notes)


def rows_matching(when, items, **options):
    """The rows that meet a condition in a run, which is cheaper to ask than `apply`."""
    inputs = read_inputs(LOG, Settings(**options), rules=[halving(when)], sides={"items": items})
    return np.flatnonzero(inputs.matcher.mask(parse_condition(when))[inputs.pairs.of_event]).tolist()


def test_a_run_and_apply_in_pieces_give_the_same_weights_and_add_no_row_or_column(tmp_path, monkeypatch):
    settings = Settings(keep=RULES.keep, derive=RULES.derive)
    inputs = read_inputs(LOG, settings, rules=[RULES], sides={"items": ITEMS, "users": USERS})
    judged = judge(RULES.rules, inputs.matcher).weights[inputs.pairs.of_event]
    assert judged.tolist() == [weight for weight in WEIGHTS if weight is not None]
    LOG.to_parquet(tmp_path / "log.parquet")
    in_small_pieces(monkeypatch, 3)
    notes = []
    scored = ruleagent.apply(RULES, tmp_path / "log.parquet", items=ITEMS, users=USERS, progress=notes.append)
    assert scored.column_names[:-5] == list(LOG.columns)
    assert scored["ra_weight"].to_pylist() == WEIGHTS
    said = " ".join(note.text for note in notes)
    assert "For 1 of the 8 rows of log.parquet, the item table lacks the item, such as '9'" in said
    assert "lacks the user, such as 'd'" in said
    assert "1 row(s) of the item table repeat an ID, such as '2' at row 2 and row 3" in said


@pytest.mark.parametrize("name", ["items.csv.gz", "items.parquet", "items.jsonl", "items.xlsx", "german.csv"])
def test_a_side_table_is_read_like_a_log(tmp_path, name):
    items, path = ITEMS.assign(price=[1.5, 2.25, 2.25, 1000.5, 3, 4]), tmp_path / name
    writers = {
        "items.csv.gz": lambda: items.to_csv(path, index=False),
        "items.parquet": lambda: items.to_parquet(path),
        "items.jsonl": lambda: items.to_json(path, orient="records", lines=True),
        "items.xlsx": lambda: items.to_excel(path, index=False),
        "german.csv": lambda: items.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-16"),
    }
    writers[name]()
    assert rows_matching("price > 2 and genres contains 'o'", path) == [1, 2, 5]


def test_a_side_tables_dates_have_an_order_of_their_own():
    log = LOG.assign(date="01/13/2024")
    items = pd.DataFrame({"item_id": [1, 2, 3], "since": ["13/01/2020", "01/06/2020", "06/01/2020"]})
    assert halved("since > '2020-03-01'", log, items=items)[0] == [1, 5]


def test_nested_fields_are_columns_and_lists_stay_in_one_row():
    items = pa.table({"id": [1, 2], "maker": [{"land": "DE"}, {"land": "NA"}], "tags": [["x", "y"], ["y"]]})
    assert halved("\"maker.land\" = 'NA' or tags contains 'x'", items=items)[0] == [0, 1, 3, 5]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"id": [3], "item_id": [2]}, {}),
        ({"artist_id": [3], "id": [2]}, {}),
        ({"id": [3], "SKU": [2]}, {}),
        ({"item_id": [3], "ref": [2]}, {"items_id": "ref"}),
    ],
)
def test_the_id_column_is_found_or_named(columns, options):
    assert rows_matching("x = 1", pd.DataFrame(columns | {"x": [1]}), **options) == [1, 5]


def test_a_table_with_no_header_is_joined_by_its_first_column(tmp_path):
    (tmp_path / "movies.dat").write_text(
        "1::Alien (1979)::Horror|Sci-Fi\n2::Up (2009)::Comedy\n::Big::Comedy\n"
    )
    rows, said = halved("column3 contains 'Horror'", items=tmp_path / "movies.dat")
    assert rows == [0, 3]
    assert "Took the first column of movies.dat for the ID" in said
    assert "Passed over 1 row(s) of movies.dat, the first at line 3: no ID" in said


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"items": CONFLICTING},
            "different values of genres in the item table, such as '1' at row 1 and row 7",
        ),
        ({"items": STRANGERS}, "No item of .* such as '1', .* such as '001'"),
        ({"items": ITEMS.rename(columns={"item_id": "ref"})}, "Pass --items-id; the columns are ref"),
        ({"items": ITEMS, "items_id": "item"}, "no column 'item' in the item table"),
        ({"items": ITEMS.assign(item_id=None)}, "No row of the item table has an ID"),
        ({"items": ITEMS[:0]}, "In the item table: There are no rows"),
        ({"items": ITEMS, "users_id": "id"}, "--users-id names a column of the user table. Pass --users"),
    ],
)
def test_inspect_and_apply_refuse_a_table_that_cannot_be_joined(options, message):
    with pytest.raises(InputError, match=message):
        ruleagent.inspect(LOG, **options)
    with pytest.raises(InputError, match=message):
        halved("genres contains 'Horror'", **options)


def test_a_conflict_in_a_column_that_is_not_read_stops_nothing():
    assert halved("minutes > 100", items=CONFLICTING)[0] == [0, 2, 3]
    notes = ruleagent.inspect(LOG, items=CONFLICTING, ignore="genres")["notes"]
    assert any("different values of genres" in note for note in notes)
    with pytest.raises(InputError, match="different values of genres"):
        ruleagent.inspect(LOG, items=CONFLICTING, ignore="genres", target="genres = 'Comedy'")


def test_a_shared_name_stays_the_logs_and_a_side_tables_is_written_in_full():
    items, users = ITEMS.assign(stars=1, land="DE"), USERS.assign(land=["DE", "FR", "FR"])
    rows, said = halved("stars = 1", items=items)
    assert rows == [4]
    assert 'stars is the log\'s, and that of the item table is written "items.stars"' in said
    assert halved("\"items.land\" = 'DE' and \"users.land\" = 'FR'", items=items, users=users)[0] == [3, 5, 6]
    assert halved('"items.minutes" = 96', items=ITEMS)[0] == [1, 5]
    with pytest.raises(InputError, match=r'both have a column .* "items.land" or "users.land"'):
        halved("land = 'DE'", items=items, users=users)


def test_rules_that_remember_a_table_ask_for_it():
    rules = RuleSet.from_yaml(REMEMBERING.to_yaml())
    for call in (ruleagent.apply, ruleagent.check):
        with pytest.raises(
            InputError, match=r"read '(genres|minutes)', a column of the item table. Pass --items\."
        ):
            call(rules, LOG, users=USERS)
    with pytest.raises(InputError, match="Pass --users-table"):
        ruleagent.export(rules, dialect="duckdb", items_table="items")
    joined = LOG.merge(USERS, how="left")
    assert pa.array(ruleagent.apply(rules, joined, items=ITEMS).ra_weight).to_pylist() == WEIGHTS
    with pytest.raises(InputError, match="the log has such a column too"):
        ruleagent.apply(rules, joined, items=ITEMS, users=USERS)


def test_history_held_out_rows_and_sample_have_the_side_tables_too():
    assert halved("user_mean(minutes) < 150", LOG[2:3], history=LOG[:2], items=ITEMS)[0] == [0]
    inputs = read_inputs(LOG[:5], Settings(keep="minutes > 90"), test=LOG[5:], sides={"items": ITEMS})
    assert inputs.test.events().columns["minutes"].values.tolist() == [96]
    sample = ruleagent.sample(LOG, users=USERS, keep="plan = 'free'", top_users=1)
    assert sample.equals(LOG[3:5])


def test_no_command_writes_over_a_side_table(tmp_path):
    log, items, rules = (tmp_path / name for name in ("log.csv", "items.csv", "rules.yaml"))
    LOG.to_csv(log, index=False)
    ITEMS.to_csv(items, index=False)
    rules.write_text(halving("minutes > 100").to_yaml())
    for start in (("apply", rules, log), ("sample", log)):
        assert invoke(*start, "--items", items, "--out", items, "--overwrite").exit_code == 2
    assert pd.read_csv(items).shape == ITEMS.shape
    (tmp_path / "settings.toml").write_text('items = "items.csv"\ntitle_col = "genres"')
    shown = invoke("inspect", log, "--config", tmp_path / "settings.toml").stdout
    assert "items.csv, by item_id: title, genres, minutes, released" in shown
    assert "genres: the items' titles" in shown


def test_the_search_is_offered_each_label_of_a_list_that_contains_can_tell_apart():
    labels = np.array(["Action", "Live Action", "Comedy", "Crime", "Horror", "War", "7"])
    lists = ["|".join(labels[[bool(number >> bit & 1) for bit in range(7)]]) for number in range(1, 128)]
    items = pd.DataFrame({"item_id": range(127), "genres": lists, "price": range(127)})
    items["blurb"] = [f"Good, number {number}" for number in range(127)]
    matcher = read_inputs(items[["item_id"]].assign(user_id=1), Settings(), sides={"items": items}).matcher
    offered = [test.test for test in category_tests(Column("genres"), matcher)]
    assert offered == [f"contains '{genre}'" for genre in ("Comedy", "Crime", "Horror", "Live Action", "War")]
    assert list(matcher.signals.unused_columns(())) == ["blurb"]


def test_inspect_is_a_dict_that_a_notebook_shows_as_an_escaped_table():
    report = ruleagent.inspect(LOG, items=ITEMS.rename(columns={"minutes": "<script>"}))
    assert isinstance(report, dict)
    assert yaml.safe_load(yaml.safe_dump(report)) == report
    assert report["side_tables"]["items"]["unmatched_rows"] == 1
    page = report._repr_html_()
    assert page.startswith("<table")
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
