"""Times on the paper's beauty, beside implicit. Run it on an idle machine.

The unit A is implicit's ALS fit with 64 factors and 15 iterations. Settings are chosen on validation.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from common import parser, record, rules_of
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from ruleagent.core.resources import Workers
from ruleagent.core.settings import Settings
from ruleagent.logs.splits import Holdout
from ruleagent.models import MODELS, tuning_space
from ruleagent.models.als import AlsSettings
from ruleagent.models.base import Embeddings, changed
from ruleagent.models.ranking import rank_held_out, top_k
from ruleagent.models.trainer import fit, fit_scorer
from ruleagent.runs.steps.inputs import read_inputs
from ruleagent.runs.steps.splitting import split_inputs

EPOCHS = 30
# Its alpha is the confidence of a pair, where ours is what a pair has beyond an empty cell.
SAME_ALS = AlsSettings(dimension=64, iterations=15, regularisation=30, confidence=29)
Row = dict[str, Any]


def seconds(job: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return median(times)


def fitted_by_implicit(matrix: csr_matrix, threads: int) -> Any:
    als = AlternatingLeastSquares(64, 30, alpha=30, iterations=15, num_threads=threads, random_state=0)
    als.fit(matrix, show_progress=False)
    return als


def beside_implicit(test: Holdout, threads: int) -> Iterator[Row]:
    data, ones, users = test.train, np.ones(len(test.train)), np.unique(test.relevant.users)
    matrix = csr_matrix(data.matrix(ones))
    shared = {"num_threads": threads, "random_state": 0}

    fitted_als = partial(fitted_by_implicit, matrix, threads)

    def fit_bpr() -> None:
        BayesianPersonalizedRanking(factors=64, iterations=EPOCHS, **shared).fit(matrix, show_progress=False)

    als, mf = fitted_als(), changed(tuning_space("mf").start, epochs=EPOCHS)
    factors = Embeddings(als.user_factors, als.item_factors)
    ours = partial(Workers(threads).run, SAME_ALS.fit, data, ones, 0)
    for job, fitted, model in (("implicit ALS fit", fitted_als, factors), ("als fit", ours, ours())):
        yield {"job": job, "seconds": seconds(fitted, 5), **rank_held_out(test, model).reported()}
    yield {"job": "implicit BPR epoch", "seconds": seconds(fit_bpr, 5) / EPOCHS}
    yield {"job": "mf epoch", "seconds": seconds(partial(fit, data, ones, mf, 0), 5) / EPOCHS}
    # It is given its best: BLAS on one thread, as it advises, or on all.
    recommend, times = partial(als.recommend, users, matrix[users], N=20), []
    for blas_threads in (1, threads):
        with threadpool_limits(blas_threads, "blas"):
            times.append(seconds(recommend, 5))
    yield {"job": "implicit top 20", "seconds": min(times)}
    yield {"job": "top 20", "seconds": seconds(partial(top_k, factors, data, users, 20, threads=threads), 5)}


def command(*words: object) -> tuple[float, dict[str, Any]]:
    """The wall time of a whole command, start-up and files included, and its summary."""
    with tempfile.TemporaryDirectory() as folder:
        line = [sys.executable, "-m", "ruleagent", *map(str, words), "--quiet", "--out", f"{folder}/run"]
        taken = seconds(partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL))
        return taken, json.loads(Path(folder, "run", "summary.json").read_text())


def one_model(name: str, test: Holdout, flags: list[object]) -> Row:
    data, ones = test.train, np.ones(len(test.train))
    start = tuning_space(name).start
    if "epochs" in type(start).model_fields:
        fit(data, ones, changed(start, epochs=1), 0)
    whole, summary = command("train", *flags, "--model", name)
    chosen = {
        key: value for key, value in summary["arms"]["plain"].items() if key in type(start).model_fields
    }
    taken = seconds(partial(fit_scorer, data, ones, changed(start, **chosen), 0))
    return {
        "job": f"{name} fit",
        "seconds": taken,
        "train_seconds": whole,
        **summary["test"]["plain"],
        **chosen,
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--models", nargs="*", choices=MODELS, default=[], help="also time a fit of these")
    arguments = options.parse_args()
    folder, threads, seed = arguments.data / "paper" / "beauty", arguments.threads or 2, arguments.seeds[0]
    settings = Settings(seed=seed)
    split = split_inputs(read_inputs(folder / "train.txt", settings, test=folder / "test.txt"), settings)
    test = split.test[0].holdout
    flags = [folder / "train.txt", "--test", folder / "test.txt", "--threads", threads, "--seed", seed]
    rows: list[Row] = []
    with threadpool_limits(1, "blas"):
        for row in beside_implicit(test, threads):
            record(arguments, "speed", rows, row)
        for name in arguments.models:
            record(arguments, "speed", rows, one_model(name, test, flags))
        # This run compiles the kernels. A is taken again around each later one, as a machine's speed drifts.
        command("discover", *flags, "--max-search-pairs", 20_000, "--effort", "light")
        unit = partial(
            seconds,
            partial(fitted_by_implicit, csr_matrix(test.train.matrix(np.ones(len(test.train)))), threads),
            5,
        )
        for seed in arguments.seeds:
            before, (taken, summary) = unit(), command("discover", *flags[:-1], seed)
            ndcg = {arm: metrics["ndcg@20"] for arm, metrics in summary["test"].items()}
            row = {
                "job": f"discover, seed {seed}",
                "seconds": taken,
                "unit": (before + unit()) / 2,
                "ndcg@20": ndcg["cleaned"],
            }
            record(arguments, "speed", rows, row | {"plain": ndcg["plain"], "rules": rules_of(summary)})

    print("\n| Job | Seconds | In A | Test NDCG@20 | Gain |\n|---|--:|--:|--:|--:|")
    for row in rows:
        units = row["seconds"] / row.get("unit", rows[0]["seconds"])
        ndcg = f"{row['ndcg@20']:.4f}" if "ndcg@20" in row else ""
        gain = f"{row['ndcg@20'] / row['plain'] - 1:+.1%}" if "plain" in row else ""
        print(f"| {row['job']} | {row['seconds']:.3g} | {units:.2f} | {ndcg} | {gain} |")


if __name__ == "__main__":
    main()
