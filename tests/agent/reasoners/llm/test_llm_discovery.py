"""Whole discoveries, driven through the real client by a scripted server."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import ruleagent
from chat_server import KEY, ChatServer, choosing, error, pairs_in, prompt_of, rules, says, scoring
from helpers import TARGET, log_of, rated_log
from ruleagent import InputError
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.agent.tools.privacy import withheld_columns
from ruleagent.cli.main import app
from ruleagent.data.events import Pairs

CODE = "__import__('pathlib').Path('{}').touch()"


def discover(server, cache, log, **options):
    defaults = {
        "target": TARGET,
        "split": "random",
        "llm": "tiny",
        "base_url": server.url,
        "llm_cache": cache,
    }
    return ruleagent.discover(log, **defaults | options)


def trials(run):
    return [trial for step in run.actions for trial in step["trials"]]


class Scenario:
    """A model that first proposes harm, then a good rule beside a bad one, and then repeats itself."""

    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        log = rated_log()
        self.log = log.assign(
            user_id="person" + log.user_id,
            item_id="thing" + log.item_id,
            comment=np.where(log.rating > 2, "secret praise", "secret blame"),
            session_id=np.arange(len(log)) % 400 + 7_770_000,
            device=np.where(np.arange(len(log)) % 3, "phone", "tv"),
        )
        server.script["rules"] = [
            rules(
                ("rating <= 4", 0),
                ("mood < 3", 0.5),
                (CODE.format(folder / "pwned"), 0),
                ("user_id > 5", 0),
                ("rating = 1", 7),
                ("device > 3", 0.5),
                ("rating <= 2", 1e-9),
            ),
            rules(("", 1), ("rating <= 2", 0.1, 1), ("device = 'tv'", 0.1)),
            rules(("rating <= 2", 0.1)),
        ]
        self.run = self.discover()
        self.requests = list(server.requests)
        self.run.save(folder / "run")

    def discover(self):
        return discover(self.server, self.folder / "cache", self.log, about="rating is out of five")


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with ChatServer() as server:
        yield Scenario(server, tmp_path_factory.mktemp("llm"))


def test_the_good_rule_is_kept_in_the_models_words_and_the_bad_one_is_not(scenario):
    run = scenario.run
    assert [(rule.when, rule.weight, rule.label, rule.why) for rule in run.rules.walk()] == [
        (None, None, "Label 1", "Why 1."),
        ("rating <= 2", 0.1, "Label 2", "Why 2."),
    ]
    assert [trial["by"] for trial in trials(run) if trial["kept"]] == ["llm"]
    assert (run.verdict, run.summary["search"]["stopped_by"]) == ("helped", "no_improvement")


def test_planning_records_the_models_three_views_and_its_reason(scenario):
    step = scenario.run.actions[1]
    assert [view["reason"] for view in step["views"].values()] == [
        f"The {view} view." for view in ("confidence", "rules", "history")
    ]
    assert (step["action"], step["reason"]) == ("training", "The decision view.")


def test_harmful_proposals_do_no_harm_and_the_next_prompt_says_why(scenario):
    first, second, *_ = map(prompt_of, scenario.server.asked("rules"))
    for refusal in (
        "add rating <= 4 at weight 0: refused, as it removes 75% of the pairs, and the limit is 30%",
        "add mood < 3 at weight 0.5: refused, as there is no column or signal 'mood'",
        "refused, as there is no signal '__import__'",
        "refused, as a weight lies between 0 and 1",
        "add device > 3 at weight 0.5: refused, as it mixes up text and numbers",
        "add rating <= 2 at weight 0: refused, as it removes 50%",
    ):
        assert refusal not in first
        assert refusal in second
    assert not (scenario.folder / "pwned").exists()


def test_rule_reflection_sees_each_section(scenario):
    request = scenario.server.asked("rules")[2]
    assert "rating is out of five" in request["messages"][0]["content"]
    for line in (
        "device: 'phone' 66%, 'tv' 34%",
        "loss_mean: pair's mean loss",
        "of 1000 pairs",
        ", under rule 1.1, strength",
        "add rating <= 2 at weight 0.1: KEPT",
        "add device = 'tv' at weight 0.1: did not pay",
        'id 1.1, parent "1", when "rating <= 2", weight 0.1',
    ):
        assert line in prompt_of(request)


def test_every_prompt_and_its_reply_fit_a_4k_context(scenario):
    for request in scenario.requests:
        sent = sum(count_tokens(message["content"]) for message in request["messages"])
        assert sent + request["max_tokens"] <= 4096


def test_no_id_or_free_text_is_sent_and_the_key_is_in_no_file(scenario):
    sent = json.dumps(scenario.requests)
    for private in ("person0", "thingi", "secret", "7770", "comment", "session_id", "timestamp"):
        assert private not in sent
    assert any("free text: comment, session_id." in note for note in scenario.run.summary["notes"])
    files = [path for path in scenario.folder.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def test_calls_tokens_and_every_exchange_are_saved(scenario):
    saved, calls = ruleagent.load(scenario.folder / "run"), len(scenario.requests)
    usage = saved.summary["llm"]
    assert (usage["calls"], usage["prompt_tokens"], usage["completion_tokens"]) == (
        calls,
        100 * calls,
        10 * calls,
    )
    assert (usage["invalid_replies"], usage["steps_by_builtin"]) == (0, 0)
    logged, sent = (
        [json.dumps(each["messages"]) for each in side] for side in (saved.exchanges, scenario.requests)
    )
    assert sorted(logged) == sorted(sent)


def test_a_repeat_costs_nothing_and_takes_the_same_course(scenario):
    again = scenario.discover()
    assert len(scenario.server.requests) == len(scenario.requests)
    assert (again.rules, again.actions) == (scenario.run.rules, scenario.run.actions)
    assert again.summary["llm"]["cached_calls"] == again.summary["llm"]["calls"]
    assert again.summary["llm"]["prompt_tokens"] == 0


def test_reviews_go_least_certain_first_and_are_rolled_back_when_they_do_not_pay(scenario):
    batches = sorted(map(pairs_in, scenario.server.asked("review")[:2]), key=len)
    assert list(map(len, batches)) == [14, 16]
    assert all(1 <= float(cells[3]) < 1.22 for batch in batches for cells in batch)
    assert any(
        trial["change"].startswith("apply 30 reviews") and trial["tried"] for trial in trials(scenario.run)
    )
    assert scenario.run.summary["llm"]["reviews_kept"] == 0
    assert set(scenario.run.scores.ra_rule.dropna()) == {"1.1"}


def test_reviews_that_pay_override_the_rules_and_are_marked(server, tmp_path, ratings):
    # The rule lowers disliked pairs only a little. Its reason tells the reviewer which they are.
    server.script["rules"] = rules(("rating <= 2", 0.7))
    server.script["plan"] = [
        *[choosing("training", "rule_reflection")] * 3,
        choosing("training", "confidence_reflection"),
    ]
    server.script["review"] = scoring(lambda cells: 0.2 if cells[4].startswith("Rule 1") else 1.8)
    notes = []

    def listen(progress):
        notes.append((progress.text, len(server.requests)))

    options = {"review": "all", "llm_context": 16384, "max_drop": 0.6, "max_actions": 10}
    run = discover(server, tmp_path, ratings, progress=listen, **options)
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


def test_unusable_replies_cost_their_step_alone(server, tmp_path, ratings_file):
    server.script |= {"plan": "Hmm.", "rules": says(None, refusal="No."), "review": {"reviews": []}}
    flags = ["--llm", "tiny", "--base-url", server.url, "--llm-cache", tmp_path / "cache", "--max-actions", 7]
    arguments = ["discover", ratings_file, "--target", TARGET, "--out", tmp_path / "run", *flags]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    run = ruleagent.load(tmp_path / "run")
    fallbacks = [step["builtin_stood_in"] for step in run.actions if step["builtin_stood_in"]]
    assert {fallback.split()[0] for step in fallbacks for fallback in step} == {"planning:", "review", "rule"}
    assert f"The built-in reasoner stood in at {len(fallbacks)} of 7 steps." in result.stdout
    assert [trial["by"] for trial in trials(run) if trial["kept"]] == ["builtin"]


def test_a_dead_endpoint_stops_the_run_with_its_work_saved(server, tmp_path, ratings_file):
    server.script["rules"] = [rules(("rating <= 2", 0.1)), error(500, f"Down, {KEY}.")]
    flags = ["--llm", "tiny", "--base-url", server.url, "--llm-cache", tmp_path / "cache"]
    arguments = ["discover", ratings_file, "--target", TARGET, "--out", tmp_path / "run", *flags]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 1
    assert "keeps failing" in result.stderr
    assert KEY not in result.output + (tmp_path / "run" / "summary.json").read_text()
    run = ruleagent.load(tmp_path / "run")
    assert (run.verdict, run.summary["search"]["stopped_by"]) == ("helped", "endpoint_failed")


def test_a_wrong_key_fails_before_training(server, tmp_path, ratings):
    server.queue, progress = [error(401, "No.")], []
    with pytest.raises(InputError, match="refused the key"):
        discover(server, tmp_path, ratings, progress=progress.append)
    assert progress[-1].text == "Checking tiny"


def test_the_call_budget_ends_the_search_but_what_was_proposed_is_tried(server, tmp_path, ratings):
    server.script["plan"] = choosing("training", "rule_reflection")
    run = discover(server, tmp_path, ratings, max_llm_calls=4)
    assert (len(server.requests), run.summary["search"]["stopped_by"]) == (4, "call_budget")
    assert run.verdict == "helped"


def test_calls_do_not_grow_with_the_log(server, tmp_path):
    server.script["rules"] = rules()
    calls = [
        discover(server, tmp_path, rated_log(users), review=20).summary["llm"]["calls"] for users in (60, 600)
    ]
    assert calls[0] == calls[1] <= 60


def test_the_model_can_refine_merge_and_retire(server, tmp_path, ratings):
    server.script["plan"] = choosing("training", "rule_reflection")
    server.script["rules"] = [
        rules(("rating <= 2", 0.1)),
        rules(("rating <= 2", 0.5), ("rating = 1", 0, 1)),
        rules(("rating = 1 or rating = 2", 0.2)),
        rules(
            ("rating = 2", 0, 2),
            ("rating <= 4", 0.5),
            ("rating = 5", 0.5, 9),
            ("rating = 4", 0.5, 5),
            ("rating = 1", 0, 4),
        ),
        rules(),
    ]
    changes = {
        trial["change"]: trial["why"] for trial in trials(discover(server, tmp_path, ratings, max_actions=17))
    }
    assert changes["add rating = 5 at weight 0.5"] == "its parent is not listed"
    assert "circle" in changes["add rating = 4 at weight 0.5"]
    assert {
        "change rating <= 2 at weight 0.1 to rating <= 2 at weight 0.5",
        "add rating = 1 (under rating <= 2) at weight 0",
        "all at once: rating <= 2 at weight 0.5; rating = 1 (under rating <= 2) at weight 0",
        "all at once: rating = 1 or rating = 2 at weight 0.2",
        "add rating = 2 (under rating <= 4) at weight 0",
        "retire rating <= 2 at weight 0.1",
    } <= set(changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"llm": None}, "name one with --llm"),
        ({"base_url": "localhost:11434"}, "write it in full"),
        ({"base_url": "http://me:hunter2@127.0.0.1/v1"}, "no password"),
        ({"base_url": "http://127.0.0.1:abc/v1"}, "write it in full"),
        ({"base_url": "http://127.0.0.1/v1\r"}, "write it in full"),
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


def test_which_columns_are_withheld():
    row = np.arange(600)
    sent = {
        "rating": row % 5,
        "paid": row % 2 == 0,
        "event_name": np.where(row % 2, "add to cart", "view"),
        "play_ms": row * 977,
        "price": row / 7,
    }
    withheld = {
        "orderID": row % 7,
        "InvoiceNo": row // 3,
        "customer_name": np.where(row % 2, "Ann", "Bo"),
        "remark": np.where(row % 2, "it broke after a week", "fine"),
        "contact": np.where(row % 2, "a@example.org", "none"),
        "handle": [f"h{user}" for user in row % 40],
        "label": [f"thing {item}" for item in row // 40],
        "legacy": row % 40 + 1000,
        "barcode": 4_000_000_000 + row % 9,
        "session": row // 5,
        "sellerid": row % 70,
        "id_account": row % 9,
        "area": 10_000 + row % 77 * 1000,
        "tag": [f"t{value}" for value in row % 90],
    }
    log = log_of(pd.DataFrame({"user": row % 40, "item": row // 40, **sent, **withheld}))
    assert withheld_columns(Pairs(log.events())) == ("user", "item", *withheld)
