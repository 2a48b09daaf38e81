"""Odd times: each gets its right value, a counted skip or a refusal, and none moves the end of the log."""

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import log_of, matcher_of, signal
from ruleagent import InputError, Rule, RuleSet
from ruleagent.logs.times import DAY, end_of_log

MOMENT = pd.Timestamp("2024-03-21 10:00")
SECONDS = int(MOMENT.timestamp())


def read(*cells, **options):
    return log_of({"user": "u", "item": range(len(cells)), "time": cells}, **options)


def moments(*cells, **options):
    return list(pd.to_datetime(read(*cells, **options).events().times, unit="us"))


def test_spellings():
    cells = [
        "2024-03-21 10:00:00 +0000 UTC",
        "2024-03-21 05:00:00.000 -0500 EST",
        "Thu Mar 21 2024 03:00:00 GMT-0700 (Pacific Daylight Time)",
        "2024-03-21T11:00+01:00[Europe/Paris]",
        "Thu Mar 21 10:00:00 UTC 2024",
        "March 21st, 2024 at 10:00\u202fAM",
        "21MAR2024:10:00:00",
        "2024-03-21 10",
        "20240321T100000Z",
        "202403211000",
        "2024年3月21日 10:00",
    ]
    assert moments(*cells) == [MOMENT] * len(cells)
    assert moments(2024032110) == [MOMENT]


def test_each_epoch_time_has_its_own_unit():
    assert moments(*(SECONDS * 1000**power for power in (1, 1, 0, 2, 3))) == [MOMENT] * 5


@pytest.mark.parametrize("usual", [SECONDS, "21/03/2024 10:00"])
def test_a_few_unreadable_times_are_skipped_and_many_are_refused(usual):
    odd_cells = [83, 0, "soon", "0001-01-01", "31/02/2024"]
    log = read(*[usual] * 100, *odd_cells)
    assert log.skipped_by_cause() == {"unreadable time": 5}
    assert log.first_skipped() == {"unreadable time": "row 101"}
    assert set(log.events().times) == {SECONDS * 10**6}
    for odd in odd_cells:
        with pytest.raises(InputError, match=rf"Cannot read '{odd}' .*\(row 4\) as a time"):
            read(*[usual] * 3, odd)


def test_two_digit_years_go_where_the_log_is_shortest_or_are_refused():
    assert moments("24-03-21 10:00", "24-03-22 10:00")[0] == MOMENT
    assert moments("21-03-24 10:00", "22-03-24 10:00")[0] == MOMENT
    with pytest.raises(InputError, match="order of year, month and day"):
        read("24-03-21 10:00")


def test_a_day_that_reads_either_way_settles_nothing_for_other_files():
    assert read("03/03/2024").reading.date_order is None


def test_counts_are_seconds_unless_a_unit_is_given():
    assert "small numbers" in read(0, 1500).notes[0]
    assert read(0, 1500).events().times.tolist() == [0, 1500 * 10**6]
    assert read(0, 1500, time_unit="ms").events().times.tolist() == [0, 1500 * 10**3]


def test_a_stray_time_moves_no_age():
    log = pd.DataFrame(
        {"user": np.arange(60) % 3, "item": range(60), "time": SECONDS + 86400 * np.arange(60)}
    )
    strayed = pd.concat([log, pd.DataFrame({"user": [2], "item": [99], "time": [2_100_000_000]})])
    rules = RuleSet(
        rules=tuple(Rule(id=by, by=by, curve=((0, 1), (99, 0))) for by in ("age_days", "user_age_days"))
    )
    said = []
    weights = ruleagent.apply(rules, strayed, progress=said.append).ra_weight.tolist()
    assert weights == [*ruleagent.apply(rules, log).ra_weight, 1]
    for notes in ([note.text for note in said], ruleagent.inspect(strayed)["notes"]):
        assert sum("1 row(s) lie far beyond the rest, up to 2036" in note for note in notes) == 1


@pytest.mark.parametrize("seed", range(8))
def test_the_end_of_a_log_is_the_same_in_arrays_and_in_sql(seed):
    random = np.random.default_rng(seed)
    seconds = SECONDS + (86400 * random.pareto(1, 100).clip(max=9000)).astype(int)
    ages = signal(matcher_of({"user": "u", "item": range(100, 200), "time": seconds}), "age_days")
    times = seconds * 10**6
    assert list(ages) == list(np.maximum(end_of_log(times) - times, 0) / DAY)


def test_a_log_that_thins_out_ends_at_its_last_event():
    times = np.append(np.zeros(1000, int), DAY * np.arange(300))
    assert end_of_log(times) == times.max()


@pytest.mark.parametrize(("time", "message"), [(SECONDS, "all equal.*--split random"), (None, "all empty")])
def test_a_refusal_names_times_that_are_all_equal_or_all_empty(ratings, time, message):
    with pytest.raises(InputError, match=message):
        ruleagent.discover(ratings.assign(timestamp=time))


def test_many_times_are_stray_after_years_of_silence():
    assert end_of_log(np.append(DAY * np.arange(8), [5000 * DAY] * 2)) == 7 * DAY


def test_numbers_that_give_unlikely_years_are_doubted():
    assert "after 2040" in read(2403011000, 2403011001).notes[0]
