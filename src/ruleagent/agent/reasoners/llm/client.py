"""Asking the model: within a budget, from the cache where possible, with one repair of a bad reply."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

from platformdirs import user_cache_path
from pydantic import ValidationError

from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.endpoint import Completion, Endpoint, Request, base_url
from ruleagent.agent.reasoners.llm.prompting import Prompt, count_tokens, fill
from ruleagent.agent.reasoners.llm.replies import Greeting, ReplyT, parse_reply, reply_schema
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import Workers
from ruleagent.core.settings import MIN_LLM_CONTEXT, Settings

DOES_NOT_FIT = "the prompt does not fit; raise --llm-context"
# Some hosted models refuse a larger cap on a reply.
LONGEST_REPLY = 4096
# Where none is given. Local servers often run with a small context.
_LOCAL_CONTEXT, _HOSTED_CONTEXT = 4096, 32_768
# A reasoning model's thoughts count against the cap on its reply.
_THINKING_TOKENS = 12_000
# After an overflow: the most that is kept of the context, and of the size of the request.
_SHARE_OF_CONTEXT, _SHARE_OF_REQUEST = 0.6, 0.8
# Two questions and their repairs. After so many faults the endpoint counts as dead.
_MOST_FAULTS_IN_A_ROW = 4


def starting_context(settings: Settings) -> int:
    """The size of the model's context in tokens: as given, or else a default for a local or hosted model."""
    local = (base_url(settings) or "").lower().startswith("http:")
    return settings.llm_context or (_LOCAL_CONTEXT if local else _HOSTED_CONTEXT)


