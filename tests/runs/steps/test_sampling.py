from dataclasses import replace

import numpy as np
import pytest

import ruleagent
from helpers import TARGET, matcher_of, rated_log, signal, split_of
from pages import without_recipe
from ruleagent import Rule, RuleSet
from ruleagent.core.cache import ResultCache
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.baseline import baseline_weights
from ruleagent.runs.steps.confirmation import confirm_on_whole_log, fold_in_memory
from ruleagent.runs.steps.inputs import Request, read_inputs
from ruleagent.runs.steps.prepare import prepare, tune_plain_model
from ruleagent.runs.steps.search import take_given_rules
from ruleagent.runs.steps.splitting import split_inputs

LOG = rated_log(users=600)


def named(pairs):
    data = pairs.interactions
    ids = pairs.user_ids.take(data.users).to_pylist(), pairs.item_ids.take(data.items).to_pylist()
    return list(zip(*ids, strict=True))


@without_recipe()
def test_a_large_log_is_searched_on_a_sample_and_judged_in_full():
    run = ruleagent.discover(
        LOG, target=TARGET, max_search_pairs=3600, max_actions=3, max_rules=1, effort="light"
    )
    assert run.summary["data"]["split"]["users"] == 200
    assert any("a random 200 of the 600 users" in note for note in run.summary["notes"])
    assert run.summary["sentence"].endswith("a random 33% of the log's users.")
    assert run.summary["whole_log"]["training_pairs"] > 0.65 * len(LOG)
    assert (run.scores.ra_weight[LOG.rating < 4] < 1).mean() > 0.9
    assert not any(run.recommend(f"{user:04d}").fallback.any() for user in range(0, 600, 30))


@pytest.mark.parametrize("kind", ["random", "time", "cutoff", "backtest"])
def test_a_samples_signals_are_the_whole_logs_less_its_held_out_rows(kind):
    log = LOG.assign(rating=LOG.rating.mask(LOG.index % 11 == 0), price=LOG.item_id.str[1:].astype(float))
    split = split_of(log, most_pairs=2000, split=kind)
    train = split.train
    own = PairMatcher(SignalTable(train, rest=split.unsampled_aggregates(train)))
    rest = ~log.user_id.isin(split.sample.pairs.user_ids.to_pylist())
    if kind in ("cutoff", "backtest"):
        rest &= log.timestamp * 10**6 <= train.events.times.max()
    whole = matcher_of(log[rest | log.set_index(["user_id", "item_id"]).index.isin(named(train))])
    places = {pair: place for place, pair in enumerate(named(whole.signals.pairs))}
    places = [places[pair] for pair in named(train)]
    for name in ("item_pairs", "user_pairs", "age_days", "item_mean(rating)", "vs_item(price)"):
        np.testing.assert_allclose(signal(own, name), np.array(signal(whole, name))[places], atol=1e-8)
    expected = np.array(signal(whole, "vs_item(rating)"))[places]
    assert np.isclose(signal(own, "vs_item(rating)"), expected, atol=0.5, equal_nan=True).mean() > 0.7


@pytest.mark.parametrize("kind", ["random", "time", "cutoff", "backtest"])
def test_the_whole_log_is_scored_on_fresh_users_and_has_no_test_row(kind):
    settings = Settings(split=kind)
    inputs = read_inputs(LOG, settings)
    split = split_inputs(inputs, settings, 2000)
    fold = fold_in_memory(split)
    pairs, holdout = fold.pairs, fold.holdout
    sampled = set(split.sample.pairs.user_ids.to_pylist())
    assert {pair for pair in named(pairs) if pair[0] in sampled} == set(named(split.train))
    scored = set(pairs.user_ids.take(holdout.relevant.users).to_pylist())
    assert len(scored) > 300 and not scored & sampled


def test_als_is_tuned_from_settings_that_suit_the_sample():
    log = rated_log(users=1500)

    def start(**options):
        settings = Settings(**options)
        request = Request("check", settings, log)
        return prepare(request, read_inputs(log, settings), ResultCache(), Reporter()).spaces[0].start

    assert start(max_search_pairs=2000).regularisation < start().regularisation


def test_a_baseline_reads_the_other_users_in_its_own_way():
    def weights(when, **reading):
        baseline = RuleSet(rules=(Rule(id="1", when=when, weight=0.5),), **reading)
        settings = Settings(max_search_pairs=2000, split="time", model="ease", effort="light")
        request = Request("check", settings, LOG, baseline=baseline)
        prepared = prepare(request, read_inputs(LOG, settings), ResultCache(), Reporter())
        return baseline_weights(baseline, prepared, tune_plain_model(prepared))[0][0]

    assert set(weights("item_pairs > 30 and item_pairs < 75", keep="rating >= 4")) == {0, 0.5}
    derived = weights("item_mean(stars) < 3", derive=("stars = rating + 0",))
    assert set(derived) == {0.5, 1} and np.array_equal(derived, weights("item_mean(rating) < 3"))


def test_a_rule_that_does_not_hold_on_the_whole_log_is_dropped():
    settings, reporter = Settings(target=TARGET, max_search_pairs=2000, effort="light"), Reporter()
    log = LOG.assign(liked=LOG.rating >= 5)
    prepared = prepare(
        Request("discover", settings, log), read_inputs(log, settings), ResultCache(), reporter
    )
    harmful, helpful = (
        Rule(id="1", when="liked = true", weight=0),
        Rule(id="2", when="rating < 4", weight=0.1),
    )
    found = confirm_on_whole_log(replace(take_given_rules(prepared), rules=(harmful, helpful)))
    assert [(rule.id, rule.when) for rule in found.rules] == [("1", "rating < 4")]
    assert found.whole_log["rules_dropped"] == 1
    assert "not on the whole log: liked = true" in reporter.notes[-1]


def test_ready_made_parts_are_cut_to_the_sampled_users(ratings):
    log, valid, test = ratings[:3000], ratings[3000:3500], ratings[3500:]
    split = split_of(log, valid, test, most_pairs=1500)
    sampled = split.train.user_ids.to_pylist()
    assert 100 < len(sampled) < 140
    assert len(split.train) == log.user_id.isin(sampled).sum()
    for holdout, rows in ((split.validation[0].holdout, valid), (split.test[0].holdout, test)):
        assert len(holdout.relevant) + sum(holdout.left_out.values()) == rows.user_id.isin(sampled).sum()
    assert len(split.all_pairs) == 3500
