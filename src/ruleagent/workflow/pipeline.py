"""The one-way flow of a run: reference training, agent, verdict, refit on all rows."""

import time
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from ruleagent._version import __version__
from ruleagent.agent.loop import Discovery, run_agent
from ruleagent.agent.memory import Effect
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner, ReasonerContext
from ruleagent.agent.reasoners import ReasonerFactory
from ruleagent.agent.trials.acceptance import broken_limit
from ruleagent.agent.trials.funnel import Funnel
from ruleagent.agent.trials.runner import Fold, TrialRunner
from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.cache import ResultCache
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Listener, Progress
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import Settings
from ruleagent.core.threads import Workers
from ruleagent.data.events import Pairs, positions
from ruleagent.models.base import RefitSettings, Scorer, changed
from ruleagent.models.denoisers import describe_effect
from ruleagent.report.evidence import Judged, gather
from ruleagent.rules.conditions import comparisons, read_losses
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.judgement import confidence, judge, model_support, with_findings
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import NO_REVIEWS
from ruleagent.rules.schema import Columns, Reference, RuleSet, conditions_in
from ruleagent.runs.recommender import Recommender
from ruleagent.runs.rows import Rows
from ruleagent.runs.run import Run
from ruleagent.signals.catalogue import needs_losses
from ruleagent.signals.losses import mean_loss
from ruleagent.signals.table import SignalTable
from ruleagent.training import backbone
from ruleagent.training.effort import effort_for
from ruleagent.training.trainer import fit_scorer, loss_history, reference_settings
from ruleagent.verdict.arms import Arm, ArmComparison
from ruleagent.verdict.decision import Margin, decide, sentence
from ruleagent.workflow.dataset import Dataset
from ruleagent.workflow.summary import (
    describe_arm,
    describe_llm,
    describe_rules,
    describe_search,
    notes_on_shares,
)


