"""What the learned weights are worth: judged from outside, against an expert, among decoys, and in time.

Each result is stored as it comes, and stored ones are not run again. Run `time` on an idle machine.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from common import TARGETS, log_path, parser, record, rules_of
from outside import judged
from scipy.stats import mannwhitneyu
from study.cases import with_noise

import ruleagent
from ruleagent import Rule, RuleSet

Row = dict[str, Any]
OUTSIDE = {"movietweetings": "random", "steam": "random", "ml-latest-small": "time"}
WITHOUT_TIMES = ("steam", "retailrocket")
# The paper's larger sets, which hold only users and items.
BARE = ("yelp2018", "gowalla")
OTHER_MODELS, THEIR_LOGS = ("ease", "lightgcn"), ("movietweetings", "amazon-digital-music")
# These are dear, and run with the first seed alone.
ONE_SEED = ("bare", "models")
DECOY_RUNS, FAKE_SHARE = 20, 0.2
BY_HAND = {
    "retailrocket": RuleSet(
        format_version=2,
        rules=(
            Rule(id="cart", when="any(event != 'view') and none(event = 'purchase')", weight=3),
            Rule(id="purchase", when="any(event = 'purchase')", weight=5),
        ),
    )
}


def outside(flags: Namespace, log: str, split: str, seed: int) -> Row:
    return judged(pd.read_csv(log_path(flags.data, log)), TARGETS[log], split, seed, 1)


def expert(flags: Namespace, log: str, split: str, seed: int, model: str = "als") -> Row:
    options: Row = {"target": TARGETS[log], "split": split, "seed": seed, "model": model, "threads": 1}
    return _arms(ruleagent.discover(log_path(flags.data, log), baseline=BY_HAND.get(log), **options).summary)


def bare(flags: Namespace, log: str, seed: int) -> Row:
    folder = flags.data / "paper" / log
    return _arms(
        ruleagent.discover(folder / "train.txt", test=folder / "test.txt", seed=seed, threads=1).summary
    )


def _arms(summary: Row) -> Row:
    ndcg = {arm: metrics["ndcg@20"] for arm, metrics in summary["test"].items()}
    return ndcg | {"verdict": summary["verdict"], "rules": rules_of(summary)}


def decoys(flags: Namespace, log: str, seed: int) -> Row:
    frame, random = pd.read_csv(log_path(flags.data, log)), np.random.default_rng(seed)
    levels = {"row": np.arange(len(frame)), "user": frame.iloc[:, 0], "item": frame.iloc[:, 1]}
    for level, owners in levels.items():
        codes, distinct = pd.factorize(owners)
        count = len(distinct)
        drawn = {
            "uniform": random.random(count),
            "skewed": random.lognormal(2, 1, count).round(1),
            "flag": random.random(count) < 0.3,
            "label": random.choice(list("abcdef"), count),
        }
        frame = frame.assign(**{f"decoy_{level}_{name}": values[codes] for name, values in drawn.items()})
    run = ruleagent.discover(
        frame, target=TARGETS[log], split=("random", "time")[seed % 2], seed=seed, threads=1
    )
    return {"uses_decoy": any("decoy_" in rule for rule in rules_of(run.summary))}


def confidence(flags: Namespace, log: str, items: str, seed: int) -> Row:
    real = pd.read_csv(log_path(flags.data, log)).iloc[:, :2].drop_duplicates()
    noisy = with_noise(real, FAKE_SHARE, items == "popular", seed)
    scores = ruleagent.discover(noisy.log, seed=seed, threads=1).scores["ra_confidence"].to_numpy()
    genuine, fake = np.split(scores, [noisy.real_rows])
    return {"auc": float(mannwhitneyu(genuine, fake).statistic / len(genuine) / len(fake))}


def timing(flags: Namespace, log: str, seed: int) -> Row:
    """The whole command, in turns with the other checkout's."""

    def seconds(checkout: Path, *more: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            words = [
                "discover",
                str(log_path(flags.data, log).resolve()),
                "--target",
                TARGETS[log],
                "--out",
                "run",
            ]
            line = [sys.executable, "-m", "ruleagent", *words, "--seed", str(seed), *more]
            started, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout / "src")}
            subprocess.run(line, check=True, capture_output=True, cwd=folder, env=environment)
            return time.perf_counter() - started

    checkouts = {"seconds": Path(__file__).resolve().parents[1], "other_seconds": flags.against.resolve()}
    if seed == flags.seeds[0]:
        # Compiles the kernels.
        for checkout in checkouts.values():
            seconds(checkout, "--max-actions", "8")
    return {name: seconds(checkout) for name, checkout in checkouts.items()}


