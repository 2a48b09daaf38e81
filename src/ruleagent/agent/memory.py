"""The three memories: confidence, rules and actions."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from ruleagent.backtest.gate import ChangeKind, Effect
from ruleagent.backtest.trials import Weighting
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import Judgement, confidence, model_support
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reasons import reasons
from ruleagent.rules.reviews import NO_REVIEWS, Reviews
from ruleagent.rules.signals.terms import Signal

CONFIDENCE_SAMPLE = 1000


class Action(StrEnum):
    INITIALISATION = "initialisation"
    RULE_REFLECTION = "rule_reflection"
    CONFIDENCE_REFLECTION = "confidence_reflection"
    TRAINING = "training"
    EVALUATION = "evaluation"


@dataclass(frozen=True)
class ConfidenceEntry:
    user: str
    item: str
    confidence: float
    # The reference training's snapshots, and the loss after the latest training.
    history: Floats
    loss: float
    reason: str


class ConfidenceMemory:
    """A score for each training pair, from the rules and the losses as they stood at the last reflection."""

    def __init__(self, matcher: PairMatcher, rules: Tree, judgement: Judgement, has_reference: bool) -> None:
        """`has_reference` says whether the run makes the reference training, which only loss signals need."""
        self._matcher, self._has_reference = matcher, has_reference
        self.rescore(rules, judgement, NO_REVIEWS, None)

    def rescore(self, rules: Tree, judgement: Judgement, reviews: Reviews, losses: Floats | None) -> None:
        """`losses` are those of the model in force, once it has been trained."""
        self.scored_under, self.latest_losses = rules, losses
        self._judgement, self._reviews = judgement, reviews
        self.support = cache(partial(self._support, losses))

    @property
    def scores(self) -> Floats:
        return self._scores_with(self.support())

    @property
    def noisy_share(self) -> float:
        """Support has no say in which side of the line a pair is on."""
        return float((self._scores_with(np.zeros(len(self._matcher.signals))) < NOISY_BELOW).mean())

    @property
    def _reference_losses(self) -> Floats:
        return self._matcher.numbers(Signal("loss_mean"))

    def _support(self, latest: Floats | None) -> Floats:
        """Later training raises the loss of whatever is flagged, so the plain run keeps half the say."""
        if latest is not None and not self._has_reference:
            return model_support(latest)
        reference = model_support(self._reference_losses)
        return reference if latest is None else (reference + model_support(latest)) / 2

    def _scores_with(self, support: Floats) -> Floats:
        scores = confidence(self._judgement.noise, support)
        return self._reviews.confidence(scores, self._matcher.signals.pairs)

    def sample(self, key: int) -> list[ConfidenceEntry]:
        return self.entries(generator(key).permutation(len(self._matcher.signals))[:CONFIDENCE_SAMPLE])

    def least_certain_first(self) -> Ints:
        return np.argsort(np.abs(self.scores - NOISY_BELOW), kind="stable")

    def entries(self, chosen: Ints) -> list[ConfidenceEntry]:
        signals = self._matcher.signals
        pairs = signals.pairs
        columns = (
            pairs.user_ids.take(pairs.interactions.users[chosen]).to_pylist(),
            pairs.item_ids.take(pairs.interactions.items[chosen]).to_pylist(),
            self.scores[chosen].tolist(),
            signals.loss_history[chosen],
            (self._reference_losses if self.latest_losses is None else self.latest_losses)[chosen].tolist(),
            reasons(self._judgement, self._matcher, chosen, self._reviews),
        )
        return list(map(ConfidenceEntry, *columns))


@dataclass(frozen=True)
class Proposal:
    """A whole tree of rules to replace the one in force, and the change in a few words."""

    rules: Tree
    change: str
    # The reviews that would be in force, if it changes them.
    reviews: Reviews | None = None
    # Why it is refused without a trial, if its reasoner already knows.
    flaw: str | None = None
    by: str = "builtin"
    # Left out, it is told from the rules.
    kind: ChangeKind | None = None
    # The rules with their halves and settings, if the learner has fitted them.
    weighting: Weighting | None = None

    @classmethod
    def of(cls, weighting: Weighting, change: str, kind: ChangeKind) -> "Proposal":
        return cls(weighting.rules, change, kind=kind, weighting=weighting)


@dataclass(frozen=True)
class Trial:
    """What became of a proposal."""

    proposal: Proposal
    # The rules that were in force at the time.
    against: Tree
    kept: bool
    why: str
    # What training showed, and what the gate measured. They differ only for a gradient model.
    tried: Effect | None = None
    confirmed: Effect | None = None
    # Not refused: it only lost its turn to other changes.
    outranked: bool = False


@dataclass
class RuleMemory:
    in_force: Tree = ()
    reviews: Reviews = NO_REVIEWS
    # Proposals that await training and evaluation.
    pending: list[Proposal] = field(default_factory=list)
    pending_trained: bool = False
    trials: list[Trial] = field(default_factory=list)
    # Whether the reasoner has no idea left.
    exhausted: bool = False


@dataclass(frozen=True)
class View:
    """The action that one line of thought calls for, and why."""

    action: Action
    reason: str


@dataclass(frozen=True)
class Plan:
    """A view from each memory, and the decision drawn from the three."""

    confidence: View
    rules: View
    history: View
    decision: View


@dataclass(frozen=True)
class Outcome:
    text: str
    # Whether the rules in force changed, and whether a round of proposals ended with none kept.
    changed: bool = False
    barren: bool = False
    validation: dict[str, float] | None = None
    trials: tuple[Trial, ...] = ()


@dataclass(frozen=True)
class Step:
    number: int
    action: Action
    reason: str
    plan: Plan | None
    outcome: Outcome
    # Why the built-in reasoner stood in at this step, if it did.
    fallbacks: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        views = {
            name: vars(getattr(self.plan, name)) for name in ("confidence", "rules", "history") if self.plan
        }
        return {
            "step": self.number,
            "action": self.action,
            "views": views,
            "reason": self.reason,
            "outcome": self.outcome.text,
            "builtin_stood_in": list(self.fallbacks),
            "validation": self.outcome.validation,
            "trials": [
                {
                    "change": trial.proposal.change,
                    "by": trial.proposal.by,
                    "kept": trial.kept,
                    "why": trial.why,
                    "tried": trial.tried and vars(trial.tried),
                    "confirmed": trial.confirmed and vars(trial.confirmed),
                }
                for trial in self.outcome.trials
            ],
        }


@dataclass
class ActionMemory:
    steps: list[Step] = field(default_factory=list)

    @property
    def rounds_without_change(self) -> int:
        count = 0
        for step in self.steps:
            count = 0 if step.outcome.changed else count + step.outcome.barren
        return count


@dataclass(frozen=True)
class Memory:
    confidence: ConfidenceMemory
    rules: RuleMemory
    actions: ActionMemory


# MERGED What a search found, and how it ended.

Halt = Literal["call_budget", "endpoint_failed"]
Stop = (
    Literal["nothing_left", "no_improvement", "action_budget", "time_budget", "model_finished", "model_stuck"]
    | Halt
)


@dataclass(frozen=True)
class ReasonerUsage:
    """What a reasoner spent, for the summary, and every exchange that it had."""

    totals: dict[str, Any] | None = None
    exchanges: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Discovery:
    rules: Tree
    reviews: Reviews
    steps: list[Step]
    stopped_by: Stop
    reasoner: str
    usage: ReasonerUsage
