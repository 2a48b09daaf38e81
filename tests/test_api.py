import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ruleagent
from helpers import QUICK, TARGET, rated_log
from ruleagent import InputError, RuleSet
from ruleagent.runs.rows import Rows

RESULTS = ["ra_confidence", "ra_weight", "ra_rule", "ra_reason"]
DROP_LOW = RuleSet.from_yaml(
    "rules: [{id: '1', label: Low, when: rating <= 2 or user_id = '0001', weight: 0}]"
)


def test_it_finds_the_planted_cause_and_says_that_it_helped(run):
    scores = run.scores.to_pandas()
    assert scores[scores.rating <= 2].ra_weight.mean() < 0.3
    assert scores[scores.rating >= 4].ra_weight.mean() > 0.9
    assert run.verdict == "helped"
    assert list(run.summary["test"]) == ["plain", "cleaned", "shuffled", "target_only"]
    assert run.summary["interval"]["plain"]["low"] > 0


def test_a_seed_gives_the_same_bytes_on_one_and_two_threads(ratings_file, run_folder, tmp_path):
    ruleagent.discover(ratings_file, target=TARGET, threads=1, **QUICK).save(tmp_path / "run")
    assert "when:" in (run_folder / "rules.yaml").read_text()
    for name in ("rules.yaml", "scores.parquet", "actions.jsonl", "model/user_factors.npy"):
        assert (tmp_path / "run" / name).read_bytes() == (run_folder / name).read_bytes()


def test_the_test_file_changes_the_verdict_alone(ratings, tmp_path):
    log, test = ratings[:3500], ratings[3500:]
    strangers = pd.DataFrame({"user_id": ["!"], "item_id": ["!"], "rating": [99], "timestamp": [2e9]})
    for name, held in (("a", test), ("b", pd.concat([test.assign(rating=6 - test.rating), strangers]))):
        held.to_csv(tmp_path / f"{name}.csv", index=False)
        ruleagent.discover(log, test=tmp_path / f"{name}.csv", target="rating >= p60", **QUICK).save(
            tmp_path / name
        )
    for name in ("rules.yaml", "scores.parquet", "model/item_factors.npy"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    assert [ruleagent.load(tmp_path / name).verdict for name in "ab"] == ["helped", "hurt"]


def test_it_invents_no_rule_on_a_log_without_noise():
    liked = rated_log(users=300).query("rating >= 4")
    frame = liked.assign(decoy=np.random.default_rng(0).random(len(liked)))
    run = ruleagent.discover(frame, split="random")
    assert run.verdict == "no_rules"
    assert run.clean.drop(columns="ra_weight").equals(frame)
    assert run.summary["test"]["cleaned"] == run.summary["test"]["plain"]
    assert any('--target "rating >= 5"' in note for note in run.summary["notes"])


def test_every_input_row_comes_back_in_order(ratings, tmp_path):
    lines = ratings.to_csv(index=False).splitlines()
    odd = [
        ",i1,5,1700000000",
        "0003,i1",
        '0003,"=a,""b""",4.50,1700000000',
        "0003,skip,5,1700000000",
        "0003,i2,5,",
    ]
    lines[3:3] = odd
    (tmp_path / "log.csv").write_text("\n".join([*lines, lines[1]]))
    run = ruleagent.train(tmp_path / "log.csv", rules=DROP_LOW, keep="item_id != 'skip'")
    run.save(tmp_path / "run")

    scores = pd.read_parquet(tmp_path / "run" / "scores.parquet")
    given = pd.read_csv(tmp_path / "log.csv", dtype=str, keep_default_na=False).fillna("")
    assert list(scores.columns) == [*given.columns, *RESULTS]
    assert scores[["user_id", "item_id"]].values.tolist() == given[["user_id", "item_id"]].values.tolist()
    assert scores.ra_reason[2:7].tolist() == [
        "Skipped: no user (line 4)",
        "Skipped: wrong number of cells (line 5)",
        "No rule applies",
        "Skipped: not kept (line 7)",
        "Skipped: no time (line 8)",
    ]
    assert scores.ra_weight.isna().sum() == run.summary["data"]["skipped_rows"] == 4
    assert scores.ra_confidence.iloc[-1] == scores.ra_confidence.iloc[0]
    clean = pd.read_csv(tmp_path / "run" / "clean.csv", dtype=str).drop(columns="ra_weight")
    assert clean.values.tolist() == given[scores.ra_weight > 0].values.tolist()


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.Table])
def test_frames_come_back_as_the_same_kind(ratings, kind, tmp_path):
    source = ratings.assign(item_id=ratings.item_id.str[1:].astype(int)).set_index(ratings.index * 2)
    frame = {
        pd.DataFrame: source,
        pl.DataFrame: pl.from_pandas(source),
        pa.Table: pa.table(source.to_dict("list")),
    }[kind]
    run = ruleagent.train(frame, rules=DROP_LOW)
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
    assert len(run.recommend("0002", k=10_000)) == 125 - 18


