"""A log with more rows than `max_rows_in_memory`, against the same log in memory."""

import gc
import tempfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ruleagent
from crowd import crowd, rows_of
from helpers import TARGET, grocery_log, rated_log, signal
from pages import without_charts, without_recipe
from ruleagent import InputError, Rule, RuleSet
from ruleagent.backtest.lists import ListBuilder, ListSettings
from ruleagent.core.cache import ResultCache
from ruleagent.core.progress import Reporter
from ruleagent.runs import rows as rows_module
from ruleagent.runs.steps.baseline import baseline_weights
from ruleagent.runs.steps.confirmation import confirm_on_whole_log, fold_on_disk
from ruleagent.runs.steps.inputs import build_request
from ruleagent.runs.steps.prepare import prepare, tune_plain_model
from ruleagent.runs.steps.search import take_given_rules
from ruleagent.runs.steps.whole_log import _served_list

LARGE = {"max_rows_in_memory": 8000, "effort": "light"}
RATED = rated_log(users=600)
RESULTS = ["ra_weight", "ra_rule", "ra_issue"]


def prepared_on_disk(log, folder, baseline=None, **options):
    log.to_parquet(file := folder / "log.parquet")
    request = build_request("discover", (file, None, None), None, baseline, LARGE | options)
    return prepare(request, request.read(Reporter()), ResultCache(), Reporter())


def named(pairs):
    data = pairs.interactions
    ids = pairs.user_ids.take(data.users).to_pylist(), pairs.item_ids.take(data.items).to_pylist()
    return list(zip(*ids, strict=True))


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    """A text file with duplicates, a fee, a placeholder, and rows that cannot be used."""
    guest = RATED[:400].assign(user_id="guest")
    fees = RATED[1000:2200:3].assign(item_id="POST")
    unusable = [RATED[:3].assign(user_id=None), RATED[3:5].assign(timestamp=0)]
    log = pd.concat([RATED, RATED[500:700], guest, fees, *unusable]).sample(frac=1, random_state=0)
    log.assign(price="1.50").to_csv(file := tmp_path_factory.mktemp("large") / "log.csv", index=False)
    return file


@pytest.fixture(scope="module")
def run(dirty):
    doing = []
    with without_charts(), without_recipe():
        options = {"max_actions": 3, "max_rules": 1, "progress": lambda told: doing.append(told.text)}
        found = ruleagent.discover(dirty, target=TARGET, out=dirty.parent / "run", **options | LARGE)
    assert any(text.startswith("Auditing every account: ") and text.endswith("%") for text in doing)
    return found


def test_the_counts_and_the_findings_are_those_of_the_whole_log(dirty, run):
    whole = ruleagent.inspect(dirty)
    for key in ("rows", "skipped_by_cause", "first_skipped", "users", "items", "pairs", "time_range"):
        assert run.summary["data"][key] == whole[key]
    assert 0.2 < run.summary["data"]["split"]["share_of_users"] < 0.4
    assert sum("Skipped rows" in note for note in run.summary["notes"]) == 1
    audit = ruleagent.audit(dirty)

    def counts(findings):
        return [(own["issue"], own["rows"], own["dropped_rows"]) for own in findings]

    assert counts(run.summary["audit"]["findings"]) == counts(audit.summary["findings"])
    assert {"placeholder", "odd_item", "duplicate"} <= {own["issue"] for own in audit.summary["findings"]}
    assert run.scores["ra_issue"].to_pylist() == audit.rows["ra_issue"].to_pylist()
    assert run.rules.drop == audit.rules.drop
    assert run.summary["audit"]["dropped_rows"] == 600
    assert "dropping 600 rows" in run.summary["sentence"]
    assert len(run.accounts) == 601


def test_every_row_has_the_weight_that_apply_gives_it(dirty, run):
    scores, applied = run.scores.to_pandas(), ruleagent.apply(run.rules, dirty).to_pandas()
    assert run.summary["whole_log"]["training_pairs"] > 0.6 * len(RATED)
    assert (scores.ra_weight[scores.rating < 4] < 1).mean() > 0.9
    listed = scores.ra_issue == "odd_item"
    pd.testing.assert_frame_equal(
        *(own.drop(columns=["ra_confidence", "ra_reason", "ra_issue"]) for own in (scores, applied))
    )
    assert scores.ra_reason[~listed].equals(applied.ra_reason[~listed])
    assert (
        scores.ra_reason[listed].str.startswith("Odd item").all()
        and (scores.ra_confidence[listed] < 0.5).all()
    )
    assert scores.ra_confidence.nunique() > 1000
    assert run.summary["rules"][0]["rows_decided"] == (scores.ra_rule == run.rules.rules[0].id).sum()
    clean = pd.read_csv(dirty.parent / "run" / "clean.csv", dtype=str)
    assert len(clean) == len(run.clean) == (scores.ra_weight > 0).sum() and set(clean.price) == {"1.50"}


