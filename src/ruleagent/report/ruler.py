"""Where a signal's values lie along a chart."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ruleagent.core.arrays import Floats

# Anything beyond is drawn here, as the largest numbers would overflow.
FARTHEST = 1e100


@dataclass(frozen=True)
class Ruler:
    """With a `bend`, it is straight well within that distance of 0, and logarithmic beyond."""

    bend: float | None = None

    def place(self, values: ArrayLike) -> Floats:
        given = np.asarray(values, float)
        return given if self.bend is None else np.sign(given) * np.log1p(np.abs(given) / self.bend)

    def value(self, places: Floats) -> Floats:
        return places if self.bend is None else np.sign(places) * np.expm1(np.abs(places)) * self.bend
