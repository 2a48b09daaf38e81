"""Logarithms of likelihoods."""

from math import lgamma, log


def count_odds(count: float, mean: float, shape: float) -> float:
    """Negative binomial. A lower shape allows the mean to be further off."""
    ways = lgamma(count + shape) - lgamma(shape) - lgamma(count + 1)
    return ways + shape * log(shape / (shape + mean)) + count * log(mean / (shape + mean))


def normal_odds(distance: float, variance: float) -> float:
    return -(distance**2 / variance + log(variance)) / 2


def share_odds(share: float, of_rings: float, of_fans: float) -> float:
    of_fans = min(of_fans, of_rings)
    return share * log(of_rings / of_fans) + (1 - share) * log((1 - of_rings) / (1 - of_fans))


def log_choices(among: int, chosen: int) -> float:
    return lgamma(among + 1) - lgamma(chosen + 1) - lgamma(among - chosen + 1)
