"""A rule's `label` and `why`, made from the rule itself, for a reader who has never seen a condition.

A label is one sentence: "Views count 25% if ...". That of a curve starts at the end that counts most, and
follows the curve to its other end.
"""

from itertools import groupby, pairwise

import numpy as np

from ruleagent.rules.amounts import Duration, factor_in_words
from ruleagent.rules.conditions import Comparison, Condition, join
from ruleagent.rules.curves import Curve, interpolate_curve
from ruleagent.rules.descriptions import Description
from ruleagent.rules.schema import Rule, clauses_along, factors_of, paths, term_of, terms_read
from ruleagent.rules.signals.terms import Signal, Term
from ruleagent.rules.vocabulary import Vocabulary

# A label tells points of a curve until straight lines between them miss no factor by more than this.
_TOLERANCE, _FEWEST_POINTS, _MOST_POINTS = 0.1, 3, 5
_BALANCED: dict[Term, str] = {Signal("user_pairs"): "heavy users", Signal("item_pairs"): "popular items"}


def labelled(tree: tuple[Rule, ...], vocabulary: Vocabulary) -> tuple[Rule, ...]:
    """The same rules, with a `label` and a `why` for each that has no label."""

    def with_label(*path: Rule) -> Rule:
        children = tuple(with_label(*path, child) for child in path[-1].children)
        rule = path[-1].model_copy(update={"children": children})
        if rule.label:
            return rule
        words = {"label": label_of(path, vocabulary), "why": rule.why or _default_why(rule, vocabulary)}
        return rule.model_copy(update=words)

    return tuple(map(with_label, tree))


def label_of(path: tuple[Rule, ...], vocabulary: Vocabulary) -> str:
    """A sentence that says what the path's last rule does. It takes in its ancestors' conditions."""
    rule, clauses, rows = path[-1], clauses_along(path), f"{vocabulary.noun}s"
    where = f"where {vocabulary.condition_in_words(join('and', *clauses))}, " if clauses else ""
    if rule.weight is not None:
        text = f"{rows} {_fixed_factor(rule.weight, join('and', *clauses), vocabulary)}"
    elif (term := term_of(rule)) is not None:
        text = f"{where}{rows} {_varying_factor(rule, term, vocabulary)}"
        words = vocabulary.words_for(term)
        if words.missing and not any(isinstance(test, Comparison) and test.term == term for test in clauses):
            text += f"; in full if {words.missing}"
    else:
        topics = dict.fromkeys(vocabulary.words_for(term).subject for term in terms_read(rule.children))
        named = " and ".join(topics) if len(topics) <= 2 else "several things"
        text = f"{where}how much {rows} count depends on {named}"
    return text[0].upper() + text[1:] + _note_on_relatives(path)


def _note_on_relatives(path: tuple[Rule, ...]) -> str:
    """Within a tree the lowest factor decides, so a label says if a parent's or a child's may be lower."""
    *above, rule = path
    relatives = {"narrower": [below[-1] for below in paths(rule.children)], "broader": above}
    highest = max(factors_of(rule), default=0)
    lower = [
        kind
        for kind, rules in relatives.items()
        if any(factor < highest for other in rules for factor in factors_of(other))
    ]
    return f", unless a {' or '.join(lower)} rule gives less" if lower else ""


def _default_why(rule: Rule, vocabulary: Vocabulary) -> str:
    """A stock sentence for a rule's `why`, by its kind and its weight."""
    these = f"These {vocabulary.noun}s"
    if rule.kind == "stale":
        return f"{these} are not noise, but their age affects how much they say about what users want now."
    if rule.kind == "balance":
        who = " and ".join(dict.fromkeys(filter(None, map(_BALANCED.get, terms_read((rule,))))))
        return f"{these} are not noise: the rule only sets how far {who or 'they'} influence training."
    if rule.kind == "weak":
        return f"{these} are not noise, but may say less than others about what a user likes."
    if rule.kind == "malicious":
        return f"{these} may come from abuse and not from real interest."
    if rule.weight == 0:
        return f"{these} may mislead the model more than they teach it."
    if rule.weight is None or rule.weight == 1:
        return f"Some {vocabulary.noun}s may say more than others about what a user likes."
    return f"{these} may say {'less' if rule.weight < 1 else 'more'} than others about what a user likes."


def _fixed_factor(factor: float, condition: Condition, vocabulary: Vocabulary) -> str:
    """The words after "views" for one factor where a condition holds: "count 25% if ..."."""
    effect = {0.0: "are left out", 1.0: "count in full"}.get(factor, f"count {factor_in_words(factor)}")
    return f"{effect} if {vocabulary.condition_in_words(condition)}"


