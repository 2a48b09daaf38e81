"""A conversation in which the model calls tools: natively where the endpoint can, and else as JSON."""

import json
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from ruleagent.agent.reasoners.llm.client import DOES_NOT_FIT, LONGEST_REPLY, Client, Exchange
from ruleagent.agent.reasoners.llm.endpoint import TEXT_KEYS, Completion, Message, Request
from ruleagent.agent.reasoners.llm.prompting import count_tokens, fill, format_result
from ruleagent.agent.reasoners.llm.replies import (
    json_objects_in,
    strict_object,
    without_surrogates,
    without_thoughts,
)
from ruleagent.agent.tools.arguments import parse_call, tool_description, tool_parameters
from ruleagent.agent.tools.search import Result
from ruleagent.core.errors import InputError, one_line

_TOOLS = ("describe", "profile", "try_rules", "commit", "finish")
# In a JSON reply every key must be filled in, so these would be guessed.
_NOT_IN_JSON = ("weight", "curve", "kind", "why", "out", "within")
# Bounds on a model that runs on: the entries of a list in a JSON reply, and the calls in one reply.
_MOST_ITEMS_IN_JSON, _MOST_CALLS = 3, 8
# Enough for one call, and for an opening and one turn that say anything.
_REPLY_TOKENS, _LEAST_ROOM = 400, 400
# Shares of the room that the system's text, the tools and the reply leave.
_OPENING_SHARE, _RESULT_SHARE, _TURN_SHARE = 1 / 2, 1 / 6, 1 / 3
# A reply and its repair. After that, calls are asked for as JSON.
_MOST_UNUSABLE_NATIVE_REPLIES = 2
_NO_CALL, _BROKEN_ARGUMENTS = "it called no tool", "its arguments are not a JSON object"


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool in a model's reply."""

    name: str
    # None if they are not a JSON object.
    arguments: dict[str, Any] | None
    # As it goes back to the endpoint in `tool_calls`.
    native: dict[str, Any]

    @property
    def flaw(self) -> str | None:
        """What is wrong with the tool's name or with its arguments, if anything."""
        if self.arguments is None:
            return _BROKEN_ARGUMENTS
        if self.name not in _TOOLS:
            return f"the tool must be one of {', '.join(_TOOLS)}"
        try:
            parse_call(self.name, self.arguments)
        except InputError as error:
            return str(error)
        return None

    def as_json(self, thought: str) -> str:
        """The call as a model without native tool calls would have written it."""
        reply = {"thought": thought, "call": {"tool": self.name, "arguments": self.arguments or {}}}
        return json.dumps(reply, ensure_ascii=False)

    def result_message(self, text: str | None) -> Message:
        return {"role": "tool", "tool_call_id": self.native["id"], "content": text}


@dataclass(frozen=True)
class Turn:
    """A model's reply, with the results of its tool calls or the reason why it was of no use."""

    thought: str = ""
    calls: Sequence[ToolCall] = ()
    thinking: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    # One for each readable call, and the tokens that they share.
    results: Sequence[Result] = ()
    result_tokens: int = 0

    @property
    def readable_calls(self) -> list[ToolCall]:
        return [call for call in self.calls if call.arguments is not None]

    def shortened(self, result_tokens: int) -> "Turn":
        """A copy with fewer tokens for its results, and with only the first words of its thinking."""
        thinking = {
            key: _clipped(str(value), tokens=50) if key in TEXT_KEYS else value
            for key, value in self.thinking.items()
        }
        return replace(self, thinking=thinking, result_tokens=result_tokens)

    def messages(self, native: bool) -> list[Message]:
        """The reply and the answers to it as chat messages: native tool messages, or else JSON in text."""
        repair = fill("tool_repair" if native else "repair", problem=self.problem) if self.problem else None
        answers = [(call, repair) for call in self.calls] if repair else self._answers
        if native and self.calls:
            calls = [call.native for call in self.calls]
            reply = {"role": "assistant", "content": self.thought or None, "tool_calls": calls}
            return [reply | self.thinking, *(call.result_message(text) for call, text in answers)]
        as_json = "\n".join(call.as_json("" if n else self.thought) for n, call in enumerate(self.calls))
        as_text = "\n\n".join(f"Result of {one_line(call.name, 60)}:\n{text}" for call, text in answers)
        return [
            {"role": "assistant", "content": as_json or self.thought or "..."},
            {"role": "user", "content": as_text or repair},
        ]

    @cached_property
    def _answers(self) -> list[tuple[ToolCall, str]]:
        """Each call with its result as text. The tokens that one result leaves go to the next."""
        answers, results, tokens = [], list(self.results), self.result_tokens
        for call in self.calls:
            text = f"Not run: {_BROKEN_ARGUMENTS}."
            if call.arguments is not None:
                share = tokens // len(results)
                text = format_result(results.pop(0), share)
                tokens -= count_tokens(text)
            answers.append((call, text))
        return answers


