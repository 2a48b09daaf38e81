"""`evidence.json`: the figures and example rows that a report shows beyond the summary, bounded in size."""

import platform
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pyarrow as pa

from ruleagent.auditing.listing import finding_lines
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
from ruleagent.report.wording import shortened, without_middle
from ruleagent.rules.conditions import Comparison, any_reads_losses, comparisons, terms_in
from ruleagent.rules.judgement import factor_where_firing
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.reviews import ReviewedJudgement
from ruleagent.rules.schema import Rule, condition_of, conditions_in, factors_of, term_of
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.table import MOST_CATEGORIES
from ruleagent.rules.signals.terms import Column, Term, columns_of
from ruleagent.rules.types import resolve_types
from ruleagent.rules.vocabulary import Vocabulary

# Values beyond this are clipped to it, as the largest numbers would overflow.
FARTHEST = 1e100
# What fits on a rule's card in the report.
_MOST_SIGNALS, _BINS, _MOST_BARS, _LONGEST_LABEL = 2, 30, 8, 40
# Bins are logarithmic if the values reach this many times their median, or far beyond a rule's threshold.
_LONG_TAIL = 12
_MISSING = "(missing)"
# The least trusted rows, and the most suspicious accounts, that a report lists.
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


def distributions_of(rule: Rule, fires: Mask, pairs: PairMatcher) -> list[Json]:
    """A histogram for each of the first few signals in the rule's condition. It counts rows, not pairs."""
    condition, grouped = condition_of(rule), pairs.signals.pairs
    if condition is None:
        return []
    of_pairs, tests = set(comparisons(condition, within_events=False)), dict[Term, list[Comparison]]()
    for test in comparisons(condition):
        if not (_reads_ids(test.term, pairs) or "time" in resolve_types(test, grouped.events.roles).casts):
            tests.setdefault(test.term, []).append(test)
    results = []
    for term, own in list(tests.items())[:_MOST_SIGNALS]:
        by_pair = own[0] in of_pairs
        own = [test for test in own if (test in of_pairs) == by_pair]
        if by_pair:
            histogram = _signal_histogram(pairs, own, fires, grouped.event_counts)
        else:
            histogram = _signal_histogram(pairs.rows, own, fires[grouped.of_event], None)
        if histogram:
            meaning = Vocabulary().words_for(term).subject
            results.append({"signal": write_term(term), "meaning": meaning, "unit": "rows"} | histogram)
    return results


def distribution_along_curve(rule: Rule, fires: Mask, pairs: PairMatcher) -> Json | None:
    """A histogram of the signal that a rule's curve or decay follows, over the rows that it covers."""
    term = term_of(rule)
    if term is None or _reads_ids(term, pairs):
        return None
    values, rows = pairs.numbers(term), pairs.signals.pairs.event_counts
    present = fires & ~np.isnan(values)
    if not present.any():
        return None
    # A decay is steepest before its first half-life, so the axis must leave room there.
    steep = [0, rule.half_life / 2, rule.half_life] if rule.half_life else []
    axis, bins = _bin_values(values[present], [*(float(value) for value, _ in rule.curve or ()), *steep])
    counts = np.bincount(bins, rows[present], len(axis["edges"]) - 1).astype(int)
    missing = float(1 - counts.sum() / rows[fires].sum())
    return axis | {"unit": "rows", "counts": counts.tolist(), "missing": missing}


def _reads_ids(term: Term, pairs: PairMatcher) -> bool:
    """Whether the term is the user column, the item column or a column of titles."""
    events = pairs.signals.pairs.events
    return isinstance(term, Column) and term.name in (*events.roles.names[:2], *events.title_columns)


def hide_untested_labels(histogram: Json) -> Json:
    """Masks each category that the rule does not name itself, as it may be someone's address or code."""
    if "labels" not in histogram:
        return histogram
    labels = zip(histogram["labels"], histogram["tested"], strict=True)
    return histogram | {"labels": [label if tested else "(another value)" for label, tested in labels]}


