"""People who rate popular things at their own pace."""

import numpy as np
import pandas as pd

START, DAY = 1_700_000_000, 86_400


def crowd(users=400, items=600, seed=0):
    random = np.random.default_rng(seed)
    odds = 1 / np.arange(8, items + 8)
    odds = random.permutation(odds / odds.sum())
    sizes = random.integers(12, 45, users)
    chosen = np.concatenate([random.choice(items, size, replace=False, p=odds) for size in sizes])
    return pd.DataFrame(
        {
            "user": np.repeat([f"u{user}" for user in range(users)], sizes),
            "item": [f"i{item}" for item in chosen],
            "timestamp": START + random.integers(0, 200 * DAY, len(chosen)),
            "rating": random.integers(1, 6, len(chosen)),
        }
    )


def rows_of(user, items, gaps=None, rating=None, seed=0):
    """Without `gaps`, at any time."""
    random = np.random.default_rng(seed)
    times = random.integers(0, 200 * DAY, len(items)) if gaps is None else seed * DAY + np.cumsum(gaps)
    ratings = random.integers(1, 6, len(items)) if rating is None else rating
    return pd.DataFrame({"user": user, "item": items, "timestamp": START + times, "rating": ratings})
