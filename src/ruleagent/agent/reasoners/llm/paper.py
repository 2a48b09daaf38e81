"""The paper's use of a language model: it plans each action, writes the hierarchy of rules, and reviews."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, groupby

import numpy as np

from ruleagent.agent.memory import Action, ConfidenceEntry, Memory, Plan, Proposal, Trial, View
from ruleagent.agent.planning import open_actions
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.client import Question
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section
from ruleagent.agent.reasoners.llm.reasoner import LlmReasoner, format_losses, rule_lines
from ruleagent.agent.reasoners.llm.replies import ListedChange, Planning, RuleReflection
from ruleagent.agent.tools.arguments import Change, TryRules
from ruleagent.agent.tools.profiling import signal_lines
from ruleagent.agent.tools.rule_changes import Drafter, read_changes
from ruleagent.agent.tools.session import Session
from ruleagent.agent.tools.view import LogView
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.learning.learner import Learner
from ruleagent.learning.shadows import ShadowCriterion
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.reviews import TOP_SCORE, Review
from ruleagent.rules.schema import conditions_in, paths

_PURPOSES = {
    Action.RULE_REFLECTION: "rethink the rules, and propose changes",
    Action.TRAINING: "try the waiting proposals by training on them",
    Action.EVALUATION: "keep the best tried proposal, if it pays",
    Action.CONFIDENCE_REFLECTION: "score the pairs again from the rules and the latest losses",
}
# Each is trained alone, and a round keeps only one. A model that writes more has at most 8 read.
_CHANGES_AT_ONCE, _MOST_CHANGES = 3, 8
_NEW = "new"


class PaperReasoner(LlmReasoner):
    """Has a language model plan, write rules and review. The built-in reasoner stands in for a bad reply."""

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
            "rules": Section(rule_lines(memory.rules.in_force), share=0.4),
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
        rules = "\n".join(rule_lines(memory.rules.in_force))
        prompt = Prompt("rule_reflection", {"rules": rules, "most": str(_CHANGES_AT_ONCE)}, sections)
        ids = [_NEW, *(path[-1].id for path in paths(memory.rules.in_force))]
        system = self._system_prompt(profile)
        [reply] = self.client.ask(
            [Question(system, prompt, RuleReflection, {"id": ids}, most_items=_CHANGES_AT_ONCE)]
        )
        if isinstance(reply, str):
            memory.actions.fallbacks.append(f"rule reflection: {reply}")
            return super().propose(profile, memory, learner) or []
        view = LogView(learner.matcher, profile.ignoring_columns(self._withheld), shows_rows=False)
        return [_unless_tried(proposal, memory) for proposal in self._proposals_from(reply, view, learner)]

    def _proposals_from(self, reply: RuleReflection, view: LogView, learner: Learner) -> Iterator[Proposal]:
        """Yields each change of a reply alone and then all at once, so that a bad one sinks no good one."""
        in_force = learner.trials.in_force
        assessors = cache(lambda rules: learner.assessor(in_force.with_rules(rules)))
        # As in the paper, every proposal is trained. So none has to beat shuffled copies first.
        drafter, usable = Drafter(view, in_force, assessors, ShadowCriterion(shadows=0)), list[TryRules]()

        def proposals(call: TryRules) -> list[Proposal]:
            try:
                changes = read_changes(call, in_force.rules, view, (f"new-{n}" for n in count(1)))
            except InputError as error:
                named = "; ".join(own.when or f"rule {own.id}" for own in call.rules) or "a retirement"
                return [Proposal((), one_line(named, 120), flaw=error.message, by=self.name)]
            draft = drafter.draft(changes, call.retire)
            usable.extend([call] * bool(draft.changes))
            return replace(draft, tree=renumbered(draft.tree)).proposals(in_force, self.name)

        for change in reply.rules[:_MOST_CHANGES]:
            yield from proposals(TryRules(rules=(_as_change(change),)))
        for rule_id in reply.retire[:_MOST_CHANGES]:
            yield from proposals(TryRules(retire=(rule_id,)))
        if len(usable) > 1:
            rules = tuple(change for call in usable for change in call.rules)
            yield from proposals(
                TryRules(rules=rules, retire=tuple(n for call in usable for n in call.retire))
            )

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        """Has the model score pairs. It ends the search if no call is left and no proposal is waiting."""
        if not self.client.calls_left and not memory.rules.pending:
            raise HaltError("call_budget")
        return super().review(profile, memory)

    def lead(self, session: Session) -> None:
        """The paper's agent has no tools. It works within the loop."""


def _as_change(listed: ListedChange) -> Change:
    """A listed rule as `try_rules` takes it. The paper's rules only remove pairs."""
    blank = {name for name in ("id", "parent") if getattr(listed, name).casefold() in (_NEW, "none")}
    return Change.model_validate(listed.model_dump(exclude=blank) | {"weight": 0 if listed.when else None})


def _unless_tried(proposal: Proposal, memory: Memory) -> Proposal:
    """Refuses a change that has failed before, as a second trial would only be a second chance at luck."""
    failed = (trial for trial in memory.rules.trials if trial.tried and not trial.outranked)
    if (proposal.change, memory.rules.in_force) in [(own.proposal.change, own.against) for own in failed]:
        return replace(proposal, flaw="it has been tried, and did not pay")
    return proposal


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
        new, old, now = (set(conditions_in(own)) for own in (trial.proposal.rules, trial.against, in_force))
        is_done = new - old <= now and not (old - new) & now
        fate = "now in force" if is_done else "promising, worth proposing again"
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
