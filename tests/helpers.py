"""Small logs whose right answers are known."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from ruleagent.cli.main import app
from ruleagent.core.cache import ResultCache
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Interactions, Pairs
from ruleagent.logs.formats.reading import read_table
from ruleagent.logs.log import interpret
from ruleagent.logs.splits import Holdout
from ruleagent.rules.matching import PairMatcher, require_types
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.inputs import Request, read_inputs
from ruleagent.runs.steps.prepare import prepare
from ruleagent.runs.steps.splitting import split_inputs

ROOT = Path(__file__).parents[1]
TARGET = "rating >= 4"
QUICK = {"max_actions": 10}


def rated_log(users=240, seed=0, pushed=False):
    """Users like items of their own group, and also rate, badly, as many of another group.

    With `pushed`, the latter are of a set that everyone is shown, which loss and popularity give away.
    """
    random = np.random.default_rng(seed)
    rows = []
    for user in range(users):
        liked = random.choice(20, 9, replace=False) + 20 * (user % 5)
        among, first = (25, 100) if pushed else (20, 20 * ((user + 1 + user // 5 % 4) % 5))
        disliked = random.choice(among, 9, replace=False) + first
        rows += [(f"{user:04d}", f"i{item}", random.integers(4, 6)) for item in liked]
        rows += [(f"{user:04d}", f"i{item}", random.integers(1, 3)) for item in disliked]
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "rating"])
    frame["timestamp"] = 1_700_000_000 + random.permutation(len(frame)) * 600
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


def grocery_log(users=150, seed=100):
    """Each week, users buy three of their own five staples, and one of the ten specials of that month."""
    random, rows = np.random.default_rng(seed), []
    for user in range(users):
        staples = [f"s{item}" for item in random.choice(120, 5, replace=False)]
        for day in np.arange(0, 112, 7) + random.uniform(0, 7, 16):
            items = [*random.choice(staples, 3, replace=False), f"m{int(day // 30)}-{random.integers(10)}"]
            rows += [(f"u{user}", item, 1_700_000_000 + int(day * 86_400)) for item in items]
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    return frame.assign(price=np.where(frame.item_id.str.endswith("7"), 50, 1))


def log_of(source, **options):
    source = pd.DataFrame(source) if isinstance(source, dict) else source
    return interpret(read_table(source), Settings(**options))


def split_of(source, valid=None, test=None, most_pairs=None, **options):
    settings = Settings(**options)
    return split_inputs(read_inputs(source, settings, valid, test), settings, most_pairs)


def prepared_for(log, **options):
    settings = Settings(**options)
    return prepare(Request("discover", settings, log), read_inputs(log, settings), ResultCache(), Reporter())


def trials_of(run):
    return [trial for step in run.actions for trial in step["trials"]]


def matcher_of(source, losses=None, **options):
    history = None if losses is None else lambda: np.array(losses, np.float32)
    return PairMatcher(SignalTable(Pairs(log_of(source, **options).events()), history))


def one_pair_a_row(**columns):
    count = len(next(iter(columns.values())))
    return {"user": [f"u{row:03d}" for row in range(count)], "item": ["a"] * count, **columns}


def matching(matcher, text):
    require_types([parse_condition(text)], matcher.signals.pairs.events)
    return np.flatnonzero(matcher.mask(parse_condition(text))).tolist()


def signal(matcher, name):
    return matcher.values(parse_condition(f"{name} > 0").term).values.tolist()


def interactions(pairs, n_users, n_items):
    users, items = np.array(sorted(pairs), np.int32).T
    return Interactions(users.copy(), items.copy(), n_users, n_items)


def random_pairs(n_users, n_items, count, seed=0):
    cells = np.random.default_rng(seed).choice(n_users * n_items, count, replace=False)
    return interactions(zip(*np.divmod(cells, n_items), strict=True), n_users, n_items)


def blocks():
    """Four groups of users, each with its own ten items, two of which are held out from each user."""
    held = [(user, user % 4 * 10 + (user // 4 + step) % 10) for user in range(60) for step in (0, 1)]
    every = {(user, user % 4 * 10 + item) for user in range(60) for item in range(10)}
    return Holdout(interactions(every - set(held), 60, 40), interactions(held, 60, 40), {})


class Neighbours:
    """A model of the user's own, which scores items by how often they go with a user's."""

    def fit(self, data):
        self.weights, self.together = data.weights, (data.weights.T @ data.weights).toarray()

    def score(self, users):
        return self.weights[users] @ self.together


def require(found, why):
    """CI installs every outside program, so there a missing one is a failure."""
    if not found:
        (pytest.fail if os.environ.get("RULEAGENT_TEST_ALL") else pytest.skip)(why)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def in_small_pieces(monkeypatch, rows):
    monkeypatch.setattr("ruleagent.logs.formats.reading.PIECE_ROWS", rows)
    monkeypatch.setattr("ruleagent.logs.formats.reading._BATCH_ROWS", rows)
    monkeypatch.setattr("ruleagent.logs.formats.text.BLOCK", 20 * rows)
    monkeypatch.setattr("ruleagent.logs.inference.HEAD_ROWS", max(rows, 60))