@dataclass(frozen=True)
class Question(Generic[ReplyT]):
    """A prompt for the model, with the type that its reply must have and any further checks on it."""

    system: str
    prompt: Prompt
    reply: type[ReplyT]
    # The values that keys of these names may take.
    choices: Mapping[str, Sequence[object]] = field(default_factory=dict)
    # What is wrong with a reply that has the right form, if anything.
    check: Callable[[ReplyT], str | None] = lambda _: None
    most_items: int | None = None
    # For a repair: what was wrong with the last reply. That is not quoted, as it would crowd the context.
    problem: str | None = None

    def request(self, context: int) -> Request | None:
        """The request, with the prompt cut to fit a context of so many tokens. None if it cannot fit."""
        repair = "" if self.problem is None else "\n\n" + fill("repair", problem=self.problem)
        schema = reply_schema(self.reply, self.choices, self.most_items)
        bare = Request(self.system, repair, min(context // 4, LONGEST_REPLY), schema)
        text = self.prompt.within(context - bare.tokens)
        return None if text is None else replace(bare, prompt=text + repair)

    def parse(self, completion: Completion) -> ReplyT | str:
        """The valid reply in a completion, or else text that says what is wrong with it."""
        if completion.problem or not completion.content:
            return completion.problem or "it was empty"
        try:
            reply = parse_reply(completion.content, self.reply)
        except ValueError as error:
            return one_line(str(error), 160)
        return self.check(reply) or reply


@dataclass(frozen=True)
class Exchange:
    """A request with its completion, which came from the endpoint or from the cache."""

    request: Request
    completion: Completion
    cached: bool


class _ReplyCache:
    """Completions on disk, one file for each request, so that a repeated run costs nothing."""

    def __init__(self, folder: Path | None, reporter: Reporter) -> None:
        self._folder = folder.expanduser() if folder else user_cache_path("ruleagent") / "llm"
        self._reporter = reporter
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise InputError(
                f"Cannot cache replies in {self._folder} ({error.strerror}). Pass another --llm-cache."
            ) from None

    def get(self, key: object) -> Completion | None:
        try:
            return Completion.model_validate_json(self._path(key).read_bytes())
        except (OSError, ValidationError):
            return None

    def put(self, key: object, completion: Completion) -> None:
        """Stores a completion. A failure is only noted, as a full disk must not cost the run a paid reply."""
        try:
            with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".part", delete=False) as file:
                file.write(completion.model_dump_json().encode())
            Path(file.name).replace(self._path(key))
        except OSError:
            self._reporter.note("Replies cannot be cached, so a repeat will pay for them again.")

    def _path(self, key: object) -> Path:
        return self._folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"


class Client:
    """Calls the model within a budget. Cached calls count too, so that a repeat takes the same course."""

    def __init__(self, settings: Settings, most_calls: int, reporter: Reporter) -> None:
        self._settings, self._most_calls, self.reporter = settings, most_calls, reporter
        self._cache, self._endpoint = _ReplyCache(settings.llm_cache, reporter), Endpoint(settings, reporter)
        # Both are corrected by what comes back. The extra tokens are added to every cap, outside the context.
        self.context, self._extra_tokens = starting_context(settings), 0
        self._run: object = None
        self._faults_in_a_row = 0
        # By cache key. They are stored once the endpoint answers again, so that an outage is not replayed.
        self._unstored_faults: list[tuple[object, Completion]] = []
        self._failure: str | None = None
        self.uses_tool_calls = False
        self.exchanges: list[dict[str, Any]] = []

    @property
    def calls_left(self) -> int:
        return self._most_calls - len(self.exchanges)

    def greet(self, run: object) -> None:
        """Makes a first call, to fail early on a wrong key, model or URL. It is cached for the same `run`."""
        self._run, question = run, Question("", Prompt("greeting"), Greeting)
        if (exchange := self._fetch(question.request(self.context), salt=(run, self._endpoint.key))) is None:
            raise InputError(str(self._failure))
        if (completion := exchange.completion).is_fault:
            did = (
                "rejected a first request"
                if completion.ending != "malformed"
                else "did not reply as a chat endpoint"
            )
            raise InputError(
                f"{self._endpoint.url} {did}: {completion.content[:200]}. "
                "Check --llm, OPENAI_API_KEY and --base-url, which usually ends in /v1."
            )
        self._parse_and_record(question, exchange)
        self.adapt_to([exchange])

    def ask(self, questions: Sequence[Question[ReplyT]]) -> list[ReplyT | str]:
        """Asks concurrently, with one repair each. An answer is a valid reply, or text on what was wrong."""
        if len(questions) > self.calls_left:
            raise HaltError("call_budget")
        answers = self._ask_once(questions)
        failed = [index for index, answer in enumerate(answers) if isinstance(answer, str)][: self.calls_left]
        repairs = [replace(questions[index], problem=str(answers[index])) for index in failed]
        for index, answer in zip(failed, self._ask_once(repairs), strict=True):
            answers[index] = answer
        return answers

    def send(self, request: Request) -> Exchange:
        """Sends one turn of a conversation. It counts as a call once it is given to `record`."""
        if self.calls_left < 1:
            raise HaltError("call_budget")
        # A conversation may come round to the same messages, and must not be held there by the cache.
        if (exchange := self._fetch(request, salt=len(self.exchanges))) is None:
            raise HaltError("endpoint_failed", str(self._failure))
        return exchange

    def record(
        self, purpose: str, exchange: Exchange, repair: bool, problem: str | None, **more: Any
    ) -> None:
        """Adds an exchange to the transcript, which spends one call of the budget."""
        self.exchanges.append(
            {
                "call": len(self.exchanges) + 1,
                "purpose": purpose,
                "repair": repair,
                "cached": exchange.cached,
                "messages": exchange.request.messages,
                **exchange.completion.model_dump(exclude={"calls", "thinking"}),
                **more,
                "problem": problem,
            }
        )

    def adapt_to(self, exchanges: Sequence[Exchange]) -> None:
        """Shrinks the context on an overflow, raises the cap on a cut-off, and halts on a dead endpoint."""
        if too_long := [sent for sent in exchanges if sent.completion.ending == "overflow"]:
            shortest = min(sent.request.tokens for sent in too_long)
            smaller = min(self.context * _SHARE_OF_CONTEXT, shortest * _SHARE_OF_REQUEST)
            self.context = max(int(smaller), MIN_LLM_CONTEXT)
            self.reporter.note(
                "A prompt overflowed the model's context, so later ones are shorter. Lower --llm-context, "
                "or --llm-concurrency where requests share a context, as in llama.cpp."
            )
        cut_off = [sent for sent in exchanges if sent.completion.ending == "length"]
        needed = [_extra_tokens_needed(sent, self._extra_tokens) for sent in cut_off]
        self._extra_tokens = max([self._extra_tokens, *needed])
        if faults := [sent.completion for sent in exchanges if sent.completion.is_fault]:
            self._faults_in_a_row = self._faults_in_a_row + 1 if len(faults) == len(exchanges) else 0
            if self._faults_in_a_row >= _MOST_FAULTS_IN_A_ROW:
                self._failure = f"{self._endpoint.url} keeps rejecting requests: {faults[-1].content[:200]}"
        elif exchanges:
            self._faults_in_a_row = 0
            while self._unstored_faults:
                self._cache.put(*self._unstored_faults.pop())
        if self._failure is not None:
            raise HaltError("endpoint_failed", self._failure)

    def usage(self) -> dict[str, Any]:
        """The totals of calls, tokens and valid replies, for the run's summary."""
        paid = [exchange for exchange in self.exchanges if not exchange["cached"]]
        replies = self.exchanges[1:]
        return {
            "model": self._settings.llm,
            "endpoint": self._endpoint.url,
            "calls": len(self.exchanges),
            "cached_calls": len(self.exchanges) - len(paid),
            "most_calls": self._most_calls,
            **{name: sum(call[name] for call in paid) for name in ("prompt_tokens", "completion_tokens")},
            "valid_replies": sum(exchange["problem"] is None for exchange in replies),
            "invalid_replies": sum(exchange["problem"] is not None for exchange in replies),
            "tool_calls": self.uses_tool_calls,
            "failure": self._failure,
        }

    def close(self) -> None:
        self._endpoint.close()

    def _ask_once(self, questions: Sequence[Question[ReplyT]]) -> list[ReplyT | str]:
        """Sends the questions together, and makes no repairs."""
        requests = [question.request(self.context) for question in questions]
        exchanges = Workers(self._settings.llm_concurrency).map(self._fetch, requests)
        # In order, so that neither the transcript nor later prompts depend on which reply came first.
        answers = list(map(self._parse_and_record, questions, exchanges))
        self.adapt_to(list(filter(None, exchanges)))
        return answers

    def _fetch(self, request: Request | None, salt: object = None) -> Exchange | None:
        """Gets a completion from the cache or the endpoint. None if that failed."""
        if request is None:
            return None
        settings = self._settings
        sampling = (settings.llm, settings.llm_temperature, settings.seed, request.cap + self._extra_tokens)
        key = (self._endpoint.url, sampling, request.messages, request.schema or request.tools_text, salt)
        # A fault steers the run, so a repeat needs it. Other runs ask anew, as the server may have changed.
        fault_key = (key, self._run, len(self.exchanges))
        if completion := self._cache.get(fault_key) or self._cache.get(key):
            return Exchange(request, completion, cached=True)
        if self._failure is not None:
            return None
        try:
            completion = self._endpoint.complete(request, self._extra_tokens)
        except HaltError as error:
            # Held back until the replies to the other requests are in the transcript.
            self._failure = str(error)
            return None
        if completion.is_fault:
            self._unstored_faults.append((fault_key, completion))
        else:
            self._cache.put(key, completion)
        return Exchange(request, completion, cached=False)

    def _parse_and_record(self, question: Question[ReplyT], exchange: Exchange | None) -> ReplyT | str:
        if exchange is None:
            return DOES_NOT_FIT
        answer = question.parse(exchange.completion)
        problem = answer if isinstance(answer, str) else None
        self.record(question.prompt.template, exchange, question.problem is not None, problem)
        return answer


def _extra_tokens_needed(cut_off: Exchange, extra_tokens: int) -> int:
    """The tokens to add to the cap after a cut-off reply: many if it was thinking, else as many again."""
    reply, cap = cut_off.completion, cut_off.request.cap
    answer = "".join([reply.content, *(str(call.args) for call in reply.calls)])
    # A small model that runs on would fill any cap, at minutes for each thousand tokens.
    runs_on = answer.startswith(("{", "```")) and count_tokens(answer) >= cap + extra_tokens
    return cap if runs_on else _THINKING_TOKENS
