"""The gain in test NDCG@20 from `discover` on four public logs, over the plain and the target-only arm."""

from statistics import mean
from typing import Any

from common import TARGETS, parser, record, rules_of

import ruleagent


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--split", choices=["random", "time"], default="random")
    flags.add_argument("--effort", choices=["light", "full"])
    flags.add_argument("--logs", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = flags.parse_args()
    name = "_".join(filter(None, ("real_logs", arguments.split, arguments.effort)))
    options = {"split": arguments.split, "effort": arguments.effort, "threads": arguments.threads}
    rows: list[dict[str, Any]] = []
    for log in arguments.logs:
        path = arguments.data / "logs" / f"{log}.csv"
        if arguments.split == "time" and ruleagent.inspect(path)["columns"]["time"] is None:
            continue
        for seed in arguments.seeds:
            summary = ruleagent.discover(path, target=TARGETS[log], seed=seed, **options).summary
            row = {"log": log, "seed": seed, "verdict": summary["verdict"]}
            ndcg = {arm: metrics["ndcg@20"] for arm, metrics in summary["test"].items()}
            record(arguments, name, rows, row | ndcg | {"rules": rules_of(summary)})

    print("\n| Log | Plain | Cleaned | Gain | Gain by seed | Over target only | Rules | Helped |")
    print("|---|--:|--:|--:|---|--:|--:|--:|")
    for log in dict.fromkeys(row["log"] for row in rows):
        runs = [row for row in rows if row["log"] == log]
        plain, cleaned, target_only = (
            mean(run[arm] for run in runs) for arm in ("plain", "cleaned", "target_only")
        )
        by_seed = ", ".join(f"{run['cleaned'] / run['plain'] - 1:+.1%}" for run in runs)
        sizes = ", ".join(str(len(run["rules"])) for run in runs)
        helped = sum(run["verdict"] == "helped" for run in runs)
        print(
            f"| {log} | {plain:.4f} | {cleaned:.4f} | {cleaned / plain - 1:+.1%} | {by_seed} "
            f"| {cleaned / target_only - 1:+.1%} | {sizes} | {helped} of {len(runs)} |"
        )


if __name__ == "__main__":
    main()
