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


@dataclass(frozen=True, eq=False)
class Sample:
    pairs: Pairs
    # Of the log's users.
    share: float = 1
    # The others, here or on a Spark cluster, up to a time if one is given.
    rest: Callable[[int | None], Rest] | None = None
    # Which of the log's events it holds, unless it holds all that are in memory.
    chosen: Mask | None = None

    @property
    def partial(self) -> bool:
        return self.share < 1

    def cut(self, held_out: Events) -> Events:
        """The events of the sampled users."""
        if self.chosen is None:
            return held_out
        users = held_out.users
        return held_out.where((positions(users.labels, self.pairs.user_ids) >= 0)[users.codes])


def draw_sample(inputs: Inputs, settings: Settings, most_pairs: int | None) -> Sample:
    pairs, events = inputs.pairs, inputs.pairs.events
    apart = (*settings.ignore, *events.roles.names)
    names = [name for name, each in events.columns.items() if isinstance(each, Numbers) and name not in apart]
    # DuckDB and sqlglot are slow to load, and a log that is searched whole needs neither here.
    if inputs.on_cluster is not None:
        from ruleagent.sql.spark import rest_on_cluster

        rest = partial(rest_on_cluster, inputs.left_on_cluster, events.roles, settings, names, pairs.item_ids)
        return Sample(pairs, inputs.on_cluster.share, None if inputs.left_on_cluster is None else cache(rest))
    if most_pairs is None or len(pairs) <= most_pairs:
        return Sample(pairs)
    if (chosen := sample_users(pairs, most_pairs, settings.seed)).all():
        return Sample(pairs)
    from ruleagent.signals.in_duckdb import rest_of

    some = Pairs(events.where(chosen))
    share = some.interactions.n_users / pairs.interactions.n_users
    return Sample(some, share, cache(partial(rest_of, events, ~chosen, names, settings.thread_count)), chosen)
