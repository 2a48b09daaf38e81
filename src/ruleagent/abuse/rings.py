"""Groups that act together on obscure items. Fans do too, so each group is judged whole."""

from dataclasses import dataclass

import numpy as np

from ruleagent.abuse.activity import Activity
from ruleagent.abuse.blocks import blocks_of
from ruleagent.abuse.detection import Detection
from ruleagent.abuse.norms import Norms
from ruleagent.abuse.signs import Block
from ruleagent.core.arrays import Ints

_LEAST_SURPRISE, _LEAST_EVIDENCE = 10, 6
_WORTH_SAYING = 1
_LEAST_FOR_A_HABIT = 10
_ITEMS_NAMED = 12


@dataclass(frozen=True, eq=False)
class _Group:
    members: Ints
    surprise: float
    # The evidence that a bundle also gives, and the rest.
    shape: float
    conduct: float
    reason: str


def detect(activity: Activity) -> Detection:
    norms = Norms(activity)
    blocks = (Block(norms, *each) for each in blocks_of(activity.by_user, activity.by_item))
    groups = list(filter(None, (_judged(block, activity) for block in blocks)))
    shapes = [group.shape for group in groups if group.conduct < _WORTH_SAYING]
    # Where things are sold in bundles, that shape is no evidence.
    habit = max(float(np.quantile(shapes, 0.75)), 0) if len(shapes) >= _LEAST_FOR_A_HABIT else 0

    def strength_of(group: _Group) -> float:
        evidence = group.conduct + group.shape - min(habit, max(group.shape, 0))
        return min(group.surprise / _LEAST_SURPRISE, evidence / _LEAST_EVIDENCE)

    strength, reasons, rings = np.zeros(activity.by_user.n_users), dict[int, str](), list[Ints]()
    for group in sorted(groups, key=strength_of, reverse=True):
        new = group.members[strength[group.members] < 1]
        # Otherwise it is another view of a stronger group.
        if 2 * len(new) > len(group.members):
            strength[new] = np.maximum(strength[new], strength_of(group))
            if strength_of(group) >= 1:
                reasons |= dict.fromkeys(new.tolist(), group.reason)
                rings.append(new)
    return Detection(strength, reasons, tuple(rings))


def _judged(block: Block, activity: Activity) -> _Group | None:
    if len(block.items) < 2 or (surprise := block.surprise()) <= 0:
        return None
    shape = (block.unrelated_items(), block.sharp_edge())
    conduct = (block.one_burst(), block.one_rating(), block.random_fillers())
    names = [activity.name_of(item) for item in block.items[:_ITEMS_NAMED].tolist()]
    more = f" and {len(block.items) - len(names)} more" * (len(block.items) > len(names))
    how_many = "all of" if block.density == 1 else f"on average {block.density:.0%} of"
    others = int(np.median(block.outside))
    words = [
        f"one of {len(block.members)} accounts with {how_many} these {len(block.items)} items: "
        f"{', '.join(names)}{more}",
        f"a typical one of the items has {others:,} other account{'s' * (others != 1)}",
        *(sign.words for sign in (*conduct, *shape) if sign.words and sign.evidence >= _WORTH_SAYING),
    ]
    of_shape, of_conduct = (sum(sign.evidence for sign in signs) for signs in (shape, conduct))
    return _Group(block.members, surprise, of_shape, of_conduct, "; ".join(words))
