"""A run's rules, found by the agent or given. It never scores a test row."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from ruleagent.agent.discovery import Discovery
from ruleagent.agent.learning import Learning
from ruleagent.agent.loop import run_agent
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import Reasoner, ReasonerContext
from ruleagent.agent.reasoners import ReasonerFactory
from ruleagent.agent.tools.search import Search
from ruleagent.agent.tools.view import View
from ruleagent.agent.trials.acceptance import broken_limit
from ruleagent.agent.trials.bench import Tally
from ruleagent.agent.trials.runner import Fold, TrialRunner
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import stream
from ruleagent.data.events import positions
from ruleagent.learning.bands import Band
from ruleagent.rules.editing import Tree, renumbered, without_findings
from ruleagent.rules.judgement import judge
from ruleagent.rules.labels import Vocabulary, labelled
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.policy import is_policy
from ruleagent.rules.reviews import NO_REVIEWS, Reviews
from ruleagent.rules.schema import Columns, RuleSet, is_bare_group, paths
from ruleagent.workflow.confirming import Confirmed, confirm_on_whole_log
from ruleagent.workflow.prepare import PlainModel, Prepared, matcher_on, tune_plain_model
from ruleagent.workflow.splitting import inner_folds


@dataclass(frozen=True, eq=False)
class SearchResult:
    plain: PlainModel
    rules: Tree
    # On the training pairs.
    matcher: PairMatcher
    # Whether the run gets a report, and each rule's worth for it.
    reported: bool = False
    discovery: Discovery | None = None
    recipe: Tree | None = None
    # Where the rules were learned on a sample.
    confirmed: Confirmed | None = None
    bands: Mapping[str, Band] = field(default_factory=dict)

    @property
    def reviews(self) -> Reviews:
        return self.discovery.reviews if self.discovery else NO_REVIEWS


@dataclass(frozen=True, eq=False)
class Groundwork:
    """What the agent works with, and a language model after it."""

    prepared: Prepared
    plain: PlainModel
    runner: TrialRunner
    profile: Profile
    learning: Learning

    @classmethod
    def laid(cls, prepared: Prepared) -> "Groundwork":
        plain = tune_plain_model(prepared)
        runner = _trial_runner(prepared, plain)
        profile = _profile(prepared, runner)
        return cls(prepared, plain, runner, profile, Learning(runner, profile, prepared.reporter))

    @property
    def matcher(self) -> PairMatcher:
        return self.runner.validation.matcher

    def run_agent(self, reasoner: Reasoner, deadline: float = math.inf) -> Discovery:
        """It starts from the request's rules."""
        prepared, given = self.prepared, self.prepared.request.rules.rules
        start = renumbered(without_findings(tuple(rule for rule in given if not is_policy(rule))))
        if why := broken_limit(judge(start, self.matcher), start, self.profile):
            raise InputError(
                f"The search cannot start from this rule file: {why}. To test it as it is, use check."
            )
        prepared.reporter.tell("doing", "Starting the agent")
        return run_agent(
            self.profile,
            reasoner,
            self.learning,
            self.runner,
            start=start,
            max_actions=prepared.settings.max_actions,
            deadline=deadline,
            reporter=prepared.reporter,
            on_change=self._keep,
        )

    def search(self, found: Discovery, withheld: tuple[str, ...], tally: Tally | None = None) -> Search:
        view = View(self.matcher, self.profile.without(withheld), self.prepared.settings.show_rows)
        return Search(
            found, self.runner, self.profile, self.learning, view, tally or Tally(), self.prepared.reporter
        )

    def result(self, discovery: Discovery, with_recipe: bool = True) -> SearchResult:
        recipe = self.recipe() if with_recipe else None
        bands = {} if recipe is None else self.learning.bands(discovery.rules)
        rules = self._worded(discovery.rules)
        return SearchResult(self.plain, rules, self.matcher, True, discovery, recipe, bands=bands)

    def recipe(self) -> Tree | None:
        """The paper's set-up has no part for it."""
        return None if self.prepared.settings.preset else self.learning.recipe()

    def _worded(self, rules: Tree) -> Tree:
        return labelled(rules, Vocabulary.of(self.matcher))

    def _keep(self, rules: Tree) -> None:
        self.prepared.workers.cache.keep_rules(
            rule_file(self.prepared, self.plain, self._worded(rules)).to_yaml()
        )


