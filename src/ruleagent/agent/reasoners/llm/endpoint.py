"""One request to an OpenAI-compatible endpoint, through Pydantic AI and the OpenAI SDK's retries."""

import json
import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import openai
from anyio.from_thread import start_blocking_portal
from openai.types.chat import ChatCompletion
from pydantic import BaseModel
from pydantic_ai import exceptions as errors
from pydantic_ai import messages as chat
from pydantic_ai.direct import model_request
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIChatModelSettings
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles.openai import OpenAIJsonSchemaTransformer, OpenAIModelProfile
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider
from pydantic_ai.tools import ToolDefinition

from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import raise_if_cancelled
from ruleagent.core.settings import Settings, url_problem

# For the markup that a server's chat template puts around all the messages, and around each.
_TEMPLATE_TOKENS, _MARKUP_TOKENS = 64, 6
# A dead host is found out sooner than a slow model's timeout would. Most rate limits are by the minute.
_RETRIES, _CONNECT_SECONDS, _RATE_LIMIT_SECONDS = 3, 10, 60
# Shorter keys are the placeholders that local servers ask for, and occur in ordinary text.
_SHORTEST_SECRET = 8

# Endings that say nothing about the model. Several in a row mean a dead endpoint.
_FAULTS = {
    "overflow": "the prompt overflowed the model's context",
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
# What a request can do without, with the words of a refusal that asks for that. The first match is tried.
_QUIRKS = {
    "no_max_tokens": "max_completion_tokens",
    "no_temperature": "temperature",
    "no_reasoning": "tools with reasoning_effort",
    "no_system": r"system (role|message|prompt)|support \W*system|roles must alternate|developer instruction",
}
# Errors that the library has no category for, by their words. The first match decides.
_ENDINGS = {
    "length": "output limit was reached",
    "overflow": r"context[ _](length|size|window)|(prompt|input) is too long|maximum number of tokens"
    r"|max_model_len|tokens\W* is too large",
    "content_filter": "content_filter",
    "broken_call": r"tool_use_failed|failed to call a function|pars(e|ing) tool call|tool call validation",
    "no_tools": r"\btools?\b|tool_c|function[ _]?(call|declaration)|roles must alternate",
    "rejected": _QUIRKS["no_system"],
}
# Errors that end the run. A refused key's reply is not quoted, as it tends to hold part of the key.
_FAILURES: dict[type[Exception] | tuple[type[Exception], ...], str] = {
    errors.ModelAuthenticationError: "{url} refused the key for {model!r}. Check OPENAI_API_KEY.",
    errors.ModelNotFoundError: "{url} has no chat model {model!r} ({said}). "
    "Check --llm, and --base-url, which usually ends in /v1.",
    errors.ModelQuotaExceededError: "{url} has no quota left ({said}). Check your plan and billing.",
    errors.ModelRateLimitError: "{url} keeps failing ({said}). Check your quota, or lower --llm-concurrency.",
    errors.ModelTimeoutError: "{url} keeps timing out. For a slow model, raise --llm-timeout.",
    errors.ModelConnectionError: "Cannot reach {url}. Check --base-url, and that the server is running.",
    (errors.ModelServerError, errors.ModelUnavailableError): "{url} keeps failing ({said}). Try again later.",
}


@dataclass(frozen=True)
class Request:
    """A chat request, with either a schema for its reply or tools to call."""

    system: str
    prompt: str
    # The most tokens of the reply, before any extra for thinking.
    cap: int
    schema: dict[str, Any] | None = None
    tools: Sequence[ToolDefinition] = ()
    # The replies that followed the prompt, and the answers to them.
    history: Sequence[chat.ModelMessage] = ()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The messages as plain JSON in OpenAI's form, for the transcript and the cache's key."""
        plain: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        plain.append({"role": "user", "content": self.prompt})
        for message in self.history:
            if isinstance(message, chat.ModelResponse):
                plain.append({"role": "assistant", "content": message.text})
            for part in message.parts:
                match part:
                    case chat.UserPromptPart():
                        plain.append({"role": "user", "content": part.content})
                    case chat.ToolReturnPart():
                        plain.append(
                            {"role": "tool", "tool_call_id": part.tool_call_id, "content": part.content}
                        )
                    case chat.ThinkingPart():
                        plain[-1][part.id or "reasoning"] = part.content
                    case chat.ToolCallPart():
                        function = {"name": part.tool_name, "arguments": part.args_as_json_str()}
                        call = {"id": part.tool_call_id, "type": "function", "function": function}
                        plain[-1].setdefault("tool_calls", []).append(call)
        return plain

    @property
    def tools_text(self) -> str:
        """The tools as JSON, which is how chat templates show them to the model."""
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters_json_schema}
            for tool in self.tools
        ]
        return "".join(json.dumps({"type": "function", "function": function}) for function in functions)

    @property
    def tokens(self) -> int:
        """An estimate of the context that the prompt and the longest reply take together."""
        messages, texts = self.messages, [self.tools_text]
        for message in messages:
            texts += [message.get(key) or "" for key in ("content", "reasoning", "reasoning_content")]
            texts += [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
        return _TEMPLATE_TOKENS + _MARKUP_TOKENS * len(messages) + sum(map(count_tokens, texts)) + self.cap


class Completion(BaseModel, extra="forbid"):
    """The result of a request: the model's reply, or an error of the endpoint that `ending` classifies."""

    content: str = ""
    # The endpoint's finish reason, or one of our own in `_PROBLEMS`.
    ending: str = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    calls: list[chat.ToolCallPart] = []
    thinking: list[chat.ThinkingPart] = []

    @property
    def is_fault(self) -> bool:
        """Whether the endpoint failed, as opposed to the model."""
        return self.ending in _FAULTS

    @property
    def problem(self) -> str | None:
        """Why the content is not worth reading, if it is not."""
        return _PROBLEMS.get(self.ending)


class _LenientModel(OpenAIChatModel):
    """A chat model that fills in the fields which servers leave out, and blanks an echo of the key."""

    def validate_completion(self, response: ChatCompletion) -> Any:
        text = json.dumps(response.to_dict(warnings=False), ensure_ascii=False)
        body = json.loads(_scrubbed(text, self.client.api_key))
        for choice in body.get("choices") or ():
            choice |= {"index": 0, "message": (choice.get("message") or {}) | {"role": "assistant"}}
            for call in choice["message"].get("tool_calls") or ():
                call["id"], function = call.get("id") or "", call.get("function") or {}
                if not isinstance(arguments := function.get("arguments"), str):
                    function["arguments"] = json.dumps(arguments or {})
        body |= {"id": body.get("id") or "", "model": self.model_name, "object": "chat.completion"}
        counts = ("prompt_tokens", "completion_tokens", "total_tokens")
        body["usage"] = {name: (body.get("usage") or {}).get(name) or 0 for name in counts}
        return super().validate_completion(ChatCompletion.model_construct(**body))


def base_url(settings: Settings) -> str | None:
    """The endpoint's URL, from the settings or the environment. None means OpenAI's own."""
    return settings.base_url or os.environ.get("OPENAI_BASE_URL") or None


class Endpoint:
    """An OpenAI-compatible chat endpoint. It learns what the server refuses, and hides the key."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self.key, url = os.environ.get("OPENAI_API_KEY", "").strip(), base_url(settings)
        if url and (problem := url_problem(url)):
            raise InputError(f"OPENAI_BASE_URL cannot be used: {problem}.")
        if not (self.key or url):
            raise InputError("--llm needs a key in OPENAI_API_KEY, or --base-url for a server of your own.")
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError("OPENAI_API_KEY holds a character that no key has. Set it again.")
        self._name, self._temperature, self._reporter = str(settings.llm), settings.llm_temperature, reporter
        sdk = openai.AsyncOpenAI(
            api_key=self.key or "none",
            base_url=url or "https://api.openai.com/v1",
            timeout=openai.Timeout(settings.llm_timeout, connect=min(settings.llm_timeout, _CONNECT_SECONDS)),
            max_retries=_RETRIES,
            on_retry=lambda retry: self._tell_of_wait(retry.planned_delay),
        )
        self.url = _scrubbed(str(sdk.base_url).rstrip("/"), self.key)
        self._provider = OpenAICompatibleProvider("endpoint", openai_client=sdk)
        # Ollama silently ignores `max_completion_tokens`, whereas servers that need it say so.
        self._quirks = frozenset(() if url else ("no_max_tokens",))
        profile = self._provider.model_profile(self._name) or {}
        if profile.get("openai_supports_reasoning") and profile.get("thinking_enabled_by_default"):
            self._quirks |= {"no_temperature"}
        self._most_extra_tokens = math.inf
        # The library is asynchronous, and the caller's thread may have an event loop running already.
        self._resources = ExitStack()
        self._portal = self._resources.enter_context(start_blocking_portal())
        self._resources.callback(self._portal.call, sdk.close)

    def close(self) -> None:
        self._resources.close()

    def complete(self, request: Request, extra_tokens: int) -> Completion:
        """Sends the request, and waits for its completion. Raises `HaltError` if no request can succeed."""
        future = self._portal.start_task_soon(self._with_largest_cap, request, extra_tokens)
        try:
            # In short spells, as Ctrl-C does not wake a worker thread.
            while not wait([future], timeout=0.2).done:
                raise_if_cancelled()
            return future.result()
        finally:
            future.cancel()

    async def _with_largest_cap(self, request: Request, extra_tokens: int) -> Completion:
        """Sends the request with the `extra_tokens` on its cap, halved until the endpoint takes them."""
        extra = wanted = int(min(extra_tokens, self._most_extra_tokens))
        while (completion := await self._negotiate(request, request.cap + extra)).is_fault and extra:
            extra = extra // 2 if extra > request.cap else 0
        if extra < wanted and not completion.is_fault:
            self._most_extra_tokens = extra
        return completion

    async def _negotiate(self, request: Request, cap: int) -> Completion:
        """Sends the request, and again without whatever is refused. It remembers only what led to a reply."""
        quirks = self._quirks
        while (completion := await self._send(request, cap, quirks)).ending in ("rejected", "no_tools"):
            untried = [name for name, words in _QUIRKS.items() if re.search(words, completion.content, re.I)]
            untried += ["no_schema", "no_json_mode"] if request.schema else []
            if not (untried := [name for name in untried if name not in quirks]):
                return completion
            quirks |= {untried[0]}
        if not completion.is_fault:
            self._quirks |= quirks
        if self._temperature is not None and "no_temperature" in self._quirks:
            self._reporter.note(f"{self._name} takes no temperature, so none is sent.")
        return completion

    async def _send(self, request: Request, cap: int, quirks: frozenset[str]) -> Completion:
        """Sends the request once, apart from retries, in the form that these quirks call for."""
        # The server decides what JSON it can enforce, whatever the library knows of the model's family.
        profile = OpenAIModelProfile(
            openai_chat_supports_max_completion_tokens="no_max_tokens" in quirks,
            json_schema_transformer=OpenAIJsonSchemaTransformer,
            supports_json_schema_output=True,
            supports_json_object_output="no_json_mode" not in quirks,
        )
        settings = OpenAIChatModelSettings(max_tokens=cap)
        if self._temperature is not None and "no_temperature" not in quirks:
            settings["temperature"] = self._temperature
        if request.tools and "no_reasoning" in quirks:
            settings["openai_reasoning_effort"] = "none"
        # The prompts describe the reply's form themselves, in fewer tokens than the library's template.
        parameters = ModelRequestParameters(
            function_tools=list(request.tools), prompted_output_template=False
        )
        if request.schema:
            parameters.output_mode = "prompted" if "no_schema" in quirks else "native"
            parameters.output_object = OutputObjectDefinition(request.schema, "reply", strict=True)
        system, prompt = _scrubbed(request.system), _scrubbed(request.prompt)
        if system and "no_system" in quirks:
            system, prompt = "", f"{system}\n\n{prompt}"
        opening = [chat.SystemPromptPart(system)] if system else []
        messages = [chat.ModelRequest([*opening, chat.UserPromptPart(prompt)]), *request.history]
        model = _LenientModel(self._name, provider=self._provider, profile=profile, settings=settings)
        send = partial(model_request, model, messages, model_request_parameters=parameters, instrument=False)
        try:
            try:
                return _completion_of(await send())
            except errors.ModelRateLimitError as error:
                if (error.retry_after or 0) > _RATE_LIMIT_SECONDS:
                    raise
                # The SDK's retries are over within seconds, unless a header asks for more.
                self._tell_of_wait(_RATE_LIMIT_SECONDS)
                await anyio.sleep(_RATE_LIMIT_SECONDS)
                return _completion_of(await send())
        except errors.ModelAPIError as error:
            return self._classify(error, request)
        except (AttributeError, TypeError) as error:
            # The SDK passes on JSON of any shape, and parts of it are read before it is validated.
            return Completion(content=f"it has an unknown form ({error})", ending="malformed")

    def _classify(self, error: errors.ModelAPIError, request: Request) -> Completion:
        """The error as a completion. Raises `HaltError`, with the remedy, if no other request can help."""
        said = one_line(_scrubbed(str(error.body or error.message), self.key), 2000)
        status = error.status_code if isinstance(error, errors.ModelHTTPError) else None
        if status == 413 or isinstance(error, errors.ModelContextWindowExceededError):
            return Completion(content=said, ending="overflow")
        # llama.cpp reports as a 500 whatever its template or parser raises, and OpenRouter no tools as a 404.
        for ending, words in _ENDINGS.items() if status in (400, 404, 422, 500, 501) else ():
            if re.search(words, said, re.I) and (request.tools or ending != "no_tools"):
                return Completion(content=said, ending=ending)
        for category, message in _FAILURES.items():
            if isinstance(error, category):
                failure = message.format(url=self.url, model=self._name, said=f"{status}: {said[:200]}")
                raise HaltError("endpoint_failed", failure) from None
        return Completion(content=said, ending="rejected" if status else "malformed")

    def _tell_of_wait(self, seconds: float) -> None:
        self._reporter.tell("doing", f"Waiting {math.ceil(seconds)} s to ask {self._name} again")


def _completion_of(response: chat.ModelResponse) -> Completion:
    """The parts of a response that are used, in the form that is cached."""
    details = response.provider_details or {}
    ending = "refusal" if "refusal" in details else details.get("finish_reason", "stop")
    return Completion(
        # Some chat templates write the opening tag themselves, so the reply has only the closing one.
        content=(details.get("refusal") or response.text or "").rpartition("</think>")[2].strip(),
        ending="broken_call" if "MALFORMED_FUNCTION_CALL" in ending else ending,
        prompt_tokens=response.usage.input_tokens,
        completion_tokens=response.usage.output_tokens,
        calls=response.tool_calls,
        # DeepSeek refuses a call that comes back without its thinking. That in tags has no id, and may go.
        thinking=[part for part in response.parts if isinstance(part, chat.ThinkingPart) and part.id],
    )


def _scrubbed(text: str, key: str = "") -> str:
    """The text without the API key, and without lone surrogates, which UTF-8 rejects."""
    text = text.encode(errors="replace").decode()
    return text.replace(key, "[key]") if len(key) >= _SHORTEST_SECRET else text
