"""A language model's scores for single pairs. They override the rules, and are kept apart from them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.events import Pairs, positions
from ruleagent.rules.judgement import NO_RULE, Judgement, confidence, judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reasons import reason_texts
from ruleagent.rules.schema import Rule

# What `ra_rule` holds for a reviewed pair.
_REVIEWED = "llm_review"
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

    def apply(self, rules: tuple[Rule, ...], matcher: PairMatcher) -> "ReviewedJudgement":
        """Judges pairs by the rules. Where a review disagrees on noise, the noise factor becomes 0 or 1."""
        by_rules, review_of = judge(rules, matcher), self._index_by_pair(matcher.signals.pairs)
        judged = ReviewedJudgement(**vars(by_rules), matcher=matcher, reviews=self, review_of=review_of)
        if not self.entries:
            return judged
        clean = np.where(review_of < 0, judged.noise, self.confidences[review_of]) >= NOISY_BELOW
        agreed = clean == (judged.noise >= NOISY_BELOW)
        weights = np.where(agreed, judged.weights, clean * judged.weights_ignoring_noise_rules())
        return replace(judged, weights=weights, noise=np.where(agreed, judged.noise, clean))

    @cached_property
    def confidences(self) -> Floats:
        """Each review's score, scaled to 0 to 1. One more entry is the one that a place of -1 picks."""
        return np.array([*(review.score / TOP_SCORE for review in self.entries), np.nan])

    def _index_by_pair(self, pairs: Pairs) -> Ints:
        """For each pair, the place of its review in `entries`, or -1."""
        place = np.full(len(pairs), -1, np.min_scalar_type(-1 - len(self)))
        if self.entries:
            known = pairs.interactions
            users, items = map(positions, self._ids, (pairs.user_ids, pairs.item_ids))
            wanted = np.where((users < 0) | (items < 0), -1, known.keys_of(users, items))
            _, found, entries = np.intersect1d(known.keys, wanted, return_indices=True)
            place[found] = entries
        return place

    @cached_property
    def _ids(self) -> tuple[pa.Array, pa.Array]:
        users, items = zip(*((review.user, review.item) for review in self.entries), strict=True)
        return pa.array(users, pa.large_string()), pa.array(items, pa.large_string())


@dataclass(frozen=True, eq=False)
class ReviewedJudgement(Judgement):
    """Each pair's weight, confidence, deciding rule and reason: by its review, or else by the rules."""

    matcher: PairMatcher
    reviews: Reviews
    # For each pair, the place of its review among the entries, or -1.
    review_of: Ints

    def confidence(self, fit: Floats) -> Floats:
        """Each pair's `ra_confidence`, given how well the model fits it."""
        by_rules = confidence(self.noise, fit)
        return np.where(self.review_of < 0, by_rules, self.reviews.confidences[self.review_of])

    def rule_ids(self, pairs: pa.Array) -> pa.Array:
        """The `ra_rule` of the pairs at these positions. It is null where no rule applies."""
        ids = pa.array([*(rule.id for rule in self.rules), _REVIEWED], pa.string())
        deciders = np.where(self.review_of >= 0, len(ids) - 1, self.decider)
        return ids.take(pa.array(deciders, mask=deciders == NO_RULE).take(pairs))

    def reasons(self, pairs: Ints) -> pa.Array:
        """The `ra_reason` of the pairs at these positions."""
        texts, places = reason_texts(self, self.matcher, pairs), self.review_of[pairs]
        if not self.reviews:
            return texts
        reviewed = pa.array([str(self.reviews.entries[place]) for place in places[places >= 0]], texts.type)
        return pc.replace_with_mask(texts, pa.array(places >= 0), reviewed)


NO_REVIEWS = Reviews()
