"""The default use of a language model: it audits the log, and goes on from the learner with the tools."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ruleagent.agent.memory import (
    Action,
    ConfidenceEntry,
    Memory,
    Plan,
    ReasonerUsage,
    Stop,
    View,
)
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import HaltError, ReasonerContext
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.reasoners.llm.client import Client, Question, starting_context
from ruleagent.agent.reasoners.llm.conversation import Conversation, ToolCall
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section, count_tokens, fill
from ruleagent.agent.reasoners.llm.replies import ConfidenceReflection
from ruleagent.agent.tools.arguments import Commit, tool_names
from ruleagent.agent.tools.search import SearchTally, ToolSearch
from ruleagent.agent.tools.session import Result, Session
from ruleagent.agent.tools.toolbox import GUIDE, Toolbox
from ruleagent.agent.tools.view import withhold_private_columns
from ruleagent.core.arrays import Floats
from ruleagent.core.errors import InputError, Message, Private, one_line
from ruleagent.core.random_streams import stream_key
from ruleagent.core.settings import PAPER_REVIEW_PAIRS
from ruleagent.rules.editing import Tree
from ruleagent.rules.reviews import TOP_SCORE, Review
from ruleagent.rules.schema import conditions_in, paths

# The default budget of calls. With a review larger than the preset's, it also covers so many reviews.
_DEFAULT_CALLS, _LARGE_REVIEWS = 60, 3
# What one pair takes of the context, in the prompt and the reply, with its share of the rest.
_TOKENS_PER_PAIR = 256
# The scores of more pairs than this could outgrow the longest reply.
_LARGEST_BATCH = 64
# Turns in a row that bring nothing: no usable call, or only errors and repeats.
_MOST_IDLE_TURNS = 4
_ROOMY_CONTEXT = 16_000
_AFTER_AUDIT = "That was the result of audit. Drop any rows that are no real choice, and then call describe."
_AFTER_DESCRIBE = (
    "That was the result of describe. Go on from the hints, with a tool call and no other words."
)
_REPEATED = "You have made this very call before, and the answer is the same. Follow a hint, or finish."


class LlmReasoner(BuiltinReasoner):
    """Lets a language model call the tools, and runs the built-in search for it. It can review pairs."""

    name = "llm"

    def __init__(self, context: ReasonerContext) -> None:
        settings = self._settings = context.settings
        self._reporter, self._model = context.reporter, str(settings.llm)
        self._withheld = withhold_private_columns(context.train_and_valid, settings, context.reporter)
        self._about = f"The log's owner says: {one_line(settings.about, 10**6)}" if settings.about else ""
        wanted = (
            settings.review if settings.review is not None else PAPER_REVIEW_PAIRS if settings.preset else 0
        )
        pairs, tokens = context.training_pairs, starting_context(settings)
        # How many pairs each confidence reflection reviews, and which have had their turn.
        self._review_size = pairs if wanted == "all" else min(wanted, pairs)
        self._reviewed = np.zeros(pairs, bool)
        self.shown_losses = bool(settings.preset or self._review_size)
        if count_tokens(self._about) > tokens // 8:
            raise InputError("--about would crowd the prompts. Shorten it, or raise --llm-context.")
        self.client = Client(settings, self._call_budget(tokens), context.reporter)

    def plan(self, profile: Profile, memory: Memory) -> Plan | None:
        """Plans as the built-in reasoner does, but a first review does not wait for the rules to change."""
        plan, done = super().plan(profile, memory), {step.action for step in memory.actions.steps}
        is_due = self._review_size and Action.CONFIDENCE_REFLECTION not in done
        if plan and is_due and not memory.rules.pending:
            review = View(Action.CONFIDENCE_REFLECTION, "No pair has been reviewed yet.")
            return replace(plan, decision=review)
        return plan

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        """Has the model score the least certain pairs, in batches. Only `--review all` repeats a pair."""
        if not self._review_size:
            return []
        size, in_force = _batch_size(self.client.context), memory.rules.in_force
        if math.ceil(self._review_size / size) > self.client.calls_left:
            self._reporter.note("Too few calls were left for a review, so it was passed over.")
            return []
        chosen = memory.confidence.least_certain_first()
        if len(chosen) != len(self._reviewed):
            # The model's drop rules have taken some pairs.
            self._reviewed = np.zeros(len(chosen), bool)
        if self._settings.review != "all":
            chosen = chosen[~self._reviewed[chosen]][: self._review_size]
        self._reviewed[chosen] = True
        entries = memory.confidence.entries(chosen)
        if not all(map(profile.ignoring_columns(self._withheld).allows, conditions_in(in_force))):
            # A reason holds the values that a rule tested.
            entries, in_force = [replace(entry, reason="withheld") for entry in entries], ()
        batches = [entries[start : start + size] for start in range(0, len(entries), size)]
        histories = [entry.history for entry in self._sample(memory)]
        median, high = (format_losses(np.percentile(histories, rank, axis=0)) for rank in (50, 95))
        system, typical = self._system_prompt(profile), f"median loss {median}\n95th percentile {high}"
        replies = self.client.ask([_review_question(batch, system, in_force, typical) for batch in batches])
        if problems := [reply for reply in replies if isinstance(reply, str)]:
            failed = f"review of {len(problems)} batch(es) of {len(batches)}"
            memory.actions.fallbacks.append(f"{failed}: {problems[0]}")
        return [
            Review(batch[number - 1].user, batch[number - 1].item, scored.score, scored.reason, self._model)
            for batch, reply in zip(batches, replies, strict=True)
            if not isinstance(reply, str)
            for number, scored in {scored.pair: scored for scored in reply.reviews}.items()
        ]

    def lead(self, session: Session) -> Stop | None:
        """Lets the model audit the log and then edit the rules. It commits any trial that was left open."""
        search = ToolSearch(session, self._withheld, self.name, SearchTally())
        toolbox = Toolbox(search)
        try:
            stopped_by = self._call_tools(session, search, toolbox)
        except HaltError as halt:
            stopped_by = halt.cause
        for trial in search.uncommitted() if toolbox.is_open else ():
            with suppress(InputError):
                search.commit(Commit(trial=trial), "It had passed, and the model had left it open.")
        search.close()
        return stopped_by

    def usage(self) -> ReasonerUsage:
        return ReasonerUsage(self.client.usage(), tuple(self.client.exchanges))

    def _call_tools(self, session: Session, search: ToolSearch, toolbox: Toolbox) -> Stop:
        """Takes the model's turns until it finishes, gets stuck or runs out of time, and returns which."""
        answered, idle = set[str](), 0
        has_work = self._settings.show_rows or any(
            own["when"] and not own["dropped"] for own in session.findings
        )

        def with_calls_left(result: Result) -> Result:
            left = {"replies_left": self.client.calls_left}
            return result | {"budget": result["budget"] | left} if "budget" in result else result

        def run_tool(call: ToolCall, thought: str) -> Result:
            identity = json.dumps([call.name, call.arguments, search.state_for(call.name)], sort_keys=True)
            if call.flaw:
                return {"error": call.flaw}
            if identity in answered:
                return {"error": _REPEATED, "hints": search.describe()["hints"]}
            try:
                result = toolbox.call(call.name, call.arguments, thought)
            except InputError as error:
                return {"error": error.message}
            answered.add(identity)
            return with_calls_left(result)

        def opening() -> Result:
            if has_work and not session.is_learned:
                return search.rows.audit() | {"next": _AFTER_AUDIT}
            return with_calls_left(search.describe()) | {"next": _AFTER_DESCRIBE}

        tools = [name for name in tool_names(self._settings.show_rows) if name != "open_log"]
        chat = Conversation(
            self.client, fill("tools", guide=GUIDE, about=self._about), opening, run_tool, tools
        )
        while toolbox.is_open and idle < _MOST_IDLE_TURNS:
            if session.deadline - time.monotonic() < (self._settings.max_seconds or 0) / 2:
                # A slow model must not spend the learner's time on the audit.
                session.agent()
            if time.monotonic() > session.deadline:
                return "time_budget"
            self._reporter.tell("doing", f"Asking the model: call {len(self.client.exchanges) + 1}")
            if (turn := chat.take_turn()).problem:
                self._reporter.note(
                    Message("A reply of the model could not be used: ", Private(turn.problem), ".")
                )
            elif not turn.calls:
                return "model_finished"
            if self.client.context < _ROOMY_CONTEXT and any("signals" in result for result in turn.results):
                # As a result, `describe` would be cut to a few lines. As the opening, it has half the room.
                chat.reopen()
            idle = idle + 1 if all("error" in result for result in turn.results) else 0
        return "model_stuck" if toolbox.is_open else "model_finished"

    def _call_budget(self, context: int) -> int:
        """The most calls that the run may make. Raises `InputError` if a large review needs more."""
        given, calls = self._settings.max_llm_calls, math.ceil(self._review_size / _batch_size(context))
        if self._review_size <= PAPER_REVIEW_PAIRS:
            return given or _DEFAULT_CALLS
        budget = given or _DEFAULT_CALLS + _LARGE_REVIEWS * calls
        cost = f"Reviewing {self._review_size:,} pairs takes {calls:,} calls at each confidence reflection"
        if calls + 2 > budget:
            raise InputError(f"{cost}, but --max-llm-calls is {budget:,}. Raise it, or lower --review.")
        self._reporter.note(f"{cost}. The run makes at most {budget:,} calls.")
        return budget

    def _system_prompt(self, profile: Profile) -> str:
        return fill("profile", task=str(profile.ignoring_columns(self._withheld)), about=self._about)

    def _sample(self, memory: Memory) -> list[ConfidenceEntry]:
        """A random sample of confidence memory, drawn afresh at each step."""
        return memory.confidence.sample(stream_key(self._settings.seed, "sample", len(memory.actions.steps)))


