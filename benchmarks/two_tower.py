"""What the weights do for the training guide's two-tower model, with and without calibrating the rules on it.

It is judged as in future.py, on windows that `discover` never saw. Each result is stored as it comes, and
stored ones are not run again.
"""

import re
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import parser, rules_of
from future import ROLES, Row, Window, backtest_of, results_of
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import ruleagent

GUIDE = Path(__file__).parents[1] / "docs/guides/training.md"
# The three of future.py's logs that have the fewest rows.
LOGS = ("movietweetings", "amazon-digital-music", "deskdrop")
TEMPERATURES = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
MOST_EPOCHS, TRAININGS, RESAMPLES = 10, 2, 2000


@cache
def two_tower() -> Any:
    """The guide's class, from the guide's own text."""
    names: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)[0], names)
    return names["TwoTower"]


def ndcg_by_epoch(window: Window, weights: csr_matrix, temperature: float, seed: int) -> list[float]:
    """After each epoch, the sum of the window's users' NDCG@20."""
    model, sums = two_tower()(MOST_EPOCHS, temperature), []
    model.train(weights, seed, lambda: sums.append(window.ndcg(model.score(window.users)).sum()))
    return sums


def tuned(past: list[Window], rules: ruleagent.RuleSet | None, seed: int) -> Row:
    """The best epochs and temperature on the past, by a walk from the guide's own temperature."""
    weights = [window.weights(rules) for window in past]

    @cache
    def by_epoch(place: int) -> np.ndarray:
        trainings = zip(past, weights, strict=True)
        return np.sum([ndcg_by_epoch(*training, TEMPERATURES[place], seed) for training in trainings], axis=0)

    best, last = TEMPERATURES.index(two_tower()().temperature), None
    while best != last:
        places = (place for place in (best, best - 1, best + 1) if 0 <= place < len(TEMPERATURES))
        last, best = best, max(places, key=lambda place: by_epoch(place).max())
    return {"epochs": int(by_epoch(best).argmax()) + 1, "temperature": TEMPERATURES[best]}


def ndcg_by_user(
    future: list[Window], rules: ruleagent.RuleSet | None, settings: Row, seed: int
) -> pd.Series:
    """Each scored user's NDCG@20 in each window, as the mean of a few trainings. The index is their ID."""
    scores = []
    for window in future:
        weights, model, ndcg = window.weights(rules), two_tower()(**settings), []
        for training in range(TRAININGS):
            model.train(weights, TRAININGS * seed + training)
            ndcg.append(window.ndcg(model.score(window.users)))
        scores.append(pd.Series(np.mean(ndcg, axis=0), window.user_ids[window.users]))
    return pd.concat(scores)


def gain(ndcg: pd.Series, base: pd.Series) -> Row:
    """The relative gain and its 95% interval. A user who is in several windows is resampled as one."""
    sums = np.array([scores.groupby(level=0).sum() for scores in (ndcg, base)])
    random, users = np.random.default_rng(0), sums.shape[1]
    totals = np.array([sums[:, random.integers(users, size=users)].sum(axis=1) for _ in range(RESAMPLES)])
    low, high = np.quantile(totals[:, 0] / totals[:, 1] - 1, [0.025, 0.975])
    return {"gain": ndcg.sum() / base.sum() - 1, "low": low, "high": high}


def judged(flags: Namespace, log: str, seed: int) -> Row:
    torch.set_num_threads(1)
    past, future, task = backtest_of(flags, log, repeats=False)
    options: Row = {**ROLES, **task, "seed": seed, "threads": 1}
    # Later rows may well differ from those that the rules were found on.
    with (
        threadpool_limits(1, "blas"),
        warnings.catch_warnings(action="ignore", category=ruleagent.DriftWarning),
    ):
        settings = tuned(past, None, seed)
        ndcg = {"plain": ndcg_by_user(future, None, settings, seed)}
        row: Row = {"horizon": task["horizon"], "users": len(ndcg["plain"])}
        row["plain"] = {"ndcg": ndcg["plain"].mean(), "settings": settings}
        for arm, model in (("weighted", "als"), ("calibrated", two_tower()(**settings))):
            started = time.process_time()
            run = ruleagent.discover(future[0].rows, model=model, **options)
            seconds, settings = time.process_time() - started, tuned(past, run.rules, seed)
            ndcg[arm] = ndcg_by_user(future, run.rules, settings, seed)
            row[arm] = {
                "ndcg": ndcg[arm].mean(),
                **gain(ndcg[arm], ndcg["plain"]),
                "settings": settings,
                "verdict": {name: metrics["ndcg@20"] for name, metrics in run.summary["test"].items()},
                "rules": rules_of(run.summary),
                "cpu_seconds_to_discover": seconds,
            }
    return row | {"calibration": gain(ndcg["calibrated"], ndcg["weighted"])}


def table(rows: list[Row]) -> Iterator[str]:
    yield "| Log | Users | No weights | Default rules | Calibrated rules | Calibrated against default |"
    yield "|---|--:|--:|--:|--:|--:|"
    for row in rows:
        cells = [row["case"]["log"], f"{row['users']:,}", f"{row['plain']['ndcg']:.4f}"]
        for name in ("weighted", "calibrated", "calibration"):
            cells.append("{gain:+.0%} ({low:+.0%} to {high:+.0%})".format(**row[name]))
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    options = parser(__doc__, seeds=1)
    options.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    options.add_argument("--afresh", action="store_true", help="replace the stored results")
    flags = options.parse_args()
    cases = [{"log": log, "seed": seed} for log, seed in product(flags.logs, flags.seeds)]
    print(*table(results_of(flags, "two_tower", cases, judged)), sep="\n")


if __name__ == "__main__":
    main()
