"""The words for a log's rows, its columns and every signal of the catalogue."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

import numpy as np

from ruleagent.logs.arithmetic import fold_arithmetic
from ruleagent.logs.values import Numbers
from ruleagent.rules.amounts import Count, Duration, Share, Unit, number_in_words, with_article
from ruleagent.rules.conditions import conditions_within, write_value
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.behaviour import RECENT_SHARE
from ruleagent.rules.signals.terms import Arithmetic, Column, Signal, Term, column_of

Owner = Literal["user", "item"]
OF_OWNERS = {"user": "by users ", "item": "for items "}


@dataclass(frozen=True)
class QuantityPhrases:
    """The phrases for a term that has a unit. `pattern` follows a noun, and `{}` is an amount: "under 4"."""

    topic: str
    pattern: str
    # The rows at its low end and at its high end. Each `{}` takes a noun, such as "ratings".
    ends: tuple[str, str]
    unit: Unit = field(default_factory=Unit)
    # Whose property it is, if not the row's.
    owner: Owner | None = None
    least: float = -np.inf
    most: float = np.inf
    # What the amount is a distance from, if anything.
    origin: str | None = None
    # A place on a curve, where the unit alone would not say what it is.
    point: str = "{}"
    # If so, a factor holds "after" an amount.
    grows_with_time: bool = False
    # The rows that have no value, and those that have one, if there is more to say than that.
    missing: str | None = None
    present: str | None = None


@dataclass(frozen=True)
class QualityPhrases:
    """The phrases for a term whose numbers would tell a reader nothing. `low` and `high` follow "very"."""

    topic: str
    low: str
    high: str
    is_rank: bool = False
    owner: None = None


_DAYS = Duration("day")
# What signals of one kind share.
_count = partial(QuantityPhrases, unit=Count("item"), least=1)
_pause = partial(QuantityPhrases, unit=Duration("second"), least=0)
_pace = partial(QuantityPhrases, unit=Count("action"), least=1, point="{} a minute")
_age = partial(QuantityPhrases, unit=_DAYS, least=0, grows_with_time=True)
_suspicion = partial(QualityPhrases, "how suspicious the account is", is_rank=True)
_IN_HISTORY = ("a user's latest {}", "a user's older {}")
_LEARNING = "how hard they are to learn"
_SIGNAL_PHRASES: dict[str, QuantityPhrases | QualityPhrases] = {
    "user_pairs": _count(
        "how many items the user has",
        "with {}",
        ("{} by light users", "{} by heavy users"),
        owner="user",
    ),
    "item_pairs": _count(
        "how many users the item has",
        "with {}",
        ("{} for rare items", "{} for popular items"),
        unit=Count("user"),
        owner="item",
    ),
    "count": _count(
        "how often they happen",
        "that happen {}",
        ("seldom repeated {}", "often repeated {}"),
        unit=Count("time"),
    ),
    "gap_before": _pause(
        "the pause before them",
        "made {} after the previous action",
        ("{} after a short pause", "{} after a long pause"),
        missing="that are their user's first",
        present="that are not their user's first",
    ),
    "gap_after": _pause(
        "the pause after them",
        "made {} before the next action",
        ("{} before a short pause", "{} before a long pause"),
        missing="that are their user's last",
        present="that are not their user's last",
    ),
    "burst_rate": _pace(
        "the user's pace at the time",
        "made at {} a minute",
        ("{} made slowly", "{} made in a rush"),
    ),
    "user_peak_rate": _pace(
        "the user's top pace",
        "who peak at {} a minute",
        ("{} by slow users", "{} by fast users"),
        owner="user",
    ),
    "same_time_pairs": _count(
        "how many are logged at once",
        "logged in a batch of {}",
        ("{} logged in small batches", "{} logged in large batches"),
    ),
    "age_days": _age("their age", "from {} ago", ("recent {}", "old {}")),
    "user_age_days": _age(
        "their age in the user's history",
        "made {} before the user's latest",
        _IN_HISTORY,
    ),
    "later_pairs": _age(
        "how many newer items the user has",
        "followed by {}",
        _IN_HISTORY,
        unit=Count("newer item"),
    ),
    "item_age_days": _age(
        "the item's age",
        "first seen {} ago",
        ("{} for new items", "{} for old items"),
        owner="item",
    ),
    "item_idle_days": _age(
        "how long the item has been idle",
        "last seen {} ago",
        ("{} for active items", "{} for idle items"),
        owner="item",
    ),
    "fit": QualityPhrases(
        "how well they match the user's taste",
        "far from the user's taste",
        "close to the user's taste",
        is_rank=True,
    ),
    "speed_suspicion": _suspicion("by accounts of a human speed", "by accounts of an inhuman speed"),
    "regularity_suspicion": _suspicion("by irregular accounts", "by accounts that act by the clock"),
    "ring_suspicion": _suspicion("by accounts that act alone", "by accounts that act in a ring"),
    "crawler_suspicion": _suspicion("by accounts with a taste", "by accounts that crawl"),
    "loss_mean": QualityPhrases(_LEARNING, "easy to learn", "hard to learn"),
    "loss_early": QualityPhrases(_LEARNING, "quick to learn", "slow to learn"),
    "loss_last": QualityPhrases(_LEARNING, "well learned by the end", "poorly learned by the end"),
    "loss_var": QualityPhrases("how steadily they are learned", "steady in training", "unsteady in training"),
    "loss_trend": QualityPhrases(_LEARNING, "quick to improve in training", "slow to improve in training"),
    "loss_exceeds": QualityPhrases(_LEARNING, "seldom hard to predict", "often hard to predict"),
    "loss_swings": QualityPhrases(
        "how steadily they are learned", "settled in training", "erratic in training"
    ),
    "loss_user_rank": QualityPhrases(
        _LEARNING, "typical of their user", "unusual for their user", is_rank=True
    ),
    "loss_item_rank": QualityPhrases(
        _LEARNING, "typical of their item", "unusual for their item", is_rank=True
    ),
    "loss_vs_user": QualityPhrases(_LEARNING, "easy to learn for their user", "hard to learn for their user"),
    "loss_vs_item": QualityPhrases(_LEARNING, "easy to learn for their item", "hard to learn for their item"),
}
_OVER_EVENTS = {"min": "lowest", "max": "highest", "sum": "total"}
_AGAINST: dict[str, Owner] = {"vs_user": "user", "vs_item": "item"}
_AVERAGES: dict[str, Owner] = {"user_mean": "user", "item_mean": "item"}
_SIGNS = {"+": "plus", "-": "minus", "*": "times", "/": "divided by"}

_UNIT_WORDS = {
    "millisecond": "ms|msec|millis|milliseconds",
    "second": "sec|secs|seconds",
    "minute": "mins|minutes",
    "hour": "hrs|hours",
    "day": "days",
}
# A column that measures the row itself also says what a row is.
_NOUNS = {
    "rating": "rating|stars",
    "view": "(dwell|view|watch)( time)?",
    "play": "(play|listen) ?time",
}
_EVENT_KINDS = re.compile("(event|action|behaviou?r|interaction)( ?(type|name))?", re.IGNORECASE)


def _split_unit(column: str) -> tuple[str, Unit]:
    """Splits a column's name into words and the unit of time that it ends in: "dwell" and seconds."""
    *start, last = column.replace("_", " ").split() or [column]
    for unit, spellings in _UNIT_WORDS.items():
        if re.fullmatch(spellings, last, re.IGNORECASE) and not {"per", "of", "in"} & set(start[-1:]):
            return " ".join(start), Duration(unit, "day" if unit == "day" else "hour")
    return " ".join((*start, last)), Unit()


