"""The action module: initialisation, and the four actions that planning chooses among."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice


from ruleagent.agent import standards
from ruleagent.agent.bench import Bench, Measurement, Trained
from ruleagent.agent.cuts import Cuts, cuts_of
from ruleagent.agent.memory import (
    Action,
    ActionMemory,
    ConfidenceMemory,
    Effect,
    Memory,
    Outcome,
    Proposal,
    RuleMemory,
    Trial,
)
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner
from ruleagent.agent.screening import Screen
from ruleagent.agent.standards import Kind
from ruleagent.arrays import Floats
from ruleagent.data.values import Numbers
from ruleagent.errors import InputError
from ruleagent.rules.editing import Tree, replaced
from ruleagent.rules.judgement import judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Rule, paths
from ruleagent.runtime import stream
from ruleagent.signals.terms import Signal
from ruleagent.training.influence import harm
from ruleagent.training.trainer import DivergedError, normalised, pair_losses

# The paper's Rule-1. It starts as a proposal, and must earn its place like any other.
FIRST_RULE = Rule(
    id="1",
    label="Hard to learn",
    when="loss_mean > p95",
    weight=0.0,
    why="Pairs that keep a high loss disagree with the rest of the log, and so are likely noise.",
)
_PLACEBOS = 2
_MOST_CONFIRMATIONS = 3


@dataclass(frozen=True, eq=False)
class _Tried:
    proposal: Proposal
    kind: Kind
    measurement: Measurement
    effect: Effect


class Actions:
    """The agent's state, and everything that changes it."""

    def __init__(self, profile: Profile, reasoner: Reasoner, matcher: PairMatcher, bench: Bench) -> None:
        self._profile, self._reasoner, self._matcher, self._bench = profile, reasoner, matcher, bench
        losses = matcher.values(Signal("loss_mean"))
        assert isinstance(losses, Numbers)
        first = (FIRST_RULE,)
        confidence = ConfidenceMemory(matcher, losses.values, first, judge(first, matcher))
        self.memory = Memory(confidence, RuleMemory(), ActionMemory())
        self._current = bench.from_scratch(self._weights(()))
        self._tried: list[_Tried] = []
        self._trial_key = 0
        self._trial_counts: Counter[Kind] = Counter()

    def perform(self, action: Action) -> Outcome:
        return {
            Action.INITIALISATION: self._initialise,
            Action.RULE_REFLECTION: self._reflect_on_rules,
            Action.CONFIDENCE_REFLECTION: self._reflect_on_confidence,
            Action.TRAINING: self._train,
            Action.EVALUATION: self._evaluate,
        }[action]()

    def worth_of_each_rule(self) -> dict[str, Effect]:
        """By rule id: the rules in force against the same rules less that one's weight, by LossEraser."""
        rules = self.memory.rules.in_force
        every = [path[-1] for path in paths(rules)]
        without = [replaced(rules, rule.id, rule.model_copy(update={"weight": None})) for rule in every]
        whole, *parts = self._try_out([self._weights(tree) for tree in (rules, *without)], self._key("worth"))
        return {rule.id: whole.over(part) for rule, part in zip(every, parts, strict=True) if whole and part}

    def _initialise(self) -> Outcome:
        refused = self._submit([Proposal((FIRST_RULE,), f"add {FIRST_RULE.when} at weight 0")])
        return Outcome(
            f"Trained the plain model, and scored every pair by the starting rule {FIRST_RULE.when}.",
            validation=self._current.measurement.metrics,
            trials=refused,
        )

    def _reflect_on_rules(self) -> Outcome:
        judgement = judge(self.memory.rules.in_force, self._matcher)
        weights = normalised(judgement.weights)
        influence = harm(self._current.model.embeddings, self._bench.holdout, weights, self._key("screen"))
        screen = Screen(self._matcher, judgement, self._cuts, influence)
        refused = self._submit(self._reasoner.propose(self._profile, self.memory, screen))
        screened = sum(len(cuts.conditions) for cuts in self._cuts)
        text = f"Screened {screened:,} conditions, and proposed {len(self.memory.rules.pending)} changes for trial."
        return Outcome(text, trials=refused)

    def _reflect_on_confidence(self) -> Outcome:
        confidence, rules = self.memory.confidence, self.memory.rules.in_force
        confidence.rescore(rules, judge(rules, self._matcher))
        return Outcome(
            f"Re-scored every pair from the rules and the latest losses; {confidence.noisy_share:.1%} are noisy."
        )

    def _train(self) -> Outcome:
        memory = self.memory.rules
        self._trial_key = self._key("trial")
        # More epochs move the score by themselves, so the rules in force train on for just as long.
        control = self._bench.erased(
            self._current.model,
            self._weights(memory.in_force),
            self.memory.confidence.evidence,
            self._trial_key,
        )
        self.memory.confidence.latest_losses = pair_losses(
            control.model, self._bench.holdout.train, self._key("loss")
        )
        measurements = self._try_out(
            [self._weights(proposal.rules) for proposal in memory.pending], self._trial_key
        )
        self._tried, diverged = [], []
        for proposal, measurement in zip(memory.pending, measurements, strict=True):
            if measurement is None:
                diverged.append(Trial(proposal, memory.in_force, False, "training diverged"))
                continue
            kind = standards.kind_of(proposal.rules, memory.in_force)
            self._trial_counts[kind] += 1
            self._tried.append(_Tried(proposal, kind, measurement, measurement.over(control.measurement)))
        memory.trials += diverged
        memory.pending_trained = True
        return Outcome(
            f"Ran LossEraser for {len(memory.pending)} proposal(s) and a control.", trials=tuple(diverged)
        )

    def _evaluate(self) -> Outcome:
        memory, before = self.memory.rules, self._current.measurement.metrics["ndcg@20"]
        against = memory.in_force
        trials: list[Trial] = []
        kept: _Tried | None = None
        for tried in sorted(
            self._tried, key=lambda tried: -standards.merit(tried.effect, self._least_z(tried.kind))
        ):
            why = standards.shortfall(tried.effect, tried.kind, self._least_z(tried.kind))
            if why is None and (
                kept or sum(trial.confirmed is not None for trial in trials) == _MOST_CONFIRMATIONS
            ):
                why = "passed its trial, but stronger changes were confirmed first"
            why = why or self._placebo_shortfall(tried)
            confirmed = None
            if why is None:
                why, confirmed = self._confirm(tried)
                kept = tried if why is None else None
            trials.append(
                Trial(
                    tried.proposal,
                    against,
                    kept is tried,
                    why or "confirmed from scratch",
                    tried.effect,
                    confirmed,
                )
            )
        memory.trials += trials
        if memory.pending_trained:
            memory.pending, memory.pending_trained, self._tried = [], False, []
        metrics = self._current.measurement.metrics
        if kept is None:
            text = (
                f"Rolled back {len(trials)} change(s) that did not pay."
                if trials
                else "Nothing new to evaluate."
            )
        else:
            text = f"Kept: {kept.proposal.change}. Validation NDCG@20 went from {before:.4f} to {metrics['ndcg@20']:.4f}."
        improved = kept is not None and kept.kind is not Kind.SHRINKS
        return Outcome(text, kept is not None, improved, metrics, tuple(trials))

    def _placebo_shortfall(self, tried: _Tried) -> str | None:
        if tried.kind is not Kind.GROWS:
            return None
        rules, least_z = tried.proposal.rules, self._least_z(tried.kind)
        for clause in standards.new_clauses(rules, self.memory.rules.in_force):
            weightings = islice(
                standards.placebos(rules, clause, self._matcher, self._key("placebo")), _PLACEBOS
            )
            runs = [run for run in self._try_out(list(weightings), self._trial_key) if run]
            if runs and (z := tried.measurement.over(Measurement.mean_of(runs)).z) < least_z:
                return f"{clause[1]} did little better than picking pairs at random (z = {z:.1f}, short of {least_z:.1f})"
        return None

    def _confirm(self, tried: _Tried) -> tuple[str | None, Effect | None]:
        """Train from scratch, and adopt the change if it holds up. Returns why not, and the effect."""
        try:
            trained: Trained = self._bench.from_scratch(self._weights(tried.proposal.rules))
        except DivergedError:
            return "training from scratch diverged", None
        effect = trained.measurement.over(self._current.measurement)
        if why := standards.shortfall(effect, tried.kind, standards.CONFIRMING_Z[tried.kind]):
            return f"not confirmed from scratch: {why}", effect
        self._current, self.memory.rules.in_force = trained, tried.proposal.rules
        return None, effect

    def _submit(self, proposals: list[Proposal]) -> tuple[Trial, ...]:
        """Make the admissible proposals pending. The others are refused, and remembered."""
        memory, refused = self.memory.rules, []
        memory.pending, memory.pending_trained, self._tried = [], False, []
        for proposal in proposals:
            try:
                why = standards.breach(judge(proposal.rules, self._matcher), proposal.rules, self._profile)
            except InputError as error:
                why = str(error)
            if why is None:
                memory.pending.append(proposal)
            else:
                refused.append(Trial(proposal, memory.in_force, False, why))
        memory.trials += refused
        return tuple(refused)

    @cached_property
    def _cuts(self) -> list[Cuts]:
        terms = self._matcher.signals.searchable(self._profile.ignored_columns)
        return [cuts for term in terms for cuts in cuts_of(term, self._matcher)]

    def _weights(self, rules: Tree) -> Floats:
        return judge(rules, self._matcher).weights

    def _try_out(self, weightings: list[Floats], key: int) -> list[Measurement | None]:
        return self._bench.try_out(self._current.model, weightings, self.memory.confidence.evidence, key)

    def _least_z(self, kind: Kind) -> float:
        return standards.trial_z(kind, self._trial_counts[kind], self._bench.holdout.scored_users)

    def _key(self, purpose: str) -> int:
        return stream(self._bench.seed, purpose, len(self.memory.actions.steps))