class Pipeline:
    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        listener: Listener,
        own: RefitSettings | None = None,
        cache: ResultCache | None = None,
        request: dict[str, Any] | None = None,
    ) -> None:
        """`request` says how the run was asked for, so that its report can say how to repeat it."""
        self._request = request
        self._started = time.monotonic()
        self.dataset, self._settings, self._listener = dataset, settings, listener
        self._workers = Workers(
            settings.thread_count, own is None and settings.device is None, cache or ResultCache()
        )
        listener(Progress("result", dataset.headline()))
        dataset.require_enough()
        self._parts = dataset.parts
        self._effort = effort_for(settings.effort, len(self._parts.train))
        self._spaces, left_out = backbone.candidates(settings, own, self._parts.everything.interactions)
        self._notes: list[str] = []
        self.note(dataset.notes() + left_out)

    def discover(self, opener: ReasonerFactory, given: RuleSet) -> Run:
        """It starts from the `given` rules."""

        def report(progress: Progress) -> None:
            # Through here, a note is shown once and saved with the run.
            if progress.kind == "note":
                self.note([progress.text])
            else:
                self._listener(progress)

        parts = self._parts
        with opener(
            ReasonerContext(
                self._settings, self.dataset.facts(), parts.train_and_valid, len(parts.train), report
            )
        ) as reasoner:
            return self._search(reasoner, given)

    def _search(self, reasoner: Reasoner, given: RuleSet) -> Run:
        self._prepare(given)
        settings, runner = self._settings, self._runner(with_losses=True)
        matcher = runner.validation.matcher
        profile, start = self._profile(reasoner.withheld, matcher), renumbered(given.rules)
        if why := broken_limit(judge(start, matcher), start, profile):
            raise InputError(
                f"The search cannot start from this rule file: {why}. To test it as it is, use check."
            )
        self._listener(Progress("doing", "Starting the agent"))
        discovery = run_agent(
            profile,
            reasoner,
            runner,
            start=start,
            max_actions=settings.max_actions,
            max_seconds=settings.max_seconds,
            listener=self._listener,
            on_change=lambda rules: self._workers.cache.keep_rules(self._rule_set(rules).to_yaml()),
        )
        return self._finish(discovery.rules, matcher, discovery.worth, discovery)

    def check(self, given: RuleSet) -> Run:
        self._prepare(given)
        runner = self._runner(with_losses=read_losses(conditions_in(given.rules)))
        self._listener(Progress("doing", "Training without each rule in turn"))
        return self._finish(
            given.rules, runner.validation.matcher, Funnel(runner, given.rules).worth_of_each_rule()
        )

    def train(self, given: RuleSet) -> Run:
        self._prepare(given)
        train = self._matcher(self._parts.train, read_losses(conditions_in(given.rules)))
        return self._finish(given.rules, train, None)

    def note(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._listener(Progress("note", note))

    def _check(self, rules: Tree) -> None:
        """Whatever can be wrong with given rules is found before any training."""
        matcher = self.dataset.matcher
        for condition in conditions_in(rules):
            for comparison in comparisons(condition):
                if not needs_losses(comparison.term):
                    matcher.mask(comparison)

    def _prepare(self, given: RuleSet) -> None:
        self._check(given.rules)
        settings = self._settings
        self._backbone = backbone.choose(
            self._spaces,
            self._parts.validation,
            self.dataset.inner_folds,
            settings.seed,
            self._effort,
            self._workers,
            self._listener,
        )
        self._workers = self._workers.at_most(self._backbone.plain.space.most_threads)
        own = reference_settings(self._backbone.with_losses)
        self._reference = given.reference or Reference(**own.model_dump(), seed=settings.seed)

    def _matcher(self, pairs: Pairs, with_losses: bool = True) -> PairMatcher:
        """Losses come from a plain reference training on these very pairs."""
        history = None
        if with_losses:
            reference = changed(self._reference, device=self._settings.device)
            history = loss_history(pairs.interactions, reference, stream(reference.seed, "reference"))
        return PairMatcher(SignalTable(pairs, history, self._workers.threads))

    def _runner(self, with_losses: bool) -> TrialRunner:
        settings, chosen = self._settings, self._backbone
        self._listener(Progress("doing", "Computing signals"))
        models = (chosen.plain.settings, chosen.with_losses)
        return TrialRunner(
            self._folds(with_losses),
            *models,
            settings.eraser_alpha,
            settings.seed,
            self._workers,
            self._effort,
        )

    def _folds(self, with_losses: bool) -> list[Fold]:
        train = self._parts.train
        folds = [(train, self._parts.validation), *self.dataset.inner_folds()]
        matchers = self._workers.map(lambda fold: self._matcher(fold[0], with_losses), folds)
        return [
            Fold(
                holdout, matcher, positions(pairs.user_ids, train.user_ids)[np.unique(holdout.relevant.users)]
            )
            for (pairs, holdout), matcher in zip(folds, matchers, strict=True)
        ]

    def _profile(self, withheld: tuple[str, ...], matcher: PairMatcher) -> Profile:
        settings, target, train = self._settings, self._parts.target, self._parts.train.interactions
        return Profile(
            train.n_users,
            train.n_items,
            len(train),
            target,
            target and matcher.complement(target),
            (*settings.ignore, *withheld),
            settings.max_drop,
            settings.max_rules,
            loss_signals_only=settings.preset == "paper",
            removal_only=settings.preset == "paper",
            sampled=self.dataset.sampled,
        )

    def _rule_set(self, rules: Tree) -> RuleSet:
        reading = self._settings.model_dump(include={"target", "keep", "derive"})
        log = self.dataset.log
        columns = Columns(**asdict(log.rows.roles), date_order=log.date_order, decimal=log.decimal)
        return RuleSet(**reading, columns=columns, reference=self._reference, rules=rules)

    def _finish(
        self,
        rules: Tree,
        train: PairMatcher,
        worth: dict[str, Effect] | None,
        discovery: Discovery | None = None,
    ) -> Run:
        """With the `worth` of each rule, the run also gets what a report needs."""
        parts, settings, log = self._parts, self._settings, self.dataset.log
        self.note(self.dataset.notes_on_bare_columns(conditions_in(rules)))
        self._listener(Progress("doing", "Recording loss history on all rows"))
        jobs = {parts.train_and_valid: read_losses(conditions_in(rules)), parts.everything: True}
        matchers = self._workers.map(lambda job: self._matcher(*job), jobs.items())
        seen, everything = matchers[0], matchers[-1]
        support = model_support(mean_loss(everything.signals.loss_history))
        rule_set = self._rule_set(with_findings(rules, seen))
        reviews = discovery.reviews if discovery else NO_REVIEWS
        searched, tested, final = (
            reviews.over(judge(rules, part), part.signals.pairs) for part in (train, seen, everything)
        )
        self.note(notes_on_shares(searched, final, settings.max_drop if discovery else 1))
        if not (searched.weights.any() and final.weights.any()):
            raise InputError(
                "The rules give every pair weight 0, which leaves nothing to train on. Loosen them."
            )
        weights = (searched.weights, tested.weights) if rules or reviews else None
        target = parts.target if discovery or rules else None
        on_target = (train.mask(target), seen.mask(target)) if target else None
        arms, model = self._compare(weights, on_target, final.weights, with_coverage=worth is not None)

        scores = reviews.confidence(confidence(final.weights, support), parts.everything)
        evidence = None
        if worth is not None:
            judged = Judged(log, everything, final, scores, reviews)
            evidence = gather(judged, arms, parts.test, settings.examples) | {"request": self._request}
        # It is the largest array of a run, and the rows need its room.
        everything.signals.release_loss_history()
        rows = Rows.judged(log, everything, final, scores, reviews)
        pair_of_row = parts.everything.of_event[: len(self.dataset.pairs.events)]
        summary = self._summary(arms, describe_rules(searched, final, pair_of_row, worth or {}), discovery)
        recommender = Recommender.of(model, parts.everything, final.weights, log)
        actions = [step.to_json() for step in discovery.steps] if discovery else []
        exchanges = list(discovery.usage.exchanges) if discovery else []
        return Run(rule_set, summary, actions, exchanges, rows, recommender, evidence)

    def _compare(
        self,
        weights: tuple[Floats, Floats] | None,
        on_target: tuple[Mask, Mask] | None,
        final_weights: Floats,
        with_coverage: bool,
    ) -> tuple[dict[str, Arm], Scorer]:
        """The arms and the last refit. Each two arrays are of train, and of train plus validation."""
        parts, seed, plain = self._parts, self._settings.seed, self._backbone.plain
        comparison = ArmComparison(
            parts.validation, parts.test, plain, seed, self._effort, self._workers, self._listener
        )
        tuned_arms = {"plain": comparison.plain()}
        if (denoiser := self._settings.denoiser) is not None:
            tuned_arms["cleaned"] = comparison.denoised(denoiser)
            self.note([describe_effect(denoiser, tuned_arms["cleaned"].tuned.settings.epochs)])
        if weights is not None:
            tuned_arms |= {"cleaned": comparison.cleaned(*weights), "shuffled": comparison.shuffled(*weights)}
        if on_target is not None:
            tuned_arms["target_only"] = comparison.target_only(*on_target)
        chosen = tuned_arms.get("cleaned", tuned_arms["plain"]).tuned.settings
        refit = partial(
            fit_scorer, parts.everything.interactions, final_weights, chosen, stream(seed, "refit")
        )
        arms, model = comparison.score(tuned_arms, refit, ("plain", "cleaned") if with_coverage else ())
        return dict.fromkeys(("plain", "cleaned"), arms["plain"]) | arms, model

    def _summary(
        self, arms: dict[str, Arm], rules: list[dict[str, Any]], discovery: Discovery | None
    ) -> dict[str, Any]:
        cleaned = arms["cleaned"]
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
            "arms": {name: describe_arm(arm) for name, arm in arms.items()},
            "models": self._backbone.considered,
            "data": self.dataset.facts() | self.dataset.split_facts(),
            "search": discovery and describe_search(discovery),
            "llm": discovery and describe_llm(discovery),
            "settings": self._settings.model_dump(mode="json"),
            "effort": self._effort.level,
            "notes": self._notes,
            "ruleagent_version": __version__,
            "seconds": round(time.monotonic() - self._started, 1),
        }
