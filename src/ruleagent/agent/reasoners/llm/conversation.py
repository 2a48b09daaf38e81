"""A conversation in which the model calls tools: natively where the endpoint can, and else as JSON."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import messages as chat
from pydantic_ai.tools import ToolDefinition

from ruleagent.agent.reasoners.llm.client import DOES_NOT_FIT, LONGEST_REPLY, Client, Exchange
from ruleagent.agent.reasoners.llm.endpoint import Completion, Request
from ruleagent.agent.reasoners.llm.prompting import clipped, fill, format_result
from ruleagent.agent.reasoners.llm.replies import WrittenCall, call_schema, json_objects_in, outline
from ruleagent.agent.tools.arguments import parse_call, tool_description, tool_parameters
from ruleagent.agent.tools.session import Result
from ruleagent.core.errors import InputError, one_line

# A bound on a model that runs on.
_MOST_CALLS = 8
# Enough for one call, and for an opening and one turn that say anything.
_REPLY_TOKENS, _LEAST_ROOM = 400, 400
# Shares of the room that the system's text, the tools and the reply leave.
_OPENING_SHARE, _RESULT_SHARE, _TURN_SHARE = 1 / 2, 1 / 6, 1 / 3
# Unusable replies in a row before JSON is asked for: one turn's, or two turns' once a native call was seen.
_MOST_MISSES_UNTRIED, _MOST_MISSES = 2, 4
# Gemini refuses a tool with no properties, and DeepSeek one with no parameters.
_PLACEHOLDER = {"thought": {"type": "string"}}


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool in a model's reply, and what is wrong with it, if anything."""

    name: str
    arguments: dict[str, Any]
    flaw: str | None = None


@dataclass(frozen=True)
class Turn:
    """A model's reply, with the results of its tool calls or the reason why it was of no use."""

    thought: str = ""
    calls: Sequence[ToolCall] = ()
    problem: str | None = None
    results: Sequence[Result] = ()


