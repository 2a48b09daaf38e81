"""Statistics of differences between two models that were scored on the same users."""

import numpy as np
from scipy.special import stdtrit

from ruleagent.core.arrays import Floats, Ints


def z_score(differences: Floats) -> float:
    """The mean of per-user differences, in standard errors. Differences with no spread prove nothing."""
    error = differences.std(ddof=1) / np.sqrt(len(differences))
    return float(differences.mean() / error) if error > 1e-12 else 0.0


def clustered_z(differences: Floats, *clusterings: Ints) -> float:
    """The mean in standard errors, by whichever clustering gives the larger error, such as by user or by window."""
    mean, variances = differences.mean(), [0.0]
    for clusters in clusterings:
        sums = np.bincount(clusters, differences - mean)
        variances += [float(sums @ sums) * len(sums) / (len(sums) - 1)] if len(sums) > 1 else []
    error = np.sqrt(max(variances)) / len(differences)
    return float(mean / error) if error > 1e-12 else 0.0


def critical_z(chance: float, users: int) -> float:
    """The z-score that luck alone exceeds with the given chance."""
    return float(stdtrit(max(users - 1, 1), 1 - chance))


def interval(differences: Floats) -> tuple[float, float]:
    """The 95% interval of the mean of a [seed, user] table, with both seeds and users taken as samples."""
    if not differences.any():
        return 0.0, 0.0
    by_seed, by_user = differences.mean(axis=1), differences.mean(axis=0)
    parts = [(means.var(ddof=1) / len(means), len(means) - 1) for means in (by_seed, by_user)]
    variance = sum(part for part, _ in parts)
    mean = float(differences.mean())
    if variance == 0:
        return mean, mean
    # Satterthwaite's degrees of freedom.
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts)
    half_width = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
    return mean - half_width, mean + half_width
