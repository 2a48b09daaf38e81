"""How much of the demo log's planted noise the rules name, under a random split."""

from statistics import mean
from typing import Any

from common import parser, record, rules_of

import ruleagent
from ruleagent.api.demo import match_planted_noise
from ruleagent.logs.shop import PLANTED_KINDS


def main() -> None:
    arguments = parser(__doc__, needs_data=False).parse_args()
    rows: list[dict[str, Any]] = []
    for seed in arguments.seeds:
        shop = ruleagent.simulate_shop(seed=seed)
        run = ruleagent.discover(
            shop.log,
            target=shop.target,
            split="random",
            drop="default,odd_item",
            drop_accounts=True,
            seed=seed,
            threads=arguments.threads,
        )
        found = {finding.kind: vars(finding) for finding in match_planted_noise(shop, run)}
        row = {"seed": seed, "rules": rules_of(run.summary)}
        record(arguments, "shop", rows, row | found)

    print("\n| Planted | Precision by seed | Mean precision | Mean share found |\n|---|---|--:|--:|")
    for kind in PLANTED_KINDS:
        precisions = [row[kind]["precision"] for row in rows]
        by_seed = ", ".join(f"{value:.2f}" if value else "not named" for value in precisions)
        share_found = mean(row[kind]["recall"] for row in rows)
        print(f"| {kind} | {by_seed} | {mean(precisions):.2f} | {share_found:.2f} |")


if __name__ == "__main__":
    main()
