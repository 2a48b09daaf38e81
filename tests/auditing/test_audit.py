"""The command `audit`, and its findings in a run."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import ruleagent
from crowd import crowd, rows_of
from helpers import QUICK, invoke, prepared_for, rated_log
from pages import without_charts, without_recipe, words_of
from ruleagent import DropRule, InputError, Rule, RuleSet
from ruleagent.rules.judgement import weights_of

CLEAN = rated_log(130).assign(quantity=2).drop(columns="rating")
RETURNS = CLEAN[:30].assign(timestamp=CLEAN.timestamp + 3600, quantity=-2)
FEES = CLEAN[100:400:3].assign(item_id="<b>POST")
LOG = pd.concat([CLEAN, RETURNS, CLEAN[50:60], FEES], ignore_index=True)
ISSUES = pd.Series(None, LOG.index, object)
ISSUES[[*range(30), *range(len(CLEAN), len(CLEAN) + 30)]] = "reversal"
ISSUES[len(CLEAN) + 30 : len(CLEAN) + 40], ISSUES[len(CLEAN) + 40 :] = "duplicate", "odd_item"
DROPPED = ISSUES.isin(["reversal", "duplicate"])
LIGHT = {"effort": "light", "threads": 1}


def assert_issues(found):
    assert found.fillna("").tolist() == ISSUES.fillna("").tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    pd.concat([LOG, LOG[:1].assign(user_id=None)]).to_csv(folder / "log.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def cleaned(folder):
    with without_charts(), without_recipe():
        return ruleagent.discover(LOG, out=folder / "run", **LIGHT | QUICK)


def test_the_command_prints_the_evidence_and_writes_every_row_and_the_rules(folder, tmp_path):
    line = [
        "audit",
        folder / "log.csv",
        "--out",
        tmp_path / "rows.parquet",
        "--rules-out",
        tmp_path / "drop.yaml",
    ]
    printed = invoke(*line).stdout
    assert (
        "reversal (60 of the rows)" in printed
        and "--drop default,odd_item" in printed
        and "<b>POST" in printed
    )
    *rows, skipped = pq.read_table(tmp_path / "rows.parquet").to_pylist()
    assert_issues(pd.DataFrame(rows).ra_issue)
    assert all((row["ra_issue"] is None) == (row["ra_reason"] is None) for row in rows)
    assert skipped["ra_issue"] is None and skipped["ra_reason"].startswith("Skipped: no user")
    assert (ruleagent.apply(tmp_path / "drop.yaml", LOG).ra_weight == 0).equals(DROPPED)
    assert "--overwrite" in invoke(*line).stderr
    summary = json.loads(invoke(*line, "--overwrite", "--json", "--drop", "odd_item").stdout)
    assert [own["dropped_rows"] for own in summary["findings"]] == [len(FEES), 0, 0]


def test_a_notebook_shows_the_findings_as_text():
    page = ruleagent.audit(LOG)._repr_html_()
    assert "&lt;b&gt;POST" in page and "<b>" not in page and page.count("<tr>") == 4


def test_an_empty_list_of_kinds_drops_nothing():
    assert not ruleagent.audit(LOG, drop=[]).rules.drop


def test_the_drop_rules_need_no_derived_column():
    found = ruleagent.audit(LOG, derive=["doubled = 2 * quantity"])
    assert (ruleagent.apply(found.rules, LOG).ra_weight == 0).equals(DROPPED)


def test_an_unknown_kind_is_refused():
    with pytest.raises(InputError, match="there is no kind 'duplicates'"):
        ruleagent.audit(LOG, drop="reversal, duplicates")


def test_a_run_gives_back_dropped_and_listed_rows_with_their_cause(cleaned):
    scores = cleaned.scores
    assert_issues(scores.ra_issue)
    assert (scores.ra_weight == 0).equals(DROPPED) and len(cleaned.clean) == (~DROPPED).sum()
    assert (scores.ra_confidence < 0.5).equals(ISSUES.notna())
    openings = scores.ra_reason[ISSUES.notna()].str.partition(":")[0]
    assert openings.tolist() == ISSUES.dropna().str.replace("_", " ").str.capitalize().tolist()
    assert ruleagent.apply(cleaned.rules, LOG).ra_weight.tolist() == pytest.approx(scores.ra_weight.tolist())
    assert ruleagent.to_matrix(cleaned).weights.nnz == len(
        cleaned.clean.drop_duplicates(["user_id", "item_id"])
    )


def test_the_verdict_and_the_report_say_what_the_drops_did(cleaned):
    audit = cleaned.summary["audit"]
    assert audit["dropped_rows"] == DROPPED.sum() and audit["effect"]["low"] < audit["effect"]["high"]
    assert "Apart from the weights, dropping 70 rows moved" in cleaned.summary["sentence"]
    with without_charts():
        page, shared = cleaned.report(), cleaned.report(examples=False)
    assert "&lt;b&gt;POST" in page and "is_reversed(quantity)" in page
    assert "POST" not in shared and "Reversal, 60 rows" in words_of(shared)


def test_a_returned_item_is_not_recommended_as_new_even_by_a_saved_run(cleaned, folder):
    for run in (cleaned, ruleagent.load(folder / "run")):
        lists = pd.DataFrame(
            run.recommend_all(200).to_pydict() if run is not cleaned else run.recommend_all(200)
        )
        assert lists.merge(RETURNS, left_on=["user", "item"], right_on=["user_id", "item_id"]).empty


def test_explain_shows_a_dropped_and_a_listed_row(cleaned, folder):
    for row, words in ((RETURNS.iloc[0], "Dropped by rule reversal"), (FEES.iloc[0], "Odd item: <b>POST")):
        assert words in invoke("explain", folder / "run", "--user", row.user_id, "--item", row.item_id).stdout
        assert words in invoke("explain", folder / "run", "--user", row.user_id).stdout


def test_train_drops_only_what_it_is_told_to_and_never_recommends_a_dropped_item():
    run = ruleagent.train(LOG, drop="odd_item", split="random", **LIGHT)
    assert (run.scores.ra_weight == 0).equals(ISSUES == "odd_item")
    assert "<b>POST" not in set(run.recommend_all(200)["item"])


def training_rows(prepared):
    return [len(fold.pairs.events) for fold in (*prepared.split.validation, prepared.split.test[0])]


def test_a_return_or_a_fee_in_the_test_drops_no_training_row():
    before = prepared_for(LOG, horizon="2d", drop="default,odd_item", **LIGHT)
    late = LOG.timestamp > before.split.test[0].holdout.period[0] // 10**6
    # The test now has an item in outsized amounts, and the return of many an earlier order.
    new = LOG[late][:20].assign(item_id="i999", quantity=10**6)
    returns = LOG[~late & ISSUES.isna()][::5].assign(timestamp=LOG.timestamp.max(), quantity=-2)
    log = pd.concat([LOG, new, returns])
    after = prepared_for(log, horizon="2d", drop="default,odd_item", **LIGHT)
    assert (after.cleaner.dropped_by >= 0).sum() == (before.cleaner.dropped_by >= 0).sum() + 20 + 2 * len(
        returns
    )
    assert (
        training_rows(after) == training_rows(before)
        and after.split.cleaning.rules == before.split.cleaning.rules
    )


@pytest.mark.parametrize("split", ["time", "backtest"])
def test_test_rows_that_give_an_account_away_drop_none_of_its_training_rows(split):
    people = crowd(150)
    popular = people["item"].value_counts().index
    early = rows_of("long", popular[:90]).query("timestamp < 1.715e9")

    def prepared_with(gaps):
        log = pd.concat([people, early, rows_of("long", popular[90:106], gaps, seed=199)])
        return prepared_for(log, split=split, drop_accounts=True, **LIGHT)

    regular, irregular = prepared_with(np.full(16, 300)), prepared_with(np.arange(60, 540, 30))
    assert [own.cleaner.audit.accounts.flagged_ids.to_pylist() for own in (regular, irregular)] == [
        ["long"],
        [],
    ]
    assert training_rows(regular) == training_rows(irregular)


def test_a_default_drop_that_clearly_harms_is_only_listed_unless_it_is_named():
    # The early rows of the items that users liked are marked as cancelled, which hides their tastes.
    log = rated_log(700)
    hidden = (log.pop("rating") > 3) & (log.timestamp < log.timestamp.quantile(0.7))
    log["status"] = np.where(hidden, "cancelled", "done")
    by_default, named = (
        prepared_for(log, split="cutoff", drop=drop, **LIGHT) for drop in ("default", "reversal")
    )
    assert not by_default.cleaner.rules and any("only listed" in note for note in by_default.reporter.notes)
    assert [rule.issue for rule in named.cleaner.rules] == ["reversal"]


def test_accounts_that_a_rule_of_weight_0_drops_count_in_no_other_rows_signals():
    rules = RuleSet(
        format_version=2,
        rules=(
            Rule(id="bots", kind="malicious", when="regularity_suspicion() >= 0.5", weight=0),
            Rule(id="popular", by="item_pairs", curve=((0, 1), (100, 0.01))),
            Rule(id="old", by="age_days", curve=((0, 1), (300, 0.01))),
        ),
    )
    people = crowd(100)
    bot = rows_of("bot", people["item"].value_counts().index[:30], np.full(30, 60), seed=202)
    scored = ruleagent.apply(rules, pd.concat([people, bot]))
    assert scored.ra_weight.tolist() == [*ruleagent.apply(rules, people).ra_weight, *[0] * 30]
    assert set(scored.ra_issue.dropna()) == {"regularity"}


def test_a_baselines_drop_rules_and_summed_weights_hold_for_its_arm_alone():
    summed = Rule(id="sum", by="count(quantity > 0) + 5 * count(item_id = 'i3')")
    baseline = RuleSet(drop=(DropRule(id="fees", when="item_id = '<b>POST'"),), rules=(summed,))
    run = ruleagent.train(LOG, baseline=baseline, split="random", **LIGHT)
    assert (
        run.summary["test"]["current"] != run.summary["test"]["plain"] and (run.scores.ra_weight == 1).all()
    )


def test_a_search_on_a_sample_counts_only_the_rows_that_are_left():
    prepared = prepared_for(LOG, horizon="2d", max_search_pairs=1500, drop="odd_item,reversal", **LIGHT)
    whole = prepared_for(LOG, horizon="2d", drop="odd_item,reversal", **LIGHT).split
    fold, rule = prepared.split.test[-1], (Rule(id="1", by="item_pairs"),)
    events = whole.inputs.pairs.events
    left = whole.training_matcher(whole.sample.pairs, events.times <= fold.holdout.period[0])

    def by_item(matcher):
        pairs = matcher.signals.pairs
        return dict(
            zip(
                pairs.item_ids.take(pairs.interactions.items).to_pylist(),
                weights_of(rule, matcher),
                strict=True,
            )
        )

    assert prepared.split.sample.partial and by_item(fold.matcher).items() <= by_item(left).items()
