"""The events that a user's own model is given."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ruleagent
from helpers import ROOT, Neighbours, rated_log
from pages import without_charts
from ruleagent.backtest.folds import Objective
from ruleagent.models.own import OwnSettings


@pytest.fixture(autouse=True)
def no_charts():
    with without_charts():
        yield


def rules_of(text):
    return ruleagent.RuleSet.from_yaml(f"format_version: 3\n{text}")


def fits_of(log, command=ruleagent.train, **options):
    """The data of each fit of a run, in order."""
    fits = []

    class Recorder(Neighbours):
        def fit(self, data):
            fits.append(data)
            super().fit(data)

    command(log=log, model=Recorder(), effort="light", **options)
    return fits


def with_ids(data):
    events = data.events.to_pandas()
    users, items = np.array(data.user_ids)[events.ra_user], np.array(data.item_ids)[events.ra_item]
    return events.assign(user_id=users, item_id=items)


@pytest.fixture(scope="module")
def log():
    """A tenth of the pairs come again later. Each row has a number, and a text that is its alone."""
    log = rated_log(users=130)
    again = log[::10].assign(timestamp=log.timestamp.max() - np.arange(len(log[::10])) * 5000 - 7)
    log = pd.concat([log, again], ignore_index=True)
    return log.assign(number=log.index, note="note " + log.index.astype(str))


def test_the_events_are_the_rows_of_the_matrix_in_order_with_their_columns(log):
    log = log.assign(gift=pd.array([True, False, None] * (len(log) // 3), "boolean"))
    log = log.assign(note=log.note.where(log.number % 5 > 0), price=log.number.where(log.number % 4 > 0) / 8)
    items = pd.DataFrame({"item_id": log.item_id.unique()}).assign(shelf=lambda table: table.item_id.str[:2])
    rules = rules_of("rules: [{id: a, when: rating = 1, weight: 0}, {id: b, when: rating = 2, weight: 0.25}]")
    data = fits_of(log, rules=rules, items=items, derive="twice = 2 * rating", split="time")[-1]

    assert data.events.column_names[:4] == ["ra_user", "ra_item", "ra_time", "ra_weight"]
    assert set(data.events.column_names[4:]) == {
        "rating",
        "number",
        "note",
        "gift",
        "price",
        "shelf",
        "twice",
    }
    events = with_ids(data)
    rows = log[log.rating > 1].sort_values(["user_id", "timestamp"])
    for name in ("user_id", "item_id", "rating", "number", "note", "gift", "price"):
        given = data.events[name] if name in data.events.column_names else pa.array(events[name])
        assert given.to_pylist() == pa.array(rows[name]).to_pylist(), name
    assert events.ra_time.tolist() == pd.to_datetime(rows.timestamp, unit="s", utc=True).tolist()
    assert events.shelf.tolist() == rows.item_id.str[:2].tolist()
    assert events.twice.tolist() == (2 * rows.rating).tolist()
    assert events.ra_weight.tolist() == data.weights.toarray()[events.ra_user, events.ra_item].tolist()
    assert (events.ra_weight / events.ra_weight.max()).tolist() == np.where(
        rows.rating == 2, 0.25, 1
    ).tolist()
    assert len(events.drop_duplicates(["ra_user", "ra_item"])) == data.weights.nnz < len(events)


@pytest.mark.parametrize("options", [{"time_col": ""}, {"time_col": "timestamp"}], ids=["none", "ignored"])
def test_without_times_a_users_events_keep_the_order_of_the_log(log, options):
    events = fits_of(log, ignore="timestamp", **options)[-1].events
    assert events.column_names == ["ra_user", "ra_item", "ra_weight", "rating", "number", "note"]
    assert events["number"].to_pylist() == log.sort_values("user_id", kind="stable").number.tolist()


def test_no_fit_of_a_search_is_given_an_ignored_column(log):
    people = pd.DataFrame({"user_id": log.user_id.unique(), "note": "private", "mail": "a@b.c", "age": 30})
    options = {"users": people, "ignore": ["NOTE", "mail"], "target": "rating >= 4", "max_actions": 4}
    for data in fits_of(log, ruleagent.discover, **options):
        assert set(data.events.column_names[4:]) == {"rating", "number", "age"}


@pytest.mark.parametrize("split", ["backtest", "cutoff", "time", "random"])
def test_no_fit_is_given_a_later_a_held_out_or_a_dropped_row(log, split, monkeypatch):
    rules = rules_of(
        "drop: [{id: ones, issue: odd_item, when: rating = 1 and number < 1200}]\n"
        "rules: [{id: low, when: rating = 2, weight: 0.5}]"
    )
    sound = log.query("not (rating == 1 and number < 1200)")
    held_out, trained_on = {}, []
    fold, fit = Objective.fold, OwnSettings.fit

    def record_fold(self, train, held, *others):
        made = fold(self, train, held, *others)
        held_out[made.holdout.train] = made.holdout.period, set(held.columns["number"].values)
        return made

    def record_fit(self, data, *others):
        trained_on.append(data)
        return fit(self, data, *others)

    monkeypatch.setattr(Objective, "fold", record_fold)
    monkeypatch.setattr(OwnSettings, "fit", record_fit)
    *fits, last = fits_of(log, ruleagent.check, rules=rules, split=split, threads=1)

    assert set(with_ids(last).number) == set(sound.number)
    assert len(set(trained_on[:-1])) >= 2
    for pairs, data in zip(trained_on[:-1], fits, strict=True):
        (period, held), numbers = held_out[pairs], set(with_ids(data).number)
        assert held and numbers.isdisjoint(held) and numbers < set(sound.number)
        if split == "backtest":
            assert numbers == set(sound.number[sound.timestamp * 10**6 <= period[0]])
        # A dictionary would carry the text of rows that are not in the table.
        assert not any(map(pa.types.is_dictionary, data.events.schema.types))


def test_what_the_drops_did_is_measured_on_als_which_may_see_the_dropped_rows(log):
    rules = rules_of("drop: [{id: low, issue: odd_item, when: rating <= 2}]")
    run = ruleagent.train(log, rules=rules, model=Neighbours(), target="rating >= 4", split="time")
    assert run.summary["audit"]["effect"]["low"] > 0
    assert "moved a plain ALS's ranking by +" in run.summary["sentence"]


def test_the_events_are_built_only_for_a_model_that_reads_them_and_then_once(log, monkeypatch):
    built = []
    monkeypatch.setattr("ruleagent.models.own._event_table", lambda *_: built.append(1) or "table")
    data = fits_of(log, split="time")[-1]
    assert not built
    assert (data.events, data.events, built) == ("table", "table", [1])


def plays(users=150, days=12, tracks=80):
    """Each day a user chooses the next track of one cycle. Most are followed by that track's own advert."""
    random, rows = np.random.default_rng(0), []
    for user in range(users):
        first = random.integers(tracks)
        for day in range(days):
            track, time = (first + day) % tracks, 1_700_006_400 + 86_400 * day + random.integers(80_000)
            rows.append((f"u{user}", f"t{track}", time, "chosen"))
            if random.random() < 0.7:
                rows.append((f"u{user}", f"a{track}", time + 200, "advert"))
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "source"])
    return log.sample(frac=1, random_state=0)


def test_the_manuals_markov_chain_is_judged_by_the_order_of_events(tmp_path, monkeypatch):
    _, example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text("utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    log, names = plays(), {}
    log.to_csv("plays.csv", index=False)
    exec(example, names)

    run = names["run"]
    ndcg = {arm: metrics["ndcg@20"] for arm, metrics in run.summary["test"].items()}
    assert (run.summary["data"]["split"]["kind"], run.verdict) == ("backtest", "helped")
    # Three users in ten end on a track. For them, the unweighted chain puts its advert before the next track.
    assert 0.8 < ndcg["plain"] < 0.95 < ndcg["cleaned"] and ndcg["popular"] < 0.3
    weights = pd.Series(run.scores["ra_weight"].to_numpy()).groupby(log.source.to_numpy()).mean()
    assert weights["advert"] < weights["chosen"] / 2

    # The same pairs, with each user's times dealt anew.
    times = log.groupby("user_id").timestamp.transform(np.random.default_rng(0).permutation)
    options = {"target": "source = 'chosen'", "horizon": "1d", "model": names["MarkovChain"]()}
    disordered = ruleagent.train(log.assign(timestamp=times), **options)
    assert disordered.summary["test"]["plain"]["ndcg@20"] < ndcg["plain"] / 2
