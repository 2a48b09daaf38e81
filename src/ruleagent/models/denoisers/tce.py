"""T-CE (Wang et al., 2021), for BPR: each batch drops its highest losses, more of them as time goes on."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.models.base import Embeddings, TrainingStep
from ruleagent.models.bpr import bpr_loss, scores
from ruleagent.models.denoisers.base import Denoiser

# The original counts steps, and on a small log would never leave the start of its ramp.
_RAMP_EPOCHS = 10


def lowest(values: Floats, count: int) -> Mask:
    """Exactly `count` of them. Of equals, the first."""
    edge = np.partition(values, count - 1)[count - 1]
    chosen = np.asarray(values < edge)
    chosen[np.flatnonzero(values == edge)[: count - chosen.sum()]] = True
    return chosen


class TruncatedLoss(Denoiser):
    # The drop rate, once it has ramped up.
    strengths = (0.02, 0.05, 0.1, 0.2, 0.4)

    @property
    def drop_rate(self) -> float:
        return self.strength * min((self.epoch - 1) / _RAMP_EPOCHS, 1)

    def training_step(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> TrainingStep:
        count = self.count_kept(len(pairs))
        kept = lowest(self.losses(model, pairs), count)
        return self.plain(pairs[kept], negatives[kept], len(pairs) / count)

    def losses(self, model: Embeddings, pairs: Ints) -> Floats:
        """Each pair's own cross-entropy. By BPR loss, it would drop the hard negatives that teach most."""
        return bpr_loss(scores(model.users, model.items, self.data.users[pairs], self.data.items[pairs]))

    def count_kept(self, batch: int) -> int:
        return max(int((1 - self.drop_rate) * batch), 1)
