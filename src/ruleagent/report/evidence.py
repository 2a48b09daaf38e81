"""What a report shows beyond the summary, taken while the pairs are at hand. Its size is bounded."""

import platform
from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np
import pyarrow as pa

from ruleagent.auditing.listing import lines_of
from ruleagent.backtest.arms import Arm
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.random_streams import generator
from ruleagent.logs.formats.cells import as_written, plain_array
from ruleagent.logs.log import Log
from ruleagent.logs.splits import Holdout
from ruleagent.models.metrics import Ranking
from ruleagent.report import Json
from ruleagent.report.distributions import distributions_of, only_tested, spread_along_curve
from ruleagent.report.wording import shortened
from ruleagent.rules.conditions import read_losses, terms_in
from ruleagent.rules.judgement import Judgement, factor_where_firing
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reasons import reasons
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import conditions_in, factors_of
from ruleagent.rules.signals.terms import columns_of

# MERGED The rows and accounts that a report quotes.

MOST_LISTED = 200
_EXAMPLE_RANKS, _MOST_DRAWN = np.array([0.05, 0.5, 0.95]), 1000
_MOST_COLUMNS, _MOST_FOR_MEDIAN = 10, 50_000
_LONGEST_CELL, _LONGEST_REASON, _LONGEST_FINDING = 60, 500, 1000


@dataclass(frozen=True, eq=False)
class Judged:
    """Every pair of the log, with its result."""

    log: Log
    matcher: PairMatcher
    judgement: Judgement
    confidence: Floats
    reviews: Reviews
    accounts: pa.Table


