import numpy as np

from helpers import log_of
from ruleagent.logs.events import Pairs
from ruleagent.logs.splits import Holdout


def test_held_out_pairs_that_cannot_be_scored_are_counted():
    train = Pairs(log_of({"user": ["a", "b", "b"], "item": ["x", "y", "z"]}).events())
    held = Pairs(log_of({"user": ["a", "a", "a", "b", "new"], "item": ["x", "y", "z", "new", "x"]}).events())
    holdout = Holdout.between(train, held, np.array([True, False, True, True, True]))
    assert holdout.left_out == {"unknown_user_or_item": 2, "already_in_training": 1, "off_target": 1}
    assert (holdout.relevant.users.tolist(), holdout.relevant.items.tolist()) == ([0], [2])
