"""What a run writes to `summary.json`."""

import time
from dataclasses import asdict
from typing import Any

import numpy as np

from ruleagent._version import __version__
from ruleagent.agent.memory import SearchOutcome
from ruleagent.backtest.arms import Arm
from ruleagent.backtest.verdict import rule_standings, strongest_arm
from ruleagent.core.arrays import Ints
from ruleagent.logs.times import as_iso
from ruleagent.report.story import full_sentence
from ruleagent.rules.judgement import NO_RULE, Judgement, factor_where_firing
from ruleagent.rules.reviews import ReviewedJudgement
from ruleagent.rules.schema import DropRule, factors_of
from ruleagent.runs.run import FORMAT_VERSION
from ruleagent.runs.steps.comparison import Comparison
from ruleagent.runs.steps.prepare import PreparedRun
from ruleagent.runs.steps.search import SearchResult
from ruleagent.runs.steps.splitting import Split

_RULE_KEYS = {"id", "kind", "label", "when", "weight", "by", "curve", "half_life", "floor"}
# The held-out hits that no arm is scored on: their cause, and their key in the summary.
_UNSCORED = {"new_user": "new_users", "new_item": "new_items", "already_in_training": "repeats"}


def summarise(
    prepared: PreparedRun,
    found: SearchResult,
    comparison: Comparison,
    searched: Judgement,
    final: ReviewedJudgement,
    drop: tuple[DropRule, ...],
) -> dict[str, Any]:
    """The contents of `summary.json`. `searched` judges the training pairs, and `final` all pairs."""
    arms, discovery = comparison.arms, found.discovery
    described = {name: _describe_arm(arm) for name, arm in arms.items()}
    margins, verdict = comparison.margins, comparison.verdict
    split, best = prepared.split, strongest_arm(margins)
    summary: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "verdict": verdict.value,
        "sentence": "",
        "test": {name: arm.metrics for name, arm in arms.items()},
        "windows": _describe_windows(split, arms),
        "unscored": _unscored_shares(split),
        "interval": {name: asdict(margin) for name, margin in margins.items()},
        "best_baseline": {"arm": best, **asdict(margins[best])},
        "gain_by_kind": {kind: asdict(margin) for kind, margin in comparison.gain_by_kind.items()},
        "rules": _describe_rules(prepared, comparison, searched, final),
        "arms": described,
        "models": found.plain.backbone.considered,
        "data": prepared.inputs.describe() | {"split": prepared.split.describe()},
        "audit": _describe_audit(prepared, comparison, drop),
        "accounts": prepared.cleaner.describe_accounts(final.weights, split.all_pairs),
        "search": discovery and _describe_search(discovery),
        "whole_log": found.whole_log,
        "llm": discovery and _describe_llm(discovery),
        "settings": prepared.settings.model_dump(mode="json"),
        "effort": prepared.effort.level,
        "notes": prepared.reporter.notes,
        "ruleagent_version": __version__,
        "seconds": round(time.monotonic() - prepared.started, 1),
    }
    return summary | {"sentence": full_sentence(summary)}


def _describe_audit(
    prepared: PreparedRun, comparison: Comparison, drop: tuple[DropRule, ...]
) -> dict[str, Any]:
    """The summary's entry for the audit: its findings, the rows that each rule drops, and what that did."""
    cleaner, effect = prepared.cleaner, comparison.of_drops
    counts = np.bincount(cleaner.dropped_by - NO_RULE, minlength=len(drop) + 1)[1:].tolist()
    rules = (rule.model_dump(include={"id", "issue", "label", "when", "why", "author"}) for rule in drop)
    return {
        "findings": cleaner.describe_findings(),
        "drop": [rule | {"rows": count} for rule, count in zip(rules, counts, strict=True)],
        "dropped_rows": sum(counts),
        "effect": effect and asdict(effect),
    }


