"""Asking the model: within a budget, from the cache where possible, with one repair of a bad reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.cache import ReplyCache
from ruleagent.agent.reasoners.llm.endpoint import Completion, Endpoint, EndpointError
from ruleagent.agent.reasoners.llm.prompting import Prompt, count_tokens, fill, one_line
from ruleagent.agent.reasoners.llm.replies import Greeting, ReplyT, parse_reply, schema_of, without_thoughts
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import LEAST_CONTEXT, Settings
from ruleagent.core.threads import Workers

_LONGEST_REPLY = 4096
# For the markup that a server's chat template puts around the messages.
_TEMPLATE_TOKENS = 64
# A reasoning model's thoughts count against the cap on its reply.
_THINKING_TOKENS = 12_000
_SHRINK_ON_OVERFLOW = 0.6
_PROBLEMS = {
    "length": "it was cut off at the token limit",
    "refusal": "the model declined",
    "content_filter": "a content filter stopped it",
    "overflow": "the prompt overflowed the model's context",
    "rejected": "the endpoint rejected the request",
    "malformed": "the endpoint sent no chat reply",
}
# These say nothing about the model, so they are not cached. Several in a row mean a dead endpoint.
_FAULTS = ("overflow", "rejected", "malformed")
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


class Client:
    """A call is one prompt and its reply. Cached calls count too, so that a repeat takes the same course."""

    def __init__(self, settings: Settings, most_calls: int, reporter: Reporter) -> None:
        self._settings, self._most_calls, self._reporter = settings, most_calls, reporter
        self._endpoint = Endpoint(settings)
        self._cache = ReplyCache(settings.llm_cache)
        self._context, self._thinking = settings.llm_context, 0
        self._faults_in_a_row, self._refused_thinking = 0, False
        self.failure: str | None = None
        self.exchanges: list[dict[str, Any]] = []

    @property
    def calls_left(self) -> int:
        return self._most_calls - len(self.exchanges)

    @property
    def context(self) -> int:
        return self._context

    def greet(self, run: object) -> None:
        """Fail now on a wrong key, model or URL. Only a repeat of the same `run` is spared the call."""
        question = Question("", Prompt("greeting"), Greeting)
        messages = [{"role": "user", "content": fill("greeting")}]
        completion, cached = self._fetch(messages, question, salt=(run, self._endpoint.key))
        if completion is None:
            raise InputError(str(self.failure))
        if completion.ending == "malformed":
            raise InputError(
                f"{self._endpoint.url} did not reply as a chat endpoint: {completion.content!r}. "
                "Check --base-url, which usually ends in /v1."
            )
        if completion.ending in _FAULTS:
            raise InputError(
                f"{self._endpoint.url} rejected a first request: {completion.content[:200]}. "
                "Check --llm, --base-url and OPENAI_API_KEY."
            )
        self._record(question, messages, completion, cached, repair=False)
        self._adapt_to([completion])
        if not cached and self._endpoint.temperature != self._settings.llm_temperature:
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
            "failure": self.failure,
        }

    def close(self) -> None:
        self._endpoint.close()

    def _round(self, asked: Sequence[tuple[Question[ReplyT], str | None]]) -> list[ReplyT | str]:
        prompts = [(self._messages(question, problem), question) for question, problem in asked]
        fetched = Workers(self._settings.llm_concurrency).map(
            lambda job: self._fetch(*job) if job[0] else (None, False), prompts
        )
        # In order, so that neither the transcript nor later prompts depend on which reply came first.
        answers = [
            self._record(question, messages, completion, cached, problem is not None)
            if completion
            else "the prompt does not fit --llm-context"
            for (messages, question), (_, problem), (completion, cached) in zip(
                prompts, asked, fetched, strict=True
            )
        ]
        if completions := [completion for completion, _ in fetched if completion]:
            self._adapt_to(completions)
        if self.failure is not None:
            raise HaltError("endpoint_failed", self.failure)
        return answers

    def _adapt_to(self, completions: list[Completion]) -> None:
        endings = {completion.ending for completion in completions}
        if self._thinking and endings & {"overflow", "rejected"}:
            self._thinking, self._refused_thinking = 0, True
        elif "overflow" in endings:
            self._context = max(int(self._context * _SHRINK_ON_OVERFLOW), LEAST_CONTEXT)
        elif not self._refused_thinking and any(
            each.ending == "length" and not without_thoughts(each.content) for each in completions
        ):
            self._thinking = _THINKING_TOKENS
        self._faults_in_a_row = self._faults_in_a_row + 1 if endings.issubset(_FAULTS) else 0
        if self._faults_in_a_row >= _MOST_FAULTS_IN_A_ROW:
            self.failure = f"{self._endpoint.url} keeps rejecting requests: {completions[-1].content[:200]}"

    @property
    def _reply_tokens(self) -> int:
        return min(self._context // 4, _LONGEST_REPLY)

    def _messages(self, question: Question[Any], problem: str | None) -> list[dict[str, str]]:
        """Empty if they cannot fit. A repair does not quote the bad reply, which would crowd the context."""
        repair = "" if problem is None else "\n\n" + fill("repair", problem=problem)
        room = self._context - self._reply_tokens - _TEMPLATE_TOKENS - count_tokens(question.system + repair)
        text = question.prompt.within(room)
        if text is None:
            return []
        return [{"role": "system", "content": question.system}, {"role": "user", "content": text + repair}]

    def _fetch(
        self, messages: list[dict[str, str]], question: Question[Any], salt: object = None
    ) -> tuple[Completion | None, bool]:
        settings, schema = self._settings, schema_of(question.reply, question.choices, question.most_items)
        cap = self._reply_tokens + self._thinking
        sampling = (settings.llm, settings.llm_temperature, settings.seed, cap)
        request = (self._endpoint.url, sampling, messages, schema, salt)
        if completion := self._cache.get(request):
            return completion, True
        if self.failure is not None:
            return None, False
        try:
            completion = self._endpoint.complete(messages, schema, cap)
        except EndpointError as error:
            self.failure = str(error)
            return None, False
        if completion.ending not in _FAULTS and not self._cache.put(request, completion):
            self._reporter.note("Replies cannot be cached, so a repeat will pay for them again.")
        return completion, False

    def _record(
        self, question: Question[ReplyT], messages: object, completion: Completion, cached: bool, repair: bool
    ) -> ReplyT | str:
        answer = _judged(question, completion)
        self.exchanges.append(
            {
                "call": len(self.exchanges) + 1,
                "purpose": question.prompt.template,
                "repair": repair,
                "cached": cached,
                "messages": messages,
                **completion.model_dump(),
                "problem": answer if isinstance(answer, str) else None,
            }
        )
        return answer


def _judged(question: Question[ReplyT], completion: Completion) -> ReplyT | str:
    if completion.ending in _PROBLEMS:
        return _PROBLEMS[completion.ending]
    if not without_thoughts(completion.content):
        return "it was empty"
    try:
        reply = parse_reply(completion.content, question.reply)
    except ValueError as error:
        return one_line(str(error), 160)
    return question.check(reply) or reply