def rule_lines(rules: Tree) -> list[str]:
    """A line of a prompt for each rule: its id, parent, condition, weight and label."""
    return [
        f'id {rule.id}, parent "{above[-1].id if above else "none"}", when "{rule.when or ""}", '
        f"weight {1 if rule.weight is None else rule.weight:g}: {rule.label}"
        if rule.by is None
        else f"id {rule.id}, a curve on {rule.by}"
        for *above, rule in paths(rules)
    ] or ["(none)"]


def format_losses(history: Floats) -> str:
    """A pair's loss history for a prompt, averaged down to at most six numbers."""
    return " ".join(f"{span.mean():.2f}" for span in np.array_split(history, min(6, len(history))))


def _batch_size(context: int) -> int:
    """How many pairs one call can review in a context of so many tokens."""
    return min(max(context // _TOKENS_PER_PAIR, 1), _LARGEST_BATCH)


def _review_question(
    batch: Sequence[ConfidenceEntry], system: str, rules: Tree, typical_losses: str
) -> Question[ConfidenceReflection]:
    """Asks for a score for each pair of the batch. Pairs go by their place in it, never by ID."""

    def check(reply: ConfidenceReflection) -> str | None:
        is_valid = reply.reviews and all(1 <= review.pair <= len(batch) for review in reply.reviews)
        return None if is_valid else f"it must score the pairs 1 to {len(batch)}"

    pairs = "\n".join(
        f"{number} | {format_losses(entry.history)} | {entry.loss:.2f} | {entry.confidence * TOP_SCORE:.2f} "
        f"| {one_line(entry.reason, 100)}"
        for number, entry in enumerate(batch, 1)
    )
    sections = {"rules": Section(rule_lines(rules), share=1)}
    prompt = Prompt("confidence_reflection", {"pairs": pairs, "typical": typical_losses}, sections)
    return Question(system, prompt, ConfidenceReflection, check=check)
