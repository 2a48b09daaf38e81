"""The one-way flow of a run: reference training, agent, verdict, refit on all rows."""

import time
from dataclasses import asdict
from typing import Any

import numpy as np

from ruleagent._version import __version__
from ruleagent.agent.bench import Bench, Fold
from ruleagent.agent.loop import Discovery, run_agent
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner
from ruleagent.arrays import Floats
from ruleagent.data.events import Pairs
from ruleagent.dataset import Dataset
from ruleagent.errors import InputError
from ruleagent.evaluation.holdout import positions
from ruleagent.models import recipe_for
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import confidence, evidence_from, judge, with_findings
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import NO_REVIEWS
from ruleagent.rules.schema import Reference, RuleSet, conditions_in
from ruleagent.runs.recommender import Recommender
from ruleagent.runs.rows import Rows
from ruleagent.runs.run import Run
from ruleagent.runs.summary import describe_arm, describe_llm, describe_rules, describe_search
from ruleagent.runtime import Listener, Progress, Workers, stream
from ruleagent.settings import Settings
from ruleagent.signals.catalogue import needs_losses
from ruleagent.signals.losses import mean_loss
from ruleagent.signals.table import SignalTable
from ruleagent.training.trainer import fit, loss_history, reference_settings
from ruleagent.training.tuning import tune
from ruleagent.verdict.arms import Arena, Arm
from ruleagent.verdict.decision import Margin, decide, sentence


class _Referenced:
    """Some pairs after their plain reference training, with every signal."""

    def __init__(self, pairs: Pairs, reference: Reference, threads: int) -> None:
        history = loss_history(pairs.interactions, reference, stream(reference.seed, "reference"))
        self.matcher = PairMatcher(SignalTable(pairs, history, threads))
        self.mean_loss = mean_loss(history)