def _varying_factor(rule: Rule, term: Term, vocabulary: Vocabulary) -> str:
    """The words after "views" for a factor that follows a term: a curve, a decay, or the term itself."""
    words = vocabulary.words_for(term)
    if rule.curve is not None:
        return _curve_phrase(rule.curve, term, vocabulary)
    if rule.half_life is None:
        one, two = map(words.unit.on_curve, (1, 2))
        return f"count in proportion to {words.subject}: 100% at {one}, 200% at {two}, and so on"
    start = _opening_phrase(((0, 1), (rule.half_life, 0.5)), term, vocabulary, onwards=1)
    period = words.unit.exactly(rule.half_life)
    pace = period if isinstance(words.unit, Duration) else f"rise of {period}"
    floor = f", down to {factor_in_words(rule.floor)}" if rule.floor else ""
    return f"{start}, halving with every {pace}{floor}"


def _curve_phrase(curve: Curve, term: Term, vocabulary: Vocabulary) -> str:
    """The words after "views" for a curve: where it starts, and then where it falls or rises to."""
    if vocabulary.is_flag(term):
        factors = interpolate_curve(curve, np.array([0.0, 1.0])).tolist()
        cases = [(factor, Comparison(term, "=", float(value))) for value, factor in enumerate(factors)]
        cases = [case for case in cases if case[0] != 1] or cases
        return ", and ".join(_fixed_factor(*case, vocabulary) for case in cases)
    points = _without_flat_ends(curve)
    if len(points) == 1:
        return _fixed_factor(points[0][1], Comparison(term, "is not null"), vocabulary)
    factors = [factor for _, factor in points]
    onwards = -1 if factors[0] != 1 and factors[-1] in (1, max(factors)) else 1
    points, words = points[::onwards], vocabulary.words_for(term)
    told, misses = _telling_points(points)
    course = _course_phrase(told, words, onwards) + " (with more bends between)" * misses
    return f"{_opening_phrase(points, term, vocabulary, onwards)}, {course}"


def _opening_phrase(points: Curve, term: Term, vocabulary: Vocabulary, onwards: int) -> str:
    """The words for the end of a curve that its label starts from, and for the flat stretch beyond it."""
    (start, factor), *rest = points
    words, others = vocabulary.words_for(term), [other for _, other in rest]
    at_limit = start == (words.least if onwards > 0 else words.most)
    flat = Comparison(term, "<=" if onwards > 0 else ">=", float(start))
    if at_limit and start == 0 and isinstance(words.unit, Duration) and words.statement:
        within = "just".join(words.around_amount)
    else:
        within = vocabulary.condition_in_words(Comparison(term, "=", float(start)) if at_limit else flat)
    if factor != 1 or min(others) <= 1 <= max(others):
        return f"count {factor_in_words(factor)} if {within}"
    # "Count less if" would suggest a few rows, so it is kept for a curve that is known to spare half of them.
    if others[0] < 1 and (words.median is None or (words.median - start) * onwards > 0):
        return f"count in full only if {within}"
    return f"count {'less' if others[0] < 1 else 'more'} if {vocabulary.condition_in_words(flat.opposite())}"


def _course_phrase(points: Curve, words: Description, onwards: int) -> str:
    """A curve after its first point: "falling to 70% at 50 users and 30% at 270 users or more"."""
    is_open = (words.most if onwards > 0 else words.least) * onwards > points[-1][0] * onwards
    places = [words.unit.on_curve(x, onwards * (is_open and x == points[-1][0])) for x, _ in points]
    moves = [
        ("falling to" if factor < before else "rising to" if factor > before else "", factor, place)
        for ((_, before), (_, factor)), place in zip(pairwise(points), places[1:], strict=True)
    ]
    legs: list[tuple[str, list[str]]] = []
    for factor, level in groupby(moves, lambda move: move[1]):
        (verb, _, place), *further = level
        text = f"{factor_in_words(factor)} " + (
            f"at both {place} and {further[-1][2]}" if further else f"at {place}"
        )
        if not legs or legs[-1][0] != verb:
            legs.append((verb or "staying at", []))
        legs[-1][1].append(text)
    return ", then ".join(
        f"{verb} {', '.join(rest)} and {last}" if rest else f"{verb} {last}" for verb, (*rest, last) in legs
    )


def _without_flat_ends(curve: Curve) -> Curve:
    """The curve from the point where it first changes to the one where it last does."""
    changes = [place for place, (one, two) in enumerate(pairwise(curve)) if one[1] != two[1]]
    return curve[changes[0] : changes[-1] + 2] if changes else curve[:1]


def _telling_points(points: Curve) -> tuple[Curve, bool]:
    """A curve's ends, its extremes and its sharpest bends, and whether these still miss some of its shape."""
    xs, factors = np.array(points, float).T
    # A label may follow the curve downwards, but interpolation needs rising values.
    xs *= np.sign(xs[-1] - xs[0])
    ends = [0, len(xs) - 1]
    extremes = [
        int(place) for place in (factors.argmin(), factors.argmax()) if factors[place] not in factors[ends]
    ]
    told = sorted(ends + extremes)
    while True:
        errors = np.abs(np.interp(xs, xs[told], factors[told]) - factors) / np.maximum(factors, 1)
        misses = bool(errors.max() > _TOLERANCE)
        if len(told) >= (_MOST_POINTS if misses else _FEWEST_POINTS) or not errors.any():
            return tuple(points[place] for place in told), misses
        told = sorted([*told, int(errors.argmax())])
