"""The memory module: confidence, rule and action memory, and the records that they hold."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ruleagent.backtest.gate import ChangeKind, Effect
from ruleagent.backtest.trials import Weighting
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.rules.editing import OUTRANKED, Tree
from ruleagent.rules.judgement import fit_from_losses
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.signals.terms import Signal

# The paper shows its model a sample of this many entries.
_SAMPLE_SIZE = 1000

# Why a reasoner could not go on, and why a search ended.
Halt = Literal["call_budget", "endpoint_failed"]
Stop = Literal[
    Halt, "nothing_left", "no_improvement", "action_budget", "time_budget", "model_finished", "model_stuck"
]


class Action(StrEnum):
    """What the agent can do in one step: its set-up, and the paper's four actions."""

    INITIALISATION = "initialisation"
    RULE_REFLECTION = "rule_reflection"
    CONFIDENCE_REFLECTION = "confidence_reflection"
    TRAINING = "training"
    EVALUATION = "evaluation"


@dataclass(frozen=True)
class ConfidenceEntry:
    """One training pair as a language model is shown it: its confidence, its losses and the reason."""

    user: str
    item: str
    confidence: float
    # The reference training's snapshots, and the loss after the latest training.
    history: Floats
    loss: float
    reason: str


class ConfidenceMemory:
    """Each training pair's confidence, from the rules and the losses at the last confidence reflection."""

    def __init__(
        self, matcher: PairMatcher, weighting: Weighting, has_reference: bool, losses: Floats | None = None
    ) -> None:
        """`has_reference`: whether the run trains the reference model. `losses` are of the model in force."""
        self._matcher, self._has_reference, self._losses = matcher, has_reference, losses
        self.scored_under, self.judgement = weighting.rules, weighting.judge(matcher)

    @cached_property
    def fit(self) -> Floats:
        """How well the model fits each pair, as a rank from 0 (the highest loss) to 1."""
        if self._losses is not None and not self._has_reference:
            return fit_from_losses(self._losses)
        reference = fit_from_losses(self._matcher.numbers(Signal("loss_mean")))
        # Later training raises the loss of whatever is flagged, so the reference model counts for half.
        return reference if self._losses is None else (reference + fit_from_losses(self._losses)) / 2

    @property
    def noisy_share(self) -> float:
        """The share of pairs with a confidence under 0.5. `fit` cannot change it, so is not computed."""
        return float((self.judgement.confidence(np.zeros_like(self.judgement.noise)) < NOISY_BELOW).mean())

    def sample(self, key: int) -> list[ConfidenceEntry]:
        """The entries of up to 1,000 pairs, drawn from the random stream `key`."""
        return self.entries(generator(key).permutation(len(self._matcher.signals))[:_SAMPLE_SIZE])

    def least_certain_first(self) -> Ints:
        """The positions of all pairs, sorted by how near their confidence is to 0.5."""
        return np.argsort(np.abs(self.judgement.confidence(self.fit) - NOISY_BELOW), kind="stable")

    def entries(self, chosen: Ints) -> list[ConfidenceEntry]:
        """The entries of the pairs at these positions."""
        matcher, pairs = self._matcher, self._matcher.signals.pairs
        losses = matcher.numbers(Signal("loss_mean")) if self._losses is None else self._losses
        columns = (
            pairs.user_ids.take(pairs.interactions.users[chosen]).to_pylist(),
            pairs.item_ids.take(pairs.interactions.items[chosen]).to_pylist(),
            self.judgement.confidence(self.fit)[chosen].tolist(),
            matcher.signals.loss_history[chosen],
            losses[chosen].tolist(),
            self.judgement.reasons(chosen).to_pylist(),
        )
        return list(map(ConfidenceEntry, *columns))


@dataclass(frozen=True)
class Proposal:
    """A whole tree of rules to replace the one in force, and the change in a few words."""

    rules: Tree
    change: str
    # Left out, it is told from the rules.
    kind: ChangeKind | None = None
    # The rules with their halves and settings, if the learner has fitted them.
    weighting: Weighting | None = None
    # The reviews that would be in force, if it changes them.
    reviews: Reviews | None = None
    # Why it is refused without a trial, if its reasoner already knows.
    flaw: str | None = None
    by: str = "builtin"
    # How many tries of its kind the gate is to count, if its reasoner keeps that count.
    tries: int | None = None


