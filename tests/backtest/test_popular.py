"""The most-popular and trending lists."""

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import grocery_log, log_of, rated_log
from ruleagent import RuleSet
from ruleagent.backtest.lists import ListBuilder, ListSettings
from ruleagent.logs.events import Pairs

DAY, START = 86_400, 1_700_000_000
IDLE = RuleSet.from_yaml("rules: [{id: '1', when: rating <= 1, weight: 0.9}]")


def news(users=300, days=300, seed=0):
    """Everyone reads the stories of the week, and stays for three days. Nobody has tastes of their own."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        for day in random.integers(days) + np.sort(random.uniform(0, 3, 6)):
            rows.append(
                (f"u{user}", f"s{int(day) - random.integers(12)}", random.integers(1, 6), START + day * DAY)
            )
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "rating", "timestamp"])
    return frame.astype({"timestamp": int})


def fashions(seed=0):
    """Thirty items are in fashion for a month, and then forgotten."""
    random, rows = np.random.default_rng(seed), []
    for user in range(200):
        for month, count in enumerate((4, 4, 4, 4, 4, 4, 10)):
            for item in random.choice(30, count, replace=False):
                day = 30 * month + random.uniform(0, 30)
                rows.append((f"u{user}", f"m{month}-{item}", random.integers(1, 6), int(START + day * DAY)))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "rating", "timestamp"])


def popularity_of(log, on_target=None, values=None):
    pairs = Pairs(log_of(log).events())
    return ListBuilder(pairs, on_target, values)


def scores_of(lists, **settings):
    data = lists.pairs.interactions
    out = np.empty((data.n_users, data.n_items), np.float32)
    lists.scorer(ListSettings(**settings)).score_into(np.arange(data.n_users), out)
    return out


@pytest.mark.parametrize("as_of", ["the latest event", "each user's latest event"])
@pytest.mark.parametrize("counted", ["all pairs", "on-target pairs"])
def test_a_trending_list_is_the_decayed_count_up_to_its_moment(as_of, counted):
    frame = news(users=40, days=30)
    pairs = frame.sort_values("timestamp").groupby(["user_id", "item_id"], as_index=False).last()
    on_target = (pairs.rating >= 4).to_numpy()
    lists = popularity_of(frame, on_target)
    scores = scores_of(lists, model="trending", counted=counted, half_life_days=4, as_of=as_of)

    moments = pairs.groupby("user_id").timestamp.max()
    for row, now in zip(scores, moments, strict=True):
        age = ((frame.timestamp.max() if as_of == "the latest event" else now) - pairs.timestamp) / DAY
        counts = 0.5 ** (age / 4) * (age >= 0) * (on_target | (counted == "all pairs"))
        assert 2 ** row.astype(float) == pytest.approx(counts.groupby(pairs.item_id).sum(), rel=1e-4)


def test_items_from_years_ago_keep_their_order_under_a_half_life_of_hours():
    days = np.array([0, 1000, 2000, 5000])
    log = {"user": list("wxyz"), "item": list("bacd"), "timestamp": START + days * DAY}
    lists = popularity_of(log)
    settings = {"counted": "all pairs", "half_life_days": 0.125, "as_of": "the latest event"}
    assert np.argsort(scores_of(lists, model="trending", **settings)[0]).tolist() == [1, 0, 2, 3]


def test_half_lives_run_from_a_fraction_of_the_horizon_to_the_span_of_the_log():
    _, (decays, *_) = popularity_of(news()).search_space(8, own_moments=False, behind=None)
    assert [decay["half_life_days"] for decay in decays] == [None, 256, 128, 64, 32, 16, 8, 4, 2, 1, 0.5]
    assert {decay["as_of"] for decay in decays} == {None, "the latest event"}


def test_a_list_can_count_values_and_passes_over_those_below_zero():
    lists = popularity_of({"user": list("wxyz"), "item": list("aabc")}, values=np.array([1.0, 1, 8, -3]))
    assert np.exp2(scores_of(lists, model="popular", counted="value")[0]).tolist() == [2, 8, 0]


def test_buy_again_has_own_items_by_decayed_count_and_then_the_trending_ones():
    rows = [("me", "often", day) for day in (80, 85, 90)] + [("me", "long ago", day) for day in range(9)]
    rows += [("me", "lately", 95), ("x", "hit", 100), ("y", "hit", 100), ("x", "miss", 100)]
    log = pd.DataFrame(rows, columns=["user", "item", "day"])
    lists = popularity_of(log.assign(timestamp=START + log.day * DAY))
    settings = {"half_life_days": 20, "behind": ListSettings(model="popular"), "popularity_power": 0.01}
    order = np.argsort(-scores_of(lists, model="buy_again", **settings)[0])
    assert lists.pairs.item_ids.take(order).to_pylist() == ["often", "lately", "long ago", "hit", "miss"]


def test_buy_again_is_an_arm_only_with_repeats():
    without, summary = (
        ruleagent.train(grocery_log(), horizon="7d", repeats=repeats, threads=1).summary
        for repeats in (False, True)
    )
    assert "buy_again" not in without["test"]
    assert without["unscored"]["repeats"] > 0.5 > summary["unscored"]["repeats"] == 0
    assert f"repeats ({without['unscored']['repeats']:.0%})" in without["sentence"]
    assert summary["test"]["buy_again"]["ndcg@20"] > 2 * summary["test"]["popular"]["ndcg@20"]
    assert summary["best_baseline"]["arm"] == "buy_again"


def test_without_times_the_list_is_the_most_popular_of_what_meets_the_target():
    ratings = rated_log(pushed=True)
    summary = ruleagent.train(
        ratings.drop(columns="timestamp"), rules=IDLE, target="rating >= 4", model="ease"
    ).summary
    assert summary["arms"]["popular"].items() >= {"model": "popular", "counted": "on-target pairs"}.items()
    assert summary["interval"]["popular"]["low"] > 0
    assert "beats the model" not in summary["sentence"]


def test_it_says_so_when_a_trending_list_beats_the_model():
    summary = ruleagent.check(IDLE, fashions(), model="ease", split="cutoff").summary
    assert summary["arms"]["popular"]["as_of"] == "the latest event"
    assert summary["best_baseline"] == {"arm": "popular", **summary["interval"]["popular"]}
    assert summary["best_baseline"]["high"] < 0
    scores = [summary["test"][arm]["ndcg@20"] for arm in ("popular", "cleaned")]
    assert summary["sentence"].count("A trending list beats the model, {:.4f} to {:.4f}.".format(*scores))


def test_users_of_different_times_each_get_the_list_of_their_own():
    summary = ruleagent.train(news(), rules=IDLE, model="ease", split="time").summary
    assert summary["arms"]["popular"]["as_of"] == "each user's latest event"
    assert summary["test"]["popular"]["recall@20"] > 0.7


def test_test_rows_cannot_change_which_list_is_chosen_nor_their_times_its_score():
    frame = fashions().sort_values("timestamp")
    log, latest = frame[:-600], frame[-600:]
    # Each user's test item is one that went out of fashion, which only a most-popular list would show.
    forgotten = latest.assign(item_id=latest.item_id.str.replace("m6", "m0"))
    first, old, moved = (
        ruleagent.train(log, test=test, rules=IDLE, model="ease").summary
        for test in (latest, forgotten, latest.assign(timestamp=START))
    )
    assert first["arms"]["popular"]["model"] == "trending"
    assert first["arms"]["popular"] == old["arms"]["popular"] == moved["arms"]["popular"]
    assert old["test"]["popular"]["ndcg@20"] == 0 < first["test"]["popular"]["ndcg@20"]
    assert moved["test"]["popular"] == first["test"]["popular"]
