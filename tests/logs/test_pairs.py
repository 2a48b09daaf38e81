import numpy as np
import pytest

from helpers import log_of
from ruleagent.core.arrays import stable_order
from ruleagent.logs.events import Pairs


@pytest.mark.parametrize("top", [1, 50, 2**62, 2**64])
def test_keys_of_any_width_are_ordered_stably(top):
    keys = np.random.default_rng(0).integers(top, size=40, dtype=np.uint64).repeat(3)[::-1]
    assert stable_order(keys).tolist() == np.argsort(keys, kind="stable").tolist()


@pytest.mark.parametrize("share", [0, 0.05, 0.7])
def test_pairs_that_are_cut_from_others_equal_pairs_made_anew(share):
    random = np.random.default_rng(0)
    users, items, hours = (random.integers(top, size=300) for top in (30, 8, 5))
    events = log_of({"user": users, "item": items, "timestamp": 1_700_000_000 + 3600 * hours}).events()
    whole, mask = Pairs(events), random.random(300) < share
    assert whole.order.tolist() == np.lexsort((events.times, whole.of_event)).tolist()
    cut, anew = whole.where(mask), Pairs(events.where(mask))
    for name in ("of_event", "order", "starts", "event_counts", "user_ids", "item_ids"):
        assert getattr(cut, name).tolist() == getattr(anew, name).tolist()
    assert cut.interactions.keys.tolist() == anew.interactions.keys.tolist()
