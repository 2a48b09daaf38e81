"""The search of `discover`. A language model may drop rows, and the agent then learns on what is left."""

import math
import time
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from ruleagent.agent.actions import Actions
from ruleagent.agent.memory import ActionMemory, SearchOutcome, Stop
from ruleagent.agent.reasoner import Reasoner, ReasonerContext
from ruleagent.agent.reasoners import ReasonerFactory
from ruleagent.agent.tools.session import MOST_DROPPED, DropTrial, ToolUser
from ruleagent.auditing.check import AuditedLog
from ruleagent.core.arrays import Ints
from ruleagent.rules.dropping import dropped_by
from ruleagent.rules.editing import Tree, renumbered
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.schema import DropRule
from ruleagent.runs.steps.cleaning import log_to_audit
from ruleagent.runs.steps.confirmation import confirm_on_whole_log
from ruleagent.runs.steps.drop_effect import effect_on_validation
from ruleagent.runs.steps.prepare import PreparedRun, with_proposed_drops
from ruleagent.runs.steps.search import SearchContext, SearchResult


def discover_rules(
    prepared: PreparedRun, open_reasoner: ReasonerFactory, with_recipe: bool = True
) -> SearchResult:
    """The search step of `discover`: the agent finds rules, which are then confirmed on the whole log."""
    # A function of its own, so that the search's folds and models are freed before the confirmation.
    return confirm_on_whole_log(_search(prepared, open_reasoner, with_recipe))


def _search(prepared: PreparedRun, open_reasoner: ReasonerFactory, with_recipe: bool) -> SearchResult:
    settings, split = prepared.settings, prepared.split
    task = ReasonerContext(
        settings, prepared.inputs.describe(), split.train_and_valid, len(split.train), prepared.reporter
    )
    with open_reasoner(task) as reasoner:
        discovery = Discovery(prepared, reasoner)
        stopped_by = reasoner.lead(discovery) if isinstance(reasoner, ToolUser) else None
        return discovery.result(reasoner.name, stopped_by, with_recipe)


class Discovery:
    """One search on one log, from its audit to its rules. It is the `Session` that the tools work on."""

    def __init__(self, prepared: PreparedRun, reasoner: Reasoner) -> None:
        """`reasoner` makes the choices of the loop."""
        self.prepared = self._without_proposed = prepared
        self.settings, self.reporter, self._reasoner = prepared.settings, prepared.reporter, reasoner
        self.training, cleaning = prepared.split.train, prepared.split.cleaning
        assert cleaning.audit is not None
        dropped = {rule.when for rule in cleaning.rules}
        self.findings = [
            described | {"label": finding.label, "dropped": described["when"] in dropped}
            for finding, described in cleaning.audit.reported()
        ]
        self.drop_rules: tuple[DropRule, ...] = ()
        self.history, self.questions = ActionMemory(), list[str]()
        self.deadline = time.monotonic() + (self.settings.max_seconds or math.inf)
        # A trial's split is kept for the commit that usually follows.
        self._prepared_with = lru_cache(1)(lambda rules: with_proposed_drops(prepared, rules))
        self._learned: tuple[SearchContext, Actions, Stop] | None = None
        self._start: Tree | None = None

    @property
    def is_learned(self) -> bool:
        return self._learned is not None

    def agent(self) -> Actions:
        return self._learn()[1]

    def baseline_scores(self) -> dict[str, float]:
        return self._learn()[0].baseline_scores

    def titles_of(self, items: pa.Array) -> pa.Array | None:
        return self._as_audited.titles_of(items)

    @cached_property
    def _as_audited(self) -> AuditedLog:
        return log_to_audit(self.prepared.inputs, self.settings, self.training)

    def dropped_by(self, rules: tuple[DropRule, ...]) -> Ints:
        return dropped_by(rules, self.training.events, self._without_proposed.split.cleaning.suspicion)

    def try_drop_rules(self, rules: tuple[DropRule, ...]) -> DropTrial:
        split, places = self._without_proposed.split, self.dropped_by(rules)
        _, earlier = split.dropped.get(split.train, (None, np.zeros(0, np.int16)))
        taken = (places != NO_RULE).sum() + _count_taken_by_models(split.cleaning.rules, earlier)
        if (share := taken / (len(places) + len(earlier))) > MOST_DROPPED or (places == NO_RULE).all():
            return DropTrial(share, None)
        self.reporter.tell("doing", "Training without the rows that the model would drop")
        prepared, first = self._prepared_with(rules), len(split.cleaning.rules)
        places_in_split = range(first, first + len(rules))
        return DropTrial(share, effect_on_validation(prepared.split, places_in_split, prepared.workers))

    def set_drop_rules(self, rules: tuple[DropRule, ...]) -> None:
        self.prepared = self._prepared_with(rules) if rules else self._without_proposed
        if self._learned:
            # The learner does best from scratch. But the model's edits must stay, and time may run out.
            memory = self.agent().memory.rules
            edited = any(trial.kept and trial.proposal.by != "builtin" for trial in memory.trials)
            edited |= any(rule.label for rule in memory.in_force) or self._start is not None
            self._start = renumbered(memory.in_force) if edited or self.settings.max_seconds else None
        self.drop_rules, self._learned = rules, None

    def result(self, reasoner: str, stopped_by: Stop | None = None, with_recipe: bool = True) -> SearchResult:
        """The finished search. `stopped_by` is why a model stopped, if one has led it."""
        self._keep_drops_within_limit()
        context, _, end_of_loop = self._learn()
        in_force, usage = context.trials.in_force, self._reasoner.usage()
        outcome = SearchOutcome(
            renumbered(in_force.rules),
            in_force.reviews,
            self.history.steps,
            stopped_by or end_of_loop,
            reasoner,
            usage,
            tuple(self.questions),
        )
        return context.result(outcome, with_recipe)

    def _learn(self) -> tuple[SearchContext, Actions, Stop]:
        """Tunes the plain model and runs the loop, once for each set of drop rules."""
        if self._learned is None:
            began = time.monotonic()
            context = SearchContext.build(self.prepared)
            # --max-seconds is for the search, and not for tuning.
            self.deadline += time.monotonic() - began
            start = context.given_rules() if self._start is None else self._start
            self._learned = context, *context.run_agent(self._reasoner, self.history, start, self.deadline)
        return self._learned

    def _keep_drops_within_limit(self) -> None:
        """Strikes out the model's latest drop rules while they take too much of the whole log.

        Trials count only training rows, as a refusal must tell the model nothing of the later ones.
        """
        while self.drop_rules:
            cleaner = self.prepared.cleaner
            share = _count_taken_by_models(cleaner.rules, cleaner.dropped_by) / len(cleaner.dropped_by)
            if share <= MOST_DROPPED:
                return
            self.reporter.note(
                f"The model's drop rules take {share:.1%} of the whole log, and the limit is "
                f"{MOST_DROPPED:.0%}. So its rule {self.drop_rules[-1].id} was struck out."
            )
            self.set_drop_rules(self.drop_rules[:-1])


def _count_taken_by_models(rules: tuple[DropRule, ...], dropped_by: Ints) -> int:
    """How many rows a language model's rules take. Those from an earlier run's rule file count too."""
    return int(np.isin(dropped_by, [place for place, rule in enumerate(rules) if rule.author]).sum())