class Pipeline:
    def __init__(self, dataset: Dataset, settings: Settings, listener: Listener) -> None:
        self._started = time.monotonic()
        self.dataset, self._settings, self._listener = dataset, settings, listener
        self._workers = Workers(settings.thread_count)
        listener(Progress("result", dataset.headline()))
        dataset.require_enough()
        self._parts = dataset.parts
        self._recipe = recipe_for(settings.model, len(self._parts.train), paper=settings.preset == "paper")
        self._notes: list[str] = []
        self.note(dataset.notes())

    def discover(self, reasoner: Reasoner, withheld: tuple[str, ...] = ()) -> Run:
        """The `withheld` columns are kept from the agent, like the ignored ones."""
        self._prepare(None)
        settings = self._settings
        self._listener(Progress("doing", "Starting the agent"))
        discovery = run_agent(
            self._profile(withheld),
            reasoner,
            Bench(self._folds(), self._plain.settings, settings.eraser_alpha, settings.seed, self._workers),
            max_actions=settings.max_actions,
            max_seconds=settings.max_seconds,
            listener=self._listener,
        )
        return self._finish(discovery.rules, discovery)

    def train(self, given: RuleSet) -> Run:
        self._check(given.rules)
        self._prepare(given.reference)
        return self._finish(given.rules, None)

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

    def _prepare(self, reference: Reference | None) -> None:
        parts, seed = self._parts, self._settings.seed
        self._listener(Progress("doing", "Tuning the plain model on validation"))
        self._plain = tune(parts.validation, [np.ones(len(parts.train))], self._recipe, seed, self._workers)
        tuned = self._plain.settings
        text = (
            f"Plain model: validation NDCG@20 {self._plain.ndcg:.4f} (learning rate {tuned.learning_rate:g}, "
            f"regularisation {tuned.regularisation:g}, {tuned.epochs} epochs)."
        )
        self._listener(Progress("result", text))
        self._listener(Progress("doing", "Recording loss history"))
        self._reference = reference or Reference(**reference_settings(tuned).model_dump(), seed=seed)
        self._train = self._referenced(parts.train)

    def _referenced(self, pairs: Pairs) -> _Referenced:
        return _Referenced(pairs, self._reference, self._workers.threads)

    def _folds(self) -> list[Fold]:
        parts, inner = self._parts, self.dataset.inner_folds()
        referenced = [self._train, *self._workers.map(self._referenced, [pairs for pairs, _ in inner])]
        return [
            Fold(
                holdout,
                signals.matcher,
                positions(pairs.user_ids, parts.train.user_ids)[np.unique(holdout.relevant.users)],
            )
            for (pairs, holdout), signals in zip(
                [(parts.train, parts.validation), *inner], referenced, strict=True
            )
        ]

    def _profile(self, withheld: tuple[str, ...]) -> Profile:
        settings, target, train = self._settings, self._parts.target, self._parts.train.interactions
        return Profile(
            train.n_users,
            train.n_items,
            len(train),
            target,
            target and self._train.matcher.complement(target),
            (*settings.ignore, *withheld),
            settings.max_drop,
            settings.max_rules,
            loss_signals_only=settings.preset == "paper",
            removal_only=settings.preset == "paper",
        )

    def _finish(self, rules: Tree, discovery: Discovery | None) -> Run:
        parts, settings = self._parts, self._settings
        self.note(self.dataset.notes_on_bare_columns(conditions_in(rules)))
        self._listener(Progress("doing", "Recording loss history on all rows"))
        seen, everything = self._workers.map(self._referenced, (parts.train_and_valid, parts.everything))
        rule_set = RuleSet(
            target=settings.target,
            keep=settings.keep,
            derive=settings.derive,
            reference=self._reference,
            rules=with_findings(rules, seen.matcher),
        )
        reviews = discovery.reviews if discovery else NO_REVIEWS
        searched, tested, final = (
            reviews.over(judge(rules, part.matcher), part.matcher.signals.pairs)
            for part in (self._train, seen, everything)
        )
        cleans = bool(rules or reviews)
        if not (searched.weights.any() and final.weights.any()):
            raise InputError(
                "The rules give every pair weight 0, which leaves nothing to train on. Loosen them."
            )
        arms = self._arms(
            (searched.weights, tested.weights) if cleans else None,
            seen.matcher,
            with_target=bool(discovery or rules),
        )
        margins = {
            name: Margin.between(arms["cleaned"].ndcg, arm.ndcg)
            for name, arm in arms.items()
            if name != "cleaned"
        }
        verdict = decide(margins, cleans)

        self._listener(Progress("doing", "Refitting on all rows"))
        model = fit(
            parts.everything.interactions,
            final.weights,
            arms["cleaned"].settings,
            stream(settings.seed, "refit"),
        )
        scores = reviews.confidence(
            confidence(final.weights, evidence_from(everything.mean_loss)), parts.everything
        )
        rows = Rows.judged(self.dataset.log, everything.matcher, final, scores, reviews)
        pair_of_row = parts.everything.of_event[: len(self.dataset.pairs.events)]
        summary: dict[str, Any] = {
            "verdict": verdict.value,
            "sentence": sentence(verdict, margins, discovery is not None),
            "test": {name: arm.metrics for name, arm in arms.items()},
            "interval": {name: asdict(margin) for name, margin in margins.items()},
            "rules": describe_rules(searched, final, pair_of_row, discovery),
            "arms": {name: describe_arm(arm) for name, arm in arms.items()},
            "data": self.dataset.facts() | self.dataset.split_facts(),
            "search": discovery and describe_search(discovery),
            "llm": discovery and describe_llm(discovery),
            "settings": settings.model_dump(mode="json"),
            "notes": self._notes,
            "ruleagent_version": __version__,
            "seconds": round(time.monotonic() - self._started, 1),
        }
        recommender = Recommender.of(model.embeddings, parts.everything, final.weights, self.dataset.log)
        actions = [step.to_json() for step in discovery.steps] if discovery else []
        exchanges = list(discovery.account.exchanges) if discovery else []
        return Run(rule_set, summary, actions, exchanges, rows, recommender)

    def _arms(
        self, weights: tuple[Floats, Floats] | None, seen: PairMatcher, with_target: bool
    ) -> dict[str, Arm]:
        """`weights` are those of the training pairs, and of train plus validation."""
        parts = self._parts
        arena = Arena(
            parts.validation, parts.test, self._plain, self._settings.seed, self._workers, self._listener
        )
        arms = dict.fromkeys(("plain", "cleaned"), arena.plain())
        if weights is not None:
            arms["cleaned"] = arena.cleaned(*weights)
            arms["shuffled"] = arena.shuffled(*weights)
        if parts.target is not None and with_target:
            arms["target_only"] = arena.target_only(
                self._train.matcher.mask(parts.target), seen.mask(parts.target)
            )
        return arms
