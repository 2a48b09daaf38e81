"""Which of a log's columns must not reach a language model. Doubt counts against a column."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ruleagent.core.arrays import Ints
from ruleagent.core.messages import Private
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.data.derive import parse_formula
from ruleagent.data.events import Pairs
from ruleagent.data.values import Texts, Values
from ruleagent.io.column_names import as_spelled, names_a_role
from ruleagent.rules.conditions import Comparison, write_value
from ruleagent.rules.matching import compare
from ruleagent.signals.table import MOST_CATEGORIES
from ruleagent.signals.terms import Column

OPT_IN = "--show-rows"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Words that mark a column as an identifier: anywhere in its name, or at the end of it.
_IDENTIFYING = re.compile(r"(id|uuid|guid|hash|ip|phone|zip|zipcode|postcode|ssn|latitude|longitude)s?")
_IDENTIFYING_LAST = re.compile(r"key|token|no|number|lat|lon|lng")
# These mark one only where it has many values: "paid" and "status_code" do not.
_MAYBE_IDENTIFYING = re.compile(r".*id|.*code|session|visit|cookie|order|account|seller")
_WRITTEN = re.compile(r"(name|username|title|text|comment|review|note|message|description|query|email|url)s?")
_KINDS_OF_THING = re.compile(r"event|action|source|channel|category|device|platform")
_MOST_WORDS, _MOST_CHARACTERS = 3, 32
# A value that so few users share can point at them.
LEAST_USERS = 5
# Whole numbers this large are codes or times, not amounts. So are shorter ones that are all of a size.
_CODE_SIZE, _SHORT_CODE_SIZE = 1e8, 1e4


def withheld_and_noted(pairs: Pairs, settings: Settings, reporter: Reporter) -> tuple[str, ...]:
    """IDs and times stay out of the tools, even where the owner shows the model rows."""
    roles = tuple(pairs.events.roles.names)
    withheld = private_columns(pairs, settings, settings.show_rows)
    if others := [name for name in withheld if name not in (*roles, *pairs.events.ignored(settings.ignore))]:
        reporter.note(
            f"Kept from the language model, as possible IDs or free text: {', '.join(others)}. "
            f"To open them to it, pass {OPT_IN}."
        )
    return withheld


def private_columns(pairs: Pairs, settings: Settings, opened: bool = False) -> tuple[str, ...]:
    """The user, item, time and ignored columns, and any that is derived from a private one.

    Unless the rest are `opened`, also titles, other identifiers, and free text.
    """
    events = pairs.events
    private = [*events.roles.names, *events.ignored(settings.ignore)]
    for name, values in () if opened else events.columns.items():
        if name in events.title_columns or _named_as_private(name, values) or _holds_private(values, pairs):
            private.append(name)
    for formula in map(parse_formula, settings.derive):
        private += [formula.name] * any(as_spelled(name, private) in private for name in formula.columns)
    return tuple(name for name in events.columns if name in private)


def names_a_rare_value(test: Comparison, pairs: Pairs) -> bool:
    """Whether it compares a column with text that few users have, or none."""
    values = pairs.events.column(test.term.name) if isinstance(test.term, Column) else None
    if not isinstance(values, Texts) or test.side:
        return False
    users = users_of_each_label(values, pairs)
    named = (
        replace(test, operator="contains" if test.tests_part else "=", value=each)
        for each in test.constants
        if isinstance(each, str)
    )
    labels = Texts(np.arange(len(users)), values.labels)
    return any(users[compare(labels, each)].sum() < LEAST_USERS for each in named)


def what_a_model_may_see(pairs: Pairs, settings: Settings) -> Callable[[Private], bool]:
    """Of the private parts of errors and notes: what its tools would show it anyway."""
    private = private_columns(pairs, settings, settings.show_rows)

    def may_see(part: Private) -> bool:
        name = as_spelled(part.column or "", pairs.events.columns)
        if name in private or (values := pairs.events.columns.get(name)) is None:
            return False
        if settings.show_rows or not isinstance(values, Texts):
            return True
        common = values.labels.filter(users_of_each_label(values, pairs) >= LEAST_USERS).to_pylist()
        return part.text in (*map(repr, common), *map(write_value, common))

    return may_see


def users_of_each_label(values: Texts, pairs: Pairs) -> Ints:
    users = pairs.interactions.users[pairs.of_event].astype(np.int64)
    distinct = np.unique((users * len(values.labels) + values.codes)[~values.missing])
    return np.bincount(distinct % len(values.labels), minlength=len(values.labels))


def _named_as_private(name: str, values: Values) -> bool:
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


def _holds_private(values: Values, pairs: Pairs) -> bool:
    known = ~values.missing
    if not known.any():
        return False
    if isinstance(values, Texts):
        codes = values.codes[known]
        used = np.unique(codes)
        if len(used) > MOST_CATEGORIES or any(map(_reads_as_free_text, values.labels.take(used).to_pylist())):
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
    of_event = pairs.of_event[known]
    return any(
        _one_to_one(codes, ids[of_event]) for ids in (pairs.interactions.users, pairs.interactions.items)
    )


def _reads_as_free_text(label: str) -> bool:
    too_long = len(label) > _MOST_CHARACTERS or len(label.split()) > _MOST_WORDS
    return too_long or not label.isprintable() or bool(re.search(r"@|://|\d{5}|\d+\.\d+\.\d+\.\d+", label))


def _one_to_one(codes: Ints, ids: Ints) -> bool:
    """A column that names each user, or each item, is an ID by another name."""
    combinations = len(np.unique(codes.astype(np.int64) * (int(ids.max()) + 1) + ids))
    return combinations == len(np.unique(codes)) == len(np.unique(ids)) and combinations >= LEAST_USERS
