"""The sample of whole users that a search on a large log works on, and the totals of the other users."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ruleagent.core.arrays import Ints, Mask
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.splits import sample_users
from ruleagent.logs.times import as_iso
from ruleagent.logs.values import Numbers
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.schema import DropRule
from ruleagent.runs.steps.inputs import Inputs

if TYPE_CHECKING:
    from ruleagent.rules.signals.in_duckdb import UnsampledTotals


class Drops(Hashable, Protocol):
    """Drop rules, and for each of some events the place of the rule that drops it."""

    @property
    def rules(self) -> tuple[DropRule, ...]: ...

    def dropped_by(self, events: Events) -> Ints: ...


# Gives the aggregates of the users outside a sample after cleaning, up to a time if one is given.
RestUntil = Callable[[int | None, Drops], "UnsampledTotals"]


@dataclass(frozen=True, eq=False)
class Sample:
    """The users that a search and its verdict work on: all, or a random sample with all their pairs."""

    pairs: Pairs
    # Of the log's users.
    share: float = 1
    rest: RestUntil | None = None
    # Which of the log's events it holds, unless it holds all that are in memory.
    chosen: Mask | None = None

    @property
    def partial(self) -> bool:
        """Whether some of the log's users are left out."""
        return self.share < 1

    def restrict(self, held_out: Events) -> Events:
        """Only the events of the sampled users."""
        return held_out if self.chosen is None else held_out.where(self.is_sampled(held_out))

    def is_sampled(self, events: Events) -> Mask:
        """For each event, whether its user is in the sample."""
        return (positions(events.users.labels, self.pairs.user_ids) >= 0)[events.users.codes]


def draw_sample(inputs: Inputs, settings: Settings, most_pairs: int | None) -> Sample:
    """A random sample of whole users with about `most_pairs` pairs, or all users if the log is smaller."""
    pairs, events = inputs.pairs, inputs.pairs.events
    if inputs.on_cluster is not None:
        return Sample(pairs) if inputs.left_on_cluster is None else sample_of_spark(inputs, events, settings)
    if inputs.large is not None:
        return sample_of_large_log(inputs, lambda events: (events, np.ones(len(events), bool)))
    if most_pairs is None or len(pairs) <= most_pairs:
        return Sample(pairs)
    if (chosen := sample_users(pairs, most_pairs, settings.seed)).all():
        return Sample(pairs)
    some = Pairs(events.where(chosen))
    share = some.interactions.n_users / pairs.interactions.n_users
    return Sample(some, share, rest_in_memory(events, ~chosen), chosen)


def rest_in_memory(events: Events, left_out: Mask) -> RestUntil:
    """A cached function that aggregates the events outside a sample, up to a given time, in DuckDB."""
    # DuckDB and sqlglot are slow to load, and a log that is searched whole needs neither here.
    from ruleagent.rules.signals.in_duckdb import unsampled_totals

    def totals(until: int | None, cleaning: Drops) -> "UnsampledTotals":
        rows = left_out if until is None else left_out & (events.known_times <= until)
        if cleaning.rules:
            rows = rows.copy()
            rows[rows] = cleaning.dropped_by(events.where(rows)) == NO_RULE
        return unsampled_totals(events, rows, _numeric_columns(events), until)

    return cache(totals)


def sample_of_large_log(inputs: Inputs, read: Callable[[Events], tuple[Events, Mask]]) -> Sample:
    """The users in memory as a sample, whose rest is aggregated a shard at a time.

    `read` gives a shard's events with the columns to aggregate, and marks those that count.
    """
    from ruleagent.rules.signals.in_duckdb import UnsampledTotals

    large, pairs = inputs.large, inputs.pairs
    assert large is not None

    def totals(until: int | None, cleaning: Drops) -> UnsampledTotals:
        def of_shard(events: Events, _: Ints) -> UnsampledTotals:
            return rest_in_memory(*read(events))(until, cleaning)

        doing = "Summing up the other users" + (f" until {as_iso(until)[:10]}" if until else "")
        return UnsampledTotals.combined(large.map(doing, of_shard, outside_sample=True), pairs.item_ids)

    return Sample(pairs, len(pairs.user_ids) / len(large.user_ids), cache(totals))


def sample_of_spark(inputs: Inputs, events: Events, reading: Settings) -> Sample:
    """The users collected from a Spark frame, as a sample whose rest is aggregated on the cluster.

    `events` are the sample's, with the columns that `reading` derives.
    """
    from ruleagent.scoring.sql.spark import aggregate_unsampled_users

    assert inputs.on_cluster is not None
    frame, pairs, share = inputs.left_on_cluster, inputs.pairs, inputs.on_cluster.share
    numeric = [name for name in _numeric_columns(events) if name not in events.origins]
    log = inputs.log
    reading = reading.with_defaults({"date_order": log.reading.date_order, "decimal": log.reading.decimal})
    rest = partial(
        aggregate_unsampled_users, frame, events.roles, reading, log.sides, numeric, pairs.item_ids
    )
    return Sample(pairs, share, cache(lambda until, cleaning: rest(until, cleaning.rules)))


def _numeric_columns(events: Events) -> list[str]:
    """The names of the events' numeric columns, apart from the user, the item and the time."""
    numeric = (name for name, values in events.columns.items() if isinstance(values, Numbers))
    return [name for name in numeric if name not in events.roles.names]
