"""What a run writes to `summary.json`."""

import time
from dataclasses import asdict
from typing import Any

from ruleagent._version import __version__
from ruleagent.agent.loop import Discovery
from ruleagent.agent.memory import Effect
from ruleagent.core.arrays import Ints
from ruleagent.rules.judgement import Judgement
from ruleagent.verdict.arms import Arm
from ruleagent.verdict.decision import Margin, decide, sentence
from ruleagent.workflow.prepare import Prepared
from ruleagent.workflow.search import SearchResult

_CLEAR_Z = 2


def summarise(
    prepared: Prepared, found: SearchResult, arms: dict[str, Arm], rules: list[dict[str, Any]]
) -> dict[str, Any]:
    cleaned, discovery = arms["cleaned"], found.discovery
    margins = {
        name: Margin.between(cleaned.ndcg, arm.ndcg) for name, arm in arms.items() if name != "cleaned"
    }
    verdict = decide(margins, cleaned is not arms["plain"])
    return {
        "verdict": verdict.value,
        "sentence": sentence(verdict, margins, discovery is not None),
        "test": {name: arm.metrics for name, arm in arms.items()},
        "interval": {name: asdict(margin) for name, margin in margins.items()},
        "rules": rules,
        "arms": {name: _describe_arm(arm) for name, arm in arms.items()},
        "models": found.plain.backbone.considered,
        "data": prepared.inputs.facts() | {"split": prepared.split.facts()},
        "search": discovery and _describe_search(discovery),
        "llm": discovery and _describe_llm(discovery),
        "settings": prepared.settings.model_dump(mode="json"),
        "effort": prepared.effort.level,
        "notes": prepared.reporter.notes,
        "ruleagent_version": __version__,
        "seconds": round(time.monotonic() - prepared.started, 1),
    }


def describe_rules(
    searched: Judgement, final: Judgement, pair_of_row: Ints, worth: dict[str, Effect]
) -> list[dict[str, Any]]:
    return [
        {
            **rule.model_dump(include={"id", "label", "when", "weight"}),
            "share_in_search": float(searched.fires[index].mean()),
            "share_after_refit": float(final.fires[index].mean()),
            "share_of_rows": float(final.fires[index][pair_of_row].mean()),
            "rows_decided": int((final.decider[pair_of_row] == index).sum()),
            "worth": asdict(worth[rule.id]) if rule.id in worth else None,
            "standing": _standing(worth.get(rule.id), bool((searched.decider == index).any())),
        }
        for index, rule in enumerate(final.rules)
    ]


def _standing(worth: Effect | None, decides: bool) -> str | None:
    if worth is None:
        return None
    if not decides:
        return "it sets no weight"
    if abs(worth.z) < _CLEAR_Z:
        return "no clear effect"
    return "it earns its place" if worth.z > 0 else "it does harm"


def _describe_arm(arm: Arm) -> dict[str, Any]:
    extra = {} if arm.off_target_weight is None else {"off_target_weight": arm.off_target_weight}
    return {
        **arm.settings.model_dump(exclude_none=True),
        **extra,
        "validation_ndcg@20": arm.validation_ndcg,
        "seeds": len(arm.rankings),
    }


def _describe_search(discovery: Discovery) -> dict[str, Any]:
    return {
        "reasoner": discovery.reasoner,
        "actions": len(discovery.steps) - 1,
        "trials": sum(len(step.outcome.trials) for step in discovery.steps),
        "stopped_by": discovery.stopped_by,
    }


def _describe_llm(discovery: Discovery) -> dict[str, Any] | None:
    if discovery.usage.totals is None:
        return None
    return discovery.usage.totals | {
        "steps_by_builtin": sum(bool(step.fallbacks) for step in discovery.steps),
        "reviews_kept": len(discovery.reviews),
    }
