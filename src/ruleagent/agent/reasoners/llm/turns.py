"""A model's reply with the answers to it, which can be written as native tool messages or as JSON."""

import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ruleagent.agent.reasoners.llm.completion import Completion
from ruleagent.agent.reasoners.llm.prompting import count_tokens, fill
from ruleagent.agent.reasoners.llm.replies import without_thoughts
from ruleagent.agent.reasoners.llm.request import TEXT_KEYS, Message
from ruleagent.agent.reasoners.llm.tool_calls import ToolCall, arguments_from, as_json_reply, calls_in_text
from ruleagent.core.lines import one_line

# Gives its text within so many tokens.
Text = Callable[[int], str]

BROKEN_ARGUMENTS = "its arguments are not a JSON object"
_MOST_CALLS = 8
_LONGEST_THOUGHT = 300
_CUT_THINKING_TOKENS = 50


@dataclass(frozen=True)
class Attempt:
    """One call in a reply."""

    call: ToolCall
    # As it goes back to the endpoint in `tool_calls`.
    native: dict[str, Any]
    # False if the arguments were broken, in which case the call has none.
    readable: bool = True


@dataclass(frozen=True)
class Turn:
    thought: str
    attempts: Sequence[Attempt] = ()
    thinking: dict[str, Any] = field(default_factory=dict)
    # Why the reply was of no use, if so. That is then its answer.
    problem: str | None = None
    # One for each readable call: the way to write its result, and what was written.
    sources: Sequence[Text] = ()
    results: Sequence[str] = ()

    @property
    def calls(self) -> list[ToolCall]:
        return [attempt.call for attempt in self.attempts if attempt.readable]

    def answered(self, sources: Sequence[Text], tokens: int) -> "Turn":
        """The results share these tokens, and what one leaves goes to the next."""
        results = []
        for index, source in enumerate(sources):
            share = tokens // (len(sources) - index)
            results.append(_clipped(source(share), share))
            tokens -= count_tokens(results[-1])
        return replace(self, sources=sources, results=results)

    def squeezed(self, tokens: int) -> "Turn":
        """With results in these tokens, and next to none of its thinking."""
        thinking = {
            key: _clipped(str(value), _CUT_THINKING_TOKENS) if key in TEXT_KEYS else value
            for key, value in self.thinking.items()
        }
        return replace(self, thinking=thinking).answered(self.sources, tokens)

    def messages(self, native: bool) -> list[Message]:
        if not self.attempts:
            return [
                {"role": "assistant", "content": self.thought or "..."},
                {"role": "user", "content": _repair(str(self.problem), native)},
            ]
        answers = list(zip(self.attempts, self._answers(native), strict=True))
        if native:
            calls = [attempt.native for attempt in self.attempts]
            return [
                {"role": "assistant", "content": self.thought or None, "tool_calls": calls, **self.thinking},
                *(
                    {"role": "tool", "tool_call_id": each.native["id"], "content": text}
                    for each, text in answers
                ),
            ]
        replies = [
            as_json_reply("" if n else self.thought, each.call) for n, each in enumerate(self.attempts)
        ]
        results = [f"Result of {one_line(each.call.name, 60)}:\n{text}" for each, text in answers]
        return [
            {"role": "assistant", "content": "\n".join(replies)},
            {"role": "user", "content": "\n\n".join(results)},
        ]

    def _answers(self, native: bool) -> list[str]:
        if self.problem is not None:
            return [_repair(self.problem, native)] * len(self.attempts)
        results = iter(self.results)
        return [next(results) if each.readable else f"Not run: {BROKEN_ARGUMENTS}." for each in self.attempts]


def turn_from(completion: Completion, number: int) -> Turn:
    """`number` tells this turn from the others, in the ids that have to be made up."""
    thought, sent = without_thoughts(completion.content), completion.tool_calls
    if not sent:
        stated, calls = calls_in_text(completion.content)
        thought = (stated or thought.partition("{")[0]) if calls else thought
        sent = [
            {"type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
            for call in calls
        ]
    attempts: list[Attempt] = []
    for native in sent[:_MOST_CALLS]:
        if not native.get("id") or any(native["id"] == earlier.native["id"] for earlier in attempts):
            # Mistral's templates take nine letters or digits, and nothing else.
            native = native | {"id": f"c{number:07d}{len(attempts)}"}
        attempts.append(_attempt(native))
    return Turn(one_line(thought, _LONGEST_THOUGHT), attempts, completion.thinking)


def _attempt(native: dict[str, Any]) -> Attempt:
    name, text = native["function"]["name"], native["function"]["arguments"]
    arguments = arguments_from(text)
    if not _is_strict_object(text):
        # Servers parse the calls that come back to them, and refuse the whole request over a broken one.
        native = native | {"function": {"name": name, "arguments": json.dumps(arguments or {})}}
    return Attempt(ToolCall(name, arguments or {}), native, readable=arguments is not None)


def _is_strict_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _repair(problem: str, native: bool) -> str:
    return fill("tool_repair" if native else "repair", problem=problem)


def _clipped(text: str, tokens: int) -> str:
    if count_tokens(text) <= tokens:
        return text
    fitting = bisect_right(range(len(text)), tokens, key=lambda end: count_tokens(text[:end] + "..."))
    return text[: max(fitting - 1, 0)] + "..."
