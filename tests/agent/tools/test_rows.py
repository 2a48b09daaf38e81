"""The tools on single rows: the audit, SQL, a pair's events, and a model's drop rules."""

import html
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ruleagent
from helpers import TARGET, prepared_for, rated_log
from ruleagent import InputError
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.tools.query import run_query
from ruleagent.cli.run_display import show_run
from ruleagent.runs.steps.discovery import Discovery
from ruleagent.runs.steps.prepare import with_proposed_drops
from tool_client import Client, rule_file

LOW_RATINGS = [{"id": "1", "when": "rating <= 2", "weight": 0.1}]
FEES = {"when": "title contains 'Postage'", "why": "Postage is <b>no</b> product."}
TABLE = pa.table({"n": np.arange(500)})


def log_with_fees():
    """Half the users have a fee, and the last 600 rows are the test."""
    log = rated_log()
    fees = log.drop_duplicates("user_id")[::2].assign(item_id="i500", rating=5)
    log = pd.concat([log, fees.assign(timestamp=fees.timestamp + 1)]).sort_values("timestamp")
    place = np.arange(len(log))
    late = place >= len(log) - 600
    shelves = np.random.default_rng(0).integers(100, size=len(log))
    return log.assign(
        user_id="person" + log.user_id,
        salary=777_000 + place,
        shelf=shelves,
        note=np.where(late, "late", np.where(place % 100, "early", "both")),
        era=np.where(late | (place % 100 == 0), "new", "old"),
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("fees"), log_with_fees()
    log.to_csv(folder / "log.csv", index=False)
    ids = log.item_id.unique()
    titles = np.where(ids == "i500", "Postage and packing", [f"Thing {name}" for name in ids])
    pd.DataFrame({"item_id": ids, "title": titles}).to_csv(folder / "items.csv", index=False)
    paths = {name: str(folder / f"{name}.csv") for name in ("log", "items")}
    return paths | {
        "rules": rule_file(folder, LOW_RATINGS),
        "target": TARGET,
        "effort": "light",
        "split": "cutoff",
    }


def opened(files, **permissions):
    client = Client(**{"show_rows": True, "ignore": ("salary",)} | permissions)
    client.first = client.open_log(**files)
    return client


@pytest.fixture(scope="module")
def client(files):
    return opened(files)


def test_a_query_sees_no_test_row_no_ignored_column_and_no_users_id(client):
    everything = client.query(sql="SELECT * FROM log")
    assert {"user_number", "item_id", "title", "rating", "timestamp", "ra_weight"} < set(
        everything["columns"]
    )
    assert "777" not in json.dumps(client.query(sql="SELECT max(COLUMNS(* EXCLUDE ra_weight)) FROM log"))
    assert "person" not in json.dumps(everything)
    assert sorted(client.query(sql="SELECT DISTINCT note FROM log")["rows"]) == [["both"], ["early"]]
    assert client.query(sql="SELECT table_name FROM information_schema.tables")["rows"] == [["log"]]
    with pytest.raises(InputError, match=r"salary.* not found"):
        client.query(sql="SELECT salary FROM log")
    assert (
        f"first {len(everything['rows'])} rows" in everything["note"] and len(json.dumps(everything)) < 45_000
    )
    assert len(client.query(sql="SELECT rating FROM log")["rows"]) == 1000


@pytest.mark.parametrize(
    "sql",
    [
        "COPY log TO '{new}'",
        "SELECT 1; COPY log TO '{new}'",
        "ATTACH '{new}'",
        "CREATE TABLE other AS SELECT 1",
        "SET enable_external_access = true",
        "SELECT * FROM query('COPY log TO ''{new}''')",
        "SELECT * FROM read_text('{old}')",
        "SELECT * FROM '{old}'",
        "SELECT * FROM glob('{folder}/*')",
        "SELECT * FROM given",
    ],
)
def test_a_query_can_neither_write_nor_read_a_file(tmp_path, sql):
    (old := tmp_path / "old.csv").write_text("a\nsecret\n")
    with pytest.raises(InputError, match=r"one SELECT|single SELECT|disabled|does not exist") as caught:
        run_query(TABLE, sql.format(new=tmp_path / "new.csv", old=old, folder=tmp_path))
    assert "secret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == [old]


@pytest.mark.parametrize(
    ("sql", "limit", "message"),
    [
        (
            "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n FROM t) SELECT sum(n) FROM t",
            "SECONDS",
            "after 1 s",
        ),
        # DuckDB cannot interrupt the first of these, and does not count the memory of the second.
        ("SELECT levenshtein(repeat('a', 900000), repeat('b', 900000))", "SECONDS", "after 1 s"),
        ("SELECT len(string_split(repeat('a ', 400000000), ' '))", "BYTES", "(?i)memory"),
    ],
)
def test_a_query_is_stopped_at_its_limits(monkeypatch, sql, limit, message):
    monkeypatch.setattr(f"ruleagent.agent.tools.query.MOST_{limit}", 1 if limit == "SECONDS" else 150_000_000)
    with pytest.raises(InputError, match=message):
        run_query(TABLE, sql)


def test_a_pairs_events_come_with_its_reason(client):
    [[user, item]] = client.query(sql="SELECT user_number, item_id FROM log WHERE rating = 1 LIMIT 1")["rows"]
    pair = client.pair(user=user, item=item)
    assert [(event["rating"], event["ra_weight"]) for event in pair["events"]] == [(1, 0.1)]
    assert "rating is 1 (at most 2)" in pair["reason"]
    with pytest.raises(InputError, match="no such training pair"):
        client.pair(user=user, item="absent")


def test_the_audit_shows_what_weighs_most_and_least(client):
    audit = client.audit()
    assert audit["items_with_most_weight"][0].startswith("i500 Postage and packing: ")
    assert (audit["lightest_rows"][0]["ra_weight"], audit["heaviest_rows"][0]["ra_weight"]) == (0.1, 1)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"when": "salary > 5"}, "ignored or withheld"),
        ({"when": "is_duplicate(salary)"}, "ignored or withheld"),
        ({"when": "timestamp > '2023-12-01'"}, "cannot read the user or the time"),
        ({"when": "title > 3"}, "holds text"),
        ({"when": "speed_suspicion() > 0"}, "give their issue"),
        ({"issue": "ring"}, "not yet dropped"),
    ],
)
def test_a_drop_rule_reads_only_what_it_may(client, rule, message):
    with pytest.raises(InputError, match=message):
        client.try_rules(drop=[rule | {"why": "So."}])


