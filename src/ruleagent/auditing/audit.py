"""Runs every check on one log, and gives its findings as drop rules, as reasons and as plain data."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruleagent.auditing import (
    bursts,
    declared_bots,
    duplicates,
    incidents,
    odd_items,
    placeholders,
    reversals,
)
from ruleagent.auditing.accounts import AccountFindings, AccountSignals
from ruleagent.auditing.check import AuditedLog, Finding, cell, shown
from ruleagent.core.arrays import Ints
from ruleagent.core.settings import ACCOUNT_ISSUES, ISSUES, Issue
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Comparison, Condition, terms_in
from ruleagent.rules.reasons import issue_heading
from ruleagent.rules.schema import DropRule
from ruleagent.rules.signals.accounts import FLAG_THRESHOLD, KINDS, signal_of
from ruleagent.rules.signals.terms import Column, columns_of

# The account detectors are in `accounts.DETECTORS`.
CHECKS: dict[Issue, Callable[[AuditedLog], Iterator[Finding]]] = {
    "declared_bot": declared_bots.find,
    "placeholder": placeholders.find,
    "odd_item": odd_items.find,
    "duplicate": duplicates.find,
    "reversal": reversals.find,
    "incident": incidents.find,
    "burst": bursts.find,
}
_ADVICE: dict[str, str] = {
    "declared_bot": "Filter crawlers where the log is written.",
    "placeholder": "Look for where the default is filled in, and write a null there.",
    "odd_item": "See whether you would recommend these items.",
    "duplicate": "Look for the source that sends events twice.",
    "reversal": "Do not count returned orders as sales.",
    "incident": "Ask what changed at that time.",
    "burst": "See whether these are imports, which can hold real tastes with false times.",
} | dict.fromkeys(
    ACCOUNT_ISSUES, "Read the reasons that the command accounts gives: an unusual account may be real."
)
_EXAMPLES, _MOST_CELLS = 3, 4


@dataclass(frozen=True, eq=False)
class Audit:
    """All that is wrong with one log's events. No event is in two findings."""

    findings: list[tuple[Issue, Finding]]
    accounts: AccountFindings
    # The detectors' suspicion of each account, for the rules that read it.
    suspicion: AccountSignals
    described: list[dict[str, Any]]

    @classmethod
    def of(cls, log: AuditedLog) -> "Audit":
        """Runs the checks in the order of `ISSUES`."""
        accounts, findings = log.judge_accounts(), list[tuple[Issue, Finding]]()
        for kind, suspicion in accounts.signals.items():
            log.suspicion.known[signal_of(kind, log.rating_column)] = accounts.user_ids, suspicion
        for issue in ISSUES:
            found = CHECKS[issue](log) if issue in CHECKS else _flagged_accounts(log, accounts, issue)
            findings += [(issue, finding) for finding in found]
        return cls(findings, accounts, log.suspicion, [describe_finding(log, *own) for own in findings])

    def drop_rules(self, issues: Collection[str]) -> list[DropRule]:
        return drop_rules_of(self.findings, issues)

    def reported(self) -> list[tuple[Finding, dict[str, Any]]]:
        """The findings that have something to show, each with its issue, evidence and more as plain data."""
        every = zip(self.findings, self.described, strict=True)
        return [(finding, own) for (_, finding), own in every if len(finding.rows) or finding.when is None]

    def by_event(self) -> tuple[Ints, list[str], list[str]]:
        """For each event, the place of its issue and its reason in two lists, or -1; and those lists."""
        places, issues, reasons = np.full(len(self.suspicion.events), -1, np.int32), list[str](), list[str]()
        for issue, finding in self.findings:
            places[finding.rows] = len(reasons) + (0 if finding.reason_of is None else finding.reason_of)
            reasons += [f"{issue_heading(issue)}: {text}" for text in finding.reasons or [finding.label]]
            issues += [issue] * (len(reasons) - len(issues))
        return places, issues, reasons


