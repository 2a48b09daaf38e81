"""PLD (Zhang et al., 2025): of a few of a user's items, train on one, the likelier the lower its loss."""

import numpy as np

from ruleagent.core.arrays import Ints
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.models.base import Denoiser, Embeddings, Triples
from ruleagent.models.bpr import bpr_loss, margins
from ruleagent.models.sampling import draw_unseen

# The items of a user that each draw chooses among.
_CANDIDATES = 5


class PersonalLosses(Denoiser):
    """PLD: resamples each user's items, favouring those of low loss."""

    # The temperature.
    strengths = (0.03, 0.1, 0.3, 1, 10)
    warm_up = 5

    def choose_triples(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> Triples:
        """Draws users uniformly, and for each an item of low loss. Of the batch it keeps only the size."""
        if self.epoch <= self.warm_up:
            return self.triples_of(pairs, negatives)
        data, random = self.data, generator(key, "pld")
        users = np.sort(random.integers(0, data.n_users, len(pairs), np.int32))
        others = draw_unseen(users, data.offsets, data.items, data.n_items, stream_key(key, "pld"))
        order = random.permutation(np.flatnonzero((others >= 0) & (np.diff(data.offsets)[users] > 0)))
        users, others = users[order], others[order]
        starts, ends = data.offsets[users, None], data.offsets[users + 1, None]
        pool = starts + (random.random((len(users), _CANDIDATES)) * (ends - starts)).astype(np.int64)
        triples = (np.repeat(users, _CANDIDATES), data.items[pool.ravel()], np.repeat(others, _CANDIDATES))
        losses = bpr_loss(margins(model.users, model.items, *triples)).reshape(pool.shape)
        # The Gumbel trick: a draw from softmax(-loss / temperature).
        waits = np.log(random.standard_exponential(pool.shape, np.float32) + np.float32(1e-30))
        chosen = (waits + losses / self.strength).argmin(axis=1)
        return self.triples_of(pool[np.arange(len(pool)), chosen], others)
