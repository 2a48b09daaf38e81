"""A conversation in which the model calls tools: natively where the endpoint can, and else as JSON."""

import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ruleagent.agent.reasoners.llm.client import DOES_NOT_FIT, LONGEST_REPLY, Client, Fetched
from ruleagent.agent.reasoners.llm.endpoint import TEXT_KEYS, Completion, Message, Request
from ruleagent.agent.reasoners.llm.prompting import count_tokens, fill
from ruleagent.agent.reasoners.llm.replies import mended, objects_in, without_thoughts
from ruleagent.core.errors import one_line

# MERGED How tools are described to a model, and how its calls are read: natively, or as JSON in its text.

_NAME_KEYS = ("tool", "name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    # An inlined JSON schema, which requires only the keys that a call cannot do without.
    parameters: dict[str, Any]
    # A leaner one for JSON replies, which requires every key and allows no others.
    plain_parameters: dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def native_specs(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters},
        }
        for tool in tools
    ]


def described(tools: Sequence[Tool]) -> str:
    """For the system's text, with the form of a reply."""
    lines = [f"- {tool.name} {_sketch(tool.plain_parameters)}: {tool.description}" for tool in tools]
    return fill("json_tools", tools="\n".join(lines))


def _sketch(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        shape = "|".join(map(str, schema["enum"]))
    elif "anyOf" in schema:
        shape = "|".join(map(_sketch, schema["anyOf"]))
    elif "items" in schema:
        shape = f"[{_sketch(schema['items'])}]"
    elif schema.get("type") == "object":
        keys = [f"{key}: {_sketch(inner)}" for key, inner in schema.get("properties", {}).items()]
        shape = "{" + ", ".join(keys) + "}"
    else:
        types = schema.get("type", "any")
        shape = "|".join(types) if isinstance(types, list) else types
    return f"{shape} ({schema['description']})" if "description" in schema else shape


def reply_schema(tools: Sequence[Tool]) -> dict[str, Any]:
    calls = [
        _strict_object(tool={"type": "string", "enum": [tool.name]}, arguments=tool.plain_parameters)
        for tool in tools
    ]
    return _strict_object(thought={"type": "string"}, call={"anyOf": calls})


def _strict_object(**properties: dict[str, Any]) -> dict[str, Any]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def as_json_reply(thought: str, call: ToolCall) -> str:
    reply = {"thought": thought, "call": {"tool": call.name, "arguments": call.arguments}}
    return json.dumps(reply, ensure_ascii=False)


def arguments_from(given: object) -> dict[str, Any] | None:
    """None unless they are an object, or JSON text for one. Some models encode that twice."""
    try:
        while isinstance(given, str):
            given = mended(json.loads(given.strip() or "{}", strict=False))
    except (ValueError, RecursionError):
        return None
    if given is None:
        return {}
    return given if isinstance(given, dict) else None


def calls_in_text(content: str) -> tuple[str, list[ToolCall]]:
    """The thought, and the calls: in the form that was asked for, or in one that models are trained on."""
    thought, calls = "", []
    for found in filter(None, objects_in(content)):
        thought = thought or str(found.get("thought") or "")
        inner = found.get("call") or found.get("function") or found
        calls += [
            call for each in (inner if isinstance(inner, list) else [inner]) if (call := _call_in(each))
        ]
    return thought, calls


def _call_in(found: object) -> ToolCall | None:
    if not isinstance(found, dict):
        return None
    name_key = next((key for key in _NAME_KEYS if isinstance(found.get(key), str)), None)
    beside_name = {key: value for key, value in found.items() if key not in (name_key, "thought")}
    arguments = arguments_from(next((found[key] for key in _ARGUMENT_KEYS if key in found), beside_name))
    return None if name_key is None or arguments is None else ToolCall(found[name_key], arguments)


# MERGED A model's reply with the answers to it, which can be written as native tool messages or as JSON.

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


__all__ = ["Conversation", "Text", "Tool", "ToolCall"]

_REPLY_TOKENS = 400
# For an opening and one turn that say anything.
_LEAST_ROOM = 400
# Shares of the room that the system's text, the tools and the reply leave.
_OPENING_SHARE, _RESULT_SHARE, _TURN_SHARE = 1 / 2, 1 / 6, 1 / 3
_MOST_UNUSABLE_NATIVE_REPLIES = 2
_NO_CALL = "it called no tool"


class Conversation:
    """Messages are only added to, as a local server rereads all that follows a change.

    When they outgrow the context, the older turns go at once and `opening` is asked for the present state.
    `check` says what is wrong with the form of a call, if anything.
    """

    def __init__(
        self,
        client: Client,
        system: str,
        tools: Sequence[Tool],
        opening: Text,
        check: Callable[[ToolCall], str | None],
    ) -> None:
        self._client, self._system, self._tools, self._check = client, system, tools, check
        self._write_opening = opening
        self._opening: str | None = None
        self._turns: list[Turn] = []
        self._unanswered: Turn | None = None
        self._native, self._has_called_natively, self._unusable_in_a_row = True, False, 0
        # What the model said beside its last calls.
        self.thought = ""

    def next_calls(self) -> list[ToolCall] | str:
        """No calls if the model has ended in plain words. Text says why even a repair was of no use."""
        if self._unanswered is not None:
            raise RuntimeError("The last calls have not been answered.")
        self.thought = ""
        calls = self._ask(repair=False)
        if isinstance(calls, str) and calls != DOES_NOT_FIT and self._client.calls_left:
            return self._ask(repair=True)
        return calls

    def answer(self, results: Sequence[Text]) -> None:
        """One result for each of the last calls, in order."""
        turn = self._unanswered
        if len(results) != (len(turn.calls) if turn else 0):
            raise ValueError("Each of the last calls needs one result.")
        if turn:
            self._turns.append(turn.answered(results, self._tokens_for_results(len(results))))
            self._unanswered = None

    def _ask(self, repair: bool) -> list[ToolCall] | str:
        fetched = self._send()
        if fetched is None:
            return DOES_NOT_FIT
        completion = fetched.completion
        turn = turn_from(completion, len(self._client.exchanges))
        problem = self._problem_with(completion, turn)
        self._has_called_natively |= self._native and bool(completion.tool_calls)
        tools_ignored = self._native and not self._has_called_natively and not completion.problem
        if problem is None and turn.attempts:
            self._unanswered = turn
        elif completion.problem and not completion.is_fault:
            self._turns.append(Turn("", problem=problem))
        elif not completion.is_fault and not tools_ignored:
            self._turns.append(replace(turn, problem=problem or _NO_CALL))
        self._unusable_in_a_row = self._unusable_in_a_row + 1 if problem else 0
        if tools_ignored or self._unusable_in_a_row >= _MOST_UNUSABLE_NATIVE_REPLIES:
            self._native = False
        self._client.uses_tool_calls = self._native and self._has_called_natively
        self._client.settle(fetched, repair, problem, [asdict(call) for call in turn.calls])
        self.thought = "" if problem else turn.thought
        return problem or turn.calls

    def _send(self) -> Fetched | None:
        """None if nothing fits. A refusal of tools is no reply, so it costs neither a call nor the repair."""
        if self._native:
            # Tools take fewer tokens in the system's text, so what does not fit here may yet fit there.
            request = self._fitted()
            if request and (fetched := self._client.send(request)).completion.ending != "no_tools":
                return fetched
            self._native = self._client.uses_tool_calls = False
        request = self._fitted()
        return self._client.send(request) if request else None

    def _problem_with(self, completion: Completion, turn: Turn) -> str | None:
        if completion.problem:
            return completion.problem
        if turn.attempts:
            flaws = [self._check(each.call) if each.readable else BROKEN_ARGUMENTS for each in turn.attempts]
            return one_line(str(flaws[0]), 300) if all(flaws) else None
        if not turn.thought:
            return "it was empty"
        has_ended = self._native and self._has_called_natively and not turn.thought.startswith(("{", "<"))
        return None if has_ended else _NO_CALL

    def _fitted(self) -> Request | None:
        room = self._room()
        if room < _LEAST_ROOM:
            return None
        if self._opening is not None and (request := self._if_it_fits(self._opening, self._turns)):
            return request
        # The latest results stay, and so does a repair that has followed them.
        kept = [turn for turn in self._turns if turn.problem is None][-1:]
        kept += [turn for turn in self._turns[-1:] if turn.problem is not None]
        share = int(room * _OPENING_SHARE)
        opening = self._write_opening(share)
        if not self._if_it_fits(opening, kept):
            kept = [turn.squeezed(self._tokens_for_results(1)) for turn in kept]
        if not self._if_it_fits(opening, kept):
            left = self._client.context - self._request("", kept).tokens
            if left < share // 2:
                # The calls themselves are too long. Starting from the present state lets the work go on.
                kept, left = [], share
            opening = self._write_opening(min(left, share))
        if request := self._if_it_fits(opening, kept):
            self._opening, self._turns = opening, kept
        return request

    def _if_it_fits(self, opening: str, turns: Sequence[Turn]) -> Request | None:
        request = self._request(opening, turns)
        return request if request.tokens <= self._client.context else None

    def _room(self) -> int:
        return self._client.context - self._request("", []).tokens

    def _tokens_for_results(self, calls: int) -> int:
        return int(max(self._room(), _LEAST_ROOM) * min(calls * _RESULT_SHARE, _TURN_SHARE))

    def _request(self, opening: str, turns: Sequence[Turn]) -> Request:
        context = self._client.context
        cap = min(max(_REPLY_TOKENS, context // 16), context // 8, LONGEST_REPLY)
        system = self._system if self._native else f"{self._system}\n\n{described(self._tools)}"
        messages = [{"role": "system", "content": system}, {"role": "user", "content": opening}]
        messages += [message for turn in turns for message in turn.messages(self._native)]
        if self._native:
            return Request(messages, cap, tools=native_specs(self._tools))
        return Request(messages, cap, schema=reply_schema(self._tools))
