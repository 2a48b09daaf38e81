"""Spending a round's trials on changes that are allowed, distinct and not already known to fail."""

import hashlib
from collections.abc import Iterable
from itertools import islice

from ruleagent.agent.memory import Proposal, RuleMemory
from ruleagent.agent.profile import Profile
from ruleagent.agent.trials.acceptance import ChangeKind, broken_limit, kind_of
from ruleagent.agent.trials.screening import Screen
from ruleagent.core.arrays import Floats
from ruleagent.rules.judgement import judge


class Shortlist:
    def __init__(self, profile: Profile, memory: RuleMemory, screen: Screen) -> None:
        self._profile, self._matcher, self._in_force = profile, screen.matcher, memory.in_force
        self._weightings = {_fingerprint(screen.judgement.weights)}
        # Going back to an earlier tree would only undo a change that was measured to pay.
        self._trees = {trial.against for trial in memory.trials}
        self._trees |= {
            trial.proposal.rules
            for trial in memory.trials
            if trial.against == memory.in_force and not trial.outranked
        }
        self._last_z = {
            trial.proposal.change: effect.z
            for trial in memory.trials
            if (effect := trial.confirmed or trial.tried)
        }

    def pick(self, proposals: Iterable[Proposal], count: int, *, forgive: bool) -> list[Proposal]:
        """The first `count` worth a trial. Changes that did harm before go last, or not at all."""
        if forgive:
            proposals = sorted(
                proposals, key=lambda proposal: -self._last_z.get(proposal.change, float("inf"))
            )
        else:
            proposals = (proposal for proposal in proposals if self._last_z.get(proposal.change, 1) > 0)
        return list(islice(filter(self._is_new_and_allowed, proposals), count))

    def _is_new_and_allowed(self, proposal: Proposal) -> bool:
        shrinks = kind_of(proposal.rules, self._in_force) is ChangeKind.SHRINKS
        if proposal.rules in self._trees:
            return False
        judgement = judge(proposal.rules, self._matcher)
        fingerprint = _fingerprint(judgement.weights)
        if broken_limit(judgement, proposal.rules, self._profile) or (
            fingerprint in self._weightings and not shrinks
        ):
            return False
        self._weightings.add(fingerprint)
        return True


def _fingerprint(weights: Floats) -> bytes:
    return hashlib.blake2b(weights.tobytes(), digest_size=16).digest()
