"""All that `recommend` needs besides the model: the list, its share, and which items may be shown."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.data.events import Interactions
from ruleagent.evaluation.ranking import top_k
from ruleagent.models.base import Scorer
from ruleagent.models.lists import BuyAgain, OneList, levels_of
from ruleagent.runs.blend import Blend


@dataclass(frozen=True, eq=False)
class Serving:
    # As of the end of the log: the level of each item and, for a buy-again list, of each pair.
    trending_levels: Floats
    buy_again_levels: Floats | None = None
    share: float = 0.0
    repeats: bool = False
    candidates: Mask | None = None

    @classmethod
    def of(cls, listed: Scorer, share: float, repeats: bool, candidates: Mask | None) -> "Serving":
        if isinstance(listed, BuyAgain):
            return cls(listed.trending.scores, listed.levels, share, repeats, candidates)
        assert isinstance(listed, OneList)
        return cls(listed.scores, None, share, repeats, candidates)

    def hidden(self, seen: Interactions) -> Interactions:
        return seen.emptied() if self.repeats else seen

    def for_newcomer(self, own: Interactions) -> "Serving":
        """Each of their items counts once."""
        return self if self.buy_again_levels is None else replace(self, buy_again_levels=np.zeros(len(own)))

    def best(
        self, model: Scorer | None, seen: Interactions, users: Ints, k: int, threads: int = 1
    ) -> tuple[Ints, Floats]:
        """As `top_k` gives them. With no model they are the list's, with scores in proportion to counts."""
        trending, hidden = OneList(self.trending_levels), self.hidden(seen)
        listed = (
            trending if self.buy_again_levels is None else BuyAgain(seen, self.buy_again_levels, trending)
        )
        share = 1 if model is None else self.share
        blend = Blend(model or listed, listed, share, hidden, self.candidates)
        items, scores = top_k(blend, hidden, users, k, threads=threads, candidates=self.candidates)
        if share < 1:
            return items, scores
        # Levels of buy again count from a user's last item, and could be too high to raise.
        first = 0 if listed is trending else np.maximum(scores[:, :1], 0)
        return items, np.exp2(scores - first)

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {name: getattr(self, name) for name in ("trending_levels", "buy_again_levels", "candidates")}
        return {name: array for name, array in arrays.items() if array is not None}

    def facts(self) -> dict[str, Any]:
        return {"share": self.share, "repeats": self.repeats, "arrays": list(self.arrays())}

    @classmethod
    def read(
        cls, facts: dict[str, Any] | None, load: Callable[[str], Any], seen: Interactions, weights: Floats
    ) -> "Serving":
        """A folder with no `facts` holds a plain model, and its list counts the items' weights."""
        if facts is None:
            return cls(levels_of(np.bincount(seen.items, weights, seen.n_items) / seen.n_users))
        lengths = {"trending_levels": seen.n_items, "buy_again_levels": len(seen), "candidates": seen.n_items}
        arrays = {name: load(name) for name in lengths if name in facts["arrays"]}
        if any(array.shape != (lengths[name],) for name, array in arrays.items()):
            raise ValueError("the arrays in model/ do not fit together")
        return cls(share=float(facts["share"]), repeats=bool(facts["repeats"]), **arrays)
