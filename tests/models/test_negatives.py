import numpy as np

from helpers import interactions
from ruleagent.models.sampling import draw_unseen, random_permutation


def test_negatives_are_uniform_over_unseen_items():
    data = interactions([(0, item) for item in (0, 2, 3, 6)] + [(1, item) for item in range(7)], 2, 7)
    drawn = draw_unseen(np.repeat(np.int32([0, 1]), 9000), data.offsets, data.items, 7, 5)
    np.testing.assert_allclose(
        np.bincount(drawn[:9000], minlength=7), [0, 3000, 0, 0, 3000, 3000, 0], rtol=0.06
    )
    assert set(drawn[9000:]) == {-1}
    assert sorted(random_permutation(50, 1)) == list(range(50)) != list(random_permutation(50, 1))
