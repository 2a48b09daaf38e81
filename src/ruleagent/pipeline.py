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
from ruleagent.models import model_named
from ruleagent.models.base import Model
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import Judgement, confidence, evidence_from, judge, with_findings
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Reference, RuleSet, conditions_in
from ruleagent.runs.recommender import Recommender
from ruleagent.runs.rows import Rows
from ruleagent.runs.run import Run
from ruleagent.runtime import Listener, Progress, Workers, stream
from ruleagent.settings import Settings
from ruleagent.signals.catalogue import needs_losses
from ruleagent.signals.losses import mean_loss
from ruleagent.signals.table import SignalTable
from ruleagent.signals.terms import column_of
from ruleagent.training.trainer import fit, fit_reference
from ruleagent.training.tuning import tune
from ruleagent.verdict.arms import SEEDS, Arena, Arm
from ruleagent.verdict.decision import Margin, decide, sentence


class _Referenced:
    """Some pairs after their plain reference training: its model, and every signal."""

    def __init__(self, pairs: Pairs, reference: Reference, threads: int) -> None:
        self.model, history = fit_reference(
            pairs.interactions, reference, stream(reference.seed, "reference")
        )
        self.matcher = PairMatcher(SignalTable(pairs, history, threads))
        self.mean_loss = mean_loss(history)


