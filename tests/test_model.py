import numpy as np
import pytest

from helpers import blocks, interactions
from ruleagent.core.model_settings import ModelSettings
from ruleagent.core.threads import Workers
from ruleagent.evaluation.ranking import rank_held_out
from ruleagent.models.base import Erasure
from ruleagent.models.bpr import bpr_loss, descend
from ruleagent.models.mf import MF_SPACE, MatrixFactorisation
from ruleagent.models.sampling import draw_unseen, shuffled
from ruleagent.training import influence
from ruleagent.training.eraser import ERASER_EPOCHS, draw_erasure, erase
from ruleagent.training.trainer import DivergedError, fit, loss_history, normalised, validate
from ruleagent.training.tuning import tune

SETTINGS = ModelSettings(learning_rate=0.08, regularisation=0.012, epochs=40, dimension=16)


def finite_differences(loss, *tables):
    gradients = []
    tables = [table.astype(np.float64) for table in tables]
    for table in tables:
        gradient = np.zeros_like(table)
        for index in np.ndindex(table.shape):
            table[index] += 1e-6
            above = loss(*tables)
            table[index] -= 2e-6
            gradient[index] = (above - loss(*tables)) / 2e-6
            table[index] += 1e-6
        gradients.append(gradient)
    return gradients


def softplus(x):
    return np.logaddexp(0, x)


def random_tables(users, items, dimension=5):
    random = np.random.default_rng(1)
    return [random.normal(0, 0.6, (rows, dimension)).astype(np.float32) for rows in (users, items)]


@pytest.mark.parametrize(
    ("weight", "scale", "penalty"), [(1, 1, 0), (0.3, 1, 0.05), (2.5, 0.4, 0), (1, 0, 0.1)]
)
def test_a_step_follows_the_gradient(weight, scale, penalty):
    users, items = random_tables(2, 3)

    def loss(u, v):
        norms = u[1] @ u[1] + v[2] @ v[2] + v[0] @ v[0]
        return weight * softplus(-(u[1] @ v[2] - scale * u[1] @ v[0])) + penalty / 2 * norms

    expected = finite_differences(loss, users, items)
    stepped = [users.copy(), items.copy()]
    triple = [np.array([index], np.int32) for index in (1, 2, 0)]
    descend(*stepped, *triple, np.float32([weight]), np.float32([scale]), 0.05, penalty)
    for before, after, gradient in zip((users, items), stepped, expected, strict=True):
        np.testing.assert_allclose((before - after) / 0.05, gradient, atol=2e-5)


def test_an_eraser_epoch_follows_the_gradient_of_equation_10():
    # The user has items 0 (clean) and 1 (noisy), so item 2 is the only negative.
    data = interactions([(0, 0), (0, 1)], 1, 3)
    rate, alpha, progress, confidence = 1e-3, 0.5, 0.75, np.array([0.9, 0.2])
    model = MatrixFactorisation(
        data, ModelSettings(learning_rate=rate, regularisation=0, epochs=1, dimension=5), 0
    )
    live = model.live_embeddings
    users, items = random_tables(1, 3)
    live.users[:], live.items[:] = users, items

    def loss(u, v):
        clean, noisy, unseen = v @ u[0]
        return softplus(unseen - clean) + alpha * softplus(progress * (1 - 0.2) * noisy - clean)

    model.train_epoch(np.float32([1, 0]), 0, draw_erasure(data, confidence, alpha, progress, 0))
    expected = finite_differences(loss, users, items)
    assert np.abs(expected[1][1]).max() > 0.02
    np.testing.assert_allclose((users - live.users) / rate, expected[0], atol=2e-3)
    np.testing.assert_allclose((items - live.items) / rate, expected[1], atol=2e-3)


def test_the_screen_follows_the_gradient_of_smoothed_log_rank():
    users, items = random_tables(1, 4)

    def loss(u, v):
        scores = v @ u[0]
        rank = 1 + 4 / 3 * (1 / (1 + np.exp(scores[0] - scores[1:]))).sum()
        return 0.5 * np.log(rank / (rank + 50))

    first = np.zeros(1, np.int32)
    slopes = influence._log_rank_gradient(users, items, first, first, np.int32([[1, 2, 3]]), np.array([0.5]))
    for slope, gradient in zip(slopes, finite_differences(loss, users, items), strict=True):
        np.testing.assert_allclose(slope, gradient, atol=1e-5)


def test_clean_pairs_are_set_against_their_own_users_noisy_items():
    data = interactions([(0, 0), (0, 1), (0, 2), (1, 0), (2, 3), (2, 4)], 3, 6)
    erasure = draw_erasure(data, np.array([0.9, 0.1, 0.5, 0.9, 0.4, 1.0]), 0.01, 0.5, 3)
    assert erasure.noisy_items.tolist() == [1, -1, 1, -1, -1, 3]
    np.testing.assert_allclose(erasure.reversals, [0.45, 0, 0.45, 0, 0, 0.3])