def test_a_drop_that_clearly_harms_is_refused_with_its_numbers(client, monkeypatch):
    # No twentieth of so small a log does clear harm.
    for module in ("agent.tools.rows", "runs.steps.discovery"):
        monkeypatch.setattr(f"ruleagent.{module}.MOST_DROPPED", 0.5)
    tried = client.try_rules(drop=[{"when": "rating >= 4 and shelf < 60", "why": "So."}])
    assert not tried["passed"] and f"change validation NDCG@20 by {tried['ndcg_change']}" in tried["why"]


def test_a_models_drops_are_marked_as_its_own_and_the_weights_are_learned_again(files, tmp_path, capsys):
    client = opened(files)
    stale, tried = client.tries(id="1", weight=0.05), client.try_rules(drop=[FEES])
    assert tried["passed"] and tried["drop"][0]["most"] == [
        f"i500 Postage and packing: {tried['drop'][0]['rows']} rows"
    ]
    with pytest.raises(InputError, match=f"Trial {tried['trial']} passed, but is not committed"):
        client.finish()
    client.commit(trial=tried["trial"])
    assert client.query(sql="SELECT count(*) FROM log WHERE item_id = 'i500'")["rows"] == [["0"]]
    assert "100 items" in client.describe()["task"] and "101 items" in client.first["task"]
    with pytest.raises(InputError, match=r"out of date|did not pass"):
        client.commit(trial=stale["trial"])
    client.ask_owner(question="What does <shelf> mean?")
    client.finish(out=str(tmp_path / "run"))

    run = ruleagent.load(tmp_path / "run")
    [rule] = run.rules.drop
    assert (rule.id, rule.why, rule.author) == ("model-1", FEES["why"], "language model of an MCP client")
    scores = pa.table(run.scores).to_pandas()
    assert list(scores.ra_weight == 0) == list(scores.item_id == "i500")
    applied = ruleagent.apply(run.rules, files["log"], items=files["items"])
    assert list(np.asarray(applied["ra_weight"])) == list(scores.ra_weight)
    assert "i500" not in run.recommend_all(20)["item"].to_pylist()
    show_run(run)
    printed, page = capsys.readouterr().out, (tmp_path / "run" / "report.html").read_text("utf-8")
    for words in (FEES["why"], "What does <shelf> mean?"):
        assert words in printed and html.escape(words) in page
    assert "\\n" not in printed
    assert "Drop rules by the language model" in printed and "Written by a language model" in page
    shared = run.report(examples=False)
    assert "Written by a language model" in shared and "Postage" not in shared and "&lt;shelf" not in shared


