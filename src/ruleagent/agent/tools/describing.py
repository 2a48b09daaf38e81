"""The lines of the `describe` tool: a log's columns and signals, and where the learner left gradient."""

from collections import defaultdict
from itertools import zip_longest

import numpy as np

from ruleagent.agent.profile import Profile
from ruleagent.agent.tools.privacy import LEAST_USERS, OPT_IN, users_of_each_label
from ruleagent.agent.tools.view import View
from ruleagent.core.lines import one_line
from ruleagent.core.random_streams import stream
from ruleagent.data.values import Texts, format_number, round_significant
from ruleagent.learning.candidates import Scope, families
from ruleagent.learning.selection import Leftovers
from ruleagent.learning.shadows import Bar
from ruleagent.rules.conditions import write_value
from ruleagent.signals.catalogue import CATALOGUE, needs_model, usage, write_term
from ruleagent.signals.table import MOST_CATEGORIES, SignalTable
from ruleagent.signals.terms import Column, Percentile, Signal, Term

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
