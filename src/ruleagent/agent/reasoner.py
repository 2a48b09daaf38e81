"""The interface behind which the agent's choices are made."""

from typing import Protocol

from ruleagent.agent.memory import Memory, Plan, Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.screening import Screen


class Reasoner(Protocol):
    """A reasoner proposes; measurement decides. Nothing that it is shown comes from test rows."""

    name: str

    def plan(self, profile: Profile, memory: Memory) -> Plan:
        """Multi-path planning: a view from each memory, then the next action."""
        ...

    def propose(self, profile: Profile, memory: Memory, screen: Screen) -> list[Proposal]:
        """Rule reflection: changes to the rules in force that are worth a trial."""
        ...
