"""Computes for a new log the signals that no query can, by training models and running detectors again."""

from functools import partial

import numpy as np
import pyarrow as pa

from ruleagent.auditing.accounts import AccountSignals
from ruleagent.core.arrays import Floats
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.logs.events import Events, Pairs
from ruleagent.logs.formats.cells import plain_array
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import Texts, to_values
from ruleagent.models import tuning_space
from ruleagent.models.fit import held_out_fit
from ruleagent.models.trainer import loss_history, reference_settings
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Reference
from ruleagent.rules.signals.catalogue import needs_losses, write_term
from ruleagent.rules.signals.query import ITEM, TIME, USER
from ruleagent.rules.signals.table import SignalTable
from ruleagent.rules.signals.terms import Signal
from ruleagent.scoring.sql.conditions import FIT_COLUMN, NEUTRAL_FIT, stored_column
from ruleagent.scoring.sql.needs import Requirements


def account_signals(rows: pa.Table, needs: Requirements) -> pa.Table:
    """A row for each pair, with its account's signals. The last columns of `rows` are the ratings."""
    pairs = _pairs_of(rows, needs.rating_columns)
    table = SignalTable(pairs, accounts=AccountSignals(pairs.events))
    return _as_table(table, needs.account_signals, np.full(len(pairs), NEUTRAL_FIT))


def model_signals(pairs: Pairs, needs: Requirements, workers: Workers, reporter: Reporter) -> pa.Table:
    """A row for each pair, with its signals of loss and its fit."""
    tuned = needs.rules.reference
    reference = tuned or Reference(**reference_settings(tuning_space("mf").start).model_dump(), seed=0)
    training, step = "a small ALS is first trained on the log, in memory.", "Computing fit"
    if any(map(needs_losses, needs.model_signals)):
        epochs, step = reference.epochs, "Recording loss history"
        training = f"{reference.model} is first trained on the log, for {epochs} epochs and in memory."
        training += "" if tuned else " The rule file has no settings for it, so they are not tuned."
    if needs.model_signals:
        reporter.note(f"The rules use {', '.join(map(write_term, needs.model_signals))}, so {training}")
    reporter.tell("doing", step)
    data, key = pairs.interactions, stream_key(reference.seed, "reference")
    fit, losses = (
        held_out_fit(data, reference.seed, workers),
        partial(workers.run, loss_history, data, reference, key),
    )
    return _as_table(SignalTable(pairs, losses, fit=lambda: fit), needs.model_signals, fit)


def _pairs_of(rows: pa.Table, ratings: list[str]) -> Pairs:
    users, items = (Texts.encode(plain_array(rows[key])) for key in (USER, ITEM))
    times = rows[TIME].to_numpy() if TIME in rows.column_names else None
    values = {name: to_values(plain_array(rows[place])) for place, name in enumerate(ratings, -len(ratings))}
    return Pairs(Events(Roles(USER, ITEM, None), users, items, times, values))


def _as_table(table: SignalTable, signals: list[Signal], fit: Floats) -> pa.Table:
    """The pairs' IDs, these signals and their fit, under the names that the query reads."""
    pairs, matcher = table.pairs, PairMatcher(table)
    data, values = pairs.interactions, {stored_column(signal): matcher.numbers(signal) for signal in signals}
    # As dictionaries, which take a quarter of the memory of the texts.
    ids = {
        USER: pa.DictionaryArray.from_arrays(data.users, pairs.user_ids),
        ITEM: pa.DictionaryArray.from_arrays(data.items, pairs.item_ids),
    }
    return pa.table(ids | values | {FIT_COLUMN: fit})
