"""The action module: initialisation, and the four actions that planning chooses among."""

from dataclasses import replace
from functools import cache, partial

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
from ruleagent.agent.reasoner import Proposer, Reasoner
from ruleagent.agent.trials.acceptance import ChangeKind, broken_limit
from ruleagent.agent.trials.cuts import cuts_of
from ruleagent.agent.trials.funnel import Candidate, Funnel
from ruleagent.agent.trials.runner import TrialRunner
from ruleagent.agent.trials.screening import Screen
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import stream
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import Judgement, judge
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import Rule

# The paper's Rule-1. It starts as a proposal, and must earn its place like any other.
FIRST_RULE = Rule(
    id="1",
    label="Hard to learn",
    when="loss_mean > p95",
    weight=0.0,
    why="Pairs that keep a high loss disagree with the rest of the log, and so are likely noise.",
)


class Actions:
    """The agent's state, and everything that changes it."""

    def __init__(
        self, profile: Profile, reasoner: Reasoner, learner: Proposer, runner: TrialRunner, start: Tree = ()
    ) -> None:
        self._profile, self._reasoner, self._seed = profile, reasoner, runner.seed
        self._learner, self._matcher = learner, runner.validation.matcher
        self._cuts_of = cache(lambda term: list(cuts_of(term, self._matcher)))
        # A model with no loss of its own would need a second one trained, for this rule alone.
        first = start or ((FIRST_RULE,) if reasoner.shown_losses or not runner.refits else ())
        confidence = ConfidenceMemory(self._matcher, first, judge(first, self._matcher))
        self.memory = Memory(confidence, RuleMemory(start), ActionMemory())
        self.funnel = Funnel(runner, start)
        self._trial = "Refitted the model" if runner.refits else "Ran LossEraser"
        self._candidates: list[Candidate] = []

    def perform(self, action: Action) -> Outcome:
        return {
            Action.INITIALISATION: self._initialise,
            Action.RULE_REFLECTION: self._reflect_on_rules,
            Action.CONFIDENCE_REFLECTION: self._reflect_on_confidence,
            Action.TRAINING: self._train,
            Action.EVALUATION: self._evaluate,
        }[action]()

    def _initialise(self) -> Outcome:
        if self.funnel.rules:
            text = "Trained the model under the given rules, and scored every pair by them."
            return Outcome(text, validation=self.funnel.validation_metrics)
        if not self.memory.confidence.scored_under:
            return Outcome("Trained the plain model.", validation=self.funnel.validation_metrics)
        return Outcome(
            f"Trained the plain model, and scored every pair by the starting rule {FIRST_RULE.when}.",
            validation=self.funnel.validation_metrics,
            trials=self._submit([Proposal((FIRST_RULE,), f"add {FIRST_RULE.when} at weight 0")]),
        )

    def _reflect_on_rules(self) -> Outcome:
        profile, rules = self._profile, self.memory.rules
        searchable = self._matcher.signals.searchable(profile.ignored_columns)
        screen = Screen(
            self._matcher,
            judge(rules.in_force, self._matcher),
            [term for term in searchable if profile.objection(term) is None],
            self._cuts_of,
            cache(partial(self.funnel.influence, self._key("screen"))),
            profile.max_drop if profile.removal_only else 1,
        )
        proposals = self._reasoner.propose(profile, self.memory, screen, self._learner)
        refused = self._submit([*(each for each in rules.pending if each.reviews), *proposals])
        learned = (
            "Learned the weights, and proposed" if any(each.learned for each in proposals) else "Proposed"
        )
        return Outcome(f"{learned} {len(proposals) - len(refused)} change(s).", trials=refused)

    def _reflect_on_confidence(self) -> Outcome:
        confidence, memory = self.memory.confidence, self.memory.rules
        judgement = self._judge(memory.in_force, memory.reviews)
        confidence.rescore(memory.in_force, judgement, memory.reviews)
        text = (
            f"Re-scored every pair from the rules and latest losses; {confidence.noisy_share:.1%} are noisy."
        )
        reviews = self._reasoner.review(self._profile, self.memory)
        if not reviews:
            return Outcome(text)
        updated = memory.reviews.updated(reviews)
        moved = int((self._judge(memory.in_force, updated).weights != judgement.weights).sum())
        change = f"apply {len(reviews):,} reviews, which move {moved:,} weight(s)"
        flaw = None if moved else "it changes no weight"
        proposal = Proposal(memory.in_force, change, updated, flaw, "llm")
        refused = self._submit([*(each for each in memory.pending if not each.reviews), proposal])
        return Outcome(f"{text} Proposed to {change}.", trials=refused)

    def _train(self) -> Outcome:
        confidence, rules = self.memory.confidence, self.memory.rules
        self._candidates, losses = self.funnel.try_out(
            rules.pending, confidence.support, self._key("trial"), self._key("loss")
        )
        if losses is not None:
            confidence.latest_losses = losses
        rules.pending_trained = True
        return Outcome(
            f"{self._trial} for {len(rules.pending)} proposal(s), with the rules in force as a control."
        )

    def _evaluate(self) -> Outcome:
        memory, before = self.memory.rules, self.funnel.validation_metrics["ndcg@20"]
        trials, kept = self.funnel.settle(self._candidates, self._key("placebo"))
        memory.in_force, memory.reviews = self.funnel.rules, self.funnel.reviews
        memory.trials += trials
        if memory.pending_trained:
            # Reviews are dear, so those that only lost their turn get another.
            waiting = (trial.proposal for trial in trials if trial.outranked and trial.proposal.reviews)
            self._submit([replace(proposal, rules=memory.in_force) for proposal in waiting])
        metrics = self.funnel.validation_metrics
        if kept is None:
            text = (
                f"Rolled back {len(trials)} change(s) that did not pay."
                if trials
                else "Nothing new to evaluate."
            )
        else:
            text = (
                f"Kept: {kept.proposal.change} (validation NDCG@20 {before:.4f} -> {metrics['ndcg@20']:.4f})."
            )
        improved = kept is not None and kept.kind is not ChangeKind.SHRINKS
        return Outcome(text, kept is not None, improved, metrics, tuple(trials))

    def _submit(self, proposals: list[Proposal]) -> tuple[Trial, ...]:
        """The admissible proposals become the pending ones. The others are refused, and remembered."""
        memory, refused = self.memory.rules, []
        memory.pending, memory.pending_trained, self._candidates = [], False, []
        for proposal in proposals:
            try:
                why = proposal.flaw or broken_limit(
                    self._judge(proposal.rules, proposal.reviews or memory.reviews),
                    proposal.rules,
                    self._profile,
                )
            except InputError as error:
                why = str(error)
            if why is None:
                memory.pending.append(proposal)
            else:
                refused.append(Trial(proposal, memory.in_force, False, why))
        memory.trials += refused
        return tuple(refused)

    def _judge(self, rules: Tree, reviews: Reviews) -> Judgement:
        return reviews.over(judge(rules, self._matcher), self._matcher.signals.pairs)

    def _key(self, purpose: str) -> int:
        return stream(self._seed, purpose, len(self.memory.actions.steps))
