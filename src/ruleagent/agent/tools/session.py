"""What the tools work on. A run provides it, and hands over no test row."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import pyarrow as pa

from ruleagent.agent.actions import Actions
from ruleagent.agent.memory import ActionMemory, Stop
from ruleagent.backtest.verdict import DropEffect
from ruleagent.core.arrays import Ints
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Pairs
from ruleagent.rules.schema import DropRule

Result = dict[str, Any]
# A model's drop rules may take at most this share of the rows, all together.
MOST_DROPPED = 0.05


@dataclass(frozen=True)
class DropTrial:
    """What a model's drop rules would do to the training rows."""

    # Of all the training rows.
    share: float
    # None if the share is too large for the effect to matter.
    effect: DropEffect | None


class Session(Protocol):
    """One search on one log, whose drop rules a model may add to."""

    settings: Settings
    reporter: Reporter
    # The training rows that the run's own drop rules leave.
    training: Pairs
    # The audit's findings on the rows before the test, each as plain data with its `label` and `dropped`.
    findings: list[Result]
    # The model's own.
    drop_rules: tuple[DropRule, ...]
    history: ActionMemory
    questions: list[str]
    # On the monotonic clock.
    deadline: float

    @property
    def is_learned(self) -> bool:
        """Whether the loop has run on the rows that the drop rules now leave."""

    def agent(self) -> Actions:
        """The agent at the end of its loop, which runs first if it has not yet."""

    def baseline_scores(self) -> dict[str, float]:
        """The validation NDCG@20 of the plain model, and of the recipe."""

    def titles_of(self, items: pa.Array) -> pa.Array | None:
        """The titles of these item IDs, if the items have any."""

    def dropped_by(self, rules: tuple[DropRule, ...]) -> Ints:
        """For each row of `training`, the place of the first of these rules that takes it, or -1."""

    def try_drop_rules(self, rules: tuple[DropRule, ...]) -> DropTrial:
        """Measures these in place of the model's drop rules, and keeps nothing."""

    def set_drop_rules(self, rules: tuple[DropRule, ...]) -> None:
        """Makes these the model's drop rules. The weights are learned again when they are next needed."""


@runtime_checkable
class ToolUser(Protocol):
    """A reasoner that leads the search through the tools."""

    def lead(self, session: Session) -> Stop | None:
        """Returns why it stopped, or None if it has left the search to the loop."""
