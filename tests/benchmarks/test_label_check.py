"""The check of labels: which rows it asks about, and how it marks a reply."""

import numpy as np
from labels import right_rows, spread_pairs


def test_a_row_is_right_only_if_it_is_close_and_on_the_right_side_of_1():
    key = {number: {"factors": [1, 0.95, 0.5]} for number in "12345"}
    reply = "1: 1, 0.9, 0.6\n2: 0.95, 1, .5\n3: 1, 0.95, 0.3\n4: 1, 0.95\n"
    assert right_rows(reply, key) == {"1": 3, "2": 1, "3": 2, "4": 0, "5": 0}


def test_the_rows_take_in_a_rare_factor():
    factors = np.append(np.ones(1000), [0.2] * 5)
    pairs = spread_pairs(factors, np.random.default_rng(0))
    assert len(set(pairs)) == 10 and 2 <= (factors[pairs] < 1).sum() <= 3
