"""`evidence.json`: the figures and example rows that a report shows beyond the summary, bounded in size."""

import platform
from dataclasses import replace
from importlib.metadata import version
from itertools import zip_longest
from typing import Protocol

import numpy as np
import pyarrow as pa

from ruleagent.auditing.listing import finding_groups, finding_line
from ruleagent.backtest.arms import Arm
from ruleagent.backtest.folds import Fold
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.random_streams import generator
from ruleagent.logs.formats.cells import cast_to_text, plain_array
from ruleagent.logs.log import Log
from ruleagent.logs.splits import Holdout
from ruleagent.logs.values import Texts
from ruleagent.models.ranking import Ranking
from ruleagent.report import Json
from ruleagent.report.histograms import distribution_along_curve, distributions_of, hide_untested_labels
from ruleagent.report.wording import shortened
from ruleagent.rules.conditions import any_reads_losses, terms_in
from ruleagent.rules.judgement import NO_RULE, factor_where_firing
from ruleagent.rules.reasons import MOST_NAMED, reason_opening, reason_texts
from ruleagent.rules.reviews import ReviewedJudgement
from ruleagent.rules.schema import conditions_in, factors_of
from ruleagent.rules.signals.terms import columns_of

# A report lists so many of the audit's rows, of the suspicious accounts, and of the least trusted rows.
MOST_LISTED = 200
# A rule's examples stand at these quantiles of its factor, among so many of its pairs drawn at random.
_EXAMPLE_QUANTILES, _MOST_DRAWN = np.array([0.05, 0.5, 0.95]), 1000
# The median loss curve is taken on at most so many pairs, which bounds its cost.
_MOST_FOR_MEDIAN = 50_000
# These bound the size of the file: counts, and then lengths in characters.
_MOST_DETAILED_RULES, _MOST_COLUMNS, _MOST_OVERLAPS, _ACTIVITY_GROUPS = 24, 10, 3, 5
_LONGEST_CELL, _LONGEST_REASON, _LONGEST_FINDING = 60, 500, 1000
# Tail recall leaves out the most popular fifth of the items.
_HEAD_SHARE = 0.2
_LIBRARIES = ("numpy", "numba", "duckdb", "pyarrow")


class NamedRows(Protocol):
    """What the audit and the drop rules say of a log's rows."""

    @property
    def kept(self) -> Mask:
        """Marks the rows that are neither skipped nor dropped."""

    @property
    def places(self) -> Ints:
        """For each row, its place in `issues` and `reasons`, or -1."""

    @property
    def issues(self) -> pa.Array: ...

    @property
    def reasons(self) -> pa.Array: ...


