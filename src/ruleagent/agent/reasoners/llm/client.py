"""Asking the model: within a budget, from the cache where possible, with one repair of a bad reply."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from platformdirs import user_cache_path
from pydantic import ValidationError

from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.endpoint import (
    TEMPLATE_TOKENS,
    Completion,
    Endpoint,
    EndpointError,
    Message,
    Request,
    base_url,
)
from ruleagent.agent.reasoners.llm.prompting import Prompt, count_tokens, fill
from ruleagent.agent.reasoners.llm.replies import Greeting, ReplyT, parse_reply, schema_of, without_thoughts
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import Workers
from ruleagent.core.settings import LEAST_CONTEXT, Settings

# MERGED Replies on disk, one file each, so that a repeated run costs nothing.


class ReplyCache:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder.expanduser() if folder else user_cache_path("ruleagent") / "llm"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise InputError(
                f"Cannot cache replies in {self._folder} ({error.strerror}). Pass another --llm-cache."
            ) from None

    def get(self, request: object) -> Completion | None:
        try:
            return Completion.model_validate_json(self._path(request).read_bytes())
        except (OSError, ValidationError):
            return None

    def put(self, request: object, completion: Completion) -> bool:
        """Whether it was stored. A full disk must not cost the run a reply that it has paid for."""
        try:
            handle, scratch = tempfile.mkstemp(dir=self._folder, suffix=".part")
            with os.fdopen(handle, "wb") as file:
                file.write(completion.model_dump_json().encode())
            Path(scratch).replace(self._path(request))
        except OSError:
            return False
        return True

    def _path(self, request: object) -> Path:
        return self._folder / f"{hashlib.sha256(json.dumps(request).encode()).hexdigest()}.json"


# MERGED The tokens that a prompt and its reply may take, corrected by what comes back.

LONGEST_REPLY = 4096
_LOCAL_CONTEXT, _HOSTED_CONTEXT = 4096, 32_768
# A reasoning model's thoughts count against the cap on its reply.
_THINKING_TOKENS = 12_000
# After an overflow: the most that is kept of the context, and of the size of the request.
_SHARE_OF_CONTEXT, _SHARE_OF_REQUEST = 0.6, 0.8


def starting_context(settings: Settings) -> int:
    local = (base_url(settings) or "").lower().startswith("http:")
    return settings.llm_context or (_LOCAL_CONTEXT if local else _HOSTED_CONTEXT)


@dataclass
class Allowance:
    context: int
    # Added to every cap, outside the context. The endpoint takes as much of it as it can.
    raise_of_cap: int = 0

    def adapt_to(self, outcomes: Sequence[tuple[Request, Completion]]) -> None:
        overflowed = [
            request.tokens for request, reply in outcomes if reply.ending in ("overflow", "crowded")
        ]
        if overflowed:
            smaller = min(self.context * _SHARE_OF_CONTEXT, min(overflowed) * _SHARE_OF_REQUEST)
            self.context = max(int(smaller), LEAST_CONTEXT)
        # A small model that runs on would fill any cap, at minutes for each thousand tokens.
        needed = [
            request.cap if _filled_with_answer(reply, request.cap + self.raise_of_cap) else _THINKING_TOKENS
            for request, reply in outcomes
            if reply.ending == "length"
        ]
        self.raise_of_cap = max([self.raise_of_cap, *needed])


def _filled_with_answer(reply: Completion, cap: int) -> bool:
    answer = without_thoughts(reply.content) + "".join(
        call["function"]["arguments"] for call in reply.tool_calls
    )
    return answer.startswith(("{", "```")) and count_tokens(answer) >= cap


DOES_NOT_FIT = "the prompt does not fit; raise --llm-context"
_MOST_FAULTS_IN_A_ROW = 4


@dataclass(frozen=True)
class Question(Generic[ReplyT]):
    system: str
    prompt: Prompt
    reply: type[ReplyT]
    # The values that keys of these names may take.
    choices: Mapping[str, Sequence[object]] = field(default_factory=dict)
    # What is wrong with a reply that has the right form, if anything.
    check: Callable[[ReplyT], str | None] = lambda _: None
    most_items: int | None = None


@dataclass(frozen=True)
class Fetched:
    request: Request
    completion: Completion
    cached: bool


class Client:
    """A call is one prompt and its reply. Cached calls count too, so that a repeat takes the same course."""

    def __init__(self, settings: Settings, most_calls: int, reporter: Reporter) -> None:
        self._settings, self._most_calls, self._reporter = settings, most_calls, reporter
        self._endpoint = Endpoint(settings, reporter)
        self._cache = ReplyCache(settings.llm_cache)
        self._allowance = Allowance(starting_context(settings))
        self._one_at_a_time = settings.llm_concurrency == 1
        self._run: object = None
        self._faults_in_a_row = 0
        # By cache key. They are stored once the endpoint answers again, so that an outage is not replayed.
        self._unstored_faults: list[tuple[object, Completion]] = []
        self.uses_tool_calls = False
        self.failure: str | None = None
        self.exchanges: list[dict[str, Any]] = []

    @property
    def calls_left(self) -> int:
        return self._most_calls - len(self.exchanges)

    @property
    def context(self) -> int:
        return self._allowance.context

    def greet(self, run: object) -> None:
        """Fail now on a wrong key, model or URL. Only a repeat of the same `run` is spared the call."""
        self._run = run
        question = Question("", Prompt("greeting"), Greeting)
        request = self._request(question, [{"role": "user", "content": fill("greeting")}])
        fetched = self._fetch(request, salt=(run, self._endpoint.key))
        if fetched is None:
            raise InputError(str(self.failure))
        completion = fetched.completion
        if completion.ending == "malformed":
            raise InputError(
                f"{self._endpoint.url} did not reply as a chat endpoint: {completion.content!r}. "
                "Check --base-url, which usually ends in /v1."
            )
        if completion.is_fault:
            raise InputError(
                f"{self._endpoint.url} rejected a first request: {completion.content[:200]}. "
                "Check --llm, --base-url and OPENAI_API_KEY."
            )
        self._answer(question, fetched, repair=False)
        self._adapt_to([fetched])
        if not fetched.cached and self._endpoint.temperature != self._settings.llm_temperature:
            self._reporter.note(f"{self._settings.llm} takes no temperature, so none is sent.")

    def ask(self, questions: Sequence[Question[ReplyT]]) -> list[ReplyT | str]:
        """Concurrently. For each question a valid reply, or else what was wrong with the last one."""
        if len(questions) > self.calls_left:
            raise HaltError("call_budget")
        answers = self._round([(question, None) for question in questions])
        problems = [(index, answer) for index, answer in enumerate(answers) if isinstance(answer, str)]
        problems = problems[: self.calls_left]
        repairs = self._round([(questions[index], problem) for index, problem in problems])
        for (index, _), answer in zip(problems, repairs, strict=True):
            answers[index] = answer
        return answers

    def send(self, request: Request) -> Fetched:
        """One turn of a conversation. It counts as a call once it is given to `settle`."""
        if self.calls_left < 1:
            raise HaltError("call_budget")
        # A conversation may come round to the same messages, and must not be held there by the cache.
        fetched = self._fetch(request, salt=len(self.exchanges))
        if fetched is None:
            raise HaltError("endpoint_failed", str(self.failure))
        return fetched

    def settle(
        self, fetched: Fetched, repair: bool, problem: str | None, calls: list[dict[str, Any]]
    ) -> None:
        self._record("tools", fetched, repair, problem, tool_calls=calls)
        self._adapt_to([fetched])
        self._halt_on_failure()

    def usage(self) -> dict[str, Any]:
        paid = [exchange for exchange in self.exchanges if not exchange["cached"]]
        replies = self.exchanges[1:]
        return {
            "model": self._settings.llm,
            "endpoint": self._endpoint.url,
            "calls": len(self.exchanges),
            "cached_calls": len(self.exchanges) - len(paid),
            "most_calls": self._most_calls,
            **{name: sum(each[name] for each in paid) for name in ("prompt_tokens", "completion_tokens")},
            "valid_replies": sum(exchange["problem"] is None for exchange in replies),
            "invalid_replies": sum(exchange["problem"] is not None for exchange in replies),
            "tool_calls": self.uses_tool_calls,
            "failure": self.failure,
        }

    def close(self) -> None:
        self._endpoint.close()

    def _round(self, asked: Sequence[tuple[Question[ReplyT], str | None]]) -> list[ReplyT | str]:
        fetched = self._fetch_all([self._fitted(question, problem) for question, problem in asked])
        # In order, so that neither the transcript nor later prompts depend on which reply came first.
        answers = [
            self._answer(question, each, problem is not None) if each else DOES_NOT_FIT
            for (question, problem), each in zip(asked, fetched, strict=True)
        ]
        if any(fetched):
            self._adapt_to([each for each in fetched if each])
        self._halt_on_failure()
        return answers

    def _halt_on_failure(self) -> None:
        if self.failure is not None:
            raise HaltError("endpoint_failed", self.failure)

    def _adapt_to(self, fetched: Sequence[Fetched]) -> None:
        self._allowance.adapt_to([(each.request, each.completion) for each in fetched])
        faults = [each.completion for each in fetched if each.completion.is_fault]
        while self._unstored_faults and not faults:
            self._store(*self._unstored_faults.pop())
        self._faults_in_a_row = self._faults_in_a_row + 1 if len(faults) == len(fetched) else 0
        if self._faults_in_a_row >= _MOST_FAULTS_IN_A_ROW:
            self.failure = f"{self._endpoint.url} keeps rejecting requests: {faults[-1].content[:200]}"

    @property
    def _reply_tokens(self) -> int:
        return min(self.context // 4, LONGEST_REPLY)

    def _fitted(self, question: Question[Any], problem: str | None) -> Request | None:
        """None if it cannot fit. A repair does not quote the bad reply, which would crowd the context."""
        repair = "" if problem is None else "\n\n" + fill("repair", problem=problem)
        room = self.context - self._reply_tokens - TEMPLATE_TOKENS - count_tokens(question.system + repair)
        text = question.prompt.within(room)
        if text is None:
            return None
        messages = [
            {"role": "system", "content": question.system},
            {"role": "user", "content": text + repair},
        ]
        return self._request(question, messages)

    def _request(self, question: Question[Any], messages: list[Message]) -> Request:
        schema = schema_of(question.reply, question.choices, question.most_items)
        return Request(messages, self._reply_tokens, schema)

    def _fetch_all(self, requests: Sequence[Request | None]) -> list[Fetched | None]:
        def beside_others(request: Request | None) -> Fetched | None:
            if request is None or self._one_at_a_time or len(requests) == 1:
                return None
            return self._fetch(request, alone=False)

        together = Workers(self._settings.llm_concurrency).map(beside_others, requests)
        return [
            fetched or (self._fetch(request) if request else None)
            for request, fetched in zip(requests, together, strict=True)
        ]

    def _fetch(self, request: Request, salt: object = None, alone: bool = True) -> Fetched | None:
        """None if the endpoint has failed, or if the request must be sent again alone."""
        settings, raise_of_cap = self._settings, self._allowance.raise_of_cap
        sampling = (settings.llm, settings.llm_temperature, settings.seed, request.cap + raise_of_cap)
        key = (self._endpoint.url, sampling, request.messages, request.schema or request.tools, salt)
        # A fault steers the run, so a repeat needs it. Other runs ask anew, as the server may have changed.
        fault_key = (key, self._run, len(self.exchanges))
        if completion := self._cache.get(fault_key) or self._cache.get(key):
            return Fetched(request, completion, cached=True)
        if self.failure is not None:
            return None
        try:
            completion = self._endpoint.complete(request, raise_of_cap)
        except EndpointError as error:
            self.failure = str(error)
            return None
        if completion.ending == "crowded" and not alone:
            self._one_at_a_time = True
            self._reporter.note(f"{self._endpoint.url} ran out of context, so requests now go one at a time.")
            return None
        if completion.is_fault:
            self._unstored_faults.append((fault_key, completion))
        else:
            self._store(key, completion)
        return Fetched(request, completion, cached=False)

    def _store(self, key: object, completion: Completion) -> None:
        if not self._cache.put(key, completion):
            self._reporter.note("Replies cannot be cached, so a repeat will pay for them again.")

    def _answer(self, question: Question[ReplyT], fetched: Fetched, repair: bool) -> ReplyT | str:
        answer = _judged(question, fetched.completion)
        self._record(question.prompt.template, fetched, repair, answer if isinstance(answer, str) else None)
        return answer

    def _record(self, purpose: str, fetched: Fetched, repair: bool, problem: str | None, **more: Any) -> None:
        self.exchanges.append(
            {
                "call": len(self.exchanges) + 1,
                "purpose": purpose,
                "repair": repair,
                "cached": fetched.cached,
                "messages": fetched.request.messages,
                **fetched.completion.model_dump(exclude={"tool_calls", "thinking"}),
                **more,
                "problem": problem,
            }
        )


def _judged(question: Question[ReplyT], completion: Completion) -> ReplyT | str:
    if completion.problem:
        return completion.problem
    if not without_thoughts(completion.content):
        return "it was empty"
    try:
        reply = parse_reply(completion.content, question.reply)
    except ValueError as error:
        return one_line(str(error), 160)
    return question.check(reply) or reply
