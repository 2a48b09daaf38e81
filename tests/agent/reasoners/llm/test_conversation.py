"""A conversation with tools, through the real client, in both of its modes."""

import json
from contextlib import ExitStack, closing
from itertools import count, pairwise

import pytest

from chat_server import Http, calls, error, last_results, prompt_of, purpose_of, says
from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.client import Client
from ruleagent.agent.reasoners.llm.conversation import Conversation, Tool, ToolCall
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings

LOOK, FINISH = ("profile", {"columns": ["rating"]}), ("finish", {})
LOOKED, FINISHED = [ToolCall(*LOOK)], [ToolCall(*FINISH)]
both_modes = pytest.mark.parametrize("native", [True, False])


def words(tokens):
    return " ".join(["word"] * tokens)


def tool(name, description, **properties):
    schema = {"type": "object", "properties": properties}
    strict = schema | {"required": list(properties), "additionalProperties": False}
    return Tool(name, description, schema, strict)


# With the system's text, these take about what a run's do.
TOOLS = [
    tool("profile", words(500), columns={"type": "array", "items": {"type": "string"}, "maxItems": 3}),
    tool("finish", "End the search."),
]


def check(call):
    return None if call.name in ("profile", "finish") else f"there is no tool {call.name}"


def result(text):
    return lambda _: text


def sent_call(name="finish", arguments="{}", **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


@pytest.fixture
def begin(server, tmp_path):
    def begin(opening=lambda _: "Begin.", system=350, most_calls=40, run="run", **options):
        settings = Settings(llm="tiny", base_url=server.url, llm_cache=tmp_path, **options)
        client = clients.enter_context(closing(Client(settings, most_calls, Reporter())))
        client.greet(run)
        return Conversation(client, words(system), TOOLS, opening, check), client

    with ExitStack() as clients:
        yield begin
    assert not server.flaws


def look(conversation, turns, text=words):
    for _ in range(turns):
        made = conversation.next_calls()
        assert made[:1] == LOOKED
        conversation.answer([text] * len(made))


def size_of(request):
    texts = [message["content"] or "" for message in request["messages"]]
    texts += [message.get("reasoning_content", "") for message in request["messages"]]
    texts += [json.dumps(each["function"]) for m in request["messages"] for each in m.get("tool_calls", [])]
    return sum(map(count_tokens, [*texts, json.dumps(request.get("tools", ""))])) + request["max_tokens"]


@both_modes
def test_calls_come_out_and_their_results_go_back(server, begin, native):
    server.native_tools = native
    server.script["tools"] = [calls(LOOK, ("guess", {}), thought="Let me\nlook."), calls(FINISH)]
    conversation, client = begin()
    assert conversation.next_calls() == [*LOOKED, ToolCall("guess", {})]
    assert conversation.thought == "Let me look."
    conversation.answer([result("1 to 5"), result("No such tool.")])
    assert conversation.next_calls() == FINISHED
    request = server.requests[-1]
    assert last_results(request) == ["1 to 5", "No such tool."]
    assert set(request) == {"model", "messages", "max_tokens", "tools" if native else "response_format"}
    usage = client.usage()
    assert [usage[key] for key in ("calls", "valid_replies", "tool_calls")] == [3, 2, native]
    assert client.exchanges[-1]["purpose"] == "tools"
    assert client.exchanges[-1]["tool_calls"] == [{"name": "finish", "arguments": {}}]


def test_what_a_server_sent_with_its_calls_goes_back_to_it(server, begin):
    signed = sent_call(id="abc", extra_content={"google": {"thought_signature": "x9" * 5000}})
    server.script["tools"] = [says(None, tool_calls=[signed], reasoning_content="Hm."), "Done."]
    conversation, _ = begin()
    conversation.answer([result("Fine.") for _ in conversation.next_calls()])
    conversation.next_calls()
    assert server.requests[-1]["messages"][2:] == [
        {"role": "assistant", "content": None, "tool_calls": [signed], "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "abc", "content": "Fine."},
    ]


def test_missing_ids_and_odd_arguments_are_put_right(server, begin):
    odd = [
        sent_call(*LOOK),
        sent_call("profile", '{"columns": [', id=""),
        sent_call("profile", json.dumps(json.dumps(LOOK[1])), id="same"),
        sent_call("finish", "", id="same"),
    ]
    server.script["tools"] = [says(None, tool_calls=odd), "Done."]
    conversation, _ = begin()
    assert conversation.next_calls() == LOOKED * 2 + FINISHED
    conversation.answer([result("a"), result("b"), result("c")])
    conversation.next_calls()
    echoed = server.requests[-1]["messages"][2]["tool_calls"]
    assert len({each["id"] for each in echoed}) == 4
    assert [json.loads(each["function"]["arguments"]) for each in echoed] == [LOOK[1], {}, LOOK[1], {}]
    assert last_results(server.requests[-1]) == [
        "a",
        "Not run: its arguments are not a JSON object.",
        "b",
        "c",
    ]


@both_modes
def test_at_most_eight_calls_are_taken(server, begin, native):
    server.native_tools, server.script["tools"] = native, calls(*[LOOK] * 12)
    look(begin()[0], 2)
    assert len(last_results(server.requests[-1])) == 8
    assert size_of(server.requests[-1]) <= 4096


def test_plain_words_after_native_calls_are_the_end(server, begin):
    server.script["tools"] = [calls(LOOK), "Nothing more to try.", calls(FINISH)]
    conversation, client = begin()
    look(conversation, 1)
    assert (conversation.next_calls(), conversation.thought) == ([], "Nothing more to try.")
    assert conversation.next_calls() == FINISHED
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (0, True)


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "registry.ollama.ai/library/gemma3:4b does not support tools"),
        error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'),
        error(500, "tools param requires --jinja flag"),
        error(404, "No endpoints found that support tool use."),
        Http(400, [{"error": {"message": "Function calling is not enabled for models/gemma-3-27b-it"}}]),
    ],
)
def test_a_refusal_of_tools_costs_one_request_and_no_call(server, begin, refusal):
    server.script["tools"] = lambda request: refusal if "tools" in request else calls(LOOK)
    conversation, client = begin()
    look(conversation, 2)
    assert ["tools" in request for request in server.asked("tools")] == [True, False, False]
    assert (client.usage()["calls"], client.usage()["invalid_replies"]) == (3, 0)
    assert "- profile {columns: [string]}: word" in server.requests[-1]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("first", "invalid"),
    [("I would look at the ratings.", 1), (json.dumps({"name": LOOK[0], "arguments": LOOK[1]}), 0)],
)
def test_tools_that_are_ignored_give_way_to_json(server, begin, first, invalid):
    server.script["tools"] = [first, calls(LOOK)]
    conversation, client = begin()
    look(conversation, 2)
    assert not any("tools" in request for request in server.asked("tools")[1:])
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (invalid, False)