PARTS: dict[str, Callable[..., Row]] = {
    "outside": outside,
    "expert": expert,
    "decoys": decoys,
    "confidence": confidence,
    "bare": bare,
    "models": expert,
    "time": timing,
}


def cases_of(part: str, flags: Namespace) -> Iterator[Row]:
    if part == "decoys":
        yield from ({"log": "movietweetings", "seed": flags.seeds[0] + n} for n in range(DECOY_RUNS))
        return
    cases: dict[str, list[Row]] = {
        "outside": [{"log": log, "split": split} for log, split in OUTSIDE.items()],
        "expert": [
            {"log": log, "split": split}
            for log in TARGETS
            for split in ("random", "time")[: 1 if log in WITHOUT_TIMES else 2]
        ],
        "confidence": [{"log": "steam", "items": items} for items in ("uniform", "popular")],
        "bare": [{"log": log} for log in BARE],
        "models": [
            {"log": log, "split": "random", "model": model} for log in THEIR_LOGS for model in OTHER_MODELS
        ],
        "time": [{"log": "movietweetings"}] if flags.against else [],
    }
    seeds = flags.seeds[: 1 if part in ONE_SEED else None]
    yield from (case | {"seed": seed} for case in cases[part] if case["log"] in flags.logs for seed in seeds)


def table(part: str, rows: list[Row]) -> Iterator[str]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(
            ", ".join(str(value) for key, value in row["case"].items() if key != "seed"), []
        ).append(row)

    def gain(runs: list[Row], arm: str) -> float:
        return mean(run[arm] / run["plain"] - 1 for run in runs)

    for name, runs in groups.items():
        if part == "outside":
            by_seed = ", ".join(f"{gain([run], 'weighted'):+.1%}" for run in runs)
            cells = [f"{mean(run['plain'] for run in runs):.4f}", f"{gain(runs, 'weighted'):+.1%}", by_seed]
        elif part in ("expert", "bare", "models"):
            arms = [
                f"{gain(runs, arm):+.1%}"
                for arm in ("popular", "target_only", "recipe", "cleaned")
                if arm in runs[0]
            ]
            lead = f"{100 * (gain(runs, 'cleaned') - gain(runs, 'recipe')):+.1f}"
            sizes = ", ".join(str(len(run["rules"])) for run in runs)
            cells = [f"{mean(run['plain'] for run in runs):.4f}", *arms, lead, sizes]
            cells += [f"by hand {gain(runs, 'current'):+.1%}"] if "current" in runs[0] else []
        elif part == "decoys":
            cells = [
                f"no rule uses a decoy in {sum(not run['uses_decoy'] for run in runs)} of {len(runs)} runs"
            ]
        elif part == "confidence":
            cells = [f"AUC {mean(run['auc'] for run in runs):.3f}"]
        else:
            ours, other = (mean(run[key] for run in runs) for key in ("seconds", "other_seconds"))
            cells = [f"{ours:.1f} s", f"{other:.1f} s", f"{ours / other:.2f}"]
        yield f"| {name} | {' | '.join(cells)} |"
    if part == "expert" and rows:
        yield f"Mean lead over the recipe: {100 * (gain(rows, 'cleaned') - gain(rows, 'recipe')):+.2f} points"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_argument("--logs", nargs="+", choices=(*TARGETS, *BARE), default=[*TARGETS, *BARE])
    options.add_argument("--against", type=Path, help="another checkout, such as a release's, for `time`")
    options.add_argument("--afresh", action="store_true", help="replace the stored results of these parts")
    flags = options.parse_args()
    files = {part: flags.results / f"weights_{part}.jsonl" for part in flags.parts}
    rows = {
        part: list(map(json.loads, file.read_text().splitlines()))
        if file.exists() and not flags.afresh
        else []
        for part, file in files.items()
    }
    missing = [
        (part, case)
        for part in rows
        for case in cases_of(part, flags)
        if all(row["case"] != case for row in rows[part])
    ]
    for timed, processes in ((False, flags.threads), (True, 1)):
        with ProcessPoolExecutor(processes) as pool:
            wanted = (job for job in missing if (job[0] == "time") is timed)
            jobs = {pool.submit(PARTS[part], flags, **case): (part, case) for part, case in wanted}
            for job in as_completed(jobs):
                part, case = jobs[job]
                record(flags, files[part].stem, rows[part], {"case": case, **job.result()})
    for part, found in rows.items():
        order = list(cases_of(part, flags))
        print(
            f"\n{part}",
            *table(part, [row for case in order for row in found if row["case"] == case]),
            sep="\n",
        )


if __name__ == "__main__":
    main()
