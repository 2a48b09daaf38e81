"""The default reasoner: the learner, and a search among loss rules. It needs no key and no network."""

from contextlib import nullcontext
from dataclasses import replace

from ruleagent.agent.discovery import Discovery, ReasonerUsage
from ruleagent.agent.memory import Memory, Plan, Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Proposer, ReasonerContext, SearchOpener
from ruleagent.agent.reasoners.builtin.growth import additions
from ruleagent.agent.reasoners.builtin.planning import plan
from ruleagent.agent.reasoners.builtin.revision import Revisions
from ruleagent.agent.reasoners.builtin.shortlist import Shortlist
from ruleagent.agent.trials.screening import Screen
from ruleagent.rules.reviews import Review
from ruleagent.signals.catalogue import needs_losses

_MOST_ADDITIONS = 12
_MOST_REMOVALS = 8
_MOST_ADJUSTMENTS = 12
_MOST_SIMPLIFICATIONS = 8
_ROUNDS_ON_GIVEN_RULES = 3


class BuiltinReasoner:
    name = "builtin"
    shown_losses = False

    def plan(self, profile: Profile, memory: Memory) -> Plan:
        return plan(memory)

    def propose(self, profile: Profile, memory: Memory, screen: Screen, learner: Proposer) -> list[Proposal]:
        """The learner's rules, or its recipe. Then what no gradient shows: removal, and rules on loss."""
        rules, trials = memory.rules.in_force, memory.rules.trials
        learned = [trial for trial in trials if trial.proposal.learned]
        settled = [rule for trial in learned for rule in trial.proposal.rules[len(trial.against) :]]
        shortlist, revisions = Shortlist(profile, memory.rules, screen), Revisions(rules, settled, screen)
        if not (learned or profile.removal_only):
            # The learner would make up for a given rule that harms, so such rules are retired before it runs.
            given = not trials or trials[0].against
            early = memory.actions.evaluations_without_improvement < _ROUNDS_ON_GIVEN_RULES
            simpler = revisions.simplifications() if given and early else ()
            if proposals := shortlist.pick(simpler, _MOST_SIMPLIFICATIONS, forgive=True) or learner.propose(
                rules
            ):
                return proposals
        if len(learned) == 1 and not learned[0].kept:
            fallback = learner.propose(rules, recipe_only=True)
            if fallback := [each for each in fallback if each.rules != learned[0].proposal.rules]:
                return fallback
        loss_terms = list(filter(needs_losses, screen.terms)) if profile.gradient_model else []
        on_losses = replace(screen, terms=loss_terms)
        return [
            *shortlist.pick(additions(rules, profile, on_losses), _MOST_ADDITIONS, forgive=False),
            *shortlist.pick(revisions.removals(), _MOST_REMOVALS, forgive=False),
            *shortlist.pick(revisions.adjustments(), _MOST_ADJUSTMENTS, forgive=True),
            *shortlist.pick(revisions.simplifications(), _MOST_SIMPLIFICATIONS, forgive=True),
        ]

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        return []

    def explore(self, found: Discovery, open_search: SearchOpener, deadline: float) -> Discovery:
        return found

    def take_fallbacks(self) -> tuple[str, ...]:
        return ()

    def usage(self) -> ReasonerUsage:
        return ReasonerUsage()


def opened(_: ReasonerContext) -> nullcontext[BuiltinReasoner]:
    return nullcontext(BuiltinReasoner())
