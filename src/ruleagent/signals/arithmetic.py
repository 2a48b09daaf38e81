"""Arithmetic on the values of pairs, or of rows."""

from collections.abc import Callable

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.data.values import Numbers
from ruleagent.signals.terms import Arithmetic, Column, Signal, Term

# From here on a number counts as missing, on every engine.
TOO_LARGE = 1e308
_OPERATIONS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


def calculated(whole: Arithmetic, numbers_of: Callable[[Column | Signal], Floats]) -> Numbers:
    def walk(term: Term | float) -> Floats:
        if isinstance(term, Arithmetic):
            left, right = walk(term.left), walk(term.right)
            right = np.where(right == 0, np.nan, right) if term.sign == "/" else right
            return np.asarray(_OPERATIONS[term.sign](left, right))
        return numbers_of(term) if isinstance(term, Column | Signal) else np.array(term)

    with np.errstate(all="ignore"):
        result = walk(whole)
        return Numbers(np.where(np.abs(result) < TOO_LARGE, result, np.nan))
