"""`fit` and loss signals for a new log: the trainings that the rules were found with, run again on it."""

import pyarrow as pa

from ruleagent.core.random_streams import stream
from ruleagent.core.threads import Workers
from ruleagent.data.events import Events, Pairs
from ruleagent.data.roles import Roles
from ruleagent.data.values import Numbers, Texts
from ruleagent.io.cells import plain_array
from ruleagent.models import tuning_space
from ruleagent.rules.schema import Reference
from ruleagent.signals.query import ITEM, USER
from ruleagent.signals.table import SignalTable
from ruleagent.signals.terms import Signal
from ruleagent.sql.pairs import SUPPORT, stored_column
from ruleagent.training.fit import held_out_fit
from ruleagent.training.trainer import loss_history, reference_settings


def untuned_reference() -> Reference:
    return Reference(**reference_settings(tuning_space("mf").start).model_dump(), seed=0)


def signal_table(ids: pa.Table, signals: list[Signal], reference: Reference, workers: Workers) -> pa.Table:
    """A row for each pair of `ids`, with the signals, and `fit` as its support."""
    users, items = (Texts.encode(plain_array(ids[key])) for key in (USER, ITEM))
    pairs = Pairs(Events(Roles(USER, ITEM, None), users, items, None, {}))
    data, key = pairs.interactions, stream(reference.seed, "reference")
    fit = held_out_fit(data, reference.seed, workers)
    table = SignalTable(pairs, lambda: workers.run(loss_history, data, reference, key), fit=lambda: fit)
    columns = {USER: pairs.user_ids.take(data.users), ITEM: pairs.item_ids.take(data.items)}
    for signal in signals:
        values = table.values(signal)
        assert isinstance(values, Numbers)
        columns[stored_column(signal)] = values.values
    return pa.table(columns | {SUPPORT: fit})
