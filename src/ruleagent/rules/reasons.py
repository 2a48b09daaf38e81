"""`ra_reason`: for each pair, a sentence that names the rules that set its weight and the values they saw.

A rule's part of it is composed here, as a list of pieces. They are rendered on arrays below, and as SQL in
`scoring/sql/reasons.py`.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.logs.casts import Cast
from ruleagent.logs.formats.cells import null_unless
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import Numbers, Values, format_number
from ruleagent.rules.amounts import SHOWN_DIGITS, Step, as_shown
from ruleagent.rules.conditions import Comparison, Condition, Junction, join
from ruleagent.rules.judgement import NO_RULE, Judgement
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import DropRule, Rule, clauses_along, term_of
from ruleagent.rules.signals.terms import Percentile, Term
from ruleagent.rules.types import resolve_types
from ruleagent.rules.vocabulary import Vocabulary

NO_RULE_REASON = "No rule applies"
# A factor that follows a number is shown to three decimals, but never as 0 unless it removes the pair.
FACTOR_SCALE, TINY_FACTOR = 1000, "<0.001"
# Beside the opening rule, only the first so many factors are named, and then all are counted.
MOST_NAMED, IN_ALL = 10, " rules apply in all"
# A query cannot look at the log before it is written, so reasons use the words that suit any log.
_WORDS = Vocabulary()
_TEXT = pa.large_string()


class TermValue(NamedTuple):
    """A piece of a reason that shows the pair's value of a term, as the first of `casts` that it has."""

    term: Term
    casts: tuple[Cast, ...]


# Text stands for itself, a term with a percentile for the value of that percentile, an `or` for the pieces
# of its first part that holds, and a rule for the factor that its curve or its decay gave.
Piece = str | TermValue | tuple[Term, Percentile] | Junction | Rule


def heading(rule: Rule) -> str:
    """A rule's id and label, with which a reason starts: "Rule 2 Low ratings"."""
    return f"Rule {rule.id} {rule.label}".strip()


def issue_heading(issue: str) -> str:
    """An issue such as `odd_item` as it opens a reason: "Odd item"."""
    return issue.replace("_", " ").capitalize()


def drop_reason(rule: DropRule) -> str:
    """The `ra_reason` of the rows that a rule drops."""
    label = rule.label or _WORDS.condition_in_words(rule.condition)
    return f"{issue_heading(rule.issue)}: {label}. Dropped by rule {rule.id}"


def reason_opening(rule: Rule, decides: bool) -> str:
    """The words that name a rule in a reason. Only the first has its label."""
    return f"{heading(rule)}: " if decides else f"; rule {rule.id}: "


def weight_suffix(rule: Rule) -> str:
    """A fixed weight as " (x0.5)", which is stated only among other factors: alone, it is `ra_weight`."""
    return "" if rule.weight is None else f" (x{format_number(rule.weight)})"


def steps_of(term: Term) -> tuple[Step, ...]:
    """How a reason writes each range of a term's values: in which unit, and with which word."""
    return _WORDS.words_for(term).unit.steps


def rule_pieces(path: tuple[Rule, ...], roles: Roles) -> list[Piece]:
    """The pieces of a reason that say why the path's last rule fired, and what its curve or decay gave."""
    clauses, term = clauses_along(path), term_of(path[-1])
    pieces = condition_pieces(join("and", *clauses), roles)
    if term is None:
        return pieces
    before, after = _WORDS.words_for(term).around_amount
    value = TermValue(term, ("number",))
    return [*pieces, " and " * bool(pieces) + before, value, f"{after} (x", path[-1], ")"]


def condition_pieces(condition: Condition, roles: Roles) -> list[Piece]:
    """The pieces of a reason that show a condition with a pair's own values: "rating is 2 (under 4)"."""
    match condition:
        case Junction("and", parts):
            return [piece for part in parts for piece in (" and ", *condition_pieces(part, roles))][1:]
        case Junction():
            return [condition]
        case Comparison(term, _, value) if casts := resolve_types(condition, roles).shown:
            before, after = _WORDS.words_for(term).around_amount
            cut: list[Piece] = [": the cut is ", (term, value)] if isinstance(value, Percentile) else []
            return [before, TermValue(term, casts), f"{after} ({_WORDS.test_in_words(condition)}", *cut, ")"]
    return [_WORDS.condition_in_words(condition)]


