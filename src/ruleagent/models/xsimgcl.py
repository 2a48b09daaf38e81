"""XSimGCL with two layers: noise is added to each, and the output is contrasted with the first."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import ModelSettings
from ruleagent.models.base import TuningSpace
from ruleagent.models.lightgcn import LightGcn
from ruleagent.models.sampling import Batch

NOISE, TEMPERATURE, PAPER_CONTRAST = 0.2, 0.15, 0.2
# The contrast costs the square of its rows, so a large batch lends it only this many users, and items.
_MOST_CONTRASTED = 1024
# Rows share this many directions of noise, which spares drawing a table of them at each step.
_DIRECTIONS = 2048

XSIMGCL_SPACE = TuningSpace(
    ModelSettings(
        model="xsimgcl",
        optimiser="adam",
        steps_per_epoch=10,
        learning_rate=0.01,
        regularisation=1e-4,
        contrast=0.05,
        epochs=90,
    ),
    {"contrast": (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5), "learning_rate": (0.003, 0.01, 0.03)},
)


class XSimGcl(LightGcn):
    def _output(self, key: int | None) -> Floats:
        first, output = self._buffer("layer"), self._buffer("output")
        for number, (source, layer) in enumerate(((self.adam.table, first), (first, output))):
            self._graph.spread(source, layer)
            if key is not None:
                _perturb(layer, *noise_for(layer.shape, key, number))
        output += first
        output /= 2
        return output

    def _backward(self, slope: Floats, batch: Batch) -> None:
        output, first = self._buffer("output"), self._buffer("layer")
        strength = contrast_weight(self._settings)
        to_first = []
        for rows in contrasted_rows(batch):
            of_output, of_first = _contrast_slopes(output[rows], first[rows])
            slope[rows] += strength * of_output
            to_first.append((rows, strength * of_first))
        first_slope = self._graph.spread(slope, self._buffer("first slope"), plus=slope, scale=1 / 2)
        for rows, extra in to_first:
            first_slope[rows] += extra
        self._graph.spread(first_slope, self.adam.gradient)


def contrast_weight(settings: ModelSettings) -> float:
    return PAPER_CONTRAST if settings.contrast is None else settings.contrast


def contrasted_rows(batch: Batch) -> list[Ints]:
    """Some of the batch's users, and some of its items. Nothing, if all its pairs have weight 0."""
    bpr = batch.terms[0]
    return [_some_distinct(rows) for rows in (bpr.users, bpr.positives) if len(rows)]


def noise_for(shape: tuple[int, ...], key: int, number: int) -> tuple[Floats, Ints]:
    """Positive directions of length `NOISE`, and the one that each row takes."""
    random = generator(key, "noise", number)
    directions = random.random((min(shape[0], _DIRECTIONS), shape[1]), np.float32)
    directions *= NOISE / np.linalg.norm(directions, axis=1, keepdims=True)
    return directions, random.permutation(shape[0]) % len(directions)


@kernel
def _perturb(layer: Floats, directions: Floats, chosen: Ints) -> None:
    for row in range(len(layer)):
        direction = directions[chosen[row]]
        for k in range(layer.shape[1]):
            layer[row, k] += np.sign(layer[row, k]) * direction[k]


def _some_distinct(rows: Ints) -> Ints:
    """The batch is shuffled, so its first distinct rows are a fair draw."""
    _, first = np.unique(rows[: 4 * _MOST_CONTRASTED], return_index=True)
    return rows[np.sort(first)[:_MOST_CONTRASTED]]


def _contrast_slopes(left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """Of InfoNCE: the mean over rows a of `-log softmax_b(cos(left_a, right_b) / temperature)[a]`."""
    lengths = [np.maximum(np.linalg.norm(side, axis=1, keepdims=True), 1e-12) for side in (left, right)]
    left, right = left / lengths[0], right / lengths[1]
    # Cosines are bounded, so the exponential cannot overflow.
    slopes = (left / TEMPERATURE) @ right.T
    np.exp(slopes, out=slopes)
    slopes /= slopes.sum(axis=1, keepdims=True)
    slopes[np.diag_indices(len(slopes))] -= 1

    def through_scaling(slope: Floats, unit: Floats, length: Floats) -> Floats:
        across = slope - unit * (slope * unit).sum(axis=1, keepdims=True)
        return np.asarray(across / (length * (TEMPERATURE * len(unit))))

    return through_scaling(slopes @ right, left, lengths[0]), through_scaling(
        slopes.T @ left, right, lengths[1]
    )
