import numpy as np
import pytest
from scipy.sparse import csr_array

from ruleagent.core.errors import DivergedError
from ruleagent.core.resources import Workers
from ruleagent.models import gram_inverse
from ruleagent.models.gram_inverse import inverse_of_gram

ROWS = 600
RANDOM = np.random.default_rng(0)
# Some rows are far fuller than others, and some are empty.
DENSE = (RANDOM.random((ROWS, 900)) < 0.1 * RANDOM.random((ROWS, 1)) ** 8) * RANDOM.uniform(
    0.2, 2, (ROWS, 900)
)
MATRIX = csr_array(DENSE, dtype=np.float32)


@pytest.mark.parametrize(
    ("most_steps", "penalty", "eliminates"),
    [(0, 3, True), (100, 3, False), (100, 30_000, False), (3, 3, True)],
    ids=["elimination", "gradients", "nearly diagonal", "gradients that give up"],
)
def test_either_way_gives_the_inverse_in_the_same_bytes_on_any_threads(
    monkeypatch, most_steps, penalty, eliminates
):
    eliminated, eliminate = [], gram_inverse._eliminate
    monkeypatch.setattr(gram_inverse, "_eliminate", lambda *given: eliminated.append(eliminate(*given)))
    monkeypatch.setattr(gram_inverse, "_COST_OF_PAIR", 0)
    monkeypatch.setattr(gram_inverse, "_COST_OF_ROW", int(ROWS / (most_steps + 0.5)))
    one, three = (Workers(threads).run(inverse_of_gram, MATRIX, penalty) for threads in (1, 3))
    assert bool(eliminated) is eliminates
    assert one.tobytes() == three.tobytes()
    expected = np.linalg.inv(DENSE @ DENSE.T + penalty * np.eye(ROWS))
    np.testing.assert_allclose(one.diagonal(), expected.diagonal(), rtol=1e-4)
    # Scores come from the other entries, which may be far smaller.
    apart = ~np.eye(ROWS, dtype=bool)
    np.testing.assert_allclose(one[apart], expected[apart], atol=3e-4 * np.abs(expected[apart]).max())


def test_a_singular_matrix_is_refused():
    with pytest.raises(DivergedError, match="regularisation is too low"):
        inverse_of_gram(csr_array(np.ones((5, 4), np.float32)), 0)
