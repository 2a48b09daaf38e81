"""One request to an OpenAI-compatible endpoint, in whichever dialect that endpoint speaks."""

import json
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any

import openai
from pydantic import BaseModel, ConfigDict, Field

from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.agent.reasoners.llm.replies import mended, portable
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import stop_if_abandoned
from ruleagent.core.settings import Settings, url_problem

# MERGED What an endpoint's error means. Services agree on neither status nor shape, so the words decide.

_REJECTED = (400, 422)
# llama.cpp reports as a 500 whatever its chat template or its parser raises.
_WORDED = (*_REJECTED, 500, 501)
# The first that matches holds: the cause, the statuses that it comes with, and its words.
_CAUSES = (
    ("length", _REJECTED, r"output limit was reached"),
    # llama.cpp's requests share one cache, so this may be no fault of the prompt.
    ("crowded", (500,), r"context size has been exceeded"),
    ("overflow", _REJECTED, r"context[ _](length|size|window)|(prompt|input) is too long"),
    ("overflow", _REJECTED, r"exceeds the maximum number of tokens|greater than max_model_len"),
    ("overflow", _REJECTED, r"max_(completion_)?tokens\W* (is too large|must be less than)"),
    ("content_filter", _REJECTED, r"content_filter"),
    ("no_system", _WORDED, r"system (role|message|prompt)s? (is |are )?not supported|roles must alternate"),
    ("no_system", _WORDED, r"developer instruction is not enabled|does not support \W*system"),
    ("no_system", _WORDED, r"only user(,| and) assistant .{0,20}roles are supported"),
)
_CAUSES_WITH_TOOLS = (
    ("broken_call", _WORDED, r"tool_use_failed|(failed to parse|error parsing) tool call"),
    ("no_tools", (*_WORDED, 404), r"\btools?\b|tool_c|function[ _]?(call|declaration)"),
)


def cause_of(status: int, complaint: str, with_tools: bool) -> str | None:
    """A completion's ending, or "no_system". None if no other request would fare better."""
    if status == 413:
        return "overflow"
    for cause, statuses, words in (*_CAUSES, *(_CAUSES_WITH_TOOLS if with_tools else ())):
        if status in statuses and re.search(words, complaint, re.IGNORECASE):
            return cause
    return "rejected" if status in _REJECTED else None


def quota_is_spent(complaint: str) -> bool:
    """By OpenAI's code or Gemini's daily quota. Gemini says "exceeded your quota" of a minute's too."""
    return bool(re.search(r"insufficient_quota|quotaId\W+\w*PerDay", complaint))


# MERGED What came of a request, read from the endpoint's response.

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


# MERGED What is asked of an endpoint, whatever its dialect, and how much of a context that takes.

Message = dict[str, Any]

# For the markup that a server's chat template puts around all the messages, and around each.
TEMPLATE_TOKENS = 64
_MARKUP_TOKENS = 6
# Signatures of thoughts are sent too, but are not read as text.
TEXT_KEYS = ("content", "reasoning", "reasoning_content")


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message]
    # On the reply, before any raise for thinking.
    cap: int
    schema: dict[str, Any] | None = None
    tools: Sequence[dict[str, Any]] = ()

    @property
    def tokens(self) -> int:
        """Of the prompt and the longest reply together."""
        specs = count_tokens(json.dumps(self.tools)) if self.tools else 0
        return TEMPLATE_TOKENS + specs + sum(map(_tokens_in, self.messages)) + self.cap


