import numpy as np
import pytest

from helpers import blocks, interactions
from ruleagent.core.resources import Workers
from ruleagent.core.settings import ModelSettings
from ruleagent.models.bpr import bpr_loss
from ruleagent.models.mf import MF_SPACE, MatrixFactorisation
from ruleagent.models.ranking import rank_held_out
from ruleagent.models.trainer import DivergedError, fit, loss_history, normalised, validate
from ruleagent.models.tuning import tune

SETTINGS = ModelSettings(learning_rate=0.08, regularisation=0.012, epochs=40, dimension=16)


def test_a_pair_of_weight_zero_moves_nothing():
    data = blocks().train
    model = MatrixFactorisation(data, SETTINGS, 0)
    start = model.live_embeddings.copy()
    model.train_epoch(np.where(data.users == 5, 0.0, 1.0), 0)
    moved = (model.live_embeddings.users != start.users).any(axis=1)
    assert np.flatnonzero(~moved).tolist() == [5]


def test_weights_are_scaled_to_mean_one_over_the_pairs_that_train():
    assert normalised(np.array([0, 0.1, 0.3])).tolist() == pytest.approx([0, 0.5, 1.5])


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
    best = validate([holdout], [np.ones(480)], SETTINGS.model_copy(update={"epochs": 360}), 4)
    assert best.settings.epochs < 360
    assert (
        rank_held_out(holdout, fit(holdout.train, np.ones(480), best.settings, 4).embeddings).ndcg(20).mean()
        == best.ndcg
    )


def test_tuning_walks_to_the_best_weighting():
    holdout = blocks()
    weightings = [[(holdout.train.users < users).astype(float)] for users in (4, 8, 16, 32, 60)]
    assert tune([holdout], weightings, MF_SPACE, 0, Workers(2)).weighting == 4
