"""What came of a request, read from the endpoint's response."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from ruleagent.agent.reasoners.llm.replies import mended
from ruleagent.core.lines import one_line

# Gemini, DeepSeek and OpenRouter refuse a tool call that comes back without the thinking that led to it.
_THINKING_KEYS = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
_OVERFLOWED = "the prompt overflowed the model's context"
# These say nothing about the model. Several in a row mean a dead endpoint.
_FAULTS = {
    "overflow": _OVERFLOWED,
    "crowded": _OVERFLOWED,
    "rejected": "the endpoint rejected the request",
    "no_tools": "the endpoint takes no tools",
    "malformed": "the endpoint sent no chat reply",
}
_PROBLEMS = _FAULTS | {
    "length": "it was cut off at the token limit",
    "refusal": "the model declined",
    "content_filter": "a content filter stopped it",
    "broken_call": "its tool call could not be read",
}


class Completion(BaseModel):
    content: str = ""
    # The endpoint's finish reason, or one of our own in `_PROBLEMS`.
    ending: str = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # As they were sent, but that the arguments are always text.
    tool_calls: list[dict[str, Any]] = []
    thinking: dict[str, Any] = {}

    @property
    def is_fault(self) -> bool:
        return self.ending in _FAULTS

    @property
    def problem(self) -> str | None:
        """Why the content is not worth reading, if it is not."""
        return _PROBLEMS.get(self.ending)


class _Function(BaseModel):
    name: str | None = None
    arguments: Any = None


class _ToolCall(BaseModel):
    model_config = ConfigDict(extra="allow")

    function: _Function = _Function()

    def as_sent(self) -> dict[str, Any]:
        given = self.function.arguments or "{}"
        arguments = given if isinstance(given, str) else json.dumps(given)
        function = {"name": self.function.name or "unnamed", "arguments": arguments}
        return {**(self.model_extra or {}), "type": "function", "function": function}


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Response(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def read_completion(body: str) -> Completion:
    try:
        response = _Response.model_validate(mended(json.loads(body)))
    except (ValueError, RecursionError):
        return Completion(content=one_line(body, 200), ending="malformed")
    choice, usage = response.choices[0], response.usage or _Usage()
    message = choice.message
    content = message.content or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if part.get("type") == "text")
    beside_calls = (message.model_extra or {}) if message.tool_calls else {}
    return Completion(
        content=message.refusal or content,
        ending="refusal" if message.refusal else choice.finish_reason or "stop",
        prompt_tokens=usage.prompt_tokens or 0,
        completion_tokens=usage.completion_tokens or 0,
        tool_calls=[call.as_sent() for call in message.tool_calls or []],
        thinking={key: beside_calls[key] for key in _THINKING_KEYS if beside_calls.get(key) is not None},
    )
