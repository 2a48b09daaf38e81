"""Computes for a new log the signals that no query can, by training models and running detectors again."""

from functools import partial

import numpy as np
import pyarrow as pa

from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.logs.events import Events, Pairs
from ruleagent.logs.formats.cells import plain_array
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import Numbers, Texts, to_values
from ruleagent.models import tuning_space
from ruleagent.models.fit import held_out_fit
from ruleagent.models.trainer import loss_history, reference_settings
from ruleagent.rules.schema import Reference
from ruleagent.rules.signals.catalogue import needs_losses, write_term
from ruleagent.rules.signals.query import ITEM, TIME, USER
from ruleagent.rules.signals.table import SignalTable
from ruleagent.scoring.sql.conditions import FIT_COLUMN, NEUTRAL_FIT, stored_column
from ruleagent.scoring.sql.needs import Requirements


def compute_stored_signals(
    rows: pa.Table, needs: Requirements, workers: Workers, reporter: Reporter
) -> pa.Table:
    """A row for each pair, with its signals and its fit. The last columns of `rows` are the ratings."""
    users, items = (Texts.encode(plain_array(rows[key])) for key in (USER, ITEM))
    times, ratings = rows[TIME].to_numpy() if TIME in rows.column_names else None, needs.rating_columns
    values = {name: to_values(plain_array(rows[place])) for place, name in enumerate(ratings, -len(ratings))}
    pairs = Pairs(Events(Roles(USER, ITEM, None), users, items, times, values))
    data, fit, tuned = pairs.interactions, np.full(len(pairs), NEUTRAL_FIT), needs.rules.reference
    reference = tuned or Reference(**reference_settings(tuning_space("mf").start).model_dump(), seed=0)
    if needs.model_signals:
        training, step = "a small ALS is first trained on the log, in memory.", "Computing fit"
        if any(map(needs_losses, needs.model_signals)):
            epochs, step = reference.epochs, "Recording loss history"
            training = f"{reference.model} is first trained on the log, for {epochs} epochs and in memory."
            training += "" if tuned else " The rule file has no settings for it, so they are not tuned."
        reporter.note(f"The rules use {', '.join(map(write_term, needs.model_signals))}, so {training}")
        reporter.tell("doing", step)
        fit = np.asarray(held_out_fit(data, reference.seed, workers))
    else:
        reporter.tell("doing", "Comparing accounts, in memory")
    losses = partial(workers.run, loss_history, data, reference, stream_key(reference.seed, "reference"))
    table = SignalTable(pairs, losses, fit=lambda: fit)
    columns = {USER: pairs.user_ids.take(data.users), ITEM: pairs.item_ids.take(data.items)}
    for signal in needs.stored_signals:
        stored = table.values(signal)
        assert isinstance(stored, Numbers)
        columns[stored_column(signal)] = stored.values
    return pa.table(columns | {FIT_COLUMN: fit})
