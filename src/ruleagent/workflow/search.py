"""A run's rules, found by the agent or given. It never scores a test row."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import numpy as np

from ruleagent.agent.loop import Discovery, run_agent
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import ReasonerContext
from ruleagent.agent.reasoners import ReasonerFactory
from ruleagent.agent.trials.acceptance import broken_limit
from ruleagent.agent.trials.runner import Fold, TrialRunner
from ruleagent.core.arrays import Floats
from ruleagent.core.errors import InputError
from ruleagent.data.events import positions
from ruleagent.rules.conditions import read_losses
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.judgement import judge
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import NO_REVIEWS, Reviews
from ruleagent.rules.schema import Columns, RuleSet, conditions_in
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
    # The recipe's weights on any pairs.
    recipe: Callable[[PairMatcher], Floats] | None = None

    @property
    def reviews(self) -> Reviews:
        return self.discovery.reviews if self.discovery else NO_REVIEWS


def discover_rules(prepared: Prepared, open_reasoner: ReasonerFactory) -> SearchResult:
    """It starts from the request's rules."""
    settings, split, reporter = prepared.settings, prepared.split, prepared.reporter
    context = ReasonerContext(
        settings, prepared.inputs.facts(), split.train_and_valid, len(split.train), reporter
    )
    with open_reasoner(context) as reasoner:
        plain, cache = tune_plain_model(prepared), prepared.workers.cache
        runner = _trial_runner(prepared, plain, with_losses=True)
        matcher, start = runner.validation.matcher, renumbered(prepared.request.rules.rules)
        profile = _profile(prepared, reasoner.withheld, matcher)
        if why := broken_limit(judge(start, matcher), start, profile):
            raise InputError(
                f"The search cannot start from this rule file: {why}. To test it as it is, use check."
            )
        reporter.tell("doing", "Starting the agent")
        discovery = run_agent(
            profile,
            reasoner,
            runner,
            start=start,
            max_actions=settings.max_actions,
            max_seconds=settings.max_seconds,
            reporter=reporter,
            on_change=lambda rules: cache.keep_rules(rule_file(prepared, plain, rules).to_yaml()),
        )
    return SearchResult(plain, discovery.rules, matcher, reported=True, discovery=discovery)


def measure_given_rules(prepared: Prepared) -> SearchResult:
    return replace(take_given_rules(prepared), reported=True)


def take_given_rules(prepared: Prepared) -> SearchResult:
    rules, plain = prepared.request.rules.rules, tune_plain_model(prepared)
    matcher = matcher_on(prepared.split.train, plain, read_losses(conditions_in(rules)))
    return SearchResult(plain, rules, matcher)


def rule_file(prepared: Prepared, plain: PlainModel, rules: Tree) -> RuleSet:
    reading, log = prepared.settings.model_dump(include={"target", "keep", "derive"}), prepared.inputs.log
    columns = Columns(**asdict(log.rows.roles), date_order=log.date_order, decimal=log.decimal)
    return RuleSet(format_version=2, **reading, columns=columns, reference=plain.reference, rules=rules)


def _trial_runner(prepared: Prepared, plain: PlainModel, with_losses: bool) -> TrialRunner:
    settings, split = prepared.settings, prepared.split
    prepared.reporter.tell("doing", "Computing signals")
    parts = [(split.train, split.validation), *inner_folds(split)]
    matchers = plain.workers.map(lambda part: matcher_on(part[0], plain, with_losses), parts)
    folds = []
    for (pairs, holdout), matcher in zip(parts, matchers, strict=True):
        numbers = positions(pairs.user_ids, split.train.user_ids)
        folds.append(Fold(holdout, matcher, numbers[np.unique(holdout.relevant.users)]))
    models = (plain.backbone.plain.settings, plain.backbone.with_losses)
    return TrialRunner(folds, *models, settings.eraser_alpha, settings.seed, plain.workers, prepared.effort)


def _profile(prepared: Prepared, withheld: tuple[str, ...], matcher: PairMatcher) -> Profile:
    settings, target, train = prepared.settings, prepared.split.target, prepared.split.train.interactions
    return Profile(
        train.n_users,
        train.n_items,
        len(train),
        target,
        target and matcher.complement(target),
        (*settings.ignore, *withheld),
        settings.max_drop,
        settings.max_rules,
        loss_signals_only=settings.preset == "paper",
        removal_only=settings.preset == "paper",
        sampled=prepared.split.sample.partial,
    )
