"""What a report shows beyond the summary, taken while the pairs are at hand. Its size is bounded."""

import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.abuse.listing import lines_of
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import generator
from ruleagent.data.holdout import Holdout
from ruleagent.data.log import Log
from ruleagent.evaluation.metrics import Ranking
from ruleagent.io.cells import as_written, plain_array
from ruleagent.report.distributions import distributions_of, only_tested, spread_along_curve
from ruleagent.rules.conditions import comparisons, read_losses
from ruleagent.rules.judgement import Judgement, factor_where_firing
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reasons import reasons
from ruleagent.rules.reviews import Reviews
from ruleagent.rules.schema import conditions_in, factors_of
from ruleagent.signals.terms import columns_of
from ruleagent.verdict.arms import Arm
from ruleagent.verdict.decision import Margin

MOST_DETAILED_RULES, LOWEST_ROWS = 24, 200
_EXAMPLES, _MOST_COLUMNS, _LONGEST_CELL, _LONGEST_REASON = 3, 10, 60, 500
_GROUPS, _OVERLAPS, _MOST_FOR_MEDIAN = 5, 3, 50_000
_LONGEST_FINDING = 1000
_HEAD_SHARE = 0.2
_LIBRARIES = ("numpy", "numba", "duckdb", "pyarrow")

Json = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Judged:
    """Every pair of the log, with its result."""

    log: Log
    matcher: PairMatcher
    judgement: Judgement
    confidence: Floats
    reviews: Reviews
    accounts: pa.Table


def gather(judged: Judged, arms: dict[str, Arm], test: Holdout, examples: bool) -> Json:
    """Without `examples`, it holds no row of the log."""
    judgement, data = judged.judgement, judged.matcher.signals.pairs.interactions
    detailed = range(min(len(judgement.paths), MOST_DETAILED_RULES))
    evidence = {
        "arms": _arms(arms, test),
        "rules": {judgement.rules[index].id: _rule(judged, index, examples) for index in detailed},
        "weight_removed": float(1 - judgement.weights.mean()),
        "users": _who_pays(data.users, judgement.weights),
        "items": _who_pays(data.items, judgement.weights),
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
    }
    return evidence | {"examples": _examples(judged, detailed) if examples else None}


def _arms(arms: dict[str, Arm], test: Holdout) -> Json:
    popularity = np.bincount(test.train.items, minlength=test.train.n_items)
    head = np.argsort(-popularity, kind="stable")[: round(_HEAD_SHARE * len(popularity))]
    tail = ~np.isin(test.relevant.items, head)

    def described(arm: Arm) -> Json:
        margin, rankings = Margin.between(arm.ndcg, arms["plain"].ndcg), arm.rankings if tail.any() else []
        recalls = [Ranking(each.users[tail], each.ranks[tail]).recall(20) for each in rankings]
        return {
            "over_plain": (margin.low, margin.high),
            "coverage": arm.coverage,
            "tail_recall": float(np.mean(recalls)) if recalls else None,
        }

    return {name: described(arm) for name, arm in arms.items()}


def _rule(judged: Judged, index: int, examples: bool) -> Json:
    judgement, matcher = judged.judgement, judged.matcher
    rule, fires = judgement.paths[index][-1], judgement.fires[index]
    spreads = distributions_of(judgement, index, matcher)
    factors = np.broadcast_to(factor_where_firing(rule, matcher), len(fires))
    return {
        "overlaps": _overlaps(judgement, index) if rule.when else None,
        "distributions": spreads if examples else list(map(only_tested, spreads)),
        "along_curve": spread_along_curve(rule, fires, matcher),
        "mean_factor": float(factors[fires].mean()) if rule.curve and fires.any() else None,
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


def _examples(judged: Judged, detailed: range) -> Json:
    log, judgement, signals = judged.log, judged.judgement, judged.matcher.signals
    pairs, rows_of_events = signals.pairs, np.flatnonzero(log.usable)
    # A validation file's events come after the log's, and have no rows in it.
    event_of = np.full(len(pairs), -1)
    event_of[pairs.of_event[: len(rows_of_events)]] = np.arange(len(rows_of_events))
    conditions = conditions_in(tuple(path[0] for path in judgement.paths if len(path) == 1))
    history = signals.loss_history if read_losses(conditions) else None
    terms = (test.term for condition in conditions for test in comparisons(condition))
    tested = [column.name for term in terms for column in columns_of(term)]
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
        return rows(generator("examples", index).choice(own, min(_EXAMPLES, len(own)), replace=False), tree)

    own = np.flatnonzero(event_of >= 0)
    sample = None if history is None else history[:: len(history) // _MOST_FOR_MEDIAN + 1]
    return {
        "columns": names,
        "of_rules": {judgement.rules[index].id: of_rule(index) for index in detailed},
        "lowest": rows(own[_lowest(judged.confidence[own])], judgement),
        "accounts": [
            [shortened(cell, _LONGEST_FINDING) for cell in line]
            for line in lines_of(judged.accounts, LOWEST_ROWS)[0]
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
    last = min(LOWEST_ROWS, len(values)) - 1
    near = np.flatnonzero(values <= np.partition(values, last)[last])
    return near[np.argsort(values[near], kind="stable")[:LOWEST_ROWS]]


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _rounded(losses: Floats) -> list[float]:
    return [round(float(loss), 3) for loss in losses]
