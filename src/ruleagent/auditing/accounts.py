"""Runs the account detectors on one log: to rank its accounts by suspicion, and for the rules' signals."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from ruleagent.auditing import crawlers, rings
from ruleagent.auditing.activity import Activity
from ruleagent.auditing.detection import Detection
from ruleagent.auditing.timing import detect_regularity, detect_speed
from ruleagent.core.arrays import Floats, Ints, Mask, kernel, rank_within
from ruleagent.core.errors import InputError
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.values import Texts
from ruleagent.rules.signals.accounts import FLAG_THRESHOLD, KIND_OF, KINDS
from ruleagent.rules.signals.catalogue import column_values
from ruleagent.rules.signals.terms import Signal, column_of

DETECTORS = {
    "speed": detect_speed,
    "regularity": detect_regularity,
    "ring": rings.detect,
    "crawler": crawlers.detect,
}
# Similarity ranks accounts and flags none, so its suspicion stays below a near miss of any detector.
_MOST_FOR_SIMILARITY = 0.4
# Few, so that a small ring can fill them.
_NEIGHBOURS = 5
# Bounds on the other accounts' pairs that are looked at: in all, and then for each pair of a large log.
_LEAST_WORK, _WORK_PER_PAIR = 200_000_000, 50
# The discount on an item that two accounts reached further apart than a ring's burst lasts.
_APART_IN_TIME = 0.5

# A sparse matrix: the offsets of its rows, and each cell's column, time and rating.
_RatedCsr = tuple[Ints, Ints, Ints, Floats]


@dataclass(frozen=True, eq=False)
class AccountFindings:
    """The results of all the detectors on one log."""

    user_ids: pa.Array
    rating_column: str | None
    # By kind. The first that flags an account gives it its kind.
    detections: dict[str, Detection]
    # By kind, each account's suspicion as a rule reads it, which knows of no target.
    signals: dict[str, Floats]

    @classmethod
    def of(
        cls, activity: Activity, on_target: Mask | None = None, kinds: Iterable[str] = KINDS
    ) -> "AccountFindings":
        """Runs each of these detectors that the log allows: some need times. `on_target` marks pairs."""
        timed = activity.pairs.events.times is not None
        allowed = (name for name in kinds if timed or not KINDS[name].needs_times)
        detections = {name: DETECTORS[name](activity) for name in allowed}
        signals = {name: detection.suspicion for name, detection in detections.items()}
        if on_target is not None:
            detections["crawler"] = crawlers.sparing_customers(detections["crawler"], activity, on_target)
        return cls(activity.pairs.user_ids, activity.rating_column, detections, signals)

    @cached_property
    def suspicion(self) -> Floats:
        """Each account's highest suspicion by any detector."""
        return np.asarray(np.max([detection.suspicion for detection in self.detections.values()], axis=0))

    @property
    def flagged(self) -> Mask:
        """Marks the accounts that some detector flags."""
        return self.suspicion >= FLAG_THRESHOLD

    @property
    def flagged_ids(self) -> pa.Array:
        return self.user_ids.filter(self.flagged)

    @cached_property
    def explanations(self) -> pa.Table:
        """Each account's kind, group and reason, in the order of `user_ids`."""
        kinds, groups, reasons = (np.full(len(self.user_ids), None, object) for _ in range(3))
        for kind, detection in self.detections.items():
            for user, words in detection.reasons.items():
                kinds[user] = kinds[user] or kind
                reasons[user] = f"{reasons[user] or ''} {words[0].upper()}{words[1:]}.".lstrip()
            for number, members in enumerate(detection.groups, 1):
                groups[members] = f"{kind} {number}"
        for detection in self.detections.values():
            for user, words in detection.unusual.items():
                reasons[user] = reasons[user] or f"Only unusual: {words}."
        texts = {"ra_kind": kinds, "ra_group": groups, "ra_reason": reasons}
        return pa.table({name: pa.array(values, pa.string()) for name, values in texts.items()})

    def table(self, activity: Activity, id_name: str, id_type: str) -> pa.Table:
        """A row for each account of the judged pairs, the most suspicious first.

        Similarity to other accounts ranks those that no detector doubts. It is costly, and flags nobody.
        """
        similarity = _similarity(activity)
        ranks = rank_within(similarity, np.zeros(len(similarity), np.int32))
        suspicion = np.maximum(self.suspicion, _MOST_FOR_SIMILARITY * ranks)
        own = {id_name: self.user_ids.cast(id_type), "ra_suspicion": suspicion, "ra_flagged": self.flagged}
        table = pa.table(own | dict(zip(self.explanations.column_names, self.explanations, strict=True)))
        return table.take(np.lexsort((-similarity, -suspicion)))


