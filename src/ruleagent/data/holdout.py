"""Held-out pairs, in the numbering of the pairs that a model was trained on."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Mask
from ruleagent.core.random_streams import generator
from ruleagent.data.events import Interactions, Pairs, positions


@dataclass(frozen=True, eq=False)
class Holdout:
    """Training pairs, and the relevant held-out pairs that a model trained on them is scored by."""

    train: Interactions
    relevant: Interactions
    # Held-out pairs that are not scored, by cause.
    left_out: dict[str, int]

    @classmethod
    def between(
        cls, train: Pairs, held: Pairs, on_target: Mask, flagged: pa.Array | None = None
    ) -> "Holdout":
        """`flagged` are the IDs of accounts that are not to be scored."""
        known = train.interactions
        users = positions(held.user_ids, train.user_ids)[held.interactions.users]
        items = positions(held.item_ids, train.item_ids)[held.interactions.items]
        unknown = (users < 0) | (items < 0)
        keys = users.astype(np.int64) * known.n_items + items
        seen = ~unknown & np.isin(keys, known.users.astype(np.int64) * known.n_items + known.items)
        scored = on_target & ~unknown & ~seen
        left_out = {
            "unknown_user_or_item": int(unknown.sum()),
            "already_in_training": int(seen.sum()),
            "off_target": int((~on_target & ~unknown & ~seen).sum()),
        }
        if flagged is not None and len(flagged):
            suspect = scored & (positions(held.user_ids, flagged) >= 0)[held.interactions.users]
            scored, left_out["flagged_account"] = scored & ~suspect, int(suspect.sum())
        # Both numberings follow the order of the IDs, so the pairs are still sorted.
        return cls(known, Interactions(users[scored], items[scored], known.n_users, known.n_items), left_out)

    @property
    def scored_users(self) -> int:
        return len(np.unique(self.relevant.users))

    def of_at_most(self, count: int, key: int) -> "Holdout":
        """The same training pairs, scored on a random few of the users."""
        held = self.relevant
        kept = np.isin(held.users, generator(key).permutation(np.unique(held.users))[:count])
        return replace(self, relevant=replace(held, users=held.users[kept], items=held.items[kept]))

    def counts(self) -> dict[str, int]:
        return {"scored_users": self.scored_users, "scored_pairs": len(self.relevant), **self.left_out}
