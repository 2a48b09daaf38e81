"""The rest of the funnel: try changes by LossEraser, then confirm the best from scratch."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ruleagent.agent.memory import Effect, Proposal, Trial
from ruleagent.agent.trials import acceptance
from ruleagent.agent.trials.acceptance import OVER_PLACEBO, PROMISING, ChangeKind, PassMark
from ruleagent.agent.trials.runner import CONFIRMING_RUNS, TrialRunner, Weighting, effect_of, weighting_of
from ruleagent.core.arrays import Floats
from ruleagent.core.errors import DivergedError
from ruleagent.rules.editing import OUTRANKED, Tree
from ruleagent.rules.reviews import NO_REVIEWS

_FINALISTS = 3


@dataclass(eq=False)
class Candidate:
    """A proposal on its way through the funnel."""

    proposal: Proposal
    kind: ChangeKind
    preference: float
    weighting: Weighting
    tried: Effect | None
    confirmed: Effect | None = None
    refusal: str | None = None

    def merit(self) -> float:
        effect = self.confirmed or self.tried
        return self.preference * acceptance.assured_gain(effect, PROMISING[self.kind]) if effect else 0.0


class Funnel:
    """Holds the best rules so far and their model. A change replaces them only after it has held up."""

    def __init__(self, runner: TrialRunner, start: Tree = ()) -> None:
        self._runner, self._matcher = runner, runner.validation.matcher
        self._trial_counts: Counter[ChangeKind] = Counter()
        self.rules = start
        self.reviews = NO_REVIEWS
        self._weighting = weighting_of(start, NO_REVIEWS, runner.settings_for(start) if start else None)
        runner.train_from_scratch([self._weighting])
        if self._weighting.diverged:
            raise DivergedError("The model diverged with its tuned settings. Try another seed.")

    def influence(self, key: int) -> Floats:
        return self._runner.influence(self._weighting, key)

    @property
    def weights(self) -> Floats:
        return self._weighting.weights_on(self._matcher)

    @property
    def validation_metrics(self) -> dict[str, float]:
        return self._weighting.runs[0].metrics

    def try_out(
        self, proposals: list[Proposal], support: Callable[[], Floats], key: int, loss_key: int
    ) -> tuple[list[Candidate], Floats | None]:
        """A trial for each proposal. Also gives the latest losses under the rules in force."""
        weightings = [self._weighting_of(proposal) for proposal in proposals]
        effects, losses = self._runner.try_out(self._weighting, weightings, support, key, loss_key)
        candidates, current = [], self.weights
        for proposal, weighting, tried in zip(proposals, weightings, effects, strict=True):
            weights = weighting.weights_on(self._matcher)
            kind = ChangeKind.LEARNED if proposal.learned else acceptance.kind_of(proposal.rules, self.rules)
            self._trial_counts[kind] += 1
            preference = acceptance.preference(proposal.rules, self.rules, float((weights != current).mean()))
            candidate = Candidate(proposal, kind, preference, weighting, tried)
            candidate.refusal = PROMISING[kind].shortfall(tried) if tried else "training diverged"
            candidates.append(candidate)
        return candidates, losses

    def settle(self, candidates: list[Candidate], key: int) -> tuple[list[Trial], Candidate | None]:
        """Adopt the best candidate that holds up from scratch, if any does, and roll back the rest."""
        against, kept = self.rules, None
        finalists = _standing(candidates)[:_FINALISTS]
        self._confirm(finalists, CONFIRMING_RUNS // 2)
        for candidate in _standing(finalists):
            self._confirm([candidate], CONFIRMING_RUNS)
            candidate.refusal = candidate.refusal or self._placebo_refusal(candidate, key)
            if candidate.refusal is None:
                kept, self.rules, self._weighting = candidate, candidate.proposal.rules, candidate.weighting
                self.reviews = candidate.proposal.reviews or self.reviews
                break
        trials = []
        for candidate in sorted(candidates, key=lambda each: (each is not kept, -each.merit())):
            waiting = candidate is not kept and candidate.refusal is None
            why = OUTRANKED if waiting else candidate.refusal or "confirmed from scratch"
            trials.append(
                Trial(
                    candidate.proposal,
                    against,
                    candidate is kept,
                    why,
                    candidate.tried,
                    candidate.confirmed,
                    waiting,
                )
            )
        return trials, kept

    def _weighting_of(self, proposal: Proposal) -> Weighting:
        settings = self._runner.settings_for(proposal.rules) if proposal.learned else self._weighting.settings
        return weighting_of(proposal.rules, proposal.reviews or self.reviews, settings)

    def _confirm(self, candidates: list[Candidate], runs: int) -> None:
        self._runner.train_from_scratch([candidate.weighting for candidate in candidates], runs)
        for candidate in candidates:
            if candidate.weighting.diverged:
                candidate.refusal = "training from scratch diverged"
                continue
            candidate.confirmed = effect_of(candidate.weighting.runs, self._weighting.runs)
            if shortfall := self._pass_mark(candidate, runs).shortfall(candidate.confirmed):
                candidate.refusal = f"not confirmed from scratch: {shortfall}"

    def _pass_mark(self, candidate: Candidate, runs: int) -> PassMark:
        kind = candidate.kind
        if runs < CONFIRMING_RUNS:
            return PROMISING[kind]
        mark = acceptance.confirming_mark(kind, self._trial_counts[kind], len(self._runner.validation.users))
        if kind is ChangeKind.LEARNED:
            return mark
        ndcg = self.validation_metrics["ndcg@20"]
        return replace(mark, ndcg_gain=acceptance.least_ndcg_gain(candidate.proposal.rules, self.rules, ndcg))

    def _placebo_refusal(self, candidate: Candidate, key: int) -> str | None:
        rules, mark = candidate.proposal.rules, OVER_PLACEBO.get(candidate.kind)
        if mark is None:
            return None
        for clause in acceptance.new_clauses(rules, self.rules):
            placebo = Weighting(
                partial(acceptance.placebo, rules, self.reviews, clause, key), candidate.weighting.settings
            )
            self._runner.train_from_scratch([placebo])
            if not placebo.diverged and (
                shortfall := mark.shortfall(effect_of(candidate.weighting.runs, placebo.runs))
            ):
                return f"{clause} did little better than picking pairs at random: {shortfall}"
        return None


def _standing(candidates: list[Candidate]) -> list[Candidate]:
    return sorted((each for each in candidates if each.refusal is None), key=lambda each: -each.merit())
