"""What a language model may see and name of a log. A column that might be private is withheld from it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.agent.profile import Profile
from ruleagent.core.arrays import Ints
from ruleagent.core.errors import InputError, Private, one_line, suggest
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.logs.arithmetic import parse_formula
from ruleagent.logs.events import Pairs
from ruleagent.logs.formats.column_names import match_case, names_a_role
from ruleagent.logs.values import Texts, Values
from ruleagent.rules.conditions import Comparison, Condition, comparisons, conditions_within, write_value
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import judge, weights_of
from ruleagent.rules.labels import labelled
from ruleagent.rules.matching import PairMatcher, compare, require_types
from ruleagent.rules.parser import parse_condition, parse_term
from ruleagent.rules.schema import NOISE_KINDS, Rule, own_conditions, paths
from ruleagent.rules.signals.catalogue import BARE_NAMES, needs_accounts, write_term
from ruleagent.rules.signals.table import MOST_CATEGORIES
from ruleagent.rules.signals.terms import Column, Term, columns_of
from ruleagent.rules.vocabulary import Vocabulary

OPT_IN = "--show-rows"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Words that mark a column as an identifier: anywhere in its name, or at the end of it.
_IDENTIFYING = re.compile(r"(id|uuid|guid|hash|ip|phone|zip|zipcode|postcode|ssn|latitude|longitude)s?")
_IDENTIFYING_LAST = re.compile(r"key|token|no|number|lat|lon|lng")
# These mark one only where it has many values: "paid" and "status_code" do not.
_MAYBE_IDENTIFYING = re.compile(r".*id|.*code|session|visit|cookie|order|account|seller")
_WRITTEN = re.compile(r"(name|username|title|text|comment|review|note|message|description|query|email|url)s?")
_KINDS_OF_THING = re.compile(r"event|action|source|channel|category|device|platform")
# A longer value is more likely free text than a category.
_MOST_WORDS, _MOST_CHARACTERS = 3, 32
# A value that so few users share can point at them.
LEAST_USERS = 5
# Whole numbers this large are codes or times, not amounts. So are shorter ones that are all of a size.
_CODE_SIZE, _SHORT_CODE_SIZE = 1e8, 1e4
# A rule is said to lower some pairs already if their mean factor is at most this share of the others'.
_ALREADY_LOWERED = 0.7
_LONGEST_CELL = 80


def withhold_private_columns(pairs: Pairs, settings: Settings, reporter: Reporter) -> tuple[str, ...]:
    """Returns the columns to withhold from a language model, and tells the user in a note which they are."""
    roles = tuple(pairs.events.roles.names)
    withheld = private_columns(pairs, settings, settings.show_rows)
    if others := [name for name in withheld if name not in (*roles, *pairs.events.ignored(settings.ignore))]:
        reporter.note(
            f"Kept from the language model, as possible IDs or free text: {', '.join(others)}. "
            f"To open them to it, pass {OPT_IN}."
        )
    return withheld


def private_columns(pairs: Pairs, settings: Settings, opened: bool = False) -> tuple[str, ...]:
    """The names of the private columns: user, item, time, ignored, and any derived from a private one.

    Unless the rest are `opened`, also titles, other identifiers, and free text.
    """
    events = pairs.events
    private = [*events.roles.names, *events.ignored(settings.ignore)]
    for name, values in () if opened else events.columns.items():
        if (
            name in events.title_columns
            or _name_looks_private(name, values)
            or _values_look_private(values, pairs)
        ):
            private.append(name)
    for formula in map(parse_formula, settings.derive):
        private += [formula.name] * any(match_case(name, private) in private for name in formula.columns)
    return tuple(name for name in events.columns if name in private)


def names_a_rare_value(test: Comparison, pairs: Pairs) -> bool:
    """Whether a comparison tests a column for a text that fewer than five users have."""
    values = pairs.events.column(test.term.name) if isinstance(test.term, Column) else None
    if not isinstance(values, Texts) or test.side:
        return False
    users = users_of_each_label(values, pairs)
    named = (
        replace(test, operator="contains" if test.is_containment else "=", value=text)
        for text in test.constants
        if isinstance(text, str)
    )
    labels = Texts(np.arange(len(users)), values.labels)
    return any(users[compare(labels, single)].sum() < LEAST_USERS for single in named)


def value_visibility_test(pairs: Pairs, settings: Settings) -> Callable[[Private], bool]:
    """Returns a test of whether a log's value in an error or a note is one that the tools show anyway."""
    private = private_columns(pairs, settings, settings.show_rows)

    def may_see(part: Private) -> bool:
        name = match_case(part.column or "", pairs.events.columns)
        if name in private or (values := pairs.events.columns.get(name)) is None:
            return False
        if settings.show_rows or not isinstance(values, Texts):
            return True
        common = values.labels.filter(users_of_each_label(values, pairs) >= LEAST_USERS).to_pylist()
        return part.text in (*map(repr, common), *map(write_value, common))

    return may_see


