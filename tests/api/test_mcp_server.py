"""The server as a process of its own, driven by the client of the mcp package."""

import asyncio
import json
import sys
import threading

import pyarrow.parquet
from mcp import Client, StdioServerParameters

import ruleagent
from helpers import invoke
from ruleagent.agent.tools.toolbox import Toolbox
from ruleagent.api.mcp_server import build_server
from ruleagent.runs.steps.mcp_session import Permissions
from searches import quick_verdicts


def test_a_client_goes_from_open_log_to_an_ordinary_run_folder(tmp_path):
    shop, progress = ruleagent.simulate_shop(users=500, items=200), []
    pyarrow.parquet.write_table(shop.log, tmp_path / "demo.parquet")

    async def listen(done, _, message):
        progress.append((done, message))

    async def drive():
        command = StdioServerParameters(command=sys.executable, args=["-m", "ruleagent", "mcp"], cwd=tmp_path)
        async with Client(command) as client:

            async def call(tool, listener=None, **arguments):
                result = await client.call_tool(tool, arguments, progress_callback=listener)
                [text] = (part.text for part in result.content)
                assert result.is_error or json.loads(text) == result.structured_content
                return text if result.is_error else result.structured_content

            tools = [tool.name for tool in (await client.list_tools()).tools]
            assert tools == [
                "open_log",
                "audit",
                "describe",
                "profile",
                "try_rules",
                "commit",
                "ask_owner",
                "finish",
            ]
            assert "Call open_log first" in await call("describe")
            asked = {
                "log": "demo.parquet",
                "target": shop.target,
                "split": "random",
                "effort": "light",
                "drop": "default,odd_item",
                "out": "run",
            }
            opened = await call("open_log", listen, **asked)
            assert any("autoplay" in rule.get("when", "") for rule in opened["rules"])
            mistake, profile, trial = await asyncio.gather(
                call("profile", expression="dwell"),
                call("profile", expression="dwell_seconds"),
                call("try_rules", rules=[{"when": "screen_width < ?"}]),
            )
            assert "There is no column or signal 'dwell'" in mistake
            assert len(profile["bins"]) > 8
            assert not trial["passed"]
            await call("commit", labels=[{"id": "1", "label": "In the model's words"}])
            assert [path.name for path in tmp_path.iterdir()] == ["demo.parquet"]
            return await call("finish")

    finished = asyncio.run(drive())
    assert [done for done, _ in progress] == list(range(1, len(progress) + 1))
    assert any(message.endswith("rule reflection") for _, message in progress)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["demo.parquet", "run"]
    run = ruleagent.load(tmp_path / "run")
    assert (finished["verdict"], finished["sentence"]) == ("helped", run.summary["sentence"])
    assert run.rules.rules[0].label == "In the model's words"
    assert len(run.recommend("u00001")) == 10
    assert list(ruleagent.apply(run.rules, shop.log)["ra_weight"]) == list(run.scores["ra_weight"])
    report = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "model of an MCP client then proposed 1, of which 0 held up" in report
    assert "ruleagent check rules.yaml demo.parquet" in report


def test_calls_that_a_client_gives_up_on_hide_no_error_and_lose_no_run(tmp_path, ratings_file, monkeypatch):
    monkeypatch.setattr("ruleagent.agent.loop.PATIENCE", 0)
    begun, given_up, call = threading.Event(), threading.Event(), Toolbox.call

    def slow_call(toolbox, name, arguments):
        if name == "finish" or arguments.get("log") == "absent.csv":
            begun.set()
            assert given_up.wait(60)
        return call(toolbox, name, arguments)

    async def give_up_on(client, tool, arguments):
        begun.clear(), given_up.clear()
        waiting = asyncio.create_task(client.call_tool(tool, arguments))
        await asyncio.to_thread(begun.wait, 60)
        waiting.cancel()
        await client.list_tools()
        await asyncio.sleep(0.1)
        given_up.set()

    async def drive():
        async with Client(build_server(Permissions(threads=1))) as client:
            hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
            assert hints["open_log"].destructive_hint and not hints["try_rules"].destructive_hint
            await client.call_tool(
                "open_log", {"log": str(ratings_file), "effort": "light", "split": "random"}
            )
            await give_up_on(client, "open_log", {"log": "absent.csv"})
            missed = await client.call_tool("describe", {})
            assert missed.is_error and "earlier open_log failed. There is no file" in missed.content[0].text
            await give_up_on(client, "finish", {"out": str(tmp_path / "run")})

    monkeypatch.setattr(Toolbox, "call", slow_call)
    with quick_verdicts():
        asyncio.run(drive())
    assert ruleagent.load(tmp_path / "run").summary["search"]["reasoner"] == "mcp"


def test_without_the_extra_the_command_says_what_to_install(monkeypatch):
    monkeypatch.setattr("ruleagent.core.errors.find_spec", lambda _: None)
    result = invoke("mcp")
    assert (result.exit_code, result.stdout) == (2, "")
    assert 'pip install "ruleagent[mcp]"' in result.stderr
