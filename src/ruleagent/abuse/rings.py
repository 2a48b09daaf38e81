"""Groups that act together on obscure items. Fans do too, so each group is judged whole."""

from dataclasses import dataclass

import numpy as np

from ruleagent.abuse import signs
from ruleagent.abuse.activity import Activity
from ruleagent.abuse.blocks import LEAST_MEMBERS, blocks_of
from ruleagent.abuse.detection import Detection
from ruleagent.abuse.group import Group
from ruleagent.abuse.norms import Norms
from ruleagent.core.arrays import Floats, Ints

_LEAST_SURPRISE, _LEAST_EVIDENCE = 10, 6
_WORTH_SAYING = 1
# How many such groups make a habit, and the share of them that it covers.
_BUNDLES, _COHORTS = (10, 0.75), (5, 0.95)
_ITEMS_NAMED = 12


@dataclass(frozen=True, eq=False)
class _Case:
    members: Ints
    surprise: float
    # The evidence: what a bundle also gives, what a cohort also gives, and that of ratings.
    shape: float
    conduct: float
    rating: float
    # Whether most of its items have no other account.
    exclusive: bool
    reason: str


def detect(activity: Activity) -> Detection:
    norms = Norms(activity)
    groups = (Group(activity, *block) for block in blocks_of(activity.by_user, activity.by_item))
    cases = list(filter(None, (_case_against(group, norms) for group in groups)))
    evidence, surprise = _beyond_habit(cases), np.array([case.surprise for case in cases])
    # Strong signs make up for a group that chance could nearly explain.
    surprise = surprise + (evidence - _LEAST_EVIDENCE).clip(0) / 2
    strengths = np.minimum(surprise / _LEAST_SURPRISE, evidence / _LEAST_EVIDENCE)
    strength, reasons, rings = np.zeros(activity.by_user.n_users), dict[int, str](), list[Ints]()
    for place in np.argsort(-strengths, kind="stable"):
        members = cases[place].members
        new = members[strength[members] < 1]
        # Otherwise it is another view of a stronger group.
        if 2 * len(new) > len(members):
            strength[new] = np.maximum(strength[new], strengths[place])
            if strengths[place] >= 1:
                reasons |= dict.fromkeys(new.tolist(), cases[place].reason)
                rings.append(new)
    return Detection(strength, reasons, tuple(rings))


def _beyond_habit(cases: list[_Case]) -> Floats:
    """Where things come in bundles, or cohorts have items of their own, that much is no evidence."""
    shape, conduct, rating = (
        np.array([(each.shape, each.conduct, each.rating) for each in cases]).reshape(-1, 3).T
    )
    bundles, cohorts = conduct + rating < _WORTH_SAYING, np.array([case.exclusive for case in cases], bool)

    def habit(values: Floats, least: int, share: float) -> float:
        return max(float(np.quantile(values, share)), 0) if len(values) >= least else 0

    own = shape + conduct
    of_bundles = shape.clip(0, habit(shape[bundles], *_BUNDLES))
    of_cohorts = cohorts * own.clip(0, habit(own[cohorts], *_COHORTS))
    return np.asarray(own + rating - np.maximum(of_bundles, of_cohorts))


def _case_against(group: Group, norms: Norms) -> _Case | None:
    if len(group.members) < LEAST_MEMBERS or (surprise := group.surprise()) <= 0:
        return None
    unrelated, edge, rating = (
        signs.unrelated_items(group),
        signs.sharp_edge(group),
        signs.one_rating(group, norms),
    )
    burst, fillers = signs.one_burst(group, norms), signs.random_fillers(group, norms)
    told = (sign.words for sign in (burst, rating, fillers, unrelated) if sign.evidence >= _WORTH_SAYING)
    return _Case(
        group.members,
        surprise,
        shape=unrelated.evidence + edge.evidence,
        conduct=burst.evidence + fillers.evidence,
        rating=rating.evidence,
        exclusive=bool(np.median(group.outside) == 0),
        reason="; ".join((_described(group), *told)),
    )


def _described(group: Group) -> str:
    names = [group.activity.name_of(item) for item in group.items[:_ITEMS_NAMED].tolist()]
    more = f" and {len(group.items) - len(names)} more" * (len(group.items) > len(names))
    share, others = len(group.cells) / group.size, int(np.median(group.outside))
    return (
        f"one of {len(group.members)} accounts with {'all' if share == 1 else f'on average {share:.0%}'} of "
        f"these {len(group.items)} items: {', '.join(names)}{more}; "
        f"a typical one of the items has {others:,} other account{'s' * (others != 1)}"
    )
