import numpy as np
import pytest

from helpers import interactions
from ruleagent.backtest.statistics import clustered_z, confidence_interval
from ruleagent.logs.splits import Holdout
from ruleagent.models.base import Embeddings
from ruleagent.models.ranking import Ranking, rank_users, top_k


def test_metrics_match_values_worked_by_hand():
    ranking = Ranking(np.array([0, 3, 3, 3, 7]), np.array([1, 3, 15, 40, 21]))
    assert ranking.recall(10).tolist() == pytest.approx([1, 1 / 3, 0])
    assert ranking.recall(20).tolist() == pytest.approx([1, 2 / 3, 0])
    # Ranks 3 and 15 gain 1/2 and 1/4; the ideal for three items is 1 + 0.63093 + 0.5.
    assert ranking.ndcg(10).tolist() == pytest.approx([1, 0.234639, 0], abs=1e-6)
    assert ranking.ndcg(20).tolist() == pytest.approx([1, 0.351959, 0], abs=1e-6)
    assert ranking.reported()["recall@20"] == pytest.approx(5 / 9)
    assert ranking.log_rank()[0] == pytest.approx(-3.931826)


def test_the_ideal_list_is_cut_at_k():
    ranking = Ranking(np.zeros(12, int), np.arange(1, 13))
    assert ranking.ndcg(10).tolist() == pytest.approx([1])
    assert ranking.recall(10).tolist() == pytest.approx([10 / 12])


@pytest.mark.parametrize("block", [1, 7, 64])
def test_ranking_agrees_with_a_full_sort_at_any_block_size(block):
    random = np.random.default_rng(0)
    # Small whole numbers make the scores exact, and full of ties.
    model = Embeddings(*(random.integers(-2, 3, (rows, 11)).astype(np.float32) for rows in (20, 700)))
    chosen = {user: random.choice(700, 12, replace=False) for user in range(20)}
    seen = interactions([(user, item) for user, items in chosen.items() for item in items[:9]], 20, 700)
    wanted = interactions(
        [(user, item) for user, items in chosen.items() for item in items[9:] if user % 3], 20, 700
    )
    scores = model.users @ model.items.T
    scores[seen.users, seen.items] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")

    holdout, ranks = Holdout(seen, wanted, {}), np.empty(len(wanted), np.int32)
    rank_users(holdout, model, holdout.users, ranks, block)
    assert np.array_equal(ranks, np.argsort(order)[wanted.users, wanted.items] + 1)
    assert np.array_equal(top_k(model, seen, np.arange(20, dtype=np.int32), 15, block)[0], order[:, :15])


def test_a_user_who_has_seen_everything_does_not_affect_the_others():
    model = Embeddings(np.ones((2, 1), np.float32), np.float32([[1], [3], [2]]))
    seen = interactions([(0, 0), (0, 1), (0, 2), (1, 1)], 2, 3)
    assert top_k(model, seen, np.int32([0, 1]), 2)[0].tolist() == [[-1, -1], [2, 0]]


def test_z_score_by_hand():
    assert clustered_z(np.array([1.0, 2.0, 3.0]), np.arange(3)) == pytest.approx(2 * np.sqrt(3))
    assert clustered_z(np.zeros(5), np.arange(5)) == 0


def test_the_interval_covers_the_truth_when_seeds_and_users_both_vary():
    random = np.random.default_rng(0)
    covered = 0
    for _ in range(600):
        low, high = confidence_interval(
            random.normal(0, 0.1, (4, 1)) + random.normal(0, 1, 200) + random.normal(0, 0.3, (4, 200))
        )
        covered += low < 0 < high
    assert 0.92 < covered / 600 < 0.985


@pytest.mark.parametrize("k", [1, 20, 63, 64, 100])
@pytest.mark.parametrize("distinct", [3, 40, 10**6])
def test_the_best_of_a_long_catalogue_are_those_of_a_full_sort(k, distinct):
    scores = np.random.default_rng(k).integers(0, distinct, (12, 333)).astype(np.float32)
    seen = interactions([(user, item) for user in range(12) for item in range(user * 20 + 1)], 12, 333)
    model = Embeddings(np.eye(12, dtype=np.float32), scores.T.copy())
    scores[seen.users, seen.items] = -np.inf
    assert np.array_equal(
        top_k(model, seen, np.arange(12, dtype=np.int32), k)[0], np.argsort(-scores, kind="stable")[:, :k]
    )
