"""T-CE (Wang et al., 2021), for BPR: each batch drops its highest losses, more of them as time goes on."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.models.base import Denoiser, Embeddings, Triples
from ruleagent.models.bpr import bpr_loss, scores

# The original counts steps, and on a small log would never leave the start of its ramp.
_RAMP_EPOCHS = 10


def lowest_mask(values: Floats, count: int) -> Mask:
    """A mask of exactly the `count` lowest values. Ties go to the first."""
    edge = np.partition(values, count - 1)[count - 1]
    chosen = np.asarray(values < edge)
    chosen[np.flatnonzero(values == edge)[: count - chosen.sum()]] = True
    return chosen


class TruncatedLoss(Denoiser):
    """T-CE: drops each batch's pairs of highest loss."""

    # The drop rate, once it has ramped up.
    strengths = (0.02, 0.05, 0.1, 0.2, 0.4)

    @property
    def drop_rate(self) -> float:
        return self.strength * min((self.epoch - 1) / _RAMP_EPOCHS, 1)

    def choose_triples(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> Triples:
        count = self.count_kept(len(pairs))
        kept = lowest_mask(self.losses(model, pairs), count)
        return self.triples_of(pairs[kept], negatives[kept], len(pairs) / count)

    def losses(self, model: Embeddings, pairs: Ints) -> Floats:
        """Each pair's own cross-entropy. By BPR loss, it would drop the hard negatives that teach most."""
        return bpr_loss(scores(model.users, model.items, self.data.users[pairs], self.data.items[pairs]))

    def count_kept(self, batch: int) -> int:
        return max(int((1 - self.drop_rate) * batch), 1)
