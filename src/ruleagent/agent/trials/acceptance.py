"""What a change to the rules must show before it is kept. The same for every reasoner."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from ruleagent.agent.memory import Effect
from ruleagent.agent.profile import Profile
from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import generator
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.evaluation.paired import critical_z
from ruleagent.rules.conditions import Condition, comparisons, parts_of
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import Judgement, judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import NOISE_KINDS, Rule, conditions_in, factors_of, paths
from ruleagent.signals.catalogue import is_symptom, needs_losses
from ruleagent.signals.terms import Signal, Term

_SYMPTOM_DISCOUNT = 0.6
_NARROW_TO_BROAD = (0.05, 0.35)
# The share of NDCG@20 that each further rule must add to be worth reading.
_GAIN_PER_RULE = 0.005
_ACTIVITY = {Signal("user_pairs"), Signal("item_pairs")}
_MOST_NOISY_BY_ACTIVITY, _MOST_NOISY_BY_LOSS = 0.02, 0.35


class ChangeKind(Enum):
    """What a change does to the size of the rules. More text needs more proof."""

    GROWS = "grows"
    # More rules, but on signals that have already earned their place.
    REFINES = "refines"
    ADJUSTS = "adjusts"
    SHRINKS = "shrinks"
    LEARNED = "learned"


@dataclass(frozen=True)
class PassMark:
    """The least z-scores, in log-rank and in NDCG@20, and the least gain in the latter."""

    z: float
    ndcg_z: float
    ndcg_gain: float = -np.inf

    def shortfall(self, effect: Effect) -> str | None:
        if effect.z < self.z:
            return f"z = {effect.z:.2f} in log-rank, short of {self.z:.2f}"
        if effect.ndcg_z < self.ndcg_z:
            return f"NDCG@20 fell by {-effect.ndcg_gain:.4f}"
        if effect.ndcg_gain < self.ndcg_gain:
            return (
                f"NDCG@20 rose by {effect.ndcg_gain:.4f}, short of the {self.ndcg_gain:.4f} that it must earn"
            )
        return None


# Trials and half-finished confirmations only decide what deserves more training.
PROMISING = {
    ChangeKind.GROWS: PassMark(1.5, -1.0),
    ChangeKind.REFINES: PassMark(0.5, -1.0),
    ChangeKind.ADJUSTS: PassMark(1.0, -1.0),
    ChangeKind.SHRINKS: PassMark(-1.0, -1.5),
    # There is only one, and it is worth all four runs.
    ChangeKind.LEARNED: PassMark(-np.inf, -np.inf),
}
OVER_PLACEBO = {ChangeKind.GROWS: PassMark(2.5, -np.inf), ChangeKind.REFINES: PassMark(2.0, -np.inf)}
# The chance that luck alone confirms some change of a kind, shared among all of its trials; and a floor.
_LUCK = {ChangeKind.GROWS: (0.1, 3.0), ChangeKind.REFINES: (0.3, 2.0), ChangeKind.ADJUSTS: (0.5, 1.5)}


def confirming_mark(kind: ChangeKind, trials_of_kind: int, users: int) -> PassMark:
    """It rises with the number of tries, as the best of many is lucky."""
    if kind is ChangeKind.SHRINKS:
        return PassMark(-1.0, -1.0)
    if kind is ChangeKind.LEARNED:
        return PassMark(1.5, -1.0)
    chance, floor = _LUCK[kind]
    return PassMark(max(floor, critical_z(chance / trials_of_kind, users)), 0.0)


def least_ndcg_gain(proposed: Tree, in_force: Tree, ndcg: float) -> float:
    further_rules = len(list(paths(proposed))) - len(list(paths(in_force)))
    return _GAIN_PER_RULE * further_rules * ndcg if further_rules > 0 else -np.inf


def _terms(rules: Tree) -> list[Term]:
    return [comparison.term for condition in conditions_in(rules) for comparison in comparisons(condition)]


def kind_of(proposed: Tree, in_force: Tree) -> ChangeKind:
    new_size, old_size = (len(_terms(rules)) + len(list(paths(rules))) for rules in (proposed, in_force))
    if not set(_terms(proposed)) <= set(_terms(in_force)):
        return ChangeKind.GROWS
    if new_size > old_size:
        return ChangeKind.REFINES
    return ChangeKind.ADJUSTS if new_size == old_size else ChangeKind.SHRINKS


def preference(proposed: Tree, in_force: Tree, share_changed: float) -> float:
    """What a change's gain is multiplied by when changes compete.

    A broad rule, or one on a symptom such as loss, mops up part of several causes and then hides
    them. So narrow rules on causes go first, and the others must pay on what is left.
    """
    adds_symptom = any(map(is_symptom, set(_terms(proposed)) - set(_terms(in_force))))
    return (_SYMPTOM_DISCOUNT if adds_symptom else 1) / float(
        np.sqrt(np.clip(share_changed, *_NARROW_TO_BROAD))
    )


def assured_gain(effect: Effect, mark: PassMark) -> float:
    """The gain in log-rank, less as many standard errors as the pass mark asks for."""
    return effect.log_rank_gain * (1 - max(mark.z, -1) / effect.z) if effect.z else 0.0


def broken_limit(judgement: Judgement, rules: Tree, profile: Profile) -> str | None:
    """The limit that these rules break, if any."""
    if len(judgement.paths) > profile.max_rules:
        return f"it has {len(judgement.paths)} rules, and the limit is {profile.max_rules}"
    if (dropped := (judgement.weights == 0).mean()) > profile.max_drop:
        return f"it removes {dropped:.0%} of the pairs, and the limit is {profile.max_drop:.0%}"
    if profile.removal_only and any(any(factors_of(rule)) for rule in judgement.rules):
        return "only weight 0 may be used"
    for path, fires in zip(judgement.paths, judgement.fires, strict=True):
        weight, most = path[-1].weight, _most_noisy_share(path)
        if (
            path[-1].kind in NOISE_KINDS
            and weight is not None
            and weight < NOISY_BELOW
            and fires.mean() > most
        ):
            return f"such signals may take at most {most:.0%} of the pairs below weight {NOISY_BELOW}"
    return next(filter(None, map(profile.objection, _terms(rules))), None)


def _most_noisy_share(path: tuple[Rule, ...]) -> float:
    """Giving busy users or hard pairs less say can pay, but is no reason to call much of a log noise."""
    terms = set(_terms(tuple(rule.model_copy(update={"children": ()}) for rule in path))) - _ACTIVITY
    if not terms:
        return _MOST_NOISY_BY_ACTIVITY
    return _MOST_NOISY_BY_LOSS if all(map(needs_losses, terms)) else 1


def new_clauses(proposed: Tree, in_force: Tree) -> list[Condition]:
    new, known = (
        [clause for condition in conditions_in(rules) for clause in parts_of(condition, "and")]
        for rules in (proposed, in_force)
    )
    return [clause for clause in dict.fromkeys(new) if clause not in known]


def placebo(rules: Tree, reviews: Reviews, clause: Condition, key: int, matcher: PairMatcher) -> Floats:
    """The weights that the rules would give if one clause picked as many pairs, but at random.

    A meaningless clause can pay merely by lowering weights that were too high. It cannot beat this.
    """
    holds = matcher.mask(clause)
    judged = (judge(rules, matcher, {clause: np.full(len(holds), value)}) for value in (True, False))
    if_true, if_false = (reviews.over(each, matcher.signals.pairs).weights for each in judged)
    # Shuffled only among pairs for which the clause has the same consequence.
    shuffled = np.empty_like(holds)
    shuffled[np.lexsort((if_true, if_false))] = holds[
        np.lexsort((generator(key).random(len(holds)), if_true, if_false))
    ]
    return np.where(shuffled, if_true, if_false)