def users_of_each_label(values: Texts, pairs: Pairs) -> Ints:
    """For each distinct text of a column, how many users have it."""
    users = pairs.interactions.users[pairs.of_event].astype(np.int64)
    distinct = np.unique((users * len(values.labels) + values.codes)[~values.missing])
    return np.bincount(distinct % len(values.labels), minlength=len(values.labels))


def _name_looks_private(name: str, values: Values) -> bool:
    """Whether a column's name suggests an identifier, personal data or free text."""
    words = [word.lower() for word in _WORD.findall(name.partition(":")[0])] or [""]
    if (
        not name.isprintable()
        or any(map(_IDENTIFYING.fullmatch, words))
        or _IDENTIFYING_LAST.fullmatch(words[-1])
    ):
        return True
    if not isinstance(values, Texts):
        suspect = names_a_role(name) or _MAYBE_IDENTIFYING.fullmatch(words[-1])
        return bool(suspect) and len(np.unique(values.values)) > MOST_CATEGORIES
    # "event_name" is a category, but "customer_name" is not.
    return bool(_WRITTEN.fullmatch(words[-1])) and not _KINDS_OF_THING.fullmatch(words[0])


def _values_look_private(values: Values, pairs: Pairs) -> bool:
    """Whether a column's values look like free text, codes, or another ID of the user or the item."""
    known = ~values.missing
    if not known.any():
        return False
    if isinstance(values, Texts):
        codes = values.codes[known]
        used = np.unique(codes)
        if len(used) > MOST_CATEGORIES or any(map(_is_free_text, values.labels.take(used).to_pylist())):
            return True
        if np.median(users_of_each_label(values, pairs)[used]) < LEAST_USERS:
            return True
    else:
        numbers = values.values[known]
        if (numbers % 1).any():
            return False
        low, middle, high = np.percentile(np.abs(numbers), (5, 50, 95))
        if middle >= _CODE_SIZE or (low >= _SHORT_CODE_SIZE and high < 10 * low):
            return True
        codes = np.unique(numbers, return_inverse=True)[1]
    of_event, data = pairs.of_event[known], pairs.interactions
    return any(_is_one_to_one(codes, ids[of_event]) for ids in (data.users, data.items))


def _is_free_text(label: str) -> bool:
    too_long = len(label) > _MOST_CHARACTERS or len(label.split()) > _MOST_WORDS
    return too_long or not label.isprintable() or bool(re.search(r"@|://|\d{5}|\d+\.\d+\.\d+\.\d+", label))


def _is_one_to_one(codes: Ints, ids: Ints) -> bool:
    """Whether codes and IDs determine each other, which makes the column an ID by another name."""
    combinations = len(np.unique(codes.astype(np.int64) * (int(ids.max()) + 1) + ids))
    return combinations == len(np.unique(codes)) == len(np.unique(ids)) and combinations >= LEAST_USERS


