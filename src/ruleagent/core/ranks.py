"""Ranks within groups."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints


def rank_within(values: Floats, groups: Ints) -> Floats:
    """Mid-rank within the group, between 0 and 1. Equal values share a rank; a group of one has 0.5."""
    distinct, dense = np.unique(values, return_inverse=True)
    keys = groups.astype(np.int64) * len(distinct) + dense
    _, run, lengths = np.unique(keys, return_inverse=True, return_counts=True)
    sizes = np.bincount(groups)
    middles = (np.cumsum(lengths) - lengths / 2)[run]
    return np.asarray((middles - (np.cumsum(sizes) - sizes)[groups]) / sizes[groups])
