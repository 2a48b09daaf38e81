"""Finds orders that were cancelled or returned in full, and the rows that reverse them."""

import re
from collections.abc import Iterator

import numpy as np

from ruleagent.auditing.check import AuditedLog, Finding, codes_of, listed
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.casts import as_numbers
from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.values import Numbers, Texts, Values
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Comparison, Condition, holds
from ruleagent.rules.signals.rows import REVERSED
from ruleagent.rules.signals.terms import Arithmetic, Column, Signal

# These match a whole name or value, in lower case and without signs.
_OF_ORDER = "(order|line|item|product|purchase|transaction|payment|booking|sale|full|fully)?"
_UNDONE = (
    f"(is|was)?{_OF_ORDER}(return(ed|s)?|refund(ed|s)?|cancell?(ed|ation)?|chargeback|void(ed)?|revers(ed|al))"
    f"{_OF_ORDER}(flag|issued|complete|completed|processed)?"
)
_UNDONE_VALUE, _UNDONE_DATE = re.compile(_UNDONE), re.compile(f"{_UNDONE}(at|on|date|time)")
_UNDONE_UNITS = re.compile(f"{_UNDONE}(quantity|qty)|(quantity|qty){_UNDONE}")
_STATE = re.compile(f"({_OF_ORDER}{_OF_ORDER}|fulfill?ment|delivery|financial|return|refund)(status|state)")
_EVENT_TYPE = re.compile(
    ".*(event|action|activity|behaviou?r|interaction|transaction).*|(row|line)?(type|kind)"
)
# From the surest to the weakest, as a funnel's checkout or payment is no second order.
_ORDERS = (
    re.compile(
        "(item|product)?(purchased?|buy|bought|transaction|order(ed)?)(item|product|placed|completed?)?"
    ),
    re.compile("sale|sold|book(ing|ed)|paid|payment|checkout(completed?)?"),
)
_AMOUNT = re.compile("(order|line|total)?(amount|revenue|value|total)")
_MOST_VALUES = 50
# Fewer returns show nothing. Where more of the orders come back, they are loans.
_LEAST_RETURNS, _MOST_RETURNED = 3, 0.6
# In a column of any name, returns must follow an order this much more often than other orders do.
_LEAD = 0.25
# The share of returns that follow an order of the same amount. A lone negative value may be a code for none.
_EXACT, _EXACT_FOR_A_CODE = 0.1, 0.8
# A mark describes the user or the item if this share of their rows have it, once any does.
_OF_THE_OWNER = 0.9
_LABEL = "the item was returned or cancelled in full"


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds returns by a negative amount, or else by an event, a state or a flag that names them."""
    if signed := _signed_column(log):
        yield from _undone_pairs(log, Signal(REVERSED, (signed,)), f"a negative {signed.name}")
        return
    for name, values in log.columns.items():
        if events := _return_events(log, name, values):
            yield from _undone_pairs(log, events, str(events.arguments[1]))
        elif (state := _returned_state(log, name, values)) and _marks_orders(log, state):
            rows = log.name_rows(state)
            yield Finding(
                _LABEL, f"{counted(len(rows), 'order')} with {state}{log.dates(rows)}.", state, rows
            )


def _signed_column(log: AuditedLog) -> Column | None:
    """The quantity if it has negative values, or else the column whose negative values best undo orders."""
    fits = {}
    for name, values in log.columns.items():
        amounts = np.where(log.left, values.values, 0) if isinstance(values, Numbers) else np.zeros(0)
        negative, positive = amounts[amounts < 0], amounts[amounts > 0]
        if _LEAST_RETURNS <= len(negative) <= _MOST_RETURNED * len(positive):
            of_orders, of_returns, same = (mask.mean() for mask in _follows_an_order(log, amounts))
            is_code, is_quantity = not np.ptp(negative) and np.ptp(positive), name == log.quantity_column
            # A dislike follows a like no more often than another like does.
            leads = of_returns - of_orders >= min(_LEAD, (1 - of_orders) / 2)
            if is_quantity and (not is_code or same >= _EXACT):
                return Column(name)
            if leads and same >= (_EXACT_FOR_A_CODE if is_code else _EXACT):
                fits[name] = same
    return Column(max(fits, key=fits.__getitem__)) if fits else None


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


def _values_like(pattern: re.Pattern[str], values: Values) -> tuple[str, ...]:
    """Those values of a column of categories that the pattern matches."""
    labels = category[1] if isinstance(values, Texts) and (category := codes_of(values, _MOST_VALUES)) else []
    return tuple(str(label) for label in labels if pattern.fullmatch(normalize_name(str(label))))


def _return_events(log: AuditedLog, name: str, values: Values) -> Signal | None:
    """`is_reversed` on a column of event types, if it has both orders and returns, as rows of their own."""
    undone = _values_like(_UNDONE_VALUE, values)
    ordering = next(filter(None, (_values_like(pattern, values) for pattern in _ORDERS)), ())
    if not (undone and ordering):
        return None
    orders, returns = Comparison(Column(name), "in", ordering), Comparison(Column(name), "in", undone)
    signs = log.matcher.signed_amounts(Signal(REVERSED, (orders, returns))) * log.left
    if not 0 < (signs < 0).sum() <= _MOST_RETURNED * (signs > 0).sum():
        return None
    # Under another name, the values may be states or pages, unless most returns follow an order.
    least = _EXACT if _EVENT_TYPE.fullmatch(normalize_name(name)) else _EXACT_FOR_A_CODE
    if _follows_an_order(log, signs)[1].mean() < least:
        return None
    amounts = (own for own in log.columns if _AMOUNT.fullmatch(normalize_name(own)))
    sizes = [
        Column(own) for own in (log.quantity_column, *amounts) if own and _is_filled(log, own, signs != 0)
    ]
    return Signal(REVERSED, (orders, returns, *sizes[:1]))


def _is_filled(log: AuditedLog, name: str, rows: Mask) -> bool:
    """Whether a column has an amount in most of these rows."""
    values = log.columns[name]
    return isinstance(values, Numbers) and bool((np.abs(values.values[rows]) > 0).mean() > _OF_THE_OWNER)


def _returned_state(log: AuditedLog, name: str, values: Values) -> Condition | None:
    """A test for the orders whose own row says that they came back: by a state, a flag, a date or units."""
    column, spelled = Column(name), normalize_name(name)
    if _STATE.fullmatch(spelled):
        return Comparison(column, "in", undone) if (undone := _values_like(_UNDONE_VALUE, values)) else None
    if _UNDONE_DATE.fullmatch(spelled):
        return Comparison(column, "is not null")
    flags = as_numbers(values).values[~values.missing] if _UNDONE_VALUE.fullmatch(spelled) else None
    if flags is not None and np.isin(flags, (0, 1)).all():
        return Comparison(column, "=", True)
    if _UNDONE_UNITS.fullmatch(spelled) and isinstance(values, Numbers) and log.quantity_column:
        return Comparison(column, ">", 0.0) & Comparison(
            Arithmetic("-", column, Column(log.quantity_column)), ">=", 0.0
        )
    return None


def _marks_orders(log: AuditedLog, state: Condition) -> bool:
    """Whether a test marks single orders, and is no property of their user or item, as a lapsed plan is."""
    marked = log.matcher.mask(state)
    if not 0 < (marked & log.left).mean() <= _MOST_RETURNED:
        return False
    for owners in (log.events.users.codes, log.events.items.codes):
        own, every = np.bincount(owners, marked), np.bincount(owners)
        further = (every - 1)[own > 0].sum()
        if further >= _LEAST_RETURNS and (own - 1)[own > 0].sum() >= _OF_THE_OWNER * further:
            return False
    return True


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
    if not ordered.all():
        evidence += f", and returned one whose order is not in the log {counted((~ordered).sum(), 'time')}"
    reasons = ("it returns an item whose order is not in the log", _LABEL)
    evidence += f"{log.dates(rows)}. Most often: {most}."
    yield Finding(_LABEL, evidence, holds(signal), rows, reasons, ordered[pair_of].astype(np.int8))
