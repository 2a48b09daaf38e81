"""The audit of a log that is on disk in shards of whole users.

A sample's audit finds the log's habits, such as duplicates or fees, and its conditions then name the rows of
every shard. What lies in a few accounts would be missed by a sample, so all accounts are examined: for rings
and placeholders together, and for the rest a shard at a time.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.auditing import declared_bots, placeholders, rings
from ruleagent.auditing.accounts import AccountFindings
from ruleagent.auditing.activity import Activity, pair_indices
from ruleagent.auditing.audit import (
    Audit,
    account_condition,
    describe_finding,
    describe_skipped_dates,
    drop_rules_of,
    plain_finding,
)
from ruleagent.auditing.check import AuditedLog, Finding, shown
from ruleagent.auditing.detection import Detection
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.settings import ACCOUNT_ISSUES, ISSUES, Issue
from ruleagent.logs.events import DistinctPairs, Events, Interactions, positions
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import Numbers, Texts
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Comparison, comparisons, join
from ruleagent.rules.dropping import DropMatcher
from ruleagent.rules.reasons import issue_heading
from ruleagent.rules.schema import DropRule
from ruleagent.rules.signals.accounts import KIND_OF, KINDS
from ruleagent.rules.signals.terms import Column, Signal

# The one detector that compares each account with all others.
_RING: Issue = "ring"
# A finding, with what is shown of it.
_Entry = tuple[Issue, Finding, dict[str, Any]]


@dataclass(frozen=True, eq=False)
class ShardSurvey:
    """What the audit of a whole log needs of one shard."""

    accounts: AccountFindings
    bots: list[_Entry]
    # For each account: its rows, the periods that it is active in, and its pairs.
    rows: Ints
    periods: Ints
    degrees: Ints
    # For each pair: its item, as the whole log numbers it, and its first time and its rating.
    items: Ints
    times: Ints | None
    ratings: Floats | None

    @classmethod
    def of(cls, log: AuditedLog, item_ids: pa.Array) -> "ShardSurvey":
        """`item_ids` are those of the whole log."""
        pairs, activity = log.pairs, Activity(log.pairs, log.rating_column)
        accounts = log.judge_accounts([kind for kind in KINDS if kind != _RING])
        bots: list[_Entry] = [
            ("declared_bot", found, describe_finding(log, "declared_bot", found))
            for found in declared_bots.find(log)
        ]
        users = positions(pairs.user_ids, log.events.users.labels)
        rows = np.bincount(log.events.users.codes[log.left], minlength=len(log.events.users.labels))
        periods = rows if log.events.times is None else placeholders.periods_active(log)
        items = positions(pairs.item_ids, item_ids)[pairs.interactions.items]
        own = (rows[users], periods[users], activity.user_degrees)
        return cls(accounts, bots, *own, items, activity.times, activity.ratings)


class ShardedAudit:
    """All that is wrong with a log in shards. Its findings have no rows, which `name_rows` gives."""

    def __init__(
        self, sample: Audit, surveys: list[ShardSurvey], user_ids: pa.Array, item_ids: pa.Array, id_type: str
    ) -> None:
        """The IDs are the whole log's, in order. It empties `surveys`, so that no pair is held twice."""
        roles, rating = sample.suspicion.events.roles, sample.accounts.rating_column
        places = [positions(own.accounts.user_ids, user_ids) for own in surveys]

        def by_user(parts: Iterable[Any]) -> Any:
            return np.concatenate(list(parts))[np.argsort(np.concatenate(places))]

        kinds, bots = list(surveys[0].accounts.detections), [bot for own in surveys for bot in own.bots]
        signals = {kind: by_user(own.accounts.signals[kind] for own in surveys) for kind in kinds}
        detections = {
            kind: _merged([own.accounts.detections[kind] for own in surveys], places) for kind in kinds
        }
        rows, periods = by_user(own.rows for own in surveys), by_user(own.periods for own in surveys)
        degrees = by_user(own.degrees for own in surveys)
        pairs = _first_events(surveys, places, degrees, roles, rating, (user_ids, item_ids))
        activity = Activity(pairs, rating)
        detections[_RING] = rings.detect(activity)
        signals[_RING] = detections[_RING].suspicion
        ordered = {kind: detections[kind] for kind in KINDS if kind in detections}
        self.accounts = AccountFindings(user_ids, rating, ordered, signals)
        self.accounts_table = self.accounts.table(activity, roles.user, id_type)
        entries = [
            *_merged_bots(bots),
            *_placeholder_users(roles.user, user_ids, rows, periods),
            *_habits(sample, roles.user),
            *_flagged_accounts(self.accounts, roles.user),
        ]
        self._entries = sorted(entries, key=lambda entry: ISSUES.index(entry[0]))
        # A row's place in these lists gives its issue, its reason and the number of its finding.
        self.issues, self.reasons, self._finding_of = list[str](), list[str](), list[int]()
        for number, (issue, finding, _) in enumerate(self._entries):
            texts = [f"{issue_heading(issue)}: {text}" for text in finding.reasons or [finding.label]]
            self.reasons += texts
            self.issues += [issue] * len(texts)
            self._finding_of += [number] * len(texts)

    def suspicion(self, signal: Signal, ids: pa.Array) -> Floats:
        """The suspicion of each of these accounts, as rules read it."""
        return np.append(self.accounts.signals[KIND_OF[signal.name]], 0)[
            positions(ids, self.accounts.user_ids)
        ]

    def drop_rules(self, issues: Collection[str]) -> list[DropRule]:
        return drop_rules_of([entry[:2] for entry in self._entries], issues)

    def name_rows(self, events: Events) -> Ints:
        """For each event of a shard, the place of its issue and its reason, or -1."""
        places, matcher = np.full(len(events), -1, np.int32), DropMatcher(events, self.suspicion)
        for number, (issue, finding, _) in enumerate(self._entries):
            # An account's finding with no reasons has flagged nobody.
            if finding.when is not None and (finding.reasons or issue not in ACCOUNT_ISSUES):
                rows = np.flatnonzero(matcher.take(finding.when))
                places[rows] = self._finding_of.index(number)
                if issue in ACCOUNT_ISSUES:
                    flagged = self.accounts.user_ids.take(sorted(self.accounts.detections[issue].reasons))
                    places[rows] += positions(events.users.labels, flagged)[events.users.codes[rows]]
        return places

    def describe(self, named: Ints, dropped: Ints, default_dates: int) -> list[dict[str, Any]]:
        """The findings as plain data. The arrays count the rows at each place: all, and those dropped."""
        rows, gone = (np.bincount(self._finding_of, own, len(self._entries)) for own in (named, dropped))
        findings = [
            described | {"rows": int(count), "dropped_rows": int(lost)}
            for (_, finding, described), count, lost in zip(self._entries, rows, gone, strict=True)
            if count or finding.when is None
        ]
        return findings + [describe_skipped_dates(default_dates) | {"dropped_rows": 0}] * bool(default_dates)


