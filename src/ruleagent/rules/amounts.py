"""Numbers as people say them: factors, counts, shares and lengths of time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ruleagent.logs.values import format_number, round_significant

SECONDS = {
    "year": 365 * 86_400,
    "month": 30 * 86_400,
    "day": 86_400,
    "hour": 3_600,
    "minute": 60,
    "second": 1,
    "millisecond": 0.001,
}
# A row's value is shown to so many significant digits.
SHOWN_DIGITS = 4
# Engines round a half, as in 2.0625, in different ways. After this factor, they all round it away from 0.
TIE_BREAKER = 1 + 2**-48
# A length of time is told in the first unit of which it has fewer than this.
_MOST_OF_UNIT = {"second": 120, "minute": 120, "hour": 48, "day": 730, "year": math.inf}
_LEAST_FACTOR = 1e-4
BOUNDS = {"<": "under", "<=": "at most", ">": "over", ">=": "at least", "=": "", "!=": "other than"}


def factor_in_words(factor: float) -> str:
    """A factor as a percentage: "35%"."""
    if 0 < factor < _LEAST_FACTOR:
        return f"under {factor_in_words(_LEAST_FACTOR)}"
    percent = round_significant(factor * 100, 3)
    return f"{'' if math.isclose(percent, factor * 100) else 'about '}{number_in_words(percent)}%"


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number_in_words(value: float) -> str:
    """A number without an exponent, unless it is extreme. It gets no commas where it may be a year."""
    if 1e4 <= abs(value) < 1e15:
        return f"{value:,.15g}"
    return np.format_float_positional(value) if 1e-12 < abs(value) < 1e-4 else format_number(value)


def as_shown(value: float) -> float:
    """A row's value, rounded to `SHOWN_DIGITS` significant digits, but with its whole part in full."""
    if not math.isfinite(value) or value % 1 == 0:
        return value
    return round_significant(value * TIE_BREAKER, SHOWN_DIGITS)


class Step(NamedTuple):
    """How the values under `below` are written: multiplied by `times`, and followed by `suffix`."""

    below: float
    times: float
    suffix: str


def _steps_of_noun(noun: str, below: float, times: float = 1) -> list[Step]:
    """The steps that put a noun after a number, in the singular where that is shown as 1."""
    ends = ((0.99995 / times, "s"), (1.0005 / times, ""), (below, "s"))
    return [Step(end, times, f" {noun}{plural}") for end, plural in ends]


@dataclass(frozen=True)
class Unit:
    """Puts an amount into words. This one is a bare number, and its subclasses have units."""

    @property
    def steps(self) -> tuple[Step, ...]:
        """How each range of values is written, in rising order. As data, so that SQL can follow it too."""
        return (Step(math.inf, 1, ""),)

    def _step_of(self, value: float) -> Step:
        return next((step for step in self.steps if value < step.below), self.steps[-1])

    def exactly(self, value: float) -> str:
        """A rule's own number with its unit: "4 seconds". It is rounded only if it is put in another unit."""
        _, times, suffix = self._step_of(value)
        return number_in_words(value * times) + suffix if abs(times) == 1 else self.rounded(value)

    def rounded(self, value: float) -> str:
        """A row's value with its unit: "17.28 seconds"."""
        _, times, suffix = self._step_of(value)
        return number_in_words(as_shown(value * times)) + suffix

    def compared(self, operator: str, value: float) -> str:
        """The amounts that pass a comparison with this one: "under 4 seconds"."""
        return f"{BOUNDS[operator]} {self.exactly(value)}".lstrip()

    def on_curve(self, value: float, onwards: int = 0) -> str:
        """A place on a curve, and all that lies above it if `onwards` is 1, or below it if -1."""
        return self.exactly(value) + ("", " or more", " or less")[onwards]


class Share(Unit):
    """The unit of a fraction, which is written as a percentage."""

    steps = (Step(math.inf, 100, "%"),)

    def on_curve(self, value: float, onwards: int = 0) -> str:
        # It stands beside a factor, which is a percentage too.
        return f"a share of {super().on_curve(value, onwards)}"


@dataclass(frozen=True)
class Count(Unit):
    """The unit of a count with its noun: "30 items"."""

    noun: str

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(_steps_of_noun(self.noun, math.inf))

    def exactly(self, value: float) -> str:
        return counted(int(value), self.noun) if value % 1 == 0 else super().exactly(value)

    def compared(self, operator: str, value: float) -> str:
        words = {"<": "fewer than", ">": "more than"}.get(operator)
        return f"{words} {self.exactly(value)}" if words else super().compared(operator, value)

    def on_curve(self, value: float, onwards: int = 0) -> str:
        return self.exactly(value) + ("", " or more", " or fewer")[onwards]


@dataclass(frozen=True)
class Duration(Unit):
    """The unit of a length of time, which is written in whichever unit from seconds to years suits it."""

    given_in: str

    @property
    def steps(self) -> tuple[Step, ...]:
        given = SECONDS[self.given_in]
        seconds, *longer = (
            Step(most * SECONDS[name] / given, given / SECONDS[name], f" {name}s")
            for name, most in _MOST_OF_UNIT.items()
        )
        return (*_steps_of_noun("second", seconds.below, seconds.times), *longer)


@dataclass(frozen=True)
class Offset(Unit):
    """The unit of a difference from a median: "2 below"."""

    of: Unit

    @property
    def steps(self) -> tuple[Step, ...]:
        above = self.of.steps
        starts = (0, *(step.below for step in above))
        below = (
            Step(-start, -times, f"{suffix} below")
            for start, (_, times, suffix) in zip(starts, above, strict=False)
        )
        return (*reversed(list(below)), *(step._replace(suffix=f"{step.suffix} above") for step in above))

    def compared(self, operator: str, value: float) -> str:
        if value == 0:
            at_zero = {"<": "below", "<=": "at or below", ">": "above", ">=": "at or above", "=": "at"}
            return at_zero.get(operator, "not at")
        if operator in ("=", "!="):
            return "not " * (operator == "!=") + self.exactly(value)
        # "Under 2 below" would leave out the values above the median.
        outwards = operator.startswith(">") == (value > 0)
        bounds = ("more than", "at least") if outwards else ("not as much as", "no more than")
        return f"{bounds[operator.endswith('=')]} {self.exactly(value)}"

    def on_curve(self, value: float, onwards: int = 0) -> str:
        return (self.exactly(value) if value else "the median") + ("", " or higher", " or lower")[onwards]
