"""The parts of `summary.json` that describe the rules, the arms and the search."""

from dataclasses import asdict
from typing import Any

from ruleagent.agent.loop import Discovery
from ruleagent.agent.memory import Effect
from ruleagent.core.arrays import Ints
from ruleagent.rules.judgement import Judgement
from ruleagent.verdict.arms import Arm

_NOTABLE_SHIFT = 0.1
_CLEAR_Z = 2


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


def notes_on_shares(searched: Judgement, final: Judgement, max_drop: float) -> list[str]:
    """Where the rules do something else on the whole log than where they were judged."""
    notes = [
        f"Rule {rule.id} covers {after.mean():.0%} of all pairs, but {before.mean():.0%} of the "
        "training pairs that it was judged on. The verdict may not carry over."
        for rule, before, after in zip(final.rules, searched.fires, final.fires, strict=True)
        if abs(after.mean() - before.mean()) > _NOTABLE_SHIFT
    ]
    if (dropped := (final.weights == 0).mean()) > max_drop:
        notes.append(
            f"On the whole log the rules remove {dropped:.1%} of the pairs, which is over --max-drop."
        )
    return notes


def describe_arm(arm: Arm) -> dict[str, Any]:
    extra = {} if arm.off_target_weight is None else {"off_target_weight": arm.off_target_weight}
    return {
        **arm.settings.model_dump(exclude_none=True),
        **extra,
        "validation_ndcg@20": arm.validation_ndcg,
        "seeds": len(arm.rankings),
    }


def describe_search(discovery: Discovery) -> dict[str, Any]:
    return {
        "reasoner": discovery.reasoner,
        "actions": len(discovery.steps) - 1,
        "trials": sum(len(step.outcome.trials) for step in discovery.steps),
        "stopped_by": discovery.stopped_by,
    }


def describe_llm(discovery: Discovery) -> dict[str, Any] | None:
    if discovery.usage.totals is None:
        return None
    return discovery.usage.totals | {
        "steps_by_builtin": sum(bool(step.fallbacks) for step in discovery.steps),
        "reviews_kept": len(discovery.reviews),
    }
