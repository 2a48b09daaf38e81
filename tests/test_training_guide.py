"""The guide to training on the weights: its own code, and what it says of RecTools."""

import json
import re
import shlex
import subprocess
import sys
from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import two_tower
from scipy.sparse import csr_matrix

import ruleagent
from helpers import invoke, rated_log
from pages import without_charts

GUIDE = two_tower.GUIDE.read_text("utf-8")
MODEL, TRAINING, CALIBRATION, RECTOOLS = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
CHEAP = {"split": "time", "effort": "light", "threads": 1}
# Runs after the guide's code, in RecTools' environment.
PROBE = """
import json
import numpy as np
from implicit.bpr import BayesianPersonalizedRanking
from implicit.nearest_neighbours import CosineRecommender
from rectools import models

def reads_weights(model):
    fits = (Dataset.construct(pairs.assign(weight=weight)) for weight in (pairs["weight"], 1.0))
    weighted, plain = (model.fit(data).recommend(["17"], data, 10, True)["score"].tolist() for data in fits)
    return not np.allclose(weighted, plain, rtol=1e-3)

bpr = BayesianPersonalizedRanking(8, random_state=0, num_threads=1)
every_row = Dataset.construct(rows.assign(weight=1.0)).get_user_item_matrix()
in_seconds = Dataset.construct(pairs.assign(datetime=1_700_000_000))
print(json.dumps({
    "recommended": recommended["item_id"].tolist(),
    "guide": [len(dataset.interactions.df), float(dataset.get_user_item_matrix().data.mean())],
    "every_row": [int(every_row.nnz), float(every_row.sum())],
    "year_of_seconds": in_seconds.interactions.df.datetime[0].year,
    "reads_weights": {
        "als": reads_weights(models.ImplicitALSWrapperModel(AlternatingLeastSquares(8, random_state=0))),
        "ease": reads_weights(models.EASEModel()),
        "svd": reads_weights(models.PureSVDModel()),
        "knn": reads_weights(models.ImplicitItemKNNWrapperModel(CosineRecommender())),
        "sum_weight": reads_weights(models.PopularModel("sum_weight")),
        "popular": reads_weights(models.PopularModel()),
        "bpr": reads_weights(models.ImplicitBPRWrapperModel(bpr)),
    },
}))
"""


@pytest.fixture(scope="module", autouse=True)
def cheap_runs():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with without_charts():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def log():
    """Ratings out of ten, of which some are given again a minute later."""
    log = rated_log(users=130)
    log = log.assign(rating=2 * log.rating, user_id=log.user_id.astype(int))
    return pd.concat([log, log[::10].assign(timestamp=log.timestamp[::10] + 60)], ignore_index=True)


