"""The profile module: who the agent is, what it is after, and the limits it works within."""

from dataclasses import dataclass

from ruleagent.rules.conditions import Condition


@dataclass(frozen=True)
class Profile:
    users: int
    items: int
    pairs: int
    target: Condition | None
    # Holds for exactly the training pairs that miss the target. None if the rules may not use it.
    off_target: Condition | None
    ignored_columns: tuple[str, ...]
    max_drop: float
    max_rules: int

    def __str__(self) -> str:
        goal = "held-out pairs" if self.target is None else f"held-out pairs with {self.target}"
        return (
            f"Audit {self.pairs:,} training pairs of {self.users:,} users and {self.items:,} items. "
            f"Find at most {self.max_rules} readable rules for the pairs that mislead the recommender, "
            f"so that it ranks {goal} higher. Rules may remove at most {self.max_drop:.0%} of the pairs."
        )
