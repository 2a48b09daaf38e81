"""The tools on weights, called as the MCP server calls them."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import TARGET, rated_log
from ruleagent import InputError
from ruleagent.agent.tools.arguments import parse_call
from tool_client import Client, rule_file

SHOP = ruleagent.simulate_shop(seed=100, hidden=True)
RATIO = "played_seconds / clip_seconds"
LOW_RATINGS = [{"id": "1", "when": "rating <= 2", "weight": 0.1}]


@pytest.fixture(scope="module")
def shop_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    SHOP.log.to_pandas().to_parquet(folder / "log.parquet")
    SHOP.items.to_pandas().to_parquet(folder / "items.parquet")
    files = {name: str(folder / f"{name}.parquet") for name in ("log", "items")}
    return files | {
        "target": SHOP.target,
        "seed": 100,
        "horizon": "7d",
        "effort": "light",
        "drop": "default,odd_item",
    }


@pytest.fixture(scope="module")
def shop(shop_files, tmp_path_factory):
    """Its rules are like those that the learner finds, and stay so."""
    given = [
        {"id": "1", "when": "none(purchased = true)", "weight": 0.15},
        {"id": "2", "when": "any(source = 'autoplay')", "weight": 0.2},
        {"id": "3", "kind": "balance", "by": "item_pairs", "curve": [[20, 1], [300, 0.5]]},
    ]
    client = Client(show_rows=True)
    client.open_log(**shop_files, rules=rule_file(tmp_path_factory.mktemp("given"), given))
    return client


def bins(result):
    return {row[0]: dict(zip(result["columns"], row, strict=True)) for row in result["bins"]}


def test_a_profile_shows_where_the_gradient_is(shop):
    rows = list(bins(shop.profile(expression=RATIO)).values())
    assert sum(row["pairs"] for row in rows) == bins(shop.profile(expression=f"{RATIO} > 0"))["true"]["pairs"]
    assert max(row["z"] for row in rows[:4]) > 4 > max(row["z"] for row in rows[4:])
    assert shop.profile(expression=RATIO)["next"].endswith(f"when {RATIO} < ?")
    assert rows[1]["on_target"] < 0.05 < rows[-1]["on_target"]
    assert all(abs(row["z"]) < 4 for row in bins(shop.profile(expression="screen_width")).values())


def test_a_profile_of_text_puts_the_telling_word_first_and_one_of_a_condition_gives_examples(shop):
    assert next(iter(bins(shop.profile(expression="title")))) == "contains 'FREE'"
    examples = shop.profile(expression="title contains 'FREE'", within="device = 'tablet'")["examples"]
    assert {(row["title"][:4], row["device"]) for row in examples} == {("FREE", "tablet")}
    assert "user_id" not in examples[0]


def test_one_bad_rule_does_not_sink_a_good_one(shop):
    result = shop.try_rules(
        rules=[{"when": "ab_group = 'a'"}, {"when": f"{RATIO} < ?", "label": "Under 10%"}]
    )
    assert result["passed"], result["why"]
    left_out, label = result["notes"]
    assert left_out.startswith("Left out ab_group = 'a'")
    assert label.startswith("The label 'Under 10%' was not taken")


def test_a_profile_shows_the_z_that_a_trial_tests(shop):
    shown = bins(shop.profile(expression="device = 'phone'", within=f"{RATIO} < 0.4"))["true"]["z"]
    assert f"its z is {shown}," in shop.tries(when=f"device = 'phone' and {RATIO} < 0.4")["why"]


def test_describe_has_the_scores_to_beat(shop):
    scores = shop.describe()["validation_ndcg@20"]
    assert 0 < scores["no_weights"] < scores["rules_in_force"]


def test_a_curve_is_learned(shop):
    [rule] = shop.tries(by=RATIO)["rules"]
    low, high = np.interp([0.3, 0.7], *zip(*rule["curve"], strict=True))
    assert low < 0.3 < 0.7 < high


def test_thresholds_are_learned_over_events_and_given_numbers_are_kept(shop):
    [rule] = shop.tries(when=f"any({RATIO} < ?)", weight=0.2)["rules"]
    assert 0.38 < float(rule["when"].removesuffix(")").split()[-1]) < 0.52
    assert rule["weight"] == 0.2


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        ({"when": "screen_width > ?"}, r"shuffled copies.*its z is -?[\d.]+, and it needs [\d.]+ or more"),
        ({"by": "screen_width"}, r"shuffled copies.*has [\d.]+ times theirs at most, and needs over 1.5"),
        (
            {"when": f"{RATIO} < ? and device = 'phone'"},
            "device = 'phone' shows no more.*without that clause",
        ),
        ({"when": f"{RATIO} > ?"}, "should count more, not less, at z = -"),
        ({"when": "dwell_seconds > 100000"}, r"it covers 0 of.*each side needs \d+"),
        ({"when": f"{RATIO} < 0.45", "weight": 0.999}, r"short of (the )?\d"),
        ({"when": f"{RATIO} < 0.65", "weight": 0}, "the limit is 30%"),
    ],
)
def test_a_failed_trial_says_why_and_cannot_be_committed(shop, rule, why):
    result = shop.tries(**rule)
    assert not result["passed"]
    assert re.search(why, result["why"])
    with pytest.raises(InputError, match="did not pass"):
        shop.commit(trial=result["trial"])


@pytest.mark.parametrize("clause", ["screen_width > 350", "device != 'tablet'", "title not contains 'cork'"])
def test_a_meaningless_clause_is_no_free_narrowing(shop, clause):
    for rule in shop.describe()["rules"]:
        when = " and ".join(filter(None, [rule.get("when"), clause]))
        assert "a random clause" in shop.tries(id=rule["id"], when=when)["why"]


def test_a_failure_names_the_rule_that_stands_in_the_way(shop):
    assert "Rule 2 lowers these pairs already" in shop.tries(when="source = 'autoplay'")["why"]


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("try", {}, "There is no tool 'try'"),
        ("profile", {"expr": "a"}, "profile takes expression, within"),
        ("profile", {"expression": "dwell_second"}, "Did you mean 'dwell_seconds'"),
        ("profile", {"expression": "user_id"}, "Rules do not use 'user_id'"),
        ("profile", {"expression": "device / 2"}, "device holds text"),
        ("profile", {"expression": "speed_suspicion() > 0.5"}, "is policy"),
        ("try_rules", {}, "Give rules"),
        ("try_rules", {"rules": [{"when": "device = ?"}]}, "only a threshold can be left open"),
        ("try_rules", {"rules": [{"when": "device = 'tv'", "weight": 2}]}, "less than or equal to 1"),
        ("try_rules", {"rules": [{"by": "device"}]}, "device holds text"),
        ("try_rules", {"rules": [{"by": "clip_seconds", "curve": [[2, 1], [1, 0.5]]}]}, "values must rise"),
        ("try_rules", {"rules": [{"id": "77", "when": "device = 'tv'"}]}, "A new rule needs no id"),
        ("try_rules", {"rules": [{"id": "1", "weight": 0.1}], "retire": ["1"]}, "named twice"),
        ("commit", {"trial": 9999}, "There is no trial 9999"),
        ("open_log", {"log": "absent.csv"}, "There is no file"),
    ],
)
def test_a_bad_call_names_its_mistake_and_changes_nothing(shop, tool, arguments, message):
    before = shop.describe()
    with pytest.raises(InputError, match=message):
        getattr(shop, tool)(**arguments)
    assert shop.describe() == before


def test_commits_make_room_keep_later_labels_and_try_a_stale_trial_again(shop_files, tmp_path, monkeypatch):
    monkeypatch.setattr("ruleagent.agent.tools.search.hint_lines", lambda *_: [])
    useful = {"none(purchased = true)": 0.2, "any(source = 'autoplay')": 0.1}
    weights = useful | {"ab_group = 'a'": 0.8, "device = 'phone'": 0.8}
    given = [{"id": str(n), "when": when, "weight": weights[when]} for n, when in enumerate(weights, 1)]
    client, files = (
        Client(show_rows=True),
        {"rules": rule_file(tmp_path, given), "out": str(tmp_path / "run")},
    )
    rules = client.open_log(**shop_files, **files, max_rules=4)["rules"]
    skips, bait = client.tries(when=f"{RATIO} < ?"), client.tries(when="title contains 'FREE'")
    assert len(rules) == 4
    assert skips["change"].endswith("to make room")
    client.commit(labels=[{"id": "1", "label": "Mere looks count less"}])
    client.commit(trial=skips["trial"], labels=[{"id": skips["rules"][0]["id"], "label": "Skips"}])
    with pytest.raises(InputError, match="Trial 2 passed, but is not committed"):
        client.finish()
    with pytest.raises(InputError, match="No rule in force has the id"):
        client.commit(trial=bait["trial"], labels=[{"id": "77", "label": "Bait"}])
    client.commit(trial=bait["trial"], labels=[{"id": bait["rules"][0]["id"], "label": "Bait"}])
    assert client.describe()["budget"]["trials_so_far"] == 4
    with pytest.raises(InputError, match="committed already"):
        client.commit(trial=bait["trial"])
    assert client.finish()["verdict"] == "helped"
    run = ruleagent.load(tmp_path / "run")
    assert [rule.id for rule in run.rules.rules] == list("1234")
    assert [rule.when for rule in run.rules.rules[:2]] == list(useful)
    assert [run.rules.rules[n].label for n in (0, 2, 3)] == ["Mere looks count less", "Skips", "Bait"]
    assert run.summary["search"]["kept_by_model"] == 2


@pytest.fixture
def opened(tmp_path):
    def opened(log, rules=LOW_RATINGS, client=None, **arguments):
        log.to_csv(tmp_path / "log.csv", index=False)
        arguments = {"target": TARGET, "effort": "light", "rules": rule_file(tmp_path, rules)} | arguments
        client = client or Client()
        client.first = client.open_log(log=str(tmp_path / "log.csv"), **arguments)
        return client

    return opened


def test_renaming_is_free_and_so_is_narrowing_unless_it_loses(opened):
    log = rated_log()
    # The rule also catches four innocent users.
    log["speed"] = np.where(log.rating <= 2, 9 + log.rating, np.where(log.user_id < "0004", 6, 1))
    child = {"id": "1.1", "when": "rating = 1", "weight": 0.05}
    given = {"id": "1", "kind": "malicious", "when": "speed > 5", "weight": 0.1, "children": [child]}
    client = opened(log, [given], split="time")
    assert client.keeps(id="1.1", label="The worst")[1]["label"] == "The worst"
    assert client.describe()["budget"]["trials_so_far"] == 0
    narrower = client.tries(id="1", when="speed > 5 and rating < 4")
    assert narrower["passed"], narrower["why"]
    parent, kept_child = client.keeps(id="1", when="speed > 8")
    assert (parent["when"], parent["weight"], parent["kind"]) == ("speed > 8", 0.1, "malicious")
    assert kept_child["label"] == "The worst"
    assert "NDCG@20 fell" in client.tries(id="1", when="speed > 10")["why"]
    assert "NDCG@20 fell" in client.tries("1")["why"]


def test_the_pass_mark_rises_and_opening_the_log_again_does_not_lower_it(opened, tmp_path):
    client, marks = opened(rated_log(130), split="random"), []
    for _ in range(3):
        for _ in range(5):
            client.tries(when="gap_after > ?")
        marks.append(client.describe()["budget"]["next_pass_mark"])
    assert 2 < marks[0] < marks[1] < marks[2]
    with pytest.raises(InputError, match="Name a new folder"):
        client.finish()
    client.finish(out=str(tmp_path / "run"))
    again = opened(rated_log(130), client=client, split="random", keep="timestamp > 1700000000").first
    assert again["budget"]["trials_so_far"] == 15
    assert any("had seen a verdict" in note for note in again["notes"])


def test_a_steep_rule_that_is_learned_afresh_stays_steep(opened):
    client = opened(rated_log(), [{"id": "1", "when": "rating <= 2", "weight": 0.003}], split="random")
    assert client.tries(id="1")["rules"][0]["weight"] < 0.03


def test_finish_asks_for_no_trial_whose_rule_has_gone(opened, tmp_path):
    log = rated_log().assign(side=lambda log: log.index % 2)
    given = [
        {"id": "1", "when": "rating <= 2", "weight": 0.9},
        {"id": "2", "when": "side = 1", "weight": 0.9},
    ]
    client = opened(log, given, split="random")
    better = client.tries(id="1", weight=0.1)
    assert better["passed"]
    client.keeps("1", when="rating < 3", weight=0.1)
    with pytest.raises(InputError, match="rule 1 has gone since"):
        client.commit(trial=better["trial"])
    assert client.finish(out=str(tmp_path / "run"))["verdict"] == "helped"


def test_a_client_may_fill_in_every_field_and_send_lists_as_text():
    blank = {"by": "", "curve": [], "id": "", "kind": None, "parent": ""}
    call = parse_call(
        "try_rules", {"rules": json.dumps([{"when": "a < ?", **blank}]), "retire": "[]", "drop": []}
    )
    assert call == parse_call("try_rules", {"rules": [{"when": "a < ?"}]})
    assert parse_call("try_rules", {"rules": [{"by": "a", "curve": "[[0, 1], [1, 0]]"}]}).rules[0].curve[
        1
    ] == (1, 0)
    assert parse_call("open_log", {"log": "a.csv", "time_col": "", "ignore": '["b"]'}) == parse_call(
        "open_log", {"log": "a.csv", "ignore": ["b"]}
    )


def test_a_search_can_start_from_the_rules_of_a_run(run_folder, ratings_file):
    opened = Client().open_log(log=str(ratings_file), rules=str(run_folder / "rules.yaml"), effort="light")
    assert any("rating" in rule.get("when", "") + rule.get("by", "") for rule in opened["rules"])


def test_nothing_before_finish_depends_on_the_test_rows(opened, tmp_path):
    log, seen = rated_log(), []
    train, test = log[:3600], log[3600:]
    for rows in (test, test.assign(rating=6 - test.rating, item_id=np.roll(test.item_id, 1))):
        rows.to_csv(tmp_path / "test.csv", index=False)
        client = opened(train, client=Client(show_rows=True), horizon="4d", test=str(tmp_path / "test.csv"))
        profile = client.profile(expression="rating = 5")
        seen.append((client.describe(), profile, client.tries(id="1"), client.tries("1")))
    assert seen[0] == seen[1]


def test_without_the_owners_word_no_row_or_text_is_shown(opened, tmp_path):
    log = rated_log(130)
    log = log.assign(user_id="person" + log.user_id, phone=np.arange(len(log)) + 5_550_000, mood="calm")
    log.loc[:3, "mood"] = "rare secret"
    titles = pd.DataFrame({"item_id": log.item_id.unique()})
    titles.assign(title="Secret " + titles.item_id).to_csv(tmp_path / "items.csv", index=False)
    client = opened(log, [], Client(ignore=("rating",)), items=str(tmp_path / "items.csv"))
    said = [client.first, client.profile(expression="mood"), client.profile(expression="mood != 'calm'")]
    for call in (
        lambda: client.profile(expression="title"),
        lambda: client.profile(expression="item_pairs / phone"),
        lambda: client.tries(when="rating < ?"),
        lambda: client.tries(when="mood > 3"),
        *(
            lambda target=target: opened(log, [], client, items=str(tmp_path / "items.csv"), target=target)
            for target in ("title = 'x'", "title > 3", "user_id = 'x'", "phone < 0", "mood = 'x'")
        ),
    ):
        with pytest.raises(InputError) as caught:
            call()
        said.append(caught.value.message)
    assert "'calm'" in said[-1]
    assert "--show-rows" in said[3]
    for private in ("secret", "person0", "555", "5.55", "examples"):
        assert private not in json.dumps(said).lower()


def test_only_the_given_folder_is_written_and_never_over_another_unasked(opened, tmp_path, run):
    log, out = rated_log(130), tmp_path / "runs" / "run"
    client = opened(log, client=Client(out=out), split="random")
    assert not out.parent.exists()
    with pytest.raises(InputError, match="alone"):
        client.finish(out=str(tmp_path / "elsewhere"))
    run.save(out)
    with pytest.raises(InputError, match="already holds a run"):
        client.finish()
    with pytest.raises(InputError, match="already holds a run"):
        opened(log, out=str(out))
    with pytest.raises(InputError, match="is not a run folder"):
        opened(log, client=Client(overwrite=True), out=str(tmp_path))
    assert ruleagent.load(out).summary["search"]["reasoner"] == "builtin"
    opened(log, client=Client(out=out, overwrite=True), split="random").finish()
    assert ruleagent.load(out).summary["search"]["reasoner"] == "mcp"
    assert [path.name for path in out.parent.iterdir()] == ["run"]
