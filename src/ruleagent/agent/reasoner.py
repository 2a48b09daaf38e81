"""The interface behind which the agent's choices are made."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ruleagent.agent.memory import Memory, Plan, Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.trials.screening import Screen
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.data.events import Pairs
from ruleagent.rules.editing import Tree
from ruleagent.rules.reviews import Review

Halt = Literal["call_budget", "endpoint_failed"]


class HaltError(Exception):
    """The reasoner cannot go on. The search ends with the best state seen."""

    def __init__(self, cause: Halt, detail: str = "") -> None:
        super().__init__(detail)
        self.cause = cause


@dataclass(frozen=True)
class ReasonerUsage:
    """What a reasoner spent, for the summary, and every exchange that it had."""

    totals: dict[str, Any] | None = None
    exchanges: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class ReasonerContext:
    """What a reasoner is told before the search begins."""

    settings: Settings
    # The log's counts and columns.
    facts: dict[str, Any]
    train_and_valid: Pairs
    training_pairs: int
    reporter: Reporter


class Proposer(Protocol):
    def propose(self, in_force: Tree, recipe_only: bool = False) -> list[Proposal]: ...


class Reasoner(Protocol):
    """A reasoner proposes; measurement decides. Nothing that it is shown comes from test rows."""

    name: str
    # Columns that it must not see. They are kept out of the rules, like ignored ones.
    withheld: tuple[str, ...]
    # Whether it reads loss history whatever the model.
    shown_losses: bool

    def plan(self, profile: Profile, memory: Memory) -> Plan:
        """Multi-path planning: a view from each memory, then the next action."""

    def propose(self, profile: Profile, memory: Memory, screen: Screen, learner: Proposer) -> list[Proposal]:
        """Rule reflection: changes to the rules in force that are worth a trial."""

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        """Confidence reflection: scores for single pairs, if it gives any."""

    def take_fallbacks(self) -> tuple[str, ...]:
        """Why the built-in reasoner has had to stand in, since this was last asked."""

    def usage(self) -> ReasonerUsage: ...
