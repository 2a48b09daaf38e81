"""The gate: what a change to the rules must show before it is kept, whoever proposes it."""

from dataclasses import dataclass
from enum import StrEnum

from ruleagent.backtest.statistics import critical_z
from ruleagent.rules.editing import Tree
from ruleagent.rules.schema import count_rules, terms_read


class ChangeKind(StrEnum):
    """The kinds of change to the rules. The gate asks more evidence of some than of others."""

    # From the learner. Each new signal has passed a permutation test, and its numbers are cross-fitted.
    LEARNED = "learned"
    # Another strength for a rule in force, or one of the few rules that any expert would try.
    ADJUSTMENT = "adjustment"
    # Any other rule, such as a language model's.
    NEW_RULE = "new rule"
    # Fewer rules, or a narrower one.
    SIMPLIFICATION = "simplification"


@dataclass(frozen=True)
class Effect:
    """How a change moves the validation metrics, paired by user. Positive is better throughout."""

    # As a share of the log-rank of the rules in force, which moves about as NDCG@20 does.
    log_rank_gain: float
    # In standard errors: over users, or between the folds if they disagree more.
    z: float
    ndcg_gain: float
    ndcg_z: float
    users: int


# For each kind: the least z, and the alpha that caps the chance of a false accept over all its tries.
_THRESHOLDS = {
    ChangeKind.LEARNED: (0.5, None),
    ChangeKind.ADJUSTMENT: (1.5, None),
    ChangeKind.NEW_RULE: (2.0, 0.1),
    ChangeKind.SIMPLIFICATION: (-1.0, None),
}
# A rule that moves the log-rank by less than this share is not worth reading, however sure its effect.
_LEAST_GAIN = 0.002
# Few users can leave even a large loss in doubt, and no simplification is worth this one.
_MOST_LOSS = 0.01
# NDCG@20 is noisier than the log-rank, so it can only veto, by falling this many standard errors.
_NDCG_VETO_Z = -2.0
# A change that loses this much, this surely, on the first folds is not trained on the others.
_HOPELESS_LOSS, _HOPELESS_Z = 0.005, -2.0


def is_hopeless(effect: Effect) -> bool:
    """Whether a change does such clear harm on some folds that the others need not be tried.

    The gate refuses any kind of change that has such an effect.
    """
    return effect.log_rank_gain < -_HOPELESS_LOSS and effect.z < _HOPELESS_Z


def kind_of(proposed: Tree, in_force: Tree) -> ChangeKind:
    """Classifies a change: a simplification if the rules get shorter and use no new term, else a new rule."""
    new, old = terms_read(proposed), terms_read(in_force)
    shorter = len(new) + count_rules(proposed) < len(old) + count_rules(in_force)
    return ChangeKind.SIMPLIFICATION if shorter and set(new) <= set(old) else ChangeKind.NEW_RULE


def pass_mark(kind: ChangeKind, tries: int, users: int) -> float:
    """The z that the nth try of this kind must reach. Alpha spending gives it alpha / (n * (n + 1))."""
    least, alpha = _THRESHOLDS[kind]
    return least if alpha is None else max(least, critical_z(alpha / (tries * (tries + 1)), users))


def gate(kind: ChangeKind, tries: int, effect: Effect | None) -> str | None:
    """Why a change is refused, or None if it passes. `tries` counts the changes of its kind, itself too."""
    if effect is None:
        return "training diverged"
    mark, gain = pass_mark(kind, tries, effect.users), effect.log_rank_gain
    if effect.ndcg_z < _NDCG_VETO_Z:
        return f"NDCG@20 fell by {-effect.ndcg_gain:.4f}"
    if kind is ChangeKind.SIMPLIFICATION:
        harms = gain < -_MOST_LOSS or (effect.z < mark and gain < -_LEAST_GAIN)
        return f"it has a measurable loss: {gain:+.1%} in log-rank, at z = {effect.z:.2f}" if harms else None
    if effect.z < mark:
        enough = f", which takes a gain of about {gain * mark / effect.z:.1%}" if effect.z >= 0.5 else ""
        return f"it gained {gain:+.1%} in log-rank at z = {effect.z:.2f}, short of {mark:.2f}{enough}"
    if gain < _LEAST_GAIN:
        return f"it gained {gain:.2%} in log-rank, short of the {_LEAST_GAIN:.1%} that a change must earn"
    return None
