"""A conversation in which the model calls tools: natively where the endpoint can, and else as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from ruleagent.agent.reasoners.llm.allowance import LONGEST_REPLY
from ruleagent.agent.reasoners.llm.client import DOES_NOT_FIT, Client, Fetched
from ruleagent.agent.reasoners.llm.completion import Completion
from ruleagent.agent.reasoners.llm.request import Request
from ruleagent.agent.reasoners.llm.tool_calls import Tool, ToolCall, described, native_specs, reply_schema
from ruleagent.agent.reasoners.llm.turns import BROKEN_ARGUMENTS, Text, Turn, turn_from
from ruleagent.core.lines import one_line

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
