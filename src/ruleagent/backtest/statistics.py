"""Statistics of differences between two models that were scored on the same users."""

import numpy as np
from scipy.special import stdtrit

from ruleagent.core.arrays import Floats, Ints

# Two windows have one degree of freedom, under which a gain would need 13 standard errors. With 3 it needs 3.
_LEAST_WINDOW_DOF = 3


def clustered_z(differences: Floats, *clusterings: Ints) -> float:
    """The z-score of the mean difference, by whichever clustering gives the larger standard error."""
    mean, variances = differences.mean(), [0.0]
    for clusters in clusterings:
        sums = np.bincount(clusters, differences - mean)
        variances += [float(sums @ sums) * len(sums) / (len(sums) - 1)] if len(sums) > 1 else []
    error = np.sqrt(max(variances)) / len(differences)
    return float(mean / error) if error > 1e-12 else 0.0


def critical_z(alpha: float, users: int) -> float:
    """The one-sided critical value of Student's t, at this significance level and number of users."""
    return float(stdtrit(max(users - 1, 1), 1 - alpha))


def confidence_interval(
    differences: Floats, users: Ints | None = None, windows: Ints | None = None
) -> tuple[float, float]:
    """The 95% confidence interval of the mean of a [seed, column] table. A column is a user in a window.

    Its variance is the sum of those over seeds, over users, and between windows beyond their columns' noise.
    """
    by_seed, by_column = differences.mean(axis=1), differences.mean(axis=0)
    columns = np.arange(len(by_column))
    parts = [
        _clustered_variance(by_seed, np.arange(len(by_seed))),
        _clustered_variance(by_column, columns if users is None else users),
    ]
    if windows is not None:
        between, freedom = _clustered_variance(by_column, windows)
        within, _ = _clustered_variance(by_column, columns)
        parts += [(max(between - within, 0), max(freedom, _LEAST_WINDOW_DOF))]
    variance = sum(part for part, _ in parts)
    mean = float(differences.mean())
    if variance == 0:
        return mean, mean
    # Satterthwaite's degrees of freedom.
    pooled = 1 / sum((part / variance) ** 2 / count for part, count in parts)
    half_width = float(stdtrit(pooled, 0.975) * np.sqrt(variance))
    return mean - half_width, mean + half_width


def _clustered_variance(values: Floats, clusters: Ints) -> tuple[float, int]:
    """The mean's cluster-robust variance, corrected for the clusters' sizes, and its degrees of freedom."""
    sums, sizes = np.bincount(clusters, values - values.mean()), np.bincount(clusters)
    if (count := np.count_nonzero(sizes)) < 2:
        return 0.0, 1
    return float(np.sum(sums**2 / (len(values) - sizes)) / len(values)), int(count) - 1
