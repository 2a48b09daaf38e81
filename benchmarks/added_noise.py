"""Random pairs added to train and validation of steam, with user and item columns only.

Measures how well `ra_confidence` finds them (AUC), and how much of the NDCG@20 they cost is won back.
"""

from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from common import parser, record, rules_of
from scipy.stats import mannwhitneyu

import ruleagent

NOISE = 0.2


def random_pairs(log: pd.DataFrame, count: int, random: np.random.Generator) -> pd.DataFrame:
    """Distinct pairs that the log lacks, with the user and the item each drawn uniformly."""
    drawn = pd.DataFrame({name: random.choice(log[name].unique(), 2 * count) for name in log.columns})
    return pd.concat([log, drawn]).drop_duplicates().iloc[len(log) : len(log) + count]


def main() -> None:
    arguments = parser(__doc__).parse_args()
    log = pd.read_csv(arguments.data / "logs" / "steam.csv", usecols=["user_id", "item_id"]).drop_duplicates()
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        random = np.random.default_rng(seed)
        in_test = random.permutation(len(log)) < 0.2 * len(log)
        clean, test = log[~in_test], log[in_test]
        noisy = pd.concat([clean, random_pairs(log, round(NOISE * len(clean)), random)])
        options: dict[str, Any] = {
            "test": test,
            "split": "random",
            "seed": seed,
            "threads": arguments.threads,
        }
        without_noise = ruleagent.train(clean, **options).summary["test"]["plain"]["ndcg@20"]
        run = ruleagent.discover(noisy, **options)
        real, added = np.split(run.scores["ra_confidence"].to_numpy(), [len(clean)])
        row = {
            "seed": seed,
            "auc": float(mannwhitneyu(real, added).statistic / (len(real) * len(added))),
            "without_noise": without_noise,
            **{arm: run.summary["test"][arm]["ndcg@20"] for arm in ("plain", "cleaned")},
            "verdict": run.verdict,
            "rules": rules_of(run.summary),
        }
        record(arguments, "added_noise", rows, row)

    auc, best, plain, cleaned = (
        mean(row[key] for row in rows) for key in ("auc", "without_noise", "plain", "cleaned")
    )
    print("\n| AUC | Without noise | With noise | Cleaned | Won back |\n|--:|--:|--:|--:|--:|")
    print(
        f"| {auc:.3f} | {best:.4f} | {plain:.4f} | {cleaned:.4f} | {(cleaned - plain) / (best - plain):.0%} |"
    )


if __name__ == "__main__":
    main()