def test_the_recommender_knows_every_user(run):
    lists = run.recommend_all(5).to_pandas()
    assert lists.user.nunique() == 600 and not lists.fallback.any()
    own = lists[lists.item != "POST"]
    assert (own.item.str[1:].astype(int) // 20 == own.user.astype(int) % 5).mean() > 0.6


def test_a_large_run_is_opened_without_its_rows(dirty, run, monkeypatch, tmp_path):
    monkeypatch.setattr(rows_module, "DEFAULT_MAX_ROWS_IN_MEMORY", 8000)
    opened, (user, item) = ruleagent.load(dirty.parent / "run"), RATED.iloc[0, :2]
    scores = run.scores.to_pandas()
    expected = scores[(scores.user_id == user) & (scores.item_id == item)].reset_index(drop=True)
    pd.testing.assert_frame_equal(opened.explain(user, item).to_pandas(), expected)
    with pytest.raises(InputError, match="The log has no item 'none'"):
        opened.explain(user, "none")
    opened.save(tmp_path / "copy")
    assert "table" not in vars(opened._rows)
    assert (tmp_path / "copy/clean.csv").read_bytes() == (dirty.parent / "run/clean.csv").read_bytes()


@pytest.mark.parametrize("kind", ["random", "time", "cutoff", "backtest"])
def test_signals_are_the_whole_logs_and_the_confirmation_has_no_held_out_row(kind, tmp_path):
    prepared = prepared_on_disk(RATED, tmp_path, split=kind)
    split, sampled = prepared.split, set(prepared.split.sample.pairs.user_ids.to_pylist())
    rest = RATED[~RATED.user_id.isin(sampled)]
    if kind in ("cutoff", "backtest"):
        rest = rest[rest.timestamp * 10**6 <= split.train.events.times.max()]
    known = pd.concat([rest, RATED[RATED.set_index(["user_id", "item_id"]).index.isin(named(split.train))]])
    by_item, items = known.groupby("item_id").rating, [item for _, item in named(split.train)]
    for name, expected in {"item_pairs": by_item.size(), "item_mean(rating)": by_item.mean()}.items():
        np.testing.assert_allclose(signal(split.validation[0].matcher, name), expected[items], atol=1e-8)

    fold = fold_on_disk(prepared, RuleSet(rules=(Rule(id="1", when="rating < 4", weight=0.5),)))
    pairs, hits = fold.pairs, fold.holdout.relevant
    assert {pair for pair in named(pairs) if pair[0] in sampled} == set(named(split.train))
    scored = set(pairs.user_ids.take(hits.users).to_pylist())
    assert len(scored) > 200 and not scored & sampled and not fold.holdout.left_out["already_in_training"]


def test_a_rule_that_does_not_hold_on_the_whole_log_is_dropped(tmp_path):
    prepared = prepared_on_disk(RATED.assign(liked=RATED.rating >= 5), tmp_path, target=TARGET)
    rules = Rule(id="1", when="liked = true", weight=0), Rule(id="2", by="rating", curve=((2, 0.1), (4, 1)))
    found = confirm_on_whole_log(replace(take_given_rules(prepared), rules=rules))
    assert [rule.by for rule in found.rules] == ["rating"]


def test_a_baseline_reads_the_other_users_in_its_own_way(tmp_path):
    def weights(when, **reading):
        baseline = RuleSet(rules=(Rule(id="1", when=when, weight=0.5),), **reading)
        prepared = prepared_on_disk(RATED, tmp_path, baseline, split="time", model="ease")
        return baseline_weights(baseline, prepared, tune_plain_model(prepared))[0][0]

    assert set(weights("item_pairs > 30 and item_pairs < 75", keep="rating >= 4")) == {0, 0.5}


def test_rings_bots_and_crawlers_are_found_across_shards(tmp_path):
    people = crowd().assign(user_agent="Mozilla/5.0 (X11; Linux x86_64) Firefox/120.0")
    obscure = list(people.item.value_counts().index[-12:])
    ring = [rows_of(f"ring{n}", obscure, np.full(12, 900 + 70 * n), rating=5, seed=9) for n in range(10)]
    quick = rows_of("quick", list(people.item.unique()[:60]), np.ones(60, int), seed=3)
    agents = {"spider1": "Googlebot/2.1", "spider2": "Mozilla/5.0 (compatible; bingbot/2.0)"}
    spiders = [rows_of(user, obscure[:2]).assign(user_agent=agent) for user, agent in agents.items()]
    log = pd.concat([people, *ring, quick, *spiders])
    prepared = prepared_on_disk(log, tmp_path, max_rows_in_memory=4000, drop="default,ring")
    accounts = prepared.cleaner.accounts_table().to_pandas().query("ra_flagged")
    assert accounts.groupby("ra_kind").size().to_dict() == {"ring": 10, "speed": 1}
    bots, *_ = (rule for rule in prepared.cleaner.rules if rule.issue == "declared_bot")
    assert "Googlebot" in bots.when and "bingbot" in bots.when

    rules = RuleSet(drop=prepared.cleaner.rules)
    with without_charts(), without_recipe():
        run = ruleagent.check(rules, tmp_path / "log.parquet", **LARGE | {"max_rows_in_memory": 4000})
    rows = run.scores.to_pandas().dropna(subset="ra_issue")
    found = rows.groupby("ra_issue").ra_weight.agg(["size", "max"]).T.to_dict("list")
    assert found == {"declared_bot": [4, 0], "ring": [120, 0], "speed": [60, 1]}
    assert rows.ra_reason[rows.user == "quick"].str.contains("with no pause over").all()


def test_the_lists_that_are_served_are_counted_on_all_shards(tmp_path):
    log = grocery_log()
    prepared = prepared_on_disk(log, tmp_path, repeats=True, value="price", max_rows_in_memory=6000)
    in_memory = prepared_on_disk(log, tmp_path, repeats=True, value="price", max_rows_in_memory=10**6).split
    whole = in_memory.matcher_on(in_memory.all_pairs)
    end = prepared.inputs.pairs.events.times.max()
    trending = ListSettings(model="trending", half_life_days=7, as_of="the latest event", counted="value")
    again = ListSettings(model="buy_again", half_life_days=30, behind=trending, popularity_power=0.2)
    found = _served_list(prepared, RuleSet(), prepared.cleaner.sharded, in_memory.all_pairs, again)
    expected = ListBuilder.of(whole, in_memory.objective, end).scorer(again)
    np.testing.assert_allclose(found.trending.scores, expected.trending.scores)
    np.testing.assert_allclose(found.levels, expected.levels)


def test_candidates_side_tables_and_fit_reach_the_whole_log(tmp_path):
    RATED.to_parquet(file := tmp_path / "log.parquet")
    items = pd.DataFrame({"item_id": [f"i{n}" for n in range(100)], "in_stock": np.arange(100) % 2 == 0})
    items.assign(title=items.item_id + " in words").to_csv(sides := tmp_path / "items.csv", index=False)
    rules = RuleSet(
        rules=(Rule(id="1", when="fit < 0.2 and stars < 8", weight=0.5),), derive=("stars = rating * 2",)
    )
    with without_charts(), without_recipe():
        run = ruleagent.check(rules, file, items=sides, candidates="in_stock = true", **LARGE)
    assert run.scores.select(RESULTS).equals(ruleagent.apply(run.rules, file).select(RESULTS))
    lists = run.recommend_all(5).to_pandas()
    assert not (lists.item.str[1:].astype(int) % 2).any() and lists.title.notna().all()


def test_a_word_in_any_shard_makes_its_column_text_and_no_file_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    sizes = (RATED.index % 7).astype(str).where(RATED.index != 9000, "large")
    prepared = prepared_on_disk(RATED.assign(size=sizes), tmp_path)
    assert any(note.startswith("size is read as text") for note in prepared.reporter.notes)
    assert any(scratch.iterdir())
    del prepared
    gc.collect()
    assert not any(scratch.iterdir())
