import numpy as np
import pytest

from helpers import interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models.base import Embeddings
from ruleagent.models.ranking import Ranking, rank_held_out, rough_ranks, users_near_the_top

USERS, ITEMS = 100, 6000
RANDOM = np.random.default_rng(0)
MODEL = Embeddings(*(RANDOM.standard_normal((rows, 16), np.float32) for rows in (USERS, ITEMS)))
ORDER = np.argsort(-MODEL.users @ MODEL.items.T, axis=1)


def holdout(seen, places):
    """Each user has their best `seen` items in training, and those at `places` beyond them held out."""
    train = [(user, item) for user in range(USERS) for item in ORDER[user, :seen]]
    held = {(user, ORDER[user, seen + place]) for user in range(USERS) for place in places[user]}
    return Holdout(interactions(train, USERS, ITEMS), interactions(held, USERS, ITEMS), {})


@pytest.mark.parametrize("seen", [5, 600])
def test_rough_ranks_are_exact_at_the_top_and_close_further_down(seen):
    held = holdout(seen, np.exp(RANDOM.uniform(1, 8.5, (USERS, 2))).astype(int))
    exact, rough = rank_held_out(held, MODEL), Ranking.of([held], rough_ranks(held, MODEL))
    assert 0 < (exact.ranks != rough.ranks).mean() < 0.3
    assert np.array_equal(exact.ndcg(20), rough.ndcg(20))
    np.testing.assert_allclose(rough.log_rank(), exact.log_rank(), atol=0.05)


def test_marking_the_listed_items_covers_every_user_and_moves_no_rank():
    held, listed = holdout(5, [[3], [4000]] * (USERS // 2)), np.zeros(ITEMS, bool)
    assert np.array_equal(rough_ranks(held, MODEL, listed), rough_ranks(held, MODEL))
    assert np.array_equal(np.flatnonzero(listed), np.unique(ORDER[:, 5:25]))


def test_every_user_may_be_far_down():
    held = holdout(5, [[4000]] * USERS)
    assert not len(users_near_the_top(held, MODEL, held.users))
    np.testing.assert_allclose(rough_ranks(held, MODEL), 4000, rtol=0.15)
