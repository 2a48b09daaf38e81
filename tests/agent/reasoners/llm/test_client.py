"""The real client, against each way in which endpoints differ or fail."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time

import pytest

from chat_server import KEY, ChatServer, Http, error, prompt_of, says
from ruleagent import InputError
from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.client import Client, Question
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section, count_tokens
from ruleagent.agent.reasoners.llm.replies import ConfidenceReflection, Greeting
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings

READY = Greeting(ready=True)
GOOD = '{"ready": true}'
QUESTION = Question("Be brief.", Prompt("greeting"), Greeting)


@pytest.fixture
def connect(server, tmp_path, short_waits):
    clients, notes = [], []

    def connect(most_calls=20, **options):
        settings = Settings(**{"llm": "tiny", "base_url": server.url, "llm_cache": tmp_path, **options})
        clients.append(Client(settings, most_calls, Reporter(notes.append)))
        return clients[-1]

    connect.notes = notes
    yield connect
    for client in clients:
        client.close()


def numbered(count):
    return [Question(f"Number {n}.", Prompt("greeting"), Greeting) for n in range(count)]


def test_a_request_has_a_strict_schema_the_older_cap_and_no_temperature(server, connect):
    assert connect().ask([QUESTION]) == [READY]
    [request] = server.requests
    assert set(request) == {"model", "messages", "stream", "max_tokens", "response_format"}
    assert request["response_format"]["json_schema"]["strict"] is True
    assert server.keys == [f"Bearer {KEY}"]


def test_rejected_parameters_are_dropped_once_and_for_all(server, connect):
    def strict(request):
        if "max_tokens" in request:
            return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return error(400, "`temperature` is deprecated for this model.") if "temperature" in request else GOOD

    server.script["greeting"] = strict
    client = connect(llm_temperature=0.2)
    client.greet("run")
    assert client.ask([QUESTION]) == [READY]
    assert len(server.requests) == 4
    assert set(server.requests[-1]) == {
        "model",
        "messages",
        "stream",
        "max_completion_tokens",
        "response_format",
    }
    assert "takes no temperature" in connect.notes[0].text


@pytest.mark.parametrize(("accepted", "requests"), [("json_object", 3), (None, 4)])
def test_without_schema_support_it_steps_down(server, connect, accepted, requests):
    server.script["greeting"] = lambda request: (
        GOOD
        if request.get("response_format", {}).get("type") == accepted
        else Http(422, [{"error": "unknown field"}])
    )
    client = connect()
    assert [client.ask([question]) for question in numbered(2)] == [[READY]] * 2
    assert len(server.requests) == requests


def test_a_known_reasoning_model_is_sent_no_temperature(server, connect, recwarn):
    assert connect(llm="o3-mini", llm_temperature=0.2).ask([QUESTION]) == [READY]
    assert connect(llm="olmo2", llm_temperature=0.2).ask([QUESTION]) == [READY]
    assert [request.get("temperature") for request in server.requests] == [None, 0.2]
    assert [note.text for note in connect.notes] == ["o3-mini takes no temperature, so none is sent."]
    assert not [warning for warning in recwarn if issubclass(warning.category, UserWarning)]


@pytest.mark.parametrize("model", ["tiny", "Qwen/Qwen3-8B", "google/gemma-3-27b-it", "deepseek/deepseek-r1"])
def test_a_schema_is_strict_and_flat_with_its_choices_and_bounds(server, connect, model):
    server.script["greeting"] = {"reviews": []}
    question = Question("", Prompt("greeting"), ConfidenceReflection, {"pair": [1, 2]}, most_items=3)
    assert connect(llm=model).ask([question])[0].reviews == []
    schema = server.requests[0]["response_format"]["json_schema"]["schema"]
    reviews = schema["properties"]["reviews"]
    assert "$ref" not in json.dumps(schema)
    assert (reviews["maxItems"], reviews["items"]["properties"]["pair"]["enum"]) == (3, [1, 2])
    for node in (schema, reviews["items"]):
        assert (node["required"], node["additionalProperties"]) == (list(node["properties"]), False)


def test_a_rejection_for_another_cause_does_not_cost_the_schema(server, connect):
    server.queue = [error(400, "Something else.")] * 3
    assert connect().ask([QUESTION]) == [READY]
    assert server.requests[-1]["response_format"]["type"] == "json_schema"


@pytest.mark.parametrize(
    "reply",
    [
        says(f'<think>Perhaps {{"ready": false}}?</think>\n{GOOD}'),
        says(f'Perhaps {{"ready": false}}?</think>{GOOD}'),
        says(f"```json\n{GOOD}\n```"),
        says(f"Here {{it}} is: {GOOD} Anything else?"),
        says(GOOD, reasoning_content='{"ready": false}'),
        says([{"type": "thinking", "thinking": "{}"}, {"type": "text", "text": GOOD}]),
        Http(200, {"choices": [{"message": {"content": GOOD}}]}),
        Http(
            200, {"id": None, "choices": [{"message": {"content": GOOD}}], "usage": {"prompt_tokens": None}}
        ),
    ],
)
def test_the_answer_is_found_past_thoughts_fences_and_chatter(server, connect, reply):
    server.queue = [reply]
    assert connect().ask([QUESTION]) == [READY]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (says("No."), "no JSON object"),
        (says('{"ready": tru}'), "not valid JSON"),
        (says({"ready": "soon"}), "ready: Input should be a valid boolean"),
        (says(None), "empty"),
        (says(None, refusal="I cannot help with that."), "declined"),
        (says('{"rea', "length"), "cut off"),
        (says(GOOD, "content_filter"), "content filter"),
        (Http(400, {"error": {"code": "content_filter"}}), "content filter"),
        (says('{"ready": "\ud83d', "length"), "cut off"),
        (Http(200, {"choices": []}), "no chat reply"),
        (Http(200, {"error": {"message": "Upstream failed."}}), "no chat reply"),
        (Http(200, {"choices": [GOOD]}), "no chat reply"),
        (Http(200, {"choices": [{"message": GOOD}]}), "no chat reply"),
        (Http(200, [GOOD]), "no chat reply"),
    ],
)
def test_a_bad_reply_gets_one_repair_that_says_why(server, connect, reply, problem):
    client, (first, second) = connect(), numbered(2)
    server.queue = [reply]
    assert client.ask([first]) == [READY]
    assert problem in prompt_of(server.requests[1])
    server.queue = [reply, reply]
    assert problem in client.ask([second])[0]
    assert [exchange["repair"] for exchange in client.exchanges] == [False, True] * 2


@pytest.mark.parametrize("content", [None, "<think>Let me see"])
def test_a_model_that_spends_its_cap_on_thinking_gets_a_larger_one(server, connect, content):
    server.script["greeting"] = lambda request: (
        GOOD if request["max_tokens"] > 8000 else says(content, "length")
    )
    assert connect().ask([QUESTION]) == [READY]


@pytest.mark.parametrize("complaint", ["context_length_exceeded", "exceed_context_size_error"])
def test_an_overflow_shrinks_the_prompt(server, connect, complaint):
    server.script["review"] = lambda request: (
        {"reviews": []} if count_tokens(prompt_of(request)) < 2000 else error(400, complaint)
    )
    lines = Section([f"rule number {n}" for n in range(2000)], 1)
    prompt = Prompt("confidence_reflection", {"pairs": "", "typical": ""}, {"rules": lines})
    assert connect().ask([Question("", prompt, ConfidenceReflection)]) == [ConfidenceReflection(reviews=[])]
    assert len(server.requests) == 2


def test_a_larger_cap_that_is_rejected_is_given_up(server, connect):
    server.queue = [says(None, "length")]
    server.script["greeting"] = lambda request: (
        GOOD if request.get("max_tokens") == 1024 else error(400, "Too many.")
    )
    client, (first, second) = connect(), numbered(2)
    client.ask([first])
    assert client.ask([second]) == [READY]


@pytest.mark.parametrize("complaint", ["Your credit is too low.", "context_length_exceeded"])
def test_endless_rejections_halt_and_are_not_cached(server, connect, complaint):
    server.script["greeting"] = error(400, complaint)
    client = connect()
    client.ask([QUESTION])
    with pytest.raises(HaltError, match=complaint):
        client.ask([QUESTION])
    server.script["greeting"] = GOOD
    assert connect().ask([QUESTION]) == [READY]


def test_a_429_is_retried_after_the_time_it_asks_for(server, connect):
    server.queue, started = [error(429, "Slow down.", **{"Retry-After": "0.3"})], time.monotonic()
    assert connect().ask([QUESTION]) == [READY]
    assert time.monotonic() - started >= 0.3
    assert [(told.kind, told.text) for told in connect.notes] == [("doing", "Waiting 1 s to ask tiny again")]


def test_server_errors_and_a_time_out_are_retried(server, connect):
    server.queue = [lambda _: server.released.wait() and GOOD, Http(500, "oops"), error(503, "Queue full.")]
    client = connect(llm_timeout=1.5)
    assert client.ask([QUESTION]) == [READY]
    assert len(client.exchanges) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(401, f"Incorrect key {KEY[:12]}***."), "refused the key"),
        (error(404, "No such model."), "no chat model 'tiny'"),
        (error(400, f"API key {KEY} is not valid."), "rejected a first request"),
        (error(429, f"No quota is left for {KEY}."), "Check your quota"),
        (Http(200, f"<html>Welcome, {KEY}</html>"), "did not reply as a chat endpoint"),
    ],
)
def test_the_first_call_names_what_is_wrong_but_never_the_key(server, connect, reply, message):
    server.script["greeting"] = reply
    with pytest.raises(InputError, match=message) as caught:
        connect().greet("run")
    assert KEY[:12] not in str(caught.value)


def test_a_wrong_path_or_a_stopped_server_is_named(server, connect):
    with pytest.raises(InputError, match="usually ends in /v1"):
        connect(base_url=server.url.removesuffix("/v1")).greet("run")
    with ChatServer() as stopped:
        pass
    with pytest.raises(InputError, match="Cannot reach"):
        connect(base_url=stopped.url).greet("run")


def test_a_dead_endpoint_halts_without_trying_every_batch(server, connect):
    server.queue, server.script["greeting"] = [GOOD], error(500, "Down.")
    client = connect(llm_concurrency=1)
    with pytest.raises(HaltError, match="keeps failing"):
        client.ask(numbered(10))
    assert (len(client.exchanges), len(server.requests)) == (1, 5)


def test_batches_go_at_once_and_come_back_in_order(server, connect):
    together = threading.Barrier(3, timeout=30)

    def when_all_have_come(request):
        together.wait()
        return {"ready": request["messages"][0]["content"] == "Number 1."}

    server.script["greeting"] = when_all_have_come
    assert [reply.ready for reply in connect().ask(numbered(3))] == [False, True, False]


def test_repairs_stay_within_the_budget(server, connect):
    server.script["greeting"] = "No."
    client = connect(most_calls=4)
    client.ask(numbered(3))
    with pytest.raises(HaltError):
        client.ask([QUESTION])
    assert len(server.requests) == 4


def test_the_cache_serves_the_same_request_only_and_holds_no_key(server, connect, tmp_path):
    server.script["greeting"] = {"ready": True, "echo": KEY}
    for options in ({}, {}, {"llm": "other"}, {"seed": 1}):
        connect(**options).ask([QUESTION])
    assert len(server.requests) == 3
    for path in tmp_path.iterdir():
        assert KEY not in path.read_text()
        path.write_text("{damaged")
    assert connect().ask([QUESTION]) == [READY]


def test_the_first_call_is_cached_for_the_same_run_and_key_alone(server, connect, monkeypatch):
    for run in ("a", "a", "b"):
        connect().greet(run)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-another-key")
    connect().greet("a")
    assert len(server.requests) == 3


def test_a_hosted_model_needs_a_key_and_a_local_one_does_not(server, connect, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with pytest.raises(InputError, match="needs a key"):
        connect(base_url=None)
    assert connect().ask([QUESTION]) == [READY]


def test_the_url_may_come_from_the_environment(server, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
    client = connect(base_url=None)
    assert client.ask([QUESTION]) == [READY]
    assert (client.usage()["endpoint"], client.context) == (server.url, 4096)


def test_it_works_within_a_running_event_loop(connect):
    async def notebook_cell():
        client = connect()
        client.greet("run")
        replies = client.ask(numbered(2))
        client.close()
        return replies

    assert asyncio.run(notebook_cell()) == [READY] * 2


PROGRAM = """
import signal
import sys
from contextlib import closing

