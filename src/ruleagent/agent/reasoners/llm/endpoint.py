"""One request to an OpenAI-compatible endpoint, in whichever dialect that endpoint speaks."""

import math
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import openai

from ruleagent.agent.reasoners.llm import retries
from ruleagent.agent.reasoners.llm.complaints import cause_of, quota_is_spent
from ruleagent.agent.reasoners.llm.completion import Completion, read_completion
from ruleagent.agent.reasoners.llm.replies import mended, portable
from ruleagent.agent.reasoners.llm.request import Request
from ruleagent.core.errors import InputError
from ruleagent.core.lines import one_line
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings, url_problem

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
        raw, retries_left = self._sdk.chat.completions.with_raw_response, retries.Retries()
        while True:
            try:
                response = raw.create(model=self._model, **body).http_response
                return read_completion(self._redacted(response.text))
            except openai.APIStatusError as error:
                status = error.status_code
                complaint = one_line(self._redacted(str(error.body or error.message)), _LONGEST_COMPLAINT)
                if cause := cause_of(status, complaint, "tools" in body):
                    return Completion(content=one_line(complaint, 600), ending=cause)
                stated = retries.stated_wait(error.response.headers, complaint)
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
            retries.pause(wait)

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
