"""The server as a process of its own, driven by the client of the mcp package."""

import asyncio
import json
import sys

import pyarrow.parquet
from mcp import Client, StdioServerParameters

import ruleagent
from helpers import invoke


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
            assert tools == ["open_log", "describe", "profile", "try_rules", "commit", "finish"]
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


def test_without_the_extra_the_command_says_what_to_install(monkeypatch):
    monkeypatch.setattr("ruleagent.core.errors.find_spec", lambda _: None)
    result = invoke("mcp")
    assert (result.exit_code, result.stdout) == (2, "")
    assert 'pip install "ruleagent[mcp]"' in result.stderr
