"""What a change to the rules must show before it is kept. The same for every reasoner."""

from collections.abc import Iterator
from enum import Enum

import numpy as np

from ruleagent.agent.memory import Effect
from ruleagent.agent.profile import Profile
from ruleagent.arrays import Floats
from ruleagent.evaluation.paired import critical_z
from ruleagent.rules.conditions import Condition, comparisons, parts_of
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import Judgement, judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import condition_of, conditions_in, paths
from ruleagent.runtime import generator
from ruleagent.signals.terms import Term, column_of

# The chance that luck alone gets some change of a kind through its trial, shared among all such trials.
_LUCK_FOR_GROWTH = 0.1
_LEAST_Z_FOR_GROWTH = 3.0


class Kind(Enum):
    """What a change does to the size of the rules. More text needs more proof."""

    GROWS = "grows"
    ADJUSTS = "adjusts"
    SHRINKS = "shrinks"


CONFIRMING_Z = {Kind.GROWS: 2.0, Kind.ADJUSTS: 1.5, Kind.SHRINKS: -1.0}


def _terms(rules: Tree) -> list[Term]:
    return [comparison.term for condition in conditions_in(rules) for comparison in comparisons(condition)]


def kind_of(proposed: Tree, in_force: Tree) -> Kind:
    new_size, old_size = (len(_terms(rules)) + len(list(paths(rules))) for rules in (proposed, in_force))
    if new_size > old_size or not set(_terms(proposed)) <= set(_terms(in_force)):
        return Kind.GROWS
    return Kind.ADJUSTS if new_size == old_size else Kind.SHRINKS


def trial_z(kind: Kind, trials_of_kind: int, users: int) -> float:
    """The z-score that a trial must reach. It rises with the number of tries, as the best of many is lucky."""
    if kind is Kind.SHRINKS:
        return CONFIRMING_Z[kind]
    if kind is Kind.ADJUSTS:
        return max(CONFIRMING_Z[kind], critical_z(1 / (trials_of_kind + 1), users))
    return max(_LEAST_Z_FOR_GROWTH, critical_z(_LUCK_FOR_GROWTH / trials_of_kind, users))


def shortfall(effect: Effect, kind: Kind, least_z: float) -> str | None:
    """Why an effect is not enough, if it is not."""
    if effect.z < least_z:
        return f"z = {effect.z:.1f} in log-rank, short of {least_z:.1f}"
    if effect.ndcg_z < (CONFIRMING_Z[kind] if kind is Kind.SHRINKS else 0):
        return f"NDCG@20 fell by {-effect.ndcg_gain:.4f}"
    return None


def merit(effect: Effect, least_z: float) -> float:
    """The gain that is left once luck is allowed for."""
    return effect.log_rank_gain * (1 - least_z / effect.z) if effect.z else 0.0


def breach(judgement: Judgement, rules: Tree, profile: Profile) -> str | None:
    """The limit that these rules break, if any."""
    if len(judgement.paths) > profile.max_rules:
        return f"it has {len(judgement.paths)} rules, and the limit is {profile.max_rules}"
    if (dropped := (judgement.weights == 0).mean()) > profile.max_drop:
        return f"it removes {dropped:.0%} of the pairs, and the limit is {profile.max_drop:.0%}"
    for column in filter(None, map(column_of, _terms(rules))):
        if column.name in profile.ignored_columns:
            return f"it uses the ignored column {column.name!r}"
    return None


def new_clauses(proposed: Tree, in_force: Tree) -> list[tuple[str, Condition]]:
    """Each clause that the rules in force lack, with the id of its rule."""
    known = {clause for condition in conditions_in(in_force) for clause in parts_of(condition, "and")}
    return [
        (rule.id, clause)
        for *_, rule in paths(proposed)
        if (condition := condition_of(rule))
        for clause in parts_of(condition, "and")
        if clause not in known
    ]


def placebos(rules: Tree, clause: tuple[str, Condition], matcher: PairMatcher, key: int) -> Iterator[Floats]:
    """The weights that the rules would give if one clause picked as many pairs, but at random.

    A meaningless clause can pay merely by lowering weights that were too high. It cannot beat these.
    """
    holds = matcher.mask(clause[1])
    if_true, if_false = (
        judge(rules, matcher, {clause: np.full(len(holds), value)}).weights for value in (True, False)
    )
    # Shuffled only among pairs for which the clause has the same consequence.
    in_groups = np.lexsort((if_true, if_false))
    random = generator(key)
    while True:
        shuffled = np.empty_like(holds)
        shuffled[in_groups] = holds[np.lexsort((random.random(len(holds)), if_true, if_false))]
        yield np.where(shuffled, if_true, if_false)
