"""The paper's use of a language model: it plans each action, writes the hierarchy of rules, and reviews."""

from collections.abc import Sequence
from dataclasses import replace

from ruleagent.agent.memory import Action, Discovery, Memory, Plan, Proposal, View
from ruleagent.agent.planning import PURPOSES, open_actions
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import HaltError, ReasonerContext, SearchOpener
from ruleagent.agent.reasoners.llm import prompting as prompt_lines
from ruleagent.agent.reasoners.llm.client import Question
from ruleagent.agent.reasoners.llm.edits import Words, proposals_from, with_words
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section
from ruleagent.agent.reasoners.llm.reasoner import LlmReasoner
from ruleagent.agent.reasoners.llm.replies import Planning, RuleReflection
from ruleagent.agent.tools.profiling import signal_lines
from ruleagent.learning.learner import Learner
from ruleagent.rules.reviews import Review
from ruleagent.rules.schema import paths

_NEW_RULES_AT_ONCE = 3


class PaperReasoner(LlmReasoner):
    """Where the model's reply is unusable even after a repair, the built-in reasoner takes the step."""

    name = "llm"

    def __init__(self, context: ReasonerContext) -> None:
        super().__init__(context)
        self._words: Words = {}

    def plan(self, profile: Profile, memory: Memory) -> Plan | None:
        if not (options := open_actions(memory, reviewing=self._queue.size > 0)):
            return None
        if Action.TRAINING in options and not self._client.calls_left:
            # What has been paid for is still tried.
            options = [Action.TRAINING]
        if len(options) == 1:
            view = View(options[0], "No other action could change anything, so the model was not asked.")
            return Plan(view, view, view, view)
        waiting = f"{len(memory.rules.pending)} proposal(s) wait to be tried."
        if memory.confidence.scored_under != memory.rules.in_force:
            waiting += " The confidence scores come from other rules than these."
        prompt = Prompt(
            "planning",
            {"options": "\n".join(f"{each}: {PURPOSES[each]}" for each in options), "pending": waiting},
            {
                "rules": Section(self._rule_lines(memory).splitlines(), 0.4),
                "steps": Section(prompt_lines.step_lines(memory), 0.4),
                "confidence": Section(self._confidence_lines(memory), 0.2),
            },
        )

        def check(reply: Planning) -> str | None:
            views = (reply.confidence, reply.rules, reply.history)
            known = reply.decision.action in options and all(view.action in PURPOSES for view in views)
            return None if known else f"each action must be one of {', '.join(options)}"

        self._reporter.tell("doing", f"Asking {self._model} for the next action")
        [reply] = self._client.ask(
            [Question(self._system(profile), prompt, Planning, {"action": options}, check)]
        )
        if isinstance(reply, str):
            self._fallbacks.append(f"planning: {reply}")
            return super().plan(profile, memory)
        opinions = (reply.confidence, reply.rules, reply.history, reply.decision)
        return Plan(*(View(Action(opinion.action), opinion.reason) for opinion in opinions))

    def propose(self, profile: Profile, memory: Memory, learner: Learner) -> list[Proposal] | None:
        prompt = Prompt(
            "rule_reflection",
            {"rules": self._rule_lines(memory), "most_new": str(_NEW_RULES_AT_ONCE)},
            {
                "trials": Section(prompt_lines.trial_lines(memory), 0.35),
                "catalogue": Section(signal_lines(learner.matcher.signals, profile, with_losses=True), 0.3),
                "candidates": Section(prompt_lines.candidate_lines(learner, profile), 0.2),
                "confidence": Section(self._confidence_lines(memory), 0.15),
            },
        )
        in_force = [path[-1].id for path in paths(memory.rules.in_force)]
        most = len(in_force) + _NEW_RULES_AT_ONCE
        ids = list(dict.fromkeys([*in_force, *map(str, range(1, most + 1))]))
        choices: dict[str, Sequence[object]] = {"id": ids, "parent": ["none", *ids], "weight": (0, 1)}
        question = Question(self._system(profile), prompt, RuleReflection, choices, most_items=most)
        [reply] = self._client.ask([question])
        if isinstance(reply, str):
            self._fallbacks.append(f"rule reflection: {reply}")
            return super().propose(profile, memory, learner) or []
        proposals, words = proposals_from(reply.rules, self.name, profile, memory.rules, learner.matcher)
        self._words |= words
        return proposals

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        if not self._client.calls_left and not memory.rules.pending:
            raise HaltError("call_budget")
        return super().review(profile, memory)

    def explore(self, found: Discovery, open_search: SearchOpener, deadline: float) -> Discovery:
        return replace(found, rules=with_words(found.rules, self._words))

    def _rule_lines(self, memory: Memory) -> str:
        return prompt_lines.rule_lines(with_words(memory.rules.in_force, self._words))

    def _confidence_lines(self, memory: Memory) -> list[str]:
        return list(prompt_lines.confidence_lines(memory.confidence.sample(self._key(memory))))
