"""The lists of a run, and the blend with its model that `recommend` serves. Both are chosen on validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from ruleagent.backtest.arms import TunedArm
from ruleagent.backtest.folds import Fold
from ruleagent.backtest.lists import ChosenList, ListSettings, Popularity, choose_list
from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import DAY_IN_SECONDS, horizon_in_seconds
from ruleagent.logs.splits import Holdout
from ruleagent.models.als import AlsSettings
from ruleagent.models.base import Scorer
from ruleagent.models.metrics import Ranking
from ruleagent.models.trainer import fit_and_score
from ruleagent.rules.editing import is_policy
from ruleagent.rules.judgement import weights_of
from ruleagent.rules.matching import PairMatcher
from ruleagent.runs.serving import SHARES, Blend, ranks_by_share
from ruleagent.runs.steps.prepare import Prepared
from ruleagent.runs.steps.search import SearchResult

_MOST_SCORED_USERS = 4000


class ServedSettings(BaseModel):
    # The arm of the list, and its part in the blend.
    list: str
    share: float


@dataclass(frozen=True, eq=False)
class Lists:
    prepared: Prepared
    found: SearchResult

    def popularity(self, matcher: PairMatcher) -> Popularity:
        """Accounts that the run drops are not counted, or they would be served through the list."""
        objective, policy = self.prepared.split.objective, tuple(filter(is_policy, self.found.rules))
        on_target = objective.on_target(matcher) if objective.target else None
        kept = weights_of(policy, matcher) > 0
        return Popularity(matcher.signals.pairs, kept, on_target, objective.values(matcher))

    @cached_property
    def validation(self) -> list[Fold]:
        split = self.prepared.split
        key = stream(split.seed, "tuning users")
        folds = self.found.plain.ready(split.validation)
        return [replace(fold, holdout=fold.holdout.of_at_most(_MOST_SCORED_USERS, key)) for fold in folds]

    @cached_property
    def arms(self) -> dict[str, ChosenList]:
        """Within users, the list of each user's own moment may stand in, though it could not be served."""
        if self.prepared.split.kind != "time":
            return self.servable
        return self.servable | {"popular": self._chosen(own_moments=True)}

    @cached_property
    def servable(self) -> dict[str, ChosenList]:
        self.prepared.reporter.tell("doing", "Verdict: choosing a list on validation")
        lists = {"popular": self._chosen()}
        if self.prepared.split.objective.repeats:
            lists["buy_again"] = self._chosen(behind=lists["popular"].settings)
        return lists

    @property
    def best(self) -> str:
        return max(self.servable, key=lambda name: self.servable[name].ndcg)

    def scorer(self, matcher: PairMatcher) -> Scorer:
        return self.popularity(matcher).scorer(self.servable[self.best].settings)

    def tune_share(
        self, cleaned: TunedArm, weigh: Callable[[PairMatcher], Floats]
    ) -> tuple[ServedSettings, float]:
        """And the blend's validation NDCG@20. Of equals, the least share."""
        self.prepared.reporter.tell("doing", "Verdict: blending the model with the list on validation")
        settings, workers = cleaned.tuned.settings, self.found.plain.workers
        # Only ALS can start warm, which makes many windows cheap.
        most = None if isinstance(settings, AlsSettings) else self.prepared.effort.runs_from_scratch
        folds, chosen = self.validation[:most], self.servable[self.best].settings
        weights = workers.for_kernels().map(weigh, [fold.matcher for fold in folds])
        lists = {fold.holdout: each.scorer(chosen) for fold, each in zip(folds, self._sources, strict=False)}
        holdouts = list(lists)

        def ndcg_by_share() -> Floats:
            key = stream(self.prepared.settings.seed, "blend")
            ranks = fit_and_score(
                holdouts, weights, settings, key, lambda held, model: ranks_by_share(held, model, lists[held])
            )
            return np.array(
                [Ranking.of(holdouts, each).ndcg(20).mean() for each in np.concatenate(ranks, axis=1)]
            )

        ndcg = workers.run(workers.cache.get_or_compute, ndcg_by_share, SHARES, chosen, settings, *weights)
        return ServedSettings(list=self.best, share=SHARES[int(ndcg.argmax())]), float(ndcg.max())

    def blending(self, folds: Sequence[Fold], share: float) -> Callable[[Holdout, Scorer], Scorer]:
        """What is served in each of these folds, from the model that was trained there."""
        lists = {fold.holdout: self.scorer(fold.matcher) for fold in folds}
        return lambda held, model: Blend(model, lists[held], share, held.hidden, held.candidates)

    @cached_property
    def _sources(self) -> list[Popularity]:
        return [self.popularity(fold.matcher) for fold in self.validation]

    def _chosen(self, own_moments: bool = False, behind: ListSettings | None = None) -> ChosenList:
        horizon, holdouts = self.prepared.split.horizon, [fold.holdout for fold in self.validation]
        days = horizon_in_seconds(horizon) / DAY_IN_SECONDS if horizon else None
        start, axes = self._sources[0].search_space(days, own_moments, behind)
        return choose_list(start, axes, self._sources, holdouts, self.found.plain.workers.for_kernels())