@dataclass(frozen=True, eq=False)
class AccountSignals:
    """The detectors' suspicion of a log's accounts, as rules read it. Each detector runs when first asked."""

    events: Events
    # The events that are judged, unless all are.
    judged: Mask | None = None
    # For each signal that has been computed: the accounts' IDs, and their suspicion.
    known: dict[Signal, tuple[pa.Array, Floats]] = field(default_factory=dict)

    def until(self, time: int | None) -> "AccountSignals":
        """The signals of the whole log as it stood at that time. With None, these."""
        return self if time is None else AccountSignals(self.events, self.events.known_times <= time)

    def __call__(self, signal: Signal, ids: pa.Array) -> Floats:
        """The suspicion of each of these accounts, and 0 for one that was not judged."""
        if signal not in self.known:
            ratings = column_of(signal)
            if ratings and isinstance(column_values(self.events, ratings), Texts):
                raise InputError(f"{ratings.name} holds text, so it is no rating.")
            pairs = Pairs(self.events if self.judged is None else self.events.where(self.judged))
            found = DETECTORS[KIND_OF[signal.name]](Activity(pairs, ratings.name if ratings else None))
            self.known[signal] = pairs.user_ids, found.suspicion
        judged, suspicion = self.known[signal]
        return np.append(suspicion, 0)[positions(ids, judged)]


def _similarity(activity: Activity) -> Floats:
    """Each account's summed similarity to its nearest neighbours, by the obscure items that they share.

    Each shared item counts log(accounts / its accounts), over the fourth root of both accounts' degrees.
    It counts less if they came to it days apart, or rated it differently.
    """
    data, by_item, order = activity.by_user, activity.by_item, activity.item_order
    times = np.zeros(len(data), np.int64) if activity.times is None else activity.times
    ratings = np.zeros(len(data), np.float32)
    if (given := activity.ratings) is not None and (scale := np.nanmax(given) - np.nanmin(given)):
        ratings[:] = np.where(np.isnan(given), np.nanmean(given), given) / scale
    transposed = (by_item.offsets, by_item.items, times[order], ratings[order])
    work = max(_LEAST_WORK // len(data), _WORK_PER_PAIR)
    return _similarity_kernel((data.offsets, data.items, times, ratings), transposed, work, rings.BURST)


@kernel
def _similarity_kernel(by_user: _RatedCsr, by_item: _RatedCsr, work: int, burst: int) -> Floats:
    """Each account's similarity to its nearest others, from its rarest items until its `work` is spent."""
    offsets, items, times, ratings = by_user
    item_offsets, users, their_times, their_ratings = by_item
    count, counts = len(offsets) - 1, np.diff(item_offsets)
    roots, result = 1 / np.sqrt(np.sqrt(np.diff(offsets))), np.zeros(count)
    shared, touched, best = np.zeros(count, np.float32), np.empty(count, np.int32), np.empty(_NEIGHBOURS)
    for user in range(count):
        start, end = offsets[user], offsets[user + 1]
        left, found = work * (end - start), 0
        for pair in start + np.argsort(counts[items[start:end]], kind="mergesort"):
            item = items[pair]
            left -= counts[item]
            if left < 0:
                break
            rarity = np.log(count / counts[item])
            for place in range(item_offsets[item], item_offsets[item + 1]):
                other, worth = users[place], rarity * (1 - abs(ratings[pair] - their_ratings[place]))
                if other != user and worth > 0:
                    if shared[other] == 0:
                        touched[found] = other
                        found += 1
                    apart = abs(times[pair] - their_times[place]) > burst
                    shared[other] += worth * (_APART_IN_TIME if apart else 1)
        best[:] = 0
        for near in touched[:found]:
            if shared[near] * roots[near] > best[0]:
                best[0] = shared[near] * roots[near]
                best.sort()
            shared[near] = 0
        result[user] = best.sum() * roots[user]
    return result
