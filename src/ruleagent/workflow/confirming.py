"""Rules that were learned on a sample of the users must hold on the whole log."""

from dataclasses import dataclass, replace
from functools import partial

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.gate import ChangeKind
from ruleagent.backtest.trials import Trials, Weighting
from ruleagent.core.heap import release_free_memory
from ruleagent.models.base import RefitSettings
from ruleagent.rules.editing import Tree, renumbered, without
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import paths
from ruleagent.workflow.prepare import PlainModel, Prepared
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
    fold = whole_log_fold(prepared.inputs, prepared.split, _MOST_SCORED_USERS)
    if fold.holdout.scored_users < LEAST_SCORED_USERS:
        prepared.reporter.note("Too few users outside the sample can be scored to confirm the rules on them.")
        return None
    return confirm(prepared, plain, rules, reviews, fold)


def confirm(prepared: Prepared, plain: PlainModel, rules: Tree, reviews: Reviews, fold: Fold) -> Confirmed:
    """The gate drops any top-level rule that is not missed, and then all unless they beat no rules."""
    # A training that is cut short favours weights that only speed it up.
    effort = replace(
        prepared.effort, confirming_epochs=plain.backbone.with_losses.epochs, runs_from_scratch=1
    )
    fold = replace(fold, matcher=plain.completed(fold.matcher))
    trials = Trials(
        [fold], [fold], plain.backbone.for_search, 0, prepared.settings.seed, plain.workers, effort
    )
    trials.start_from(trials.tuned(Weighting(rules, reviews)))
    for rule in reversed(rules):
        ids = {path[-1].id for path in paths((rule,))}
        fewer = trials.in_force.edited(partial(without, ids=ids))
        if trials.judge(fewer, ChangeKind.SIMPLIFICATION, 1)[1] is None:
            trials.adopt(fewer)
    kept = trials.in_force
    trials.start_from(trials.tuned(Weighting(reviews=reviews)))
    if not kept.rules or trials.judge(kept, ChangeKind.LEARNED, 1)[1]:
        kept = trials.in_force
    for rule in (rule for rule in rules if rule not in kept.rules):
        subject = f"the curve on {rule.by}" if rule.by else rule.when or rule.label or f"rule {rule.id}"
        prepared.reporter.note(
            f"Dropped a rule that held on the sample, but not on the whole log: {subject}."
        )
    return Confirmed(
        renumbered(kept.rules), len(rules) - len(kept.rules), len(fold.pairs), kept.als or kept.settings
    )
