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
from common import parser, record
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from ruleagent.core.settings import Settings
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.ranking import top_k
from ruleagent.models import MODELS, tuning_space
from ruleagent.models.base import Embeddings, changed
from ruleagent.training.trainer import fit, fit_scorer
from ruleagent.workflow.reading import read_inputs
from ruleagent.workflow.splitting import split_inputs

EPOCHS = 30
Row = dict[str, Any]


def seconds(job: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return median(times)


def beside_implicit(test: Holdout, threads: int) -> Iterator[Row]:
    data, ones, users = test.train, np.ones(len(test.train)), np.unique(test.relevant.users)
    matrix = csr_matrix(data.matrix(ones))
    shared = {"num_threads": threads, "random_state": 0}

    def fitted_als() -> Any:
        als = AlternatingLeastSquares(factors=64, regularization=30, alpha=30, iterations=15, **shared)
        als.fit(matrix, show_progress=False)
        return als

    def fit_bpr() -> None:
        BayesianPersonalizedRanking(factors=64, iterations=EPOCHS, **shared).fit(matrix, show_progress=False)

    als, mf = fitted_als(), changed(tuning_space("mf").start, epochs=EPOCHS)
    factors = Embeddings(als.user_factors, als.item_factors)
    yield {"job": "implicit ALS fit", "seconds": seconds(fitted_als, 5)}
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
    options = parser(__doc__, seeds=1)
    options.add_argument("--models", nargs="*", choices=MODELS, default=["mf", "lightgcn", "xsimgcl"])
    arguments = options.parse_args()
    folder, threads, seed = arguments.data / "paper" / "beauty", arguments.threads or 2, arguments.seeds[0]
    settings = Settings(seed=seed)
    test = split_inputs(read_inputs(folder / "train.txt", settings, test=folder / "test.txt"), settings).test
    flags = [folder / "train.txt", "--test", folder / "test.txt", "--threads", threads, "--seed", seed]
    rows: list[Row] = []
    with threadpool_limits(1, "blas"):
        for row in beside_implicit(test, threads):
            record(arguments, "speed", rows, row)
        for name in arguments.models:
            record(arguments, "speed", rows, one_model(name, test, flags))
    taken, summary = command("discover", *flags)
    record(arguments, "speed", rows, {"job": "discover", "seconds": taken, "verdict": summary["verdict"]})

    print("\n| Job | Seconds | In A | Test Recall@20 | Whole `train`, in fits |\n|---|--:|--:|--:|--:|")
    for row in rows:
        cells = [row["job"], f"{row['seconds']:.3g}", f"{row['seconds'] / rows[0]['seconds']:.2f}", "", ""]
        if "train_seconds" in row:
            cells[3:] = f"{row['recall@20']:.4f}", f"{row['train_seconds'] / row['seconds']:.1f}"
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
