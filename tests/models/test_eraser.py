import numpy as np

from helpers import blocks, interactions
from ruleagent.core.settings import ModelSettings
from ruleagent.models.base import Erasure
from ruleagent.models.loss_eraser import ERASER_EPOCHS, draw_erasure, erase
from ruleagent.models.mf import MatrixFactorisation
from ruleagent.models.trainer import fit

SETTINGS = ModelSettings(learning_rate=0.08, regularisation=0.012, epochs=40, dimension=16)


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
