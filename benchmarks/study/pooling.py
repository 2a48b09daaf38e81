"""Means and intervals over stored runs. A run keeps its users in a few fixed groups, not one by one."""

from dataclasses import dataclass

import numpy as np

from ruleagent.backtest.statistics import confidence_interval
from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream_key
from study.store import Row

GROUPS = 20
GROUPED_METRICS = ("recall@20", "ndcg@20")


def by_group(values: Floats, user_ids: list[str]) -> list[float]:
    """Their mean is that of `values`, and their spread estimates its error, whatever the groups' sizes."""
    groups = [stream_key("group", user) % GROUPS for user in user_ids]
    excess = np.bincount(groups, values - values.mean(), GROUPS)
    return np.round(values.mean() + excess * GROUPS / len(values), 5).tolist()


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    @classmethod
    def of(cls, table: Floats) -> "Estimate":
        """From [seed, group]. One seed has no spread of its own, so its interval is over users alone."""
        return cls(float(table.mean()), *confidence_interval(table))


@dataclass(frozen=True)
class Runs:
    """Of one arm, by seed."""

    rows: dict[int, Row]

    @classmethod
    def among(cls, rows: list[Row], data: str, model: str, arm: str) -> "Runs":
        wanted = (data, model, arm)
        return cls({row["seed"]: row for row in rows if (row["data"], row["model"], row["arm"]) == wanted})

    def __len__(self) -> int:
        return len(self.rows)

    def mean(self, name: str) -> float:
        return float(np.mean([row[name] for row in self.rows.values()]))

    def estimate(self, metric: str) -> Estimate:
        """To set beside a figure for the same users: over seeds alone, if there are several."""
        table = np.array([row["groups"][metric] for row in self.rows.values()])
        return Estimate.of(table if len(table) == 1 else np.tile(table.mean(axis=1, keepdims=True), 2))

    def gain_over(self, other: "Runs", metric: str = "ndcg@20") -> Estimate | None:
        """Relative, and paired: over the seeds that both have, if there are any."""
        if not (seeds := sorted(self.rows.keys() & other.rows.keys())):
            return None
        own, base = (
            np.array([runs.rows[seed]["groups"][metric] for seed in seeds]) for runs in (self, other)
        )
        return Estimate.of((own - base) / base.mean())