def test_reversal_grows_to_full_strength_and_the_start_is_untouched(monkeypatch):
    data = interactions([(0, 0), (0, 1)], 1, 3)
    model = fit(data, np.ones(2), SETTINGS, 0)
    before, seen = model.embeddings.copy(), []
    train_epoch = MatrixFactorisation.train_epoch

    def spy(self, weights, key, erasure: Erasure):
        seen.append(erasure.reversals[0])
        train_epoch(self, weights, key, erasure)

    monkeypatch.setattr(MatrixFactorisation, "train_epoch", spy)
    erase(model, data, np.array([1.0, 0.0]), np.array([1.0, 0.0]), 0.01, 0)
    np.testing.assert_allclose(seen, np.arange(1, ERASER_EPOCHS + 1) / ERASER_EPOCHS, rtol=1e-6)
    assert np.array_equal(before.users, model.embeddings.users)


def test_the_eraser_term_sets_noisy_pairs_back_further_than_dropping_them():
    data = blocks().train
    model = fit(data, np.ones(len(data)), SETTINGS, 0)
    weights = (np.arange(len(data)) % 7 > 0).astype(float)

    def lead_of_clean_pairs(alpha):
        tables = erase(model, data, weights, weights, alpha, 1).embeddings
        scores = (tables.users[data.users] * tables.items[data.items]).sum(axis=1)
        return scores[weights > 0].mean() - scores[weights == 0].mean()

    assert lead_of_clean_pairs(0.5) > lead_of_clean_pairs(0.1) > lead_of_clean_pairs(0)


def test_a_pair_of_weight_zero_moves_nothing():
    data = blocks().train
    model = MatrixFactorisation(data, SETTINGS, 0)
    start = model.live_embeddings.copy()
    model.train_epoch(np.where(data.users == 5, 0.0, 1.0), 0)
    moved = (model.live_embeddings.users != start.users).any(axis=1)
    assert np.flatnonzero(~moved).tolist() == [5]


def test_weights_are_scaled_to_mean_one_over_the_pairs_that_train():
    assert normalised(np.array([0, 0.1, 0.3])).tolist() == pytest.approx([0, 0.5, 1.5])


def test_negatives_are_uniform_over_unseen_items():
    data = interactions([(0, item) for item in (0, 2, 3, 6)] + [(1, item) for item in range(7)], 2, 7)
    drawn = draw_unseen(np.repeat(np.int32([0, 1]), 9000), data.offsets, data.items, 7, 5)
    np.testing.assert_allclose(
        np.bincount(drawn[:9000], minlength=7), [0, 3000, 0, 0, 3000, 3000, 0], rtol=0.06
    )
    assert set(drawn[9000:]) == {-1}
    assert sorted(shuffled(50, 1)) == list(range(50)) != list(shuffled(50, 1))


def test_a_user_with_every_item_does_not_stall_training():
    data = interactions([(0, 0), (0, 1), (1, 0)], 2, 2)
    history = loss_history(data, SETTINGS, 0)
    assert history.shape == (3, 32)
    assert np.isfinite(history).all()
    assert history[2, -1] < history[2, 0]


def test_the_loss_is_finite_at_extreme_margins():
    assert bpr_loss(np.float32([-1000, 0, 1000])).tolist() == pytest.approx([1000, np.log(2), 0])


def test_a_few_large_weights_do_not_blow_training_up():
    data = blocks().train
    weights = np.where(np.arange(len(data)) % 20 == 0, 1, 0.01)
    model = fit(data, weights, SETTINGS.model_copy(update={"learning_rate": 0.32, "epochs": 200}), 0)
    assert np.abs(model.embeddings.users).max() < 50


def test_real_divergence_is_an_error():
    with pytest.raises(DivergedError):
        fit(
            blocks().train, np.ones(480), SETTINGS.model_copy(update={"regularisation": 40.0, "epochs": 3}), 0
        )


def test_early_stopping_reports_an_epoch_that_a_refit_reproduces():
    holdout = blocks()
    best = validate(holdout, np.ones(480), SETTINGS.model_copy(update={"epochs": 360}), 4)
    assert best.settings.epochs < 360
    assert (
        rank_held_out(holdout, fit(holdout.train, np.ones(480), best.settings, 4).embeddings).ndcg(20).mean()
        == best.ndcg
    )


def test_tuning_walks_to_the_best_weighting():
    holdout = blocks()
    weightings = [(holdout.train.users < users).astype(float) for users in (4, 8, 16, 32, 60)]
    assert tune(holdout, weightings, MF_SPACE, 0, Workers(2)).weighting == 4
