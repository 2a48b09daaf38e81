"""Loss signals for a new log: the reference training that the rules were found with, run again on it."""

import pyarrow as pa

from ruleagent.core.random_streams import stream
from ruleagent.data.events import Events, Pairs
from ruleagent.data.roles import Roles
from ruleagent.data.values import Numbers, Texts
from ruleagent.io.cells import plain_array
from ruleagent.models import tuning_space
from ruleagent.rules.judgement import model_support
from ruleagent.rules.schema import Reference
from ruleagent.signals.losses import mean_loss
from ruleagent.signals.query import ITEM, USER
from ruleagent.signals.table import SignalTable
from ruleagent.signals.terms import Signal
from ruleagent.sql.pairs import SUPPORT, loss_column
from ruleagent.training.trainer import loss_history, reference_settings


def untuned_reference() -> Reference:
    return Reference(**reference_settings(tuning_space("mf").start).model_dump(), seed=0)


def loss_table(ids: pa.Table, signals: list[Signal], reference: Reference) -> pa.Table:
    """A row for each pair of `ids`, with the signals and the model's support for it."""
    users, items = (Texts.encode(plain_array(ids[key])) for key in (USER, ITEM))
    pairs = Pairs(Events(Roles(USER, ITEM, None), users, items, None, {}))
    data = pairs.interactions
    history = loss_history(data, reference, stream(reference.seed, "reference"))
    table = SignalTable(pairs, history)
    columns = {USER: pairs.user_ids.take(data.users), ITEM: pairs.item_ids.take(data.items)}
    for signal in signals:
        values = table.values(signal)
        assert isinstance(values, Numbers)
        columns[loss_column(signal)] = values.values
    return pa.table(columns | {SUPPORT: model_support(mean_loss(history))})
