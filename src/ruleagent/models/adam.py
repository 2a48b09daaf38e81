"""Adam on a whole table, as the paper's framework runs it: idle rows move too."""

import numpy as np

from ruleagent.core.arrays import Floats, kernel
from ruleagent.models.memory import aligned

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8
# The moments of an idle row decay towards subnormal numbers, which are very slow.
_NEGLIGIBLE = np.float32(1e-30)


class Adam:
    """One table, with its moments. Gradients are added to `gradient`, and `step` spends them."""

    def __init__(self, table: Floats, rate: float) -> None:
        self.table, self._rate, self._steps = aligned(table), rate, 0
        self.gradient, self._mean, self._square = (aligned(np.zeros_like(table)) for _ in range(3))

    def copy(self) -> "Adam":
        other = Adam(self.table, self._rate)
        other._mean[:], other._square[:], other._steps = self._mean, self._square, self._steps
        return other

    def step(self) -> None:
        self._steps += 1
        spread = np.sqrt(1 - _SQUARE_DECAY**self._steps)
        rate = self._rate * spread / (1 - _MEAN_DECAY**self._steps)
        flat = (self.table.ravel(), self.gradient.ravel(), self._mean.ravel(), self._square.ravel())
        _adam_step(*flat, np.float32(rate), np.float32(_EPSILON * spread))


@kernel
def _adam_step(
    values: Floats, gradient: Floats, mean: Floats, square: Floats, rate: np.float32, epsilon: np.float32
) -> None:
    for k in range(len(values)):
        slope = gradient[k]
        first = np.float32(_MEAN_DECAY) * mean[k] + np.float32(1 - _MEAN_DECAY) * slope
        second = np.float32(_SQUARE_DECAY) * square[k] + np.float32(1 - _SQUARE_DECAY) * slope * slope
        values[k] -= rate * first / (np.sqrt(second) + epsilon)
        mean[k] = first if abs(first) > _NEGLIGIBLE else np.float32(0)
        square[k] = second if second > _NEGLIGIBLE else np.float32(0)
        gradient[k] = 0
