"""The default use of a language model: after the built-in search, it goes on with the tools."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from ruleagent.agent.memory import Action, ConfidenceEntry, Discovery, Memory, Plan, ReasonerUsage, View
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import ReasonerContext, SearchOpener
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.reasoners.llm import prompting as prompt_lines
from ruleagent.agent.reasoners.llm.client import Client, Question, starting_context
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section, count_tokens, fill
from ruleagent.agent.reasoners.llm.replies import ConfidenceReflection
from ruleagent.agent.reasoners.llm.tool_loop import drive
from ruleagent.agent.tools.toolbox import GUIDE
from ruleagent.agent.tools.view import withheld_and_noted
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import PAPER_REVIEW
from ruleagent.rules.reviews import Review
from ruleagent.rules.schema import conditions_in

# MERGED Confidence reflection by the model: which pairs it is shown, in what batches, and what that costs.

# What one pair takes of the context, in the prompt and the reply, with its share of the rest.
_TOKENS_PER_PAIR = 256
_LARGEST_BATCH = 64


class ReviewQueue:
    """The least certain pairs first. None comes up twice, unless all are reviewed each time."""

    def __init__(self, wanted: int | Literal["all"], pairs: int) -> None:
        self._repeats = wanted == "all"
        self.size = pairs if wanted == "all" else min(wanted, pairs)
        self._shown = np.zeros(pairs, bool)

    def calls(self, context: int) -> int:
        return math.ceil(self.size / _batch_size(context))

    def next_batches(self, memory: Memory, context: int) -> list[list[ConfidenceEntry]]:
        order = memory.confidence.least_certain_first()
        chosen = order if self._repeats else order[~self._shown[order]][: self.size]
        self._shown[chosen] = True
        entries, size = memory.confidence.entries(chosen), _batch_size(context)
        return [entries[start : start + size] for start in range(0, len(entries), size)]


def _batch_size(context: int) -> int:
    return min(max(context // _TOKENS_PER_PAIR, 1), _LARGEST_BATCH)


def question_on(
    batch: Sequence[ConfidenceEntry], system: str, rules: str, typical: str
) -> Question[ConfidenceReflection]:
    """Pairs go by their place in the batch, never by ID."""
    numbers = range(1, len(batch) + 1)

    def check(reply: ConfidenceReflection) -> str | None:
        scored = {review.pair for review in reply.reviews}
        return None if scored and scored <= set(numbers) else f"it must score the pairs 1 to {len(batch)}"

    prompt = Prompt(
        "confidence_reflection",
        {"pairs": prompt_lines.pair_lines(batch), "typical": typical},
        {"rules": Section(rules.splitlines(), 1)},
    )
    return Question(system, prompt, ConfidenceReflection, check=check)


DEFAULT_CALLS = 60
# A review of more than the paper preset's number of pairs raises the default budget by this many of itself.
_LARGE_REVIEWS = 3
_ABOUT_SHARE_OF_CONTEXT = 8


class LlmReasoner(BuiltinReasoner):
    """It plans as the built-in reasoner does, and reviews pairs only if asked to."""

    def __init__(self, context: ReasonerContext) -> None:
        settings = self._settings = context.settings
        self._reporter, self._model = context.reporter, str(settings.llm)
        self._withheld = withheld_and_noted(context.train_and_valid, settings, context.reporter)
        self._about = f"The log's owner says: {one_line(settings.about, 10**6)}" if settings.about else ""
        wanted = settings.review if settings.review is not None else PAPER_REVIEW if settings.preset else 0
        self._queue = ReviewQueue(wanted, context.training_pairs)
        self.shown_losses = bool(settings.preset or self._queue.size)
        if count_tokens(self._about) > starting_context(settings) // _ABOUT_SHARE_OF_CONTEXT:
            raise InputError("--about would crowd the prompts. Shorten it, or raise --llm-context.")
        self._client = Client(settings, self._call_budget(), context.reporter)
        self._fallbacks: list[str] = []

    def _call_budget(self) -> int:
        settings, calls = self._settings, self._queue.calls(starting_context(self._settings))
        if self._queue.size <= PAPER_REVIEW:
            return settings.max_llm_calls or DEFAULT_CALLS
        budget = settings.max_llm_calls or DEFAULT_CALLS + _LARGE_REVIEWS * calls
        cost = f"Reviewing {self._queue.size:,} pairs takes {calls:,} calls at each confidence reflection"
        if calls + 2 > budget:
            raise InputError(f"{cost}, but --max-llm-calls is {budget:,}. Raise it, or lower --review.")
        self._reporter.note(f"{cost}. The run makes at most {budget:,} calls.")
        return budget

    def connect(self, run: object) -> None:
        """`run` is whatever tells this run from another, as JSON."""
        self._reporter.tell("doing", f"Checking {self._model}")
        self._client.greet(run)

    def close(self) -> None:
        self._client.close()

    def plan(self, profile: Profile, memory: Memory) -> Plan | None:
        """Reviews that were asked for do not wait for the rules to change."""
        plan, done = super().plan(profile, memory), {step.action for step in memory.actions.steps}
        if (
            plan
            and self._queue.size
            and not memory.rules.pending
            and Action.CONFIDENCE_REFLECTION not in done
        ):
            return replace(
                plan, decision=View(Action.CONFIDENCE_REFLECTION, "No pair has been reviewed yet.")
            )
        return plan

    def explore(self, found: Discovery, open_search: SearchOpener, deadline: float) -> Discovery:
        if found.stopped_by in ("time_budget", "endpoint_failed"):
            return replace(found, reasoner="llm")
        search = open_search(replace(found, reasoner="llm"), self._withheld)
        system = fill("tools", guide=GUIDE, about=self._about)
        stopped_by = drive(search, self._client, system, self._reporter, deadline)
        return replace(search.discovery, stopped_by=stopped_by, usage=self.usage())

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        client, profile, in_force = self._client, self._as_shown(profile), memory.rules.in_force
        if not self._queue.size:
            return []
        if self._queue.calls(client.context) > client.calls_left:
            self._reporter.note("Too few calls were left for a review, so it was passed over.")
            return []
        batches = self._queue.next_batches(memory, client.context)
        if not all(map(profile.allows, conditions_in(in_force))):
            # A reason holds the values that a rule tested.
            batches, in_force = [[replace(each, reason="withheld") for each in own] for own in batches], ()
        typical = prompt_lines.typical_losses(memory.confidence.sample(self._key(memory)))
        system, rules = self._system(profile), prompt_lines.rule_lines(in_force)
        replies = client.ask([question_on(batch, system, rules, typical) for batch in batches])
        if problems := [reply for reply in replies if isinstance(reply, str)]:
            self._fallbacks.append(f"review of {len(problems)} batch(es) of {len(batches)}: {problems[0]}")
        return [
            Review(batch[number - 1].user, batch[number - 1].item, scored.score, scored.reason, self._model)
            for batch, reply in zip(batches, replies, strict=True)
            if not isinstance(reply, str)
            for number, scored in {scored.pair: scored for scored in reply.reviews}.items()
        ]

    def take_fallbacks(self) -> tuple[str, ...]:
        fallbacks, self._fallbacks = tuple(self._fallbacks), []
        return fallbacks

    def usage(self) -> ReasonerUsage:
        return ReasonerUsage(self._client.usage(), tuple(self._client.exchanges))

    def _as_shown(self, profile: Profile) -> Profile:
        return profile.without(self._withheld)

    def _system(self, profile: Profile) -> str:
        return fill("profile", task=str(self._as_shown(profile)), about=self._about)

    def _key(self, memory: Memory) -> int:
        return stream(self._settings.seed, "sample", len(memory.actions.steps))
