"""A conversation with tools, through the real client, in both of its modes."""

import json
from contextlib import ExitStack, closing
from itertools import count, pairwise

import pytest

from chat_server import Http, calls, error, last_results, prompt_of, purpose_of, says
from ruleagent.agent.reasoner import HaltError
from ruleagent.agent.reasoners.llm.client import Client
from ruleagent.agent.reasoners.llm.conversation import Conversation
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings

LOOK, FINISH = ("profile", {"expression": "rating"}), ("finish", {})
TOOLS = ("describe", "profile", "try_rules", "commit", "finish")
NO_SUCH_TOOL = "the tool must be one of"
both_modes = pytest.mark.parametrize("native", [True, False])


def words(tokens):
    return " ".join(["word"] * tokens)


def short_results():
    """They are numbered from 0."""
    numbers = count()
    return lambda *_: {"number": next(numbers)}


def long_results(tokens=3000):
    """They are numbered from 0, and are longer than the room that they get."""
    numbers = count()
    return lambda *_: {"number": next(numbers), "lines": [words(20)] * (tokens // 20)}


def calls_of(turn):
    assert turn.problem is None
    return [(call.name, call.arguments) for call in turn.calls]


def sent_call(name="finish", arguments="{}", **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


@pytest.fixture
def begin(server, tmp_path):
    def begin(state=None, run_tool=None, system=350, most_calls=40, run="run", tools=TOOLS, **options):
        settings = Settings(**{"llm": "tiny", "base_url": server.url, "llm_cache": tmp_path, **options})
        client = clients.enter_context(closing(Client(settings, most_calls, Reporter())))
        client.greet(run)
        state, run_tool = state or short_results(), run_tool or short_results()
        return Conversation(client, words(system), state, run_tool, tools), client

    with ExitStack() as clients:
        yield begin
    assert not server.flaws


def look(conversation, turns):
    for _ in range(turns):
        assert calls_of(conversation.take_turn())[0] == LOOK


def size_of(request):
    texts = [message["content"] or "" for message in request["messages"]]
    texts += [message.get("reasoning_content", "") for message in request["messages"]]
    texts += [json.dumps(call["function"]) for m in request["messages"] for call in m.get("tool_calls", [])]
    return sum(map(count_tokens, [*texts, json.dumps(request.get("tools", ""))])) + request["max_tokens"]


@both_modes
def test_calls_come_out_and_their_results_go_back(server, begin, native):
    server.native_tools = native
    server.script["tools"] = [calls(LOOK, ("guess", {}), thought="Let me\nlook."), calls(FINISH)]
    conversation, client = begin(run_tool=lambda call, thought: {call.name: thought})
    assert calls_of(conversation.take_turn()) == [LOOK, ("guess", {})]
    assert calls_of(conversation.take_turn()) == [FINISH]
    request = server.requests[-1]
    assert last_results(request) == ["profile: Let me look.", "guess: Let me look."]
    form = {"tools", "tool_choice"} if native else {"response_format"}
    assert set(request) == {"model", "messages", "stream", "max_tokens", *form}
    assert client.exchanges[-1]["messages"] == request["messages"]
    assert json.loads(json.dumps(client.exchanges)) == client.exchanges
    usage = client.usage()
    assert [usage[key] for key in ("calls", "valid_replies", "tool_calls")] == [3, 2, native]
    assert client.exchanges[-1]["purpose"] == "tools"
    assert client.exchanges[-1]["tool_calls"] == [{"name": "finish", "arguments": {}}]


def test_what_a_server_sent_with_its_calls_goes_back_to_it(server, begin):
    signed = sent_call(id="abc", extra_content={"google": {"thought_signature": "x9" * 5000}})
    server.script["tools"] = [says(None, tool_calls=[signed], reasoning_content="Hm."), "Done."]
    conversation, _ = begin()
    conversation.take_turn()
    conversation.take_turn()
    assert server.requests[-1]["messages"][2:] == [
        {"role": "assistant", "content": None, "tool_calls": [signed], "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "abc", "content": "number: 0"},
    ]


def test_missing_ids_and_odd_arguments_are_put_right(server, begin):
    odd = [sent_call(*LOOK), sent_call("profile", '{"expression": [', id=""), sent_call("finish", "")]
    server.script["tools"] = [says(None, tool_calls=odd), "Done."]
    conversation, client = begin(run_tool=lambda call, _: {"flaw": call.flaw})
    assert calls_of(conversation.take_turn()) == [LOOK, ("profile", {}), FINISH]
    conversation.take_turn()
    echoed = server.requests[-1]["messages"][2]["tool_calls"]
    assert len({call["id"] for call in echoed}) == 3
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in echoed)
    assert last_results(server.requests[-1])[1] == "flaw: its arguments are not a JSON object"
    server.requests.clear()
    repeat, again = begin(run_tool=lambda call, _: {"flaw": call.flaw})
    repeat.take_turn()
    repeat.take_turn()
    assert not server.requests and again.exchanges[-1]["messages"] == client.exchanges[-1]["messages"]


@both_modes
def test_only_the_named_tools_are_offered_and_taken(server, begin, native):
    server.native_tools, server.script["tools"] = native, [calls(("describe", {})), calls(LOOK)]
    look(begin(tools=("profile", "finish"))[0], 1)
    assert "try_rules" not in json.dumps(server.requests)
    assert f"{NO_SUCH_TOOL} profile, finish" in prompt_of(server.requests[-1])


@both_modes
def test_both_modes_offer_every_field_but_out(server, begin, native):
    rule = {
        "by": "rating",
        "curve": [[n, 0.5] for n in range(5)],
        "weight": None,
        "kind": "noisy",
        "why": "So.",
    }
    server.native_tools, server.script["tools"] = native, calls(("try_rules", {"rules": [rule]}))
    assert calls_of(begin()[0].take_turn()) == [("try_rules", {"rules": [rule]})]
    request = server.requests[-1]
    offered = json.dumps(request["tools"] if native else request["response_format"])
    for field in ("within", "kind", "why", "weight", "curve"):
        assert f'"{field}": ' in offered
        assert native or f"{field}?: " in request["messages"][0]["content"]
    assert '"out"' not in offered


def test_the_schema_of_a_json_call_is_strict_and_its_optional_keys_may_be_null(server, begin):
    server.native_tools = False
    begin(tools=("try_rules", "finish"))[0].take_turn()
    schema = server.requests[-1]["response_format"]["json_schema"]["schema"]
    trying, finishing = (call["properties"]["arguments"] for call in schema["properties"]["call"]["anyOf"])
    rule = trying["properties"]["rules"]["anyOf"][0]["items"]
    for node in (schema, trying, finishing, rule):
        assert (node["required"], node["additionalProperties"]) == (list(node["properties"]), False)
    assert all(field["anyOf"][1] == {"type": "null"} for field in rule["properties"].values())
    assert "maxItems" not in rule["properties"]["curve"]["anyOf"][0]


@pytest.mark.parametrize("model", ["tiny", "gpt-5.6-terra"])
def test_a_model_that_has_tools_only_without_reasoning_keeps_them(server, begin, model):
    refusal = error(
        400,
        f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
        "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
    )
    server.script["tools"] = lambda sent: calls(LOOK) if sent.get("reasoning_effort") == "none" else refusal
    conversation, client = begin(llm=model)
    look(conversation, 2)
    assert ["tools" in request for request in server.asked("tools")] == [True] * 3
    assert (client.usage()["calls"], client.usage()["tool_calls"], client.reporter.notes) == (3, True, [])


def test_a_server_that_rejects_empty_properties_keeps_its_tools(server, begin):
    def gemini(request):
        for number, tool in enumerate(request["tools"]):
            if not tool["function"]["parameters"]["properties"]:
                place = f"GenerateContentRequest.tools[0].function_declarations[{number}].parameters"
                message = f"* {place}.properties: should be non-empty for OBJECT type\n"
                return Http(400, [{"error": {"code": 400, "message": message}}])
        return calls(("finish", {"thought": "Done."}))

    server.script["tools"] = gemini
    conversation, client = begin()
    assert calls_of(conversation.take_turn()) == [FINISH]
    assert (len(server.asked("tools")), client.usage()["tool_calls"], client.reporter.notes) == (1, True, [])


@both_modes
def test_at_most_eight_calls_are_taken(server, begin, native):
    server.native_tools, server.script["tools"] = native, calls(*[LOOK] * 12)
    look(begin(run_tool=long_results())[0], 2)
    assert len(last_results(server.requests[-1])) == 8
    assert size_of(server.requests[-1]) <= 4096


def test_plain_words_after_native_calls_are_the_end(server, begin):
    server.script["tools"] = [calls(LOOK), "Nothing more to try.", calls(FINISH)]
    conversation, client = begin()
    look(conversation, 1)
    last_word = conversation.take_turn()
    assert (calls_of(last_word), last_word.thought) == ([], "Nothing more to try.")
    assert calls_of(conversation.take_turn()) == [FINISH]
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
def test_a_refusal_of_tools_costs_no_call_and_is_noted(server, begin, refusal):
    server.script["tools"] = lambda request: refusal if "tools" in request else calls(LOOK)
    conversation, client = begin()
    look(conversation, 2)
    assert ["tools" in request for request in server.asked("tools")[-3:]] == [True, False, False]
    [note] = client.reporter.notes
    assert note.startswith("Native tool calls gave way to JSON replies, as the endpoint refused them")
    assert (client.usage()["calls"], client.usage()["invalid_replies"]) == (3, 0)
    assert "- profile {expression: string (A column" in server.requests[-1]["messages"][0]["content"]


def test_tools_that_are_ignored_give_way_to_json_with_a_note(server, begin):
    server.script["tools"] = lambda request: "I would look at it." if "tools" in request else calls(LOOK)
    conversation, client = begin()
    assert conversation.take_turn().problem == "it called no tool"
    look(conversation, 2)
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (2, False)
    assert "gave way to JSON replies, as 2 replies in a row" in client.reporter.notes[0]


def test_a_call_that_is_written_as_text_is_run_and_tools_stay_on(server, begin):
    written = f"<tool_call>{json.dumps({'name': LOOK[0], 'arguments': LOOK[1]})}</tool_call>"
    server.script["tools"] = [written, calls(LOOK)]
    conversation, client = begin()
    look(conversation, 2)
    assert prompt_of(server.requests[-1]) == "Result of profile:\nnumber: 0"
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (0, True)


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
        (calls(("guess", {})), NO_SUCH_TOOL),
        (says(None, tool_calls=[sent_call(arguments="{")]), "not a JSON object"),
        (says(None), "empty"),
        (says('<tool_call>{"name": "profile", "argu'), "called no tool"),
        (error(500, "Failed to parse tool call arguments as JSON"), "could not be read"),
        (
            error(500, "error parsing tool call: raw='{', err=unexpected end of JSON input"),
            "could not be read",
        ),
        (error(400, "Failed to call a function. Please adjust your prompt."), "could not be read"),
        (
            error(400, "tool call validation failed: parameters for tool profile did not match schema"),
            "not be read",
        ),
        (says(None, "function_call_filter: MALFORMED_FUNCTION_CALL"), "could not be read"),
    ],
)
def test_a_malformed_call_is_repaired_and_only_four_in_a_row_bring_json(server, begin, bad, problem):
    conversation, client = begin()
    # By the number of the call, as a retry after a 500 gets the same reply.
    server.script["tools"] = lambda _: calls(LOOK) if len(client.exchanges) in (2, 7) else bad
    look(conversation, 1)
    assert problem in prompt_of(server.requests[-1])
    assert problem in conversation.take_turn().problem
    assert (client.usage()["tool_calls"], client.reporter.notes) == (True, [])
    assert problem in conversation.take_turn().problem
    look(conversation, 1)
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (5, False)
    assert "gave way to JSON replies, as 4 replies in a row" in client.reporter.notes[0]


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n{"thought": "", "call": {"tool": "profile", "arguments": {"expression": "rating"}}}\n```',
        '{"thought": "Unclosed.", "call": {"tool": "profile", "arguments": {"expression": "rating"}}',
        '<think>{"tool": "finish"}</think>{"name": "profile", "parameters": {"expression": "rating"}}',
        '{"tool": "profile", "arguments": "{\\"expression\\": \\"rating\\"}"}',
    ],
)
def test_json_calls_are_read_leniently(server, begin, reply):
    server.native_tools, server.script["tools"] = False, reply
    assert calls_of(begin()[0].take_turn()) == [LOOK]


def test_the_schema_of_json_replies_steps_down(server, begin):
    server.native_tools = False
    server.script["tools"] = lambda request: (
        error(400, "Unsupported schema.") if "anyOf" in json.dumps(request) else calls(FINISH)
    )
    assert calls_of(begin()[0].take_turn()) == [FINISH]
    formats = [request["response_format"]["type"] for request in server.asked("tools")[1:]]
    assert formats == ["json_schema", "json_object"]


def test_a_model_with_neither_tools_nor_a_system_role_converses(server, begin):
    server.native_tools = False
    server.script["tools"] = lambda request: (
        error(400, "System role not supported") if request["messages"][0]["role"] == "system" else calls(LOOK)
    )
    look(begin()[0], 2)
    assert [message["role"] for message in server.requests[-1]["messages"]] == ["user", "assistant", "user"]


@both_modes
@pytest.mark.parametrize("context", [2560, 4096, 16_384])
def test_messages_only_grow_until_the_older_turns_go_at_once(server, begin, native, context):
    server.native_tools, server.script["tools"] = native, calls(LOOK)
    conversation, _ = begin(long_results(context), long_results(), system=250, llm_context=context)
    look(conversation, 8)
    requests = [request for request in server.asked("tools") if ("tools" in request) == native]
    assert all(size_of(request) <= context for request in requests)
    assert count_tokens(requests[0]["messages"][1]["content"]) > (context - 1900) * 0.4
    restarts = 0
    for turn, (before, after) in enumerate(pairwise(requests)):
        assert last_results(after)[0].startswith(f"number: {turn}\n")
        if after["messages"][:-2] != before["messages"]:
            restarts += 1
            assert len(after["messages"]) == 4 and after["messages"][1] != before["messages"][1]
    assert 0 < restarts <= (6 if context == 2560 else 3)


def test_long_thinking_and_a_long_result_are_cut_to_fit(server, begin):
    server.script["tools"] = says(None, tool_calls=[sent_call(*LOOK)], reasoning_content=words(6000))
    look(begin(long_results(), long_results())[0], 3)
    assert all(size_of(request) <= 4096 for request in server.asked("tools"))
    assert last_results(server.requests[-1])[0].count("word") >= 200


def test_an_overflow_shrinks_the_conversation(server, begin):
    server.script["tools"] = lambda request: (
        calls(LOOK) if size_of(request) < 12_000 else error(400, "context_length_exceeded")
    )
    conversation, client = begin(long_results(10_000), long_results(4000), llm_context=20_000)
    look(conversation, 4)
    assert (client.usage()["invalid_replies"], client.usage()["tool_calls"]) == (1, True)


def test_too_small_a_context_is_named_and_nothing_is_sent(server, begin):
    assert "raise --llm-context" in begin(system=1200, llm_context=2048)[0].take_turn().problem
    assert [purpose_of(request) for request in server.requests] == ["greeting"]


def test_the_budget_and_a_dead_endpoint_halt_it(server, begin):
    server.script["tools"] = calls(("guess", {}))
    conversation, _ = begin(most_calls=2)
    assert NO_SUCH_TOOL in conversation.take_turn().problem
    with pytest.raises(HaltError) as caught:
        conversation.take_turn()
    assert caught.value.cause == "call_budget"
    server.script["tools"] = error(503, "Down.")
    with pytest.raises(HaltError, match="keeps failing"):
        begin(seed=1)[0].take_turn()


@both_modes
def test_a_repeat_sends_nothing_and_another_run_tries_tools_anew(server, begin, native):
    server.native_tools = native
    server.script["tools"] = [calls(LOOK), calls(("guess", {})), calls(LOOK)]
    courses = []
    for _ in range(2):
        server.requests.clear()
        conversation, client = begin(long_results(), long_results())
        look(conversation, 5)
        courses.append([exchange | {"cached": None} for exchange in client.exchanges])
    assert courses[0] == courses[1] and not server.requests
    server.native_tools = True
    conversation, client = begin(long_results(), long_results(), run="another")
    look(conversation, 1)
    assert client.usage()["tool_calls"]
