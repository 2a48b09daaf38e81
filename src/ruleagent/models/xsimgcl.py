"""XSimGCL with two layers: noise is added to each, and the output is contrasted with the first."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import ModelSettings
from ruleagent.models.base import TuningSpace
from ruleagent.models.batched import Batch
from ruleagent.models.lightgcn import LightGcn

# The length of the noise, InfoNCE's temperature, and its weight under `--preset paper`.
NOISE, TEMPERATURE, _PAPER_CONTRAST = 0.2, 0.15, 0.2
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
    def forward(self, key: int | None) -> Floats:
        first, output = self._buffers["layer"], self._buffers["output"]
        for number, (source, layer) in enumerate(((self.adam.table, first), (first, output))):
            self._graph.multiply(source, layer)
            if key is not None:
                _add_signed_noise(layer, *draw_noise(layer.shape, key, number))
        output += first
        output /= 2
        return output

    def _backward(self, in_output: Floats, batch: Batch) -> None:
        output, first = self._buffers["output"], self._buffers["layer"]
        strength, from_contrast = contrast_weight(self._settings), []
        for rows in contrasted_rows(batch):
            of_output, of_first = _info_nce_gradients(output[rows], first[rows])
            in_output[rows] += strength * of_output
            from_contrast.append((rows, strength * of_first))
        in_first = self._graph.multiply(in_output, self._buffers["in first"], plus=in_output, scale=1 / 2)
        for rows, gradient in from_contrast:
            in_first[rows] += gradient
        self._graph.multiply(in_first, self.adam.gradient)


def contrast_weight(settings: ModelSettings) -> float:
    return _PAPER_CONTRAST if settings.contrast is None else settings.contrast


def contrasted_rows(batch: Batch) -> list[Ints]:
    """Some distinct users, and some distinct items, of the batch: the rows for the contrastive loss."""
    # The batch is shuffled, so its first distinct rows are a fair draw.
    sides = [rows[: 4 * _MOST_CONTRASTED] for rows in batch.terms[0][:2] if len(rows)]
    return [rows[np.sort(np.unique(rows, return_index=True)[1])[:_MOST_CONTRASTED]] for rows in sides]


def draw_noise(shape: tuple[int, ...], key: int, number: int) -> tuple[Floats, Ints]:
    """Noise for layer `number`: positive vectors of length `NOISE`, and the one that each row takes."""
    random = generator(key, "noise", number)
    directions = random.random((min(shape[0], _DIRECTIONS), shape[1]), np.float32)
    directions *= NOISE / np.linalg.norm(directions, axis=1, keepdims=True)
    return directions, random.permutation(shape[0]) % len(directions)


@kernel
def _add_signed_noise(layer: Floats, directions: Floats, chosen: Ints) -> None:
    for row in range(len(layer)):
        direction = directions[chosen[row]]
        for k in range(layer.shape[1]):
            layer[row, k] += np.sign(layer[row, k]) * direction[k]


def _info_nce_gradients(left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """The gradients of the mean over rows a of `-log softmax_b(cos(left_a, right_b) / temperature)[a]`."""
    lengths = [np.maximum(np.linalg.norm(side, axis=1, keepdims=True), 1e-12) for side in (left, right)]
    left, right = left / lengths[0], right / lengths[1]
    # Cosines are bounded, so the exponential cannot overflow.
    in_logits = (left / TEMPERATURE) @ right.T
    np.exp(in_logits, out=in_logits)
    in_logits /= in_logits.sum(axis=1, keepdims=True)
    in_logits[np.diag_indices(len(in_logits))] -= 1

    def through_scaling(gradient: Floats, unit: Floats, length: Floats) -> Floats:
        across = gradient - unit * (gradient * unit).sum(axis=1, keepdims=True)
        return np.asarray(across / (length * (TEMPERATURE * len(unit))))

    in_left, in_right = in_logits @ right, in_logits.T @ left
    return through_scaling(in_left, left, lengths[0]), through_scaling(in_right, right, lengths[1])
