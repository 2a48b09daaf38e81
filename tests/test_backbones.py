"""The contract that every model keeps, and the batched models' gradients against their formulas."""

import numpy as np
import pytest

import ruleagent
from helpers import TARGET, blocks, interactions, rated_log
from ruleagent.models import MODELS, model_for, recipe_for
from ruleagent.models.adam import Adam
from ruleagent.models.base import ModelSettings
from ruleagent.models.xsimgcl import NOISE, TEMPERATURE, noise_for
from ruleagent.training.eraser import erase
from ruleagent.training.trainer import fit

every_model = pytest.mark.parametrize("name", MODELS)


def settings_of(name, data):
    return recipe_for(name, len(data)).start.model_copy(update={"epochs": 20})


@every_model
def test_it_learns_blocks_and_is_seeded(name):
    holdout = blocks()
    data = holdout.train
    first, again, other = (
        fit(data, np.ones(len(data)), settings_of(name, data), key).embeddings for key in (1, 1, 2)
    )
    assert holdout.rank(first).recall(2).mean() > 0.95
    assert np.array_equal(first.items, again.items)
    assert not np.array_equal(first.items, other.items)


@every_model
def test_pairs_of_weight_zero_teach_nothing(name):
    # Each user also has most of the next block's items, which would otherwise outweigh their own.
    holdout = blocks()
    own = set(zip(holdout.train.users.tolist(), holdout.train.items.tolist(), strict=True))
    items = holdout.train.n_items
    foreign = {(user, (item + 10) % items) for user, item in own}
    data = interactions(own | foreign, holdout.train.n_users, items)
    weights = np.array([pair in own for pair in sorted(own | foreign)], float)

    def lead_of_own_pairs(weights):
        tables = fit(data, weights, settings_of(name, data), 0).embeddings
        ranks = (tables.users @ tables.items.T).argsort().argsort()[data.users, data.items] / items
        return ranks[is_own].mean() - ranks[~is_own].mean()

    is_own = weights > 0
    assert lead_of_own_pairs(weights) > 0.25
    assert abs(lead_of_own_pairs(np.ones(len(data)))) < 0.1


@every_model
def test_loss_eraser_sets_noisy_pairs_back_and_leaves_the_original_alone(name):
    data = blocks().train
    model = fit(data, np.ones(len(data)), settings_of(name, data), 0)
    before, weights = model.embeddings.copy(), (np.arange(len(data)) % 7 > 0).astype(float)

    def lead_of_clean_pairs(tables):
        scores = (tables.users[data.users] * tables.items[data.items]).sum(axis=1)
        return scores[weights > 0].mean() - scores[weights == 0].mean()

    erased = erase(model, data, weights, weights, 0.1, 1)
    assert lead_of_clean_pairs(erased.embeddings) > lead_of_clean_pairs(before)
    assert np.array_equal(model.fork().embeddings.users, before.users)


@every_model
def test_a_run_survives_saving_and_handles_unknown_users(name, tmp_path):
    run = ruleagent.train(rated_log(users=40), model=name, target=TARGET)
    run.save(tmp_path / "run")
    loaded = ruleagent.load(tmp_path / "run")
    assert loaded.rules.reference.model == name
    assert loaded.recommend("0002").to_pydict() == run.recommend("0002").to_dict("list")
    assert loaded.recommend("nobody", k=2)["fallback"].to_pylist() == [True, True]


@pytest.mark.parametrize("name", MODELS)
def test_batched_gradients_match_finite_differences(name):
    data = interactions([(0, 0), (0, 1), (1, 1), (1, 2), (2, 2), (2, 3)], 3, 5)
    weights = np.array([1, 0.3, 2, 1, 0.5, 0], np.float32)
    negatives, noisy = np.array([[2, 4, 0, 3, 0, 1], [1, -1, 2, -1, 3, -1]], np.int32)
    reversals = np.full(6, 0.4, np.float32)
    settings = ModelSettings(
        model=name, optimiser="adam", dimension=4, learning_rate=1, regularisation=0, contrast=0.3, epochs=1
    )
    model = model_for(settings)(data, settings, 0)
    model.adam.table[:] = np.random.default_rng(0).standard_normal(model.adam.table.shape)
    start = model.adam.table.astype(float)
    users, items = data.users, data.items + 3

    edges = np.zeros((8, 8))
    edges[users, items] = edges[items, users] = weights
    roots = np.sqrt(np.maximum(edges.sum(axis=1), 1e-30))
    graph = edges / roots / roots[:, None]

    def perturbed(layer, number):
        directions, chosen = noise_for(layer, 7, number)
        np.testing.assert_allclose(np.linalg.norm(directions, axis=1), NOISE, rtol=1e-5)
        return layer + np.sign(layer) * directions[chosen]

    def contrast(left, right):
        left, right = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (left, right))
        odds = np.exp(left @ right.T / TEMPERATURE)
        return -np.log(np.diag(odds) / odds.sum(axis=1)).mean()

    def loss(table):
        output, extra = table, 0
        if name == "gmf":
            output = np.vstack([table[:3] * table[-1], table[3:-1]])
        elif name == "lightgcn":
            output = (table + graph @ table + graph @ graph @ table) / 3
        elif name == "xsimgcl":
            first = perturbed(graph @ table, 0)
            output = (first + perturbed(graph @ first, 1)) / 2
            extra = 0.3 * sum(contrast(output[rows], first[rows]) for rows in ([0, 1, 2], [3, 4, 5]))

        def ranking(rivals, scale):
            margin = (output[users] * (output[items] - scale * output[rivals + 3])).sum(axis=1)
            return (weights * (rivals >= 0) * np.logaddexp(0, -margin)).mean()

        squares = (table[users] ** 2 + table[items] ** 2 + table[negatives + 3] ** 2).sum(axis=1)
        return (
            ranking(negatives, 1) + 0.2 * ranking(noisy, 0.4) + 0.1 / 2 * squares[weights > 0].sum() + extra
        )

    batch = np.arange(6)
    model.use_weights(weights)
    terms = [
        model.triples(batch, negatives, weights, np.ones(6, np.float32)),
        model.triples(batch, noisy, weights, reversals, 0.2),
    ]
    model.add_gradient(terms, 0.1, 7)
    nudges = 1e-6 * np.eye(start.size).reshape(-1, *start.shape)
    expected = [(loss(start + nudge) - loss(start - nudge)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(model.adam.gradient.ravel(), expected, atol=1e-5)


def test_adam_follows_its_formula_for_idle_rows_too():
    adam = Adam(np.zeros((1, 2), np.float32), 0.1)
    values = mean = square = np.zeros(2)
    for step, gradient in enumerate(np.array([[1, -2], [0.5, 0], [-3, 0]]), 1):
        adam.gradient += gradient
        adam.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        values = values - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    np.testing.assert_allclose(adam.table[0], values, rtol=1e-5)
