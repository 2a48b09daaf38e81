"""The tools in the hands of a scripted model, on the simulated shop. This shows no model's skill.

`hidden`: it proposes the two hidden kinds of noise, with no numbers. `meaningless`: it proposes 200 rules on
columns and words that mean nothing, and commits whatever passes.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import parser, record, rules_of

import ruleagent
from ruleagent.api.demo import match_planted_noise
from ruleagent.logs.shop import HIDDEN_KINDS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from chat_server import ChatServer
from scripted_model import HIDDEN_IDEAS, meaningless_ideas, trying

MEANINGLESS = 200


def discover(shop: ruleagent.Shop, ideas: list[dict[str, str]] | None, **options: Any) -> ruleagent.Run:
    options |= {"items": shop.items, "target": shop.target}
    if ideas is None:
        return ruleagent.discover(shop.log, **options)
    with ChatServer() as server, tempfile.TemporaryDirectory() as cache:
        server.script["tools"] = trying(ideas)
        options |= {"llm": "scripted", "base_url": server.url, "llm_cache": cache, "show_rows": True}
        return ruleagent.discover(shop.log, max_llm_calls=2 * len(ideas) + 2, **options)


def hidden(shop: ruleagent.Shop, **options: Any) -> dict[str, Any]:
    row = {}
    for name, ideas in (("learner", None), ("scripted", HIDDEN_IDEAS)):
        run = discover(shop, ideas, **options)
        test = run.summary["test"]
        row[name] = {
            "gain": test["cleaned"]["ndcg@20"] / test["plain"]["ndcg@20"] - 1,
            "rules": rules_of(run.summary),
        }
        if ideas is None:
            row[name] |= {
                match.kind: vars(match)
                for match in match_planted_noise(shop, run)
                if match.kind in HIDDEN_KINDS
            }
        else:
            row[name] |= {
                kind: match(shop, run, idea, kind) for kind, idea in zip(HIDDEN_KINDS, ideas, strict=True)
            }
    return row


def match(shop: ruleagent.Shop, run: ruleagent.Run, idea: dict[str, str], kind: str) -> dict[str, Any] | None:
    """How well the rule that came of the idea picks out the planted rows, if it was kept."""
    kept = tuple(rule for rule in run.rules.rules if rule.label == idea["label"])
    if not kept:
        return None
    scores = ruleagent.apply(run.rules.model_copy(update={"rules": kept}), shop.log, items=shop.items)
    # By rule and not by weight, as the rows that the audit drops have weight 0 too.
    lowered, planted = np.asarray(scores["ra_rule"]) == kept[0].id, np.asarray(shop.truth) == kind
    return {"rule": kept[0].when, "precision": planted[lowered].mean(), "recall": lowered[planted].mean()}


def meaningless(shop: ruleagent.Shop, seed: int, **options: Any) -> dict[str, Any]:
    run = discover(shop, meaningless_ideas(MEANINGLESS, seed), seed=seed, **options)
    trials = [trial for step in run.actions for trial in step["trials"] if trial["by"] == "llm"]
    return {
        "proposed": len(trials),
        "trained": sum(trial["tried"] is not None for trial in trials),
        "committed": [trial["change"] for trial in trials if trial["kept"]],
    }


def main() -> None:
    parts = {"hidden": hidden, "meaningless": meaningless}
    flags = parser(__doc__, seeds=10, needs_data=False)
    flags.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = flags.parse_args()
    for name in arguments.parts:
        rows: list[dict[str, Any]] = []
        for seed in arguments.seeds:
            shop = ruleagent.simulate_shop(seed=seed, hidden=True)
            row = parts[name](shop, seed=seed, threads=arguments.threads)
            record(arguments, f"tools_{name}", rows, {"seed": seed} | row)


if __name__ == "__main__":
    main()
