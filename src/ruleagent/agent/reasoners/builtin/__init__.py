"""The default reasoner: a deterministic statistical search. It needs no key and no network."""

from contextlib import nullcontext

from ruleagent.agent.memory import Memory, Plan, Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import ReasonerContext, ReasonerUsage
from ruleagent.agent.reasoners.builtin.growth import additions, gradings
from ruleagent.agent.reasoners.builtin.planning import plan
from ruleagent.agent.reasoners.builtin.revision import adjustments, simplifications
from ruleagent.agent.reasoners.builtin.shortlist import Shortlist
from ruleagent.agent.trials.screening import Screen
from ruleagent.rules.reviews import Review

_MOST_ADDITIONS = 24
_MOST_GRADINGS = 8
_MOST_ADJUSTMENTS = 12
_MOST_SIMPLIFICATIONS = 8


class BuiltinReasoner:
    name = "builtin"
    withheld: tuple[str, ...] = ()

    def plan(self, profile: Profile, memory: Memory) -> Plan:
        return plan(memory)

    def propose(self, profile: Profile, memory: Memory, screen: Screen) -> list[Proposal]:
        rules = memory.rules.in_force
        shortlist = Shortlist(profile, memory.rules, screen)
        return [
            *shortlist.pick(additions(rules, profile, screen), _MOST_ADDITIONS, forgive=False),
            *shortlist.pick(gradings(rules, profile, screen), _MOST_GRADINGS, forgive=True),
            *shortlist.pick(adjustments(rules, screen), _MOST_ADJUSTMENTS, forgive=True),
            *shortlist.pick(simplifications(rules, screen), _MOST_SIMPLIFICATIONS, forgive=True),
        ]

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        return []

    def take_fallbacks(self) -> tuple[str, ...]:
        return ()

    def usage(self) -> ReasonerUsage:
        return ReasonerUsage()


def opened(_: ReasonerContext) -> nullcontext[BuiltinReasoner]:
    return nullcontext(BuiltinReasoner())
