"""A language model's scores for single pairs. They override the rules, and are kept apart from them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.events import Pairs, positions
from ruleagent.rules.judgement import Judgement, judge, weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Rule

# What `ra_rule` holds for a reviewed pair.
REVIEWED = "llm_review"
# The paper's scale runs from 0 to 2, and a score below 1 is noisy.
TOP_SCORE = 2


@dataclass(frozen=True)
class Review:
    """A language model's score for one user-item pair, with its reason."""

    user: str
    item: str
    score: float
    reason: str
    reviewer: str

    def __str__(self) -> str:
        return f"Reviewed by {self.reviewer}, {self.score:g} of {TOP_SCORE}: {self.reason}"


@dataclass(frozen=True, eq=False)
class Reviews:
    """The reviews in force, at most one for a pair. They go by ID, as each fold numbers its pairs afresh."""

    entries: tuple[Review, ...] = ()

    def __len__(self) -> int:
        return len(self.entries)

    def updated(self, newer: Iterable[Review]) -> "Reviews":
        """A copy with these reviews added. Each replaces any earlier one of its pair."""
        latest = {(review.user, review.item): review for review in (*self.entries, *newer)}
        return Reviews(tuple(latest.values()))

    def of_each(self, pairs: Pairs) -> Ints:
        """For each pair, its place in `entries`, or -1."""
        place = np.full(len(pairs), -1)
        if self.entries:
            known = pairs.interactions
            users, items = map(positions, self._ids, (pairs.user_ids, pairs.item_ids))
            wanted = np.where((users < 0) | (items < 0), -1, users.astype(np.int64) * known.n_items + items)
            keys = known.users.astype(np.int64) * known.n_items + known.items
            _, found, entries = np.intersect1d(keys, wanted, return_indices=True)
            place[found] = entries
        return place

    def confidence(self, otherwise: Floats, pairs: Pairs) -> Floats:
        """Each pair's confidence: its review's score scaled to 0 to 1, or else its value in `otherwise`."""
        place = self.of_each(pairs)
        return np.where(place < 0, otherwise, self._confidence[place])

    def weights_under(self, rules: tuple[Rule, ...], matcher: PairMatcher) -> Floats:
        """Each pair's weight under the rules and these reviews."""
        if not self:
            return weights_of(rules, matcher)
        return self.over(judge(rules, matcher), matcher.signals.pairs).weights

    def over(self, judgement: Judgement, pairs: Pairs) -> Judgement:
        """Applies the reviews: where one and the rules disagree on noise, the noise factor becomes 0 or 1."""
        if not self.entries:
            return judgement
        clean = self.confidence(judgement.noise, pairs) >= NOISY_BELOW
        agreed = clean == (judgement.noise >= NOISY_BELOW)
        weights = np.where(agreed, judgement.weights, clean * judgement.weights_but_for_noise())
        return replace(judgement, weights=weights, noise=np.where(agreed, judgement.noise, clean))

    @cached_property
    def _ids(self) -> tuple[pa.Array, pa.Array]:
        users, items = zip(*((review.user, review.item) for review in self.entries), strict=True)
        return pa.array(users, pa.large_string()), pa.array(items, pa.large_string())

    @cached_property
    def _confidence(self) -> Floats:
        # The extra entry is the one that a place of -1 picks.
        return np.array([*(review.score / TOP_SCORE for review in self.entries), np.nan])


NO_REVIEWS = Reviews()
