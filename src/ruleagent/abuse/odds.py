"""Logarithms of likelihoods."""

from dataclasses import dataclass
from math import lgamma, log


@dataclass(frozen=True)
class Count:
    """A negative binomial, whose mean is `times` what chance gives, `plus` some more."""

    times: float
    plus: float
    # The lower it is, the further off that mean may be.
    shape: float

    def odds(self, count: float, by_chance: float, more: float = 0) -> float:
        mean, shape = self.times * by_chance + self.plus + more, self.shape
        ways = lgamma(count + shape) - lgamma(shape) - lgamma(count + 1)
        return ways + shape * log(shape / (shape + mean)) + count * log(mean / (shape + mean))


def normal_odds(distance: float, variance: float) -> float:
    return -(distance**2 / variance + log(variance)) / 2


def share_odds(share: float, of_rings: float, of_fans: float) -> float:
    of_fans = min(of_fans, of_rings)
    return share * log(of_rings / of_fans) + (1 - share) * log((1 - of_rings) / (1 - of_fans))


def log_choices(among: int, chosen: int) -> float:
    return lgamma(among + 1) - lgamma(chosen + 1) - lgamma(among - chosen + 1)
