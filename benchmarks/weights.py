"""What the learned weights are worth: against an expert, and among decoys and random times.

Each result is stored as it comes, and stored ones are not run again.
"""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from common import TARGETS, log_path, parser, record, rules_of
from scipy.stats import mannwhitneyu
from study.cases import with_noise

import ruleagent
from ruleagent import Rule, RuleSet
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.schema import conditions_in
from ruleagent.rules.signals.catalogue import needs_time
from ruleagent.rules.signals.terms import Signal

Row = dict[str, Any]
WITHOUT_TIMES = ("steam", "retailrocket")
# The paper's larger sets, which hold only users and items.
BARE = ("beauty", "gowalla")
DECOY_RUNS, FAKE_SHARE = 20, 0.2
# The rows of the logs whose times are dealt at random, and how many runs each gets.
UNTIMED_ROWS, UNTIMED_RUNS = (5000, 50_000), 10
BY_HAND = {
    "retailrocket": RuleSet(
        format_version=2,
        rules=(
            Rule(id="cart", when="any(event != 'view') and none(event = 'purchase')", weight=3),
            Rule(id="purchase", when="any(event = 'purchase')", weight=5),
        ),
    )
}


def expert(flags: Namespace, log: str, seed: int) -> Row:
    options: Row = {"target": TARGETS[log], "split": "random", "seed": seed, "threads": 1}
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
        frame, target=TARGETS[log], split=("random", "backtest")[seed % 2], seed=seed, threads=1
    )
    return {"uses_decoy": any("decoy_" in rule for rule in rules_of(run.summary))}


def random_times(flags: Namespace, log: str, rows: int, seed: int) -> Row:
    """Of the busiest items, whole users are drawn until there are so many rows."""
    frame, random = pd.read_csv(log_path(flags.data, log)), np.random.default_rng(seed)
    sizes = frame.item_id.map(frame.item_id.value_counts())
    frame = frame[sizes >= sizes.nlargest(min(3 * rows, len(frame))).min()]
    users, distinct = pd.factorize(frame.user_id)
    frame = frame.iloc[np.argsort(random.permutation(len(distinct))[users], kind="stable")[:rows]]
    frame = frame.assign(timestamp=random.permutation(frame.timestamp))
    run = ruleagent.discover(frame, target=TARGETS[log], seed=seed, threads=1)
    terms = [test.term for condition in conditions_in(run.rules.rules) for test in comparisons(condition)]
    on_time = any(isinstance(term, Signal) and needs_time(term) for term in terms)
    return {"uses_time": on_time, "split": run.summary["data"]["split"]["kind"]}


def confidence(flags: Namespace, log: str, items: str, seed: int) -> Row:
    real = pd.read_csv(log_path(flags.data, log)).iloc[:, :2].drop_duplicates()
    noisy = with_noise(real, FAKE_SHARE, items == "popular", seed)
    scores = ruleagent.discover(noisy.log, seed=seed, threads=1).scores["ra_confidence"].to_numpy()
    genuine, fake = np.split(scores, [noisy.real_rows])
    return {"auc": float(mannwhitneyu(genuine, fake).statistic / len(genuine) / len(fake))}


PARTS: dict[str, Callable[..., Row]] = {
    "expert": expert,
    "decoys": decoys,
    "random_times": random_times,
    "confidence": confidence,
    "bare": bare,
}


def cases_of(part: str, flags: Namespace) -> Iterator[Row]:
    if part == "decoys":
        yield from ({"log": "movietweetings", "seed": flags.seeds[0] + n} for n in range(DECOY_RUNS))
        return
    if part == "random_times":
        runs = product(UNTIMED_ROWS, range(flags.seeds[0], flags.seeds[0] + UNTIMED_RUNS))
        yield from ({"log": "amazon-digital-music", "rows": rows, "seed": seed} for rows, seed in runs)
        return
    cases: dict[str, list[Row]] = {
        "expert": [{"log": log} for log in WITHOUT_TIMES],
        "confidence": [{"log": "steam", "items": items} for items in ("uniform", "popular")],
        "bare": [{"log": log} for log in BARE],
    }
    # The paper's sets are large, and run with the first seed alone.
    seeds = flags.seeds[: 1 if part == "bare" else None]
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
        if part in ("expert", "bare"):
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
        elif part == "random_times":
            cells = [f"no rule is on time in {sum(not run['uses_time'] for run in runs)} of {len(runs)} runs"]
        else:
            cells = [f"AUC {mean(run['auc'] for run in runs):.3f}"]
        yield f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_argument("--logs", nargs="+", choices=(*TARGETS, *BARE), default=[*TARGETS, *BARE])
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
    with ProcessPoolExecutor(flags.threads) as pool:
        jobs = {pool.submit(PARTS[part], flags, **case): (part, case) for part, case in missing}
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