class Conversation:
    """A chat in which the model calls the named `tools`, which `run_tool` carries out, given the thought.

    Messages are only added to, as a local server rereads all that follows a change. When they outgrow the
    context, the older turns go at once, and the chat opens afresh with the present `state`.
    """

    def __init__(
        self,
        client: Client,
        system: str,
        state: Callable[[], Result],
        run_tool: Callable[[ToolCall, str], Result],
        tools: Sequence[str],
    ) -> None:
        self._client, self._system, self._state, self._run_tool = client, system, state, run_tool
        self._schemas = {name: tool_parameters(name, without=("out",)) for name in tools}
        self._opening, self._history = "", list[chat.ModelMessage]()
        self._native, self._has_called_natively, self._misses = True, False, 0

    def take_turn(self) -> Turn:
        """Asks the model, with one repair, and runs its calls. With no calls and no problem, it has ended."""
        turn = self._ask(repair=False)
        if turn.problem not in (None, DOES_NOT_FIT) and self._client.calls_left:
            turn = self._ask(repair=True)
        return turn

    def reopen(self) -> None:
        """Forgets the turns so far, so that the next request opens with the present state."""
        self._opening, self._history = "", []

    def _ask(self, repair: bool) -> Turn:
        """Gets one reply, runs its calls if it is usable, and adds it to the chat with the answer to it."""
        if (exchange := self._send(repair)) is None:
            return Turn(problem=DOES_NOT_FIT)
        completion = exchange.completion
        self._has_called_natively |= bool(completion.calls) or completion.ending == "broken_call"
        self._client.uses_tool_calls = self._native and self._has_called_natively
        turn = self._read(completion)
        calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
        self._client.record("tools", exchange, repair, turn.problem, tool_calls=calls)
        self._client.adapt_to([exchange])
        if not turn.problem:
            turn = replace(turn, results=[self._run_tool(call, turn.thought) for call in turn.calls])
        if not completion.is_fault:
            self._history += self._messages(Completion() if completion.problem else completion, turn)
            self._misses = self._misses + 1 if turn.problem else 0
        if self._native and self._misses >= (
            _MOST_MISSES if self._has_called_natively else _MOST_MISSES_UNTRIED
        ):
            self._turn_to_json(f"{self._misses} replies in a row held no usable tool call")
        return turn

    def _send(self, repair: bool) -> Exchange | None:
        """Sends the chat, and again as JSON if tools are refused, at no call's cost. None if too long."""
        request = self._fit_to_context(repair)
        exchange = self._client.send(request) if request else None
        if not self._native or (exchange and exchange.completion.ending != "no_tools"):
            return exchange
        if exchange:
            self._turn_to_json(f"the endpoint refused them ({exchange.completion.content[:200]})")
        else:
            # Tools take fewer tokens in the system's text, so they may yet fit there.
            self._turn_to_json("they do not fit --llm-context")
        return self._send(repair)

    def _turn_to_json(self, cause: str) -> None:
        """Gives up native tools for good, with a note, and opens the chat afresh."""
        self._client.reporter.note(f"Native tool calls gave way to JSON replies, as {cause}.")
        self._native = self._client.uses_tool_calls = False
        self.reopen()

    def _read(self, completion: Completion) -> Turn:
        """The thought and the calls of a reply. One sound call makes it usable, and so does a last word."""
        written = []
        for found in () if completion.calls else json_objects_in(completion.content):
            with suppress(ValidationError):
                written.append(WrittenCall.model_validate(found))
        thought = one_line(written[0].thought if written else completion.content, 300)
        parts = completion.calls or [chat.ToolCallPart(call.name, call.arguments) for call in written]
        calls = [self._checked(part) for part in parts[:_MOST_CALLS]]
        if calls:
            problem = one_line(str(calls[0].flaw), 300) if all(call.flaw for call in calls) else None
        elif self._client.uses_tool_calls and thought and not thought.startswith(("{", "<")):
            problem = None
        else:
            problem = "it called no tool" if thought else "it was empty"
        return Turn(thought, calls, completion.problem or problem)

    def _checked(self, part: chat.ToolCallPart) -> ToolCall:
        """The call, with any flaw in its name or its arguments."""
        name = part.tool_name
        try:
            given = part.args_as_dict(raise_if_invalid=True)
        except (ValueError, AssertionError):
            return ToolCall(name, {}, "its arguments are not a JSON object")
        if name not in self._schemas:
            return ToolCall(name, given, f"the tool must be one of {', '.join(self._schemas)}")
        arguments = given if self._schemas[name]["properties"] else {}
        try:
            parse_call(name, arguments)
        except InputError as error:
            return ToolCall(name, arguments, str(error))
        return ToolCall(name, arguments)

    def _messages(self, reply: Completion, turn: Turn) -> list[chat.ModelMessage]:
        """A reply and the answer to it, which is the results of its calls or else a call for a repair."""
        room = max(self._tokens_left("", []), _LEAST_ROOM)
        tokens = int(room * min(_RESULT_SHARE, _TURN_SHARE / max(len(turn.calls), 1)))
        texts = [format_result(result, tokens) for result in turn.results]
        repair = fill(
            "tool_repair" if self._native else "repair", problem=turn.problem or "it called no tool"
        )
        if calls := reply.calls[:_MOST_CALLS]:
            answers = zip(calls, texts or [repair] * len(calls), strict=True)
            returns = [chat.ToolReturnPart(call.tool_name, text, call.tool_call_id) for call, text in answers]
            words = [chat.TextPart(turn.thought)] if turn.thought else []
            # Thinking could fill a small context alone, so it is cut to the size of a result.
            thinking = [replace(part, content=clipped(part.content, tokens)) for part in reply.thinking]
            return [chat.ModelResponse([*thinking, *words, *calls]), chat.ModelRequest(returns)]
        results = [
            f"Result of {one_line(call.name, 60)}:\n{text}"
            for call, text in zip(turn.calls, texts, strict=False)
        ]
        said = chat.TextPart(reply.content if turn.calls else turn.thought or "...")
        return [
            chat.ModelResponse([said]),
            chat.ModelRequest.user_text_prompt("\n\n".join(results) or repair),
        ]

    def _fit_to_context(self, repair: bool) -> Request | None:
        """The next request, after dropping older turns if the context is full. None if it cannot fit."""
        if (room := self._tokens_left("", [])) < _LEAST_ROOM:
            return None
        if not self._opening or self._tokens_left(self._opening, self._history) < 0:
            # The latest results stay, and so does a repair that has followed them.
            kept = self._history[-4 if repair else -2 :]
            share = int(room * _OPENING_SHARE)
            while kept and self._tokens_left("", kept) < share // 2:
                del kept[:2]
            tokens = min(share, self._tokens_left("", kept))
            self._opening, self._history = format_result(self._state(), tokens), kept
        return self._request(self._opening, self._history)

    def _tokens_left(self, opening: str, history: Sequence[chat.ModelMessage]) -> int:
        """The context that a request with this opening and history leaves. Negative if it overflows."""
        return self._client.context - self._request(opening, history).tokens

    def _request(self, opening: str, history: Sequence[chat.ModelMessage]) -> Request:
        """The request for this chat, with native tools or else with the schema of a call as JSON."""
        context, schemas = self._client.context, self._schemas.items()
        cap = min(max(_REPLY_TOKENS, context // 16), context // 8, LONGEST_REPLY)
        if self._native:
            tools = [_definition(name, schema) for name, schema in schemas]
            return Request(self._system, opening, cap, tools=tools, history=tuple(history))
        lines = [f"- {name} {outline(schema)}: {tool_description(name)}" for name, schema in schemas]
        system = self._system + "\n\n" + fill("json_tools", tools="\n".join(lines))
        return Request(system, opening, cap, call_schema(self._schemas), history=tuple(history))


def _definition(name: str, schema: dict[str, Any]) -> ToolDefinition:
    """A native tool. It is not strict, as the model would then have to give every argument."""
    schema = schema | {"properties": schema["properties"] or _PLACEHOLDER}
    return ToolDefinition(
        name=name, description=tool_description(name), parameters_json_schema=schema, strict=False
    )
