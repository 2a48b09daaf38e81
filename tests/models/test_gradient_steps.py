import numpy as np
import pytest

from helpers import interactions
from ruleagent.core.settings import ModelSettings
from ruleagent.models.base import Triples
from ruleagent.models.bpr import sgd_steps
from ruleagent.models.loss_eraser import draw_erasure
from ruleagent.models.mf import MatrixFactorisation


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
    sgd_steps(*stepped, Triples(*triple, np.float32([weight]), np.float32([scale])), 0.05, float(penalty))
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
