"""The profile module: who the agent is, what it is after, and the limits it works within."""

from dataclasses import dataclass, replace

from ruleagent.rules.conditions import Condition, comparisons
from ruleagent.signals.catalogue import needs_losses
from ruleagent.signals.terms import Term, columns_of


@dataclass(frozen=True)
class Profile:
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

    def without(self, columns: tuple[str, ...]) -> "Profile":
        return replace(self, ignored_columns=(*self.ignored_columns, *columns))

    def objection(self, term: Term) -> str | None:
        """Why a rule may not use this term, if it may not."""
        for column in columns_of(term):
            if column.name in self.ignored_columns:
                return f"it uses the ignored column {column.name!r}"
        return "only loss signals may be used" if self.loss_signals_only and not needs_losses(term) else None

    def allows(self, condition: Condition) -> bool:
        return not any(self.objection(comparison.term) for comparison in comparisons(condition))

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
