"""Finding the bots, crawlers and rings in a log that was read, and the rules that drop them."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ruleagent.auditing.activity import Activity, find_rating_column
from ruleagent.auditing.detection import FLAG_THRESHOLD, KINDS
from ruleagent.auditing.findings import AuditFindings
from ruleagent.auditing.listing import count_accounts, headline
from ruleagent.core.arrays import Floats
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import release_free_memory
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Pairs, positions
from ruleagent.logs.log import id_type
from ruleagent.rules.schema import Rule
from ruleagent.rules.signals.accounts import AccountSignals, signal_of
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.runs.steps.inputs import Inputs

# If flagged accounts have more than this share of the pairs, the detectors may be at fault.
_DOUBTFUL_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Accounts:
    """The result of looking for suspicious accounts in a log."""

    findings: AuditFindings
    # A row for each account.
    table: pa.Table
    signals: AccountSignals

    @property
    def flagged_ids(self) -> pa.Array:
        return self.findings.user_ids.filter(self.findings.flagged)

    def describe(self, pairs: Pairs, weights: Floats) -> dict[str, Any]:
        """The `accounts` entry of the summary: counts, and whether the weights drop all flagged accounts."""
        theirs = weights[(positions(pairs.user_ids, self.flagged_ids) >= 0)[pairs.interactions.users]]
        dropped = len(theirs) > 0 and not theirs.any()
        return count_accounts(self.table) | {"rating_column": self.findings.rating_column, "dropped": dropped}

    def removal_rule(self, rule_id: str) -> Rule:
        """A group of rules that gives flagged accounts weight 0, for every kind that this log could show."""
        children = tuple(
            Rule(
                id=f"{rule_id}.{number}",
                label=f"An account that {KINDS[kind].does} does not count",
                when=f"{write_term(signal_of(kind, self.findings.rating_column))} >= {FLAG_THRESHOLD}",
                weight=0,
            )
            for number, kind in enumerate(self.findings.detections, 1)
        )
        why = "This is policy: bots predict themselves well, so it need not show a gain."
        label = "Flagged accounts do not count"
        return Rule(id=rule_id, kind="malicious", label=label, why=why, children=children)

    def flagged_until(self, time: int | None) -> pa.Array:
        """The IDs of the accounts that the rows up to this time would flag; with None, all the rows."""
        if time is None:
            return self.flagged_ids
        findings = AuditFindings.of(Activity(self.signals.until(time).log, self.findings.rating_column))
        return findings.user_ids.filter(findings.flagged)


def find_accounts(inputs: Inputs, settings: Settings, reporter: Reporter) -> Accounts:
    """Runs the account detectors on the log and any validation file, and reports what they flag."""
    log, pairs, user = inputs.log, inputs.all_pairs, inputs.log.rows.roles.user
    ratings = find_rating_column(pairs.events, settings, log.raw.has_header)
    if user in ("ra_suspicion", "ra_flagged", "ra_kind", "ra_group"):
        raise InputError(f"The user column is called {user}, as a result is. Rename it.")
    reporter.tell("doing", "Looking for accounts that do not belong")
    findings = AuditFindings.of(Activity(pairs, ratings, log.titles and log.titles.of(pairs.item_ids)))
    release_free_memory()
    table = findings.table(user, id_type(log, user))
    untimed = " With no times, speed and regularity are not judged." * (pairs.events.times is None)
    rated = f" Ratings are read from {ratings}." * (ratings is not None)
    reporter.tell("result", headline(count_accounts(table)) + untimed + rated)
    if (share := float(findings.flagged[pairs.interactions.users].mean())) > _DOUBTFUL_SHARE:
        reporter.note(
            f"Flagged accounts have {share:.0%} of the pairs. So many may be a habit of this log that the "
            "detectors do not know. Read their reasons before you drop them."
        )
    known = {signal_of(kind, ratings): found.suspicion for kind, found in findings.detections.items()}
    return Accounts(findings, table, AccountSignals(pairs, known))
