import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from planting import PROFILES, Planter, Ring

import ruleagent
from crowd import DAY, START, crowd, rows_of


def found_in(*parts, **options):
    return ruleagent.accounts(pd.concat(parts, ignore_index=True), **options).set_index("user")


def flagged_in(*parts, **options):
    found = found_in(*parts, **options)
    return found[found.ra_flagged]


def popular(people, count, seed=0):
    return people.item.sample(frac=1, random_state=seed).unique()[:count]


def obscure(people, count):
    return list(people.item.value_counts().sort_index().nsmallest(count).index)


def test_nobody_is_flagged_among_people_but_all_are_ranked(people):
    found = found_in(people)
    assert not found.ra_flagged.any() and found.ra_reason.isna().all()
    assert found.ra_suspicion.is_monotonic_decreasing and found.ra_suspicion.nunique() > 350


def test_a_fast_bot_is_told_in_the_logs_units(people):
    flagged = flagged_in(people, rows_of("bot", popular(people, 60), [2, 4, 3] * 20))
    assert flagged.ra_kind.to_dict() == {"bot": "speed"}
    assert flagged.ra_reason["bot"].startswith("60 items in 3 minutes, with no pause over 4 seconds; 99% of")


@pytest.mark.parametrize("share", [1, 0.1])
def test_people_who_rate_in_bursts_raise_no_alarm_and_a_bot_among_them_does(people, share):
    random, quick = np.random.default_rng(0), people.user.unique()[: int(400 * share)]
    pace = people.user.map(dict(zip(quick, random.lognormal(2, 0.5, len(quick)), strict=True)))
    times = (pace * random.lognormal(0, 0.8, len(people))).round().clip(1).groupby(people.user).cumsum()
    bursts = people.assign(timestamp=(people.groupby("user").timestamp.transform("min") + times))
    bursts = bursts.fillna({"timestamp": people.timestamp})
    flagged = flagged_in(bursts, rows_of("bot", popular(people, 60), random.integers(1, 3, 60)))
    assert "bot" in flagged.index and len(flagged) <= 3


def test_baskets_are_one_action_unless_only_a_script_has_them(people):
    baskets = people.assign(timestamp=people.groupby("user").timestamp.transform("min"))
    assert flagged_in(baskets).empty
    script = flagged_in(people, baskets[baskets.user == "u0"].assign(user="script"))
    assert "items at once" in script.ra_reason["script"]


def test_a_timer_is_flagged_and_a_daily_habit_is_not(people):
    jitter = np.random.default_rng(0).integers(-5, 6, 45)
    timer = rows_of("timer", popular(people, 45), 600 + jitter)
    habit = rows_of("habit", popular(people, 45, 1), DAY + 400 * jitter)
    flagged = flagged_in(people, timer, habit)
    assert flagged.ra_kind.to_dict() == {"timer": "regularity"}
    assert "one every 10 minutes, give or take 5 seconds" in flagged.ra_reason["timer"]


