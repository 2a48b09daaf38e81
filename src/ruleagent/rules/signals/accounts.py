"""Signals of the account that a pair belongs to. Each is one detector's suspicion."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ruleagent.auditing.detection import FLAG_THRESHOLD, KINDS
from ruleagent.core.arrays import Floats
from ruleagent.logs.events import Pairs, positions
from ruleagent.rules.signals.terms import Column, Definition, Signal, column_of

# The one detector that can also read a column of ratings.
_RATED = "ring"
KIND_OF = {f"{kind}_suspicion": kind for kind in KINDS}
ACCOUNT_SIGNALS = tuple(
    Definition(
        name,
        f"the suspicion, from 0 to 1, that the account {KINDS[kind].does}; {FLAG_THRESHOLD} flags it",
        needs="accounts",
        parameters=("column",) if kind == _RATED else (),
        optional_parameters=kind == _RATED,
    )
    for name, kind in KIND_OF.items()
)


def signal_of(kind: str, rating_column: str | None) -> Signal:
    """The signal that holds the suspicion score of one kind of fake account, such as `ring`."""
    return Signal(f"{kind}_suspicion", (Column(rating_column),) if rating_column and kind == _RATED else ())


@dataclass(frozen=True, eq=False)
class AccountSignals:
    """Computes and caches the detectors' suspicion of each account in a whole log, up to a cutoff."""

    whole: Pairs
    # The suspicion of each account, for the signals that have been computed.
    known: dict[Signal, Floats] = field(default_factory=dict)
    cutoff: int | None = None

    def until(self, time: int | None) -> "AccountSignals":
        """The same signals for the log as it stood at that time."""
        return self if time is None else AccountSignals(self.whole, cutoff=time)

    @cached_property
    def log(self) -> Pairs:
        """The pairs that the detectors see: those of the events up to the cutoff."""
        events = self.whole.events
        return self.whole if self.cutoff is None else Pairs(events.where(events.known_times <= self.cutoff))

    def suspicion_of(self, pairs: Pairs, signal: Signal) -> Floats:
        """For each of these pairs, the suspicion of its account, from the detector that `signal` names."""
        if signal not in self.known:
            # The kernels are slow to load, and most rules need none.
            from ruleagent.auditing.activity import Activity
            from ruleagent.auditing.findings import DETECTORS

            ratings = column_of(signal)
            activity = Activity(self.log, ratings.name if ratings else None)
            self.known[signal] = DETECTORS[KIND_OF[signal.name]](activity).suspicion
        # The last is for an account that only a validation file has.
        by_account = np.append(self.known[signal], 0)[positions(pairs.user_ids, self.log.user_ids)]
        return by_account[pairs.interactions.users]