def _merged(detections: list[Detection], places: list[Ints]) -> Detection:
    """One detector's results for the shards, whose accounts have these places in the whole log, as one."""
    strength, reasons, unusual = np.empty(sum(map(len, places))), dict[int, str](), dict[int, str]()
    for detection, place in zip(detections, places, strict=True):
        strength[place] = detection.strength
        reasons |= {int(place[user]): text for user, text in detection.reasons.items()}
        unusual |= {int(place[user]): text for user, text in detection.unusual.items()}
    return Detection(strength, reasons, unusual=unusual)


def _first_events(
    surveys: list[ShardSurvey],
    places: list[Ints],
    degrees: Ints,
    roles: Roles,
    rating: str | None,
    ids: tuple[pa.Array, pa.Array],
) -> DistinctPairs:
    """The pairs of all the shards, each as one event with its first time and its rating."""
    users = np.repeat(np.arange(len(degrees), dtype=np.int32), degrees)
    items = np.empty(len(users), np.int32)
    times = None if surveys[0].times is None else np.empty(len(users), np.int64)
    ratings = None if rating is None else np.full(len(users), np.nan)
    whole = Interactions(users, items, len(ids[0]), len(ids[1]))
    for place in reversed(places):
        survey, own = surveys.pop(), pair_indices(whole, place)
        for array, part in ((items, survey.items), (times, survey.times), (ratings, survey.ratings)):
            if array is not None and part is not None:
                array[own] = part
    events = Events(roles, Texts(users, ids[0]), Texts(items, ids[1]), times, {})
    return DistinctPairs(
        events if ratings is None else replace(events, columns={str(rating): Numbers(ratings)})
    )


def _habits(sample: Audit, user: str) -> Iterator[_Entry]:
    """The sample's findings that are not about single accounts."""
    for (issue, finding), described in zip(sample.findings, sample.described, strict=True):
        of_one_user = (
            issue == "placeholder"
            and isinstance(when := finding.when, Comparison)
            and when.term == Column(user)
        )
        if not (of_one_user or issue in (*ACCOUNT_ISSUES, "declared_bot")):
            evidence = f"Among the sampled users: {finding.evidence}"
            yield issue, Finding(finding.label, evidence, finding.when), described | {"evidence": evidence}


def _merged_bots(bots: list[_Entry]) -> Iterator[_Entry]:
    """One finding for each column of user agents, with the crawlers that any shard has in it."""
    tests = dict.fromkeys(test for _, found, _ in bots if found.when for test in comparisons(found.when))
    for column in dict.fromkeys(test.term for test in tests):
        own = [test for test in tests if test.term == column]
        issue, found, described = next(
            bot for bot in bots if bot[1].when and own[0] in comparisons(bot[1].when)
        )
        when, evidence = join("or", *own), f"Among a part of the users: {found.evidence}"
        yield (
            issue,
            Finding(found.label, evidence, when),
            described | {"evidence": evidence, "when": str(when)},
        )


def _placeholder_users(column: str, ids: pa.Array, rows: Ints, periods: Ints) -> Iterator[_Entry]:
    for text, largest in placeholders.placeholder_ids(ids, rows, lambda: periods, of_users=True):
        own = counted(int(rows[ids.index(text).as_py()]), "row")
        evidence = f"The user {shown(text)!r} has {own}. The largest real user has {largest:,}."
        finding = Finding(placeholders.MANY_PEOPLE, evidence, Comparison(Column(column), "=", text))
        yield "placeholder", finding, plain_finding("placeholder", finding)


def _flagged_accounts(accounts: AccountFindings, user: str) -> Iterator[_Entry]:
    """A finding for each detector, with a reason for each flagged account in the order of their IDs."""
    for kind in (kind for kind in ACCOUNT_ISSUES if kind in accounts.detections):
        detection, evidence = accounts.detections[kind], ""
        if users := sorted(detection.reasons):
            first = users[int(detection.strength[users].argmax())]
            evidence = f"{counted(len(users), 'account')}. "
            evidence += f"User {shown(accounts.user_ids[first].as_py())}: {detection.reasons[first]}."
        when, reasons = (
            account_condition(accounts, kind, user),
            tuple(map(detection.reasons.__getitem__, users)),
        )
        finding = Finding(f"its account {KINDS[kind].does}", evidence, when, reasons=reasons)
        yield kind, finding, plain_finding(kind, finding)
