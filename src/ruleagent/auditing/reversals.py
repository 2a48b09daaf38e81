"""Finds orders that were cancelled or returned in full, and the rows that reverse them."""

import re
from collections.abc import Iterator

import numpy as np

from ruleagent.auditing.check import AuditedLog, Finding, codes_of, counted, listed
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.values import Numbers, Texts
from ruleagent.rules.conditions import Comparison, Condition, holds
from ruleagent.rules.signals.rows import REVERSED
from ruleagent.rules.signals.terms import Column, Signal

# Whole values of a column of events or states, and whole names of a flag. "returning" is a kind of visitor.
_OF_ORDER = "(order|item|product|purchase|transaction|payment|booking|sale|full|fully)?"
_UNDONE = re.compile(
    f"(is|was)?{_OF_ORDER}(return(ed|s)?|refund(ed|s)?|cancell?(ed|ation)?|chargeback|void(ed)?|revers(ed|al))"
    f"{_OF_ORDER}(flag)?"
)
_ORDER = re.compile("purchas|buy|bought|order|transaction|checkout|sale|sold|book|paid|payment")
_MOST_VALUES = 50
# Fewer returns show nothing. Where more of the rows are negative, the sign means something else.
_LEAST_RETURNS, _MOST_RETURNS = 3, 0.4
# The share of returns that follow an order of the same amount. A lone negative value may be a code for none.
_EXACT, _EXACT_FOR_A_CODE = 0.2, 0.8
# Where fewer of the marked rows follow an order, the mark is the state of the order's own row.
_FOLLOWING = 0.5
_LABEL = "the item was returned or cancelled in full"


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds returns by a negative amount, or else by an event, a state or a flag that names them."""
    if signed := _signed_column(log):
        yield from _undone_pairs(log, Signal(REVERSED, (signed,)), f"a negative {signed.name}")
        return
    for name, returns, orders in _marks(log):
        marked = log.matcher.mask(returns) & log.left
        if not 0 < marked.mean() <= _MOST_RETURNS:
            continue
        if _follows_an_order(log, np.where(marked, -1.0, log.matcher.mask(orders)))[1].mean() >= _FOLLOWING:
            quantity = [Column(log.quantity_column)] if log.quantity_column else []
            yield from _undone_pairs(log, Signal(REVERSED, (orders, returns, *quantity)), str(returns))
        else:
            rows = log.name_rows(returns)
            evidence = f"{counted(len(rows), 'row')} whose {name} says so ({returns}){log.dates(rows)}."
            yield Finding(_LABEL, evidence, returns, rows)


def _signed_column(log: AuditedLog) -> Column | None:
    """The column whose negative values most often undo an earlier order of the same item, if any does."""
    exact = {}
    for name, values in log.columns.items():
        amounts = np.where(log.left, values.values, 0) if isinstance(values, Numbers) else np.zeros(0)
        negative = amounts[amounts < 0]
        if _LEAST_RETURNS <= len(negative) <= _MOST_RETURNS * (np.abs(amounts) > 0).sum():
            of_orders, of_returns, same = (mask.mean() for mask in _follows_an_order(log, amounts))
            is_code = not np.ptp(negative) and np.ptp(amounts[amounts > 0])
            # A dislike follows a like no more often than another like does.
            if 1 - of_returns <= (1 - of_orders) / 2 and same >= (_EXACT_FOR_A_CODE if is_code else _EXACT):
                exact[name] = same
    return Column(max(exact, key=exact.__getitem__)) if exact else None


def _follows_an_order(log: AuditedLog, amounts: Floats) -> tuple[Mask, Mask, Mask]:
    """Whether each order, and each return, comes after an order in its pair; and a return after its equal."""
    rows: Ints = log.signals.by_pair[np.abs(amounts[log.signals.by_pair]) > 0]
    keys, own = log.signals.pair_keys(rows), amounts[rows]
    # Of rows at one time, and so of all in a log without times, the orders come first.
    order = np.lexsort((own < 0, log.times[rows], keys))
    keys, own = keys[order], own[order]
    latest = np.append(-1, np.maximum.accumulate(np.where(own > 0, np.arange(len(own)), -1))[:-1])
    follows = (latest >= 0) & (keys[latest] == keys)
    return follows[own > 0], follows[own < 0], (follows & (own[latest] == -own))[own < 0]


def _marks(log: AuditedLog) -> Iterator[tuple[str, Comparison, Condition]]:
    """Each column that names returns, with a test for those rows and one for the orders."""
    for name, values in log.columns.items():
        labels = category[1] if (category := codes_of(values, _MOST_VALUES)) else []
        if isinstance(values, Texts):
            undone = tuple(label for label in labels if _UNDONE.fullmatch(normalize_name(str(label))))
            others = [label for label in labels if label not in undone]
            orders = tuple(label for label in others if _ORDER.search(normalize_name(str(label))))
            if undone and others:
                yield (
                    name,
                    Comparison(Column(name), "in", undone),
                    Comparison(Column(name), "in", orders or (*others,)),
                )
        elif set(labels) == {0, 1} and _UNDONE.fullmatch(normalize_name(name)):
            yield name, Comparison(Column(name), "=", max(labels)), Comparison(Column(name), "=", min(labels))


def _undone_pairs(log: AuditedLog, signal: Signal, mark: str) -> Iterator[Finding]:
    """The finding for the orders and returns of every pair of which nothing was kept."""
    amounts = log.matcher.signed_amounts(signal)
    if not len(rows := log.name_rows(holds(signal))):
        return
    pair_of = np.unique(log.pairs.of_event[rows], return_inverse=True)[1]
    ordered = np.bincount(pair_of, amounts[rows] > 0) > 0
    items = np.bincount(log.events.items.codes[rows[amounts[rows] < 0]])
    most = listed(log.item_names(np.argsort(-items, kind="stable")[: min(2, (items > 0).sum())]))
    evidence = (
        f"Returns have {mark}. A user ordered an item and kept none of it {counted(ordered.sum(), 'time')}"
    )
    evidence += f", and returned one whose order is not in the log {counted((~ordered).sum(), 'time')}" * (
        not ordered.all()
    )
    reasons = ("it returns an item whose order is not in the log", _LABEL)
    evidence += f"{log.dates(rows)}. Most often: {most}."
    yield Finding(_LABEL, evidence, holds(signal), rows, reasons, ordered[pair_of].astype(np.int8))
