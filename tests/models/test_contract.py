"""The contract that every model keeps: on the kernels, on PyTorch, refitted, or the user's own."""

from dataclasses import replace

import numpy as np
import pytest

import ruleagent
from helpers import TARGET, Neighbours, blocks, interactions, rated_log
from ruleagent.core.resources import Workers
from ruleagent.models import GRADIENT_MODELS, MODELS, tuning_space
from ruleagent.models.base import changed
from ruleagent.models.loss_eraser import erase
from ruleagent.models.own import OwnSettings
from ruleagent.models.trainer import fit, fit_scorer

WITH_LOSSES = [(name, device) for name in GRADIENT_MODELS for device in (None, "cpu")]
EVERY_MODEL = [*WITH_LOSSES, ("ease", None), ("als", None), ("own", None)]
SMALL = {"ease": {"regularisation": 10}, "als": {"regularisation": 3, "dimension": 16}}


@pytest.fixture
def short_tuning(monkeypatch):
    """Gradient models train for five epochs, and only their epochs are tuned."""
    for optimisers in GRADIENT_MODELS.values():
        for optimiser, (space, model) in optimisers.items():
            short = replace(space, start=changed(space.start, epochs=5), choices={})
            monkeypatch.setitem(optimisers, optimiser, (short, model))


def settings_of(name, device):
    if name == "own":
        return OwnSettings.of(Neighbours())
    settings = tuning_space(name, device=device).start
    if name in SMALL:
        return changed(settings, **SMALL[name])
    return changed(settings, epochs=20, steps_per_epoch=4 if name == "gmf" else 2)


def scores_of(name, device, data, weights, key=0):
    def run(key):
        scorer = fit_scorer(data, weights, settings_of(name, device), key)
        scores = np.empty((data.n_users, data.n_items), np.float32)
        scorer.score_into(np.arange(data.n_users), scores)
        return scores

    return Workers(1, side_by_side=False).map(run, [key])[0]


@pytest.mark.parametrize(("name", "device"), EVERY_MODEL)
def test_it_learns_blocks_and_is_seeded(name, device):
    data, held = blocks().train, blocks().relevant
    first, again, other = (scores_of(name, device, data, np.ones(len(data)), key) for key in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.array_equal(first, other) == (name in ("ease", "own"))
    first[data.users, data.items] = -np.inf
    assert ((-first).argsort().argsort()[held.users, held.items] < 2).mean() > 0.95


@pytest.mark.parametrize(("name", "device"), EVERY_MODEL)
@pytest.mark.parametrize("low", [0, 0.05])
def test_pairs_of_low_weight_give_way(name, device, low):
    # Each user also has most of the next block's items, which would otherwise outweigh their own.
    train = blocks().train
    own = set(zip(train.users.tolist(), train.items.tolist(), strict=True))
    foreign = {(user, (item + 10) % train.n_items) for user, item in own}
    data = interactions(own | foreign, train.n_users, train.n_items)
    is_own = np.array([pair in own for pair in sorted(own | foreign)])
    held = blocks().relevant

    def own_block_wins(weights):
        scores = scores_of(name, device, data, weights)
        return (scores[held.users, held.items] > scores[held.users, (held.items + 10) % 40]).mean()

    assert own_block_wins(np.where(is_own, 1, low)) > 0.9
    assert own_block_wins(np.where(is_own, low, 1)) < 0.1


@pytest.mark.parametrize(("name", "device"), WITH_LOSSES)
def test_loss_eraser_sets_noisy_pairs_back_and_leaves_the_original_alone(name, device):
    data = blocks().train
    weights = (np.arange(len(data)) % 7 > 0).astype(float)

    def lead_of_clean_pairs(tables):
        scores = (tables.users[data.users] * tables.items[data.items]).sum(axis=1)
        return scores[weights > 0].mean() - scores[weights == 0].mean()

    def check(key):
        model = fit(data, np.ones(len(data)), settings_of(name, device), key)
        before = model.embeddings.copy()
        dropped, erased = (erase(model, data, weights, weights, alpha, 1).embeddings for alpha in (0, 0.1))
        assert lead_of_clean_pairs(erased) > lead_of_clean_pairs(dropped) > lead_of_clean_pairs(before)
        assert np.array_equal(model.fork().embeddings.users, before.users)

    Workers(1, side_by_side=False).map(check, [0])


@pytest.mark.parametrize(
    "options",
    [*({"model": name} for name in MODELS), {"model": Neighbours()}, {"model": "lightgcn", "device": "cpu"}],
    ids=[*MODELS, "own", "torch"],
)
def test_a_run_survives_saving_and_handles_unknown_users(short_tuning, options, tmp_path):
    log = rated_log(users=40).drop(columns="timestamp")
    run = ruleagent.train(log, target=TARGET, threads=1, effort="light", **options)
    run.save(tmp_path / "run")
    loaded = ruleagent.load(tmp_path / "run")
    assert loaded.rules.reference.model == (options["model"] if options["model"] in GRADIENT_MODELS else "mf")
    assert "device" not in (tmp_path / "run" / "rules.yaml").read_text()
    items = loaded.recommend("0002").to_pydict()
    assert items == run.recommend("0002").to_dict("list")
    assert len(set(items["item"]) - set(log[log.user_id == "0002"].item_id)) == 10
    assert loaded.recommend("nobody", k=2)["fallback"].to_pylist() == [True, True]


def test_auto_takes_the_best_on_validation_and_names_what_it_left_out(short_tuning, monkeypatch):
    monkeypatch.setattr("ruleagent.models.ease.memory_limit_bytes", lambda: 1000)
    summary = ruleagent.train(rated_log(users=40), model="auto", target=TARGET).summary
    assert list(summary["models"]) == ["mf", "gmf", "lightgcn", "xsimgcl", "als"]
    assert summary["arms"]["plain"]["model"] == max(summary["models"], key=summary["models"].get)
    assert any("Left out of --model auto: ease needs" in note for note in summary["notes"])


@pytest.mark.parametrize("shape", [(530, 700), (700, 530)])
def test_ease_matches_its_closed_form_whichever_side_is_smaller(shape):
    random = np.random.default_rng(0)
    data = interactions(map(tuple, np.argwhere(random.random(shape) < 0.05)), *shape)
    weights = random.choice([0, 0.5, 1.5], len(data))
    matrix = data.matrix(weights / weights[weights > 0].mean()).toarray().astype(float)
    inverse = np.linalg.inv(matrix.T @ matrix + 10 * np.eye(shape[1]))
    expected = matrix @ (np.eye(shape[1]) - inverse / inverse.diagonal())
    unseen = matrix == 0
    np.testing.assert_allclose(scores_of("ease", None, data, weights)[unseen], expected[unseen], atol=1e-4)
