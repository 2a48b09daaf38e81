"""The signal `fit`: how well the rest of a log predicts each of its pairs."""

from collections.abc import Callable

import numpy as np

from ruleagent.core.arrays import Floats, Mask, rank_within
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.core.resources import Workers
from ruleagent.logs.events import Interactions
from ruleagent.models.als import Als

# Each model sees five sixths of the pairs.
_FOLDS = 6
# A small model holds only broad tastes. Nothing is tuned, so that any log gives `fit` the same meaning.
_DIMENSION, _CONFIDENCE, _PENALTY, _SWEEPS = 32, 4.0, 30.0, 4
# A smaller log has a smaller penalty, or nothing would be learned.
_PAIRS_FOR_FULL_PENALTY = 100_000
# A user with this many pairs is judged as much against the whole log as against their own.
_FEW_PAIRS = 40
_PAIRS_AT_ONCE = 2**18


def small_als(data: Interactions, key: int) -> Callable[[Mask], Als]:
    """A function that trains a small, untuned ALS on some of these pairs, from one random start."""
    penalty = _PENALTY * min(len(data) / _PAIRS_FOR_FULL_PENALTY, 1) ** 0.5
    untrained = Als.untrained(data, _DIMENSION, key)
    return lambda pairs: untrained.train(np.float32(_CONFIDENCE) * pairs, penalty, _SWEEPS)


def held_out_fit(data: Interactions, seed: int, workers: Workers) -> Floats:
    """Each pair's score under an ALS that was trained without it, as a rank from 0 to 1 among its user's."""
    part = (generator(seed, "fit").permutation(len(data)) % _FOLDS).astype(np.int8)
    train, scores = small_als(data, stream_key(seed, "fit")), np.empty(len(data), np.float32)

    def score(fold: int) -> None:
        model = train(part != fold)
        held = np.flatnonzero(part == fold)
        for some in np.split(held, range(_PAIRS_AT_ONCE, len(held), _PAIRS_AT_ONCE)):
            scores[some] = np.einsum("pf,pf->p", model.users[data.users[some]], model.items[data.items[some]])

    workers.for_kernels().map(score, range(_FOLDS))
    sizes, fit = np.diff(data.offsets), _FEW_PAIRS * rank_within(scores, np.zeros(len(data), np.int8))
    # In blocks of whole users, as ranking takes several times the memory of its values.
    ends = data.offsets[data.users[::_PAIRS_AT_ONCE]].tolist()
    for some in map(slice, ends, [*ends[1:], len(data)]):
        users = data.users[some]
        among_own = rank_within(scores[some], users - users[:1])
        fit[some] = (sizes[users] * among_own + fit[some]) / (sizes[users] + _FEW_PAIRS)
    return fit
