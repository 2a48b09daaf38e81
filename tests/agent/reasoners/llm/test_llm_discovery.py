"""Whole discoveries with the tools, driven through the real client by a scripted server."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import ruleagent
from chat_server import KEY, ChatServer, calls, error, last_results, says, scoring
from helpers import TARGET, invoke, rated_log
from ruleagent import InputError
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.api.demo import match_planted_noise
from ruleagent.core.cache import ResultCache
from ruleagent.logs.shop import HIDDEN_KINDS
from scripted_model import HIDDEN_IDEAS, meaningless_ideas, trying
from searches import actions_of, quick_verdicts, search

LIGHT = {"effort": "light", "threads": 1}
SMALL_LOG, SMALL_TRAININGS = rated_log(users=130), ResultCache()


@pytest.fixture(scope="module", autouse=True)
def with_quick_verdicts():
    with quick_verdicts():
        yield


def model_options(server, folder):
    return {"llm": "tiny", "base_url": server.url, "llm_cache": folder}


def discover(server, folder, log, **options):
    return ruleagent.discover(log, **{"target": TARGET} | LIGHT | model_options(server, folder) | options)


def options_for(shop):
    return {
        "items": shop.items,
        "target": shop.target,
        "seed": 100,
        "horizon": "7d",
        "drop": "default,odd_item",
    }


def discover_by_command(server, folder):
    SMALL_LOG.to_csv(folder / "log.csv", index=False)
    flags = ("--target", TARGET, "--split", "random", "--effort", "light", "--threads", 1, "--max-actions", 3)
    flags += ("--llm", "tiny", "--base-url", server.url, "--llm-cache", folder / "cache")
    return invoke("discover", folder / "log.csv", "--out", folder / "run", *flags)


def trials(actions, by="llm"):
    return [trial for step in actions for trial in step["trials"] if trial["by"] == by]


def numbers_of(rules):
    return [(rule.when, rule.weight, rule.by, rule.curve) for rule in rules]


class Scenario:
    """A model that looks, errs, and then proposes the two hidden kinds of noise without numbers."""

    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        server.script["tools"] = [
            calls(("describe", {})),
            calls(("profile", {"expression": "title"}), ("profile", {"expression": "mood"})),
            trying(HIDDEN_IDEAS),
        ]
        self.shop = ruleagent.simulate_shop(seed=100, hidden=True)
        options = options_for(self.shop) | {
            "horizon": "4d",
            "show_rows": True,
            "about": "clips are product videos",
        }
        self.run = discover(server, folder / "cache", self.shop.log, **options)
        self.requests = list(server.requests)
        self.run.save(folder / "run")


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with ChatServer() as server:
        yield Scenario(server, tmp_path_factory.mktemp("llm"))


def test_ideas_without_numbers_become_precise_rules_that_the_learner_alone_misses(scenario):
    rules = scenario.run.rules
    alone = SimpleNamespace(rules=rules.model_copy(update={"rules": rules.rules[:-2]}))
    missed, found = (
        [kind for kind in match_planted_noise(scenario.shop, run) if kind.kind in HIDDEN_KINDS]
        for run in (alone, scenario.run)
    )
    assert all(kind.recall < 0.2 for kind in missed)
    assert all(kind.precision >= 0.85 and kind.recall >= 0.8 for kind in found), found
    margins = [rule["worth"]["margin"] for rule in scenario.run.summary["rules"][-2:]]
    assert sum(margin["difference"] / margin["base"] for margin in margins) > 0.03
    assert [rule.label for rule in scenario.run.rules.rules[-2:]] == [idea["label"] for idea in HIDDEN_IDEAS]
    ended = scenario.run.summary["search"]
    assert (ended["reasoner"], ended["kept_by_model"], ended["stopped_by"]) == ("llm", 2, "model_finished")


def test_the_model_starts_from_the_audit_then_sees_the_learners_rules_and_is_asked_nothing_else(scenario):
    system, opening = (message["content"] for message in scenario.requests[1]["messages"])
    assert "clips are product videos" in system
    assert "issue odd_item" in opening and "ra_weight" not in opening
    assert "any(source = 'autoplay')" in json.dumps(scenario.requests[2])
    assert len(scenario.requests) == 1 + len(scenario.server.asked("tools")) == 8
    assert scenario.server.flaws == []


def test_results_and_errors_go_back_to_the_model(scenario):
    words, mistake = last_results(scenario.requests[3])
    assert words.splitlines()[2].startswith("contains 'FREE' |")
    assert "There is no column or signal 'mood'" in mistake


def test_every_prompt_and_its_reply_fit_a_4k_context(scenario):
    for request in scenario.requests:
        sent = sum(count_tokens(message["content"] or "") for message in request["messages"])
        assert sent + request["max_tokens"] <= 4096


def test_calls_tokens_and_every_exchange_are_saved_without_the_key(scenario):
    saved = ruleagent.load(scenario.folder / "run")
    usage = saved.summary["llm"]
    assert (usage["calls"], usage["prompt_tokens"], usage["completion_tokens"]) == (8, 800, 80)
    assert (usage["valid_replies"], usage["invalid_replies"], usage["tool_calls"]) == (7, 0, True)
    assert [call["messages"] for call in saved.exchanges] == [sent["messages"] for sent in scenario.requests]
    assert "then proposed 2, of which 2 held up" in (scenario.folder / "run" / "report.html").read_text(
        "utf-8"
    )
    assert not any(KEY.encode() in path.read_bytes() for path in scenario.folder.rglob("*") if path.is_file())


def search_for_low_ratings(server, folder, **options):
    """The built-in search is stopped before it finds the rule, which the model then proposes."""
    idea = {"when": "rating < ?", "label": "Low"}
    server.script["tools"] = [calls(("profile", {"expression": "rating"})), trying([idea])]
    options |= {"target": TARGET, "split": "random", "max_actions": 1, **model_options(server, folder)}
    return search(SMALL_LOG, cache=SMALL_TRAININGS, **options)


def test_a_model_drops_rows_before_the_learner_has_run(server, tmp_path):
    log = pd.concat(
        [SMALL_LOG, SMALL_LOG.drop_duplicates("user_id")[:60].assign(item_id="POSTAGE", rating=5)]
    )
    server.script["tools"] = [
        calls(("query", {"sql": "SELECT count(*) > 0 AS some FROM log WHERE item_id = 'POSTAGE'"})),
        calls(("try_rules", {"drop": [{"when": "item_id = 'POSTAGE'", "why": "A fee."}]})),
        calls(("commit", {"trial": 1})),
        calls(("finish", {})),
    ]
    run = discover(server, tmp_path, log, show_rows=True, split="random", max_actions=3)
    assert "POSTAGE in " in server.requests[1]["messages"][1]["content"]
    assert "true" in last_results(server.requests[2])[0]
    assert [step["action"] for step in run.actions[:2]] == ["evaluation", "initialisation"]
    assert sum(step["action"] == "initialisation" for step in run.actions) == 1
    assert [(rule.when, rule.author) for rule in run.rules.drop] == [
        ("item_id = 'POSTAGE'", "language model tiny")
    ]
    assert run.rules.rules and not run.scores.ra_weight[run.scores.item_id == "POSTAGE"].any()


def test_a_repeat_costs_nothing_and_takes_the_same_course(server, tmp_path):
    first = search_for_low_ratings(server, tmp_path)
    server.requests.clear()
    again = search_for_low_ratings(server, tmp_path)
    assert not server.requests
    assert (again.rules, actions_of(again)) == (first.rules, actions_of(first))
    assert again.usage.totals["cached_calls"] == again.usage.totals["calls"] == 5


def test_json_replies_reach_the_same_rules_and_what_has_passed_outlives_the_budget(server, tmp_path):
    native = search_for_low_ratings(server, tmp_path / "native")
    server.native_tools = False
    found = search_for_low_ratings(server, tmp_path / "json", max_llm_calls=3)
    assert found.rules == native.rules
    assert [rule.label for rule in found.rules] == ["Low"]
    assert (found.usage.totals["tool_calls"], found.stopped_by) == (False, "call_budget")


def test_200_meaningless_rules_buy_nothing(server, tmp_path):
    server.script["tools"] = trying(meaningless_ideas(200, seed=100))
    shop = ruleagent.simulate_shop(300, 100, seed=100, hidden=True)
    options = options_for(shop) | model_options(server, tmp_path)
    found = trials(actions_of(search(shop.log, show_rows=True, max_llm_calls=300, **options)))
    assert len(found) == 200
    assert not any(trial["kept"] for trial in found)


@pytest.fixture(scope="module")
def private_log():
    """The rating is under a name that is withheld, and the learner needs it."""
    log = SMALL_LOG
    return log.assign(
        user_id="person" + log.user_id,
        item_id="thing" + log.item_id,
        comment=np.where(log.rating > 2, "secret praise", "secret blame"),
        session_id=np.arange(len(log)) % 400 + 7_770_000,
        device=np.where(np.arange(len(log)) % 3, "phone", "tv"),
    ).drop(columns="rating")


def test_what_is_withheld_is_never_sent_and_still_serves_the_learner(server, tmp_path, private_log):
    server.script["tools"] = [
        calls(
            ("describe", {}), ("profile", {"expression": "device = 'tv'"}), ("try_rules", {"retire": ["1"]})
        ),
        calls(("finish", {})),
    ]
    options = {"target": "comment = 'secret praise'", "review": 8, "model": "mf", "llm_context": 16384}
    told, options = [], options | model_options(server, tmp_path)
    found = search(private_log, listener=told.append, **options, split="random", max_actions=12)
    assert "comment" in found.rules[0].when
    assert server.asked("review")
    sent = json.dumps(server.requests)
    assert "device: 'phone' 6" in sent
    for private in ("person0", "thingi", "secret", "7770", "comment", "session_id", "timestamp"):
        assert private not in sent
    assert any("free text: comment, session_id." in note.text for note in told if note.kind == "note")


def test_a_larger_context_shows_more(server, tmp_path):
    columns = {f"measure_{n}": np.random.default_rng(n).random(len(SMALL_LOG)) for n in range(40)}
    options = {"split": "random", "max_actions": 1, "cache": ResultCache(), **model_options(server, tmp_path)}
    for context in (4096, 16384):
        search(SMALL_LOG.assign(**columns), llm_context=context, **options)
    small, large = (request["messages"][1]["content"] for request in server.asked("tools"))
    assert "measure_39: p5" not in small
    assert "measure_39: p5" in large


@pytest.fixture(scope="module")
def learned_alone():
    """What the built-in search finds under the flags of `discover_by_command`."""
    return search(SMALL_LOG, target=TARGET, split="random", max_actions=3, cache=SMALL_TRAININGS)


@pytest.mark.parametrize(
    "reply",
    [says(None, refusal="No."), calls(("profile", {"expression": "rating"}))],
    ids=["refusals", "repeats"],
)
def test_a_useless_model_is_soon_given_up_and_leaves_the_learners_rules(
    server, tmp_path, learned_alone, reply
):
    server.script["tools"] = reply
    assert "The search ended as its replies were of no use" in discover_by_command(server, tmp_path).stdout
    assert len(server.requests) <= 9
    run = ruleagent.load(tmp_path / "run")
    assert numbers_of(run.rules.rules) == numbers_of(learned_alone.rules) != []
    assert trials(run.actions, by="builtin") == trials(actions_of(learned_alone), by="builtin")


def test_a_dead_endpoint_stops_the_run_with_its_work_saved(server, tmp_path):
    server.script["tools"] = error(500, f"Down, {KEY}.")
    result = discover_by_command(server, tmp_path)
    assert result.exit_code == 1
    assert "keeps failing" in result.stderr
    assert KEY not in result.output + (tmp_path / "run" / "summary.json").read_text()
    run = ruleagent.load(tmp_path / "run")
    assert (run.verdict, run.summary["search"]["stopped_by"]) == ("helped", "endpoint_failed")


def test_a_wrong_key_fails_before_training(server, tmp_path):
    server.queue, progress = [error(401, "No.")], []
    with pytest.raises(InputError, match="refused the key"):
        discover(server, tmp_path, SMALL_LOG, progress=progress.append)
    assert progress[-1].text == "Checking tiny"


def test_reviews_that_pay_override_the_rules_and_are_marked(server, tmp_path, ratings):
    # The rule lowers disliked pairs only a little. Its reason tells the reviewer which they are.
    mild = ruleagent.RuleSet(rules=(ruleagent.Rule(id="1", when="rating <= 2", weight=0.7),))
    server.script["review"] = scoring(lambda cells: 0.2 if cells[4].startswith("Rule 1") else 1.8)
    notes = []

    def listen(progress):
        notes.append((progress.text, len(server.requests)))

    options = {"review": "all", "llm_context": 16384, "max_drop": 0.6, "max_actions": 3, "split": "random"}
    run = discover(server, tmp_path, ratings, rules=mild, progress=listen, **options)
    cost = "Reviewing 3,024 pairs takes 48 calls at each confidence reflection"
    assert (f"{cost}. The run makes at most 204 calls.", 0) in notes
    reviewed = run.scores[run.scores.ra_rule == "llm_review"]
    assert len(reviewed) == run.summary["llm"]["reviews_kept"] == 3024
    assert set(
        zip(reviewed.rating > 2, reviewed.ra_weight, reviewed.ra_confidence, reviewed.ra_reason, strict=True)
    ) == {
        (False, 0, 0.1, "Reviewed by tiny, 0.2 of 2: So it seems."),
        (True, 1, 0.9, "Reviewed by tiny, 1.8 of 2: So it seems."),
    }
    assert set(run.scores[run.scores.ra_rule == "1"].ra_weight) == {0.7}
    assert "review" not in run.rules.to_yaml()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"llm": None}, "name one with --llm"),
        ({"base_url": "localhost:11434"}, "write it in full"),
        ({"base_url": "http://me:hunter2@127.0.0.1/v1"}, "no password"),
        ({"base_url": "http://127.0.0.1:abc/v1"}, "write it in full"),
        ({"base_url": "http://127.0.0.1/v1\r"}, "write it in full"),
        ({"base_url": "https://mine.openai.azure.com/openai?api-version=2024-10-21"}, "/openai/v1/"),
        ({"base_url": "https://mine.openai.azure.com/openai/deployments/gpt"}, "/openai/v1/"),
        ({"review": "some"}, "a number of pairs, or 'all'"),
        ({"review": "all", "max_llm_calls": 50}, "takes 189 calls"),
        ({"about": "long " * 1000}, "would crowd"),
    ],
)
def test_bad_settings_send_nothing(server, tmp_path, ratings, options, message):
    with pytest.raises(InputError, match=message) as caught:
        discover(server, tmp_path, ratings, **options)
    assert not server.requests
    assert "hunter2" not in str(caught.value)
