"""A run's audit and its drop rules: those of the whole log, and those that no test row had a say in."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.auditing.accounts import AccountFindings
from ruleagent.auditing.activity import Activity, find_rating_column
from ruleagent.auditing.audit import Audit, describe_skipped_dates
from ruleagent.auditing.check import AuditedLog
from ruleagent.auditing.listing import count_accounts, headline
from ruleagent.auditing.placeholders import skipped_for_a_default_date
from ruleagent.auditing.sharded import ShardedAudit, ShardSurvey
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.cache import digest
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import release_free_memory
from ruleagent.core.settings import NO_COLUMN, Issue, Settings
from ruleagent.logs.arithmetic import parse_formula
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.log import id_type
from ruleagent.rules.dropping import dropped_by
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import DropRule, Found
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.inputs import Inputs
from ruleagent.runs.steps.splitting import Cleaning

# If flagged accounts have more than this share of the pairs, the detectors may be at fault.
_DOUBTFUL_SHARE = 0.1


def log_to_audit(inputs: Inputs, settings: Settings, pairs: Pairs) -> AuditedLog:
    """These pairs of the inputs as the checks see them, with any ratings, titles and target."""
    events, matcher = pairs.events, PairMatcher(SignalTable(pairs))
    ratings = find_rating_column(events, settings, inputs.log.raw.has_header)
    derived = [parse_formula(formula).name for formula in settings.derive]
    on_target = inputs.objective.on_target(matcher) if inputs.objective.target else None
    return AuditedLog(pairs, events.ignored(settings.ignore), derived, ratings, inputs.log.titles, on_target)


def accounts_table(inputs: Inputs, findings: AccountFindings) -> pa.Table:
    """A row for each account of the log and any validation file."""
    user = inputs.log.rows.roles.user
    return findings.table(Activity(inputs.all_pairs, findings.rating_column), user, id_type(inputs.log, user))


def report_accounts(inputs: Inputs, findings: AccountFindings, reporter: Reporter) -> None:
    """Tells how many accounts are flagged. It refuses a user column that `accounts_table` would overwrite."""
    pairs, user, ratings = inputs.all_pairs, inputs.log.rows.roles.user, findings.rating_column
    if user in ("ra_suspicion", "ra_flagged", "ra_kind", "ra_group"):
        raise InputError(f"The user column is called {user}, as a result is. Rename it.")
    untimed = " With no times, speed and regularity are not judged." * (pairs.events.times is None)
    rated = f" Ratings are read from {ratings}." * (ratings is not None)
    reporter.tell("result", headline(count_accounts(findings.explanations)) + untimed + rated)
    flagged = positions(pairs.user_ids, findings.flagged_ids) >= 0
    if (share := float(flagged[pairs.interactions.users].mean())) > _DOUBTFUL_SHARE:
        reporter.note(
            f"Flagged accounts have {share:.0%} of the pairs. So many may be a habit of this log that the "
            "detectors do not know. Read their reasons before you drop them."
        )


def _audit_shards(inputs: Inputs, settings: Settings, of_sample: Audit, reporter: Reporter) -> ShardedAudit:
    """Audits all of a log that is too large for memory."""
    large, rating = inputs.large, of_sample.accounts.rating_column or NO_COLUMN
    assert large is not None
    # Every shard must read the same ratings.
    settings = settings.model_copy(update={"rating_col": rating})

    def survey(events: Events, _: Ints) -> ShardSurvey:
        return ShardSurvey.of(log_to_audit(inputs, settings, Pairs(events)), large.item_ids)

    surveys = list(large.map("Auditing every account", survey))
    reporter.tell("doing", "Looking for rings among all accounts")
    user_type = id_type(inputs.log, inputs.log.rows.roles.user)
    return ShardedAudit(of_sample, surveys, large.user_ids, large.item_ids, user_type)


def with_free_ids(rules: Iterable[DropRule], taken: Collection[str]) -> tuple[DropRule, ...]:
    """The rules, where any id that is taken or repeated has gained a number."""
    named = dict[str, DropRule]()
    for rule in rules:
        names = (rule.id if number == 1 else f"{rule.id}-{number}" for number in count(1))
        name = next(name for name in names if name not in taken and name not in named)
        named[name] = rule.model_copy(update={"id": name})
    return tuple(named.values())


@dataclass(frozen=True, eq=False)
class Cleaner:
    """The audit of a run's whole log, with the rows that the run's final drop rules take from it."""

    inputs: Inputs
    settings: Settings
    audit: Audit
    # The rule file's own, and the kinds of finding to drop as well.
    given: tuple[DropRule, ...]
    issues: frozenset[Issue]
    # If `inputs` are the sample of a log that is too large for memory: the audit of all of it.
    sharded: ShardedAudit | None = None
    # Off where a comparison with other work must score every account.
    skips_flagged: bool = True
    # A language model's, which run last.
    proposed: tuple[DropRule, ...] = ()
    _before_test: dict[str, Audit] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        inputs: Inputs,
        settings: Settings,
        reporter: Reporter,
        given: tuple[DropRule, ...],
        issues: Collection[Issue],
    ) -> "Cleaner":
        """Audits the log and any validation file."""
        reporter.tell("doing", "Auditing the log")
        audit = Audit.of(log_to_audit(inputs, settings, inputs.all_pairs))
        sharded = _audit_shards(inputs, settings, audit, reporter) if inputs.large else None
        release_free_memory()
        report_accounts(inputs, (sharded or audit).accounts, reporter)
        return cls(inputs, settings, audit, given, frozenset(issues), sharded)

    @property
    def _of_whole_log(self) -> Audit | ShardedAudit:
        return self.sharded or self.audit

    def accounts_table(self) -> pa.Table:
        """A row for each account of the whole log."""
        return (
            self.sharded.accounts_table if self.sharded else accounts_table(self.inputs, self.audit.accounts)
        )

    def _rules_from(self, audit: Audit | ShardedAudit) -> tuple[DropRule, ...]:
        """The given drop rules, then those of this audit that they lack, and then a model's."""
        known = {rule.when for rule in self.given}
        new = (rule for rule in audit.drop_rules(self.issues) if rule.when not in known)
        return with_free_ids((*self.given, *new, *self.proposed), taken=())

    @cached_property
    def dropped_by(self) -> Ints:
        """For each event of `inputs.all_pairs`, the place among `rules` of the one that drops it."""
        audit = self._of_whole_log
        return dropped_by(self._rules_from(audit), self.inputs.all_pairs.events, audit.suspicion)

    @cached_property
    def rules(self) -> tuple[DropRule, ...]:
        """The run's drop rules, each with the share of the rows that it takes."""
        rules = self._rules_from(self._of_whole_log)
        shares = np.bincount(self.dropped_by - NO_RULE, minlength=len(rules) + 1)[1:] / len(self.dropped_by)
        found = (Found(share=round(share, 6)) for share in shares)
        return tuple(rule.model_copy(update={"found": own}) for rule, own in zip(rules, found, strict=True))

    @cached_property
    def all_pairs(self) -> Pairs:
        """The pairs of the rows that are left, which the last refit trains on."""
        if not (kept := self.dropped_by == NO_RULE).any():
            raise InputError("The drop rules take every row. Loosen them, or pass --drop none.")
        return self.inputs.all_pairs if kept.all() else Pairs(self.inputs.all_pairs.events.where(kept))

    def before_test(self, is_test: Mask) -> tuple[Cleaning, Pairs]:
        """The cleaning from an audit that never sees these events of `inputs.all_pairs`; and `all_pairs`."""
        audit, events = self.audit, self.inputs.all_pairs.events
        if is_test.any():
            if (key := digest(is_test)) not in self._before_test:
                own = Audit.of(log_to_audit(self.inputs, self.settings, Pairs(events.where(~is_test))))
                # On the log's own events, so that the copy is freed.
                suspicion = replace(own.suspicion, events=events, judged=~is_test)
                self._before_test[key] = replace(own, suspicion=suspicion)
                release_free_memory()
            audit = self._before_test[key]
        before, in_test = (
            own.accounts.flagged_ids if self.skips_flagged else None for own in (audit, self.audit)
        )
        return Cleaning(self._rules_from(audit), audit.suspicion, before, in_test, audit), self.all_pairs

    def describe_accounts(self, weights: Floats, pairs: Pairs) -> dict[str, Any]:
        """The `accounts` entry of the summary: counts, and whether no flagged account has any weight left."""
        found = self._of_whole_log.accounts
        theirs = weights[(positions(pairs.user_ids, found.flagged_ids) >= 0)[pairs.interactions.users]]
        dropped = bool(found.flagged.any()) and not theirs.any()
        return count_accounts(found.explanations) | {"rating_column": found.rating_column, "dropped": dropped}

    def describe_findings(self) -> list[dict[str, Any]]:
        """The audit's findings as plain data, each with the number of its rows that are dropped."""
        findings = [
            described | {"dropped_rows": int((self.dropped_by[finding.rows] != NO_RULE).sum())}
            for finding, described in self.audit.reported()
        ]
        skipped = len(skipped_for_a_default_date(self.inputs.log))
        return [*findings, describe_skipped_dates(skipped) | {"dropped_rows": 0}] if skipped else findings
