"""Each check of the audit finds its kind of dirt, and spares what only looks like it."""

import numpy as np
import pandas as pd
import pytest
from dirt import PLANTINGS, ROLES

import ruleagent
from crowd import DAY, START, crowd, rows_of

LOG = crowd(300).rename(columns={"timestamp": "time"}).drop(columns="rating")
# About 280 rows a day, for the checks that compare days.
BUSY = LOG.assign(time=START - START % DAY + (LOG.time - START) % (30 * DAY))
HOUR = 3600


def audited(log, **options):
    return ruleagent.audit(log.reset_index(drop=True), **ROLES, **options)


def named(log, issue=None):
    """The positions of the rows with this issue, or with any."""
    issues = audited(log).rows.ra_issue
    return set(np.flatnonzero(issues.notna() if issue is None else issues == issue))


def added(*parts, to=LOG):
    """The log with these rows, and their positions."""
    log = pd.concat([to, *parts], ignore_index=True)
    return log, set(range(len(to), len(log)))


def test_a_sound_log_has_no_finding():
    assert audited(LOG).summary["findings"] == audited(BUSY).summary["findings"] == []


@pytest.mark.parametrize("kind", PLANTINGS)
def test_the_benchmarks_dirt_is_found_and_its_rule_drops_the_same_rows(kind):
    plant, levels = PLANTINGS[kind]
    dirty = plant(BUSY.assign(planted=False), np.random.default_rng(100), levels[0]).reset_index(drop=True)
    log = dirty.drop(columns="planted")
    found = audited(log, drop=kind)
    rows = found.rows.ra_issue == kind
    assert min(rows[dirty.planted].mean(), dirty.planted[rows].mean()) > 0.9
    scored = ruleagent.apply(found.rules, log)
    usable = scored.ra_weight.notna()
    assert (scored.ra_weight == 0)[rows & usable].all() and (scored.ra_weight == 0)[~rows].mean() < 0.01


def test_copies_are_found_though_each_has_its_own_event_id():
    log, copies = added(LOG[:40])
    log["event_id"] = [f"e{number}" for number in range(len(log))]
    assert named(log, "duplicate") == copies


def test_an_event_that_is_sent_again_under_its_id_is_a_duplicate_minutes_later():
    sent = LOG.assign(event_id=[f"e{number}" for number in range(len(LOG))])
    visits = sent[40:80].assign(time=sent.time + 600, event_id=sent.event_id + "b")
    log, _ = added(sent[:40].assign(time=sent.time + 600), visits, to=sent)
    assert named(log, "duplicate") == set(range(len(LOG), len(LOG) + 40))


def test_a_row_for_each_unit_bought_is_no_duplicate():
    units = np.random.default_rng(0).geometric(0.7, len(LOG))
    assert not named(LOG.loc[LOG.index.repeat(units)])


def test_ignoring_the_column_in_which_rows_differ_does_not_make_them_equal():
    log, _ = added(LOG[:200].assign(size="L"), to=LOG.assign(size="M"))
    assert audited(log, ignore=["size"]).rows.ra_issue.isna().all()


def test_a_view_and_a_purchase_in_one_second_are_two_events():
    log, _ = added(LOG[:200].assign(event="purchase", price=9.5), to=LOG.assign(event="view"))
    assert not named(log)


def test_a_retry_within_seconds_is_a_duplicate_and_a_later_visit_is_not():
    log, _ = added(LOG[:50].assign(time=LOG.time + 1), LOG[50:100].assign(time=LOG.time + 600))
    assert named(log, "duplicate") == set(range(len(LOG), len(LOG) + 50))


def test_of_two_copies_the_one_that_lacks_cells_goes_wherever_it_stands():
    full = LOG.assign(region="north")
    log = pd.concat([LOG[:60], full, LOG[60:120]])
    assert named(log, "duplicate") == {*range(60), *range(len(log) - 60, len(log))}


