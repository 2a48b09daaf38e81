"""A run's rules, found by the agent or given. It never scores a test row."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ruleagent.agent.actions import Actions
from ruleagent.agent.loop import run_agent
from ruleagent.agent.memory import ActionMemory, SearchOutcome, Stop
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner
from ruleagent.agent.reasoners.builtin import RecipeReasoner
from ruleagent.backtest.trials import Trials, Weighting
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import stream_key
from ruleagent.learning.candidates import SearchSpace
from ruleagent.learning.learner import MAX_LEARNED_RULES, Band, Learner
from ruleagent.learning.recipe import recent_share
from ruleagent.models.als import AlsSettings
from ruleagent.models.base import RefitSettings
from ruleagent.rules.conditions import signals_in
from ruleagent.rules.editing import Tree, renumbered, without_findings
from ruleagent.rules.judgement import judge
from ruleagent.rules.labels import labelled
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import RuleSet, conditions_in, count_rules, paths
from ruleagent.rules.signals.behaviour import ITEM_RECENCY, RECENT_SHARE
from ruleagent.rules.signals.catalogue import FIT, needs_model
from ruleagent.rules.signals.terms import Signal, column_of
from ruleagent.rules.vocabulary import Vocabulary
from ruleagent.runs.steps.cleaning import with_free_ids
from ruleagent.runs.steps.prepare import PlainModel, PreparedRun, tune_plain_model
from ruleagent.runs.steps.splitting import Split

# Under a split within users, training rows hold other users' future, and a user's last one borders on the
# held-out rows. These signals would learn from that.
_BARRED_SIGNALS = {"time": ("gap_after", *ITEM_RECENCY), "random": ITEM_RECENCY}
# The spans that the learner may take as "recent", in horizons.
_RECENT_HORIZONS = (0.25, 1, 4)


@dataclass(frozen=True, eq=False)
class SearchResult:
    """A run's rules, found or given, with all that the verdict needs to know of their origin."""

    plain: PlainModel
    rules: Tree
    # On the training pairs.
    matcher: PairMatcher
    # Whether the run gets a report, and each rule's worth for it.
    reported: bool = False
    discovery: SearchOutcome | None = None
    recipe: Tree | None = None
    # If rules from a sample were confirmed on the whole log: the summary's counts, and what suits them there.
    whole_log: dict[str, int] | None = None
    refit_settings: RefitSettings | None = None
    bands: Mapping[str, Band] = field(default_factory=dict)
    # The ALS settings that were learned with the rules.
    als: AlsSettings | None = None

    @property
    def weighting(self) -> Weighting:
        """All that sets a pair's weight: the rules, and any reviews by a language model."""
        return Weighting(self.rules, self.discovery.reviews) if self.discovery else Weighting(self.rules)


@dataclass(frozen=True, eq=False)
class SearchContext:
    """All that a search for rules works with: the plain model, the trials, the limits and the learner."""

    prepared: PreparedRun
    plain: PlainModel
    trials: Trials
    profile: Profile
    learner: Learner

    @classmethod
    def build(cls, prepared: PreparedRun) -> "SearchContext":
        """Tunes the plain model, and sets up the search's folds, profile and learner."""
        plain, split, effort = tune_plain_model(prepared), prepared.split, prepared.effort
        folds = split.search_folds(effort.most_folds)
        if effort.fold_users:
            for number, fold in enumerate(folds):
                key = stream_key(prepared.settings.seed, "fold users", number)
                folds[number] = replace(fold, holdout=fold.holdout.sample_users(effort.fold_users, key))
        trials = plain.trials_on(folds)
        profile = _build_profile(prepared, trials)
        return cls(prepared, plain, trials, profile, Learner(trials, _search_space(split, profile, trials)))

    def run_agent(
        self, reasoner: Reasoner, history: ActionMemory, start: Tree, deadline: float
    ) -> tuple[Actions, Stop]:
        """Runs the agent's loop with this reasoner. Returns the agent as it ends, and why it stopped."""
        prepared = self.prepared
        prepared.reporter.tell("doing", "Starting the agent")
        actions = Actions(self.profile, reasoner, self.learner, history, start)
        stopped_by = run_agent(
            actions,
            max_actions=prepared.settings.max_actions,
            deadline=deadline,
            reporter=prepared.reporter,
            on_change=self._checkpoint_rules,
        )
        fixed = self.learner.fixed_rules(self.trials.in_force.rules)
        if start and count_rules(fixed) >= self.profile.max_rules:
            prepared.reporter.note("The given rules leave no room for learned ones. Raise --max-rules.")
        return actions, stopped_by

    def given_rules(self) -> Tree:
        """The request's rules, as a search starts from them. It refuses those that break its limits."""
        start = renumbered(without_findings(self.prepared.request.rules.rules))
        if why := self.profile.broken_limit(judge(start, self.learner.matcher)):
            remedy = "To test it as it is, use check."
            raise InputError(f"The search cannot start from this rule file: {why}. {remedy}")
        return start

    def result(self, discovery: SearchOutcome, with_recipe: bool = True) -> SearchResult:
        """The finished search, with its rules labelled and the recipe tuned."""
        bands, matcher = self.learner.bands(), self.learner.matcher
        rules = labelled(discovery.rules, Vocabulary.of(matcher))
        als, recipe = self.trials.in_force.als, self.recipe_rules if with_recipe else None
        return SearchResult(self.plain, rules, matcher, True, discovery, recipe, bands=bands, als=als)

    @property
    def recipe_rules(self) -> Tree | None:
        return self.recipe.rules if self.recipe else None

    @cached_property
    def recipe(self) -> Weighting | None:
        """The usual hand-set weighting rules, tuned from scratch as a baseline. None under a preset."""
        if self.prepared.settings.preset:
            return None
        self.prepared.reporter.tell("doing", "Tuning the recipe")
        trials, profile = copy.copy(self.trials), replace(self.profile, max_rules=MAX_LEARNED_RULES)
        trials.start_from(Weighting())
        learner = Learner(trials, self.learner.scope)
        if trials.is_als:
            return learner.recipe(Weighting(), MAX_LEARNED_RULES, decay=True) or Weighting()
        # Numbers that were fitted on ALS must be tried on this model, as they are for the agent's own rules.
        run_agent(Actions(profile, RecipeReasoner(), learner, ActionMemory()))
        return trials.in_force

    @cached_property
    def baseline_scores(self) -> dict[str, float]:
        """The validation NDCG@20 of the plain model, and of the recipe."""
        trials, scores = copy.copy(self.trials), {}
        for name, weighting in (("no_weights", Weighting()), ("recipe", self.recipe)):
            if weighting is not None:
                trials.start_from(weighting)
                scores[name] = trials.metrics["ndcg@20"]
        return scores

    def _checkpoint_rules(self, rules: Tree) -> None:
        """Hands the best rules so far to the cache, as a rule file, in case the run is stopped."""
        rules = labelled(rules, Vocabulary.of(self.learner.matcher))
        self.prepared.workers.cache.checkpoint_rules(build_rule_set(self.plain, rules).to_yaml())


