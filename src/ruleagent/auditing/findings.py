"""All the detectors on one log, as a row for each account."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from ruleagent.auditing import crawlers, regularity, rings, speed
from ruleagent.auditing.activity import Activity
from ruleagent.auditing.detection import FLAGGED_FROM, KINDS, Detection
from ruleagent.auditing.rings import closeness
from ruleagent.core.arrays import Floats, Mask, rank_within

DETECTORS = {"speed": speed, "regularity": regularity, "ring": rings, "crawler": crawlers}
# Below a near miss of any detector.
_MOST_FOR_CLOSENESS = 0.4


@dataclass(frozen=True, eq=False)
class Findings:
    user_ids: pa.Array
    rating_column: str | None
    # By kind. The first that flags an account gives it its kind.
    detections: dict[str, Detection]
    closeness: Floats

    @classmethod
    def of(cls, activity: Activity) -> "Findings":
        timed = activity.pairs.events.times is not None
        kinds = (name for name, kind in KINDS.items() if timed or not kind.needs_times)
        detections = {name: DETECTORS[name].detect(activity) for name in kinds}
        return cls(activity.pairs.user_ids, activity.rating_column, detections, closeness(activity))

    @cached_property
    def suspicion(self) -> Floats:
        ranks = rank_within(self.closeness, np.zeros(len(self.closeness), np.int32))
        each = [detection.suspicion for detection in self.detections.values()]
        return np.asarray(np.max([_MOST_FOR_CLOSENESS * ranks, *each], axis=0))

    @property
    def flagged(self) -> Mask:
        return self.suspicion >= FLAGGED_FROM

    def table(self, id_name: str, id_type: str) -> pa.Table:
        """The most suspicious first."""
        kinds, groups, reasons = (np.full(len(self.user_ids), None, object) for _ in range(3))
        for kind, detection in self.detections.items():
            for user, words in detection.reasons.items():
                kinds[user] = kinds[user] or kind
                reasons[user] = f"{reasons[user] or ''} {words[0].upper()}{words[1:]}.".lstrip()
            for number, members in enumerate(detection.groups, 1):
                groups[members] = f"{kind} {number}"
        texts = {"ra_kind": kinds, "ra_group": groups, "ra_reason": reasons}
        table = pa.table(
            {id_name: self.user_ids.cast(id_type), "ra_suspicion": self.suspicion, "ra_flagged": self.flagged}
            | {name: pa.array(values, pa.string()) for name, values in texts.items()}
        )
        return table.take(np.lexsort((-self.closeness, -self.suspicion)))
