"""Held-out pairs, in the numbering of the pairs that a model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.random_streams import generator
from ruleagent.data.events import Interactions, Pairs, positions


@dataclass(frozen=True, eq=False)
class Holdout:
    """Training pairs, and the relevant held-out pairs that a model trained on them is scored by."""

    train: Interactions
    relevant: Interactions
    # Held-out pairs that are not scored, by cause.
    left_out: dict[str, int]
    # Whether a user's training items are ranked too.
    repeats: bool = False
    # The items that are ranked, unless all are.
    candidates: Mask | None = None
    # What each relevant pair is worth, unless all are worth the same.
    values: Floats | None = None
    # For a window of a backtest: its cutoff and its end, in microseconds.
    period: tuple[int, int] | None = None
    # The held-out pairs that meet the target and are still not scored, by cause.
    unscored_hits: dict[str, int] = field(default_factory=dict)

    @classmethod
    def between(
        cls,
        train: Pairs,
        held: Pairs,
        on_target: Mask,
        flagged: pa.Array | None = None,
        *,
        repeats: bool = False,
        candidates: Mask | None = None,
        values: Floats | None = None,
    ) -> "Holdout":
        """`on_target` and `values` are of the `held` pairs. The `flagged` accounts are not scored."""
        known = train.interactions
        users = positions(held.user_ids, train.user_ids)[held.interactions.users]
        items = positions(held.item_ids, train.item_ids)[held.interactions.items]
        keys = users.astype(np.int64) * known.n_items + items
        seen = np.isin(keys, known.users.astype(np.int64) * known.n_items + known.items)
        # A pair counts under the first cause that applies to it.
        causes = {"new_user": users < 0, "new_item": items < 0, "already_in_training": seen & (not repeats)}
        causes["off_target"] = ~on_target
        if candidates is not None:
            causes["not_a_candidate"] = ~candidates[items]
        if values is not None:
            causes["no_value"] = ~(values > 0)
        if flagged is not None and len(flagged):
            causes["flagged_account"] = (positions(held.user_ids, flagged) >= 0)[held.interactions.users]
        scored, left_out, unscored_hits = np.ones(len(held), bool), {}, {}
        for cause, applies in causes.items():
            left_out[cause] = int((scored & applies).sum())
            unscored_hits[cause] = int((scored & applies & on_target).sum())
            scored &= ~applies
        del unscored_hits["off_target"]
        left_out = {"unknown_user_or_item": left_out.pop("new_user") + left_out.pop("new_item"), **left_out}
        # Both numberings follow the order of the IDs, so the pairs are still sorted.
        relevant = Interactions(users[scored], items[scored], known.n_users, known.n_items)
        values = None if values is None else values[scored]
        return cls(known, relevant, left_out, repeats, candidates, values, unscored_hits=unscored_hits)

    @cached_property
    def hidden(self) -> Interactions:
        """The pairs whose item is not ranked for their user."""
        return self.train.emptied() if self.repeats else self.train

    @cached_property
    def users(self) -> Ints:
        """The users who are scored."""
        return np.unique(self.relevant.users)

    @property
    def scored_users(self) -> int:
        return len(self.users)

    def for_users(self, users: Ints) -> "Holdout":
        """The same training pairs, scored on these users alone."""
        held, kept = self.relevant, np.isin(self.relevant.users, users)
        relevant = replace(held, users=held.users[kept], items=held.items[kept])
        return replace(self, relevant=relevant, values=None if self.values is None else self.values[kept])

    def of_at_most(self, count: int, key: int) -> "Holdout":
        return self.for_users(generator(key).permutation(self.users)[:count])

    def counts(self) -> dict[str, int]:
        return {"scored_users": self.scored_users, "scored_pairs": len(self.relevant), **self.left_out}


def clusters_of(holdouts: Sequence[Holdout]) -> tuple[Ints, Ints]:
    """For each scored user of each holdout in turn: the user's number, the same in all, and the holdout's."""
    ids = [holdout.train.user_ids.take(holdout.users) for holdout in holdouts if holdout.train.user_ids]
    places = np.repeat(np.arange(len(holdouts)), [holdout.scored_users for holdout in holdouts])
    return np.asarray(pa.concat_arrays(ids).dictionary_encode().indices), places