def drop_rules_of(findings: Iterable[tuple[Issue, Finding]], issues: Collection[str]) -> list[DropRule]:
    """The rules that drop these kinds of finding, each with its kind as its id."""
    return [
        DropRule(id=issue, issue=issue, label=finding.label, when=str(finding.when))
        for issue, finding in findings
        if issue in issues and finding.when is not None
    ]


def account_condition(accounts: AccountFindings, kind: str, user: str) -> Condition:
    """The condition that one detector flags an account, less those that only the target has spared."""
    when: Condition = Comparison(signal_of(kind, accounts.rating_column), ">=", FLAG_THRESHOLD)
    spared = (accounts.signals[kind] >= FLAG_THRESHOLD) & (
        accounts.detections[kind].suspicion < FLAG_THRESHOLD
    )
    ids = tuple(accounts.user_ids.filter(spared).to_pylist())
    return when & Comparison(Column(user), "not in", ids) if ids else when


def _flagged_accounts(log: AuditedLog, accounts: AccountFindings, kind: str) -> Iterator[Finding]:
    """One account detector's finding, if the log allows it. Even an empty one has a rule for later logs."""
    if (detection := accounts.detections.get(kind)) is None:
        return
    when = account_condition(accounts, kind, log.events.roles.user)
    rows = log.name_rows(when) if detection.reasons else np.zeros(0, np.int64)
    users, reason_of = np.unique(log.pairs.interactions.users[log.pairs.of_event[rows]], return_inverse=True)
    reasons, evidence = tuple(detection.reasons[user] for user in users.tolist()), ""
    if reasons:
        first = int(detection.strength[users].argmax())
        evidence = f"{counted(len(users), 'account')}{log.dates(rows)}. "
        evidence += f"User {shown(accounts.user_ids[users[first]].as_py())}: {reasons[first]}."
    yield Finding(f"its account {KINDS[kind].does}", evidence, when, rows, reasons, reason_of)


def describe_skipped_dates(count: int) -> dict[str, Any]:
    """The finding, as plain data, for so many rows that were skipped as their time is a default."""
    evidence = f"{counted(count, 'row')} with a time such as 0, which is no date. They are skipped."
    return plain_finding("placeholder", Finding("", evidence)) | {"rows": count}


def plain_finding(issue: Issue, finding: Finding) -> dict[str, Any]:
    """One finding as plain data, without examples."""
    return {
        "issue": issue,
        "rows": len(finding.rows),
        "evidence": finding.evidence,
        "examples": [],
        "advice": _ADVICE[issue],
        "when": None if finding.when is None else str(finding.when),
    }


def describe_finding(log: AuditedLog, issue: Issue, finding: Finding) -> dict[str, Any]:
    """One finding as plain data, with a few of its rows as examples."""
    rows, roles = finding.rows, log.events.roles
    read = (column.name for term in terms_in([finding.when]) for column in columns_of(term))
    names = [name for name in dict.fromkeys(read) if name not in roles.names][:_MOST_CELLS]

    def example(row: int) -> dict[str, str]:
        (item,) = log.item_names(log.events.items.codes[row : row + 1])
        ids = {roles.user: cell(log.events, roles.user, row), roles.item: item}
        time = {str(roles.time): log.moment(log.times[row])[:19]} if log.is_dated else {}
        return ids | time | {name: cell(log.events, name, row) for name in names}

    spread = (
        rows[np.unique((np.arange(_EXAMPLES) + 0.5) * len(rows) // _EXAMPLES).astype(int)]
        if len(rows)
        else rows
    )
    # The first comes with another row of its pair, such as the return of an order.
    of_pair = rows[np.isin(log.pairs.of_event[rows], log.pairs.of_event[spread[:1]])][:2]
    examples = list(dict.fromkeys([*of_pair, *spread]))[:_EXAMPLES]
    return plain_finding(issue, finding) | {"examples": list(map(example, examples))}
