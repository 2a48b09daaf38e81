"""Numbers as people say them: factors, counts and lengths of time."""

import math
import re
from dataclasses import dataclass

from ruleagent.logs.values import format_number, round_significant

SECONDS = {
    "year": 365 * 86_400,
    "month": 30 * 86_400,
    "week": 7 * 86_400,
    "day": 86_400,
    "hour": 3_600,
    "minute": 60,
    "second": 1,
    "millisecond": 0.001,
}
# Beyond these, a larger unit reads better, even at the cost of an "about".
_MOST_WHOLE = {"month": 11, "week": 8, "day": 730, "hour": 72, "minute": 120, "second": 120, "millisecond": 0}
_FACTORS = {
    0: "nothing",
    0.01: "a hundredth",
    0.05: "a twentieth",
    0.1: "a tenth",
    0.125: "an eighth",
    0.2: "a fifth",
    0.25: "a quarter",
    0.5: "half",
    0.75: "three quarters",
    1: "in full",
    2: "double",
    3: "triple",
}


def factor_in_words(factor: float) -> str:
    """A weight as the words that follow "counts" in a label: "half", "35%" or "5 times as much"."""
    if factor in _FACTORS:
        return _FACTORS[factor]
    if factor > 1:
        return f"{number_in_words(factor)} times as much"
    for thirds, words in enumerate(("a third", "two thirds"), 1):
        if abs(factor - thirds / 3) < 0.005:
            return words
    return _format_approximately(factor * 100, 3) + "%"


def number_in_words(value: float) -> str:
    """A number for a label. Only large, round ones get commas, as another may be a year or a code."""
    is_round = 1e4 <= abs(value) < 1e15 and float(f"{value:.3g}") == value
    return f"{value:,.0f}" if is_round else format_number(value)


def with_article(noun: str) -> str:
    """The noun after "a" or "an"."""
    vowel = noun.lstrip("'").lower().startswith(("a", "e", "i", "o", "hour"))
    return f"{'an' if vowel else 'a'} {noun}"


def _format_approximately(value: float, digits: int) -> str:
    """A number rounded to so many significant digits, after "about" if that changed it."""
    rounded = round_significant(value, digits)
    return "about " * (not math.isclose(rounded, value)) + number_in_words(rounded)


@dataclass(frozen=True)
class Unit:
    """Puts an amount into words for a label. This one is a bare number, and its subclasses have units."""

    low, high, less, under = "low", "high", "less", "under"

    def exactly(self, value: float) -> str:
        """The amount in words, with its unit: "4 seconds"."""
        return number_in_words(value)

    def format_period(self, value: float) -> str:
        """The amount as it follows "every" or "the last": "week", and not "a week"."""
        return re.sub("^(about )?an? |^about ", "", self.exactly(value))

    def format_or_beyond(self, value: float, upwards: bool) -> str:
        """An inclusive bound in words: "7 or more", or "7 or less"."""
        return f"{self.exactly(value)} or {'more' if upwards else self.less}"

    def format_vaguely(self, degree: str, upwards: bool) -> str:
        """An end of the range in words, with no number: "very high", or "fairly few items"."""
        return f"{degree} {self.high if upwards else self.low}"


class Share(Unit):
    """The unit of a fraction, which is written as a percentage."""

    def exactly(self, value: float) -> str:
        return f"{value * 100:.10g}%"


@dataclass(frozen=True)
class Count(Unit):
    """The unit of a count with its noun: "30 items"."""

    noun: str

    low, high, less, under = "few", "many", "fewer", "fewer than"

    def exactly(self, value: float) -> str:
        return f"{value:,.15g} {self.noun}{'s' * (value != 1)}"

    def format_or_beyond(self, value: float, upwards: bool) -> str:
        if value == 1 and not upwards:
            return f"at most {self.exactly(value)}"
        return f"{value:,.15g} or {'more' if upwards else self.less} {self.noun}s"

    def format_vaguely(self, degree: str, upwards: bool) -> str:
        return f"{super().format_vaguely(degree, upwards)} {self.noun}s"


@dataclass(frozen=True)
class Duration(Unit):
    """The unit of a length of time, which is written in whichever unit up to `longest` reads best."""

    given_in: str
    longest: str = "year"

    low, high = "short", "long"

    def exactly(self, value: float) -> str:
        """A duration in words, in the longest unit that makes it a whole number, if any does: "2 weeks"."""
        seconds = value * SECONDS[self.given_in]
        sizes = {name: seconds / size for name, size in SECONDS.items() if size <= SECONDS[self.longest]}
        fitting = {name: size for name, size in sizes.items() if size >= 1 and name != "millisecond"}
        for name, size in fitting.items():
            most = math.inf if name == self.longest else _MOST_WHOLE[name]
            if math.isclose(size, round(size)) and size <= most:
                return with_article(name) if round(size) == 1 else f"{round(size):,} {name}s"
        if seconds <= 0:
            return f"{number_in_words(value)} {self.given_in}s"
        name = next((name for name in fitting if name not in ("month", "week")), "second")
        amount = _format_approximately(sizes[name], 3 if name == self.given_in else 2)
        return f"about {with_article(name)}" if amount == "about 1" else f"{amount} {name}s"

    def format_vaguely(self, degree: str, upwards: bool) -> str:
        return with_article(f"{super().format_vaguely(degree, upwards)} time")
