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
from pydantic import AliasPath, BaseModel, ConfigDict, Field

from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.agent.reasoners.llm.replies import portable_schema, without_surrogates
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import raise_if_cancelled
from ruleagent.core.settings import Settings, url_problem

Message = dict[str, Any]

# For the markup that a server's chat template puts around all the messages, and around each.
TEMPLATE_TOKENS, _MARKUP_TOKENS = 64, 6
# The keys of a message that take up context. Signatures of thoughts are sent too, but are not read as text.
TEXT_KEYS = ("content", "reasoning", "reasoning_content")

_REJECTED = (400, 422)
# llama.cpp reports as a 500 whatever its chat template or its parser raises.
_ANY_ERROR = (*_REJECTED, 500, 501)
# Each kind of error, its statuses and its words. Services agree on no status, so the first match decides.
_ERROR_KINDS = (
    ("length", _REJECTED, r"output limit was reached"),
    # llama.cpp's requests share one cache, so this may be no fault of the prompt.
    ("crowded", (500,), r"context size has been exceeded"),
    ("overflow", _REJECTED, r"context[ _](length|size|window)|(prompt|input) is too long"),
    ("overflow", _REJECTED, r"exceeds the maximum number of tokens|greater than max_model_len"),
    ("overflow", _REJECTED, r"max_(completion_)?tokens\W* (is too large|must be less than)"),
    ("content_filter", _REJECTED, r"content_filter"),
    (
        "no_system",
        _ANY_ERROR,
        r"system (role|message|prompt)s? (is |are )?not supported|roles must alternate",
    ),
    ("no_system", _ANY_ERROR, r"developer instruction is not enabled|does not support \W*system"),
    ("no_system", _ANY_ERROR, r"only user(,| and) assistant .{0,20}roles are supported"),
)
_TOOL_ERROR_KINDS = (
    ("broken_call", _ANY_ERROR, r"tool_use_failed|(failed to parse|error parsing) tool call"),
    ("no_tools", (*_ANY_ERROR, 404), r"\btools?\b|tool_c|function[ _]?(call|declaration)"),
)
# OpenAI's code, or Gemini's daily quota. Gemini says "exceeded your quota" of a minute's quota too.
_QUOTA_SPENT = re.compile(r"insufficient_quota|quotaId\W+\w*PerDay")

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

# In seconds. Most rate limits are by the minute, so those waits add up to more than one.
_WAITS_AFTER_FAILURE, _WAITS_AFTER_RATE_LIMIT = (0.5, 1, 2), (2, 4, 8, 16, 32, 32)
# An endpoint that asks for a longer wait is given up.
_LONGEST_WAIT = 120
# A dead host is found out sooner than a slow model's timeout would.
_CONNECT_SECONDS = 10
# Shorter keys are the placeholders that local servers ask for, and occur in ordinary text.
_SHORTEST_SECRET = 8
# The ways to ask for JSON, from the strictest.
_FORMATS = ("schema", "portable schema", "json_object", None)
# Fewer extra tokens than this are not worth another request.
_LEAST_EXTRA_TOKENS = 256


@dataclass(frozen=True)
class Request:
    """A chat request in no particular dialect, with either a schema for its reply or tools to call."""

    messages: Sequence[Message]
    # The most tokens of the reply, before any extra for thinking.
    cap: int
    schema: dict[str, Any] | None = None
    tools: Sequence[dict[str, Any]] = ()

    @property
    def tokens(self) -> int:
        """An estimate of the context that the prompt and the longest reply take together."""
        texts = [json.dumps(self.tools)] if self.tools else []
        for message in self.messages:
            texts += [str(message.get(key) or "") for key in TEXT_KEYS]
            texts += [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
        markup = TEMPLATE_TOKENS + _MARKUP_TOKENS * len(self.messages)
        return markup + sum(map(count_tokens, texts)) + self.cap


class Completion(BaseModel):
    """The result of a request: the model's reply, or an error of the endpoint that `ending` classifies."""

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
        """Whether the endpoint failed, as opposed to the model."""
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

    def normalised(self) -> dict[str, Any]:
        """The call in OpenAI's form, with a name and with its arguments as JSON text."""
        given = self.function.arguments or "{}"
        arguments = given if isinstance(given, str) else json.dumps(given)
        function = {"name": self.function.name or "unnamed", "arguments": arguments}
        return {**(self.model_extra or {}), "type": "function", "function": function}


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Response(BaseModel):
    """The parts of a chat endpoint's JSON response that are used. Servers leave out many of them."""

    choices: list[dict[str, Any]] = Field(min_length=1)
    message: _Message = Field(_Message(), validation_alias=AliasPath("choices", 0, "message"))
    finish_reason: str | None = Field(None, validation_alias=AliasPath("choices", 0, "finish_reason"))
    prompt_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "prompt_tokens"))
    completion_tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))