@pytest.fixture(scope="module")
def folder(log, tmp_path_factory):
    """The reader's folder, after the guide's first command."""
    path = tmp_path_factory.mktemp("guide")
    log.to_csv(path / "ratings.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        command = shlex.split(re.search(r"(?m)^ruleagent (.*)", GUIDE)[1])
        assert invoke(*command, *(f"--{name}={value}" for name, value in CHEAP.items())).exit_code == 0
    return path


def liked(items):
    """How many are of the third group of twenty, which user 17 likes."""
    return sum(40 <= int(item[1:]) < 60 for item in items)


def share_liked(model, matrix):
    """Of all users' ten best items, the share in the group that the user likes."""
    best = np.argsort(-model.score(np.arange(len(matrix.user_ids))), axis=1)[:, :10]
    groups = np.array([int(item[1:]) // 20 for item in matrix.item_ids])
    return (groups[best] == np.array(matrix.user_ids, int)[:, None] % 5).mean()


def test_the_two_tower_model_learns_from_the_weights_and_is_judged(log, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    exec(MODEL + TRAINING, names)
    assert liked(names["recommended"]) >= 8
    assert set(names["recommended"]).isdisjoint(log.query("user_id == 17 and rating >= 8").item_id)
    plain, everything = names["TwoTower"](), ruleagent.to_matrix(log.assign(ra_weight=1))
    plain.train(everything.weights)
    assert share_liked(plain, everything) < 0.7 < 0.9 < share_liked(names["model"], names["matrix"])

    monkeypatch.setattr(ruleagent, "discover", partial(ruleagent.discover, **CHEAP))
    exec(CALIBRATION, names)
    run = names["calibrated"]
    assert (run.verdict, run.summary["arms"]["cleaned"]["model"]) == ("helped", "own:TwoTower")
    assert share_liked(names["model"], ruleagent.to_matrix(run)) > 0.9


def test_the_two_tower_model_repeats_itself_and_puts_an_item_with_no_pair_last():
    weights, scores = csr_matrix(np.eye(4, 5)), []
    for seed in (0, 0, 1):
        model = two_tower.two_tower()()
        model.train(weights, seed)
        scores.append(model.score(np.arange(4)))
    assert np.array_equal(scores[0], scores[1]) and not np.array_equal(scores[0], scores[2])
    assert (scores[0].argmax(axis=1).tolist(), scores[0].argmin(axis=1).tolist()) == ([0, 1, 2, 3], [4] * 4)


def test_the_benchmark_tunes_on_the_past_alone_and_finds_a_planted_gain(log, tmp_path, monkeypatch):
    monkeypatch.setattr(two_tower, "MOST_EPOCHS", 4)
    (tmp_path / "logs").mkdir()
    log.to_csv(tmp_path / "logs/movietweetings.csv", index=False)
    flags, seen = Namespace(data=tmp_path), []
    rules = ruleagent.RuleSet.from_yaml("format_version: 3\nrules: [{id: a, when: rating < 8, weight: 0.1}]")

    def discover(rows, model, target, **options):
        seen.append(rows.time.max())
        return ruleagent.train(rows, rules=rules, target=target, **options)

    def ndcg_by_epoch(window, *others, by_epoch=two_tower.ndcg_by_epoch):
        seen.append(window.cutoff + window.seconds)
        return by_epoch(window, *others)

    monkeypatch.setattr(ruleagent, "discover", discover)
    monkeypatch.setattr(two_tower, "ndcg_by_epoch", ndcg_by_epoch)
    row = two_tower.judged(flags, "movietweetings", 0)

    _, future, _ = two_tower.backtest_of(flags, "movietweetings", repeats=False)
    assert max(seen) == future[0].cutoff
    assert 0 < row["weighted"]["low"] < row["weighted"]["gain"] < row["weighted"]["high"]
    # The two arms had the same rules here, so any difference would be one of treatment.
    *_, line = two_tower.table([json.loads(json.dumps(row)) | {"case": {"log": "movietweetings"}}])
    assert line.endswith("| +0% (+0% to +0%) |")


@pytest.mark.install
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="RecTools 0.19 needs an earlier Python.")
def test_rectools_in_an_environment_of_its_own(folder, tmp_path):
    def output_of(*words):
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    output_of(sys.executable, "-m", "venv", tmp_path)
    output_of(tmp_path / "bin/pip", *shlex.split(re.search(r"(?m)^pip (.*)", GUIDE)[1]), "--no-compile")
    found = json.loads(output_of(tmp_path / "bin/python", "-c", RECTOOLS + PROBE))

    clean = pd.read_csv(folder / "run/clean.csv")
    pairs = len(clean.drop_duplicates(["user_id", "item_id"]))
    assert len(found["recommended"]) == 10 and liked(found["recommended"]) >= 8
    assert found["guide"] == pytest.approx([pairs, 6], rel=1e-4)
    assert found["every_row"] == [pairs, len(clean)] and pairs < len(clean)
    assert found["year_of_seconds"] == 1970
    assert [name for name, reads in found["reads_weights"].items() if not reads] == ["popular", "bpr"]
