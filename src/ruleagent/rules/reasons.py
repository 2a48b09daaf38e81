"""For each pair, a sentence that names the rules that set its weight and the values that they saw."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.formats.cells import only
from ruleagent.logs.values import Numbers, Values, format_number, round_significant
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, join, parts_of
from ruleagent.rules.judgement import NO_RULE, Judgement
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.reviews import NO_REVIEWS, Reviews
from ruleagent.rules.schema import Rule, condition_of, term_of
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Percentile
from ruleagent.rules.types import typed

NO_RULE_REASON = "No rule applies"
# A factor that follows a number is shown to three decimals, but never as 0 unless it removes the pair.
FACTOR_SCALE, TINY_FACTOR = 1000, "<0.001"
# Beside the deciding rule, only the first so many factors are named, and then all are counted.
MOST_NAMED, IN_ALL = 10, " rules apply in all"
_SHOWN_DIGITS = 4
_TEXT = pa.large_string()


def reasons(
    judgement: Judgement, matcher: PairMatcher, pairs: Ints, reviews: Reviews = NO_REVIEWS
) -> NDArray[np.object_]:
    return np.asarray(reason_texts(judgement, matcher, pairs, reviews).to_numpy(zero_copy_only=False))


def reason_texts(judgement: Judgement, matcher: PairMatcher, pairs: Ints, reviews: Reviews) -> pa.Array:
    """Of the given pairs: the deciding rule with its label, and then each other factor that is not 1."""
    deciders, applying = judgement.decider[pairs], np.zeros(len(pairs), np.int64)
    # For each tree, the pairs whose sentences name it.
    named = []
    for setter in judgement.setters:
        applying += (applies := setter[pairs] != NO_RULE)
        named.append(np.flatnonzero(applies & ((applying <= MOST_NAMED) | (setter[pairs] == deciders))))
    many = np.flatnonzero(applying > MOST_NAMED)
    counts = np.maximum(np.bincount(np.concatenate([many, *named]), minlength=len(pairs)), 1)
    # Every part of every sentence has a slot. A pair's first is for its deciding rule.
    starts, taken = np.cumsum(counts) - counts, np.zeros(len(pairs), np.int64)
    slots = [starts[deciders == NO_RULE], (starts + counts - 1)[many]]
    parts = [
        _repeated(NO_RULE_REASON, len(slots[0])),
        _joined("; ", pa.array(applying[many]).cast(_TEXT), IN_ALL),
    ]
    for factor, setter, of_tree in zip(judgement.factors, judgement.setters, named, strict=True):
        setters = setter[pairs[of_tree]]
        for index in np.flatnonzero(np.bincount(setters)):
            path, rows = judgement.paths[index], of_tree[setters == index]
            decides, own = deciders[rows] == index, pairs[rows]
            taken[rows] += ~decides
            slots.append(starts[rows] + np.where(decides, 0, taken[rows]))
            name = _one_of([f"; rule {path[-1].id}: ", f"{heading(path[-1])}: "], decides)
            parts.append(_joined(name, *_detail(path, matcher, own, factor[own], counts[rows] > 1)))
    offsets = pa.array(np.append(starts, counts.sum()))
    texts = pc.binary_join(
        pa.LargeListArray.from_arrays(offsets, _placed(parts, slots)), pa.scalar("", _TEXT)
    )
    if not reviews:
        return texts
    places = reviews.of_each(matcher.signals.pairs)[pairs]
    reviewed = pa.array([str(reviews.entries[place]) for place in places[places >= 0]], _TEXT)
    return pc.replace_with_mask(texts, pa.array(places >= 0), reviewed)


def heading(rule: Rule) -> str:
    return f"Rule {rule.id} {rule.label}".strip()


def whole_condition(path: tuple[Rule, ...]) -> list[Condition]:
    """The clauses along the path, less thresholds that a later one restates."""
    clauses: dict[object, Condition] = {}
    for condition in filter(None, map(condition_of, path)):
        for clause in parts_of(condition, "and"):
            key = (clause.term, clause.side) if isinstance(clause, Comparison) and clause.side else clause
            clauses[key] = clause
    return list(clauses.values())


def _detail(
    path: tuple[Rule, ...], matcher: PairMatcher, pairs: Ints, factors: Floats, among_others: Mask
) -> list[pa.Array | str]:
    """A weight that stands alone is the pair's `ra_weight`, so it is not repeated."""
    clauses, term = whole_condition(path), term_of(path[-1])
    seen = [_as_seen(join("and", *clauses), matcher, pairs)] if clauses else []
    if term is None:
        return [*seen, _one_of(["", f" (x{format_number(path[-1].weight or 0)})"], among_others)]
    value = _numbers(matcher.numbers(term)[pairs])
    scaled, codes = np.unique(np.floor(factors * FACTOR_SCALE + 0.5), return_inverse=True)
    shown = [*(format_number(each / FACTOR_SCALE) for each in scaled), TINY_FACTOR]
    codes[(scaled[codes] == 0) & (factors > 0)] = len(scaled)
    stated = _one_of([f" (x{each})" for each in shown], codes)
    return [*seen, f"{' and ' * len(seen)}{write_term(term)} ", value, stated]