@dataclass(frozen=True, eq=False)
class LogView:
    """The training pairs as a model may see them. It parses its expressions, and hides withheld columns."""

    matcher: PairMatcher
    # Its ignored columns include the withheld ones.
    profile: Profile
    shows_rows: bool

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns that the model may use."""
        every = self.matcher.signals.pairs.events.columns
        return [name for name in every if name not in self.profile.ignored_columns]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.matcher)

    def condition(self, text: str, may_be_open: bool = False) -> Condition:
        """Parses a model's condition, and checks that it uses only what is allowed. A `?` is left open."""
        condition = parse_condition(require_printable(text), may_be_open=may_be_open)
        for comparison in comparisons(condition):
            self._require_usable(comparison)
        return condition

    def term(self, text: str, numeric: bool = False) -> Term:
        """Parses a model's column, signal or arithmetic, and checks that it uses only what is allowed."""
        term = parse_term(require_printable(text))
        for inner in comparisons(*conditions_within(term)):
            self._require_usable(inner)
        self._require_usable(Comparison(term, ">=", 0.0) if numeric else Comparison(term, "is null"))
        return term

    def shows(self, *path: Rule) -> bool:
        """Whether these rules may be shown to the model, as none of them reads a withheld column."""
        return all(self.profile.allows(condition) for rule in path for condition in own_conditions(rule))

    def describe_rules(self, tree: Tree) -> list[dict[str, Any]]:
        """Each rule as JSON for the model, with the share of the pairs that it covers."""
        fires = judge(tree, self.matcher).fires
        return [
            self._describe_rule(path) | {"covers": round(float(mask.mean()), 4)}
            for path, mask in zip(paths(labelled(tree, self.vocabulary)), fires, strict=True)
        ]

    def name_of(self, rule: Rule) -> str:
        """A rule in a few words for the model. One that reads a withheld column goes by its id alone."""
        if not self.shows(rule):
            return f"rule {rule.id}"
        if rule.by is not None:
            return f"a curve on {rule.by}" + (f" where {rule.when}" if rule.when else "")
        at = "" if rule.weight is None else f" at weight {rule.weight:g}"
        return f"{rule.when or f'rule {rule.id}'}{at}"

    def advice_on_overlap(self, condition: Condition | None, rules: Tree) -> str:
        """A sentence for a failed trial that names the rule, if any, which already lowers these pairs."""
        inside = self.matcher.mask(condition) if condition else None
        if inside is None or inside.all() or not inside.any():
            return ""
        factors = {rule.id: weights_of((rule,), self.matcher) for rule in rules if rule.kind in NOISE_KINDS}
        ratios = {key: own[inside].mean() / max(own[~inside].mean(), 1e-9) for key, own in factors.items()}
        if min(ratios.values(), default=1) > _ALREADY_LOWERED:
            return ""
        rival = min(ratios, key=ratios.__getitem__)
        return (
            f". Rule {rival} lowers these pairs already. To try this in its place, retire it in the same call"
        )

    def _describe_rule(self, path: tuple[Rule, ...]) -> dict[str, Any]:
        rule = path[-1]
        if not self.shows(*path, *(below[-1] for below in paths(rule.children) if rule.weight is None)):
            return {"id": rule.id, "label": "It reads a column that is withheld."}
        keys = {"id", "kind", "label", "when", "weight", "by", "curve", "half_life", "floor"}
        return rule.model_dump(mode="json", include=keys, exclude_none=True)

    def _require_usable(self, comparison: Comparison) -> None:
        """Raises `InputError` if a comparison uses a withheld column, a barred signal or the wrong type."""
        term = comparison.term
        for column in columns_of(term):
            if column.name not in self.columns:
                raise InputError(self._unavailable_column_message(column.name))
        if objection := self.profile.why_term_is_barred(term):
            raise InputError(f"A rule cannot use {write_term(term)} here: {objection}.")
        if needs_accounts(term):
            raise InputError(
                f"{write_term(term)} is policy, which no trial judges. A drop rule can name its issue."
            )
        test = Comparison(term, ">=", 0.0) if comparison.is_open else comparison
        require_types([test], self.matcher.signals.pairs.events)
        self.matcher.mask(test)

    def _unavailable_column_message(self, name: str) -> str:
        """Tells the model why it cannot use this column, and what it might use instead."""
        events = self.matcher.signals.pairs.events
        if name in events.roles.names:
            return (
                f"Rules do not use {name!r}, an ID or the time. Use signals such as user_pairs or age_days."
            )
        if name in events.columns:
            remedy = "" if self.shows_rows else f" Only the owner can open such columns, with {OPT_IN}."
            return f"The column {name!r} is ignored or withheld.{remedy}"
        if name in BARE_NAMES:
            return (
                f"There is no column {name!r}. For the signal, write it without quotes, and outside any(...)."
            )
        known = [*self.columns, *sorted(BARE_NAMES)]
        return f"There is no column or signal {name[:80]!r}. {suggest(name[:80], known)}"


def require_printable(text: str) -> str:
    if not "".join(text.split()).isprintable():
        raise InputError("The expression holds characters that cannot be printed.")
    return text


def as_arrow(values: Values) -> pa.Array:
    """A column with its natural type: text, booleans, whole numbers or fractions."""
    if isinstance(values, Texts):
        return values.decode()
    numbers, known = pa.array(values.values, from_pandas=True), values.values[~values.missing]
    is_whole = bool((np.abs(known) < 2**53).all() and not (known % 1).any())
    return numbers.cast(pa.bool_() if values.boolean else pa.int64() if is_whole else pa.float64())


def as_json(table: pa.Table) -> list[dict[str, Any]]:
    """The rows for a model, with texts shortened, and with times and infinities as text."""

    def shown(cell: object) -> object:
        is_plain = cell is None or (isinstance(cell, int | float) and np.isfinite(cell))
        return cell if is_plain else one_line(str(cell), _LONGEST_CELL)

    return [{name: shown(cell) for name, cell in row.items()} for row in table.to_pylist()]
