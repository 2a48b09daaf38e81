"""The action module: initialisation, and the four actions that planning chooses among."""

from collections import Counter
from dataclasses import replace

from ruleagent.agent.memory import (
    Action,
    ActionMemory,
    ConfidenceMemory,
    Memory,
    Outcome,
    Plan,
    Proposal,
    RuleMemory,
    Trial,
)
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner
from ruleagent.backtest.gate import ChangeKind, Effect, gate, kind_of
from ruleagent.backtest.trials import Weighting
from ruleagent.backtest.verdict import list_rule_ids
from ruleagent.core.errors import DivergedError, InputError
from ruleagent.core.random_streams import stream_key
from ruleagent.learning.learner import Learner
from ruleagent.learning.writing import kind_for
from ruleagent.rules.editing import OUTRANKED, Tree, renumbered, without_labels
from ruleagent.rules.matching import require_types
from ruleagent.rules.schema import NOISE_KINDS, Rule, conditions_in

# The paper's Rule-1. It starts as a proposal, and must earn its place like any other.
_FIRST_RULE = Rule(
    id="1",
    label="Hard to learn",
    when="loss_mean > p95",
    weight=0.0,
    why="Pairs that keep a high loss disagree with the rest of the log, and so are likely noise.",
)
# The order of the rules in a rule file: those that mark noise come first.
_ORDER_OF_KINDS = ("malicious", "noisy", "weak", "stale", "balance")


