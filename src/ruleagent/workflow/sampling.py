"""The users that a search and its verdict work on: all, or a random sample with all their pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

from ruleagent.core.arrays import Mask
from ruleagent.core.settings import Settings
from ruleagent.data.events import Events, Pairs, positions
from ruleagent.data.splits import sample_users
from ruleagent.data.values import Numbers
from ruleagent.signals.rest import Rest
from ruleagent.workflow.reading import Inputs

# The users outside a sample, up to a time if one is given.
RestUntil = Callable[[int | None], Rest]


@dataclass(frozen=True, eq=False)
class Sample:
    pairs: Pairs
    # Of the log's users.
    share: float = 1
    rest: RestUntil | None = None
    # Which of the log's events it holds, unless it holds all that are in memory.
    chosen: Mask | None = None

    @property
    def partial(self) -> bool:
        return self.share < 1

    def cut(self, held_out: Events) -> Events:
        """The events of the sampled users."""
        return held_out if self.chosen is None else held_out.where(self.holds(held_out))

    def holds(self, events: Events) -> Mask:
        return (positions(events.users.labels, self.pairs.user_ids) >= 0)[events.users.codes]


def draw_sample(inputs: Inputs, settings: Settings, most_pairs: int | None) -> Sample:
    pairs, events = inputs.pairs, inputs.pairs.events
    if inputs.on_cluster is not None:
        return Sample(pairs) if inputs.left_on_cluster is None else sample_of_spark(inputs, events, settings)
    if most_pairs is None or len(pairs) <= most_pairs:
        return Sample(pairs)
    if (chosen := sample_users(pairs, most_pairs, settings.seed)).all():
        return Sample(pairs)
    some = Pairs(events.where(chosen))
    share = some.interactions.n_users / pairs.interactions.n_users
    return Sample(some, share, rest_in_memory(events, ~chosen), chosen)


def rest_in_memory(events: Events, left_out: Mask) -> RestUntil:
    # DuckDB and sqlglot are slow to load, and a log that is searched whole needs neither here.
    from ruleagent.signals.in_duckdb import rest_of

    return cache(partial(rest_of, events, left_out, _numeric(events)))


def sample_of_spark(inputs: Inputs, events: Events, reading: Settings) -> Sample:
    """`events` are the sample's, with the columns that `reading` derives."""
    from ruleagent.sql.spark import rest_on_cluster

    assert inputs.on_cluster is not None
    frame, pairs, share = inputs.left_on_cluster, inputs.pairs, inputs.on_cluster.share
    numeric = [name for name in _numeric(events) if name not in events.origins]
    habits = {"date_order": inputs.log.reading.date_order, "decimal": inputs.log.reading.decimal}
    rest = partial(
        rest_on_cluster,
        frame,
        events.roles,
        reading.filled(habits),
        inputs.log.sides,
        numeric,
        pairs.item_ids,
    )
    return Sample(pairs, share, cache(rest))


def _numeric(events: Events) -> list[str]:
    numeric = (name for name, values in events.columns.items() if isinstance(values, Numbers))
    return [name for name in numeric if name not in events.roles.names]
