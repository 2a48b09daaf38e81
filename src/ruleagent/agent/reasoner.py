"""The interface behind which the agent's choices are made."""

from dataclasses import dataclass
from typing import Any, Protocol

from ruleagent.agent.memory import Halt, Memory, Plan, Proposal, ReasonerUsage
from ruleagent.agent.planning import plan_by_priority
from ruleagent.agent.profile import Profile
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.learning.learner import Learner
from ruleagent.logs.events import Pairs
from ruleagent.rules.reviews import Review


class HaltError(Exception):
    """The reasoner cannot go on. The search ends with the best state seen."""

    def __init__(self, cause: Halt, detail: str = "") -> None:
        super().__init__(detail)
        self.cause = cause


@dataclass(frozen=True)
class ReasonerContext:
    """The settings and the log, as a reasoner is given them before the search begins."""

    settings: Settings
    # The log's counts and columns.
    facts: dict[str, Any]
    train_and_valid: Pairs
    training_pairs: int
    reporter: Reporter


class Reasoner(Protocol):
    """Makes the agent's choices. It only proposes, as the gate decides, and it is shown no test rows."""

    name: str
    # Whether it reads loss history whatever the model.
    shown_losses: bool = False
    # Whether it keeps to what an expert would try, for the verdict's recipe arm.
    recipe_only: bool = False

    def plan(self, profile: Profile, memory: Memory) -> Plan | None:
        """Multi-path planning: a view from each memory, then the next action. None ends the search."""
        return plan_by_priority(memory)

    def propose(self, profile: Profile, memory: Memory, learner: Learner) -> list[Proposal] | None:
        """Rule reflection: changes to the rules in force that are worth a trial. None if no idea is left."""

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        """Confidence reflection: scores for single pairs, if it gives any."""
        return []

    def usage(self) -> ReasonerUsage:
        """A language model's calls so far."""
        return ReasonerUsage()
