"""The learner as a proposer: on the agent's folds, within its limits, and for the model that it serves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ruleagent.agent.memory import Proposal
from ruleagent.agent.profile import Profile
from ruleagent.agent.trials.runner import CONFIRMING_RUNS, TrialRunner, weighting_of
from ruleagent.core.arrays import Floats
from ruleagent.core.progress import Reporter
from ruleagent.learning.bands import Band, bands_of, can_move, numbers_of
from ruleagent.learning.calibration import calibrated
from ruleagent.learning.candidates import Scope
from ruleagent.learning.factors import Weighing
from ruleagent.learning.folds import LearningFold, learning_folds
from ruleagent.learning.ideas import Assessor
from ruleagent.learning.learner import MOST_RULES, Learner
from ruleagent.learning.spares import spare_rules
from ruleagent.learning.writing import finished
from ruleagent.models.als import AlsSettings, als_space
from ruleagent.models.base import RefitSettings
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.schema import Rule, RuleSet, paths
from ruleagent.signals.catalogue import FIT, needs_model
from ruleagent.signals.terms import column_of
from ruleagent.training.tuning import tune


class Learning:
    def __init__(self, runner: TrialRunner, profile: Profile, reporter: Reporter) -> None:
        self._runner, self._profile, self._reporter = runner, profile, reporter
        self._matcher = runner.validation.matcher
        searchable = self._matcher.signals.searchable(profile.ignored_columns)
        terms = [term for term in searchable if not (needs_model(term) or profile.objection(term))]
        # SQL has no model, and so needs a table for `fit`. That is worth it only where no column tells more.
        if not (any(map(column_of, terms)) or profile.objection(FIT)):
            terms.append(FIT)
        off_target = profile.off_target if profile.off_target and profile.allows(profile.off_target) else None
        self._scope = Scope(tuple(terms), off_target)
        self._learners: dict[Tree, Learner] = {}
        self._proposals: dict[tuple[Tree, bool], list[Proposal]] = {}

    def propose(self, in_force: Tree, recipe_only: bool = False) -> list[Proposal]:
        """The rules in force, and what is left to learn beside them."""
        if recipe_only and not isinstance(self._runner.settings, AlsSettings):
            # Calibration has tried the recipe's parts one by one.
            return []
        if (in_force, recipe_only) not in self._proposals:
            self._proposals[in_force, recipe_only] = self._learned(in_force, recipe_only)
        return self._proposals[in_force, recipe_only]

    def _learned(self, in_force: Tree, recipe_only: bool) -> list[Proposal]:
        room = min(self._profile.max_rules - len(list(paths(in_force))), MOST_RULES)
        if room <= 0:
            self._reporter.note("The rules in force leave no room for learned ones. Raise --max-rules.")
        if room <= 0 or not (self._scope.terms or self._scope.off_target):
            return []
        self._reporter.tell("doing", "Learning weights")
        name = "rules of the recipe" if recipe_only else "rules"
        learned = self._calibrated(
            lambda: self._learner(in_force).rules(room, recipe_only), in_force, name, room
        )
        new = finished(learned, self._matcher, self._profile.off_target)
        subjects = "; ".join(rule.when or f"a curve on {rule.by}" for rule in new)
        return [Proposal(renumbered((*in_force, *new)), f"add {subjects}", learned=True)] if new else []

    def recipe(self) -> Tree:
        """What an expert would have tuned, whatever rules are in force."""
        self._reporter.tell("doing", "Tuning the recipe")
        return self._calibrated(lambda: self._learner(()).recipe(), (), "recipe", MOST_RULES)

    def bands(self, rules: Tree) -> dict[str, Band]:
        """By `numbers_of` each rule. Only for ALS, as another model's rules are calibrated afterwards."""
        runner, movable = self._runner, list(filter(can_move, rules))
        if not (movable and isinstance(runner.settings, AlsSettings)):
            return {}
        self._reporter.tell("doing", "Learning the rules again on each fold")
        settings = runner.settings_for(rules)
        assert isinstance(settings, AlsSettings)
        folds = self._folds(tuple(rule for rule in rules if rule not in movable))
        start = _weighing_of(settings)
        found = bands_of(movable, folds, start, runner.effort.level == "light", runner.workers.for_kernels())
        return dict(zip(map(numbers_of, movable), found, strict=True))

    def assessor(self, in_force: Tree, settings: RefitSettings | None) -> Assessor:
        """For others' ideas. `settings` are the model's under the rules in force, if it is refitted."""
        start = _weighing_of(settings) if isinstance(settings, AlsSettings) else self._plain
        return Assessor(self._folds(in_force), start, self._runner.seed, self._runner.workers)

    def at_best_strength(self, rule: Rule, in_force: Tree) -> Rule:
        """For a model other than ALS. Whether the rule is worth having at all is left to its trial."""
        if isinstance(self._runner.settings, AlsSettings):
            return rule
        return next(iter(calibrated((rule,), partial(self._log_ranks, in_force))), rule)

    def _learner(self, in_force: Tree) -> Learner:
        runner = self._runner
        if in_force not in self._learners:
            self._learners[in_force] = Learner(
                self._folds(in_force), self._plain, self._scope, runner.seed, runner.workers, runner.effort
            )
        return self._learners[in_force]

    def _folds(self, in_force: Tree) -> list[LearningFold]:
        parts = [(fold.holdout, fold.matcher) for fold in self._runner.folds]
        return learning_folds(parts, in_force, self._runner.seed)

    @cached_property
    def _plain(self) -> Weighing:
        runner = self._runner
        plain, holdout = runner.settings, runner.validation.holdout
        if not isinstance(plain, AlsSettings):
            evenly, space = [np.ones(len(holdout.train))], als_space(holdout.train)
            plain = tune(
                holdout, evenly, space, runner.seed, runner.workers.for_kernels(), runner.effort
            ).settings
        return _weighing_of(plain)

    def _calibrated(self, learn: Callable[[], Tree], in_force: Tree, name: str, room: int) -> Tree:
        def as_bytes() -> np.ndarray:
            return np.frombuffer(
                RuleSet(format_version=2, rules=learn()).model_dump_json().encode(), np.uint8
            )

        kept = self._runner.workers.cache.get_or_compute(as_bytes, name, in_force, self._runner.settings)
        rules = RuleSet.model_validate_json(kept.tobytes()).rules
        if isinstance(self._runner.settings, AlsSettings):
            return rules
        self._reporter.tell("doing", f"Calibrating the {name} on {self._runner.settings.model}")
        # An expert would know of every spare rule but that on `fit`.
        terms = tuple(term for term in self._scope.terms if term != FIT or name != "recipe")
        spares = spare_rules(self._matcher, replace(self._scope, terms=terms))
        return calibrated(rules, partial(self._log_ranks, in_force), spares, room)

    def _log_ranks(self, in_force: Tree, trees: Sequence[Tree]) -> list[Floats | None]:
        weightings = [weighting_of(renumbered((*in_force, *tree))) for tree in trees]
        self._runner.train_from_scratch(weightings, CONFIRMING_RUNS // 2)
        return [
            None if each.diverged else np.concatenate([run.log_rank for run in each.runs])
            for each in weightings
        ]


def _weighing_of(settings: AlsSettings) -> Weighing:
    return Weighing(settings.confidence, settings.regularisation)
