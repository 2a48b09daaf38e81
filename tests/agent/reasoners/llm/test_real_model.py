"""A whole discovery by a real model. It is slow, so it runs only when asked for:

    RULEAGENT_TEST_LLM=smollm2 RULEAGENT_TEST_URL=http://127.0.0.1:11434/v1 make test-llm

RULEAGENT_TEST_LOG and RULEAGENT_TEST_TARGET name a log of your own, in place of the simulated shop.
"""

import os

import pytest

import ruleagent

# Read on import, before the fixtures replace the key with a false one.
ENVIRONMENT = dict(os.environ)


@pytest.mark.real_model
def test_a_real_model_drives_a_whole_discovery(tmp_path, monkeypatch):
    if "RULEAGENT_TEST_LLM" not in ENVIRONMENT:
        pytest.fail("Name the model in RULEAGENT_TEST_LLM.")
    monkeypatch.setenv("OPENAI_API_KEY", ENVIRONMENT.get("OPENAI_API_KEY", ""))
    shop = ruleagent.simulate_shop(hidden=True)
    log = ENVIRONMENT.get("RULEAGENT_TEST_LOG")
    run = ruleagent.discover(
        log or shop.log,
        items=None if log else shop.items,
        target=ENVIRONMENT.get("RULEAGENT_TEST_TARGET") if log else shop.target,
        llm=ENVIRONMENT["RULEAGENT_TEST_LLM"],
        base_url=ENVIRONMENT.get("RULEAGENT_TEST_URL"),
        llm_cache=tmp_path,
        llm_temperature=0.3,
        llm_timeout=1800,
        show_rows=True,
        max_llm_calls=12,
    )
    usage = run.summary["llm"]
    assert usage["valid_replies"] > usage["invalid_replies"]
    assert any(trial["by"] == "llm" for step in run.actions for trial in step["trials"])
    assert all(each["prompt_tokens"] + each["completion_tokens"] <= 4096 for each in run.exchanges)
    assert run.verdict != "hurt"
