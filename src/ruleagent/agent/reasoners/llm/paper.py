"""The paper's use of a language model: it plans each action, writes the hierarchy of rules, and reviews."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from ruleagent.agent.memory import Action, ConfidenceEntry, Memory, Plan, Proposal, SearchOutcome, Trial, View
from ruleagent.agent.planning import open_actions
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import HaltError, ReasonerContext, SearchOpener
from ruleagent.agent.reasoners.llm.client import Question
from ruleagent.agent.reasoners.llm.edits import Labels, is_carried_out, proposals_from, with_labels
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section
from ruleagent.agent.reasoners.llm.reasoner import LlmReasoner, format_losses, rule_lines
from ruleagent.agent.reasoners.llm.replies import Planning, RuleReflection
from ruleagent.agent.tools.profiling import signal_lines
from ruleagent.core.errors import one_line
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.learning.learner import Learner
from ruleagent.rules.editing import Tree
from ruleagent.rules.reviews import TOP_SCORE, Review
from ruleagent.rules.schema import paths

_PURPOSES = {
    Action.RULE_REFLECTION: "rethink the rules, and propose changes",
    Action.TRAINING: "try the waiting proposals by training on them",
    Action.EVALUATION: "keep the best tried proposal, if it pays",
    Action.CONFIDENCE_REFLECTION: "score the pairs again from the rules and the latest losses",
}
# Each is trained alone, and a round keeps only one change.
_NEW_RULES_AT_ONCE = 3


class PaperReasoner(LlmReasoner):
    """Has a language model plan, write rules and review. The built-in reasoner stands in for a bad reply."""

    def __init__(self, context: ReasonerContext) -> None:
        super().__init__(context)
        self._labels: Labels = {}

    def plan(self, profile: Profile, memory: Memory) -> Plan | None:
        """Asks the model for the next action, unless only one could change anything."""
        if not (options := open_actions(memory, reviewing=self._review_size > 0)):
            return None
        if Action.TRAINING in options and not self.client.calls_left:
            # What has been paid for is still tried.
            options = [Action.TRAINING]
        if len(options) == 1:
            view = View(options[0], "No other action could change anything, so the model was not asked.")
            return Plan(view, view, view, view)

        def check(reply: Planning) -> str | None:
            views = (reply.confidence, reply.rules, reply.history)
            known = reply.decision.action in options and all(view.action in _PURPOSES for view in views)
            return None if known else f"each action must be one of {', '.join(options)}"

        waiting = f"{len(memory.rules.pending)} proposal(s) wait to be tried."
        if memory.confidence.scored_under != memory.rules.in_force:
            waiting += " The confidence scores come from other rules than these."
        offered = "\n".join(f"{action}: {_PURPOSES[action]}" for action in options)
        steps = [f"{step.action}: {one_line(step.outcome.text, 240)}" for step in memory.actions.steps[::-1]]
        sections = {
            "rules": Section(rule_lines(with_labels(memory.rules.in_force, self._labels)), share=0.4),
            "steps": Section(steps, share=0.4),
            "confidence": Section(_confidence_lines(self._sample(memory)), share=0.2),
        }
        prompt = Prompt("planning", {"options": offered, "pending": waiting}, sections)
        question = Question(self._system_prompt(profile), prompt, Planning, {"action": options}, check)
        self._reporter.tell("doing", f"Asking {self._model} for the next action")
        [reply] = self.client.ask([question])
        if isinstance(reply, str):
            memory.actions.fallbacks.append(f"planning: {reply}")
            return super().plan(profile, memory)
        choices = (reply.confidence, reply.rules, reply.history, reply.decision)
        return Plan(*(View(Action(choice.action), choice.reason) for choice in choices))

    def propose(self, profile: Profile, memory: Memory, learner: Learner) -> list[Proposal] | None:
        """Asks the model for the next version of the rules, and turns that into proposals."""
        candidates = [
            f'"{condition}" covers {share:.0%}, strength {z:.0f}'
            for condition, share, z in learner.loss_thresholds(profile.max_drop)
            if z > 0
        ]
        sections = {
            "trials": Section(trial_lines(memory), share=0.35),
            "catalogue": Section(signal_lines(learner.matcher.signals, profile, with_losses=True), share=0.3),
            "candidates": Section(candidates, share=0.2),
            "confidence": Section(_confidence_lines(self._sample(memory)), share=0.15),
        }
        rules = "\n".join(rule_lines(with_labels(memory.rules.in_force, self._labels)))
        prompt = Prompt("rule_reflection", {"rules": rules, "most_new": str(_NEW_RULES_AT_ONCE)}, sections)
        in_force = [path[-1].id for path in paths(memory.rules.in_force)]
        most = len(in_force) + _NEW_RULES_AT_ONCE
        ids = list(dict.fromkeys([*in_force, *map(str, range(1, most + 1))]))
        choices: dict[str, Sequence[object]] = {"id": ids, "parent": ["none", *ids], "weight": (0, 1)}
        question = Question(self._system_prompt(profile), prompt, RuleReflection, choices, most_items=most)
        [reply] = self.client.ask([question])
        if isinstance(reply, str):
            memory.actions.fallbacks.append(f"rule reflection: {reply}")
            return super().propose(profile, memory, learner) or []
        proposals, labels = proposals_from(reply.rules, profile, memory.rules, learner.matcher)
        self._labels |= labels
        return [replace(proposal, by=self.name) for proposal in proposals]

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        """Has the model score pairs. It ends the search if no call is left and no proposal is waiting."""
        if not self.client.calls_left and not memory.rules.pending:
            raise HaltError("call_budget")
        return super().review(profile, memory)

    def explore(self, found: SearchOutcome, open_search: SearchOpener, deadline: float) -> SearchOutcome:
        """Gives the rules the model's latest labels. The paper's agent has no tools to go on with."""
        return self._with_usage(replace(found, rules=with_labels(found.rules, self._labels)))


def trial_lines(memory: Memory) -> list[str]:
    """A line of a prompt for each past proposal and its fate, the latest step first."""
    return [
        f"{one_line(trial.proposal.change, 2000)}: {_trial_outcome(trial, memory.rules.in_force)}"
        for step in reversed(memory.actions.steps)
        # Refusals that cost no training go first, as the model can mend them.
        for trial in sorted(step.outcome.trials, key=lambda trial: trial.tried is not None)
        if trial.proposal.reviews is None
    ]


def _trial_outcome(trial: Trial, in_force: Tree) -> str:
    """What became of a proposal, in a few words for the model, such as "KEPT (z 3.1)"."""
    if (effect := trial.confirmed or trial.tried) is None:
        return f"refused, as {one_line(trial.why, 200)}"
    fate = "KEPT" if trial.kept else "did not pay"
    if trial.outranked:
        fate = "now in force" if is_carried_out(trial, in_force) else "promising, worth proposing again"
    return f"{fate} (z {effect.z:.1f})"


def _confidence_lines(sample: Sequence[ConfidenceEntry]) -> list[str]:
    """Lines of a prompt: the sample's statistics for each rule, and then its 100 least trusted pairs."""

    def cause(entry: ConfidenceEntry) -> str:
        return "Reviewed" if entry.reason.startswith("Reviewed") else entry.reason.partition(":")[0]

    lines = []
    for name, group in groupby(sorted(sample, key=cause), cause):
        scores, losses = np.array([(entry.confidence, entry.loss) for entry in group]).T
        lines.append(
            f"{name}: {len(scores)} of {len(sample)} pairs, {(scores < NOISY_BELOW).sum()} noisy, "
            f"mean score {scores.mean() * TOP_SCORE:.1f} of {TOP_SCORE}, mean loss {losses.mean():.2f}"
        )
    for entry in sorted(sample, key=lambda entry: entry.confidence)[:100]:
        lines.append(f"A pair with losses {format_losses(entry.history)}: {one_line(entry.reason, 100)}")
    return lines
