"""What the `profile` and `describe` tools show: a log's columns, and where the rules leave gradient."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from ruleagent.agent.profile import Profile
from ruleagent.agent.tools.view import LEAST_USERS, OPT_IN, LogView, as_arrow, as_json, users_of_each_label
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.random_streams import generator, stream_key
from ruleagent.learning.candidates import MOST_CODES, SearchSpace, families
from ruleagent.learning.factors import knots_of
from ruleagent.learning.proposals import Assessor
from ruleagent.learning.selection import ResidualGradients
from ruleagent.learning.shadows import ShadowCriterion
from ruleagent.logs.values import Numbers, Texts, format_number, round_significant
from ruleagent.rules.conditions import Comparison, Condition, Operator, join, parts_of, write_value
from ruleagent.rules.parser import parse_term
from ruleagent.rules.signals.catalogue import CATALOGUE, needs_model, usage, write_term
from ruleagent.rules.signals.columns import listed_labels
from ruleagent.rules.signals.table import MOST_CATEGORIES, SignalTable
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term

_COLUMNS = ("bin", "pairs", "users", "on_target", "weight", "gradient", "z")
# The edges of a number's bins. They are closest in the tails, where noise tends to lie.
_QUANTILES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9, 0.95, 0.99)
# From this z, a rule for a bin is worth a training.
_CLEAR_Z = 3
# A word in fewer texts than this is a name for those few items.
_LEAST_TEXTS = 5
# Bounds the work on long texts.
_CHARACTERS_READ = 500
# A hint costs no trial, so luck may pass this permutation test for about one term in 40.
_HINT_BAR = ShadowCriterion(shadows=40)
# These keep a result small enough for the context of a local model.
_MOST_BINS, _EXAMPLES, _LONGEST_CELL, _MOST_HINTS, _MOST_NAMED = 20, 5, 80, 4, 12
_HARMFUL_WORDS, _HELPFUL_WORDS, _COMMON_WORDS = 8, 3, 5
_SHOWN_CATEGORIES, _SHOWN_TEXTS, _LONGEST_TEXT = 8, 3, 50

_Bins = dict[str, Condition]


@dataclass(eq=False)
class Profiler:
    """Puts the training pairs into bins of an expression, and measures each as `try_rules` would."""

    view: LogView
    assessor: Assessor
    # After `profile`: how many sets of pairs it tested, and a rule for its clearest bin, if one is clear.
    looks: int = 0
    idea: Condition | None = None

    @property
    def residuals(self) -> ResidualGradients:
        return self.assessor.residuals

    def profile(self, expression: str, within: str | None) -> dict[str, Any]:
        """The `profile` tool's table. A condition also gets example rows, if the owner allows them."""
        if re.search(r"[<>]=?\s*\?", f"{expression} {within}"):
            raise InputError("A threshold of ? belongs in try_rules. Here, give the expression alone.")
        view, scope = self.view, [self.view.condition(within)] if within else []
        if _looks_like_condition(expression):
            condition, self.looks = view.condition(expression), 1
            table = self._bin_table({"true": condition, "false": view.matcher.complement(condition)}, scope)
            return table | ({"examples": self._examples(condition, scope)} if view.shows_rows else {})
        bins, self.looks = self._bins_of(term := view.term(expression), scope)
        return self._bin_table(bins | {"null": Comparison(term, "is null")}, scope)

    def _examples(self, condition: Condition, scope: list[Condition]) -> list[dict[str, Any]]:
        matcher = self.view.matcher
        inside = np.flatnonzero(matcher.mask(join("and", condition, *scope)))
        pairs = generator(0, "examples").permutation(inside)[:_EXAMPLES]
        cells = {name: as_arrow(matcher.values(Column(name)).take(pairs)) for name in self.view.columns}
        return as_json(pa.table(cells))

    def _bins_of(self, term: Term, scope: list[Condition]) -> tuple[_Bins, int]:
        """Bins of a term by range, category or word, and how many were tested in choosing them."""
        matcher = self.view.matcher
        values = matcher.values(term)
        chosen = ~values.missing & (matcher.mask(scope[0]) if scope else True)
        if isinstance(values, Numbers):
            bins = _numeric_bins(term, values.values[chosen], values.boolean)
            return bins, len(bins)
        counts = np.bincount(values.codes[chosen], minlength=len(values.labels))
        if words := listed_labels(values, MOST_CATEGORIES):
            return _bins(term, "contains", words), len(words)
        if (distinct := int(np.count_nonzero(counts))) > MOST_CATEGORIES:
            words, looks = self._words_to_show(term, values, counts, scope)
            return _bins(term, "contains", words), looks
        labels = values.labels.take(np.argsort(-counts, kind="stable")[:distinct]).to_pylist()
        return _bins(term, "=", labels), distinct

    def _words_to_show(
        self, term: Term, values: Texts, counts: Ints, scope: list[Condition]
    ) -> tuple[list[str], int]:
        """A text column's most harmful, most helpful and commonest words, and how many were tested."""
        used, slopes = np.flatnonzero(counts), np.zeros(len(counts))
        for fold, own in zip(self.residuals.folds, self.residuals.gradients, strict=True):
            texts = fold.features.matcher.values(term)
            assert isinstance(texts, Texts)
            chosen = ~texts.missing & (fold.features.matcher.mask(scope[0]) if scope else True)
            slopes += np.bincount(texts.codes[chosen], own[chosen], len(counts))
        words, holders = _word_text_matrix(values.labels.take(used))
        enough = np.flatnonzero(holders.sum(axis=1) >= _LEAST_TEXTS)
        holders, slopes = holders[enough], slopes[used]
        by_z = np.argsort(-(holders @ slopes) / np.sqrt(holders @ slopes**2 + 1e-30), kind="stable")
        common = np.argsort(-(holders @ counts[used]), kind="stable")
        picked = (*by_z[:_HARMFUL_WORDS], *by_z[-_HELPFUL_WORDS:], *common[:_COMMON_WORDS])
        return [words[enough[index]].as_py() for index in dict.fromkeys(picked)], len(enough)

    @cached_property
    def _total_gradient(self) -> float:
        """The sum of every pair's absolute gradient, of which a bin's is shown as a percentage."""
        return float(np.abs(self.residuals.sum_by_pair(self.residuals.gradients)).sum()) or 1.0

    def _bin_table(self, bins: _Bins, scope: list[Condition]) -> dict[str, Any]:
        """A row of statistics for each bin. Of too many, the first ten stay, and those with the largest z."""
        rows = [(name, self._bin_statistics(condition, scope)) for name, condition in bins.items()]
        shown: list[list[Any]] = [[one_line(name, _LONGEST_CELL), *row] for name, row in rows if row]
        if len(shown) > _MOST_BINS:
            least = sorted(abs(row[-1]) for row in shown)[-_MOST_BINS // 2]
            shown = [row for n, row in enumerate(shown) if n < _MOST_BINS // 2 or abs(row[-1]) >= least]
        clearest = max(shown, key=lambda row: row[-1], default=None)
        if clearest and clearest[-1] >= _CLEAR_Z and clearest[0] in bins:
            self.idea = join("and", _as_rule(clearest[0], bins), *scope)
        note = {} if shown else {"note": f"No bin has {LEAST_USERS} users or more."}
        return {"columns": list(_COLUMNS), "bins": shown[:_MOST_BINS]} | note

    def _bin_statistics(self, condition: Condition, scope: list[Condition]) -> list[float] | None:
        """A bin's pairs, users, on-target share, weight, gradient and z. None if it has too few users."""
        matcher = self.view.matcher
        data, inside = matcher.signals.pairs.interactions, matcher.mask(join("and", condition, *scope))
        if (users := int(np.count_nonzero(np.bincount(data.users[inside])))) < LEAST_USERS:
            return None
        target, weights = self.view.profile.target, self.residuals.folds[0].features.base_weights
        gradient, z = self.assessor.evidence(condition, scope)
        return [
            int(inside.sum()),
            users,
            round(float(matcher.mask(target)[inside].mean()), 2) if target else 1,
            round_significant(float(weights[inside].mean() / weights.mean()), 2),
            round(100 * gradient / self._total_gradient, 1),
            round(z, 1),
        ]


def _as_rule(name: str, bins: _Bins) -> Condition:
    """The condition of a rule for this bin. A range becomes an open threshold, on its side of the middle."""
    clause, *_ = parts_of(bins[name], "and")
    if "true" not in bins and isinstance(clause, Comparison) and clause.side:
        return Comparison(clause.term, "<" if 2 * list(bins).index(name) < len(bins) else ">")
    return bins[name]


def _looks_like_condition(expression: str) -> bool:
    with suppress(InputError):
        parse_term(expression)
        return False
    words = {"in", "is", "contains"} & set(expression.casefold().split())
    return bool(words or {"<", ">", "="} & set(expression))


def _numeric_bins(term: Term, values: Floats, boolean: bool) -> _Bins:
    """A bin for each value of a term that has few, or else for each range between its quantiles."""
    distinct = np.unique(values)
    if len(distinct) <= (len(_QUANTILES) if (distinct % 1).any() else MOST_CODES):
        return _bins(term, "=", (True, False) if boolean else distinct.tolist())
    edges = list(map(float, knots_of(values, _QUANTILES) or [np.median(values)]))
    bins = _bins(term, "<=", edges[:1])
    for low, high in pairwise(edges):
        upper = Comparison(term, "<=", high)
        bins[upper.test] = join("and", Comparison(term, ">", low), upper)
    return bins | _bins(term, ">", edges[-1:])


def _bins(term: Term, operator: Operator, values: Sequence[Any]) -> _Bins:
    """A bin for the term's comparison with each value, under a name such as `<= 5`."""
    tests = (Comparison(term, operator, value) for value in values)
    return {comparison.test: comparison for comparison in tests}


def _word_text_matrix(texts: pa.Array) -> tuple[pa.Array, sparse.csr_array]:
    """The distinct words of these texts, and a [word, text] matrix with 1 where a text holds a word."""
    openings = pc.utf8_slice_codeunits(texts, 0, _CHARACTERS_READ)
    lists = pc.split_pattern_regex(openings, r"[^\p{L}\p{M}\p{N}]+")
    long_enough = pc.greater(pc.utf8_length(pc.list_flatten(lists)), 1)
    words = pc.list_flatten(lists).filter(long_enough).dictionary_encode()
    cells = (np.asarray(words.indices), np.asarray(pc.list_parent_indices(lists).filter(long_enough)))
    counts = sparse.csr_array((np.ones(len(words)), cells), (len(words.dictionary), len(texts)))
    return words.dictionary, counts.sign()


def column_line(column: Column, view: LogView) -> str:
    """A line for a model on a column: its typical values, its nulls, and whether it varies within pairs."""
    signals, name = view.matcher.signals, write_term(column)
    values = signals.event_values(column)
    present = ~values.missing
    if not present.any():
        return f"{name}: empty"
    if isinstance(values, Texts):
        facts = _text_column_facts(values, view)
    elif values.boolean:
        facts = f"true in {values.values[present].mean():.0%}"
    elif view.vocabulary.is_flag(column):
        facts = f"1 in {values.values[present].mean():.1%}, else 0"
    elif (usual := Percentile(5).of(values.values)) == Percentile(95).of(values.values):
        facts = f"{format_number(usual)} in {(values.values[present] == usual).mean():.1%}"
    else:
        ranks = (Percentile(rank) for rank in (5, 50, 95))
        facts = ", ".join(f"{p} {format_number(round_significant(p.of(values.values), 2))}" for p in ranks)
    if not present.all():
        facts += f"; {1 - present.mean():.0%} null"
    return f"{name}: {facts}" + "; varies" * signals.varies_within_pairs(column)


def _text_column_facts(values: Texts, view: LogView) -> str:
    """A text column's commonest values with their shares, leaving out those that few users have."""
    shares = np.bincount(values.codes[~values.missing], minlength=len(values.labels)) / len(values.codes)
    least_users = 1 if view.shows_rows else LEAST_USERS
    common = users_of_each_label(values, view.matcher.signals.pairs) >= least_users
    codes = [code for code in np.argsort(-shares, kind="stable")[:MOST_CATEGORIES] if common[code]]
    labels = [write_value(one_line(values.labels[code].as_py(), _LONGEST_TEXT)) for code in codes]
    if (distinct := int(np.count_nonzero(shares))) > MOST_CATEGORIES:
        return f"{distinct:,} texts, such as {', '.join(labels[:_SHOWN_TEXTS])}"
    shown = [f"{label} {shares[code]:.0%}" for label, code in zip(labels, codes, strict=True)]
    return ", ".join(shown[:_SHOWN_CATEGORIES]) + ", ..." * (distinct > len(shown[:_SHOWN_CATEGORIES]))


def signal_lines(signals: SignalTable, profile: Profile, with_losses: bool) -> list[str]:
    """A line for a model on each usable signal. Families take turns, so a cut list still has some of each."""
    terms = signals.searchable(profile.ignored_columns)
    names = {term.name for term in terms if isinstance(term, Signal) and not profile.why_term_is_barred(term)}
    by_need: dict[str, list[str]] = defaultdict(list)
    for entry in CATALOGUE.values():
        if entry.name in names and (with_losses or entry.needs != "losses"):
            meaning = entry.meaning.format("value" if entry.needs == "column" else "so many")
            brief = meaning.removeprefix("the ").replace(" the ", " ")
            by_need[entry.needs].append(f"{usage(entry)}: {brief}")
    return [line for turn in zip_longest(*by_need.values()) for line in turn if line]


def hint_lines(view: LogView, residuals: ResidualGradients, seed: int) -> list[str]:
    """Hints for a model on what the learner has not covered: words, ratios, and terms with gradient left."""
    signals, ignored = view.matcher.signals, view.profile.ignored_columns
    columns = {name: signals.event_values(Column(name)) for name in view.columns}
    lines = [
        f"The learner reads no words. Profile {write_term(Column(name))} to see them."
        for name in signals.unused_columns(ignored)
        if isinstance(values := columns.get(name), Texts)
        and pc.match_substring_regex(values.labels, r"\pL{3}").true_count > max(len(values.labels) / 2, 1)
    ]
    if not view.shows_rows and signals.pairs.events.title_columns:
        lines.append(f"The items have titles. They are withheld, unless the owner passes {OPT_IN}.")
    numeric = [
        write_term(Column(name))
        for name, values in columns.items()
        if not isinstance(values, Texts) and len(np.unique(values.values[~values.missing])) > 2
    ]
    if len(numeric) > 1:
        names = ", ".join(numeric[:_MOST_NAMED])
        lines.append(f"The learner tries no ratios of columns. Profile those that make sense, among {names}.")
    terms, gains = tuple(term for term in signals.searchable(ignored) if not needs_model(term)), {}
    for family in families(SearchSpace(terms, None), view.matcher):
        best = max(family.screening_axes, key=residuals.gain, default=None)
        if best and residuals.beats_shadows(best, _HINT_BAR, stream_key(seed, "hint", repr(best))):
            gains[write_term(family.head)] = residuals.gain(best)
        for fold in residuals.folds:
            fold.features.evict(family.screening_axes)
    if promising := sorted(gains, key=gains.__getitem__, reverse=True)[:_MOST_HINTS]:
        lines.append(f"Some gradient is left along {', '.join(promising)}. It may be luck.")
    return lines
