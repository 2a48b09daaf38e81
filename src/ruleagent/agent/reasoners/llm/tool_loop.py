"""The model calls the tools until it finishes, gets stuck, or runs out of calls."""

import json
import time
from contextlib import suppress
from functools import partial
from typing import Any

from ruleagent.agent.memory import Stop
from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.client import Client
from ruleagent.agent.reasoners.llm.conversation import Conversation, Tool, ToolCall
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.agent.tools import arguments as calls
from ruleagent.agent.tools.search import Result, Search
from ruleagent.agent.tools.toolbox import Toolbox
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter

# MERGED A tool's result as lines of text, within so many tokens.

_LONGEST_LINE = 1000
# For the line that says how many were left out of a list.
_TOKENS_FOR_A_CUT = 6


def as_text(result: dict[str, Any], tokens: int) -> str:
    """The longest list loses its last entries first."""
    lists = {key: list(map(_line, value)) for key, value in result.items() if _is_table(value)}
    plain = {
        key: f"{key}: {_line(value)}" for key, value in result.items() if key not in lists and value != []
    }
    costs = {key: [count_tokens(line) + 1 for line in lines] for key, lines in lists.items()}
    totals = {key: sum(each) for key, each in costs.items()}
    room = tokens - sum(count_tokens(line) + 1 for line in plain.values())
    room -= sum(count_tokens(key) + 2 + _TOKENS_FOR_A_CUT for key in lists)
    while sum(totals.values()) > max(room, 0):
        longest = max(totals, key=totals.__getitem__)
        totals[longest] -= costs[longest].pop()
    blocks = {key: _block(key, lines, len(costs[key])) for key, lines in lists.items()} | plain
    text = "\n".join(blocks[key] for key in result if key in blocks)
    while count_tokens(text) > tokens:
        text = text[: len(text) * 9 // 10]
    return text


def _is_table(value: object) -> bool:
    """A list of single words, such as a table's headings, stays on one line."""
    return isinstance(value, list) and not all(isinstance(each, str) and " " not in each for each in value)


def _block(key: str, lines: list[str], shown: int) -> str:
    more = [f"({len(lines) - shown} more)"] if shown < len(lines) else []
    return "\n".join([f"{key}:", *lines[:shown], *more])


def _line(value: object) -> str:
    if isinstance(value, dict):
        return " | ".join(f"{key} {_cell(each)}" for key, each in value.items())
    return " | ".join(map(_cell, value)) if isinstance(value, list) else _cell(value)


def _cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_cell, value))}]"
    return f"{value + 0.0:.10g}" if isinstance(value, float) else one_line(str(value), _LONGEST_LINE)


_OFFERED = ("describe", "profile", "try_rules", "commit", "finish")
# In a JSON reply every key must be filled in, so these would be guessed.
_NOT_IN_JSON = ("weight", "curve", "kind", "why", "out", "within")
_MOST_ITEMS_IN_JSON = 3
# Turns in a row that bring nothing: no usable call, or only errors and repeats.
_MOST_IDLE_TURNS = 4
_FIRST_STEP = "That was the result of describe. Go on from the hints, with a tool call and no other words."
_REPEATED = "You have made this very call before, and the answer is the same. Follow a hint, or finish."


def drive(search: Search, client: Client, system: str, reporter: Reporter, deadline: float) -> Stop:
    driver = _Driver(search, client, system, reporter)
    try:
        stopped_by = driver.converse(deadline)
    except HaltError as halt:
        stopped_by = halt.cause
    # What has been paid for, and has passed, is not lost for want of a call.
    for trial in search.uncommitted() if driver.toolbox.is_open else ():
        with suppress(InputError):
            search.commit(calls.Commit(trial=trial), "It had passed, and the model had left it open.")
    return stopped_by


class _Driver:
    def __init__(self, search: Search, client: Client, system: str, reporter: Reporter) -> None:
        self._search, self._client, self._reporter = search, client, reporter
        self.toolbox, self._asked = Toolbox(search), set[str]()
        self._conversation = Conversation(client, system, list(map(_tool, _OFFERED)), self._opening, _flaw_in)

    def converse(self, deadline: float) -> Stop:
        idle = 0
        while self.toolbox.is_open and idle < _MOST_IDLE_TURNS:
            if time.monotonic() > deadline:
                return "time_budget"
            self._reporter.tell("doing", f"Asking the model: call {len(self._client.exchanges) + 1}")
            if (made := self._conversation.next_calls()) == []:
                return "model_finished"
            if isinstance(made, str):
                self._reporter.note(f"A reply of the model could not be used: {made}.")
                idle += 1
                continue
            self.toolbox.reason = self._conversation.thought
            results = list(map(self._answer, made))
            self._conversation.answer([partial(as_text, each) for each in results])
            idle = idle + 1 if all("error" in each for each in results) else 0
        return "model_stuck" if self.toolbox.is_open else "model_finished"

    def _opening(self, tokens: int) -> str:
        return as_text(self._with_calls_left(self._search.describe()) | {"next": _FIRST_STEP}, tokens)

    def _with_calls_left(self, result: Result) -> Result:
        left = {"replies_left": self._client.calls_left}
        return result | {"budget": result["budget"] | left} if "budget" in result else result

    def _answer(self, call: ToolCall) -> Result:
        state = self._search.describe() if call.name == "describe" else repr(self._search.rules)
        identity = json.dumps([call.name, call.arguments, state], sort_keys=True)
        if flaw := _flaw_in(call):
            return {"error": flaw}
        if identity in self._asked:
            return {"error": _REPEATED, "hints": self._search.describe()["hints"]}
        try:
            result = self.toolbox.call(call.name, call.arguments)
        except InputError as error:
            return {"error": error.message}
        self._asked.add(identity)
        return self._with_calls_left(result)


def _flaw_in(call: ToolCall) -> str | None:
    if call.name not in _OFFERED:
        return f"the tool must be one of {', '.join(_OFFERED)}"
    try:
        calls.parsed(call.name, call.arguments)
    except InputError as error:
        return str(error)
    return None


def _tool(name: str) -> Tool:
    full, lean = (calls.parameters_of(name, without) for without in (("out",), _NOT_IN_JSON))
    return Tool(name, calls.description_of(name), full, _all_required(lean))


def _all_required(schema: dict[str, Any]) -> dict[str, Any]:
    """What was optional may be null."""
    if "items" in schema:
        return schema | {"items": _all_required(schema["items"]), "maxItems": _MOST_ITEMS_IN_JSON}
    if "properties" not in schema:
        return schema
    properties = {
        key: _all_required(inner)
        if key in schema.get("required", ()) or "items" in inner
        else inner | {"type": [inner["type"], "null"]}
        for key, inner in schema["properties"].items()
    }
    return schema | {"properties": properties, "required": list(properties), "additionalProperties": False}
