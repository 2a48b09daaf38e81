"""One data set, backbone and seed, on which every arm is tuned and scored by the verdict's own procedure."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from common import rules_of

import ruleagent
from ruleagent.agent.reasoners import reasoner_factory
from ruleagent.backtest.arms import ArmComparison, TunedArm
from ruleagent.core.arrays import Floats
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream_key
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Pairs
from ruleagent.models.base import Scorer
from ruleagent.models.ranking import Ranking, rank_held_out
from ruleagent.models.trainer import fit_scorer
from ruleagent.rules.judgement import judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Reference, Rule, RuleSet, paths
from ruleagent.runs.steps.confirmation import confirm_rules_on_fold
from ruleagent.runs.steps.discovery import discover_rules
from ruleagent.runs.steps.inputs import Request, read_inputs
from ruleagent.runs.steps.prepare import prepare, tune_plain_model
from ruleagent.runs.steps.sampling import draw_sample
from ruleagent.runs.steps.search import SearchResult, build_rule_set
from study.cases import case_named
from study.plan import FROM_SUBSET, RIVALS
from study.pooling import GROUPED_METRICS, by_group
from study.store import Row, Trainings

# The paper's Rule-1.1.1.
PUBLISHED_RULE = "loss_exceeds(p95) >= 3"


@dataclass(frozen=True, eq=False)
class Cleaning:
    """Weights for train and for train plus validation, and what is stored of how they came about."""

    weights: tuple[Floats, Floats]
    facts: Row = field(default_factory=dict)


class Contest:
    def __init__(self, data: str, model: str, seed: int, folder: Path, work: Path) -> None:
        self.name, self.seed, self._work = data, seed, work
        self.case = case = case_named(data, folder, seed)
        model, _, preset = model.partition(" ")
        self.settings = Settings(
            model=model, preset=preset or None, target=case.target, split="random", seed=seed, threads=1
        )
        request = Request("train", self.settings, case.log, test=case.test)
        self._inputs = read_inputs(case.log, self.settings, test=case.test)
        prepared = prepare(request, self._inputs, self._trainings(), Reporter(), score_everyone=True)
        self.split, self._effort = prepared.split, prepared.effort
        self._both = (self.split.train, self.split.train_and_valid)
        self._plain_model = tune_plain_model(prepared)
        self.backbone = self._plain_model.backbone
        # A random split has one fold of each.
        self.validation, self.test = self.split.validation[0].holdout, self.split.test[0].holdout
        self._comparison = ArmComparison(
            [self.validation],
            [self.test],
            self.backbone.plain,
            seed,
            self._effort,
            prepared.workers,
            Reporter(),
        )

    def result(self, arm: str) -> Row:
        if arm == "plain":
            return self._plain | {"considered": self.backbone.considered}
        if arm in RIVALS:
            return self._scored(self._comparison.denoised(arm))
        cleaning = self.cleaning(arm)
        if all((weights == 1).all() for weights in cleaning.weights):
            return self._plain | cleaning.facts
        tuning, test = cleaning.weights
        return self._scored(self._comparison.weighted("cleaned", [tuning], [test])) | cleaning.facts

    def cleaning(self, arm: str) -> Cleaning:
        if arm == "oracle":
            train, seen = (self._real(pairs).astype(float) for pairs in self._both)
            return Cleaning((train, seen))
        if arm in ("hand", "published"):
            when = self.case.low_ratings if arm == "hand" else PUBLISHED_RULE
            return Cleaning(self._weights(RuleSet(rules=(Rule(id="1", when=when, weight=0),))))
        found = self._discover(arm)
        if arm == "confirmed" and found.rules:
            plain = replace(self._plain_model, reference=found.plain.reference)
            confirmed = confirm_rules_on_fold(replace(found, plain=plain), self.split.validation[0])
            found = replace(found, rules=confirmed.rules)
        rules = build_rule_set(found.plain, found.rules)
        assert found.discovery is not None
        facts = {
            "reasoner": found.discovery.reasoner,
            "rules": rules_of({"rules": [vars(rule) for *_, rule in paths(found.rules)]}),
        }
        return Cleaning(self._weights(rules), facts)

    def matcher(self, pairs: Pairs, reference: Reference | None = None) -> PairMatcher:
        plain = replace(self._plain_model, reference=reference or self._plain_model.reference)
        return plain.add_model_signals(self.split.matcher_on(pairs))

    def metrics(self, rankings: list[Ranking]) -> Row:
        """Of rankings of the test pairs."""
        reported = [ranking.reported() for ranking in rankings]
        users = self.split.train_and_valid.user_ids.take(np.unique(rankings[0].users)).to_pylist()
        groups = {
            metric: by_group(
                np.mean([getattr(ranking, metric[:-3])(20) for ranking in rankings], axis=0), users
            )
            for metric in GROUPED_METRICS
        }
        means = {
            name: round(float(np.mean([figures[name] for figures in reported])), 6) for name in reported[0]
        }
        return means | {"groups": groups}

    def _trainings(self, *more: str) -> Trainings:
        return Trainings(self._work, self.name, self.seed, *more)

    def _discover(self, arm: str) -> SearchResult:
        """The product's search, on the log or on its busiest users."""
        case, settings = (
            self.case,
            self.settings.model_copy(update={"model": self.backbone.plain.settings.model}),
        )
        if arm in FROM_SUBSET:
            request = Request("discover", settings, ruleagent.sample(case.log))
            inputs, trainings = read_inputs(request.log, settings), self._trainings("subset")
        else:
            request, inputs = Request("discover", settings, case.log, test=case.test), self._inputs
            sampled = draw_sample(inputs, settings, settings.max_search_pairs).partial
            trainings = self._trainings("sample") if sampled else self._trainings()
        prepared = prepare(request, inputs, trainings, Reporter(), score_everyone=True)
        return discover_rules(prepared, reasoner_factory(settings), with_recipe=False)

    def _weights(self, given: RuleSet) -> tuple[Floats, Floats]:
        train, seen = (
            judge(given.rules, self.matcher(pairs, given.reference)).weights for pairs in self._both
        )
        return train, seen

    def _real(self, pairs: Pairs) -> Any:
        real = self.case.log.iloc[: self.case.real_rows].astype(str)
        data = pairs.interactions
        ids = zip(
            pairs.user_ids.take(data.users).to_pylist(),
            pairs.item_ids.take(data.items).to_pylist(),
            strict=True,
        )
        known = set(real.itertuples(index=False, name=None))
        return np.array([pair in known for pair in ids])

    @cached_property
    def _plain(self) -> Row:
        return self._scored(self._comparison.plain())

    def _scored(self, arm: TunedArm) -> Row:
        test, tuned = self.test, arm.tuned
        models: list[Scorer] = [
            fit_scorer(
                test.train, arm.weights(repeat)[0], tuned.settings, stream_key(self.seed, "verdict", repeat)
            )
            for repeat in range(self._effort.seeds_alone if tuned.space.seeded else 1)
        ]
        return self.metrics([rank_held_out(test, model) for model in models]) | {
            "validation_ndcg@20": round(tuned.ndcg, 6),
            "settings": tuned.settings.model_dump(exclude_none=True),
        }
