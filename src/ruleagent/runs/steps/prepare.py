"""What a search starts from: the split, which is quick to prepare, and the plain model, which is not."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.trials import Trials
from ruleagent.core.arrays import Mask
from ruleagent.core.cache import ResultCache, ScopedCache
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers, release_free_memory
from ruleagent.core.settings import DEFAULT_DROPS, Settings
from ruleagent.logs.splits import Holdout
from ruleagent.models.backbone import Backbone, candidate_spaces, choose_backbone
from ruleagent.models.base import TuningSpace, changed
from ruleagent.models.fit import held_out_fit
from ruleagent.models.trainer import loss_history, reference_settings
from ruleagent.models.tuning import Effort, effort_for
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import DropRule, Reference
from ruleagent.runs.steps import notes
from ruleagent.runs.steps.cleaning import Cleaner
from ruleagent.runs.steps.drop_effect import effect_on_validation
from ruleagent.runs.steps.forecast import Forecast
from ruleagent.runs.steps.inputs import Inputs, Request
from ruleagent.runs.steps.large_log import LargeLog
from ruleagent.runs.steps.splitting import Split, split_inputs


@dataclass(frozen=True, eq=False)
class PreparedRun:
    """A request whose log has been read, audited and split, and whose model is yet to be tuned."""

    request: Request
    inputs: Inputs
    split: Split
    effort: Effort
    # One for each model to choose among.
    spaces: list[TuningSpace[Any]]
    workers: Workers
    reporter: Reporter
    started: float
    cleaner: Cleaner
    # Of the items of `split.all_pairs`, those that meet --candidates at its end, and so may be served.
    candidate_items: Mask | None

    @property
    def settings(self) -> Settings:
        return self.request.settings

    @property
    def large_log(self) -> LargeLog:
        """The log on disk, for a caller who knows that there is one."""
        assert self.inputs.large is not None
        return self.inputs.large


def prepare(
    request: Request, inputs: Inputs, cache: ResultCache, reporter: Reporter, score_everyone: bool = False
) -> PreparedRun:
    """Audits and splits the log, and refuses a request on which nothing can be measured.

    The held-out pairs of flagged accounts are scored only with `score_everyone`.
    """
    started, settings = time.monotonic(), request.settings
    reporter.tell("result", notes.describe_inputs(inputs))
    notes.require_matching_target(inputs, settings.target)
    workers = Workers(settings.thread_count, request.own_model is None and settings.device is None, cache)
    cleaner, split = _clean_and_split(request, inputs, workers, reporter, score_everyone)
    return _on_split(request, split, workers, reporter, started, cleaner)


def with_proposed_drops(prepared: PreparedRun, rules: tuple[DropRule, ...]) -> PreparedRun:
    """The run as it would be if a language model's drop rules ran after its own."""
    settings, cleaner = prepared.settings, replace(prepared.cleaner, proposed=rules)
    # Under another kind of split, rows that the model has read would be tested on.
    kind = prepared.split.kind
    pinned = settings.model_copy(update={"split": kind} | ({} if kind == "backtest" else {"horizon": None}))
    split = split_inputs(prepared.inputs, pinned, settings.max_search_pairs, cleaner.before_test)
    split = replace(split, settings=settings, fell_back=prepared.split.fell_back)
    cache = ScopedCache(prepared.workers.cache, *(rule.when for rule in rules))
    workers = replace(prepared.workers, cache=cache)
    return _on_split(prepared.request, split, workers, prepared.reporter, prepared.started, cleaner)


def _on_split(
    request: Request, split: Split, workers: Workers, reporter: Reporter, started: float, cleaner: Cleaner
) -> PreparedRun:
    """Refuses a split on which nothing can be measured or served, and chooses the models to tune on it."""
    settings, inputs = request.settings, split.inputs
    items = (
        split.objective.candidate_items(split.matcher_on(split.all_pairs)) if settings.candidates else None
    )
    if items is not None and not items.any():
        raise InputError(
            f"At the end of the log no item meets --candidates {split.objective.candidates}, "
            "so there would be nothing to recommend. Loosen it."
        )
    notes.require_scored_users(split)
    if not cleaner.proposed and (described := notes.describe_split(split)):
        reporter.tell("result", described)
    searched = split.sample.pairs if split.sample.partial else split.all_pairs
    largest = split.all_pairs.interactions
    if large := inputs.large:
        largest = replace(largest, n_users=len(large.user_ids), n_items=len(large.item_ids))
    spaces, left_out = candidate_spaces(settings, request.own_model, searched.interactions, largest)
    reporter.note(*notes.notes_on_inputs(split), *left_out)
    effort = effort_for(settings.effort, len(split.train))
    return PreparedRun(request, inputs, split, effort, spaces, workers, reporter, started, cleaner, items)