def reason_texts(judgement: Judgement, matcher: PairMatcher, pairs: Ints) -> pa.Array:
    """The `ra_reason` of each given pair: the rule that opens it, and each other factor that is not 1."""
    deciders = judgement.openers(pairs)
    applying = sum((setter[pairs] != NO_RULE for setter in judgement.setters), np.zeros(len(pairs), np.int64))
    # Each part of a sentence gets a sort key: twice its row, and one more unless it opens the sentence.
    keys = [2 * np.flatnonzero(deciders == NO_RULE)]
    parts = [pa.repeat(pa.scalar(NO_RULE_REASON, _TEXT), len(keys[0]))]
    so_far = np.zeros_like(applying)
    for factor, setter in zip(judgement.factors, judgement.setters, strict=True):
        setters = setter[pairs]
        so_far += (applies := setters != NO_RULE)
        named = np.flatnonzero(applies & ((so_far <= MOST_NAMED) | (setters == deciders)))
        setters = setters[named]
        for index in np.flatnonzero(np.bincount(setters)):
            path, rows = judgement.paths[index], named[setters == index]
            decides, pieces = deciders[rows] == index, rule_pieces(path, matcher.roles)
            opening = _take_texts([reason_opening(path[-1], first) for first in (False, True)], decides)
            weight = _take_texts(["", weight_suffix(path[-1])], applying[rows] > 1)
            parts.append(_concatenate(opening, *_render_pieces(pieces, matcher, pairs[rows], factor), weight))
            keys.append(2 * rows + ~decides)
    many = np.flatnonzero(applying > MOST_NAMED)
    parts.append(_concatenate("; ", pa.array(applying[many]).cast(_TEXT), IN_ALL))
    keys.append(2 * many + 1)
    offsets = np.append(0, np.cumsum(np.bincount(np.concatenate(keys) // 2)))
    sentences = pa.LargeListArray.from_arrays(offsets, _merge_by_keys(parts, keys))
    return pc.binary_join(sentences, pa.scalar("", _TEXT))


def _render_pieces(
    pieces: list[Piece], matcher: PairMatcher, pairs: Ints, factors: Floats
) -> list[pa.Array | str]:
    """The text of each piece of a reason: one string for all of `pairs`, or an array with one for each."""

    def render(piece: Piece) -> pa.Array | str:
        match piece:
            case TermValue(term, casts):
                readings = (matcher.values(term, cast).take(pairs) for cast in casts)
                return pc.coalesce(*(_format_values(values, steps_of(term)) for values in readings))
            case (term, percentile):
                cut = Numbers(np.array([matcher.percentile(term, percentile)]))
                return _format_values(cut, steps_of(term))[0].as_py() or ""
            case Junction(_, branches):
                first = np.argmax([matcher.mask(branch)[pairs] for branch in branches], axis=0)
                rows = [np.flatnonzero(first == place) for place in range(len(branches))]
                return _merge_by_keys(list(map(render_branch, branches, rows)), rows)
            case Rule():
                return _format_factors(factors[pairs])
        return piece

    def render_branch(branch: Condition, rows: Ints) -> pa.Array:
        texts = _render_pieces(condition_pieces(branch, matcher.roles), matcher, pairs[rows], factors)
        # The empty strings give an array even where every piece is constant.
        return _concatenate(pa.repeat(pa.scalar("", _TEXT), len(rows)), *texts)

    return list(map(render, pieces))


def _format_factors(factors: Floats) -> pa.Array:
    """Factors as text, to three decimals."""
    scaled, codes = np.unique(np.floor(factors * FACTOR_SCALE + 0.5), return_inverse=True)
    codes[(scaled[codes] == 0) & (factors > 0)] = len(scaled)
    return _take_texts([*map(format_number, scaled / FACTOR_SCALE), TINY_FACTOR], codes)


def _format_values(values: Values, steps: tuple[Step, ...]) -> pa.Array:
    """Values as a reason shows them: text in quotes, numbers rounded and with a unit, and null if missing."""
    if not isinstance(values, Numbers):
        return _concatenate("'", pc.replace_substring(values.decode(), "'", "''"), "'")
    step = np.searchsorted([own.below for own in steps[:-1]], values.values, side="right")
    # Rounded together first, as nearly every number may differ and only a few thousand read differently.
    with np.errstate(all="ignore"):
        numbers = values.values * np.array([own.times for own in steps])[step]
        scale = 10 ** np.maximum(SHOWN_DIGITS - 1 - np.floor(np.log10(np.abs(numbers))), 0)
        rounded = np.rint(numbers * scale)
        # Half way, the decimal digits decide, and those are left to `as_shown`.
        clear = np.abs(numbers * scale - rounded) < 0.4999
        distinct, codes = np.unique(np.where(clear, rounded / scale, numbers), return_inverse=True)
    texts = _take_texts([format_number(as_shown(number)) for number in distinct.tolist()], codes)
    if any(suffixes := [own.suffix for own in steps]):
        texts = _concatenate(texts, _take_texts(suffixes, step))
    return null_unless(texts, ~values.missing)


def _take_texts(texts: list[str], indices: Ints | Mask) -> pa.Array:
    return pa.array(texts, _TEXT).take(indices.astype(np.int64))


def _concatenate(*texts: pa.Array | str) -> pa.Array:
    """Joins arrays of strings row by row. A plain string goes into every row."""
    arguments = (pa.scalar(text, _TEXT) if isinstance(text, str) else text for text in texts)
    return pc.binary_join_element_wise(*arguments, pa.scalar("", _TEXT))


def _merge_by_keys(parts: list[pa.Array], keys: list[NDArray[np.int64]]) -> pa.Array:
    """The entries of all the parts as one array, in the order of their keys. Ties keep their order."""
    return pa.concat_arrays(parts).take(np.argsort(np.concatenate(keys), kind="stable"))