def _signal_histogram(
    matcher: Matcher, tests: list[Comparison], fires: Mask, rows: Ints | None
) -> Json | None:
    """Counts all rows and the covered ones, by bin or by category of the one signal that the tests read.

    Each value stands for so many `rows`, or for one. None if there are no values, or too many categories.
    """

    def count(bins: Ints, length: int) -> tuple[Ints, Ints]:
        both = np.bincount(2 * bins.astype(np.int64) + fires, rows, 2 * length).astype(int)
        return both[::2] + both[1::2], both[1::2]

    values = matcher.values(tests[0].term)
    present = ~values.missing
    if not present.any() or (isinstance(values, Texts) and len(values.labels) > MOST_CATEGORIES):
        return None
    named = [constant for test in tests for constant in matcher.resolve_percentile(test).constants]
    if isinstance(values, Texts):
        labels, codes = values.labels.to_pylist(), values.codes
    elif values.boolean:
        labels, codes, named = ["false", "true"], np.nan_to_num(values.values).astype(int), ["false", "true"]
    else:
        thresholds = [value for value in named if isinstance(value, float) and np.isfinite(value)]
        axis, own = _bin_values(values.values[present], thresholds)
        # One more bin takes the rows that have no value.
        bins = np.full(len(present), len(axis["edges"]) - 1)
        bins[present] = own
        counts, covered = count(bins, len(axis["edges"]))
        missing = float(counts[-1] / counts.sum())
        return axis | {"counts": counts[:-1].tolist(), "covered": covered[:-1].tolist(), "missing": missing}

    codes, labels = np.where(present, codes, len(labels)), [*labels, _MISSING]
    counts, covered = count(codes, len(labels))
    holds = np.logical_and.reduce([matcher.mask(test) for test in tests])
    is_named = np.array([label in named for label in labels])
    ranked = [place for place in np.lexsort((-counts, -covered, ~is_named)) if counts[place]]
    shown = ranked[:_MOST_BARS]
    return {
        "labels": [without_middle(labels[place], _LONGEST_LABEL) for place in shown],
        "tested": [labels[place] in (*named, _MISSING) for place in shown],
        "counts": counts[shown].tolist(),
        "covered": covered[shown].tolist(),
        "holds": (np.bincount(codes[holds], minlength=len(labels))[shown] > 0).tolist(),
        "more": len(ranked) - len(shown),
    }


def _bin_values(values: Floats, shown: list[float]) -> tuple[Json, Ints]:
    """Chooses a histogram's axis, and returns it with each value's bin. `shown` values stay in range."""
    values = np.clip(values, -FARTHEST, FARTHEST)
    least, most = values.min(), values.max()
    if step := _grid_step(values):
        edges: Floats = least + step * (np.arange(round((most - least) / step) + 2) - 0.5)
        axis: Json = {"logarithmic": False, "one_value_each": True}
    else:
        edges, bend = _bin_edges(values, [value for value in shown if least <= value <= most])
        axis = {"logarithmic": False} if bend is None else {"logarithmic": True, "bend": bend}
    # The outermost bins take what lies beyond them.
    return axis | {"edges": edges.tolist()}, np.clip(np.searchsorted(edges, values) - 1, 0, len(edges) - 2)


