"""Finds items that may be no products, such as fees and fuel: their IDs or amounts are unlike the rest."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.auditing.check import AuditedLog, Finding, listed, shown
from ruleagent.core.arrays import Ints, Mask
from ruleagent.logs.values import Numbers, Texts, round_significant
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.signals.columns import group_medians
from ruleagent.rules.signals.terms import Column

# A form is rare in this share of the items, or in so few unless that is over the last share. Odd items are at
# most twice as many.
_RARE, _FEW, _RARE_AMONG_FEW = 0.01, 10, 0.05
# A catalogue with more common shapes than this is one of random codes.
_MOST_SHAPES = 4
# A smaller catalogue has no habits to depart from.
_LEAST_ITEMS = 50
# An outsized amount is this many times the typical item's, and the second times any ordinary item's.
_TIMES_TYPICAL, _TIMES_NEXT = 50, 8
# Their numbers are no amounts.
_CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|no|code|key|zip))$|[a-z](Id|ID|No|Code)$")
_MOST_NAMED = 10


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds the items with an ID of a rare form, and then those with an outsized amount in some column."""
    items = log.events.items
    present = np.flatnonzero(np.bincount(items.codes[log.left], minlength=len(items.labels)))
    if len(present) < _LEAST_ITEMS:
        return
    ids = items.labels.take(present)
    if (odd := _has_odd_id(ids)).any():
        typical = shown(ids.filter(~odd)[int((~odd).sum()) // 2].as_py())
        why = f"an unusual ID, where most look like {typical}"
        yield _finding(log, present[odd], "its item's ID is unlike the catalogue's", why)
    for name, values in log.columns.items():
        if isinstance(values, Numbers) and not values.boolean and not _CODE_NAME.search(name):
            yield from _outsized(log, name, values)


def _has_odd_id(ids: pa.Array) -> Mask:
    """Marks the IDs that break the pattern of a catalogue of codes. A catalogue of names has no pattern."""

    def matches(pattern: str) -> Mask:
        return np.asarray(pc.match_substring_regex(ids, pattern))

    def is_rare(traits: pa.Array) -> Mask:
        codes = Texts.encode(traits.cast(pa.string())).codes
        return np.asarray(np.bincount(codes)[codes] <= _most_rare(len(ids)))

    if (has_digit := matches("[0-9]")).mean() < 1 - 2 * _most_rare(len(ids)) / len(ids):
        return np.zeros(len(ids), bool)
    # SKU-0042 has the shape A-9, and the prefix SKU.
    shapes = pc.replace_substring_regex(pc.replace_substring_regex(ids, r"\pL+", "A"), "[0-9]+", "9")
    prefixes = pc.replace_substring_regex(ids, r"^(\pL{2,})?.*$", r"\1")
    lengths = pc.utf8_length(ids).to_numpy()
    rare_shape, rare_length = is_rare(shapes), is_rare(pa.array(lengths))
    if len(shapes.filter(~rare_shape).unique()) > _MOST_SHAPES or rare_shape.sum() > 2 * _most_rare(len(ids)):
        # Random codes take any shape, but keep their length. A few lose leading zeros.
        odd = rare_length & (np.abs(lengths - np.median(lengths)) > 1) & matches(r"^\pL{3}|^\pL+$")
        odd &= ~matches("^[0-9a-z]+$") | (2 * lengths < np.median(lengths))
    else:
        has_word = matches(r"\pL{3}")
        odd = rare_shape & (rare_length | ~has_digit | (has_word & is_rare(pa.array(has_word))))
        commonest = pc.mode(Texts.encode(prefixes).codes)[0]["count"].as_py()
        odd |= is_rare(prefixes) & matches(r"^\pL{2}") & (commonest >= len(ids) - 2 * _most_rare(len(ids)))
    # Codes may be short, as counting starts at 1, but not far longer than all the rest.
    odd |= rare_length & (lengths > lengths[~rare_length].max(initial=0) + 2) & (~rare_length).any()
    return odd if odd.sum() <= 2 * _most_rare(len(ids)) else np.zeros(len(ids), bool)


def _most_rare(items: int) -> float:
    """The most items that a rare form may have."""
    return max(_RARE * items, min(_FEW, _RARE_AMONG_FEW * items))


def _outsized(log: AuditedLog, name: str, values: Numbers) -> Iterator[Finding]:
    """The finding for the items whose median amount lies far above all the others', if any does."""
    rows = log.left & (np.abs(values.values) > 0)
    if 2 * rows.sum() < log.left.sum():
        return
    # Clipped, so that no multiple of an amount overflows.
    amounts, codes = np.abs(values.values[rows]).clip(max=1e300), log.events.items.codes[rows]
    # Spares the sort where no row is large enough.
    if not len(amounts) or amounts.max() < _TIMES_TYPICAL * amounts.min():
        return
    medians = group_medians(amounts, codes)
    ranked = np.argsort(-medians, kind="stable")[: (medians > 0).sum()]
    sizes, typical = medians[ranked], np.nanmedian(medians)
    top = sizes[: int(2 * _most_rare(len(sizes))) + 1]
    cuts = np.flatnonzero((top[:-1] >= _TIMES_NEXT * top[1:]) & (top[:-1] >= _TIMES_TYPICAL * typical))
    if len(cuts) and len(sizes) >= _LEAST_ITEMS:
        least, next_down, usual = (
            f"{round_significant(float(size), 3):,g}" for size in (*top[cuts[-1] :][:2], typical)
        )
        others = f"the next item has {next_down} and a typical one {usual}"
        why = f"a median {name} of {least} or more, where {others}"
        yield _finding(log, ranked[: cuts[-1] + 1], f"its item's {name} is far above the catalogue's", why)


def _finding(log: AuditedLog, codes: Ints, label: str, why: str) -> Finding:
    """The finding for these items, with those that have most rows first."""
    items, codes = log.events.items, np.sort(codes)
    when = Comparison(Column(log.events.roles.item), "in", tuple(items.labels.take(codes).to_pylist()))
    rows = log.name_rows(when)
    own = np.searchsorted(codes, items.codes[rows]).clip(max=len(codes) - 1)
    names, sizes = log.item_names(codes), np.bincount(own, minlength=len(codes))
    most = (f"{names[n]} in {counted(sizes[n], 'row')}" for n in np.argsort(-sizes, kind="stable"))
    evidence = f"{counted(len(codes), 'item')} with {why}: {listed(most, _MOST_NAMED)}."
    return Finding(label, evidence, when, rows, tuple(f"{name} has {why}" for name in names), own)
