"""Times beside implicit's, and beside another checkout's. Run it on an idle machine.

The unit A is implicit's ALS fit on the paper's beauty, with 64 factors and 15 iterations. Each figure is
stored as it comes, and a part that is run replaces only its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from common import TARGETS, log_path, parser, record, rules_of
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
HERE = Path(__file__).resolve().parents[1]
# A run's stages, each with the start of its first progress message.
STAGES = {
    "reading and the audit": "Reading",
    "tuning the plain model": "Tuning plain",
    "the search": "Starting the agent",
    "tuning the arms": "Computing signals on all rows",
    "scoring the arms": "Verdict: scoring on test",
    "the rows and the report": "Finding each row's confidence",
}
# The command line, which also prints when each step begins.
TIMED_COMMAND = """
import sys, time
from ruleagent.cli.entry import main
from ruleagent.core.progress import Reporter
tell = Reporter.tell
def stamped(self, kind, text):
    print("step", time.time(), text, file=sys.stderr)
    tell(self, kind, text)
Reporter.tell = stamped
main()
"""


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


def command(*words: object, checkout: Path = HERE) -> tuple[Row, dict[str, Any]]:
    """The wall time of a whole command, start-up and files included, and of its stages; and its summary."""
    with tempfile.TemporaryDirectory() as folder:
        program = ["-c", TIMED_COMMAND] if checkout == HERE else ["-m", "ruleagent"]
        line = [sys.executable, *program, *map(str, words), "--quiet", "--out", f"{folder}/run"]
        starts, environment = {"start-up": time.time()}, os.environ | {"PYTHONPATH": str(checkout / "src")}
        finished = subprocess.run(line, capture_output=True, text=True, env=environment, check=False)
        ended = time.time()
        if finished.returncode:
            sys.exit(finished.stderr)
        summary = json.loads(Path(folder, "run", "summary.json").read_text())
    steps = [line.split(" ", 2)[1:] for line in finished.stderr.splitlines() if line.startswith("step ")]
    for moment, text in steps:
        for stage in (stage for stage, first in STAGES.items() if text.startswith(first)):
            starts.setdefault(stage, float(moment))
    stages = dict(zip(starts, np.diff([*starts.values(), ended]).tolist(), strict=True))
    foretold = [text for _, text in steps if "should take" in text]
    return {"seconds": ended - starts["start-up"], "stages": stages, "foretold": foretold}, summary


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
        "train_seconds": whole["seconds"],
        **summary["test"]["plain"],
        **chosen,
    }


def beauty(flags: Namespace) -> tuple[Holdout, list[object]]:
    """Its test fold, and the words of a command that reads it."""
    train, test = (flags.data / "paper" / "beauty" / name for name in ("train.txt", "test.txt"))
    settings = Settings(seed=flags.seeds[0])
    split = split_inputs(read_inputs(train, settings, test=test), settings)
    return split.test[0].holdout, [train, "--test", test, "--threads", flags.threads]


def kernels(flags: Namespace) -> Iterator[Row]:
    test, words = beauty(flags)
    yield from beside_implicit(test, flags.threads)
    yield from (one_model(name, test, [*words, "--seed", flags.seeds[0]]) for name in flags.models)


def discover(flags: Namespace, model: str = "als") -> Iterator[Row]:
    """Whole runs on beauty. A is taken again around each, as a machine's speed drifts."""
    test, words = beauty(flags)
    matrix = csr_matrix(test.train.matrix(np.ones(len(test.train))))
    unit = partial(seconds, partial(fitted_by_implicit, matrix, flags.threads), 5)
    # These compile the kernels. Some serve only a catalogue as large as the whole set's.
    command("discover", *words)
    if model == "auto":
        small = flags.data / "paper" / "beauty-small" / "train.txt"
        command("train", small, "--model", model, "--effort", "light")
        command("train", *words, "--model", "ease")
    for seed in flags.seeds[: 1 if model == "auto" else None]:
        before, (row, summary) = unit(), command("discover", *words, "--model", model, "--seed", seed)
        ndcg = {arm: metrics["ndcg@20"] for arm, metrics in summary["test"].items()}
        yield row | {
            "job": f"discover with {summary['arms']['plain']['model']}, seed {seed}",
            "unit": (before + unit()) / 2,
            "ndcg@20": ndcg["cleaned"],
            "plain": ndcg["plain"],
            "rules": rules_of(summary),
        }


def against(flags: Namespace) -> Iterator[Row]:
    """Whole runs on online-retail, in turns with those of the other checkout."""
    log, other = "online-retail", flags.against.resolve()
    words = ["discover", log_path(flags.data, log), "--target", TARGETS[log], "--threads", flags.threads]
    for checkout in (HERE, other):
        # Compiles the kernels.
        command(*words, checkout=checkout)
    for seed in flags.seeds:
        (row, _), (theirs, _) = (command(*words, "--seed", seed, checkout=own) for own in (HERE, other))
        yield row | {"job": f"{log}, seed {seed}", "other_seconds": theirs["seconds"]}


PARTS: dict[str, Callable[[Namespace], Iterator[Row]]] = {
    "kernels": kernels,
    "discover": discover,
    "auto": partial(discover, model="auto"),
    "against": against,
}


def table(part: str, rows: list[Row]) -> Iterator[str]:
    compared = "The other checkout | Ratio" if part == "against" else "In A | Test NDCG@20 | Gain"
    yield f"\n| Job | Seconds | {compared} |\n|---|--:|{'--:|' * (compared.count('|') + 1)}"
    for row in rows:
        if part == "against":
            cells = [f"{row['other_seconds']:.3g}", f"{row['seconds'] / row['other_seconds']:.2f}"]
        else:
            cells = [
                f"{row['seconds'] / row.get('unit', rows[0]['seconds']):.2f}",
                f"{row['ndcg@20']:.4f}" if "ndcg@20" in row else "",
                f"{row['ndcg@20'] / row['plain'] - 1:+.1%}" if "plain" in row else "",
            ]
        yield f"| {row['job']} | {row['seconds']:.3g} | {' | '.join(cells)} |"
    if part == "auto":
        yield from ("", *rows[0]["foretold"])
    if part != "kernels":
        yield "\n| Stage | Share |\n|---|--:|"
        for stage in rows[0]["stages"]:
            share = sum(row["stages"][stage] for row in rows) / sum(row["seconds"] for row in rows)
            yield f"| {stage.capitalize()} | {share:.0%} |"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=["kernels", "discover"])
    options.add_argument("--models", nargs="*", choices=MODELS, default=[], help="also time a fit of these")
    options.add_argument("--against", type=Path, help="another checkout, such as a release's, for `against`")
    options.set_defaults(threads=2)
    flags = options.parse_args()
    if "against" in flags.parts and flags.against is None:
        options.error("the part `against` needs --against")
    with threadpool_limits(1, "blas"):
        for part in flags.parts:
            rows: list[Row] = []
            for row in PARTS[part](flags):
                record(flags, f"speed_{part}", rows, row)
            print(*table(part, rows), sep="\n")


if __name__ == "__main__":
    main()
