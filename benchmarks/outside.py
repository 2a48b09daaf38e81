"""A judge from outside the product: the implicit library's ALS, on pairs that `discover` never saw."""

from itertools import product

import numpy as np
import pandas as pd
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import ruleagent

# Alpha is tried at these multiples of one over the mean weight.
ALPHAS = (1, 2, 4, 8, 16)
PENALTIES = (10, 20, 35, 55, 85, 130)
FINAL_FITS = 3


def held_back(log: pd.DataFrame, share: float, split: str, seed: int) -> pd.Series:
    """Of a log with one row for each pair, and the user first."""
    if split == "random":
        return pd.Series(np.random.default_rng(seed).random(len(log)) < share, log.index)
    shuffled = log.sample(frac=1, random_state=seed)
    return (shuffled.groupby(log.columns[0]).timestamp.rank(method="first", pct=True) > 1 - share)[log.index]


def ndcg(train: pd.DataFrame, confidence: np.ndarray, held: pd.DataFrame, penalty: float, seed: int) -> float:
    users, items = (pd.Index(train.iloc[:, column].unique()) for column in (0, 1))

    def matrix(rows: pd.DataFrame, values: np.ndarray) -> csr_matrix:
        user, item = users.get_indexer(rows.iloc[:, 0]), items.get_indexer(rows.iloc[:, 1])
        known = (user >= 0) & (item >= 0)
        return csr_matrix((values[known], (user[known], item[known])), (len(users), len(items)), np.float32)

    seen, wanted = matrix(train, confidence), matrix(held, np.ones(len(held)))
    scored = np.flatnonzero(wanted.getnnz(axis=1))
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(64, penalty, iterations=15, random_state=seed, num_threads=1)
        model.fit(seen, show_progress=False)
        best, _ = model.recommend(scored, seen[scored], N=20)
    discounts = 1 / np.log2(np.arange(20) + 2)
    ideal = np.cumsum(discounts)[np.minimum(wanted.getnnz(axis=1)[scored], 20) - 1]
    return float(np.mean(wanted[scored[:, None], best].toarray() @ discounts / ideal))


def judged(log: pd.DataFrame, target: str, split: str, seed: int, threads: int | None) -> dict[str, float]:
    """NDCG@20 with no weights and with the run's. Each arm is tuned on a further seventh of the rest."""
    test = held_back(log, 1 / 4, split, seed)
    rest = log[~test]
    run = ruleagent.discover(rest, target=target, split=split, seed=seed, threads=threads)
    validation = held_back(rest, 1 / 7, split, seed + 1)
    inner, valid = rest[~validation], rest[validation].query(target)

    def tuned_and_scored(inner_weights: np.ndarray, weights: np.ndarray) -> float:
        def on_validation(choice: tuple[float, float]) -> float:
            return ndcg(inner, 1 + choice[0] * inner_weights / inner_weights.mean(), valid, choice[1], 0)

        alpha, penalty = max(product(ALPHAS, PENALTIES), key=on_validation)
        confidence, good = 1 + alpha * weights / weights.mean(), log[test].query(target)
        return float(np.mean([ndcg(rest, confidence, good, penalty, n) for n in range(FINAL_FITS)]))

    learned = (each["ra_weight"].to_numpy() for each in (ruleagent.apply(run.rules, inner), run.scores))
    return {
        "plain": tuned_and_scored(np.ones(len(inner)), np.ones(len(rest))),
        "weighted": tuned_and_scored(*learned),
    }
