"""Alternating least squares, with the objective of the `implicit` library."""

import copy
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import generator
from ruleagent.core.threads import spread, stop_if_abandoned
from ruleagent.data.events import Interactions, positions
from ruleagent.models.base import Embeddings, RefitSettings, TuningSpace, changed
from ruleagent.models.least_squares import fit_rows, roots_of, scratch_for
from ruleagent.models.memory import aligned
from ruleagent.models.sides import Side, sides_of, summed
from ruleagent.models.triangular import multiply_in_place

_INITIAL_SPREAD = 0.05
_SOLVER_STEPS = 2
# Each half sweep goes half as far again as its solution. The optimum is the same, and comes twice as soon.
_STRIDE = 1.5
# From the model of the window before, or of slightly other weights, these reach what 6 do from scratch.
_WARM_SWEEPS = 3
_SMALL, _LARGE = 20_000, 150_000
_CONFIDENCE_BY_SPARSITY = 0.6
# More factors may pay in a large log, and a fit takes about 2.5 times as long with each doubling.
_PAIRS_FOR_SIZE = {128: 250_000, 256: 500_000}


class _Factors:
    """One side's while it trains. They are `table @ basis`.

    Only the two tables' product counts. So they stay in the basis of the last half sweep, and a triangular
    matrix takes each to that of the next.
    """

    def __init__(self, side: Side, factors: Floats, extra: Floats) -> None:
        self.side, self.table, self.extra = side, aligned(factors), extra[side.pairs]
        self.basis: Floats = np.eye(factors.shape[1])
        self.gram: Floats | None = None

    def solve(self, other: "_Factors", penalty: float, steps: int, stride: float, last: bool) -> None:
        gram = other.side.product(other.table, other.table) if other.gram is None else other.gram
        root, inverse = roots_of(gram + penalty * self.basis @ self.basis.T)
        self.basis, other.basis = inverse @ self.basis, root.T @ other.basis
        root, inverse = (np.asfortranarray(each, self.table.dtype) for each in (root, inverse))
        spread(lambda rows: multiply_in_place(other.table[rows], inverse, transposed=True), other.side.blocks)

        def block(rows: slice) -> Floats:
            some = self.table[rows]
            multiply_in_place(some, root)
            pairs = (self.side.offsets_of(rows), self.side.others, self.extra)
            fit_rows(*pairs, other.table, some, scratch_for(some), steps, stride)
            # For the next half sweep, while the block is at hand.
            return np.zeros(()) if last else some.T @ some

        self.gram = summed(spread(block, self.side.blocks))

    def finished(self) -> Floats:
        basis = self.basis.astype(self.table.dtype)
        spread(lambda rows: np.copyto(self.table[rows], self.table[rows] @ basis), self.side.blocks)
        return self.table


