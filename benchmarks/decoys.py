"""Ten columns of random values added to a real log. No rule should use one."""

from typing import Any

import numpy as np
import pandas as pd
from common import TARGETS, parser, record, rules_of

import ruleagent


def decoys(rows: int, random: np.random.Generator) -> dict[str, Any]:
    columns = [
        *random.random((3, rows)),
        *random.standard_normal((2, rows)),
        random.exponential(30, rows),
        random.integers(1, 6, rows),
        random.random(rows) < 0.3,
        random.choice(list("abc"), rows),
        random.choice(list("abcdefghijkl"), rows),
    ]
    return {f"decoy_{index}": column for index, column in enumerate(columns)}


def main() -> None:
    flags = parser(__doc__, seeds=10)
    flags.add_argument("--log", choices=TARGETS, default="movietweetings")
    arguments = flags.parse_args()
    log = pd.read_csv(arguments.data / "logs" / f"{arguments.log}.csv")
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        frame = log.assign(**decoys(len(log), np.random.default_rng(seed)))
        run = ruleagent.discover(
            frame, target=TARGETS[arguments.log], split="random", seed=seed, threads=arguments.threads
        )
        rules = rules_of(run.summary)
        row = {
            "seed": seed,
            "decoy_trials": sum(
                "decoy_" in trial["change"] for step in run.actions for trial in step["trials"]
            ),
            "uses_decoy": any("decoy_" in rule for rule in rules),
            "rules": rules,
        }
        record(arguments, "decoys", rows, row)
    clean, tried = sum(not row["uses_decoy"] for row in rows), sum(row["decoy_trials"] for row in rows)
    print(f"\nNo rule uses a decoy in {clean} of {len(rows)} seeds; {tried} changes with a decoy were tried.")


if __name__ == "__main__":
    main()
