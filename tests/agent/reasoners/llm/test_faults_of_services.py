"""The real client, against errors in the status, shape and words of the services that send them."""

from contextlib import ExitStack, closing

import pytest

from chat_server import Http, error, prompt_of, says
from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.client import Client, Question
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section, count_tokens
from ruleagent.agent.reasoners.llm.replies import ConfidenceReflection, Greeting
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings

READY, GOOD = Greeting(ready=True), {"ready": True}
NO_WAIT_IN_HEADERS = {"retry-after-ms": None}
CACHE_IS_FULL = Http(
    500, {"error": {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}}
)
LONG_QUESTION = Question(
    "",
    Prompt(
        "confidence_reflection",
        {"pairs": "", "typical": ""},
        {"rules": Section([f"rule number {n}" for n in range(2000)], 1)},
    ),
    ConfidenceReflection,
)


def question(number=0):
    return Question(f"Number {number}.", Prompt("greeting"), Greeting)


@pytest.fixture
def connect(server, tmp_path, short_waits):
    def connect(**options):
        settings = Settings(**{"llm": "tiny", "base_url": server.url, "llm_cache": tmp_path, **options})
        return clients.enter_context(closing(Client(settings, 20, Reporter(connect.told.append))))

    connect.told = []
    with ExitStack() as clients:
        yield connect


def caps(server):
    return [request["max_tokens"] for request in server.requests]


def assert_repeats_for_nothing(server, client, repeat, ask):
    server.requests.clear()
    ask(repeat)
    assert not server.requests
    assert repeat.exchanges == [exchange | {"cached": True} for exchange in client.exchanges]


@pytest.mark.parametrize(
    "cut_off",
    [
        says('{"rea', "length"),
        error(
            400,
            "Could not finish the message because max_tokens or model output limit was reached. "
            "Please try again with higher max_tokens.",
        ),
    ],
    ids=["gemini", "openai"],
)
def test_any_reply_that_thinking_cut_off_raises_the_cap(server, connect, cut_off):
    server.script["greeting"] = lambda request: GOOD if request["max_tokens"] > 8000 else cut_off
    client = connect()
    assert client.ask([question()]) == [READY]
    assert caps(server) == [1024, 13_024]
    assert_repeats_for_nothing(server, client, connect(), lambda client: client.ask([question()]))


def test_a_model_that_runs_on_gets_twice_the_cap_and_no_more(server, connect):
    server.script["greeting"] = lambda request: says('{"ready": "' + "on " * request["max_tokens"], "length")
    client = connect()
    for number in range(2):
        assert "cut off" in client.ask([question(number)])[0]
    assert caps(server) == [1024, 2048, 2048, 2048]


@pytest.mark.parametrize(
    "words",
    [
        "'max_tokens' or 'max_completion_tokens' is too large: {cap}. This model's maximum context length is "
        "6000 tokens and your request has 30 input tokens ({cap} > 6000 - 30).",
        "max_tokens={cap} cannot be greater than max_model_len=6000. Please request fewer output tokens.",
        "This model's maximum context length is 6000 tokens. However, you requested {cap} output tokens.",
        "max_tokens is too large: {cap}. This model supports at most 6000 completion tokens.",
    ],
)
def test_a_refused_raise_is_halved_at_no_cost_to_the_prompt(server, connect, words):
    def thinker(request):
        cap = request["max_tokens"]
        if cap > 6000:
            return Http(400, {"object": "error", "message": words.format(cap=cap), "type": "BadRequestError"})
        return GOOD if cap > 3000 else says(None, "length")

    def ask(client):
        assert [client.ask([question(number)]) for number in range(3)] == [[READY]] * 3

    server.script["greeting"], client = thinker, connect()
    ask(client)
    assert caps(server) == [1024, 13_024, 7024, 4024, 4024, 4024]
    assert (client.context, len(client.exchanges)) == (4096, 4)
    assert_repeats_for_nothing(server, client, connect(), ask)


GEMINI_LIMIT = Http(
    429,
    [{"error": {"code": 429, "message": "You exceeded your current quota.", "status": "RESOURCE_EXHAUSTED"}}],
    NO_WAIT_IN_HEADERS,
)


def test_a_rate_limit_that_outlasts_the_retries_is_waited_out_once(server, connect):
    server.queue, client = [GEMINI_LIMIT] * 7, connect()
    assert client.ask([question()]) == [READY]
    server.script["greeting"] = GEMINI_LIMIT
    with pytest.raises(HaltError, match="Check your quota"):
        client.ask([question(1)])
    assert len(server.requests) == 16


@pytest.mark.parametrize(
    ("reply", "message", "requests"),
    [
        (Http(429, {"error": {"message": "No credits.", "type": "insufficient_quota"}}), "no quota left", 4),
        (error(402, "Insufficient Balance"), "no quota left", 1),
        (error(429, "Slow down.", **{"Retry-After": "3600"}), "Check your quota", 1),
    ],
)
def test_a_limit_that_no_short_wait_lifts_is_not_waited_out(server, connect, reply, message, requests):
    server.script["greeting"] = reply
    with pytest.raises(HaltError, match=message):
        connect().ask([question()])
    assert len(server.requests) == requests


def test_a_prompt_that_fills_llama_cpps_cache_is_shrunk_with_a_note(server, connect):
    server.script["review"] = lambda request: (
        {"reviews": []} if count_tokens(prompt_of(request)) < 2000 else CACHE_IS_FULL
    )
    client = connect()
    assert client.ask([LONG_QUESTION]) == [ConfidenceReflection(reviews=[])]
    assert len(client.exchanges) == 2 and client.context < 4096
    assert "--llm-concurrency" in connect.told[-1].text
    assert_repeats_for_nothing(server, client, connect(), lambda client: client.ask([LONG_QUESTION]))


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "System role not supported"),
        error(500, "System role not supported"),
        error(400, "Conversation roles must alternate user/assistant/user/assistant/..."),
        Http(400, [{"error": {"message": "Developer instruction is not enabled for models/gemma-3-27b-it"}}]),
    ],
    ids=["vllm", "llama.cpp", "mistral", "gemini"],
)
def test_a_refused_system_message_joins_the_users_for_good(server, connect, refusal):
    def ask(client):
        client.greet("run")
        assert [client.ask([question(number)]) for number in range(2)] == [[READY]] * 2

    server.script["greeting"] = lambda request: (
        refusal if request["messages"][0]["role"] == "system" else GOOD
    )
    client = connect()
    ask(client)
    assert len(client.exchanges) == 3
    assert [len(request["messages"]) for request in server.requests[-3:]] == [2, 1, 1]
    [message] = server.requests[-1]["messages"]
    assert message["role"] == "user" and message["content"].startswith("Number 1.\n\nThis checks")
    assert server.requests[-1]["response_format"]["type"] == "json_schema"
    assert_repeats_for_nothing(server, client, connect(), ask)


@pytest.mark.parametrize(
    ("scheme", "given", "context"), [("http", None, 4096), ("https", None, 32_768), ("https", 8192, 8192)]
)
def test_a_hosted_model_has_a_larger_context_by_default(server, tmp_path, scheme, given, context):
    settings = Settings(llm="tiny", base_url=server.url.replace("http", scheme), llm_cache=tmp_path)
    with closing(Client(settings.model_copy(update={"llm_context": given}), 1, Reporter())) as client:
        assert client.context == context
