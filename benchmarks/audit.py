"""The audit: on dirt that is planted in real logs, on those logs as they are, and what a run then doubts.

Rows that the audit names in the untouched log count neither for nor against a planting, as nobody knows them.
"""

import tempfile
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import TARGETS, cost_of, log_path, parser, record
from dirt import DAY, PLANTINGS, ROLES, real_log
from scale import write_log

import ruleagent

Row = dict[str, Any]
PLANTED_LOGS = ("online-retail", "deskdrop", "movietweetings")
LOGS = (*TARGETS, "deskdrop", "foursquare", "amazon-beauty", "ifdb-games", "complete-journey")
OPTIONS = {"deskdrop": {"user_col": "personId", "target": "any(eventType != 'VIEW')"}}


def issues_of(log: pd.DataFrame) -> pd.Series:
    return ruleagent.audit(log.drop(columns="planted"), **ROLES).rows.ra_issue


def planted(flags: Namespace) -> Iterator[Row]:
    for name in flags.logs or PLANTED_LOGS:
        log, keys = real_log(flags.data, name), ["user", "item", "time"]
        known = log.assign(issue=issues_of(log)).dropna(subset="issue")
        for seed, kind in product(flags.seeds, flags.kinds):
            plant, levels = PLANTINGS[kind]
            already = pd.MultiIndex.from_frame(known.loc[known.issue == kind, keys])
            for place, level in enumerate(levels[: 1 if flags.plainest else None]):
                dirty = plant(log, np.random.default_rng(seed), level)
                named = issues_of(dirty).eq(kind).fillna(False)
                false = named & ~dirty.planted & ~pd.MultiIndex.from_frame(dirty[keys]).isin(already)
                found = int((named & dirty.planted).sum())
                counts = {"planted": int(dirty.planted.sum()), "found": found, "false": int(false.sum())}
                yield {"log": name, "seed": seed, "kind": kind, "level": f"{place}: {level}", **counts}


def untouched(flags: Namespace) -> Iterator[Row]:
    def described(name: str, summary: Row) -> Row:
        findings = [(own["issue"], own["rows"]) for own in summary["findings"]]
        share = summary["named_rows"] / (summary["rows"] - summary["skipped_rows"])
        return {"log": name, "share": round(share, 5), "findings": findings}

    for name in flags.logs or LOGS:
        user = OPTIONS.get(name, {}).get("user_col")
        yield described(name, ruleagent.audit(log_path(flags.data, name), user_col=user).summary)
    # With only dates, many rows are equal, and they are real repeats.
    for name in () if flags.logs else ("foursquare", "deskdrop"):
        log = real_log(flags.data, name)[["user", "item", "time"]]
        log["time"] = log.time // DAY * DAY
        equal = {"equal_rows": round(log.duplicated().mean(), 3)}
        yield described(f"{name}, by date", ruleagent.audit(log, **ROLES).summary) | equal


def doubted(flags: Namespace) -> Iterator[Row]:
    """The rows under a confidence of 0.5 after `discover`, with two seeds."""
    for name in flags.logs or LOGS:
        options = {"target": TARGETS.get(name), "threads": flags.threads} | OPTIONS.get(name, {})
        runs = [
            ruleagent.discover(log_path(flags.data, name), seed=seed, **options) for seed in flags.seeds[:2]
        ]
        confidences = [np.asarray(run.scores["ra_confidence"]) for run in runs]
        first, second = (own[~np.isnan(own)] < 0.5 for own in confidences)
        yield {
            "log": name,
            "shares": [round(own.mean(), 5) for own in (first, second)],
            "jaccard": round((first & second).sum() / either, 4)
            if (either := (first | second).sum())
            else None,
            "kinds": [{rule.when or rule.by: rule.kind for rule in run.rules.rules} for run in runs],
            "effect_of_drops": [run.summary["audit"]["effect"] for run in runs],
        }


def large(flags: Namespace) -> Iterator[Row]:
    """Time and memory on 10 million simulated rows, beside `accounts`."""
    ruleagent.audit(ruleagent.simulate_shop().log)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.parquet")
        # Made elsewhere, as a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_log, path, 10_000_000, flags.seeds[0]).result()
        for command in ("accounts", "audit"):
            out = ("--out", Path(folder, f"{command}.parquet"))
            yield {"command": command, **cost_of("-m", "ruleagent", command, path, *out, "-q")}


PARTS = {"planted": planted, "untouched": untouched, "doubted": doubted, "large": large}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=["planted", "untouched"])
    options.add_argument("--logs", nargs="+", choices=LOGS)
    options.add_argument("--kinds", nargs="+", choices=PLANTINGS, default=list(PLANTINGS))
    options.add_argument("--plainest", action="store_true", help="plant each kind at its first level alone")
    flags = options.parse_args()
    for part in flags.parts:
        rows = list[Row]()
        for row in PARTS[part](flags):
            record(flags, f"audit_{part}", rows, row)
        if part == "planted":
            sums = pd.DataFrame(rows).groupby(["kind", "level", "log"]).sum()
            figures = {
                "recall": sums.found / sums.planted,
                "precision": sums.found / (sums.found + sums.false),
            }
            print(pd.DataFrame(figures).unstack().round(3).to_string())


if __name__ == "__main__":
    main()
