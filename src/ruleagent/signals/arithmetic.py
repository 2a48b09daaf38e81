"""Arithmetic on the values of pairs, or of rows."""

from collections.abc import Callable

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.data.values import Numbers, Values
from ruleagent.signals.catalogue import no_arithmetic_on
from ruleagent.signals.terms import Arithmetic, Column, Signal, Term

# From here on a number counts as missing, on every engine.
TOO_LARGE = 1e308
_OPERATIONS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}


def calculated(whole: Arithmetic, values_of: Callable[[Column | Signal], Values]) -> Numbers:
    def walk(term: Term | float) -> Floats:
        if isinstance(term, Arithmetic):
            left, right = walk(term.left), walk(term.right)
            right = np.where(right == 0, np.nan, right) if term.sign == "/" else right
            return np.asarray(_OPERATIONS[term.sign](left, right))
        if not isinstance(term, Column | Signal):
            return np.array(term)
        values = values_of(term)
        if isinstance(values, Numbers):
            return values.values
        if not values.missing.all():
            raise no_arithmetic_on(term, whole)
        return np.full(len(values.codes), np.nan)

    with np.errstate(all="ignore"):
        result = walk(whole)
        return Numbers(np.where(np.abs(result) < TOO_LARGE, result, np.nan))