def measure_given_rules(prepared: PreparedRun) -> SearchResult:
    """The search step of `check`: takes the given rules as they are, and tunes the recipe to compare."""
    context, rules = SearchContext.build(prepared), prepared.request.rules.rules
    kind, read = prepared.split.kind, {signal.name for signal in signals_in(conditions_in(rules))}
    if exploiting := ", ".join(name for name in context.profile.barred_signals if name in read):
        prepared.reporter.note(
            f"A {kind} split tends to overstate the gain from {exploiting}. Only a backtest judges it fairly."
        )
    return SearchResult(
        context.plain, rules, context.learner.matcher, reported=True, recipe=context.recipe_rules
    )


def take_given_rules(prepared: PreparedRun) -> SearchResult:
    """The search step of `train`: takes the given rules as they are, with no recipe and no report."""
    plain = tune_plain_model(prepared)
    [fold] = plain.with_model_signals(prepared.split.validation[:1])
    return SearchResult(plain, prepared.request.rules.rules, fold.matcher)


def build_rule_set(plain: PlainModel, rules: Tree) -> RuleSet:
    """The run's drop rules and these as a `RuleSet`, with its objective and how its log was read."""
    prepared = plain.prepared
    drop = with_free_ids(prepared.cleaner.rules, taken={rule.id for *_, rule in paths(rules)})
    own = {"reference": plain.reference, "drop": drop, "rules": rules}
    return RuleSet.model_validate(dict(prepared.inputs.rule_set(prepared.settings)) | own)


def _build_profile(prepared: PreparedRun, trials: Trials) -> Profile:
    """The agent's profile: the size of the training data, the target, and the limits on its rules."""
    settings, split, train = prepared.settings, prepared.split, prepared.split.train.interactions
    return Profile(
        train.n_users,
        train.n_items,
        len(train),
        split.target,
        split.target and trials.folds[0].matcher.complement(split.target),
        split.train.events.ignored(settings.ignore),
        settings.max_drop,
        settings.max_rules,
        loss_signals_only=settings.preset == "paper",
        removal_only=settings.preset == "paper",
        gradient_model=trials.is_gradient_model,
        trains_als=trials.is_als,
        barred_signals=_BARRED_SIGNALS.get(split.kind, ()),
    )


def _search_space(split: Split, profile: Profile, trials: Trials) -> SearchSpace:
    """The terms that the learner may make rules of, with the off-target condition and the horizon."""
    terms = trials.folds[0].matcher.signals.searchable(profile.ignored_columns)
    # Losses would need a second model trained, and SQL would need a table of them.
    terms = [
        term for term in terms if profile.gradient_model or profile.loss_signals_only or not needs_model(term)
    ]
    # `fit` needs such a table too. That is worth it only where no column tells more.
    terms += [] if any(map(column_of, terms)) else [FIT]
    if days := split.horizon_days:
        terms = [term for term in terms if not (isinstance(term, Signal) and term.name == RECENT_SHARE)]
        terms += [recent_share(days * times) for times in _RECENT_HORIZONS]
    off_target = profile.off_target if profile.off_target and profile.allows(profile.off_target) else None
    return SearchSpace(
        tuple(term for term in terms if not profile.why_term_is_barred(term)), off_target, days
    )