def test_users_with_nothing_to_learn_from_get_a_marked_fallback(ratings):
    run = ruleagent.train(ratings, rules=DROP_LOW)
    for user in ("0001", "nobody", 2):
        assert run.recommend(user, k=3).fallback.tolist() == [True] * 3
    assert not set(run.recommend("0001", k=200).item) & set(ratings[ratings.user_id == "0001"].item_id)


def test_recommending_for_everyone_agrees_with_one_at_a_time():
    log = rated_log(users=1100).assign(user_id=lambda frame: frame.user_id.astype(int))
    rules = RuleSet.from_yaml("rules: [{id: '1', when: user_id = 1, weight: 0}]")
    run = ruleagent.train(log, rules=rules, model="ease")
    table = run.recommend_all(3, threads=2)
    assert table.equals(run.recommend_all(3, threads=1))
    assert table.user.value_counts().to_dict() == dict.fromkeys(range(1100), 3)
    assert set(table[table.fallback].user) == {1}
    for user in (0, 1, 999):
        assert table[table.user == user].item.tolist() == run.recommend(user, 3).item.tolist()


def test_saved_rules_reproduce_the_runs_weights(ratings):
    rules = RuleSet.from_yaml(
        "derive: [half = rating / 2]\nrules: [{id: '1', when: loss_mean > p80 and half < 2, weight: 0.1}]"
    )
    first = ruleagent.train(ratings, rules=rules)
    second = ruleagent.train(ratings, rules=RuleSet.from_yaml(first.rules.to_yaml()), seed=5)
    assert first.scores.ra_weight.nunique() == 2
    assert first.scores.equals(second.scores)


def test_a_run_survives_saving_and_loading(run, run_folder, tmp_path):
    loaded = ruleagent.load(run_folder)
    assert (loaded.rules, loaded.summary, loaded.actions) == (run.rules, run.summary, run.actions)
    assert loaded.scores.equals(run.scores)
    assert loaded.recommend("0007").equals(run.recommend("0007"))
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again" / "clean.csv").read_bytes() == (run_folder / "clean.csv").read_bytes()
    assert {path.suffix for path in (run_folder / "model").iterdir()} == {".npy", ".json"}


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
        ("summary.json", json.dumps({"format_version": 2}), "Upgrade ruleagent"),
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targte": TARGET}, "Did you mean 'target'"),
        ({"max_drop": 2}, "max_drop"),
        ({"model": "svd"}, "no model 'svd'"),
        ({"target": "vs_user(rating) > 0"}, "depends on other pairs"),
        ({"keep": "count() > 1"}, "one row at a time"),
        ({"keep": "rating > 9"}, "4,320 not kept"),
    ],
)
def test_bad_settings(ratings, options, message):
    with pytest.raises(InputError, match=message):
        ruleagent.discover(ratings, **options)


def test_a_bare_column_that_varies_within_pairs_is_pointed_out(ratings):
    notes = ruleagent.inspect(pd.concat([ratings, ratings[:1].assign(rating=3)]), target=TARGET)["notes"]
    assert any("last event's value" in note and "max(rating)" in note for note in notes)


def test_a_stray_word_among_numbers_is_pointed_out(ratings):
    dwell = ["unknown", *map(str, range(len(ratings) - 1))]
    assert any(
        "such as 'unknown'" in note for note in ruleagent.inspect(ratings.assign(dwell=dwell))["notes"]
    )


def test_the_simulated_shop_is_seeded_and_its_noise_overlaps_with_real_views():
    shop = ruleagent.simulate_shop(100, 60, seed=1)
    assert shop.log.equals(ruleagent.simulate_shop(100, 60, seed=1).log)
    assert not shop.log.equals(ruleagent.simulate_shop(100, 60, seed=2).log)
    dwell = shop.log.to_pandas().dwell_seconds.groupby(shop.truth.to_pylist())
    assert set(dwell.groups) == {"real", "misclick", "bot", "autoplay"}
    assert dwell.min()["real"] < dwell.quantile(0.8)["misclick"] < dwell.median()["real"]


def test_every_public_name_resolves_and_importing_is_light():
    assert all(getattr(ruleagent, name) for name in ruleagent.__all__)
    heavy = {"numba", "duckdb", "pandas", "torch", "openai"}
    code = f"import sys, ruleagent.cli.main; print(sorted({heavy} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
