"""DCF (He et al., 2024), for BPR: T-CE on a damped mean of recent losses, with the worst pairs relabelled."""

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.events import Interactions
from ruleagent.models.base import Embeddings, Triples
from ruleagent.models.denoisers.tce import TruncatedLoss, lowest_mask

# The epochs that a loss is averaged over, and the share of the dropped pairs that is relabelled.
_WINDOW, _RELABELLED_SHARE = 3, 0.05
# The width of the confidence bound on a loss, which shrinks to 0 over so many epochs.
_CAUTION, _CAUTIOUS_EPOCHS = 1e-4, 10


class DoubleCorrection(TruncatedLoss):
    """DCF: drops the pairs with the highest recent mean loss, and relabels the very worst as negatives."""

    def __init__(self, data: Interactions, strength: float, key: int) -> None:
        super().__init__(data, strength, key)
        # By pair, where the authors' code goes by place in a stream that it reshuffles.
        self._recent = np.zeros((len(data), _WINDOW), np.float32)
        self._times_trusted = np.ones(len(data), np.float32)

    def choose_triples(self, model: Embeddings, pairs: Ints, negatives: Ints, key: int) -> Triples:
        losses, count = self._loss_lower_bound(model, pairs), self.count_kept(len(pairs))
        trusted = lowest_mask(losses, max(int((1 - _RELABELLED_SHARE * self.drop_rate) * len(pairs)), count))
        self._times_trusted[pairs[trusted]] += 1
        used = np.flatnonzero(lowest_mask(losses, count) | ~trusted)
        kept = self.triples_of(pairs[used], negatives[used], len(pairs) / len(used))
        # A score has no zero in BPR, so to relabel a pair is to rank its item below the negative.
        return kept._replace(
            positives=np.where(trusted[used], kept.positives, kept.negatives),
            negatives=np.where(trusted[used], kept.negatives, kept.positives),
        )

    def _loss_lower_bound(self, model: Embeddings, pairs: Ints) -> Floats:
        """A lower bound on each pair's mean loss, which gives one that was seldom trusted another chance."""
        losses, epoch = self.losses(model, pairs), self.epoch
        self._recent[pairs, epoch % _WINDOW] = np.log1p(losses + losses**2 / 2)
        mean = self._recent[pairs].sum(axis=1) / min(epoch, _WINDOW)
        caution = _CAUTION * max(_CAUTIOUS_EPOCHS - epoch, 0) / (_CAUTIOUS_EPOCHS - 1)
        bound = caution * (epoch + caution * np.log(2 * epoch) / epoch**2)
        return np.asarray(np.maximum(mean - bound / (self._times_trusted[pairs] + 1 - caution), 0))
