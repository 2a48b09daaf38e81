"""A log's pairs by user and by item, in blocks that cores can share."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from ruleagent.core.arrays import Floats, Ints, kernel
from ruleagent.core.threads import spread
from ruleagent.data.events import Interactions
from ruleagent.models.memory import aligned_like

# Blocks are cut by the data alone, so that the thread count cannot change a sum.
_WORK_PER_BLOCK = 2**16
_WORK_PER_ROW = 16


@dataclass(frozen=True, eq=False)
class Side:
    """The pairs grouped by user, or by item. Row `r` has those at `offsets[r]:offsets[r + 1]`."""

    offsets: Ints
    others: Ints
    # Each one's place in the order by user.
    pairs: Ints | slice
    blocks: list[slice]

    def offsets_of(self, rows: slice) -> Ints:
        return self.offsets[rows.start : rows.stop + 1]

    def product(self, left: Floats, right: Floats) -> Floats:
        """`left.T @ right`, of two tables with a line for each row."""
        return summed(spread(lambda rows: left[rows].T @ right[rows], self.blocks))

    def times(self, table: Floats, matrix: Floats) -> Floats:
        result, matrix = aligned_like(table), matrix.astype(table.dtype)
        spread(lambda rows: np.matmul(table[rows], matrix, out=result[rows]), self.blocks)
        return result


_known: WeakKeyDictionary[Interactions, tuple[Side, Side]] = WeakKeyDictionary()


def sides_of(data: Interactions) -> tuple[Side, Side]:
    """By user, and by item. Every fit on these pairs shares them."""
    if data not in _known:
        offsets = np.append(0, np.cumsum(np.bincount(data.items, minlength=data.n_items)))
        order = _in_order(data.items, offsets)
        _known[data] = (
            Side(data.offsets, data.items.astype(np.uint32), slice(None), _blocks(data.offsets)),
            Side(offsets, data.users[order].astype(np.uint32), order, _blocks(offsets)),
        )
    return _known[data]


def summed(parts: list[Floats]) -> Floats:
    return np.asarray(np.sum(parts, axis=0, dtype=float))


def _blocks(offsets: Ints) -> list[slice]:
    count = len(offsets) - 1
    work = offsets[:-1] + _WORK_PER_ROW * np.arange(count)
    starts = np.unique(work // _WORK_PER_BLOCK, return_index=True)[1].tolist()
    return list(map(slice, starts, [*starts[1:], count]))


@kernel
def _in_order(rows: Ints, offsets: Ints) -> Ints:
    """A stable sort, by counting."""
    order, free = np.empty(len(rows), np.uint32), offsets.copy()
    for pair, row in enumerate(rows):
        order[free[row]] = pair
        free[row] += 1
    return order