def _describe_rules(
    prepared: PreparedRun, comparison: Comparison, searched: Judgement, final: ReviewedJudgement
) -> list[dict[str, Any]]:
    """The summary's entry for each rule: its definition, the shares that it covers, and its worth on test."""
    worth = comparison.worth
    kept = prepared.cleaner.dropped_by[: len(prepared.inputs.pairs.events)] == NO_RULE
    pair_of_row = prepared.split.all_pairs.of_event[: kept.sum()]
    deciding = {rule.id for index, rule in enumerate(final.rules) if index in final.decider}
    lone = sum(bool(factors_of(rule)) for rule in final.rules) == 1
    standing = rule_standings(worth, deciding, comparison.verdict if lone else None)
    return [
        {
            **rule.model_dump(mode="json", include=_RULE_KEYS),
            "share_in_search": float(searched.fires[index].mean()),
            "share_after_refit": float(final.fires[index].mean()),
            "share_of_rows": float(final.fires[index][pair_of_row].mean()),
            **_shares_changed(final, index, pair_of_row),
            "rows_decided": int((final.decider[pair_of_row] == index).sum()),
            "worth": asdict(worth[rule.id]) if rule.id in worth else None,
            "standing": standing.get(rule.id),
        }
        for index, rule in enumerate(final.rules)
    ]


def _shares_changed(final: ReviewedJudgement, index: int, pair_of_row: Ints) -> dict[str, float]:
    """The shares of rows to which a rule gives a factor other than 1, and a factor of a half or less."""
    fires, factors = final.fires[index], factor_where_firing(final.rules[index], final.matcher)
    masks = {"share_changed": fires & (factors != 1), "share_halved": fires & (factors <= 0.5)}
    return {key: float(mask[pair_of_row].mean()) for key, mask in masks.items()}


def _describe_windows(split: Split, arms: dict[str, Arm]) -> list[dict[str, Any]]:
    """The summary's entry for each test window: its dates, its users, and each arm's NDCG@20."""
    window_of, described = arms["plain"].clusters[1], []
    sums = {name: np.bincount(window_of, arm.ndcg.mean(axis=0)) for name, arm in arms.items()}
    for number, holdout in enumerate(fold.holdout for fold in split.test):
        if holdout.period:
            ndcg = {name: float(sums[name][number] / np.sum(window_of == number)) for name in arms}
            cutoff, end = map(as_iso, holdout.period)
            gain = ndcg["cleaned"] / ndcg["plain"] - 1 if ndcg["plain"] else None
            figures = {"scored_users": holdout.scored_users, "ndcg@20": ndcg, "gain": gain}
            described.append({"cutoff": cutoff, "end": end, **figures})
    return described


def _unscored_shares(split: Split) -> dict[str, float]:
    """The shares of the test's on-target pairs that no arm can be scored on, by cause."""
    holdouts = [fold.holdout for fold in split.test]
    hits = sum(len(holdout.relevant) + sum(holdout.unscored_hits.values()) for holdout in holdouts)
    return {
        key: sum(holdout.unscored_hits[cause] for holdout in holdouts) / hits
        for cause, key in _UNSCORED.items()
    }


def _describe_arm(arm: Arm) -> dict[str, Any]:
    """The summary's entry for an arm: its tuned settings, validation score and number of seeds."""
    extra = {} if arm.off_target_weight is None else {"off_target_weight": arm.off_target_weight}
    return {
        **arm.settings.model_dump(exclude_none=True),
        **extra,
        "validation_ndcg@20": arm.validation_ndcg,
        "seeds": len(arm.rankings),
    }


def _describe_search(discovery: SearchOutcome) -> dict[str, Any]:
    """The summary's entry for the search: its reasoner, its counts of steps, and why it stopped."""
    trials = [trial for step in discovery.steps for trial in step.outcome.trials]
    kept = [trial.kept for trial in trials if trial.proposal.by != "builtin"]
    by_model = {
        "trials_by_model": len(kept),
        "kept_by_model": sum(kept),
        "questions": list(discovery.questions),
    }
    return {
        "reasoner": discovery.reasoner,
        "actions": len(discovery.steps) - 1,
        "trials": len(trials),
        "stopped_by": discovery.stopped_by,
    } | ({} if discovery.reasoner == "builtin" else by_model)


def _describe_llm(discovery: SearchOutcome) -> dict[str, Any] | None:
    """The summary's entry for the language model's usage, or None if none was used."""
    if discovery.usage.totals is None:
        return None
    return discovery.usage.totals | {
        "steps_by_builtin": sum(bool(step.fallbacks) for step in discovery.steps),
        "reviews_kept": len(discovery.reviews),
    }
