"""The `profile` tool: training pairs in bins, with the gradient that is left in each."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from ruleagent.agent.profile import Profile
from ruleagent.agent.tools.view import LEAST_USERS, OPT_IN, View, users_of_each_label
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.errors import InputError, one_line
from ruleagent.core.random_streams import generator, stream
from ruleagent.learning.candidates import Scope, families
from ruleagent.learning.descent import LearningFold, summed_over_folds
from ruleagent.learning.factors import knots_of
from ruleagent.learning.selection import Leftovers
from ruleagent.learning.shadows import Bar, main_owners
from ruleagent.logs.values import Numbers, Texts, format_number, round_significant
from ruleagent.rules.conditions import Comparison, Condition, join, parts_of, write_value
from ruleagent.rules.signals.catalogue import CATALOGUE, needs_model, usage, write_term
from ruleagent.rules.signals.columns import listed_labels
from ruleagent.rules.signals.table import MOST_CATEGORIES, SignalTable
from ruleagent.rules.signals.terms import Column, Percentile, Signal, Term

_COLUMNS = ("bin", "pairs", "users", "on_target", "weight", "gradient", "z")
_QUANTILES = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 0.9, 0.95, 0.99)
_MOST_BINS, _CLEAR_Z = 20, 3
_HARMFUL_WORDS, _HELPFUL_WORDS, _COMMON_WORDS = 8, 3, 5
# A word in fewer texts than this is a name for those few items.
_LEAST_TEXTS = 5
_CHARACTERS_READ = 500
_EXAMPLES, _LONGEST_CELL = 5, 80

_Bins = dict[str, Condition]


@dataclass(frozen=True, eq=False)
class Profiler:
    view: View
    leftovers: Leftovers

    def profile(self, expression: str, within: str | None) -> tuple[dict[str, Any], int]:
        """The result, and how many sets of pairs were looked at for it."""
        if re.search(r"[<>]=?\s*\?", f"{expression} {within}"):
            raise InputError("A threshold of ? belongs in try_rules. Here, give the expression alone.")
        scope = [self.view.condition(within)] if within else []
        try:
            term = self.view.term(expression)
        except InputError:
            if not _compares(expression):
                raise
            return self._of_condition(self.view.condition(expression), scope), 1
        bins, looks = self._bins_of(term, scope)
        bins |= {"null": Comparison(term, "is null")}
        table = self._table(bins, scope)
        return table | _suggestion(table, bins, scope), looks

    def _of_condition(self, condition: Condition, scope: list[Condition]) -> dict[str, Any]:
        result = self._table({"true": condition, "false": self.view.matcher.complement(condition)}, scope)
        if self.view.shows_rows:
            result["examples"] = self._examples(self.view.matcher.mask(join("and", condition, *scope)))
        return result

    def _bins_of(self, term: Term, scope: list[Condition]) -> tuple[_Bins, int]:
        matcher = self.view.matcher
        values = matcher.values(term)
        chosen = ~values.missing & (matcher.mask(scope[0]) if scope else True)
        if isinstance(values, Numbers):
            bins = _ranges(term, values.values[chosen], values.boolean)
            return bins, len(bins)
        counts = np.bincount(values.codes[chosen], minlength=len(values.labels))
        if words := listed_labels(values, MOST_CATEGORIES):
            return _containing(term, words), len(words)
        if np.count_nonzero(counts) > MOST_CATEGORIES:
            words, looks = self._telling_words(term, values, counts, scope)
            return _containing(term, words), looks
        labels = values.labels.take(
            np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        ).to_pylist()
        return {f"= {write_value(each)}": Comparison(term, "=", each) for each in labels}, len(labels)

    def _telling_words(
        self, term: Term, values: Texts, counts: Ints, scope: list[Condition]
    ) -> tuple[list[str], int]:
        """Those with the most gradient either way, and the commonest."""
        used, slopes = np.flatnonzero(counts), np.zeros(len(counts))
        for fold, own in self._folds:
            texts = fold.placed.matcher.values(term)
            assert isinstance(texts, Texts)
            chosen = ~texts.missing & (fold.placed.matcher.mask(scope[0]) if scope else True)
            slopes += np.bincount(texts.codes[chosen], own[chosen], len(counts))
        words, holders = _words_in(values.labels.take(used))
        enough = np.flatnonzero(holders.sum(axis=1) >= _LEAST_TEXTS)
        holders, slopes = holders[enough], slopes[used]
        by_z = np.argsort(-(holders @ slopes) / np.sqrt(holders @ slopes**2 + 1e-30), kind="stable")
        common = np.argsort(-(holders @ counts[used]), kind="stable")
        picked = (*by_z[:_HARMFUL_WORDS], *by_z[-_HELPFUL_WORDS:], *common[:_COMMON_WORDS])
        return [words[enough[each]].as_py() for each in dict.fromkeys(picked)], len(enough)

    @cached_property
    def _folds(self) -> list[tuple[LearningFold, Floats]]:
        return list(zip(self.leftovers.folds, self.leftovers.slopes, strict=True))

    @cached_property
    def _whole_gradient(self) -> float:
        return float(np.abs(summed_over_folds(self._folds, len(self.view.matcher.signals))).sum()) or 1.0

    def _table(self, bins: _Bins, scope: list[Condition]) -> dict[str, Any]:
        rows = [(name, self._row(each, scope)) for name, each in bins.items()]
        shown: list[list[Any]] = [[one_line(name, _LONGEST_CELL), *row] for name, row in rows if row]
        if len(shown) > _MOST_BINS:
            least = sorted(abs(row[-1]) for row in shown)[-_MOST_BINS // 2]
            shown = [
                row for place, row in enumerate(shown) if place < _MOST_BINS // 2 or abs(row[-1]) >= least
            ]
        note = {} if shown else {"note": f"No bin has {LEAST_USERS} users or more."}
        return {"columns": list(_COLUMNS), "bins": shown[:_MOST_BINS]} | note

    def _row(self, condition: Condition, scope: list[Condition]) -> list[float] | None:
        matcher, whole = self.view.matcher, join("and", condition, *scope)
        data, inside = matcher.signals.pairs.interactions, matcher.mask(whole)
        if (users := int(np.count_nonzero(np.bincount(data.users[inside])))) < LEAST_USERS:
            return None
        target, weights = self.view.profile.target, self.leftovers.folds[0].placed.given
        own = ((fold, slopes * fold.placed.matcher.mask(whole)) for fold, slopes in self._folds)
        # Pairs that have their value from one user or item are not each a witness.
        by_owner = np.bincount(
            main_owners(matcher.mask(condition), data), summed_over_folds(own, len(inside))
        )
        gradient = float(by_owner.sum())
        return [
            int(inside.sum()),
            users,
            round(float(matcher.mask(target)[inside].mean()), 2) if target else 1,
            round_significant(float(weights[inside].mean() / weights.mean()), 2),
            round(100 * gradient / self._whole_gradient, 1),
            round(gradient / max(float(np.linalg.norm(by_owner)), 1e-30), 1),
        ]

    def _examples(self, mask: Mask) -> list[dict[str, Any]]:
        pairs = generator(0, "examples").permutation(np.flatnonzero(mask))[:_EXAMPLES]
        columns = {name: self.view.matcher.values(Column(name)).take(pairs) for name in self.view.columns}
        cells = {name: _cells(values) for name, values in columns.items()}
        return [{name: each[row] for name, each in cells.items()} for row in range(len(pairs))]


def _suggestion(table: dict[str, Any], bins: _Bins, scope: list[Condition]) -> dict[str, str]:
    """A rule for the bin with the clearest gradient, as a small model cannot read one off a table."""
    scores: dict[str, float] = {row[0]: row[-1] for row in table["bins"]}
    names, name = list(scores), max(scores, key=scores.__getitem__, default="")
    if name not in bins or scores[name] < _CLEAR_Z:
        return {"next": "No bin has a clear gradient. Look elsewhere."}
    clause, *_ = parts_of(bins[name], "and")
    if isinstance(clause, Comparison) and clause.side:
        clause = Comparison(clause.term, "<" if 2 * names.index(name) < len(names) else ">")
    return {"next": f"Worth a call of try_rules: when {join('and', clause, *scope)}"}


def _compares(expression: str) -> bool:
    words = {"in", "is", "contains"} & set(expression.casefold().split())
    return bool(words or {"<", ">", "="} & set(expression))


def _ranges(term: Term, values: Floats, boolean: bool) -> _Bins:
    if boolean:
        return {f"= {write_value(each)}": Comparison(term, "=", each) for each in (True, False)}
    if len(distinct := np.unique(values)) <= len(_QUANTILES):
        return {f"= {format_number(each)}": Comparison(term, "=", each) for each in distinct.tolist()}
    edges = list(map(float, knots_of(values, _QUANTILES) or [np.median(values)]))
    bins: _Bins = {f"<= {format_number(edges[0])}": Comparison(term, "<=", edges[0])}
    for low, high in pairwise(edges):
        bins[f"<= {format_number(high)}"] = join(
            "and", Comparison(term, ">", low), Comparison(term, "<=", high)
        )
    return bins | {f"> {format_number(edges[-1])}": Comparison(term, ">", edges[-1])}


def _containing(term: Term, words: Sequence[str]) -> _Bins:
    tests = (Comparison(term, "contains", word) for word in words)
    return {each.test: each for each in tests}


def _words_in(texts: pa.Array) -> tuple[pa.Array, sparse.csr_array]:
    """The distinct words, and which texts hold each."""
    lists = pc.split_pattern_regex(
        pc.utf8_slice_codeunits(texts, 0, _CHARACTERS_READ), r"[^\p{L}\p{M}\p{N}]+"
    )
    long_enough = pc.greater(pc.utf8_length(pc.list_flatten(lists)), 1)
    words = pc.list_flatten(lists).filter(long_enough).dictionary_encode()
    cells = (np.asarray(words.indices), np.asarray(pc.list_parent_indices(lists).filter(long_enough)))
    counts = sparse.csr_array((np.ones(len(words)), cells), (len(words.dictionary), len(texts)))
    return words.dictionary, counts.sign()


def _cells(values: Numbers | Texts) -> list[Any]:
    if isinstance(values, Texts):
        return [each and one_line(each, _LONGEST_CELL) for each in values.decode().to_pylist()]
    return [
        None if not np.isfinite(each) else bool(each) if values.boolean else each
        for each in values.values.tolist()
    ]


# MERGED The lines of the `describe` tool: a log's columns and signals, and where the learner left gradient.

_SHOWN_CATEGORIES, _SHOWN_TEXTS, _LONGEST_TEXT = 8, 3, 50
_MOST_HINTS, _MOST_NAMED, _WORTH_A_HINT = 4, 12, Bar(40)


def column_lines(view: View) -> list[str]:
    return [_column_line(Column(name), view) for name in view.columns]


def _column_line(column: Column, view: View) -> str:
    signals, name = view.matcher.signals, write_term(column)
    values = signals.event_values(column)
    present = ~values.missing
    if not present.any():
        return f"{name}: empty"
    if isinstance(values, Texts):
        facts = _of_text(values, view)
    elif values.boolean:
        facts = f"true in {values.values[present].mean():.0%}"
    elif column.name in view.vocabulary.flags:
        facts = f"1 in {values.values[present].mean():.1%}, else 0"
    elif (usual := Percentile(5).of(values.values)) == Percentile(95).of(values.values):
        facts = f"{format_number(usual)} in {(values.values[present] == usual).mean():.1%}"
    else:
        ranks = (Percentile(rank) for rank in (5, 50, 95))
        facts = ", ".join(f"{p} {format_number(round_significant(p.of(values.values), 2))}" for p in ranks)
    if not present.all():
        facts += f"; {1 - present.mean():.0%} null"
    return f"{name}: {facts}" + "; varies" * signals.varies_within_pairs(column)


def _of_text(values: Texts, view: View) -> str:
    shares = np.bincount(values.codes[~values.missing], minlength=len(values.labels)) / len(values.codes)
    common = users_of_each_label(values, view.matcher.signals.pairs) >= (
        1 if view.shows_rows else LEAST_USERS
    )
    codes = [code for code in np.argsort(-shares, kind="stable")[:MOST_CATEGORIES] if common[code]]
    labels = [write_value(one_line(values.labels[code].as_py(), _LONGEST_TEXT)) for code in codes]
    if (distinct := int(np.count_nonzero(shares))) > MOST_CATEGORIES:
        return f"{distinct:,} texts, such as {', '.join(labels[:_SHOWN_TEXTS])}"
    shown = [f"{label} {shares[code]:.0%}" for label, code in zip(labels, codes, strict=True)]
    return ", ".join(shown[:_SHOWN_CATEGORIES]) + ", ..." * (distinct > len(shown[:_SHOWN_CATEGORIES]))


def signal_lines(signals: SignalTable, profile: Profile, with_losses: bool) -> list[str]:
    """The families take turns, so that a tight budget still shows some of each."""
    terms = signals.searchable(profile.ignored_columns)
    names = {term.name for term in terms if isinstance(term, Signal) and not profile.objection(term)}
    by_need: dict[str, list[str]] = defaultdict(list)
    for entry in CATALOGUE.values():
        if entry.name in names and (with_losses or entry.needs != "losses"):
            meaning = (
                entry.meaning.format("value" if entry.needs == "column" else "so many")
                .removeprefix("the ")
                .replace(" the ", " ")
            )
            by_need[entry.needs].append(f"{usage(entry)}: {meaning}")
    return [line for turn in zip_longest(*by_need.values()) for line in turn if line]


def hint_lines(view: View, leftovers: Leftovers, seed: int) -> list[str]:
    signals, ignored = view.matcher.signals, view.profile.ignored_columns
    terms = [term for term in signals.searchable(ignored) if not needs_model(term)]
    unread = [
        name
        for name in signals.unused_columns(ignored)
        if name in view.columns and isinstance(values := signals.event_values(Column(name)), Texts)
        if len(values.labels) > 1
    ]
    lines = [
        f"The learner reads no words. Profile {write_term(Column(name))} to see them." for name in unread
    ]
    if not view.shows_rows and signals.pairs.events.title_columns:
        lines.append(f"The items have titles. They are withheld, unless the owner passes {OPT_IN}.")
    numeric = [name for name in view.columns if len(_distinct_numbers(Column(name), signals)) > 2]
    if len(numeric) > 1:
        names = ", ".join(write_term(Column(name)) for name in numeric[:_MOST_NAMED])
        lines.append(f"The learner tries no ratios of columns. Profile those that make sense, among {names}.")
    return lines + _gradient_left(terms, view, leftovers, seed)


def _distinct_numbers(column: Column, signals: SignalTable) -> list[float]:
    values = signals.event_values(column)
    return [] if isinstance(values, Texts) else np.unique(values.values[~values.missing])[:3].tolist()


def _gradient_left(terms: list[Term], view: View, leftovers: Leftovers, seed: int) -> list[str]:
    found = {}
    for family in families(Scope(tuple(terms), None), view.matcher):
        best = max(family.witnesses, key=leftovers.gain, default=None)
        if best is not None and leftovers.is_real(best, _WORTH_A_HINT, stream(seed, "hint", repr(best))):
            found[write_term(family.head)] = leftovers.gain(best)
        for fold in leftovers.folds:
            fold.placed.forget(family.witnesses)
    names = sorted(found, key=found.__getitem__, reverse=True)[:_MOST_HINTS]
    return [f"Some gradient is left along {', '.join(names)}. It may be luck."] if names else []