class Als:
    """Factors in training. They start from where they are, so a small change of weights needs few sweeps."""

    def __init__(self, data: Interactions, item_factors: Floats) -> None:
        self.data = data
        self.by_user, self.by_item = sides_of(data)
        self.items = item_factors
        self.users: Floats = np.zeros((data.n_users, item_factors.shape[1]), item_factors.dtype)
        self.sweeps = 0

    @classmethod
    def untrained(cls, data: Interactions, dimension: int, key: int) -> Self:
        draws = generator(key, "initial").standard_normal((data.n_items, dimension), np.float32)
        return cls(data, draws * np.float32(_INITIAL_SPREAD))

    def fork(self) -> Self:
        """Training replaces the tables and never writes to them, so a copy may share them."""
        return copy.copy(self)

    def carried_to(self, later: Interactions) -> "Als":
        """On later pairs, with the factors of the users and items that both have. New ones start at 0."""

        def carried(table: Floats, ids: pa.Array, earlier_ids: pa.Array) -> Floats:
            rows = positions(ids, earlier_ids)
            return np.where(rows[:, None] >= 0, table[rows], 0)

        model = Als(later, carried(self.items, later.item_ids, self.data.item_ids))
        model.users, model.sweeps = carried(self.users, later.user_ids, self.data.user_ids), self.sweeps
        return model

    @property
    def embeddings(self) -> Embeddings:
        return Embeddings(self.users, self.items)

    def train(
        self, extra: Floats, penalty: float, sweeps: int, steps: int = _SOLVER_STEPS, stride: float = _STRIDE
    ) -> Self:
        """A pair counts as much as `1 + extra` empty cells. With no `extra` at all, it is one of them."""
        extra = extra.astype(self.items.dtype)
        users, items = _Factors(self.by_user, self.users, extra), _Factors(self.by_item, self.items, extra)
        if self.sweeps == 0:
            users.solve(items, penalty, steps, 1.0, last=False)
        for left in reversed(range(sweeps)):
            stop_if_abandoned()
            # Nothing is gained by overshooting from a random start, or at the very end.
            length = stride if self.sweeps else 1.0
            items.solve(users, penalty, steps, length, last=False)
            users.solve(items, penalty, steps, length if left else 1.0, last=not left)
            self.sweeps += 1
        self.users, self.items = users.finished(), items.finished()
        return self


class AlsSettings(RefitSettings):
    model: str = "als"
    dimension: int = 64
    iterations: int = 6
    regularisation: float
    # A pair counts as much as `1 + confidence * weight` empty cells.
    confidence: float

    def fit(self, data: Interactions, weights: Floats, key: int) -> Embeddings:
        return self.trained(Als.untrained(data, self.dimension, key), weights).embeddings

    def trained(self, start: Als, weights: Floats) -> Als:
        """A copy of `start` that has settled on these weights. One that has trained needs fewer sweeps."""
        extra, sweeps = self.confidence * weights, _WARM_SWEEPS if start.sweeps else self.iterations
        # A penalty beyond the strongest pattern shrinks every factor, and would leave only the overshoot.
        stride = _STRIDE if _strongest_pattern(start.data, extra) > 2 * self.regularisation else 1.0
        return start.fork().train(extra, self.regularisation, sweeps, stride=stride)


def _strongest_pattern(data: Interactions, extra: Floats) -> float:
    """A lower bound on the largest singular value of the pairs' confidences."""
    counts, sides = extra + (extra > 0), ((data.users, data.n_items), (data.items, data.n_users))
    return max(float(np.linalg.norm(np.bincount(side, counts)) / np.sqrt(others)) for side, others in sides)


ALS_SPACE = TuningSpace(
    AlsSettings(regularisation=50, confidence=5),
    {
        "regularisation": (0.3, 1, 3, 10, 20, 30, 50, 80, 130, 250, 500, 1000, 2000, 4000),
        "confidence": (0.5, 1, 2, 3, 5, 10, 20, 40, 80, 160, 320),
    },
    coupled=True,
)


def als_space(data: Interactions, every_size: bool = False) -> TuningSpace[AlsSettings]:
    if len(data) < _SMALL:
        # The usual penalty would shrink every factor to nothing, and no step from there shows a gain.
        return replace(ALS_SPACE, start=AlsSettings(regularisation=10, confidence=10))
    # The more empty cells there are to a pair, the more it must count.
    wanted = _CONFIDENCE_BY_SPARSITY * np.sqrt(data.n_users * data.n_items / len(data))
    confidence = min(ALS_SPACE.choices["confidence"], key=lambda value: abs(np.log(value / wanted)))
    sizes = tuple(size for size, least in _PAIRS_FOR_SIZE.items() if every_size or len(data) > least)
    space = replace(ALS_SPACE, start=changed(ALS_SPACE.start, confidence=confidence), sizes=sizes)
    if len(data) <= _LARGE:
        return space
    # There, lower penalties all do the same.
    return replace(
        space,
        choices=space.choices | {"regularisation": (20, 50, 130, 250, 500, 1000, 2000, 4000)},
        plentiful=True,
    )
