"""Any list of reasoners on the same log, splits and seeds, as in the paper's Table 4.

A reasoner is `builtin`, a hosted model's name, or NAME@URL for a model behind another endpoint.
The log `shop` is the simulated one, with its hidden noise.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

from common import parser, record, rules_of

import ruleagent


def options_for(reasoner: str, llm_options: dict[str, Any]) -> dict[str, Any]:
    name, _, url = reasoner.partition("@")
    return {} if reasoner == "builtin" else {"llm": name, "base_url": url or None, **llm_options}


def row_of(run: ruleagent.Run) -> dict[str, Any]:
    summary, usage = run.summary, run.summary["llm"] or {}
    return {
        "verdict": summary["verdict"],
        "test": {arm: summary["test"][arm] for arm in ("plain", "cleaned")},
        "rules": rules_of(summary),
        "search": summary["search"],
        "llm": {name: value for name, value in usage.items() if name != "endpoint"},
        "calls": [
            {key: exchange.get(key) for key in ("tool_calls", "problem")} for exchange in run.exchanges[1:]
        ],
        "proposed_by_model": [
            {key: trial[key] for key in ("change", "kept", "why")}
            for step in run.actions
            for trial in step["trials"]
            if trial["by"] == "llm"
        ],
    }


def table_line(name: str, runs: list[dict[str, Any]]) -> str:
    def metric(arm: str, key: str) -> float:
        return float(mean(run["test"][arm][key] for run in runs))

    def total(key: str) -> int:
        return sum(run["llm"].get(key, 0) for run in runs)

    recall, ndcg = metric("cleaned", "recall@20"), metric("cleaned", "ndcg@20")
    replies = total("valid_replies") + total("invalid_replies")
    cells = [name, f"{recall:.4f}", f"{ndcg:.4f}", f"{ndcg / metric('plain', 'ndcg@20') - 1:+.1%}"]
    cells += (
        [
            f"{total('valid_replies')} of {replies}",
            f"{total('prompt_tokens'):,}, {total('completion_tokens'):,}",
        ]
        if replies
        else ["", ""]
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    flags = parser(__doc__, needs_data=False)
    flags.add_argument("log", type=Path)
    flags.add_argument("reasoners", nargs="+")
    flags.add_argument("--test", type=Path)
    flags.add_argument("--items", type=Path)
    flags.add_argument("--options", type=json.loads, default={}, help="keywords of discover, as JSON")
    flags.add_argument("--llm-options", type=json.loads, default={}, help="those for language models alone")
    arguments = flags.parse_args()
    rows: list[dict[str, Any]] = []
    for reasoner in arguments.reasoners:
        for seed in arguments.seeds:
            options = {"log": arguments.log, "items": arguments.items, "test": arguments.test}
            if str(arguments.log) == "shop":
                shop = ruleagent.simulate_shop(seed=seed, hidden=True)
                options = {"log": shop.log, "items": shop.items, "target": shop.target}
            options |= arguments.options | options_for(reasoner, arguments.llm_options)
            run = ruleagent.discover(seed=seed, threads=arguments.threads, **options)
            row = {"reasoner": reasoner.partition("@")[0], "log": arguments.log.name, "seed": seed}
            record(arguments, f"reasoners_{arguments.log.name.partition('.')[0]}", rows, row | row_of(run))

    print("\n| Reasoner | Recall@20 | NDCG@20 | Gain | Valid replies | Tokens in, out |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in dict.fromkeys(row["reasoner"] for row in rows):
        print(table_line(name, [row for row in rows if row["reasoner"] == name]))


if __name__ == "__main__":
    main()
