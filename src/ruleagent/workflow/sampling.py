"""The users that a search and its verdict work on: all, or a random sample with all their pairs."""

from dataclasses import dataclass

from ruleagent.data.events import Events, Pairs, positions
from ruleagent.data.splits import sample_users
from ruleagent.workflow.reading import Inputs


@dataclass(frozen=True, eq=False)
class Sample:
    pairs: Pairs
    # Whether users were left out, here or on a Spark cluster.
    partial: bool
    drawn_here: bool = False

    def cut(self, held_out: Events) -> Events:
        """The events of the sampled users."""
        if not self.drawn_here:
            return held_out
        users = held_out.users
        return held_out.where((positions(users.labels, self.pairs.user_ids) >= 0)[users.codes])


def draw_sample(inputs: Inputs, most_pairs: int | None, seed: int) -> Sample:
    pairs = inputs.pairs
    if inputs.spark_share is not None:
        return Sample(pairs, partial=inputs.spark_share < 1)
    if (
        most_pairs is None
        or len(pairs) <= most_pairs
        or (chosen := sample_users(pairs, most_pairs, seed)).all()
    ):
        return Sample(pairs, partial=False)
    return Sample(Pairs(pairs.events.where(chosen)), partial=True, drawn_here=True)