def test_a_models_drops_never_take_over_a_twentieth_of_the_rows(files, tmp_path):
    client = opened(files)
    # The second takes a hundredth of the training rows, but all of the test.
    results = []
    for when in ("shelf = 0", "era = 'new'", "shelf in [1, 2]", "shelf in [3, 4, 5]"):
        results.append(client.try_rules(drop=[{"when": when, "why": "So."}]))
        if results[-1]["passed"]:
            client.commit(trial=results[-1]["trial"])
    assert [result["passed"] for result in results] == [True, True, True, False]
    assert "the limit is 5%" in results[-1]["why"]
    client.finish(out=str(tmp_path / "run"))
    run = ruleagent.load(tmp_path / "run")
    assert [rule.when for rule in run.rules.drop] == ["shelf = 0"]
    assert (np.asarray(run.scores["ra_weight"]) == 0).mean() < 0.05
    assert any("model-2 was struck out" in note for note in run.summary["notes"])


def test_the_drops_of_an_earlier_model_count_towards_the_limit(files, tmp_path):
    earlier = {"id": "model-1", "when": "shelf < 4", "author": "language model tiny"}
    (tmp_path / "rules.yaml").write_text(json.dumps({"format_version": 3, "drop": [earlier]}))
    client = opened(files | {"rules": str(tmp_path / "rules.yaml")})
    assert "the limit is 5%" in client.try_rules(drop=[{"when": "shelf > 96", "why": "So."}])["why"]


def test_a_drop_rule_cannot_turn_a_backtest_into_another_split(monkeypatch):
    prepared = prepared_for(log_with_fees(), target=TARGET, effort="light")
    monkeypatch.setattr("ruleagent.runs.steps.splitting._LEAST_RETURNING_USERS", 10**6)
    after = with_proposed_drops(prepared, (ruleagent.DropRule(id="fee", when="item_id = 'i500'"),))
    assert after.split.kind == prepared.split.kind == "backtest"
    assert after.split.test[-1].holdout.period == prepared.split.test[-1].holdout.period


def test_a_drop_that_comes_too_late_to_learn_again_keeps_the_weights():
    options = {"target": TARGET, "effort": "light", "split": "random", "max_seconds": 600, "max_actions": 3}
    discovery = Discovery(prepared_for(log_with_fees(), **options), BuiltinReasoner())
    learned = discovery.agent().memory.rules.in_force
    discovery.deadline = -np.inf
    discovery.set_drop_rules((ruleagent.DropRule(id="fee", when="item_id = 'i500'"),))
    assert discovery.agent().memory.rules.in_force == learned != ()


def test_neither_a_count_nor_a_reason_reads_what_is_withheld(files, tmp_path):
    given = [{"id": "1", "when": "user_id contains 'person'", "weight": 0.5}]
    client = opened(files | {"rules": rule_file(tmp_path, given)})
    [[user, item]] = client.query(sql="SELECT user_number, item_id FROM log LIMIT 1")["rows"]
    assert "person" not in json.dumps(client.pair(user=user, item=item))
    for inner in ("salary > 778000", "user_id contains '001'"):
        for expression in (f"count({inner})", f"2 * count({inner}) + rating"):
            with pytest.raises(InputError, match=r"ignored or withheld|Rules do not use"):
                client.profile(expression=expression)


def test_without_rows_a_model_can_drop_a_finding_by_its_issue_and_retire_that(files, tmp_path):
    log_with_fees().replace("i500", "POSTAGE").to_csv(tmp_path / "log.csv", index=False)
    client = opened(files | {"log": str(tmp_path / "log.csv"), "items": None}, show_rows=False)
    tried = client.try_rules(drop=[{"issue": "odd_item", "why": "Fees."}])
    said = [client.first, tried, client.commit(trial=tried["trial"]), client.audit()]
    assert tried["drop"][0]["items"] == 1 and said[-1]["your_drop_rules"]
    assert "POSTAGE" not in json.dumps(said)
    with pytest.raises(InputError, match="--show-rows"):
        client.query(sql="SELECT 1")
    with pytest.raises(InputError, match="ignored or withheld"):
        client.try_rules(drop=[{"when": "item_id = 'i1'", "why": "So."}])
    client.commit(trial=client.try_rules(retire=["model-1"])["trial"])
    assert not client.audit()["your_drop_rules"]
