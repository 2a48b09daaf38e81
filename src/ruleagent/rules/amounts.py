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
    """What follows "counts"."""
    if factor in _FACTORS:
        return _FACTORS[factor]
    if factor > 1:
        return f"{number_in_words(factor)} times as much"
    for thirds, words in enumerate(("a third", "two thirds"), 1):
        if abs(factor - thirds / 3) < 0.005:
            return words
    return _about(factor * 100, 3) + "%"


def number_in_words(value: float) -> str:
    """Only large, round numbers get commas, as another may be a year or a code."""
    is_round = 1e4 <= abs(value) < 1e15 and float(f"{value:.3g}") == value
    return f"{value:,.0f}" if is_round else format_number(value)


def with_article(noun: str) -> str:
    vowel = noun.lstrip("'").lower().startswith(("a", "e", "i", "o", "hour"))
    return f"{'an' if vowel else 'a'} {noun}"


def _about(value: float, digits: int) -> str:
    rounded = round_significant(value, digits)
    return "about " * (not math.isclose(rounded, value)) + number_in_words(rounded)


@dataclass(frozen=True)
class Unit:
    """A bare number. Its subclasses say what the number is of."""

    low, high, less, under = "low", "high", "less", "under"

    def exactly(self, value: float) -> str:
        return number_in_words(value)

    def as_period(self, value: float) -> str:
        """What follows "every" or "the last": "week", and not "a week"."""
        return re.sub("^(about )?an? |^about ", "", self.exactly(value))

    def onwards(self, value: float, upwards: bool) -> str:
        return f"{self.exactly(value)} or {'more' if upwards else self.less}"

    def roughly(self, degree: str, upwards: bool) -> str:
        return f"{degree} {self.high if upwards else self.low}"


@dataclass(frozen=True)
class Share(Unit):
    def exactly(self, value: float) -> str:
        return f"{value * 100:.10g}%"


@dataclass(frozen=True)
class Tally(Unit):
    """A count of something that has been named already."""

    low, high, less, under = "few", "many", "fewer", "fewer than"

    def exactly(self, value: float) -> str:
        return f"{value:,.15g}"


@dataclass(frozen=True)
class Count(Tally):
    noun: str

    def exactly(self, value: float) -> str:
        return f"{super().exactly(value)} {self.noun}{'s' * (value != 1)}"

    def onwards(self, value: float, upwards: bool) -> str:
        if value == 1 and not upwards:
            return f"at most {self.exactly(value)}"
        return f"{value:,.15g} or {'more' if upwards else self.less} {self.noun}s"

    def roughly(self, degree: str, upwards: bool) -> str:
        return f"{super().roughly(degree, upwards)} {self.noun}s"


@dataclass(frozen=True)
class Duration(Unit):
    given_in: str
    longest: str = "year"

    low, high = "short", "long"

    def exactly(self, value: float) -> str:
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
        amount = _about(sizes[name], 3 if name == self.given_in else 2)
        return f"about {with_article(name)}" if amount == "about 1" else f"{amount} {name}s"

    def roughly(self, degree: str, upwards: bool) -> str:
        return with_article(f"{super().roughly(degree, upwards)} time")
