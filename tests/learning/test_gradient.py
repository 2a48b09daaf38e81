import numpy as np
import pytest

from helpers import interactions, random_pairs
from ruleagent.learning.gradient import backpropagate_als, ranking_loss
from ruleagent.logs.splits import Holdout
from ruleagent.models.als import Als
from ruleagent.models.base import Embeddings

# With fewer items than a user has rivals, no item enters or leaves the list, so the loss is smooth.
EVERY = random_pairs(50, 40, 700)
PAIRS = list(zip(EVERY.users, EVERY.items, strict=True))
HOLDOUT = Holdout(interactions(set(PAIRS) - set(PAIRS[::5]), 50, 40), interactions(PAIRS[::5], 50, 40), {})
USERS = np.unique(HOLDOUT.relevant.users)
RANDOM = np.random.default_rng(0)
EXTRA, PENALTY, SWEEPS = RANDOM.uniform(0.5, 4, len(HOLDOUT.train)), 6.0, 150
CONVERGED = Als(np.zeros((50, 16)), RANDOM.normal(0, 0.1, (40, 16)), HOLDOUT.train).train(
    EXTRA, PENALTY, 600, 16
)


def loss_after(extra, penalty):
    return ranking_loss(CONVERGED.train(extra, penalty, SWEEPS, 16), HOLDOUT, USERS)[0]


@pytest.fixture(scope="module")
def gradient():
    _, in_factors = ranking_loss(CONVERGED, HOLDOUT, USERS)
    return backpropagate_als(CONVERGED, EXTRA, PENALTY, in_factors, SWEEPS, 16)


@pytest.mark.parametrize("pairs", [slice(7, 8), slice(300, 301), slice(0, None, 3), slice(None)])
def test_the_gradient_in_the_weights_matches_finite_differences(gradient, pairs):
    direction = np.zeros(len(EXTRA))
    direction[pairs] = 1
    step = 0.02 / np.sqrt(direction.sum())
    above, below = (loss_after(EXTRA + sign * step * direction, PENALTY) for sign in (1, -1))
    assert gradient[0] @ direction == pytest.approx((above - below) / (2 * step), rel=0.02)


def test_the_gradient_in_the_penalty_matches_finite_differences(gradient):
    above, below = (loss_after(EXTRA, PENALTY + step) for step in (0.002, -0.002))
    assert gradient[1] == pytest.approx((above - below) / 0.004, rel=0.02)


def test_larger_scores_gain_nothing():
    larger = Embeddings(3 * CONVERGED.users, CONVERGED.items)
    assert ranking_loss(larger, HOLDOUT, USERS)[0] == pytest.approx(
        ranking_loss(CONVERGED, HOLDOUT, USERS)[0], rel=1e-4
    )
