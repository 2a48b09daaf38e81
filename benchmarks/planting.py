"""Bots, crawlers and rings, added to a real log of users and items, with its times and ratings if any."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from common import log_path

import ruleagent

DAY = 86_400
PROFILES = ("random", "average", "bandwagon")


def plain_log(data: Path, name: str) -> pd.DataFrame:
    """With the columns user, item, and where the log has them timestamp (in seconds) and rating."""
    path = log_path(data, name)
    roles = ruleagent.inspect(path)["columns"]
    log = pd.read_csv(path, dtype={roles["user"]: str, roles["item"]: str})
    log = log.rename(columns={roles["user"]: "user", roles["item"]: "item", roles["time"]: "timestamp"})
    log = log.filter(["user", "item", "timestamp", "rating"]).dropna()
    if "timestamp" in log and not pd.api.types.is_numeric_dtype(log.timestamp):
        log["timestamp"] = (pd.to_datetime(log.timestamp) - pd.Timestamp(0)).dt.total_seconds()
    elif "timestamp" in log and log.timestamp.min() > 1e11:
        log["timestamp"] /= 1000
    return log


@dataclass(frozen=True)
class Ring:
    size: int = 10
    profile: str = "random"
    burst: bool = False
    targets: int = 8
    # The share of the targets that each member pushes.
    coverage: float = 1.0


class Planter:
    """Each method adds accounts of one kind. `log` then has them all, and `kinds` says which they are."""

    def __init__(self, real: pd.DataFrame, seed: int | list[int]) -> None:
        self._real, self._random, self._added = real, np.random.default_rng(seed), list[pd.DataFrame]()
        self._counts = real.drop_duplicates(["user", "item"]).item.value_counts().sort_index()
        self._sizes = real.groupby("user").item.nunique().to_numpy()
        self._means = real.groupby("item").rating.mean() if "rating" in real else None
        self.kinds: dict[str, str] = {}
        self.pushed: list[str] = []

    @property
    def log(self) -> pd.DataFrame:
        return pd.concat([self._real, *self._added], ignore_index=True)

    def fast_bot(self, kind: str, items: int = 60, seconds: float = 2) -> None:
        """Its items are drawn by popularity, so only its pace gives it away."""
        gaps = self._random.uniform(seconds / 2, 3 * seconds / 2, items)
        self._add(kind, self._items(items, by_popularity=1), self._moments(1) + gaps.cumsum())

    def regular_bot(self, kind: str, items: int = 60, jitter: float = 0.02) -> None:
        gaps = self._random.choice([60, 300, 3600]) * self._random.uniform(1 - jitter, 1 + jitter, items)
        self._add(kind, self._items(items, by_popularity=1), self._moments(1) + gaps.cumsum())

    def crawler(self, kind: str, items: int = 300, by_popularity: float = 0) -> None:
        """At a person's pace."""
        self._add(kind, self._items(items, by_popularity), self._moments(items))

    def ring(self, kind: str, ring: Ring) -> None:
        """It pushes items from the less popular half, among as many others as real accounts have."""
        random, counts = self._random, self._counts
        obscure = counts.index[counts <= counts.median()].difference(self.pushed)
        targets, start = random.choice(obscure, ring.targets, replace=False), self._moments(1)
        self.pushed += list(targets)
        for _ in range(ring.size):
            own = random.choice(targets, max(round(ring.coverage * ring.targets), 1), replace=False)
            fillers = self._fillers(ring.profile, targets)
            items = np.concatenate([own, fillers])
            times = (
                start + random.uniform(0, 2 * DAY, len(items)) if ring.burst else self._moments(len(items))
            )
            self._add(kind, items, times, len(own), ring.profile in ("average", "mimic"))

    def _fillers(self, profile: str, targets: np.ndarray) -> np.ndarray:
        count = int(np.clip(self._random.choice(self._sizes), 10, 100))
        items = self._items(count, by_popularity=profile == "mimic")
        if profile == "bandwagon":
            hits = self._random.choice(self._counts.nlargest(20).index, min(count // 2, 10), replace=False)
            items = np.concatenate([hits, items[len(hits) :]])
        return np.setdiff1d(items, targets)

    def _items(self, count: int, by_popularity: float) -> np.ndarray:
        odds = self._counts.to_numpy() ** float(by_popularity)
        return self._random.choice(self._counts.index, count, replace=False, p=odds / odds.sum())

    def _moments(self, count: int) -> np.ndarray:
        """When the log's own accounts are active, give or take half a day."""
        if "timestamp" not in self._real:
            return np.zeros(count)
        busy = self._random.choice(self._real.timestamp.to_numpy(), count)
        return busy + self._random.uniform(-DAY / 2, DAY / 2, count)

    def _add(
        self, kind: str, items: np.ndarray, times: np.ndarray, pushed: int = 0, average: bool = False
    ) -> None:
        name = f"planted-{len(self.kinds)}"
        rows = pd.DataFrame({"user": name, "item": items, "timestamp": times.round()})
        if self._means is not None:
            ratings, scale = self._random.choice(self._real.rating, len(items)), np.unique(self._real.rating)
            if average:
                wanted = self._random.normal(self._means[items], self._real.rating.std() / 2)
                ratings = scale[np.abs(wanted[:, None] - scale).argmin(axis=1)]
            ratings[:pushed] = scale[-1]
            rows["rating"] = ratings
        self._added.append(rows[self._real.columns])
        self.kinds[name] = kind