@dataclass(frozen=True)
class _Dialect:
    """The variant of the chat API that an endpoint accepts: which parameters and roles it takes."""

    temperature: float | None
    # Ollama silently ignores the newer name, whereas those that need it say so.
    cap_field: str = "max_tokens"
    response_format: str | None = _FORMATS[0]
    has_system_role: bool = True

    def fallback(self, refusal: Completion, request: Request) -> "_Dialect | None":
        """The dialect to try after this refusal, or None if no other might help."""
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
        """The JSON body of the request in this dialect, with this cap on the reply."""
        messages = list(request.messages)
        if not self.has_system_role and messages[0]["role"] == "system":
            merged = "\n\n".join(message["content"] for message in messages[:2])
            messages[:2] = [{"role": "user", "content": merged}]
        body: dict[str, Any] = {"messages": without_surrogates(messages), self.cap_field: cap}
        if self.temperature is not None:
            body["temperature"] = self.temperature
        if request.schema is None:
            body["tools"] = request.tools
        elif self.response_format == "json_object":
            body["response_format"] = {"type": "json_object"}
        elif self.response_format is not None:
            sent = request.schema if self.response_format == "schema" else portable_schema(request.schema)
            named = {"name": "reply", "strict": True, "schema": sent}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body


def base_url(settings: Settings) -> str | None:
    """The endpoint's URL, from the settings or the environment. None means OpenAI's own."""
    return settings.base_url or os.environ.get("OPENAI_BASE_URL") or None


class Endpoint:
    """An OpenAI-compatible chat endpoint. It learns the server's dialect, retries, and hides the key."""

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
        self.dialect = _Dialect(settings.llm_temperature)
        # The fewest tokens, of a prompt and a raised cap together, that were too many.
        self._refused_tokens = math.inf

    def close(self) -> None:
        self._sdk.close()

    def complete(self, request: Request, extra_tokens: int) -> Completion:
        """Sends the request, with as many of the `extra_tokens` on its cap as the endpoint takes."""
        tokens, refused = request.tokens, self._refused_tokens
        while True:
            while extra_tokens and tokens + extra_tokens >= refused:
                extra_tokens = extra_tokens // 2 if extra_tokens >= 2 * _LEAST_EXTRA_TOKENS else 0
            completion = self._complete_in_any_dialect(request, request.cap + extra_tokens)
            if not extra_tokens or completion.ending not in ("overflow", "rejected"):
                break
            refused = tokens + extra_tokens
            if completion.ending == "rejected":
                # Its words did not blame the cap, so one try without extra tokens settles that.
                extra_tokens = 0
        if not completion.is_fault:
            self._refused_tokens = min(refused, self._refused_tokens)
        return completion

    def _complete_in_any_dialect(self, request: Request, cap: int) -> Completion:
        """Sends the request in one dialect after another until it is accepted, and remembers which."""
        dialect = self.dialect
        while True:
            completion = self._post(dialect.body(request, cap))
            if not (following := dialect.fallback(completion, request)):
                break
            dialect = following
        if completion.ending == "no_system":
            # With the system's message merged, only the tools' role is left to object to.
            return Completion(content=completion.content, ending="no_tools" if request.tools else "rejected")
        if not completion.is_fault:
            # Only now, so that a rejection for another cause gives up nothing for good.
            self.dialect = dialect
        return completion

    def _post(self, body: dict[str, Any]) -> Completion:
        """Sends the body, and retries after failures that may pass. Raises `HaltError` once it gives up."""
        # Raw, as the SDK's own parsing passes on whatever a server sends, web pages included.
        raw = self._sdk.chat.completions.with_raw_response
        after_failure, after_rate_limit = iter(_WAITS_AFTER_FAILURE), iter(_WAITS_AFTER_RATE_LIMIT)
        while True:
            try:
                return _parse_completion(self._redacted(raw.create(model=self._model, **body).text))
            except openai.APIStatusError as error:
                status = error.status_code
                text = one_line(self._redacted(str(error.body or error.message)), 10_000)
                if kind := _error_kind(status, text, "tools" in body):
                    return Completion(content=one_line(text, 600), ending=kind)
                stated = _stated_wait(error.response.headers, text)
                usual = next(after_rate_limit if status == 429 else after_failure, None)
                may_pass = (status >= 500 or status in (408, 409, 429)) and not _QUOTA_SPENT.search(text)
                wait = (stated or usual) if usual and may_pass else None
                failure = self._failure_message(status, text, stated)
                event = "is at its rate limit" if status == 429 else f"failed ({status})"
            except openai.APITimeoutError:
                wait, event = next(after_failure, None), "timed out"
                failure = f"{self.url} keeps timing out. For a slow model, raise --llm-timeout."
            except openai.APIError:
                wait, event = next(after_failure, None), "cannot be reached"
                failure = f"Cannot reach {self.url}. Check --base-url, and that the server is running."
            if wait is None or wait > _LONGEST_WAIT:
                raise HaltError("endpoint_failed", failure)
            self._reporter.tell("doing", f"Waiting {math.ceil(wait)} s, as {self._model} {event}")
            pause(wait)

    def _failure_message(self, status: int, text: str, stated_wait: float | None) -> str:
        """Tells the user the cause of an HTTP error that ends the run, and its remedy."""
        # These replies tend to quote part of the key.
        if status in (401, 403):
            return f"{self.url} refused the key for {self._model!r} ({status}). Check OPENAI_API_KEY."
        said = f"({status}: {text[:200]})"
        if status in (404, 405):
            return (
                f"{self.url} has no chat model {self._model!r} {said}. "
                "Check --llm, and --base-url, which usually ends in /v1."
            )
        if _QUOTA_SPENT.search(text):
            return f"{self.url} has no quota left for {self._model!r} {said}. Check your plan and billing."
        asked = f", and asks for a wait of {stated_wait:,.0f} s" if stated_wait and stated_wait >= 1 else ""
        remedy = "Check your quota, or lower --llm-concurrency" if status == 429 else "Try again later"
        return f"{self.url} keeps failing {said}{asked}. {remedy}."

    def _redacted(self, text: str) -> str:
        """The text with the API key blanked out."""
        return text.replace(self.key, "[key]") if len(self.key) >= _SHORTEST_SECRET else text


