"""The action module: initialisation, and the four actions that planning chooses among."""

from collections import Counter
from dataclasses import replace

from ruleagent.agent.memory import (
    Action,
    ActionMemory,
    ConfidenceMemory,
    Memory,
    Outcome,
    Proposal,
    RuleMemory,
    Trial,
)
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner
from ruleagent.backtest.gate import ChangeKind, Effect, gate, kind_of
from ruleagent.backtest.trials import Trials, Weighting
from ruleagent.backtest.verdict import rules_named
from ruleagent.core.errors import DivergedError, InputError
from ruleagent.core.random_streams import stream
from ruleagent.learning.learner import Learner
from ruleagent.learning.writing import kind_for
from ruleagent.rules.editing import OUTRANKED, Tree, renumbered
from ruleagent.rules.judgement import Judgement, judge
from ruleagent.rules.matching import require_types
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import NOISE_KINDS, Rule, conditions_in

# The paper's Rule-1. It starts as a proposal, and must earn its place like any other.
FIRST_RULE = Rule(
    id="1",
    label="Hard to learn",
    when="loss_mean > p95",
    weight=0.0,
    why="Pairs that keep a high loss disagree with the rest of the log, and so are likely noise.",
)
_ORDER_OF_KINDS = ("malicious", "noisy", "stale", "balance")


