import numpy as np
import pytest

from ruleagent.models.products import multiply, packed


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 16, 1), (6, 64, 64), (13, 32, 131), (25, 256, 1100)]
)
def test_the_product_is_numpys_and_stays_within_its_array(rows, depth, columns):
    random = np.random.default_rng(0)
    left, right = (random.standard_normal((count, depth), np.float32) for count in (rows, columns))
    guarded = np.full(rows * columns + 512, 7, np.float32)
    out = guarded[: rows * columns].reshape(rows, columns)
    multiply(left, packed(right), out)
    np.testing.assert_allclose(out, left @ right.T, atol=1e-4)
    assert (guarded[rows * columns :] == 7).all()
    alone = np.empty((1, columns), np.float32)
    multiply(left[-1:], packed(right), alone)
    assert np.array_equal(alone[0], out[-1])


@pytest.mark.parametrize("depth", [32, 64, 512])
def test_a_square_matrix_multiplies_in_place(depth):
    random = np.random.default_rng(0)
    table, matrix = (random.standard_normal((count, depth), np.float32) for count in (20, depth))
    expected = table @ matrix.T
    multiply(table, packed(matrix), table)
    np.testing.assert_allclose(table, expected, atol=1e-3)
