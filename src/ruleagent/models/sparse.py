"""The product of a sparse matrix and a narrow table, for graph models and for EASE."""

import numpy as np
from scipy.sparse import csr_array

from ruleagent.core.arrays import Floats, kernel
from ruleagent.models.simd import Csr, prefetch

# In entries. The product mostly waits for the table's rows.
_PREFETCH_DISTANCE = 8


class SparseMatrix:
    """A sparse matrix in the form that the kernel takes."""

    def __init__(self, matrix: csr_array) -> None:
        self._rows = (matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data)

    def multiply(self, source: Floats, out: Floats, plus: Floats | None = None, scale: float = 1) -> Floats:
        """`out = scale * (matrix @ source + plus)`. `out` may be `plus`, but not `source`."""
        adds = plus is not None
        _multiply(self._rows, source, source if plus is None else plus, adds, np.float32(scale), out)
        return out


@kernel
def _multiply(matrix: Csr, source: Floats, plus: Floats, adds: bool, scale: np.float32, out: Floats) -> None:
    """`out = scale * (matrix @ source + plus)`, without `plus` unless `adds`."""
    offsets, columns, values = matrix
    total = np.empty(source.shape[1], np.float32)
    for row in range(len(out)):
        for k in range(len(total)):
            total[k] = plus[row, k] if adds else np.float32(0)
        for entry in range(offsets[row], offsets[row + 1]):
            prefetch(source, columns[min(entry + _PREFETCH_DISTANCE, len(columns) - 1)])
            column, value = columns[entry], values[entry]
            for k in range(len(total)):
                total[k] += value * source[column, k]
        for k in range(len(total)):
            out[row, k] = scale * total[k]
