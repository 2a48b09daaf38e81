import json
import shutil

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ruleagent
from helpers import rated_log
from pages import without_charts
from ruleagent import InputError, RuleSet
from ruleagent.runs.rows import Rows

RESULTS = ["ra_confidence", "ra_weight", "ra_rule", "ra_reason", "ra_issue"]
DROP_LOW = RuleSet.from_yaml(
    "rules: [{id: '1', label: Low, when: rating <= 2 or user_id = '0001', weight: 0}]"
)
QUICKEST = {"model": "ease", "effort": "light", "split": "time"}


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.Table])
def test_frames_come_back_as_the_same_kind(ratings, kind, tmp_path):
    source = ratings.assign(item_id=ratings.item_id.str[1:].astype(int)).set_index(ratings.index * 2)
    frame = {
        pd.DataFrame: source,
        pl.DataFrame: pl.from_pandas(source),
        pa.Table: pa.table(source.to_dict("list")),
    }[kind]
    run = ruleagent.train(frame, rules=DROP_LOW, **QUICKEST)
    for table in (
        run.scores,
        run.clean,
        run.recommend("0002"),
        run.explain(source.user_id[0], source.item_id[0]),
    ):
        assert isinstance(table, kind)
    assert len(run.clean) == ((source.rating > 2) & (source.user_id != "0001")).sum()
    assert pa.table(run.recommend("0002"))["item"].type == pa.int64()
    if kind is pd.DataFrame:
        assert run.scores.drop(columns=RESULTS).equals(source)
        assert run.clean.ra_weight.eq(1).all()
    run.save(tmp_path / "run")
    assert len(pd.read_parquet(tmp_path / "run" / "clean.parquet")) == len(run.clean)


def test_recommendations_are_unseen_items_of_the_users_own_group(run, ratings):
    items = run.recommend("0002", k=5).to_pydict()
    assert all(40 <= int(item[1:]) < 60 for item in items["item"])
    assert not set(items["item"]) & set(ratings[ratings.user_id == "0002"].item_id)
    assert items["score"] == sorted(items["score"], reverse=True)
    assert items["fallback"] == [False] * 5
    assert len(run.recommend("0002", k=10_000)) == 100 - 18


def test_users_with_nothing_to_learn_from_get_a_marked_fallback(ratings):
    run = ruleagent.train(ratings, rules=DROP_LOW, **QUICKEST)
    for user in ("0001", "nobody", 2):
        assert run.recommend(user, k=3).fallback.tolist() == [True] * 3
    assert not set(run.recommend("0001", k=200).item) & set(ratings[ratings.user_id == "0001"].item_id)


def test_recommending_for_everyone_agrees_with_one_at_a_time():
    log = rated_log(users=1100).assign(user_id=lambda frame: frame.user_id.astype(int))
    rules = RuleSet.from_yaml("rules: [{id: '1', when: user_id = 1, weight: 0}]")
    run = ruleagent.train(log, rules=rules, **QUICKEST)
    table = run.recommend_all(3, threads=2)
    assert table.equals(run.recommend_all(3, threads=1))
    assert table.user.value_counts().to_dict() == dict.fromkeys(range(1100), 3)
    assert set(table[table.fallback].user) == {1}
    for user in (0, 1, 999):
        assert table[table.user == user].item.tolist() == run.recommend(user, 3).item.tolist()


@without_charts()
def test_a_run_survives_saving_and_loading(run, run_folder, tmp_path):
    loaded = ruleagent.load(run_folder)
    assert (loaded.rules, loaded.summary, loaded.actions) == (run.rules, run.summary, run.actions)
    assert loaded.scores.equals(run.scores)
    assert loaded.recommend("0007").equals(run.recommend("0007"))
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again" / "clean.csv").read_bytes() == (run_folder / "clean.csv").read_bytes()
    assert {path.suffix for path in (run_folder / "model").iterdir()} == {".npy", ".json"}


@without_charts()
def test_nothing_is_overwritten_unasked_or_left_half_written(run, run_folder, tmp_path, monkeypatch):
    target = shutil.copytree(run_folder, tmp_path / "run")
    with pytest.raises(InputError, match="already holds a run"):
        run.save(target)
    run.save(target, overwrite=True)

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Rows, "write", full_disk)
    with pytest.raises(OSError, match="No space"):
        run.save(target, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert ruleagent.load(target).verdict == run.verdict

    (target / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"would lose notes\.txt"):
        run.save(target, overwrite=True)
    with pytest.raises(InputError, match="not a run folder"):
        run.save(tmp_path, overwrite=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", json.dumps({"format_version": 4}), "Upgrade ruleagent"),
        ("summary.json", "{", "damaged"),
        ("scores.parquet", "", "damaged"),
        ("model/ids.json", json.dumps({"users": [], "items": []}), "do not fit"),
    ],
)
def test_a_damaged_or_newer_run_is_refused(run_folder, tmp_path, name, content, message):
    folder = shutil.copytree(run_folder, tmp_path / "run")
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        ruleagent.load(folder)


def test_rows_that_are_packed_and_saved_in_parts_are_those_of_one_part(ratings, tmp_path, monkeypatch):
    rules = ruleagent.RuleSet(rules=(ruleagent.Rule(id="1", when="rating < 2", weight=0),))
    whole = ruleagent.train(ratings, rules=rules, **QUICKEST)
    monkeypatch.setattr("ruleagent.runs.rows._ROWS_AT_ONCE", 1000)
    in_parts = ruleagent.train(ratings, rules=rules, **QUICKEST, out=tmp_path / "run")
    assert in_parts.scores.equals(whole.scores)
    assert ruleagent.load(tmp_path / "run").scores["ra_reason"].to_pylist() == whole.scores.ra_reason.tolist()
    assert pd.read_parquet(tmp_path / "run" / "clean.parquet").equals(whole.clean.reset_index(drop=True))


def test_an_id_that_pandas_wrote_with_a_point_is_found_without_it(tmp_path):
    log = rated_log(users=40)
    log = log.assign(user_id=log.user_id.astype(float).astype(str), item_id=log.item_id.str[1:].astype(float))
    log.loc[log.user_id == "9.0", "user_id"] = "8"
    log.to_csv(tmp_path / "log.csv", index=False)
    run, item = ruleagent.train(tmp_path / "log.csv", effort="light"), int(log.item_id.iloc[0])
    assert run.explain(7).equals(run.explain("7.0"))
    assert run.recommend(7).equals(run.recommend("7.0"))
    assert not any(run.recommend_for_items([item])["fallback"].to_pylist())
    # Where the log has both spellings, they are two users.
    assert len(run.explain(8)) == (log.user_id == "8").sum()
