"""T-CE (Wang et al., 2021), for BPR: each batch drops its highest losses, more of them as time goes on."""

import numpy as np

from ruleagent.arrays import Ints
from ruleagent.denoisers.base import Denoiser
from ruleagent.models.base import Embeddings, Lesson

# The original counts steps, and on a small log would never leave the start of its ramp.
_RAMP_EPOCHS = 10


class TruncatedLoss(Denoiser):
    # The drop rate, once it has ramped up.
    ladder = (0.02, 0.05, 0.1, 0.2, 0.4)

    @property
    def drop_rate(self) -> float:
        return self.strength * min((self.epoch - 1) / _RAMP_EPOCHS, 1)

    def lesson(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> Lesson:
        ranked = np.argsort(self.losses(model, pairs, negatives), kind="stable")
        kept = np.sort(ranked[: self.count_kept(len(pairs))])
        return self.plain(pairs[kept], negatives[kept], len(pairs) / len(kept))

    def count_kept(self, batch: int) -> int:
        return max(int((1 - self.drop_rate) * batch), 1)
