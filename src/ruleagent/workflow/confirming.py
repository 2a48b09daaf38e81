"""Rules that were learned on a sample of the users must hold on the whole log."""

from dataclasses import dataclass, replace

import numpy as np

from ruleagent.agent.trials.runner import Fold, Weighting, effect_of, weighting_of
from ruleagent.core.heap import release_free_memory
from ruleagent.data.events import Pairs
from ruleagent.data.holdout import Holdout
from ruleagent.models.base import RefitSettings
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import Rule
from ruleagent.training.trainer import nearer_to_plain
from ruleagent.workflow.prepare import PlainModel, Prepared, matcher_on
from ruleagent.workflow.splitting import LEAST_SCORED_USERS, whole_log_fold

_MOST_SCORED_USERS = 30_000


@dataclass(frozen=True)
class Confirmed:
    rules: Tree
    dropped: int
    training_pairs: int
    # For a model that is refitted: what suits these rules on the whole log.
    settings: RefitSettings | None


def confirm_on_whole_log(
    prepared: Prepared, plain: PlainModel, rules: Tree, reviews: Reviews
) -> Confirmed | None:
    if not rules or prepared.split.sample.chosen is None:
        return None
    prepared.reporter.tell("doing", "Confirming the rules on the whole log")
    release_free_memory()
    pairs, holdout = whole_log_fold(prepared.inputs, prepared.split, _MOST_SCORED_USERS)
    if holdout.scored_users < LEAST_SCORED_USERS:
        prepared.reporter.note("Too few users outside the sample can be scored to confirm the rules on them.")
        return None
    return confirm(prepared, plain, rules, reviews, pairs, holdout)


def confirm(
    prepared: Prepared, plain: PlainModel, rules: Tree, reviews: Reviews, pairs: Pairs, holdout: Holdout
) -> Confirmed:
    """Each top-level rule must beat its absence, and those that are left must beat no rules."""
    fold = Fold(holdout, matcher_on(pairs, plain, whole=True), np.unique(holdout.relevant.users))
    # A training that is cut short favours weights that only speed it up.
    effort = replace(prepared.effort, confirming_epochs=plain.backbone.with_losses.epochs)
    runner = replace(plain.runner_on([fold], prepared), effort=effort)
    plain_settings = runner.settings_for(())

    def holds(weighting: Weighting, against: Weighting) -> bool:
        runner.train_from_scratch([weighting, against], 1)
        if weighting.diverged or against.diverged:
            return not weighting.diverged
        return effect_of(weighting.runs, against.runs).log_rank_gain > 0

    def without(rule: Rule) -> Weighting:
        """With the settings of the nearer weights, as in the verdict's ablations."""
        fewer = weighting_of(tuple(each for each in kept if each is not rule), reviews)
        plainer = nearer_to_plain(fewer.weights_on(fold.matcher), best.weights_on(fold.matcher))
        return replace(fewer, settings=plain_settings if plainer else best.settings)

    kept, best = rules, weighting_of(rules, reviews, runner.settings_for(rules))
    for rule in reversed(rules):
        if not holds(best, without(rule)):
            kept = tuple(each for each in kept if each is not rule)
            best = weighting_of(kept, reviews, runner.settings_for(kept))
    if kept and not holds(best, plain_weighting := weighting_of((), reviews, plain_settings)):
        kept, best = (), plain_weighting
    for rule in (rule for rule in rules if rule not in kept):
        subject = f"the curve on {rule.by}" if rule.by else rule.when or rule.label or f"rule {rule.id}"
        prepared.reporter.note(
            f"Dropped a rule that held on the sample, but not on the whole log: {subject}."
        )
    return Confirmed(renumbered(kept), len(rules) - len(kept), len(pairs), best.settings)