class Pipeline:
    def __init__(self, dataset: Dataset, settings: Settings, listener: Listener) -> None:
        self._started = time.monotonic()
        self._dataset, self._settings, self._listener = dataset, settings, listener
        self._workers = Workers(settings.thread_count)
        self._defaults = model_named(settings.model).defaults
        listener(Progress("result", dataset.headline()))
        dataset.require_enough()
        self._parts = dataset.parts
        self._notes: list[str] = []
        self._note(dataset.notes())

    def discover(self, reasoner: Reasoner) -> Run:
        self._prepare(None)
        settings = self._settings
        self._listener(Progress("doing", "Starting the agent"))
        discovery = run_agent(
            self._profile(),
            reasoner,
            Bench(self._folds(), self._plain.settings, settings.eraser_alpha, settings.seed, self._workers),
            max_actions=settings.max_actions,
            max_seconds=settings.max_seconds,
            listener=self._listener,
        )
        return self._finish(discovery.rules, discovery, reasoner.name)

    def train(self, given: RuleSet) -> Run:
        self._check(given.rules)
        self._prepare(given.reference)
        return self._finish(given.rules, None, None)

    def _note(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self._notes:
                self._notes.append(note)
                self._listener(Progress("note", note))

    def _check(self, rules: Tree) -> None:
        """Whatever can be wrong with given rules is found before any training."""
        matcher = self._dataset.matcher
        for condition in conditions_in(rules):
            for comparison in comparisons(condition):
                if not needs_losses(comparison.term):
                    matcher.mask(comparison)

    def _prepare(self, reference: Reference | None) -> None:
        parts, seed = self._parts, self._settings.seed
        self._listener(Progress("doing", "Tuning the plain model on validation"))
        self._plain = tune(parts.validation, [np.ones(len(parts.train))], self._defaults, seed, self._workers)
        tuned = self._plain.settings
        text = (
            f"Plain model: validation NDCG@20 {self._plain.ndcg:.4f} (learning rate {tuned.learning_rate:g}, "
            f"regularisation {tuned.regularisation:g}, {tuned.epochs} epochs)."
        )
        self._listener(Progress("result", text))
        self._listener(Progress("doing", "Recording loss history"))
        self._reference = reference or Reference(**tuned.model_dump(), seed=seed)
        self._train = self._referenced(parts.train)

    def _referenced(self, pairs: Pairs) -> _Referenced:
        return _Referenced(pairs, self._reference, self._workers.threads)

    def _folds(self) -> list[Fold]:
        parts, inner = self._parts, self._dataset.inner_folds()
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

    def _profile(self) -> Profile:
        settings, target, train = self._settings, self._parts.target, self._parts.train.interactions
        used = (
            {column.name for found in comparisons(target) if (column := column_of(found.term))}
            if target
            else set()
        )
        off_target = (
            None if target is None or used & set(settings.ignore) else self._train.matcher.complement(target)
        )
        return Profile(
            train.n_users,
            train.n_items,
            len(train),
            target,
            off_target,
            settings.ignore,
            settings.max_drop,
            settings.max_rules,
        )

    def _finish(self, rules: Tree, discovery: Discovery | None, reasoner: str | None) -> Run:
        parts, settings = self._parts, self._settings
        self._note(self._dataset.notes_on_bare_columns(conditions_in(rules)))
        self._listener(Progress("doing", "Recording loss history on all rows"))
        seen, everything = self._workers.map(self._referenced, (parts.train_and_valid, parts.everything))
        rule_set = RuleSet(
            target=settings.target,
            keep=settings.keep,
            derive=settings.derive,
            reference=self._reference,
            rules=with_findings(rules, seen.matcher),
        )
        searched, final = judge(rules, self._train.matcher), judge(rules, everything.matcher)
        if not (searched.weights.any() and final.weights.any()):
            raise InputError(
                "The rules give every pair weight 0, which leaves nothing to train on. Loosen them."
            )
        arms = self._arms(rules, searched.weights, seen.matcher, with_target=bool(discovery or rules))
        margins = {
            name: Margin.between(arms["cleaned"].ndcg, arm.ndcg)
            for name, arm in arms.items()
            if name != "cleaned"
        }
        verdict = decide(margins, bool(rules))

        self._listener(Progress("doing", "Refitting on all rows"))
        model = self._refit(everything, final.weights, arms["cleaned"], bool(rules))
        scores = confidence(final.weights, evidence_from(everything.mean_loss))
        rows = Rows.judged(self._dataset.log, everything.matcher, final, scores)
        summary: dict[str, Any] = {
            "verdict": verdict.value,
            "sentence": sentence(verdict, margins, discovery is not None),
            "test": {name: arm.metrics for name, arm in arms.items()},
            "interval": {name: asdict(margin) for name, margin in margins.items()},
            "rules": self._rule_evidence(searched, final, discovery),
            "arms": {name: _describe(arm) for name, arm in arms.items()},
            "data": self._dataset.facts() | self._dataset.split_facts(),
            "search": discovery and _describe_search(discovery, reasoner),
            "settings": settings.model_dump(mode="json"),
            "notes": self._notes,
            "ruleagent_version": __version__,
            "seconds": round(time.monotonic() - self._started, 1),
        }
        recommender = Recommender.of(model.embeddings, parts.everything, final.weights, self._dataset.log)
        actions = [step.to_json() for step in discovery.steps] if discovery else []
        return Run(rule_set, summary, actions, rows, recommender)

    def _arms(
        self, rules: Tree, search_weights: Floats, seen: PairMatcher, with_target: bool
    ) -> dict[str, Arm]:
        parts = self._parts
        arena = Arena(
            parts.validation, parts.test, self._plain, self._settings.seed, self._workers, self._listener
        )
        arms = dict.fromkeys(("plain", "cleaned"), arena.plain())
        if rules:
            weights = judge(rules, seen).weights
            arms["cleaned"] = arena.cleaned(search_weights, weights)
            arms["shuffled"] = arena.shuffled(search_weights, weights)
        if parts.target is not None and with_target:
            arms["target_only"] = arena.target_only(
                self._train.matcher.mask(parts.target), seen.mask(parts.target)
            )
        return arms

    def _refit(self, everything: _Referenced, weights: Floats, arm: Arm, weighted: bool) -> Model:
        if not weighted and self._reference.model_dump(exclude={"seed"}) == arm.settings.model_dump():
            return everything.model
        return fit(
            self._parts.everything.interactions, weights, arm.settings, stream(self._settings.seed, "refit")
        )

    def _rule_evidence(
        self, searched: Judgement, final: Judgement, discovery: Discovery | None
    ) -> list[dict[str, Any]]:
        pair_of_row = self._parts.everything.of_event[: len(self._dataset.pairs.events)]
        worth = discovery.worth if discovery else {}
        return [
            {
                **rule.model_dump(include={"id", "label", "when", "weight"}),
                "share_in_search": float(searched.fires[index].mean()),
                "share_after_refit": float(final.fires[index].mean()),
                "share_of_rows": float(final.fires[index][pair_of_row].mean()),
                "rows_decided": int((final.decider[pair_of_row] == index).sum()),
                "worth": asdict(worth[rule.id]) if rule.id in worth else None,
            }
            for index, rule in enumerate(final.rules)
        ]


def _describe(arm: Arm) -> dict[str, Any]:
    extra = {} if arm.off_target_weight is None else {"off_target_weight": arm.off_target_weight}
    return {**arm.settings.model_dump(), **extra, "validation_ndcg@20": arm.validation_ndcg, "seeds": SEEDS}


def _describe_search(discovery: Discovery, reasoner: str | None) -> dict[str, Any]:
    return {
        "reasoner": reasoner,
        "actions": len(discovery.steps) - 1,
        "trials": sum(len(step.outcome.trials) for step in discovery.steps),
        "stopped_by": discovery.stopped_by,
    }