@dataclass(frozen=True)
class Trial:
    """What became of a proposal: whether it was kept, why, and the effects that were measured."""

    proposal: Proposal
    # The rules that were in force at the time.
    against: Tree
    why: str
    # What training showed, and what the gate measured. They differ only for a gradient model.
    tried: Effect | None = None
    confirmed: Effect | None = None
    kept: bool = False

    @property
    def outranked(self) -> bool:
        """Whether it was dropped only because another proposal of its round was kept first."""
        return self.why == OUTRANKED

    def to_json(self) -> dict[str, Any]:
        """The trial as it is recorded within a line of `actions.jsonl`."""
        return {
            "change": self.proposal.change,
            "by": self.proposal.by,
            "kept": self.kept,
            "why": self.why,
            "tried": self.tried and vars(self.tried),
            "confirmed": self.confirmed and vars(self.confirmed),
        }


@dataclass
class RuleMemory:
    """The rules in force, the proposals that await a decision, and all past trials."""

    in_force: Tree = ()
    pending: list[Proposal] = field(default_factory=list)
    # What training showed of each pending proposal. Empty until they have been trained.
    pending_effects: list[Effect | None] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    # Whether the reasoner has no idea left.
    exhausted: bool = False


@dataclass(frozen=True)
class View:
    """The next action that one path of planning calls for, and why."""

    action: Action
    reason: str


@dataclass(frozen=True)
class Plan:
    """The choice of the next action: a view from each memory, and the decision drawn from the three."""

    confidence: View
    rules: View
    history: View
    decision: View


@dataclass(frozen=True)
class Outcome:
    """What an action did, with any validation metrics and trials that came of it."""

    text: str
    # Whether the rules in force changed, and whether a round of proposals ended with none kept.
    changed: bool = False
    kept_nothing: bool = False
    validation: dict[str, float] | None = None
    trials: tuple[Trial, ...] = ()


@dataclass(frozen=True)
class Step:
    """One entry of action memory: an action, why it was chosen, and its outcome."""

    number: int
    action: Action
    reason: str
    plan: Plan | None
    outcome: Outcome
    # Why the built-in reasoner stood in at this step, if it did.
    fallbacks: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The step as one line of `actions.jsonl`."""
        views = ("confidence", "rules", "history") if self.plan else ()
        return {
            "step": self.number,
            "action": self.action,
            "views": {name: vars(getattr(self.plan, name)) for name in views},
            "reason": self.reason,
            "outcome": self.outcome.text,
            "builtin_stood_in": list(self.fallbacks),
            "validation": self.outcome.validation,
            "trials": [trial.to_json() for trial in self.outcome.trials],
        }


@dataclass
class ActionMemory:
    """The steps that the agent has taken so far."""

    steps: list[Step] = field(default_factory=list)
    # Why the built-in reasoner has stood in for a language model since the last step.
    fallbacks: list[str] = field(default_factory=list)

    def record(self, action: Action, reason: str, outcome: Outcome, plan: Plan | None = None) -> None:
        self.steps.append(Step(len(self.steps), action, reason, plan, outcome, tuple(self.fallbacks)))
        self.fallbacks.clear()

    @property
    def rounds_without_change(self) -> int:
        """How many rounds of proposals have kept nothing since the rules or the rows last changed."""
        count = 0
        for step in self.steps:
            is_fresh = step.outcome.changed or step.action is Action.INITIALISATION
            count = 0 if is_fresh else count + step.outcome.kept_nothing
        return count


@dataclass
class Memory:
    confidence: ConfidenceMemory
    rules: RuleMemory
    actions: ActionMemory


@dataclass(frozen=True)
class ReasonerUsage:
    """A language model's totals of calls and tokens, and the transcript of its exchanges."""

    totals: dict[str, Any] | None = None
    exchanges: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class SearchOutcome:
    """What a search found, the steps that it took, and why it ended."""

    rules: Tree
    reviews: Reviews
    steps: list[Step]
    stopped_by: Stop
    reasoner: str
    usage: ReasonerUsage = field(default_factory=ReasonerUsage)
    # What a language model would like the log's owner to answer.
    questions: tuple[str, ...] = ()
