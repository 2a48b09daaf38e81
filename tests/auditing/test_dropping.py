"""Accounts in the command, in a run, and in rules that go to a later log."""

import json
import pickle

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from planting import Planter, Ring

import ruleagent
from crowd import crowd
from helpers import QUICK, invoke
from ruleagent import InputError

COLUMNS = ["user", "ra_suspicion", "ra_flagged", "ra_kind", "ra_group", "ra_reason"]


def attacked(seed):
    planter = Planter(crowd(200, seed=seed), seed)
    planter.ring("ring", Ring(12, burst=True))
    planter.fast_bot("speed")
    return planter


@pytest.fixture(scope="module")
def attack():
    return attacked(100)


@pytest.fixture(scope="module")
def files(attack, tmp_path_factory):
    folder, items = tmp_path_factory.mktemp("attack"), attack.log.item.unique()
    attack.log.to_csv(folder / "log.csv", index=False)
    pd.DataFrame({"item": items, "title": [f"<b>Film {item}" for item in items]}).to_csv(
        folder / "items.csv", index=False
    )
    return folder


@pytest.fixture(scope="module")
def dropping(files):
    options = {"items": files / "items.csv", "out": files / "run", "effort": "light"} | QUICK
    return ruleagent.discover(files / "log.csv", drop_accounts=True, **options)


def test_the_command_writes_every_account_and_shows_titles(attack, files, tmp_path):
    line = ["accounts", files / "log.csv", "--items", files / "items.csv", "--out", tmp_path / "found.csv"]
    result = invoke(*line)
    assert "13 of the 213 accounts are flagged: 1 for speed, 12 for being in a ring." in result.stdout
    assert f"<b>Film {attack.pushed[0]}" in result.stdout and "and 9 more" in result.stdout
    written = pd.read_csv(tmp_path / "found.csv")
    assert list(written) == COLUMNS and len(written) == 213
    assert set(written.user[:13]) == set(attack.kinds)
    assert "--overwrite" in invoke(*line).stderr
    assert len(json.loads(invoke(*line, "--overwrite", "--json").stdout)["findings"]) == 13


def test_the_result_for_a_path_is_a_table_that_a_notebook_can_show(files):
    found = ruleagent.accounts(files / "log.csv", items=files / "items.csv")
    assert pa.table(found).column_names == found.column_names == COLUMNS
    assert len(found) == len(found["user"]) == len(pickle.loads(pickle.dumps(found))) == 213
    assert "&lt;b&gt;Film" in found._repr_html_() and "<b>" not in found._repr_html_()


@pytest.mark.parametrize(("column", "message"), [("ratting", "'rating'"), ("item", "holds text")])
def test_a_rating_column_that_is_none_is_refused(attack, column, message):
    with pytest.raises(InputError, match=message):
        ruleagent.accounts(attack.log, rating_col=column)


def test_ratings_are_known_by_a_whole_word(attack):
    log, told = attack.log.rename(columns={"rating": "Book-Rating"}), []
    log.insert(0, "operating_system", log.index % 3)
    log.insert(0, "avg_rating", log.index % 4)
    ruleagent.accounts(log, progress=lambda progress: told.append(progress.text))
    assert told[-1].endswith("Ratings are read from Book-Rating.")


def test_the_flag_adds_what_given_rules_do_not_drop(attack):
    half = ruleagent.Rule(id="1", kind="malicious", when="speed_suspicion() >= 0.5", weight=0.5)
    valid = attack.log.sample(frac=0.15, random_state=0)
    log, rules = attack.log.drop(valid.index), ruleagent.RuleSet(format_version=2, rules=(half,))
    run = ruleagent.train(log, rules=rules, valid=valid, drop_accounts=True, effort="light")
    assert (run.scores.ra_weight == 0).equals(log.user.isin(attack.kinds)) and run.summary["accounts"][
        "dropped"
    ]
    assert ruleagent.apply(run.rules, log, history=valid).ra_weight.equals(run.scores.ra_weight)


def test_an_attack_that_ends_is_no_drift(dropping):
    rules = dropping.rules.model_copy(update={"rules": ()})
    assert (ruleagent.apply(rules, crowd(), fail_on_drift=True).ra_weight == 1).all()


def test_a_run_lists_flagged_accounts_and_scores_none_of_them(attack, files):
    # Under this split, every account has test rows.
    run = ruleagent.train(attack.log, effort="light", split="time")
    assert set(run.accounts.user[run.accounts.ra_flagged]) == set(attack.kinds)
    everyone = ruleagent.inspect(attack.log, split="time")["split"]["test"]
    scored = run.summary["data"]["split"]["test"]
    assert everyone["scored_users"] - scored["scored_users"] == 13
    assert everyone["scored_pairs"] - scored["scored_pairs"] == scored["flagged_account"]
    assert (run.scores.ra_weight == 1).all() and not run.summary["accounts"]["dropped"]


def test_dropped_accounts_get_no_weight_and_the_folder_keeps_them(attack, files, dropping):
    scores = dropping.scores.to_pandas()
    assert (scores.ra_weight == 0).equals(scores.user.isin(attack.kinds))
    assert (scores.ra_confidence[scores.ra_weight == 0] < 0.5).all()
    assert [rule.issue for rule in dropping.rules.drop] == ["speed", "regularity", "ring", "crawler"]
    assert pa.table(ruleagent.load(files / "run").accounts) == pa.table(dropping.accounts)
    assert pq.read_table(files / "run" / "accounts.parquet").column_names == COLUMNS


def test_the_report_shows_the_evidence_unless_it_is_shared(dropping):
    page, shared = dropping.report(), dropping.report(examples=False)
    assert "planted-" in page and "&lt;b&gt;Film" in page and "--drop-accounts --" in page
    assert "13 of the 213 accounts" in shared and "planted-" not in shared and "Film" not in shared


def test_the_rules_catch_new_accounts_in_a_later_log_here_and_in_sql(dropping, tmp_path):
    later, rules = attacked(101), dropping.rules.model_copy(update={"rules": ()})
    later.crawler("crawler", 200)
    events = later.log.assign(user="new " + later.log.user)
    with pytest.warns(ruleagent.DriftWarning):
        scored = ruleagent.apply(rules, events, signals_out=tmp_path / "signals.parquet")
    assert (scored.ra_weight == 0).equals(later.log.user.isin(later.kinds))

    query = ruleagent.export(rules, dialect="duckdb")
    assert "cannot be computed in SQL" in query and "apply --signals-out" in query
    engine = duckdb.connect()
    # A flagged account's new pair is dropped too, though the table of signals lacks it.
    engine.register("events", pd.concat([events, events[scored.ra_weight == 0][:1].assign(item="new")]))
    engine.register("ra_loss_signals", pq.read_table(tmp_path / "signals.parquet"))
    weights = engine.sql(query).df().groupby("user").ra_weight.max()
    assert weights.equals(scored.groupby("user").ra_weight.max())
    assert "rest on comparing accounts" in ruleagent.export(rules, dialect="duckdb", omit_loss_rules=True)


def test_a_search_keeps_a_policy_that_shows_no_gain(dropping):
    run = ruleagent.discover(crowd(100), rules=dropping.rules, effort="light", **QUICK)
    assert [rule.when for rule in run.rules.drop] == [rule.when for rule in dropping.rules.drop]


def test_a_rule_on_speed_says_that_it_needs_times(attack, dropping):
    with pytest.raises(InputError, match="speed_suspicion needs a time column"):
        ruleagent.apply(dropping.rules, attack.log.drop(columns="timestamp"))