def _tokens_in(message: Message) -> int:
    texts = [str(message.get(key) or "") for key in TEXT_KEYS]
    texts += [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
    return _MARKUP_TOKENS + sum(map(count_tokens, texts))


# MERGED How long to wait before a failed request is sent again.

_WAITS_AFTER_FAILURE = (0.5, 1, 2)
# Most limits are by the minute, so these add up to more than one.
_WAITS_AFTER_RATE_LIMIT = (2, 4, 8, 16, 32, 32)
_LONGEST_WAIT = 120
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")
_NAP_SECONDS = 0.2


class Retries:
    """Those of one request. Rate limits and failures are counted apart."""

    def __init__(self) -> None:
        self._after_failure = iter(_WAITS_AFTER_FAILURE)
        self._after_rate_limit = iter(_WAITS_AFTER_RATE_LIMIT)

    def next_wait(self, status: int | None = None, stated: float | None = None) -> float | None:
        """Seconds, or None to give up. There is no status where no response came."""
        if status is not None and status < 500 and status not in (408, 409, 429):
            return None
        usual = next(self._after_rate_limit if status == 429 else self._after_failure, None)
        if usual is None or stated is None:
            return usual
        return stated if stated <= _LONGEST_WAIT else None


def stated_wait(headers: Mapping[str, str], complaint: str) -> float | None:
    seconds = _wait_in(headers)
    if seconds is not None and seconds > 0:
        return seconds
    # Gemini rounds its delay down.
    return float(found[1]) + 1 if (found := _RETRY_DELAY.search(complaint)) else None


def _wait_in(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None


def pause(seconds: float) -> None:
    """In naps, as Ctrl-C does not wake a worker thread."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stop_if_abandoned()
        time.sleep(min(left, _NAP_SECONDS))


_CONNECT_SECONDS = 10
# Shorter keys are the placeholders that local servers ask for, and occur in ordinary text.
_SHORTEST_SECRET = 8
_FORMATS = ("schema", "portable schema", "json_object", None)
_LEAST_RAISE = 256
_LONGEST_COMPLAINT = 10_000


class EndpointError(Exception):
    """The endpoint cannot be used, even after retries. The message names the cause and the remedy."""


@dataclass(frozen=True)
class _Dialect:
    temperature: float | None
    # Ollama silently ignores the newer name, whereas those that need it say so.
    cap_field: str = "max_tokens"
    response_format: str | None = _FORMATS[0]
    has_system_role: bool = True

    def after(self, refusal: Completion, request: Request) -> "_Dialect | None":
        """What to try next, if another way to put the request might help."""
        if refusal.ending == "no_system" and self.has_system_role:
            return replace(self, has_system_role=False)
        if refusal.ending != "rejected":
            return None
        if self.cap_field == "max_tokens" and re.search("max_(completion_)?tokens", refusal.content):
            return replace(self, cap_field="max_completion_tokens")
        if self.temperature is not None and "temperature" in refusal.content:
            return replace(self, temperature=None)
        if self.response_format is None or request.schema is None:
            return None
        return replace(self, response_format=_FORMATS[_FORMATS.index(self.response_format) + 1])

    def body(self, request: Request, cap: int) -> dict[str, Any]:
        messages = list(request.messages)
        if not self.has_system_role and messages[0]["role"] == "system":
            messages[:2] = [
                {"role": "user", "content": "\n\n".join(each["content"] for each in messages[:2])}
            ]
        body: dict[str, Any] = {"messages": mended(messages), self.cap_field: cap}
        if self.temperature is not None:
            body["temperature"] = self.temperature
        if request.schema is None:
            body["tools"] = request.tools
        elif self.response_format == "json_object":
            body["response_format"] = {"type": "json_object"}
        elif self.response_format is not None:
            sent = request.schema if self.response_format == "schema" else portable(request.schema)
            named = {"name": "reply", "strict": True, "schema": sent}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body


def base_url(settings: Settings) -> str | None:
    """None for OpenAI's own."""
    return settings.base_url or os.environ.get("OPENAI_BASE_URL") or None


class Endpoint:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self.key = os.environ.get("OPENAI_API_KEY", "").strip()
        url = base_url(settings)
        if url and (problem := url_problem(url)):
            raise InputError(f"OPENAI_BASE_URL cannot be used: {problem}.")
        if not (self.key or url):
            raise InputError("--llm needs a key in OPENAI_API_KEY, or --base-url for a server of your own.")
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError("OPENAI_API_KEY holds a character that no key has. Set it again.")
        self._sdk = openai.OpenAI(
            api_key=self.key or "none",
            base_url=url,
            # The SDK reads no error's body, which alone says whether to retry, and when.
            max_retries=0,
            timeout=openai.Timeout(settings.llm_timeout, connect=min(settings.llm_timeout, _CONNECT_SECONDS)),
        )
        self.url = self._redacted(str(self._sdk.base_url).rstrip("/"))
        self._model, self._reporter = str(settings.llm), reporter
        self._dialect = _Dialect(settings.llm_temperature)
        # The fewest tokens, of a prompt and a raised cap together, that were too many.
        self._refused_tokens = math.inf

    @property
    def temperature(self) -> float | None:
        return self._dialect.temperature

    def close(self) -> None:
        self._sdk.close()

    def complete(self, request: Request, raise_of_cap: int) -> Completion:
        """With as much of the raise as the endpoint takes, so an overflow is the fault of the prompt."""
        tokens, refused = request.tokens, self._refused_tokens
        while True:
            while raise_of_cap and tokens + raise_of_cap >= refused:
                raise_of_cap = raise_of_cap // 2 if raise_of_cap >= 2 * _LEAST_RAISE else 0
            completion = self._in_any_dialect(request, request.cap + raise_of_cap)
            if not raise_of_cap or completion.ending not in ("overflow", "rejected"):
                break
            refused = tokens + raise_of_cap
            if completion.ending == "rejected":
                # Its words did not blame the cap, so one try without the raise settles that.
                raise_of_cap = 0
        if not completion.is_fault:
            self._refused_tokens = min(refused, self._refused_tokens)
        return completion

    def _in_any_dialect(self, request: Request, cap: int) -> Completion:
        dialect = self._dialect
        while True:
            completion = self._post(dialect.body(request, cap))
            if not (following := dialect.after(completion, request)):
                break
            dialect = following
        if completion.ending == "no_system":
            # With the system's message merged, only the tools' role is left to object to.
            return Completion(content=completion.content, ending="no_tools" if request.tools else "rejected")
        if not completion.is_fault:
            # Only now, so that a rejection for another cause gives up nothing for good.
            self._dialect = dialect
        return completion

    def _post(self, body: dict[str, Any]) -> Completion:
        # Raw, as the SDK's own parsing passes on whatever a server sends, web pages included.
        raw, retries_left = self._sdk.chat.completions.with_raw_response, Retries()
        while True:
            try:
                response = raw.create(model=self._model, **body).http_response
                return read_completion(self._redacted(response.text))
            except openai.APIStatusError as error:
                status = error.status_code
                complaint = one_line(self._redacted(str(error.body or error.message)), _LONGEST_COMPLAINT)
                if cause := cause_of(status, complaint, "tools" in body):
                    return Completion(content=one_line(complaint, 600), ending=cause)
                stated = stated_wait(error.response.headers, complaint)
                wait = None if quota_is_spent(complaint) else retries_left.next_wait(status, stated)
                failure = self._explained(status, complaint, stated)
                event = "is at its rate limit" if status == 429 else f"failed ({status})"
            except openai.APITimeoutError:
                wait, event = retries_left.next_wait(), "timed out"
                failure = f"{self.url} keeps timing out. For a slow model, raise --llm-timeout."
            except openai.APIError:
                wait, event = retries_left.next_wait(), "cannot be reached"
                failure = f"Cannot reach {self.url}. Check --base-url, and that the server is running."
            if wait is None:
                raise EndpointError(failure)
            self._reporter.tell("doing", f"Waiting {math.ceil(wait)} s, as {self._model} {event}")
            pause(wait)

    def _explained(self, status: int, complaint: str, stated_wait: float | None) -> str:
        # These replies tend to quote part of the key.
        if status in (401, 403):
            return f"{self.url} refused the key for {self._model!r} ({status}). Check OPENAI_API_KEY."
        said = f"({status}: {complaint[:200]})"
        if status in (404, 405):
            return (
                f"{self.url} has no chat model {self._model!r} {said}. "
                "Check --llm, and --base-url, which usually ends in /v1."
            )
        if quota_is_spent(complaint):
            return f"{self.url} has no quota left for {self._model!r} {said}. Check your plan and billing."
        asked = f", and asks for a wait of {stated_wait:,.0f} s" if stated_wait and stated_wait >= 1 else ""
        remedy = "Check your quota, or lower --llm-concurrency" if status == 429 else "Try again later"
        return f"{self.url} keeps failing {said}{asked}. {remedy}."

    def _redacted(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= _SHORTEST_SECRET else text
