"""Signals of the account that a row or a pair belongs to. Each is one detector's suspicion."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from ruleagent.core.arrays import Floats
from ruleagent.rules.signals.terms import Column, Definition, Signal

# The middle of the scale of suspicion.
FLAG_THRESHOLD = 0.5
# Gives a signal's value for each of these account IDs. The detectors are in `auditing/`.
Suspicion = Callable[[Signal, pa.Array], Floats]


@dataclass(frozen=True)
class AccountKind:
    """A kind of suspicious account: `does` follows "the account", and `words` a number of flagged ones."""

    does: str
    words: str
    needs_times: bool = False


KINDS = {
    "speed": AccountKind("acts at an inhuman speed", "for speed", needs_times=True),
    "regularity": AccountKind("acts by the clock", "for regularity", needs_times=True),
    "ring": AccountKind("pushes obscure items with a group", "for being in a ring"),
    "crawler": AccountKind("crawls the catalogue", "for crawling"),
}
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