def test_dates_without_a_clock_are_not_regular(people):
    log = pd.concat([people, rows_of("daily", popular(people, 45), [DAY] * 45)])
    assert flagged_in(log.assign(timestamp=log.timestamp // DAY * DAY)).empty


def test_a_crawler_is_flagged_and_a_wholesaler_is_not(people):
    catalogue = np.random.default_rng(0).permutation(people.item.unique())
    both = rows_of("crawler", catalogue[:200]), rows_of("wholesaler", popular(people, 300))
    flagged = flagged_in(pd.concat([people, *both]).drop(columns=["timestamp", "rating"]))
    assert flagged.ra_kind.to_dict() == {"crawler": "crawler"}
    assert flagged.ra_reason["crawler"].startswith("200 items, picked as if at random")


def test_a_walk_through_the_ids_is_a_crawl_unless_they_are_episodes(people):
    ranks = {item: str(rank) for rank, item in enumerate(people.item.value_counts().index)}
    walker = rows_of("walker", list(map(str, range(150))))
    flagged = flagged_in(people.assign(item=people.item.map(ranks)), walker)
    assert list(flagged.index) == ["walker"]
    assert flagged.ra_reason["walker"].startswith("150 items, 99% of them with the next ID as well")
    viewers = [rows_of(f"v{n}", list(map(str, range(n + 1))), seed=n) for n in range(0, 140, 2)]
    assert flagged_in(people, walker, *viewers).empty


def test_heartbeats_order_lines_and_autoplay_are_the_logs_own_rhythm(people):
    first, place = people.groupby("user").timestamp.transform("min"), people.groupby("user").cumcount()
    playing = rows_of("u0", ["i0"] * 90, [2] * 90)
    assert flagged_in(people, playing).empty
    # Only a few accounts have an order, or a binge, of any length.
    part = place // (20 * people.user.isin(["u1", "u2", "u3"]) + 6)
    start = first + part * DAY + (part**2 * 977)
    assert flagged_in(people.assign(timestamp=1000 * start + 5 * place)).empty
    assert flagged_in(people.assign(timestamp=start + 1320 * place)).empty


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("columns", [["timestamp", "rating"], []], ids=["full", "bare"])
def test_rings_are_named_as_groups_with_the_items_that_they_push(people, profile, columns):
    planter = Planter(people[["user", "item", *columns]], 100)
    planter.ring("small", Ring(5, profile))
    planter.ring("large", Ring(20, profile, burst=True))
    flagged = flagged_in(planter.log)
    assert set(flagged.index) == set(planter.kinds)
    assert flagged.groupby(flagged.index.map(planter.kinds)).ra_group.nunique().tolist() == [1, 1]
    assert set(flagged.ra_group) == {"ring 1", "ring 2"}
    assert all(f" {item}" in flagged.ra_reason["planted-0"] for item in planter.pushed[:8])


def test_fans_and_bundles_are_not_rings(people):
    random, niche, users = np.random.default_rng(0), obscure(people, 70), people.user.unique()
    fans = [
        rows_of(user, random.choice(niche, size, replace=False), seed=size)
        for user, size in zip(users, random.geometric(1 / 12, 60).clip(max=60), strict=False)
    ]
    devotee = rows_of("devotee", niche[:65])
    bundle = [
        rows_of(user, [f"part {n}" for n in range(6)], [0] * 6, seed=n) for n, user in enumerate(users[-9:])
    ]
    assert flagged_in(people, *fans, devotee, *bundle).empty


def test_cohorts_with_items_of_their_own_are_not_rings(people):
    users = people.user.unique()
    lessons = [
        rows_of(
            user, [f"course {n // 8}, lesson {k}" for k in range(6)], [3000 + 97 * n] * 6, seed=9 * (n // 8)
        )
        for n, user in enumerate(users[:48])
    ]
    assert flagged_in(people, *lessons).empty


def test_ratings_show_a_ring_that_copies_the_logs_taste(people):
    targets = obscure(people, 5)
    ring = [rows_of(f"r{n}", popular(people, 25, n), seed=n) for n in range(5)]
    ring += [rows_of(f"r{n}", targets, rating=1, seed=n) for n in range(5)]
    flagged = flagged_in(people, *ring)
    assert len(flagged) == 5 and "100% of their ratings of these are 1" in flagged.ra_reason.iloc[0]
    assert flagged_in(people, *ring, rating_col="").empty


def test_without_a_finding_accounts_rank_by_the_obscure_items_that_they_share():
    log = crowd(40, 120)[["user", "item"]]
    held = pd.crosstab(log.user, log.item)
    sizes, rarity = held.sum(axis=1).to_numpy(), np.log(len(held) / held.sum())
    shared = ((held * rarity) @ held.T).to_numpy() / np.outer(sizes, sizes) ** 0.25
    np.fill_diagonal(shared, 0)
    expected = pd.Series(np.sort(shared)[:, -5:].sum(axis=1), held.index).sort_values(ascending=False)
    assert list(found_in(log).index) == list(expected.index)


def test_the_order_of_rows_and_an_item_that_all_have_change_no_finding(people):
    planter = Planter(people, 100)
    planter.ring("ring", Ring())
    planter.fast_bot("bot")
    found = found_in(planter.log)
    assert found.equals(found_in(planter.log.sample(frac=1, random_state=0)))
    home = rows_of(found.index, ["home"] * len(found))
    assert set(flagged_in(planter.log, home).index) == set(planter.kinds)


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 5),
            st.integers(0, 8),
            st.sampled_from([0, 1, 2, DAY]),
            st.sampled_from([1, 5, None]),
        ),
        min_size=1,
        max_size=60,
    )
)
def test_any_tiny_log_gives_each_account_a_row(rows):
    log = pd.DataFrame(rows, columns=["user", "item", "timestamp", "rating"])
    found = found_in(log.assign(timestamp=START + log.timestamp.cumsum()))
    assert sorted(found.index) == sorted(set(log.user))
    assert found.ra_suspicion.between(0, 1).all()
    assert found.ra_flagged.equals(found.ra_reason.notna())


def test_bots_are_flagged_where_they_are_over_a_quarter_of_the_accounts(people):
    bots = [
        rows_of(f"bot{n}", [f"i{item}" for item in range(n, n + 30)], np.ones(30, int), seed=n)
        for n in range(170)
    ]
    found = ruleagent.accounts(pd.concat([people, *bots]))
    assert set(found.user[found.ra_kind == "speed"]) == {f"bot{n}" for n in range(170)}


def test_a_class_with_a_course_of_its_own_is_only_unusual(people):
    gaps, course = np.full(8, 5000), [f"lesson{number}" for number in range(8)]
    found = ruleagent.accounts(
        pd.concat([people, *(rows_of(f"pupil{n}", course, gaps + n, 5) for n in range(20))])
    )
    assert not found.ra_flagged.any() and found.ra_reason.str.startswith("Only unusual").sum() == 20


def test_an_account_that_meets_the_target_or_orders_is_no_crawler(people):
    items = np.random.default_rng(0).permutation(people["item"].unique())[:200]
    log = pd.concat([people, rows_of("wide", items)])
    assert (
        ruleagent.accounts(log, target="rating > 5 or user != 'wide'").ra_kind.tolist().count("crawler") == 1
    )
    for found in (ruleagent.accounts(log, target="rating >= 4"), ruleagent.accounts(log.assign(quantity=1))):
        assert not found.ra_flagged.any() and "as others do" in found.ra_reason[0]
    rules = ruleagent.audit(log, target="rating >= 4", drop="crawler").rules
    assert (ruleagent.apply(rules, log).ra_weight == 1).all()
