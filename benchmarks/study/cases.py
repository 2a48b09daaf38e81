"""The data of each experiment, by name: one of the paper's sets, a log with a target, or a log with noise."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from common import TARGETS

LOW_RATINGS = {"movietweetings": "rating <= 5"}
_TEST_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Case:
    log: Path | pd.DataFrame
    test: Path | pd.DataFrame | None = None
    target: str | None = None
    low_ratings: str | None = None
    # Where noise was added: the log's rows before this one are real.
    real_rows: int | None = None


def case_named(name: str, folder: Path, seed: int) -> Case:
    """A log with noise is named like `steam 20% uniform`."""
    if name in TARGETS:
        return Case(folder / "logs" / f"{name}.csv", target=TARGETS[name], low_ratings=LOW_RATINGS[name])
    if " " not in name:
        return Case(folder / "paper" / name / "train.txt", folder / "paper" / name / "test.txt")
    log, share, kind = name.split()
    pairs = pd.read_csv(folder / "logs" / f"{log}.csv", usecols=["user_id", "item_id"]).drop_duplicates()
    return with_noise(pairs, int(share.rstrip("%")) / 100, kind == "popular", seed)


def with_noise(pairs: pd.DataFrame, share: float, by_popularity: bool, seed: int) -> Case:
    """A clean fifth is the test. The rest gain new pairs of a uniform user, and a uniform or popular item."""
    random = np.random.default_rng(seed)
    in_test = random.permutation(len(pairs)) < _TEST_SHARE * len(pairs)
    clean, known = pairs[~in_test], pairs
    count, (user, item) = round(share * len(clean)), pairs.columns
    users, items = clean[user].unique(), clean[item] if by_popularity else clean[item].unique()
    if count > len(users) * clean[item].nunique() - len(pairs):
        raise ValueError("The log is too dense for that much noise.")
    while len(known) < len(pairs) + count:
        drawn = pd.DataFrame({user: random.choice(users, count), item: random.choice(items, count)})
        known = pd.concat([known, drawn]).drop_duplicates()
    noisy = pd.concat([clean, known.iloc[len(pairs) : len(pairs) + count]], ignore_index=True)
    return Case(noisy, pairs[in_test], real_rows=len(clean))