# A test runner in the background ignores SIGINT, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)
reached = set()
sys.addaudithook(lambda event, args: event == "socket.connect" and reached.add(args[1]))
sys.addaudithook(lambda event, args: event == "socket.getaddrinfo" and reached.add(args[:2]))

from ruleagent.agent.reasoners.llm.client import Client, Question
from ruleagent.agent.reasoners.llm.prompting import Prompt
from ruleagent.agent.reasoners.llm.replies import Greeting
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings

settings = Settings(llm="gpt-5", base_url=sys.argv[1], llm_cache=sys.argv[2], llm_temperature=0.2)
try:
    with closing(Client(settings, 9, Reporter())) as client:
        client.greet("run")
        client.ask([Question(f"Number {n}.", Prompt("greeting"), Greeting) for n in range(2)])
except KeyboardInterrupt:
    print(*(f"http://{host}:{port}/v1" for host, port in reached))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It sends SIGINT.")
def test_a_process_prints_nothing_reaches_only_the_endpoint_and_ends_on_ctrl_c(server, tmp_path):
    waiting = threading.Barrier(3, timeout=120)

    def never(_):
        waiting.wait()
        server.released.wait()
        return GOOD

    server.script["greeting"] = [GOOD, never]
    command = [sys.executable, "-c", PROGRAM, server.url, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            waiting.wait()
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0] == f"{server.url}\n"
        finally:
            process.kill()
