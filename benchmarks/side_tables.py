"""What an item table adds: the gain on kuairand, with and without its table of videos."""

from statistics import mean
from typing import Any

from common import TARGETS, log_path, parser, record, rules_of

import ruleagent

LOG, ITEMS = "kuairand", "kuairand-videos"


def row_of(summary: dict[str, Any]) -> dict[str, Any]:
    margins = summary["interval"]
    return {
        "verdict": summary["verdict"],
        "ndcg@20": {arm: metrics["ndcg@20"] for arm, metrics in summary["test"].items()},
        "gain": {arm: margins[arm]["difference"] / margins[arm]["base"] for arm in ("plain", "recipe")},
        "rules": rules_of(summary),
        "seconds": summary["seconds"],
    }


def main() -> None:
    arguments = parser(__doc__).parse_args()
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        for items in (None, log_path(arguments.data, ITEMS)):
            options = {"target": TARGETS[LOG], "seed": seed, "threads": arguments.threads}
            run = ruleagent.discover(log_path(arguments.data, LOG), items=items, **options)
            row = {"log": LOG, "items": items is not None, "seed": seed}
            record(arguments, "side_tables", rows, row | row_of(run.summary))

    print("\n| Item table | Gain over plain, by seed | Mean | Mean over the recipe |\n|---|---|--:|--:|")
    for name, items in (("Without", False), ("With", True)):
        gains = [row["gain"] for row in rows if row["items"] == items]
        by_seed = ", ".join(f"{gain['plain']:+.1%}" for gain in gains)
        plain, recipe = (mean(gain[arm] for gain in gains) for arm in ("plain", "recipe"))
        print(f"| {name} | {by_seed} | {plain:+.1%} | {recipe:+.1%} |")


if __name__ == "__main__":
    main()
