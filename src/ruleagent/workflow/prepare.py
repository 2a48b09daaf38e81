"""What a search starts from: the split, which is quick to prepare, and the plain model, which is not."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ruleagent.agent.trials.runner import Fold, TrialRunner
from ruleagent.core.cache import ResultCache
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import Device, Settings
from ruleagent.core.threads import Workers
from ruleagent.data.events import Pairs
from ruleagent.models.base import TuningSpace, changed
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Reference
from ruleagent.signals.accounts import AccountSignals
from ruleagent.signals.rest import Rest
from ruleagent.signals.table import SignalTable
from ruleagent.training.backbone import Backbone, candidates, choose
from ruleagent.training.effort import Effort, effort_for
from ruleagent.training.fit import held_out_fit
from ruleagent.training.trainer import loss_history, reference_settings
from ruleagent.workflow.accounts import Accounts, find_accounts
from ruleagent.workflow.notes import headline, notes_on_inputs
from ruleagent.workflow.reading import Inputs
from ruleagent.workflow.refusals import require_matching_target, require_scored_users, require_usable_rules
from ruleagent.workflow.request import Request
from ruleagent.workflow.splitting import Split, inner_folds, split_inputs


@dataclass(frozen=True, eq=False)
class Prepared:
    request: Request
    inputs: Inputs
    split: Split
    effort: Effort
    # One for each model to choose among.
    spaces: list[TuningSpace[Any]]
    workers: Workers
    reporter: Reporter
    started: float
    accounts: Accounts

    @property
    def settings(self) -> Settings:
        return self.request.settings


def prepare(
    request: Request, inputs: Inputs, cache: ResultCache, reporter: Reporter, score_everyone: bool = False
) -> Prepared:
    started, settings = time.monotonic(), request.settings
    reporter.tell("result", headline(inputs))
    require_matching_target(inputs, settings.target)
    accounts = find_accounts(inputs, settings, reporter)
    most_pairs = None if request.command == "train" else settings.max_search_pairs
    split = split_inputs(inputs, settings, most_pairs, None if score_everyone else accounts.flagged_ids)
    require_scored_users(split)
    searched = split.sample.pairs if split.sample.partial else split.everything
    spaces, left_out = candidates(
        settings, request.own_model, searched.interactions, split.everything.interactions
    )
    reporter.note(*notes_on_inputs(inputs, split), *left_out)
    effort = effort_for(settings.effort, len(split.train))
    workers = Workers(settings.thread_count, request.own_model is None and settings.device is None, cache)
    return Prepared(request, inputs, split, effort, spaces, workers, reporter, started, accounts)


@dataclass(frozen=True, eq=False)
class PlainModel:
    """On the log as it is: what rules must beat, and where their loss signals come from."""

    backbone: Backbone
    reference: Reference
    device: Device | None
    # No more of them than this model leaves memory for.
    workers: Workers
    rest_beside: Callable[[Pairs], Rest | None]
    accounts: AccountSignals

    def runner_on(self, folds: list[Fold], prepared: Prepared) -> TrialRunner:
        settings, models = prepared.settings, (self.backbone.for_search, self.backbone.with_losses)
        return TrialRunner(
            folds, *models, settings.eraser_alpha, settings.seed, self.workers, prepared.effort
        )


def tune_plain_model(prepared: Prepared) -> PlainModel:
    """Apart from `prepare`, so that a language model's endpoint can be tried before any training."""
    given, settings, split = prepared.request.rules, prepared.settings, prepared.split
    require_usable_rules(given.rules, prepared.inputs.matcher)
    folds, workers = partial(inner_folds, split), prepared.workers
    chosen = choose(
        prepared.spaces, split.validation, folds, settings.seed, prepared.effort, workers, prepared.reporter
    )
    tuned = Reference(**reference_settings(chosen.with_losses).model_dump(), seed=settings.seed)
    workers = workers.at_most(chosen.plain.space.most_threads)
    accounts = prepared.accounts.signals
    return PlainModel(chosen, given.reference or tuned, settings.device, workers, split.rest_beside, accounts)


def matcher_on(pairs: Pairs, plain: PlainModel, whole: bool = False) -> PairMatcher:
    """Losses and `fit` come from trainings on these very pairs, if a rule reads them.

    Unless they are of the `whole` log, they are the sample's.
    """
    data, reference, workers = (
        pairs.interactions,
        changed(plain.reference, device=plain.device),
        plain.workers,
    )
    losses = partial(workers.run, loss_history, data, reference, stream(reference.seed, "reference"))
    fit = partial(held_out_fit, data, reference.seed, workers)
    rest = None if whole else plain.rest_beside(pairs)
    return PairMatcher(SignalTable(pairs, losses, workers.threads, fit, rest, plain.accounts))
