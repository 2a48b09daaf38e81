"""Random pairs added to train and validation of steam, with user and item columns only.

Measures how well `ra_confidence` finds them (AUC), and how much of the NDCG@20 they cost is won back.
"""

from statistics import mean
from typing import Any

import numpy as np
from common import parser, record, rules_of, steam_with_noise
from scipy.stats import mannwhitneyu

import ruleagent


def main() -> None:
    arguments = parser(__doc__).parse_args()
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        clean, noisy, test = steam_with_noise(arguments.data, seed)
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