def examples_of(judged: Judged, detailed: range) -> Json:
    log, judgement, signals = judged.log, judged.judgement, judged.matcher.signals
    pairs, rows_of_events = signals.pairs, np.flatnonzero(log.usable)
    # A validation file's events come after the log's, and have no rows in it.
    event_of = np.full(len(pairs), -1)
    event_of[pairs.of_event[: len(rows_of_events)]] = np.arange(len(rows_of_events))
    # A bare column reads a pair's last event, so that is the one to quote.
    latest = pairs.latest(np.arange(len(pairs.events), dtype=float)).astype(int)
    np.copyto(event_of, latest, where=latest < len(rows_of_events))
    conditions = conditions_in(tuple(path[0] for path in judgement.paths if len(path) == 1))
    history = signals.loss_history if read_losses(conditions) else None
    tested = [column.name for term in terms_in(conditions) for column in columns_of(term)]
    wanted = dict.fromkeys((*pairs.events.roles.names, *tested, *log.raw.cells.column_names))
    names = [name for name in wanted if name in log.raw.cells.column_names][:_MOST_COLUMNS]

    def rows(chosen: Ints, seen_by: Judgement) -> list[Json]:
        # By slices, as Arrow would join a column's chunks in order to take from it.
        shown = log.raw.cells.select(names)
        table = pa.concat_tables(
            [shown[:0], *(shown.slice(row, 1) for row in rows_of_events[event_of[chosen]])]
        )
        cells = zip(*(as_written(plain_array(column)).to_pylist() for column in table.columns), strict=True)
        titles = log.titles.of(table[log.rows.roles.item]).to_pylist() if log.titles else [None] * len(chosen)
        why = reasons(seen_by, judged.matcher, chosen, judged.reviews)
        return [
            {
                "cells": [shortened(cell or "", _LONGEST_CELL) for cell in row],
                "events": int(pairs.event_counts[pair]),
                "confidence": round(float(judged.confidence[pair]), 4),
                "weight": float(judgement.weights[pair]),
                "reason": shortened(reason, _LONGEST_REASON),
                "losses": None if history is None else _rounded(history[pair]),
            }
            | ({"title": shortened(title, _LONGEST_CELL)} if title else {})
            for pair, row, title, reason in zip(chosen, cells, titles, why, strict=True)
        ]

    def of_rule(index: int) -> list[Json]:
        tree = _only_tree_of(judgement, index)
        own = np.flatnonzero((tree.decider == index) & (event_of >= 0))
        # The lowest factor first. Among equals, and so under a single weight, they are drawn at random.
        drawn = generator("examples", index).choice(own, min(_MOST_DRAWN, len(own)), replace=False)
        ranked = drawn[np.argsort(tree.factors[0][drawn], kind="stable")]
        return rows(ranked[np.unique((_EXAMPLE_RANKS * len(ranked)).astype(int))] if len(own) else own, tree)

    own = np.flatnonzero(event_of >= 0)
    sample = None if history is None else history[:: len(history) // _MOST_FOR_MEDIAN + 1]
    return {
        "columns": names,
        "of_rules": {judgement.rules[index].id: of_rule(index) for index in detailed},
        "lowest": rows(own[_lowest(judged.confidence[own])], judgement),
        "accounts": [
            [shortened(cell, _LONGEST_FINDING) for cell in line]
            for line in lines_of(judged.accounts, MOST_LISTED)[0]
        ],
        "median_losses": None if sample is None else _rounded(np.median(sample, axis=0)),
    }


def _only_tree_of(judgement: Judgement, index: int) -> Judgement:
    """So that a reason tells of no other factor."""
    tree = judgement.tree_of(index)
    factor, setter = judgement.factors[tree], judgement.setters[tree]
    return replace(judgement, decider=setter, factors=[factor], setters=[setter])


def _lowest(values: Floats) -> Ints:
    """The places of the lowest few, in order. Of equals, the first."""
    last = min(MOST_LISTED, len(values)) - 1
    near = np.flatnonzero(values <= np.partition(values, last)[last])
    return near[np.argsort(values[near], kind="stable")[:MOST_LISTED]]


def _rounded(losses: Floats) -> list[float]:
    return [round(float(loss), 3) for loss in losses]


_MOST_DETAILED_RULES, _GROUPS, _OVERLAPS = 24, 5, 3
_HEAD_SHARE = 0.2
_LIBRARIES = ("numpy", "numba", "duckdb", "pyarrow")


def gather(judged: Judged, arms: dict[str, Arm], test: list[Holdout], examples: bool) -> Json:
    """Without `examples`, it holds no row of the log."""
    judgement, data = judged.judgement, judged.matcher.signals.pairs.interactions
    detailed = range(min(len(judgement.paths), _MOST_DETAILED_RULES))
    evidence = {
        "arms": _arms(arms, test),
        "rules": {judgement.rules[index].id: _rule(judged, index, examples) for index in detailed},
        "weight_removed": float(1 - judgement.weights.mean()),
        "users": _who_pays(data.users, judgement.weights),
        "items": _who_pays(data.items, judgement.weights),
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
    }
    return evidence | {"examples": examples_of(judged, detailed) if examples else None}


def _in_the_tail(test: Holdout) -> Mask:
    popularity = np.bincount(test.train.items, minlength=test.train.n_items)
    head = np.argsort(-popularity, kind="stable")[: round(_HEAD_SHARE * len(popularity))]
    return ~np.isin(test.relevant.items, head)


def _arms(arms: dict[str, Arm], test: list[Holdout]) -> Json:
    tail = np.concatenate([_in_the_tail(holdout) for holdout in test])

    def described(arm: Arm) -> Json:
        rankings = arm.rankings if tail.any() else []
        recalls = [Ranking(each.users[tail], each.ranks[tail]).recall(20) for each in rankings]
        return {"coverage": arm.coverage, "tail_recall": float(np.mean(recalls)) if recalls else None}

    return {name: described(arm) for name, arm in arms.items()}


def _rule(judged: Judged, index: int, examples: bool) -> Json:
    judgement, matcher = judged.judgement, judged.matcher
    rule, fires = judgement.paths[index][-1], judgement.fires[index]
    spreads = distributions_of(rule, fires, matcher)
    factors = np.broadcast_to(factor_where_firing(rule, matcher), len(fires))
    return {
        "overlaps": _overlaps(judgement, index) if rule.when else None,
        "distributions": spreads if examples else list(map(only_tested, spreads)),
        "along_curve": spread_along_curve(rule, fires, matcher),
        "mean_factor": float(factors[fires].mean()) if rule.by and fires.any() else None,
        "share_changed": float(
            np.average(fires & (factors != 1), weights=matcher.signals.pairs.event_counts)
        ),
    }


def _overlaps(judgement: Judgement, index: int) -> list[tuple[str, float]]:
    """The conditions outside its own line that cover the most of its pairs, and what share."""
    own, fires = judgement.paths[index], judgement.fires[index]
    covered = max(int(np.count_nonzero(fires)), 1)
    shares = [
        (path[-1].id, int(np.count_nonzero(fires & other)) / covered)
        for path, other in zip(judgement.paths, judgement.fires, strict=True)
        if path[-1].when and factors_of(path[-1]) and own[-1] not in path and path[-1] not in own
    ]
    return sorted((each for each in shares if each[1]), key=lambda each: -each[1])[:_OVERLAPS]


def _who_pays(owners: Ints, weights: Floats) -> Json:
    """Users or items in groups by their number of pairs. Each group has about as many pairs as the others."""
    sizes, kept = np.bincount(owners), np.bincount(owners, weights)
    shares = np.arange(1, _GROUPS) / _GROUPS
    group_of = np.searchsorted(
        np.unique(np.quantile(sizes, shares, weights=sizes, method="inverted_cdf")), sizes
    )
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
