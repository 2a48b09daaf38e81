"""What a search starts from: the split, which is quick to prepare, and the plain model, which is not."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.trials import Trials
from ruleagent.core.cache import ResultCache
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream
from ruleagent.core.resources import Workers
from ruleagent.core.settings import Device, Settings
from ruleagent.logs.splits import Holdout
from ruleagent.models.backbone import Backbone, candidates, choose
from ruleagent.models.base import TuningSpace, changed
from ruleagent.models.fit import held_out_fit
from ruleagent.models.trainer import loss_history, reference_settings
from ruleagent.models.tuning import Effort, effort_for
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Reference
from ruleagent.rules.signals.accounts import AccountSignals
from ruleagent.runs.steps.accounts import Accounts, find_accounts, flagged_until
from ruleagent.runs.steps.inputs import Inputs, Request
from ruleagent.runs.steps.notes import (
    describe_split,
    headline,
    notes_on_inputs,
    require_candidates,
    require_matching_target,
    require_scored_users,
    require_usable_rules,
)
from ruleagent.runs.steps.splitting import Split, split_inputs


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
    split = split_inputs(
        inputs, settings, most_pairs, lambda time: None if score_everyone else flagged_until(accounts, time)
    )
    require_candidates(inputs, split)
    require_scored_users(split)
    if described := describe_split(split):
        reporter.tell("result", described)
    searched = split.sample.pairs if split.sample.partial else split.everything
    spaces, left_out = candidates(
        settings, request.own_model, searched.interactions, split.everything.interactions
    )
    reporter.note(*notes_on_inputs(inputs, split, settings.horizon), *left_out)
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
    split: Split
    accounts: AccountSignals
    _matchers: dict[PairMatcher, PairMatcher] = field(default_factory=dict, init=False)

    def ready(self, folds: Sequence[Fold]) -> list[Fold]:
        """The same folds, on which any rule can be read."""
        for matcher in (fold.matcher for fold in folds if fold.matcher not in self._matchers):
            self._matchers[matcher] = self.completed(matcher)
        return [replace(fold, matcher=self._matchers[fold.matcher]) for fold in folds]

    def completed(self, matcher: PairMatcher) -> PairMatcher:
        """With losses and `fit`, which come from trainings on these very pairs if a rule reads them."""
        pairs, reference = matcher.signals.pairs, changed(self.reference, device=self.device)
        key, cutoff = stream(reference.seed, "reference"), self.split.cutoff_of(pairs)
        losses = partial(self.workers.run, loss_history, pairs.interactions, reference, key)
        fit = partial(held_out_fit, pairs.interactions, reference.seed, self.workers)
        return PairMatcher(matcher.signals.with_model(losses, fit, self.accounts.until(cutoff)))

    def trials_on(self, folds: Sequence[Fold], prepared: Prepared) -> Trials:
        settings, tuning = prepared.settings, self.ready(self.split.tuning)
        plain, effort = self.backbone.for_search, prepared.effort
        return Trials(
            self.ready(folds), tuning, plain, settings.eraser_alpha, settings.seed, self.workers, effort
        )


def tune_plain_model(prepared: Prepared) -> PlainModel:
    """Apart from `prepare`, so that a language model's endpoint can be tried before any training."""
    given, settings, split = prepared.request.rules, prepared.settings, prepared.split
    require_usable_rules(given.rules, prepared.inputs.matcher)

    def further() -> list[Holdout]:
        folds = split.search_folds()[len(split.tuning) :][: prepared.effort.most_folds]
        return [fold.holdout for fold in folds if fold.pairs is not split.train]

    tuning, workers = [fold.holdout for fold in split.tuning], prepared.workers
    chosen = choose(
        prepared.spaces, tuning, further, settings.seed, prepared.effort, workers, prepared.reporter
    )
    tuned = Reference(**reference_settings(chosen.with_losses).model_dump(), seed=settings.seed)
    workers = workers.at_most(chosen.plain.space.most_threads)
    return PlainModel(
        chosen, given.reference or tuned, settings.device, workers, split, prepared.accounts.signals
    )