class Actions:
    """The agent's state, and everything that changes it."""

    def __init__(
        self, profile: Profile, reasoner: Reasoner, learner: Learner, trials: Trials, start: Tree = ()
    ) -> None:
        self._profile, self._reasoner, self._learner, self._trials = profile, reasoner, learner, trials
        self._matcher, self._start, self._tries = trials.folds[0].matcher, start, Counter[ChangeKind]()
        # A model with no loss of its own would need a second one trained, for this rule alone.
        has_losses = reasoner.shown_losses or trials.is_gradient_model
        first = start or ((FIRST_RULE,) if has_losses and not reasoner.recipe_only else ())
        confidence = ConfidenceMemory(self._matcher, first, judge(first, self._matcher), has_losses)
        self.memory = Memory(confidence, RuleMemory(start), ActionMemory())
        trials.start_from(trials.tuned(Weighting(start)) if start else Weighting())
        # What training showed of each pending proposal.
        self._tried: list[Effect | None] = []

    def perform(self, action: Action) -> Outcome | None:
        """None if the reasoner has no idea left, so that nothing was done."""
        return {
            Action.INITIALISATION: self._initialise,
            Action.RULE_REFLECTION: self._reflect_on_rules,
            Action.CONFIDENCE_REFLECTION: self._reflect_on_confidence,
            Action.TRAINING: self._train,
            Action.EVALUATION: self._evaluate,
        }[action]()

    def decide_kinds(self) -> None:
        """Which of the learned rules mark noise. Those go first."""
        trials = self._trials

        def kind(rule: Rule) -> str:
            is_new = rule.kind == "balance" and not rule.label and not rule.children
            return kind_for(rule, self._matcher, self._profile.off_target) if is_new else rule.kind

        kinds = {rule.id: kind(rule) for rule in trials.in_force.rules}
        if all(rule.kind == kinds[rule.id] for rule in trials.in_force.rules):
            return

        def with_kinds(rules: Tree) -> Tree:
            ordered = sorted(rules, key=lambda rule: _ORDER_OF_KINDS.index(kinds[rule.id]))
            return renumbered(tuple(rule.model_copy(update={"kind": kinds[rule.id]}) for rule in ordered))

        trials.in_force = trials.in_force.edited(with_kinds)
        self.memory.rules.in_force = trials.in_force.rules

    def _initialise(self) -> Outcome:
        try:
            metrics, folds = self._trials.metrics, self._trials.described_folds
        except DivergedError:
            raise DivergedError("The model diverged with its tuned settings. Try another seed.") from None
        if self._start:
            text = f"Trained the model on {folds} under the given rules, and scored every pair by them."
            return Outcome(text, validation=metrics)
        if not self.memory.confidence.scored_under:
            return Outcome(f"Trained the plain model on {folds}.", validation=metrics)
        return Outcome(
            f"Trained the plain model on {folds}, and scored every pair by the first rule {FIRST_RULE.when}.",
            validation=metrics,
            trials=self._submit([Proposal((FIRST_RULE,), f"add {FIRST_RULE.when} at weight 0")]),
        )

    def _reflect_on_rules(self) -> Outcome | None:
        rules = self.memory.rules
        if (proposals := self._reasoner.propose(self._profile, self.memory, self._learner)) is None:
            rules.exhausted = True
            return None
        refused = self._submit([*(each for each in rules.pending if each.reviews), *proposals])
        changes = [each.change for each in rules.pending if not each.reviews]
        text = (
            f"Proposed to {', or to '.join(changes)}." if changes else "Proposed nothing that could be tried."
        )
        return Outcome(text, barren=not changes, trials=refused)

    def _reflect_on_confidence(self) -> Outcome:
        confidence, memory = self.memory.confidence, self.memory.rules
        if not memory.pending:
            self.decide_kinds()
        judgement = self._judge(memory.in_force, memory.reviews)
        confidence.rescore(memory.in_force, judgement, memory.reviews, self._trials.losses(self._key("loss")))
        noisy = [rule.id for rule in memory.in_force if rule.kind in NOISE_KINDS]
        marked = f"noise is marked by {rules_named(noisy)}" if noisy else "no rule marks noise"
        scored = f"Scored {len(judgement.weights):,} pairs under the model in force"
        text = f"{scored}: {marked}, and {confidence.noisy_share:.1%} have a confidence under 0.5."
        reviews = self._reasoner.review(self._profile, self.memory)
        if not reviews:
            return Outcome(text)
        updated = memory.reviews.updated(reviews)
        moved = int((self._judge(memory.in_force, updated).weights != judgement.weights).sum())
        change = f"apply {len(reviews):,} reviews, which move {moved:,} weight(s)"
        flaw = None if moved else "it changes no weight"
        proposal = Proposal(memory.in_force, change, updated, flaw, "llm", ChangeKind.ADJUSTMENT)
        refused = self._submit([*(each for each in memory.pending if not each.reviews), proposal])
        return Outcome(f"{text} Proposed to {change}.", trials=refused)

    def _train(self) -> Outcome:
        rules, trials = self.memory.rules, self._trials
        weightings = list(map(self._weighting_of, rules.pending))
        self._tried = trials.train(weightings, self.memory.confidence.support, self._key("trial"))
        rules.pending_trained = bool(rules.pending)
        start = "warm from the model in force" if trials.is_als else "anew"
        how = "Ran LossEraser" if trials.is_gradient_model else f"Trained {start} on {trials.described_folds}"
        return Outcome(f"{how} for {len(weightings)} proposal(s), with the rules in force as a control.")

    def _evaluate(self) -> Outcome:
        """The proposals meet the gate in the order of what training showed, and the first to pass is kept."""
        memory, trials = self.memory.rules, self._trials
        before, kept, fates = trials.metrics["ndcg@20"], None, list[Trial]()
        tried = zip(memory.pending, self._tried, strict=False)
        for proposal, effect in sorted(tried, key=lambda each: -each[1].log_rank_gain if each[1] else 1):
            trial = Trial(proposal, memory.in_force, False, OUTRANKED, effect, outranked=True)
            # Training from scratch is dear, and would have to be repeated on top of the change that is kept.
            if not (kept and trials.is_gradient_model):
                kind = proposal.kind or kind_of(proposal.rules, memory.in_force)
                self._tries[kind] += 1
                confirmed, refusal = trials.judge(self._weighting_of(proposal), kind, self._tries[kind])
                trial = replace(trial, confirmed=confirmed)
                if refusal or not kept:
                    trial = replace(
                        trial, kept=not refusal, why=refusal or "passed the gate", outranked=False
                    )
                kept = kept or (None if refusal else proposal)
            elif harm := gate(ChangeKind.SIMPLIFICATION, 1, effect) if effect else "training diverged":
                trial = replace(trial, why=harm, outranked=False)
            fates.append(trial)
        memory.trials += fates
        if kept:
            trials.adopt(self._weighting_of(kept))
            memory.in_force, memory.reviews = trials.in_force.rules, trials.in_force.reviews
        if memory.pending_trained:
            # Reviews are dear, so those that only lost their turn get another.
            waiting = (trial.proposal for trial in fates if trial.outranked and trial.proposal.reviews)
            self._submit([replace(proposal, rules=memory.in_force) for proposal in waiting])
        metrics = trials.metrics
        text = f"Rolled back {len(fates)} change(s) that did not pass the gate."
        if kept:
            text = f"Kept: {kept.change} (validation NDCG@20 {before:.4f} -> {metrics['ndcg@20']:.4f})."
        return Outcome(text, bool(kept), not kept, metrics, tuple(fates))

    def _weighting_of(self, proposal: Proposal) -> Weighting:
        weighting = proposal.weighting or self._trials.in_force.with_rules(proposal.rules)
        return replace(weighting, reviews=proposal.reviews or weighting.reviews)

    def _submit(self, proposals: list[Proposal]) -> tuple[Trial, ...]:
        """The admissible proposals become the pending ones. The others are refused, and remembered."""
        memory, refused = self.memory.rules, []
        memory.pending, memory.pending_trained, self._tried = [], False, []
        for proposal in proposals:
            try:
                reviews, known = proposal.reviews or memory.reviews, conditions_in(memory.in_force)
                new = (each for each in conditions_in(proposal.rules) if each not in known)
                require_types(new, self._matcher.signals.pairs.events)
                why = proposal.flaw or self._profile.broken_limit(self._judge(proposal.rules, reviews))
            except InputError as error:
                why = error.message
            if why is None:
                memory.pending.append(proposal)
            else:
                refused.append(Trial(proposal, memory.in_force, False, why))
        memory.trials += refused
        return tuple(refused)

    def _judge(self, rules: Tree, reviews: Reviews) -> Judgement:
        return reviews.over(judge(rules, self._matcher), self._matcher.signals.pairs)

    def _key(self, purpose: str) -> int:
        return stream(self._trials.seed, purpose, len(self.memory.actions.steps))