def discover_rules(
    prepared: Prepared, open_reasoner: ReasonerFactory, with_recipe: bool = True
) -> SearchResult:
    return confirmed(prepared, _searched(prepared, open_reasoner, with_recipe))


def confirmed(prepared: Prepared, found: SearchResult) -> SearchResult:
    whole = confirm_on_whole_log(prepared, found.plain, found.rules, found.reviews)
    return replace(found, rules=whole.rules, confirmed=whole) if whole else found


def _searched(prepared: Prepared, open_reasoner: ReasonerFactory, with_recipe: bool) -> SearchResult:
    settings, split = prepared.settings, prepared.split
    context = ReasonerContext(
        settings, prepared.inputs.facts(), split.train_and_valid, len(split.train), prepared.reporter
    )
    with open_reasoner(context) as reasoner:
        ground = Groundwork.laid(prepared)
        deadline = time.monotonic() + (settings.max_seconds or math.inf)
        discovery = reasoner.explore(ground.run_agent(reasoner, deadline), ground.search, deadline)
    return ground.result(discovery, with_recipe)


def measure_given_rules(prepared: Prepared) -> SearchResult:
    ground, rules = Groundwork.laid(prepared), prepared.request.rules.rules
    return SearchResult(ground.plain, rules, ground.matcher, reported=True, recipe=ground.recipe())


def take_given_rules(prepared: Prepared) -> SearchResult:
    plain = tune_plain_model(prepared)
    return SearchResult(plain, prepared.request.rules.rules, matcher_on(prepared.split.train, plain))


def with_policy(prepared: Prepared, found: SearchResult) -> SearchResult:
    """With the rules on accounts that were given, and any of `--drop-accounts` that those lack."""
    given = filter(is_policy, prepared.request.rules.rules)
    rules = (*found.rules, *(rule for rule in given if rule not in found.rules))
    if prepared.settings.drop_accounts:
        dropped = {
            rule.when for *above, rule in paths(rules) if rule.weight == 0 and all(map(is_bare_group, above))
        }
        policy = prepared.accounts.policy(str(len(rules) + 1))
        if lacking := tuple(rule for rule in policy.children if rule.when not in dropped):
            rules += (policy.model_copy(update={"children": lacking}),)
    ids = [rule.id for *_, rule in paths(rules)]
    return replace(found, rules=renumbered(rules) if len(set(ids)) < len(ids) else rules)


def rule_file(prepared: Prepared, plain: PlainModel, rules: Tree) -> RuleSet:
    reading, log = prepared.settings.model_dump(include={"target", "keep", "derive"}), prepared.inputs.log
    read = log.reading
    habits = {"date_order": read.date_order, "decimal": read.decimal, "time_unit": read.settings.time_unit}
    columns = Columns.model_validate(asdict(read.roles) | habits)
    reading["side_tables"] = {table.side: table.remembered() for table in log.sides} or None
    return RuleSet(format_version=3, **reading, columns=columns, reference=plain.reference, rules=rules)


def _trial_runner(prepared: Prepared, plain: PlainModel) -> TrialRunner:
    split, folds = prepared.split, list[Fold]()
    for pairs, holdout in [(split.train, split.validation), *inner_folds(split, prepared.effort.most_folds)]:
        if most := prepared.effort.fold_users:
            holdout = holdout.of_at_most(most, stream(split.seed, "fold users", len(folds)))
        numbers = positions(pairs.user_ids, split.train.user_ids)
        folds.append(Fold(holdout, matcher_on(pairs, plain), numbers[np.unique(holdout.relevant.users)]))
    return plain.runner_on(folds, prepared)


def _profile(prepared: Prepared, runner: TrialRunner) -> Profile:
    settings, target, train = prepared.settings, prepared.split.target, prepared.split.train.interactions
    return Profile(
        train.n_users,
        train.n_items,
        len(train),
        target,
        target and runner.validation.matcher.complement(target),
        settings.ignore,
        settings.max_drop,
        settings.max_rules,
        loss_signals_only=settings.preset == "paper",
        removal_only=settings.preset == "paper",
        gradient_model=not runner.refits,
    )