def example_rows(
    log: Log, named: NamedRows, judgement: ReviewedJudgement, confidence: Floats, accounts: pa.Table
) -> Json:
    """What a report quotes: rows and accounts that the audit names, each rule's rows, the least trusted."""
    signals = judgement.matcher.signals
    pairs, rows_of_events = signals.pairs, np.flatnonzero(named.kept)
    # A validation file's events come after the log's, and have no rows in it.
    event_of = np.full(len(pairs), -1)
    event_of[pairs.of_event[: len(rows_of_events)]] = np.arange(len(rows_of_events))
    # A bare column reads a pair's last event, so that is the one to quote.
    latest = pairs.latest(np.arange(len(pairs.events), dtype=float)).astype(int)
    np.copyto(event_of, latest, where=latest < len(rows_of_events))
    conditions = conditions_in(tuple(path[0] for path in judgement.paths if len(path) == 1))
    history = signals.loss_history if any_reads_losses(conditions) else None
    tested = [column.name for term in terms_in(conditions) for column in columns_of(term)]
    wanted = dict.fromkeys((*pairs.events.roles.names, *tested, *log.raw.cells.column_names))
    names = [name for name in wanted if name in log.raw.cells.column_names][:_MOST_COLUMNS]

    def rows(chosen: Ints, seen_by: ReviewedJudgement) -> list[Json]:
        quoted = _quoted_rows(log, names, rows_of_events[event_of[chosen]])
        why, seen = seen_by.reasons(chosen).to_pylist(), _what_rules_saw(seen_by, chosen)
        return [
            row
            | {
                "events": int(pairs.event_counts[pair]),
                "confidence": round(float(confidence[pair]), 4),
                "weight": float(judgement.weights[pair]),
                "reason": shortened(reason, _LONGEST_REASON),
                # A review's reason is in words already, and may overrule the rules.
                "seen": own if judgement.review_of[pair] < 0 else None,
                "losses": None if history is None else _rounded_losses(history[pair]),
            }
            for pair, row, reason, own in zip(chosen, quoted, why, seen, strict=True)
        ]

    def of_rule(index: int) -> list[Json]:
        tree = _judgement_by_one_tree(judgement, judgement.tree_of(index))
        own = np.flatnonzero((tree.decider == index) & (event_of >= 0))
        # The lowest factor first. Among equals, and so under a single weight, they are drawn at random.
        drawn = generator("examples", index).choice(own, min(_MOST_DRAWN, len(own)), replace=False)
        ranked = drawn[np.argsort(tree.factors[0][drawn], kind="stable")]
        return rows(
            ranked[np.unique((_EXAMPLE_QUANTILES * len(ranked)).astype(int))] if len(own) else own, tree
        )

    own = np.flatnonzero(event_of >= 0)
    sample = None if history is None else history[:: len(history) // _MOST_FOR_MEDIAN + 1]
    return {
        "columns": names,
        "of_rules": {
            rule.id: of_rule(index) for index, rule in enumerate(judgement.rules[:_MOST_DETAILED_RULES])
        },
        "lowest": rows(own[_indices_of_lowest(confidence[own])], judgement),
        "named": _named_rows(log, names, named),
        "accounts": [_account_line(group) for group in finding_groups(accounts, MOST_LISTED)],
        "median_losses": None if sample is None else _rounded_losses(np.median(sample, axis=0)),
    }


def _quoted_rows(log: Log, names: list[str], rows: Ints) -> list[Json]:
    """These rows of the log, each with its cells in the named columns and any title."""
    # By slices, as Arrow would join a column's chunks in order to take from it.
    shown = log.raw.cells.select(names)
    table = pa.concat_tables([shown[:0], *(shown.slice(row, 1) for row in rows)])
    cells = zip(*(cast_to_text(plain_array(column)).to_pylist() for column in table.columns), strict=True)
    titles = log.titles.of(table[log.rows.roles.item]).to_pylist() if log.titles else [None] * len(rows)
    return [
        {"cells": [shortened(cell or "", _LONGEST_CELL) for cell in row]}
        | ({"title": shortened(title, _LONGEST_CELL)} if title else {})
        for row, title in zip(cells, titles, strict=True)
    ]


def _named_rows(log: Log, names: list[str], named: NamedRows) -> list[Json]:
    """Up to `MOST_LISTED` of the rows that the audit names or a rule drops, spread evenly over each issue."""
    rows, issues = np.flatnonzero((named.places >= 0) & log.usable), Texts.encode(named.issues)
    codes, samples = issues.codes[named.places[rows]], list[Ints]()
    groups = sorted((rows[codes == code] for code in range(len(issues.labels))), key=len)
    # The smallest first, so that the larger issues get the room that those leave.
    for done, group in enumerate(groups):
        count = min(len(group), (MOST_LISTED - sum(map(len, samples))) // (len(groups) - done))
        samples.append(group[np.linspace(0, len(group) - 1, count).astype(int)])
    # The issues take turns, so that the top of the list shows each of them.
    chosen = [row for turn in zip_longest(*reversed(samples)) for row in turn if row is not None]
    return [
        quoted
        | {
            "issue": named.issues[named.places[row]].as_py(),
            "reason": shortened(named.reasons[named.places[row]].as_py(), _LONGEST_REASON),
            "dropped": not named.kept[row],
        }
        for row, quoted in zip(chosen, _quoted_rows(log, names, np.array(chosen, int)), strict=True)
    ]


def _account_line(group: list[Json]) -> Json:
    """A flagged group or lone account: its kind, its members' IDs, its suspicion and its evidence."""
    name = next(iter(group[0]))
    kind, _, suspicion, reason = finding_line(group, name)
    return {
        "kind": kind,
        "ids": [shortened(str(row[name]), _LONGEST_CELL) for row in group[:MOST_LISTED]],
        "count": len(group),
        "suspicion": suspicion,
        "reason": shortened(reason, _LONGEST_FINDING),
    }


def _what_rules_saw(judgement: ReviewedJudgement, chosen: Ints) -> list[list[Json]]:
    """For each chosen pair, the rules that set its factors, the lowest first, each with what it saw."""
    seen: list[list[Json]] = [[] for _ in chosen]
    for tree, (factor, setter) in enumerate(zip(judgement.factors, judgement.setters, strict=True)):
        places = np.flatnonzero(setter[chosen] != NO_RULE)
        alone, pairs = _judgement_by_one_tree(judgement, tree), chosen[places]
        reasons = reason_texts(alone, judgement.matcher, pairs).to_pylist()
        for place, pair, reason in zip(places, pairs, reasons, strict=True):
            rule = judgement.paths[setter[pair]][-1]
            saw = reason.removeprefix(reason_opening(rule, decides=True))
            saw = shortened(saw.rpartition(" (x")[0] if rule.by else saw, _LONGEST_REASON)
            seen[place].append({"rule": rule.id, "factor": float(factor[pair]), "saw": saw})
    return [sorted(own, key=lambda entry: entry["factor"])[:MOST_NAMED] for own in seen]


def _judgement_by_one_tree(judgement: ReviewedJudgement, tree: int) -> ReviewedJudgement:
    """The judgement with only the top-level rule at this place, so that reasons name no other."""
    factor, setter = judgement.factors[tree], judgement.setters[tree]
    return replace(judgement, decider=setter, factors=[factor], setters=[setter])


def _indices_of_lowest(values: Floats) -> Ints:
    """The indices of the `MOST_LISTED` lowest values, in ascending order. Of equals, the first."""
    last = min(MOST_LISTED, len(values)) - 1
    near = np.flatnonzero(values <= np.partition(values, last)[last])
    return near[np.argsort(values[near], kind="stable")[:MOST_LISTED]]


def _rounded_losses(losses: Floats) -> list[float]:
    return [round(float(loss), 3) for loss in losses]


def gather_evidence(
    judgement: ReviewedJudgement, arms: dict[str, Arm], test: list[Fold], examples: Json | None
) -> Json:
    """Collects a report's evidence while the pairs are in memory. Without `examples`, it quotes no value."""
    data, detailed = judgement.matcher.signals.pairs.interactions, judgement.rules[:_MOST_DETAILED_RULES]
    return {
        "arms": _coverage_and_tail_recall(arms, test),
        "rules": {
            rule.id: _rule_details(judgement, index, bool(examples)) for index, rule in enumerate(detailed)
        },
        "weight_removed": float(1 - judgement.weights.mean()),
        "users": weight_by_activity(data.users, judgement.weights),
        "items": weight_by_activity(data.items, judgement.weights),
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "examples": examples,
    }


def _is_tail_item(test: Holdout) -> Mask:
    """For each held-out hit, whether its item is outside the most popular fifth."""
    popularity = np.bincount(test.train.items, minlength=test.train.n_items)
    head = np.argsort(-popularity, kind="stable")[: round(_HEAD_SHARE * len(popularity))]
    return ~np.isin(test.relevant.items, head)


def _coverage_and_tail_recall(arms: dict[str, Arm], test: list[Fold]) -> Json:
    """For each arm, its catalogue coverage and its Recall@20 on the less popular items."""
    tail = np.concatenate([_is_tail_item(fold.holdout) for fold in test])

    def described(arm: Arm) -> Json:
        rankings = arm.rankings if tail.any() else []
        recalls = [Ranking(ranking.users[tail], ranking.ranks[tail]).recall(20) for ranking in rankings]
        return {"coverage": arm.coverage, "tail_recall": float(np.mean(recalls)) if recalls else None}

    return {name: described(arm) for name, arm in arms.items()}


def _rule_details(judgement: ReviewedJudgement, index: int, examples: bool) -> Json:
    """One rule's evidence: its overlaps, the histograms of its signals, and how much it changes."""
    rule, fires, matcher = judgement.rules[index], judgement.fires[index], judgement.matcher
    histograms = distributions_of(rule, fires, matcher)
    factors = np.broadcast_to(factor_where_firing(rule, matcher), len(fires))
    return {
        "overlaps": _overlaps(judgement, index) if rule.when else None,
        "distributions": histograms if examples else list(map(hide_untested_labels, histograms)),
        "along_curve": distribution_along_curve(rule, fires, matcher),
        "mean_factor": float(factors[fires].mean()) if rule.by and fires.any() else None,
    }


def _overlaps(judgement: ReviewedJudgement, index: int) -> list[tuple[str, float]]:
    """The IDs of the unrelated rules that cover most of this rule's pairs, each with the share covered."""
    own, fires = judgement.paths[index], judgement.fires[index]
    covered = max(int(np.count_nonzero(fires)), 1)
    shares = [
        (path[-1].id, int(np.count_nonzero(fires & other)) / covered)
        for path, other in zip(judgement.paths, judgement.fires, strict=True)
        if path[-1].when and factors_of(path[-1]) and own[-1] not in path and path[-1] not in own
    ]
    return sorted((entry for entry in shares if entry[1]), key=lambda entry: -entry[1])[:_MOST_OVERLAPS]


def weight_by_activity(owners: Ints, weights: Floats) -> Json:
    """The share of weight removed from users or items, in groups by their number of pairs.

    `owners` is each pair's user or item. Each group has about as many pairs as the others.
    """
    sizes, kept = np.bincount(owners), np.bincount(owners, weights)
    shares = np.arange(1, _ACTIVITY_GROUPS) / _ACTIVITY_GROUPS
    bounds = np.unique(np.quantile(sizes, shares, weights=sizes, method="inverted_cdf"))
    group_of = np.searchsorted(bounds, sizes)
    groups = [
        {
            "least": int(sizes[members].min()),
            "most": int(sizes[members].max()),
            "count": int(members.sum()),
            "removed": float(1 - kept[members].sum() / sizes[members].sum()),
        }
        for members in (group_of == group for group in np.unique(group_of))
    ]
    return {"groups": groups, "count": len(sizes), "left_with_nothing": int((kept == 0).sum())}