def _fill_ends(template: str, unit: Unit) -> tuple[str, str]:
    """A phrase for each end of a range: the template with `…` as "low" and "high", or the unit's words."""
    return template.replace("…", unit.low, 1), template.replace("…", unit.high, 1)


def _recent_share_phrases(signal: Signal) -> QuantityPhrases:
    """The phrases for `item_recent_share`, which name its span of days."""
    (days,) = signal.arguments
    assert isinstance(days, float | int)
    lately = f"in the last {_DAYS.format_period(days)}"
    topic, pattern = f"the share of the item's users {lately}", f"with {{}} of their users {lately}"
    ends = ("{} for fading items", "{} for trending items")
    return QuantityPhrases(
        topic, pattern, ends, Share(), "item", least=0, most=1, point=f"{{}} of users {lately}"
    )


def spoken_name(column: Column) -> str:
    """A column's name as it stands in a sentence, with spaces for underscores."""
    return " ".join(column.name.replace("_", " ").split()) or column.name


def flag_name(column: Column) -> str:
    """A boolean column's name in quotes, without a leading "is" or "was": 'like' for `is_like`."""
    return write_value(re.sub("^(is|was) ", "", spoken_name(column)))


def holds_event_types(column: Column) -> bool:
    """Whether a column is named as one of event types is, such as `event` or `action_type`."""
    return bool(_EVENT_KINDS.fullmatch(spoken_name(column)))


