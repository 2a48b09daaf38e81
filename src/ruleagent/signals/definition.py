"""What the catalogue knows about a signal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ruleagent.core.arrays import Floats
from ruleagent.signals.terms import Argument

Needs = Literal["losses", "fit", "log", "time", "column", "accounts"]
# A "level" is a loss, given as a number or a percentile. A "window" is a count of snapshots.
Parameter = Literal["column", "level", "window", "days"]


@dataclass(frozen=True)
class Definition:
    name: str
    # One line. "{}" stands for the column or the days, where the signal takes them.
    meaning: str
    needs: Needs
    # A function of arrays, for the search. Behaviour needs none.
    formula: Callable[..., Floats] | None = None
    parameters: tuple[Parameter, ...] = ()
    optional_parameters: int = 0
    # The arguments with which the search offers it. Column signals are offered column by column.
    searched_with: tuple[tuple[Argument, ...], ...] = ((),)
    # One expression over the pairs, in the words of `signals/query.py`, unless it takes a model.
    sql: str | None = None