def test_on_dates_equal_rows_are_duplicates_only_where_pairs_never_repeat_otherwise():
    dated = LOG.assign(time=LOG.time // DAY * DAY)
    log, copies = added(dated[:100], to=dated)
    assert named(log, "duplicate") == copies
    assert not named(added(dated[100:150].assign(time=dated.time + DAY), to=log)[0])
    assert not named(added(dated[::2], to=dated)[0])


def test_a_full_return_goes_with_its_order_and_other_returns_stay():
    orders = LOG.assign(units=3)

    def later(rows, days, units):
        return orders[rows].assign(time=orders.time + days * DAY, units=units)

    full, unordered = later(slice(10), 1, -3), later(slice(40, 42), 1, -1).assign(user="u299")
    partial, again = later(slice(10, 20), 1, -1), [later(slice(20, 30), 1, -3), later(slice(20, 30), 2, 3)]
    log, _ = added(full, unordered, partial, *again, to=orders)
    assert named(log, "reversal") == {*range(10), *range(len(LOG), len(LOG) + 12)}
    assert "whose order is not in the log 2 times" in audited(log).summary["findings"][0]["evidence"]


def test_a_refund_event_takes_its_purchase_and_leaves_the_steps_before_it():
    def step(name, rows, hours):
        return LOG[rows].assign(event=name, time=LOG.time + hours * HOUR)

    funnel = [LOG.assign(event="view"), step("checkout", slice(100), 1), step("purchase", slice(20, 100), 2)]
    log, both = added(step("purchase", slice(20), 2), step("refund", slice(20), 48), to=pd.concat(funnel))
    assert named(log, "reversal") == both


def test_a_return_event_of_fewer_units_is_partial():
    orders = LOG.assign(type="sale", product_quantity=3)
    returns = orders[:40].assign(type="return", time=LOG.time + DAY, product_quantity=np.repeat([3, 1], 20))
    assert named(added(returns, to=orders)[0], "reversal") == {*range(20), *range(len(LOG), len(LOG) + 20)}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("status", ("cancelled", "done")),
        ("return_status", ("Returned", None)),
        ("is_returned", (True, False)),
    ],
)
def test_a_state_or_a_flag_names_its_own_row(column, values):
    log = LOG.assign(**{column: np.where(LOG.index % 20 == 0, *values)})
    assert named(log, "reversal") == set(range(0, len(log), 20))


def test_a_dislike_and_a_returning_visitor_are_no_returns():
    log, _ = added(LOG[::2].assign(time=LOG.time + DAY))
    random = np.random.default_rng(0)
    log["vote"], log["visitor"] = (
        random.choice([1, 1, -1], len(log)),
        random.choice(["new", "returning"], len(log)),
    )
    assert not named(log)


@pytest.mark.parametrize("owner", ["user", "item"])
def test_a_cancelled_plan_or_show_is_no_cancelled_order(owner):
    assert not named(LOG.assign(status=np.where(LOG[owner].str.endswith("3"), "cancelled", "active")))


def test_loans_which_nearly_all_come_back_are_no_reversals():
    returns = LOG[LOG.index % 10 > 0].assign(event="return", time=LOG.time + 14 * DAY)
    assert not named(added(returns, to=LOG.assign(event="checkout"))[0], "reversal")


def test_a_library_that_logs_every_purchase_is_the_sites_own_server():
    bought = LOG.index % 20 == 0
    agents = np.where(bought, "python-requests/2.31", "Mozilla/5.0 (Windows NT 10.0) Chrome/120.0")
    assert not named(LOG.assign(event=np.where(bought, "purchase", "view"), user_agent=agents))


def test_apps_and_the_sites_own_server_are_no_crawlers():
    agents = ["okhttp/4.9", "axios/1.6.0", "axios/1.6.0", "Mozilla/5.0 (Linux; CUBOT X30) Chrome/99.0"]
    log = LOG.assign(user_agent=np.resize(agents, len(LOG)))
    log.loc[:9, "user_agent"] = "Mozilla/5.0 (compatible; YandexBot/3.0; +http://yandex.com/bots)"
    assert named(log) == set(range(10))


def test_a_real_user_numbered_0_is_spared_and_one_that_is_many_people_is_not():
    log = LOG.assign(user=LOG.user.str[1:])
    assert not named(log)
    log.loc[::30, "user"] = "0"
    assert named(log, "placeholder") == set(np.flatnonzero(log.user == "0"))


@pytest.mark.parametrize(
    ("name", "is_real"), [("山田", True), ("Иван", True), ("<NA!>", False), ("--", False)]
)
def test_a_name_in_another_script_is_no_placeholder(name, is_real):
    log = LOG.replace({"user": {LOG.user[0]: name}})
    assert named(log, "placeholder") == (set() if is_real else set(np.flatnonzero(log.user == name)))