def _bin_edges(values: Floats, shown: list[float]) -> tuple[Floats, float | None]:
    """Bin edges that leave out the extreme tails, and for a logarithmic axis its `bend`.

    Such an axis is linear well within `bend` of 0, which leaves room for the smallest value that is `shown`.
    """
    (low, high), middle = np.quantile(values, [0.002, 0.998]), np.median(np.abs(values))
    low, high = (min([low, *shown]), max([high, *shown])) if low < high else (values.min(), values.max())
    reach, finest = max(-low, high), min((abs(value) for value in shown if value), default=np.inf)
    whole, bend = bool((values == np.rint(values)).all()), None
    if reach > _LONG_TAIL * min(max(middle, 1), 3 * finest):
        bend = 1.0 if whole else float(np.clip(finest / 2, 1 / FARTHEST, 1))
        start, end = (np.sign(value) * np.log1p(np.abs(value) / bend) for value in map(float, (low, high)))
        places = np.linspace(start, end, _BINS + 1)
        edges = np.sign(places) * np.expm1(np.abs(places)) * bend
    else:
        edges = np.linspace(float(low), float(high), _BINS + 1)
    if whole:
        # Or bins would hold unequal numbers of whole values.
        even = low + np.ceil((high + 1 - low) / _BINS) * np.arange(_BINS + 1)
        even = even[: np.searchsorted(even, high + 1) + 1]
        edges = np.unique(np.round(even if bend is None else np.append(edges[:-1], high + 1))) - 0.5
    return edges, bend


def _grid_step(values: Floats) -> float | None:
    """The spacing of a short, even scale that holds all the values, as with star ratings; else None."""
    if len(np.unique(values[:1000])) > _BINS:
        return None
    distinct = np.sort(pa.array(values + 0.0).unique().to_numpy())
    if len(distinct) == 1:
        return float(max(abs(distinct[0]) / 10, 1))
    step = float(np.diff(distinct).min())
    if np.ptp(distinct) > 2 * _BINS * step or (len(distinct) == 2 and step > 1):
        return None
    places = (distinct - distinct[0]) / step
    return step if np.allclose(places, np.rint(places)) else None


def example_rows(
    log: Log, kept: Mask, judgement: ReviewedJudgement, confidence: Floats, accounts: pa.Table
) -> Json:
    """The accounts and the `kept` rows that a report quotes: some for each rule, and the least trusted."""
    signals = judgement.matcher.signals
    pairs, rows_of_events = signals.pairs, np.flatnonzero(kept)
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
        # By slices, as Arrow would join a column's chunks in order to take from it.
        shown = log.raw.cells.select(names)
        slices = [shown.slice(row, 1) for row in rows_of_events[event_of[chosen]]]
        table = pa.concat_tables([shown[:0], *slices])
        cells = zip(*(cast_to_text(plain_array(column)).to_pylist() for column in table.columns), strict=True)
        titles = log.titles.of(table[log.rows.roles.item]).to_pylist() if log.titles else [None] * len(chosen)
        why = seen_by.reasons(chosen).to_pylist()
        return [
            {
                "cells": [shortened(cell or "", _LONGEST_CELL) for cell in row],
                "events": int(pairs.event_counts[pair]),
                "confidence": round(float(confidence[pair]), 4),
                "weight": float(judgement.weights[pair]),
                "reason": shortened(reason, _LONGEST_REASON),
                "losses": None if history is None else _rounded_losses(history[pair]),
            }
            | ({"title": shortened(title, _LONGEST_CELL)} if title else {})
            for pair, row, title, reason in zip(chosen, cells, titles, why, strict=True)
        ]

    def of_rule(index: int) -> list[Json]:
        tree = _judgement_by_one_tree(judgement, index)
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
        "accounts": [
            [shortened(cell, _LONGEST_FINDING) for cell in line]
            for line in finding_lines(accounts, MOST_LISTED)[0]
        ],
        "median_losses": None if sample is None else _rounded_losses(np.median(sample, axis=0)),
    }


def _judgement_by_one_tree(judgement: ReviewedJudgement, index: int) -> ReviewedJudgement:
    """The judgement with only the top-level rule that holds this one, so that reasons name no other."""
    tree = judgement.tree_of(index)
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
    rows = matcher.signals.pairs.event_counts
    return {
        "overlaps": _overlaps(judgement, index) if rule.when else None,
        "distributions": histograms if examples else list(map(hide_untested_labels, histograms)),
        "along_curve": distribution_along_curve(rule, fires, matcher),
        "mean_factor": float(factors[fires].mean()) if rule.by and fires.any() else None,
        "share_changed": float(np.average(fires & (factors != 1), weights=rows)),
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