def _as_seen(condition: Condition, matcher: PairMatcher, pairs: Ints) -> pa.Array:
    """`condition` holds for all of `pairs`."""
    match condition:
        case Junction("and", parts):
            return _joined(*(_as_seen(part, matcher, pairs) for part in parts), between=" and ")
        case Junction(_, parts):
            first = np.argmax([matcher.mask(part)[pairs] for part in parts], axis=0)
            rows = [np.flatnonzero(first == place) for place in range(len(parts))]
            return _placed(
                [_as_seen(part, matcher, pairs[own]) for part, own in zip(parts, rows, strict=True)], rows
            )
        case OverEvents():
            return _repeated(condition.brief, len(pairs))
    if not (casts := typed(condition, matcher.signals.pairs.events.roles).shown):
        return _repeated(condition.brief, len(pairs))
    name = write_term(condition.term)
    test = condition.brief.removeprefix(name)
    if isinstance(condition.value, Percentile) and isinstance(value := matcher.fixed(condition).value, float):
        test += f" ({_shown(value)})"
    return _joined(
        f"{name} ",
        pc.coalesce(*(_written(matcher.values(condition.term, each).take(pairs)) for each in casts)),
        test,
    )


def _written(values: Values) -> pa.Array:
    if isinstance(values, Numbers):
        return only(_numbers(values.values), ~values.missing)
    return _joined("'", pc.replace_substring(values.decode(), "'", "''"), "'")


def _numbers(values: Floats) -> pa.Array:
    """Rounded together first, as nearly every value may differ and only a few thousand read differently."""
    with np.errstate(all="ignore"):
        scale = 10 ** np.maximum(_SHOWN_DIGITS - 1 - np.floor(np.log10(np.abs(values))), 0)
        rounded = np.rint(values * scale)
        # Half way, the decimal digits decide, and those are left to `_shown`.
        clear = np.abs(values * scale - rounded) < 0.4999
        distinct, codes = np.unique(np.where(clear, rounded / scale, values), return_inverse=True)
    return _one_of(list(map(_shown, distinct.tolist())), codes)


def _shown(value: float) -> str:
    return format_number(round_significant(value, _SHOWN_DIGITS) if math.isfinite(value) else value)


def _one_of(texts: list[str], choices: Ints | Mask) -> pa.Array:
    return pa.array(texts, _TEXT).take(choices.astype(np.int64))


def _repeated(text: str, count: int) -> pa.Array:
    return pa.repeat(pa.scalar(text, _TEXT), count)


def _joined(*pieces: pa.Array | str, between: str = "") -> pa.Array:
    typed = (pa.scalar(each, _TEXT) if isinstance(each, str) else each for each in (*pieces, between))
    return pc.binary_join_element_wise(*typed)


def _placed(parts: list[pa.Array], places: Sequence[Ints]) -> pa.Array:
    """One array, in which the entries of each part stand at its places."""
    every = np.concatenate(places)
    order = np.empty_like(every)
    order[every] = np.arange(len(every))
    return pa.concat_arrays(parts).take(order)