def _parse_completion(body: str) -> Completion:
    """Reads the body of a successful response. If it is no chat reply, the ending is "malformed"."""
    try:
        response = _Response.model_validate(without_surrogates(json.loads(body)))
    except (ValueError, RecursionError):
        return Completion(content=one_line(body, 200), ending="malformed")
    message, content = response.message, response.message.content or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content if part.get("type") == "text")
    beside_calls = (message.model_extra or {}) if message.tool_calls else {}
    return Completion(
        content=message.refusal or content,
        ending="refusal" if message.refusal else response.finish_reason or "stop",
        prompt_tokens=response.prompt_tokens or 0,
        completion_tokens=response.completion_tokens or 0,
        tool_calls=[call.normalised() for call in message.tool_calls or []],
        thinking={key: beside_calls[key] for key in _THINKING_KEYS if beside_calls.get(key) is not None},
    )


def _error_kind(status: int, text: str, with_tools: bool) -> str | None:
    """Classifies an HTTP error as a completion's ending, or "no_system". None if no request can help."""
    if status == 413:
        return "overflow"
    for kind, statuses, words in (*_ERROR_KINDS, *(_TOOL_ERROR_KINDS if with_tools else ())):
        if status in statuses and re.search(words, text, re.IGNORECASE):
            return kind
    return "rejected" if status in _REJECTED else None


def _stated_wait(headers: Mapping[str, str], text: str) -> float | None:
    """The seconds that an error response asks to wait, by its most precise header or else by its text."""
    seconds = 0.0
    with suppress(KeyError, ValueError, OverflowError):
        seconds = parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        seconds = float(headers["retry-after-ms"]) / 1000
    if seconds > 0:
        return seconds
    # Gemini rounds its delay down.
    return float(found[1]) + 1 if (found := re.search(r"retryDelay\W+(\d+(?:\.\d+)?)s", text)) else None


def pause(seconds: float) -> None:
    """Sleeps in short spells, as Ctrl-C does not wake a worker thread."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_cancelled()
        time.sleep(min(left, 0.2))
