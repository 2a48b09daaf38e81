"""The profile module: who the agent is, what it is after, and the limits it works within."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ruleagent.core.settings import NOISY_BELOW
from ruleagent.rules.conditions import Condition, terms_in
from ruleagent.rules.judgement import Judgement
from ruleagent.rules.schema import NOISE_KINDS, Rule, factors_of, own_conditions
from ruleagent.rules.signals.catalogue import needs_losses
from ruleagent.rules.signals.terms import Signal, Term, columns_of, operands

_ACTIVITY = {Signal("user_pairs"), Signal("item_pairs")}
# Giving busy users or hard pairs less weight can pay, but is no reason to call much of a log noise.
_MOST_NOISY_BY_ACTIVITY, _MOST_NOISY_BY_LOSS = 0.02, 0.35


@dataclass(frozen=True)
class Profile:
    """The agent's task: the size of the log, the target, and the limits on rules. As text, it is a prompt."""

    users: int
    items: int
    pairs: int
    target: Condition | None
    # Holds for exactly the training pairs that miss the target.
    off_target: Condition | None
    ignored_columns: tuple[str, ...]
    max_drop: float
    max_rules: int
    loss_signals_only: bool = False
    removal_only: bool = False
    # Whether the model learns pair by pair, and so can be misled by those that it finds hard.
    gradient_model: bool = False
    # Whether it is ALS, which is the model that the learner fits numbers on.
    trains_als: bool = True
    # Signals that would only exploit how this log was split.
    barred_signals: tuple[str, ...] = ()

    def ignoring_columns(self, columns: tuple[str, ...]) -> "Profile":
        """A copy in which these columns are ignored too."""
        return replace(self, ignored_columns=(*self.ignored_columns, *columns))

    def why_term_is_barred(self, term: Term) -> str | None:
        """Why a rule may not use this term, or None if it may."""
        for column in columns_of(term):
            if column.name.casefold() in map(str.casefold, self.ignored_columns):
                return f"it uses the ignored column {column.name!r}"
        for signal in operands(term):
            if isinstance(signal, Signal) and signal.name in self.barred_signals:
                return f"{signal.name} would only exploit a split within users"
        return "only loss signals may be used" if self.loss_signals_only and not needs_losses(term) else None

    def allows(self, condition: Condition) -> bool:
        """Whether a rule may use every term of this condition."""
        return not any(map(self.why_term_is_barred, terms_in([condition])))

    def broken_limit(self, judgement: Judgement) -> str | None:
        """Which limit these rules break, such as that on their number or on the pairs removed, or None."""
        if len(judgement.paths) > self.max_rules:
            return f"it has {len(judgement.paths)} rules, and the limit is {self.max_rules}"
        if (dropped := (judgement.weights == 0).mean()) > self.max_drop:
            return f"it removes {dropped:.0%} of the pairs, and the limit is {self.max_drop:.0%}"
        if self.removal_only and any(any(factors_of(rule)) for rule in judgement.rules):
            return "only weight 0 may be used"
        for path, fires in zip(judgement.paths, judgement.fires, strict=True):
            rule, most = path[-1], _most_noisy_share(_terms_of(path))
            lowers = rule.weight is not None and rule.weight < NOISY_BELOW
            if lowers and rule.kind in (*NOISE_KINDS, "weak") and fires.mean() > most:
                return f"such signals may take at most {most:.0%} of the pairs below weight {NOISY_BELOW}"
        return next(filter(None, map(self.why_term_is_barred, _terms_of(judgement.rules))), None)

    def __str__(self) -> str:
        goal = "held-out pairs"
        if self.target is not None:
            # A language model reads this, and a target on an ignored column may hold an ID.
            goal += f" with {self.target}" if self.allows(self.target) else " that meet the owner's target"
        return (
            f"Audit {self.pairs:,} training pairs of {self.users:,} users and {self.items:,} items. "
            f"Find at most {self.max_rules} readable rules for the pairs that mislead the recommender, "
            f"so that it ranks {goal} higher. Rules may remove at most {self.max_drop:.0%} of the pairs."
        )


def _terms_of(rules: Iterable[Rule]) -> list[Term]:
    return terms_in(condition for rule in rules for condition in own_conditions(rule))


def _most_noisy_share(terms: list[Term]) -> float:
    """The largest share of the pairs that a rule on these terms may mark as noisy."""
    if not (others := set(terms) - _ACTIVITY):
        return _MOST_NOISY_BY_ACTIVITY
    return _MOST_NOISY_BY_LOSS if all(map(needs_losses, others)) else 1
