"""One request to an OpenAI-compatible endpoint, in whichever dialect that endpoint speaks."""

import json
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import openai
from pydantic import BaseModel, Field

from ruleagent.agent.reasoners.llm.prompting import one_line
from ruleagent.agent.reasoners.llm.replies import portable
from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings, url_problem

# The SDK retries time-outs, 408, 409, 429 and 5xx, and honours Retry-After.
_RETRIES = 3
_CONNECT_SECONDS = 10
# Shorter keys are the placeholders that local servers ask for, and occur in ordinary text.
_SHORTEST_SECRET = 8
_FORMATS = ("schema", "portable schema", "json_object", None)
_REJECTED = (400, 413, 422)
_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|(prompt|input) is too long|exceeds the maximum number of tokens", re.I
)


class EndpointError(Exception):
    """The endpoint cannot be used, even after retries. The message names the cause and the remedy."""


class Completion(BaseModel):
    content: str = ""
    # The endpoint's finish reason, or "refusal", "overflow", "rejected" or "malformed".
    ending: str = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Message(BaseModel):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Response(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


@dataclass(frozen=True)
class _Dialect:
    temperature: float | None
    # Ollama silently ignores the newer name, whereas those that need it say so.
    cap_field: str = "max_tokens"
    response_format: str | None = _FORMATS[0]

    def after(self, complaint: str) -> "_Dialect | None":
        """What to try next, having been rejected in these words."""
        if self.cap_field == "max_tokens" and re.search("max_(completion_)?tokens", complaint):
            return replace(self, cap_field="max_completion_tokens")
        if self.temperature is not None and "temperature" in complaint:
            return replace(self, temperature=None)
        if self.response_format is None:
            return None
        return replace(self, response_format=_FORMATS[_FORMATS.index(self.response_format) + 1])


class Endpoint:
    def __init__(self, settings: Settings) -> None:
        self.key = os.environ.get("OPENAI_API_KEY", "").strip()
        url = settings.base_url or os.environ.get("OPENAI_BASE_URL") or None
        if url and (problem := url_problem(url)):
            raise InputError(f"OPENAI_BASE_URL cannot be used: {problem}.")
        if not (self.key or url):
            raise InputError("--llm needs a key in OPENAI_API_KEY, or --base-url for a server of your own.")
        if not (self.key.isascii() and self.key.isprintable()):
            raise InputError("OPENAI_API_KEY holds a character that no key has. Set it again.")
        self._sdk = openai.OpenAI(
            api_key=self.key or "none",
            base_url=url,
            max_retries=_RETRIES,
            timeout=openai.Timeout(settings.llm_timeout, connect=min(settings.llm_timeout, _CONNECT_SECONDS)),
        )
        self.url = self._redacted(str(self._sdk.base_url).rstrip("/"))
        self._model = str(settings.llm)
        self._dialect = _Dialect(settings.llm_temperature)

    @property
    def temperature(self) -> float | None:
        return self._dialect.temperature

    def close(self) -> None:
        self._sdk.close()

    def complete(self, messages: list[dict[str, str]], schema: dict[str, Any], cap: int) -> Completion:
        dialect: _Dialect | None = self._dialect
        complaint = ""
        while dialect is not None:
            try:
                body = self._post(messages, schema, cap, dialect)
            except openai.APIStatusError as error:
                complaint = one_line(self._redacted(str(error.body or error.message)), 600)
                if error.status_code not in _REJECTED:
                    raise EndpointError(self._explained(error.status_code, complaint)) from None
                if error.status_code == 413 or _OVERFLOW.search(complaint):
                    return Completion(content=complaint, ending="overflow")
                if "content_filter" in complaint:
                    return Completion(content=complaint, ending="content_filter")
                dialect = dialect.after(complaint)
            except openai.APITimeoutError:
                raise EndpointError(
                    f"{self.url} timed out {_RETRIES + 1} times. For a slow model, raise --llm-timeout."
                ) from None
            except openai.APIError:
                raise EndpointError(
                    f"Cannot reach {self.url}. Check --base-url, and that the server is running."
                ) from None
            else:
                # Only now, so that a rejection for another cause gives up nothing for good.
                self._dialect = dialect
                return self._read(body)
        return Completion(content=complaint, ending="rejected")

    def _post(self, messages: Any, schema: dict[str, Any], cap: int, dialect: _Dialect) -> str:
        extra: dict[str, Any] = {dialect.cap_field: cap}
        if dialect.temperature is not None:
            extra["temperature"] = dialect.temperature
        if dialect.response_format == "json_object":
            extra["response_format"] = {"type": "json_object"}
        elif dialect.response_format is not None:
            sent = schema if dialect.response_format == "schema" else portable(schema)
            named = {"name": "reply", "strict": True, "schema": sent}
            extra["response_format"] = {"type": "json_schema", "json_schema": named}
        # Raw, as the SDK's own parsing passes on whatever a server sends, web pages included.
        raw = self._sdk.chat.completions.with_raw_response
        return str(raw.create(model=self._model, messages=messages, **extra).http_response.text)

    def _read(self, body: str) -> Completion:
        try:
            # A reply that was cut off may end in half a character.
            mended = json.dumps(json.loads(body), ensure_ascii=False).encode(errors="replace").decode()
            response = _Response.model_validate_json(self._redacted(mended))
        except (ValueError, RecursionError):
            return Completion(content=one_line(self._redacted(body), 200), ending="malformed")
        choice, usage = response.choices[0], response.usage or _Usage()
        content = choice.message.content or ""
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content if part.get("type") == "text")
        return Completion(
            content=choice.message.refusal or content,
            ending="refusal" if choice.message.refusal else choice.finish_reason or "stop",
            prompt_tokens=usage.prompt_tokens or 0,
            completion_tokens=usage.completion_tokens or 0,
        )

    def _explained(self, status: int, complaint: str) -> str:
        # These replies tend to quote part of the key.
        if status in (401, 403):
            return f"{self.url} refused the key for {self._model!r} ({status}). Check OPENAI_API_KEY."
        if status in (404, 405):
            return (
                f"{self.url} has no chat model {self._model!r} ({status}: {complaint[:200]}). "
                "Check --llm, and --base-url, which usually ends in /v1."
            )
        remedy = "Check your quota, or lower --llm-concurrency" if status == 429 else "Try again later"
        return f"{self.url} keeps failing ({status}: {complaint[:200]}). {remedy}."

    def _redacted(self, text: str) -> str:
        return text.replace(self.key, "[key]") if len(self.key) >= _SHORTEST_SECRET else text