def test_a_first_reply_that_is_all_thinking_does_not_cost_native_calls(server, begin):
    server.script["tools"] = lambda request: (
        calls(LOOK) if request["max_tokens"] > 8000 else says("", "length")
    )
    conversation, client = begin()
    look(conversation, 2)
    assert client.usage()["tool_calls"]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (calls(("guess", {})), "there is no tool guess"),
        (says(None, tool_calls=[sent_call(arguments="{")]), "not a JSON object"),
        (says(None), "empty"),
        (says('<tool_call>{"name": "profile", "argu'), "called no tool"),
        (error(500, "Failed to parse tool call arguments as JSON"), "could not be read"),
    ],
)
def test_one_unusable_native_reply_is_repaired_and_two_bring_json(server, begin, bad, problem):
    server.script["tools"] = [calls(LOOK), bad, calls(LOOK), bad, bad, calls(FINISH)]
    conversation, client = begin()
    look(conversation, 2, result("1 to 5"))
    assert problem in prompt_of(server.requests[-1]) and "tools" in server.requests[-1]
    assert problem in conversation.next_calls()
    assert conversation.next_calls() == FINISHED
    messages = server.requests[-1]["messages"]
    assert [message["role"] for message in messages[1:]] == ["user", "assistant"] * 5 + ["user"]
    assert json.loads(messages[2]["content"])["call"] == {"tool": LOOK[0], "arguments": LOOK[1]}
    assert messages[3]["content"] == "Result of profile:\n1 to 5"
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (3, False)


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n{"thought": "Hm.", "call": {"tool": "profile", "arguments": {"columns": ["rating"]}}}\n```',
        '{"thought": "Unclosed.", "call": {"tool": "profile", "arguments": {"columns": ["rating"]}}',
        '<think>{"tool": "finish"}</think>{"name": "profile", "parameters": {"columns": ["rating"]}}',
        '{"tool": "profile", "arguments": "{\\"columns\\": [\\"rating\\"]}"}',
        '{"tool": "profile", "columns": ["rating"]}',
    ],
)
def test_json_calls_are_read_leniently(server, begin, reply):
    server.native_tools, server.script["tools"] = False, reply
    assert begin()[0].next_calls() == LOOKED


def test_the_schema_of_json_replies_steps_down(server, begin):
    server.native_tools = False
    server.script["tools"] = lambda request: (
        error(400, "Unsupported schema.") if "anyOf" in json.dumps(request) else calls(FINISH)
    )
    assert begin()[0].next_calls() == FINISHED
    strict, portable, plain = (json.dumps(each["response_format"]) for each in server.asked("tools")[1:])
    assert "maxItems" in strict and "maxItems" not in portable and "json_object" in plain


def test_a_model_with_neither_tools_nor_a_system_role_converses(server, begin):
    server.native_tools = False
    server.script["tools"] = lambda request: (
        error(400, "System role not supported") if request["messages"][0]["role"] == "system" else calls(LOOK)
    )
    look(begin()[0], 2)
    assert [message["role"] for message in server.requests[-1]["messages"]] == ["user", "assistant", "user"]


@both_modes
@pytest.mark.parametrize("context", [2048, 4096, 16_384])
def test_messages_only_grow_until_the_older_turns_go_at_once(server, begin, native, context):
    server.native_tools, server.script["tools"] = native, calls(LOOK)
    states, turns = count(), count()
    conversation, _ = begin(lambda tokens: f"{next(states)} {words(tokens - 3)}", llm_context=context)
    look(conversation, 8, lambda tokens: f"{next(turns)} {words(tokens - 3)}")
    requests = [request for request in server.asked("tools") if ("tools" in request) == native]
    assert all(size_of(request) <= context for request in requests)
    assert count_tokens(requests[0]["messages"][1]["content"]) > (context - 1600) * 0.4
    restarts = 0
    for turn, (before, after) in enumerate(pairwise(requests)):
        assert last_results(after)[0].startswith(f"{turn} ")
        if after["messages"][:-2] != before["messages"]:
            restarts += 1
            assert len(after["messages"]) == 4 and after["messages"][1] != before["messages"][1]
    assert 0 < restarts <= (6 if context == 2048 else 3)


def test_long_thinking_and_a_result_that_ignores_its_limit_are_cut_to_fit(server, begin):
    server.script["tools"] = says(None, tool_calls=[sent_call(*LOOK)], reasoning_content=words(6000))
    look(begin(words)[0], 3, result(words(9000)))
    assert all(size_of(request) <= 4096 for request in server.asked("tools"))
    assert last_results(server.requests[-1])[0].startswith(words(300))


def test_an_overflow_shrinks_the_conversation(server, begin):
    server.script["tools"] = lambda request: (
        calls(LOOK) if size_of(request) < 12_000 else error(400, "context_length_exceeded")
    )
    conversation, client = begin(words, llm_context=20_000)
    look(conversation, 4)
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (1, True)


def test_too_small_a_context_is_named_and_nothing_is_sent(server, begin):
    assert "raise --llm-context" in begin(system=1200, llm_context=2048)[0].next_calls()
    assert [purpose_of(request) for request in server.requests] == ["greeting"]


def test_the_budget_and_a_dead_endpoint_halt_it(server, begin):
    server.script["tools"] = calls(("guess", {}))
    conversation, _ = begin(most_calls=2)
    assert "no tool guess" in conversation.next_calls()
    with pytest.raises(HaltError) as caught:
        conversation.next_calls()
    assert caught.value.cause == "call_budget"
    server.script["tools"] = error(503, "Down.")
    with pytest.raises(HaltError, match="keeps failing"):
        begin(seed=1)[0].next_calls()


@both_modes
def test_a_repeat_sends_nothing_and_another_run_tries_tools_anew(server, begin, native):
    server.native_tools = native
    server.script["tools"] = [calls(LOOK), calls(("guess", {})), calls(LOOK)]
    courses = []
    for _ in range(2):
        server.requests.clear()
        conversation, client = begin(words)
        look(conversation, 5)
        courses.append([exchange | {"cached": None} for exchange in client.exchanges])
    assert courses[0] == courses[1] and not server.requests
    server.native_tools = True
    conversation, client = begin(words, run="another")
    look(conversation, 1)
    assert client.usage()["tool_calls"]