@dataclass(frozen=True)
class Vocabulary:
    """What labels know of a log: the noun for a row, and its columns' ranges. The default suits any log."""

    noun: str = "interaction"
    # The column that the noun came from: "ratings of 7" need not name it.
    measured_by: str | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # Columns of only 0 and 1, or true and false.
    flags: frozenset[str] = frozenset()
    time_column: str | None = None

    @classmethod
    def of(cls, matcher: PairMatcher) -> Self:
        """Infers the vocabulary from the names and the values of a log's columns."""
        events = matcher.signals.pairs.events
        numbers = {
            name: values.values
            for name, values in events.columns.items()
            if isinstance(values, Numbers) and not values.missing.all()
        }
        ranges = {name: (float(np.nanmin(cells)), float(np.nanmax(cells))) for name, cells in numbers.items()}
        within_0_and_1 = (name for name in numbers if ranges[name] == (0, 1))
        flags = frozenset(name for name in within_0_and_1 if not (numbers[name] % 1 > 0).any())
        known = cls(ranges=ranges, flags=flags, time_column=events.roles.time)
        if any(holds_event_types(Column(name)) for name in events.columns):
            return known
        for noun, pattern in _NOUNS.items():
            for name, cells in numbers.items():
                named = re.fullmatch(pattern, _split_unit(name)[0], re.IGNORECASE)
                # A column that many rows lack does not say what every row is.
                if named and name not in flags and np.isnan(cells).mean() < 0.1:
                    return replace(known, noun=noun, measured_by=name)
        return known

    def words_for(self, term: Term) -> QuantityPhrases | QualityPhrases:
        """The phrases with which a label speaks of a term."""
        if isinstance(term, Arithmetic):
            return self._arithmetic_phrases(term)
        for counted in conditions_within(term):
            where = f"where {counted.brief}"
            ends = (f"{{}} with few events {where}", f"{{}} with many events {where}")
            topic = f"the number of events {where}"
            return QuantityPhrases(topic, f"with {{}} {where}", ends, Count("event"), least=0)
        if isinstance(term, Signal) and term.name in _SIGNAL_PHRASES:
            return _SIGNAL_PHRASES[term.name]
        if isinstance(term, Signal) and term.name == RECENT_SHARE:
            return _recent_share_phrases(term)
        column = column_of(term)
        assert column is not None
        name, unit = _split_unit(column.name)
        is_flag = column.name in self.flags
        name = flag_name(column) if is_flag else name
        named = name or spoken_name(column)
        is_own = column.name == self.measured_by or not name
        missing = f"with {spoken_name(column)} missing"
        if isinstance(term, Column):
            least, most = self.ranges.get(column.name, (-np.inf, np.inf))
            pattern = "of {}" if is_own else f"with {name} of {{}}"
            ends = _fill_ends("… {}" if is_own else f"{{}} with … {name}", unit)
            return QuantityPhrases(named, pattern, ends, unit, least=least, most=most, missing=missing)
        if owner := _AGAINST.get(term.name):
            pattern = "{}" if is_own else f"with {named} {{}}"
            origin = f"the {owner}'s usual"
            low, high = (f"{{}} {pattern.removesuffix('{}')}{side} {origin}" for side in ("below", "above"))
            topic = f"{named} beside {origin}"
            return QuantityPhrases(topic, pattern, (low, high), unit, origin=origin, missing=missing)
        if owner := _AVERAGES.get(term.name):
            whose = f"{{}} {OF_OWNERS[owner]}with a …"
            if is_flag:
                pattern = f"with {with_article(name)} rate of {{}}"
                ends = _fill_ends(f"{whose} {name} rate", unit)
                topic = f"the {owner}'s {name} rate"
                return QuantityPhrases(
                    topic, pattern, ends, Share(), owner, least=0, most=1, point="a rate of {}"
                )
            pattern = f"with an average {name} of {{}}" if name else "with an average of {}"
            ends = _fill_ends(f"{whose} average {name or 'time'}", unit)
            return QuantityPhrases(f"the {owner}'s average {named}", pattern, ends, unit, owner)
        if is_flag and term.name == "sum":
            topic = f"how often they are marked {name}"
            ends = (f"{{}} seldom marked {name}", f"{{}} often marked {name}")
            return QuantityPhrases(
                topic, f"marked {name} {{}}", ends, Count("time"), least=0, missing=missing
            )
        which = _OVER_EVENTS[term.name]
        pattern = f"with a {which} {name}".rstrip() + " of {}"
        ends = _fill_ends(f"{{}} whose {which} {name or 'time'} is …", unit)
        return QuantityPhrases(f"{which} {named}", pattern, ends, unit, missing=missing)

    def _arithmetic_phrases(self, term: Arithmetic) -> QuantityPhrases:
        """The phrases for arithmetic: spelled out in words, or as a share if it divides two durations."""
        if term.sign == "/" and isinstance(term.left, Column) and isinstance(term.right, Column):
            (part, unit), (whole, other) = _split_unit(term.left.name), _split_unit(term.right.name)
            if part and whole and isinstance(unit, Duration) and unit == other:
                topic, pattern = f"{part} as a share of {whole}", f"with {part} at {{}} of {whole}"
                ends = _fill_ends(f"{{}} with … {part}", unit)
                return QuantityPhrases(topic, pattern, ends, Share(), point=f"{{}} of {whole}")

        def operand(part: Column | Signal) -> str:
            return spoken_name(part) if isinstance(part, Column) else self.words_for(part).topic

        text = fold_arithmetic(term, operand, number_in_words, lambda sign, a, b: f"({a} {_SIGNS[sign]} {b})")
        name = text[1:-1]
        return QuantityPhrases(name, f"where {name} is {{}}", _fill_ends(f"{{}} where {name} is …", Unit()))
