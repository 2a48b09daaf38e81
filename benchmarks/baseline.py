"""The plain model on the paper's beauty-small, with its own test file."""

from statistics import mean
from typing import Any

from common import parser, record

import ruleagent


def main() -> None:
    arguments = parser(__doc__).parse_args()
    folder = arguments.data / "paper" / "beauty-small"
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        run = ruleagent.train(
            folder / "train.txt",
            test=folder / "test.txt",
            split="random",
            seed=seed,
            threads=arguments.threads,
        )
        record(arguments, "baseline", rows, {"seed": seed, **run.summary["test"]["plain"]})
    print(
        "\n" + ", ".join(f"{name} {mean(row[name] for row in rows):.4f}" for name in ("recall@20", "ndcg@20"))
    )


if __name__ == "__main__":
    main()