# Gives the result of a call, given the call and the thought that came with it.
_ToolRunner = Callable[[ToolCall, str], Result]


class Conversation:
    """A chat in which the model calls tools, which `run` carries out.

    Messages are only added to, as a local server rereads all that follows a change. When they outgrow the
    context, the older turns go at once, and the chat opens afresh with the present `state`.
    """

    def __init__(self, client: Client, system: str, state: Callable[[], Result], run: _ToolRunner) -> None:
        self._client, self._system, self._state, self._run_tool = client, system, state, run
        self._opening: str | None = None
        self._turns: list[Turn] = []
        self._native, self._has_called_natively, self._unusable_in_a_row = True, False, 0

    def take_turn(self) -> Turn:
        """Asks the model, with one repair, and runs its calls. With no calls and no problem, it has ended."""
        turn = self._ask(repair=False)
        if turn.problem not in (None, DOES_NOT_FIT) and self._client.calls_left:
            turn = self._ask(repair=True)
        if turn.calls and not turn.problem:
            results = [self._run_tool(call, turn.thought) for call in turn.readable_calls]
            turn = replace(turn, results=results, result_tokens=self._tokens_for_results(len(results)))
            self._turns.append(turn)
        return turn

    def _ask(self, repair: bool) -> Turn:
        """Gets one reply. It keeps an unusable one for the repair, and turns to JSON if native calls fail."""
        if (exchange := self._send()) is None:
            return Turn(problem=DOES_NOT_FIT)
        completion = exchange.completion
        turn = _parse_turn(completion, len(self._client.exchanges))
        problem = completion.problem or self._problem_with(turn)
        self._has_called_natively |= self._native and bool(completion.tool_calls)
        tools_ignored = self._native and not self._has_called_natively and not completion.problem
        if (problem or not turn.calls) and not (completion.is_fault or tools_ignored):
            self._turns.append(replace(Turn() if completion.problem else turn, problem=problem or _NO_CALL))
        self._unusable_in_a_row = self._unusable_in_a_row + 1 if problem else 0
        if tools_ignored or self._unusable_in_a_row >= _MOST_UNUSABLE_NATIVE_REPLIES:
            self._native = False
        self._client.uses_tool_calls = self._native and self._has_called_natively
        calls = [{"name": call.name, "arguments": call.arguments} for call in turn.readable_calls]
        self._client.record("tools", exchange, repair, problem, tool_calls=calls)
        self._client.adapt_to([exchange])
        return replace(turn, problem=problem)

    def _send(self) -> Exchange | None:
        """Sends the chat, and again as JSON if tools are refused, at no call's cost. None if too long."""
        if self._native:
            # Tools take fewer tokens in the system's text, so what does not fit here may yet fit there.
            request = self._fit_to_context()
            if request and (exchange := self._client.send(request)).completion.ending != "no_tools":
                return exchange
            self._native = self._client.uses_tool_calls = False
        request = self._fit_to_context()
        return self._client.send(request) if request else None

    def _problem_with(self, turn: Turn) -> str | None:
        """Why a complete reply is of no use, if so. One sound call is enough, and so is a last word."""
        if turn.calls:
            return one_line(str(turn.calls[0].flaw), 300) if all(call.flaw for call in turn.calls) else None
        if not turn.thought:
            return "it was empty"
        has_ended = self._native and self._has_called_natively and not turn.thought.startswith(("{", "<"))
        return None if has_ended else _NO_CALL

    def _fit_to_context(self) -> Request | None:
        """The next request, after dropping older turns if the context is full. None if it cannot fit."""
        if (room := self._tokens_left("", [])) < _LEAST_ROOM:
            return None
        if self._opening is None or self._tokens_left(self._opening, self._turns) < 0:
            # The latest results stay, and so does a repair that has followed them.
            kept = [turn for turn in self._turns if turn.problem is None][-1:]
            kept += [turn for turn in self._turns[-1:] if turn.problem is not None]
            state, share = self._state(), int(room * _OPENING_SHARE)
            opening = format_result(state, share)
            if self._tokens_left(opening, kept) < 0:
                kept = [turn.shortened(self._tokens_for_results(1)) for turn in kept]
            if self._tokens_left(opening, kept) < 0:
                if (left := self._tokens_left("", kept)) < share // 2:
                    # The calls themselves are too long. Starting from the present state lets the work go on.
                    kept, left = [], share
                opening = format_result(state, min(left, share))
            self._opening, self._turns = opening, kept
        return self._request(self._opening, self._turns)

    def _tokens_left(self, opening: str, turns: Sequence[Turn]) -> int:
        """The context that a request with this opening and these turns leaves. Negative if it overflows."""
        return self._client.context - self._request(opening, turns).tokens

    def _tokens_for_results(self, calls: int) -> int:
        return int(max(self._tokens_left("", []), _LEAST_ROOM) * min(calls * _RESULT_SHARE, _TURN_SHARE))

    def _request(self, opening: str, turns: Sequence[Turn]) -> Request:
        """The request for this chat, with native tools or else with the schema of a call as JSON."""
        context = self._client.context
        cap = min(max(_REPLY_TOKENS, context // 16), context // 8, LONGEST_REPLY)
        chat: list[Message] = [{"role": "user", "content": opening}]
        chat += [message for turn in turns for message in turn.messages(self._native)]
        if self._native:
            return Request([{"role": "system", "content": self._system}, *chat], cap, tools=_native_tools())
        guide, schema = _json_tools()
        return Request([{"role": "system", "content": f"{self._system}\n\n{guide}"}, *chat], cap, schema)


@cache
def _native_tools() -> list[dict[str, Any]]:
    """The tools as a request's `tools` parameter lists them."""
    functions = (
        {"name": name, "description": tool_description(name), "parameters": tool_parameters(name, ("out",))}
        for name in _TOOLS
    )
    return [{"type": "function", "function": function} for function in functions]


@cache
def _json_tools() -> tuple[str, dict[str, Any]]:
    """For a model without native calls: the tools in words for the system prompt, and a reply's schema."""
    schemas = {name: _with_all_keys_required(tool_parameters(name, _NOT_IN_JSON)) for name in _TOOLS}
    lines = [f"- {name} {_outline(schema)}: {tool_description(name)}" for name, schema in schemas.items()]
    calls = [
        strict_object({"tool": {"type": "string", "enum": [name]}, "arguments": schema})
        for name, schema in schemas.items()
    ]
    reply = strict_object({"thought": {"type": "string"}, "call": {"anyOf": calls}})
    return fill("json_tools", tools="\n".join(lines)), reply


def _with_all_keys_required(schema: dict[str, Any]) -> dict[str, Any]:
    """A strict copy of a JSON Schema, in which the keys that were optional may be null."""
    if "items" in schema:
        return schema | {"items": _with_all_keys_required(schema["items"]), "maxItems": _MOST_ITEMS_IN_JSON}
    if "properties" not in schema:
        return schema
    properties = {
        key: _with_all_keys_required(inner)
        if key in schema.get("required", ()) or "items" in inner
        else inner | {"type": [inner["type"], "null"]}
        for key, inner in schema["properties"].items()
    }
    return schema | strict_object(properties)


def _outline(schema: dict[str, Any]) -> str:
    """A JSON Schema in brief for a prompt, such as `{trial: integer|null}`."""
    if "items" in schema:
        shape = f"[{_outline(schema['items'])}]"
    elif "properties" in schema:
        keys = [f"{key}: {_outline(inner)}" for key, inner in schema["properties"].items()]
        shape = "{" + ", ".join(keys) + "}"
    else:
        shape = "|".join(schema["type"]) if isinstance(schema["type"], list) else schema["type"]
    return f"{shape} ({schema['description']})" if "description" in schema else shape


def _parse_turn(completion: Completion, number: int) -> Turn:
    """Reads the thought and the calls of a reply. `number` makes the ids of calls that lack one unique."""
    thought, sent = without_thoughts(completion.content), completion.tool_calls
    if not sent:
        stated, sent = _calls_in_text(completion.content)
        thought = (stated or thought.partition("{")[0]) if sent else thought
    calls: list[ToolCall] = []
    for native in sent[:_MOST_CALLS]:
        name, text = native["function"]["name"], native["function"]["arguments"]
        arguments = _parse_arguments(text)
        if not native.get("id") or any(native["id"] == earlier.native["id"] for earlier in calls):
            # Mistral's templates take nine letters or digits, and nothing else.
            native = native | {"id": f"c{number:07d}{len(calls)}"}
        if not _is_json_object(text):
            # Servers parse the calls that come back to them, and refuse the whole request over a broken one.
            native = native | _native_call(name, arguments or {})
        calls.append(ToolCall(name, arguments, native))
    return Turn(one_line(thought, 300), calls, completion.thinking)


def _calls_in_text(content: str) -> tuple[str, list[dict[str, Any]]]:
    """The thought and the tool calls that a reply writes as JSON in its text, in any of the usual forms."""
    thought, calls = "", list[dict[str, Any]]()
    for found in filter(None, json_objects_in(content)):
        thought = thought or str(found.get("thought") or "")
        inner = found.get("call") or found.get("function") or found
        calls += filter(None, map(_as_native_call, inner if isinstance(inner, list) else [inner]))
    return thought, calls


def _as_native_call(found: object) -> dict[str, Any] | None:
    """A JSON value as a native tool call, or None if it names no tool or its arguments cannot be read."""
    if not isinstance(found, dict):
        return None
    name_key = next((key for key in ("tool", "name") if isinstance(found.get(key), str)), None)
    beside_name = {key: value for key, value in found.items() if key not in (name_key, "thought")}
    nested = (found[key] for key in ("arguments", "parameters", "args") if key in found)
    arguments = _parse_arguments(next(nested, beside_name))
    return None if name_key is None or arguments is None else _native_call(found[name_key], arguments)


def _native_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def _parse_arguments(given: object) -> dict[str, Any] | None:
    """A call's arguments as a dict, from an object or from JSON text that may be encoded twice. Else None."""
    try:
        while isinstance(given, str):
            given = without_surrogates(json.loads(given.strip() or "{}", strict=False))
    except (ValueError, RecursionError):
        return None
    if given is None:
        return {}
    return given if isinstance(given, dict) else None


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _clipped(text: str, tokens: int) -> str:
    """The text, cut short with "..." if it has more than so many tokens."""
    if count_tokens(text) <= tokens:
        return text
    fitting = bisect_right(range(len(text)), tokens, key=lambda end: count_tokens(text[:end] + "..."))
    return text[: max(fitting - 1, 0)] + "..."