def _clean_and_split(
    request: Request, inputs: Inputs, workers: Workers, reporter: Reporter, score_everyone: bool
) -> tuple[Cleaner, Split]:
    """Audits the log, and splits what the drop rules leave. A default drop must do no clear harm."""
    settings = request.settings
    # `check` and `train` run the rules that they are given, and the paper drops nothing beforehand.
    by_default = DEFAULT_DROPS if request.command == "discover" and not settings.preset else ()
    cleaner = Cleaner.of(inputs, settings, reporter, request.rules.drop, settings.issues_to_drop(by_default))
    cleaner = replace(cleaner, skips_flagged=not score_everyone)
    most_pairs = None if request.command == "train" else settings.max_search_pairs
    split = split_inputs(inputs, settings, most_pairs, cleaner.before_test)
    named = {*settings.drop, *(rule.issue for rule in request.rules.drop)}
    harmful = set()
    for issue in sorted(cleaner.issues & set(DEFAULT_DROPS) - named):
        places = [place for place, rule in enumerate(split.cleaning.rules) if rule.issue == issue]
        if places and (effect := effect_on_validation(split, places, workers)).harms:
            harmful.add(issue)
            reporter.note(
                f"Dropping the rows of the kind {issue} changed validation NDCG@20 by {effect.margin}, so "
                f"they are only listed. To drop them all the same, pass --drop default,{issue}."
            )
    if harmful:
        cleaner = replace(cleaner, issues=cleaner.issues - harmful)
        split = split_inputs(inputs, settings, most_pairs, cleaner.before_test)
    return cleaner, split


@dataclass(frozen=True, eq=False)
class PlainModel:
    """The model tuned on the unweighted log: what rules must beat, and the source of their loss signals."""

    prepared: PreparedRun
    backbone: Backbone
    reference: Reference
    # With no more jobs at once than this model leaves memory for.
    workers: Workers
    _matchers: dict[PairMatcher, PairMatcher] = field(default_factory=dict, init=False)

    def with_model_signals(self, folds: Sequence[Fold]) -> list[Fold]:
        """The same folds, with the signals that need a model added to their matchers, once for each."""
        for matcher in (fold.matcher for fold in folds if fold.matcher not in self._matchers):
            self._matchers[matcher] = self.add_model_signals(matcher)
        return [replace(fold, matcher=self._matchers[fold.matcher]) for fold in folds]

    def add_model_signals(self, matcher: PairMatcher) -> PairMatcher:
        """The matcher with the signals of losses, `fit` and accounts. Each is computed if a rule reads it."""
        prepared, split, pairs = self.prepared, self.prepared.split, matcher.signals.pairs
        reference = changed(self.reference, device=prepared.settings.device)
        key, cutoff = stream_key(reference.seed, "reference"), split.cutoff_of(pairs)
        losses = partial(self.workers.run, loss_history, pairs.interactions, reference, key)
        fit = partial(held_out_fit, pairs.interactions, reference.seed, self.workers)
        accounts = prepared.cleaner.audit.suspicion if pairs is split.all_pairs else split.cleaning.suspicion
        return PairMatcher(matcher.signals.with_model(losses, fit, accounts and accounts.until(cutoff)))

    def release_signals(self) -> None:
        """Frees the memory of every fold's signals. Those that are read again are computed again."""
        for matcher in (*self._matchers, *self._matchers.values()):
            matcher.signals.release_values()
        release_free_memory()

    def trials_on(self, folds: Sequence[Fold]) -> Trials:
        """The `Trials` that compare weightings with this model on these folds."""
        prepared = self.prepared
        settings, tuning = prepared.settings, self.with_model_signals(prepared.split.tuning)
        plain, alpha = self.backbone.for_search, settings.eraser_alpha
        return Trials(
            self.with_model_signals(folds), tuning, plain, alpha, settings.seed, self.workers, prepared.effort
        )


def tune_plain_model(prepared: PreparedRun) -> PlainModel:
    """Chooses the recommender and tunes it on the unweighted log.

    It is apart from `prepare`, so that a language model's endpoint can be tried before any training.
    """
    given, settings, split = prepared.request.rules, prepared.settings, prepared.split
    notes.require_usable_rules(given.rules, prepared.inputs.matcher)

    def further_holdouts() -> list[Holdout]:
        folds = split.search_folds()[len(split.tuning) :][: prepared.effort.most_folds]
        return [fold.holdout for fold in folds if fold.pairs is not split.train]

    tuning, workers = [fold.holdout for fold in split.tuning], prepared.workers
    spaces, effort, reporter = prepared.spaces, prepared.effort, prepared.reporter
    forecast = Forecast(prepared.request.command, bool(given.rules), split, effort, spaces, reporter)
    chosen = choose_backbone(
        spaces, tuning, further_holdouts, settings.seed, effort, workers, reporter, forecast.first_fits_took
    )
    forecast.chose(chosen.plain.space)
    tuned = Reference(**reference_settings(chosen.with_losses).model_dump(), seed=settings.seed)
    workers = workers.limit_jobs(chosen.plain.space.most_fits)
    return PlainModel(prepared, chosen, given.reference or tuned, workers)