def test_the_first_of_items_that_are_numbered_by_popularity_is_spared():
    ranks = np.random.default_rng(0).zipf(1.3, len(LOG)) % 500
    log = LOG.assign(item=(ranks - 1) % 500)
    assert log["item"].value_counts().index[0] == 0 and not named(log, "placeholder")


@pytest.mark.parametrize("default", ["1970-01-01 00:00:00", "1900-01-01 00:00:00", "2024-01-01 00:00:00"])
def test_a_default_date_is_found_far_from_the_log_and_within_it(default):
    log = LOG.assign(time=pd.to_datetime(LOG.time, unit="s").astype(str))
    log.loc[::100, "time"] = default
    assert named(log, "placeholder") == set(range(0, len(log), 100))


def test_times_that_are_only_years_are_no_default_dates():
    assert not named(LOG.assign(time=[f"{1995 + row % 25}-01-01" for row in range(len(LOG))]), "placeholder")


def test_random_codes_and_titles_as_ids_have_no_odd_ones():
    random, items = np.random.default_rng(0), LOG["item"].unique()
    codes = ["".join(random.choice(list("abcdefghijklmnopqrstuvwxyz0123456789"), 8)) for _ in items]
    titles = [
        "2001: A Space Odyssey",
        *(" ".join(code.strip("0123456789") for _ in code[:3]) for code in codes[1:]),
    ]
    for names in (codes, titles):
        assert not named(LOG.assign(item=LOG["item"].map(dict(zip(items, names, strict=True)))))


def test_an_odd_item_is_named_with_the_title_that_the_log_gives_it():
    log, _ = added(LOG[:30].assign(item="POST"))
    log["what"] = "A thing called " + log["item"].replace("POST", "postage")
    assert "POST (A thing called postage) in 30 rows" in audited(log).summary["findings"][0]["evidence"]


def test_an_import_is_named_with_its_date_and_event_and_its_account_is_not():
    rows = rows_of("u3", [f"i{item}" for item in range(25)], gaps=[0, 1] * 12 + [0]).drop(columns="rating")
    log, burst = added(
        rows.rename(columns={"timestamp": "time"}).assign(event="save"), to=LOG.assign(event="view")
    )
    found = audited(log)
    assert named(log) == named(log, "burst") == burst
    assert "25 rows, all with event save, in 12 seconds, starting 2023-11-14" in found.rows.ra_reason.iloc[-1]
    assert not found.accounts.ra_flagged.any()


def test_baskets_and_rating_sessions_are_no_bursts():
    place = LOG.groupby("user").cumcount()
    for pause in (0, 1):
        assert not named(
            LOG.assign(time=LOG.groupby("user").time.transform("first") + pause * place), "burst"
        )


def test_a_gap_is_reported_with_its_dates_and_names_no_row():
    day = (BUSY.time - BUSY.time.min()) // DAY
    found = audited(BUSY[~day.between(10, 11)])
    (finding,) = found.summary["findings"]
    assert (finding["issue"], finding["rows"]) == ("incident", 0) and "from 2023-11-2" in finding["evidence"]


def test_weekends_a_long_weekend_and_a_sale_are_no_incidents():
    dates = pd.to_datetime(BUSY.time, unit="s")
    shop = BUSY[(dates.dt.day_of_week < 5) & (dates.dt.strftime("%m-%d") != "11-27")]
    friday = shop[dates[shop.index].dt.strftime("%m-%d") == "12-01"]
    sale = [friday.assign(user=friday.user + f"-{copy}", time=friday.time + copy) for copy in range(3)]
    assert not named(added(*sale, to=shop)[0], "incident") and not audited(shop).summary["findings"]


def test_a_replay_of_one_days_rows_is_a_flood():
    day = BUSY[(BUSY.time - BUSY.time.min()) // DAY == 12]
    log, replayed = added(*(day.assign(item=np.roll(day["item"], copy)) for copy in (1, 2, 3, 4)), to=BUSY)
    assert len(named(log, "incident") & replayed) > 0.9 * len(replayed)


@pytest.mark.parametrize("rows", [1, 2, 25])
@pytest.mark.parametrize("timed", [True, False])
def test_a_tiny_log_is_audited(rows, timed):
    log = LOG[:rows].assign(units=1, note=None)
    found = ruleagent.audit(log if timed else log.drop(columns="time"), user_col="user", item_col="item")
    assert len(found.rows) == rows and found.rows.ra_issue.isna().all()