class Actions:
    """Carries out the agent's actions, and holds the memory that they update.

    Planning chooses them in the loop, and a language model through its tools.
    """

    def __init__(
        self, profile: Profile, reasoner: Reasoner, learner: Learner, history: ActionMemory, start: Tree = ()
    ) -> None:
        """`history` has any steps that were taken before, on other rows."""
        self.profile, self.reasoner, self.learner = profile, reasoner, learner
        self._trials, self._matcher, self._tries = learner.trials, learner.matcher, Counter[ChangeKind]()
        # A model with no loss of its own would need a second one trained, for the first rule alone.
        self._has_losses = reasoner.shown_losses or self._trials.is_gradient_model
        first = start or ((_FIRST_RULE,) if self._has_losses and not reasoner.recipe_only else ())
        confidence = ConfidenceMemory(self._matcher, Weighting(first), self._has_losses)
        self.memory = Memory(confidence, RuleMemory(start), history)
        self._trials.start_from(self._trials.tuned(Weighting(start)) if start else Weighting())

    def perform(self, action: Action, reason: str, plan: Plan | None = None) -> Outcome | None:
        """Carries out an action and records it. Returns None if the reasoner had nothing left to propose."""
        outcome = {
            Action.INITIALISATION: self._initialise,
            Action.RULE_REFLECTION: self._reflect_on_rules,
            Action.CONFIDENCE_REFLECTION: self._reflect_on_confidence,
            Action.TRAINING: self._train,
            Action.EVALUATION: self._evaluate,
        }[action]()
        if outcome:
            self.memory.actions.record(action, reason, outcome, plan)
        return outcome

    def propose(self, proposals: list[Proposal], reason: str) -> Outcome:
        """A rule reflection whose proposals are given. They take the place of any that are pending."""
        outcome = self._queue(proposals)
        self.memory.actions.record(Action.RULE_REFLECTION, reason, outcome)
        return outcome

    def put_to_gate(self, proposal: Proposal) -> tuple[Effect | None, str | None]:
        """A proposal's effect on validation, and the gate's reason to refuse it, if any. Nothing is kept."""
        in_force = self.memory.rules.in_force
        kind = proposal.kind or kind_of(proposal.rules, in_force)
        if kind is ChangeKind.SIMPLIFICATION and without_labels(proposal.rules) == without_labels(in_force):
            return None, None
        self._tries[kind] += proposal.tries is None
        return self._trials.judge(self._weighting_of(proposal), kind, proposal.tries or self._tries[kind])

    def objection_to(self, proposal: Proposal) -> str | None:
        """Why a proposal is refused without training, or None: a flaw, a wrong type, a limit or no effect."""
        in_force, known = self._trials.in_force, conditions_in(self.memory.rules.in_force)
        if proposal.flaw:
            return proposal.flaw
        try:
            new = [condition for condition in conditions_in(proposal.rules) if condition not in known]
            require_types(new, self._matcher.signals.pairs.events)
            judgement = Weighting(proposal.rules, proposal.reviews or in_force.reviews).judge(self._matcher)
        except InputError as error:
            return error.message
        is_new = proposal.kind is ChangeKind.NEW_RULE and proposal.by != "builtin"
        if is_new and (judgement.weights == in_force.weights(self._matcher)).all():
            return "it changes no weight, as its pairs have one as low already"
        return self.profile.broken_limit(judgement)

    def reword(self, rules: Tree) -> None:
        """Puts in force the same rules in other words, which needs no trial."""
        self._trials.in_force = self._trials.in_force.with_rules(rules)
        self.memory.rules.in_force = rules

    def assign_kinds(self) -> None:
        """Gives each newly learned rule in force its kind, such as noisy or stale, and sorts them by kind."""
        trials = self._trials

        def kind(rule: Rule) -> str:
            is_new = rule.kind == "balance" and not rule.label and not rule.children
            return kind_for(rule, self._matcher, self.profile.off_target) if is_new else rule.kind

        def with_kinds(rules: Tree) -> Tree:
            ordered = sorted(rules, key=lambda rule: _ORDER_OF_KINDS.index(kinds[rule.id]))
            return renumbered(tuple(rule.model_copy(update={"kind": kinds[rule.id]}) for rule in ordered))

        rules = trials.in_force.rules
        kinds = dict(
            zip((rule.id for rule in rules), trials.workers.for_kernels().map(kind, rules), strict=True)
        )
        if any(rule.kind != kinds[rule.id] for rule in rules):
            trials.in_force = trials.in_force.edited(with_kinds)
            self.memory.rules.in_force = trials.in_force.rules

    def _initialise(self) -> Outcome:
        """Trains the first model. With losses to read and no given rules, it proposes the paper's Rule-1."""
        try:
            metrics, folds = self._trials.metrics, self._trials.folds_in_words
        except DivergedError:
            raise DivergedError("The model diverged with its tuned settings. Try another seed.") from None
        text, proposals = f"Trained the plain model on {folds}", []
        if self.memory.rules.in_force:
            text = f"Trained the model on {folds} under the given rules, and scored every pair by them"
        elif self.memory.confidence.scored_under:
            text += f", and scored every pair by the first rule {_FIRST_RULE.when}"
            proposals = [Proposal((_FIRST_RULE,), f"add {_FIRST_RULE.when} at weight 0")]
        return Outcome(f"{text}.", validation=metrics, trials=self._submit(proposals))

    def _reflect_on_rules(self) -> Outcome | None:
        """Asks the reasoner for changes to the rules, and queues them for training."""
        rules = self.memory.rules
        if (proposals := self.reasoner.propose(self.profile, self.memory, self.learner)) is None:
            rules.exhausted = True
            return None
        return self._queue([*(waiting for waiting in rules.pending if waiting.reviews), *proposals])

    def _queue(self, proposals: list[Proposal]) -> Outcome:
        """Submits the proposals of a rule reflection, and says which await training."""
        refused = self._submit(proposals)
        if not (changes := [own.change for own in self.memory.rules.pending if not own.reviews]):
            return Outcome("Proposed nothing that could be tried.", kept_nothing=True, trials=refused)
        return Outcome(f"Proposed to {', or to '.join(changes)}.", trials=refused)

    def _reflect_on_confidence(self) -> Outcome:
        """Scores every pair again under the model in force, and proposes any reviews by the reasoner."""
        rules = self.memory.rules
        if not rules.pending:
            self.assign_kinds()
        in_force, losses = self._trials.in_force, self._trials.losses(self._random_key("loss"))
        confidence = self.memory.confidence = ConfidenceMemory(
            self._matcher, in_force, self._has_losses, losses
        )
        noisy = [rule.id for rule in rules.in_force if rule.kind in NOISE_KINDS]
        marked = f"noise is marked by {list_rule_ids(noisy)}" if noisy else "no rule marks noise"
        scored = f"Scored {len(losses):,} pairs under the model in force"
        text = f"{scored}: {marked}, and {confidence.noisy_share:.1%} have a confidence under 0.5."
        if not (reviews := self.reasoner.review(self.profile, self.memory)):
            return Outcome(text)
        reviewed = replace(in_force, reviews=in_force.reviews.updated(reviews))
        moved = int((reviewed.weights(self._matcher) != confidence.judgement.weights).sum())
        change = f"apply {len(reviews):,} reviews, which move {moved:,} weight(s)"
        kind, flaw = ChangeKind.ADJUSTMENT, None if moved else "it changes no weight"
        proposal = Proposal(rules.in_force, change, kind, reviews=reviewed.reviews, flaw=flaw, by="llm")
        refused = self._submit([*(waiting for waiting in rules.pending if not waiting.reviews), proposal])
        return Outcome(f"{text} Proposed to {change}.", trials=refused)

    def _train(self) -> Outcome:
        """Trains under each pending proposal, and notes its effect."""
        rules, trials, confidence = self.memory.rules, self._trials, self.memory.confidence
        weightings, key = list(map(self._weighting_of, rules.pending)), self._random_key("trial")
        rules.pending_effects = trials.train(weightings, lambda: confidence.fit, key)
        start = "warm from the model in force" if trials.is_als else "anew"
        how = "Ran LossEraser" if trials.is_gradient_model else f"Trained {start} on {trials.folds_in_words}"
        return Outcome(f"{how} for {len(weightings)} proposal(s), with the rules in force as a control.")

    def _evaluate(self) -> Outcome:
        """Puts the trained proposals to the gate, the most promising first, and keeps the first to pass."""
        rules, trials = self.memory.rules, self._trials
        before, kept, judged = trials.metrics["ndcg@20"], None, list[Trial]()
        trained = zip(rules.pending, rules.pending_effects, strict=False)
        for proposal, effect in sorted(trained, key=lambda tried: -tried[1].log_rank_gain if tried[1] else 1):
            if kept and trials.is_gradient_model:
                # Training from scratch is slow, and would have to be repeated on top of the kept change.
                confirmed, refusal = None, gate(ChangeKind.SIMPLIFICATION, 1, effect)
            else:
                confirmed, refusal = self.put_to_gate(proposal)
            why = refusal or (OUTRANKED if kept else "passed the gate")
            judged.append(Trial(proposal, rules.in_force, why, effect, confirmed, not (refusal or kept)))
            kept = proposal if judged[-1].kept else kept
        rules.trials += judged
        if kept:
            trials.adopt(self._weighting_of(kept))
            rules.in_force = trials.in_force.rules
        if rules.pending_effects:
            # Reviews cost calls, so those that were only outranked are tried again.
            waiting = (trial.proposal for trial in judged if trial.outranked and trial.proposal.reviews)
            self._submit([replace(proposal, rules=rules.in_force) for proposal in waiting])
        metrics = trials.metrics
        text = f"Rolled back {len(judged)} change(s) that did not pass the gate."
        if kept:
            text = f"Kept: {kept.change} (validation NDCG@20 {before:.4f} -> {metrics['ndcg@20']:.4f})."
        return Outcome(text, bool(kept), not kept, metrics, tuple(judged))

    def _weighting_of(self, proposal: Proposal) -> Weighting:
        """The rules, reviews and settings that would be in force if the proposal were kept."""
        weighting = proposal.weighting or self._trials.in_force.with_rules(proposal.rules)
        return replace(weighting, reviews=proposal.reviews or weighting.reviews)

    def _submit(self, proposals: list[Proposal]) -> tuple[Trial, ...]:
        """Makes the admissible proposals the pending ones, and records and returns the others' refusals."""
        rules, refused = self.memory.rules, []
        rules.pending, rules.pending_effects = [], []
        for proposal in proposals:
            if (why := self.objection_to(proposal)) is None:
                rules.pending.append(proposal)
            else:
                refused.append(Trial(proposal, rules.in_force, why))
        rules.trials += refused
        return tuple(refused)

    def _random_key(self, purpose: str) -> int:
        return stream_key(self._trials.seed, purpose, len(self.memory.actions.steps))
