"""Each kind of row issue, planted in a real log. A function gives the dirty log, with the column `planted`.

Its last argument says how plain the dirt is. A log that lacks a quantity or a user agent is given one.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from common import log_path
from numpy.random import Generator

import ruleagent

HOUR, DAY = 3600, 86_400
ROLES = {"user_col": "user", "item_col": "item", "time_col": "time"}
BROWSERS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 Chrome/126.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 17_5 like Mac OS X) AppleWebKit/605.1.15 Version/17.5 Safari/604.1",
    "Mozilla/5.0 (Linux; Android 11; CUBOT KINGKONG 5) AppleWebKit/537.36 Chrome/120.0 Mobile Safari/537.36",
    "okhttp/4.12.0",
)
CRAWLERS = (
    "Mozilla/5.0 (compatible; Googlebot/2.1; +http://www.google.com/bot.html)",
    "Mozilla/5.0 (compatible; bingbot/2.0; +http://www.bing.com/bingbot.htm)",
    "Mozilla/5.0 (compatible; AhrefsBot/7.0; +http://ahrefs.com/robot/)",
    "Mozilla/5.0 AppleWebKit/537.36 (KHTML, like Gecko; compatible; GPTBot/1.1; +https://openai.com/gptbot)",
    "python-requests/2.32.3",
)


def real_log(data: Path, name: str) -> pd.DataFrame:
    """The rows that have a user, with their roles renamed and their times in seconds."""
    path = log_path(data, name)
    roles = ruleagent.inspect(path, user_col="personId" if name == "deskdrop" else None)["columns"]
    log = pd.read_csv(path, dtype={roles["user"]: str, roles["item"]: str})
    log = log.rename(columns={column: role for role, column in roles.items()}).dropna(subset="user")
    if not pd.api.types.is_numeric_dtype(log.time):
        log["time"] = pd.to_datetime(log.time).astype("datetime64[s]").astype("int64")
    elif log.time.min() > 1e11:
        log["time"] //= 1000
    return log.assign(planted=False).reset_index(drop=True)


def with_rows(log: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([log, added.assign(planted=True)], ignore_index=True)


def column_like(log: pd.DataFrame, word: str) -> str | None:
    return next((name for name in log if word in name.lower()), None)


def with_quantity(log: pd.DataFrame, random: Generator) -> tuple[pd.DataFrame, str]:
    name = column_like(log, "quantity")
    return (log, name) if name else (log.assign(quantity=random.integers(1, 4, len(log))), "quantity")


def duplicate(log: pd.DataFrame, random: Generator, seconds_later: int) -> pd.DataFrame:
    """2% of the rows are logged again."""
    copies = log.sample(frac=0.02, random_state=random)
    return with_rows(log, copies.assign(time=copies.time + seconds_later))


def reversal(log: pd.DataFrame, random: Generator, share_kept: float) -> pd.DataFrame:
    """2% of the single orders are returned. As decoys, as many are returned in part or bought again.

    `share_kept` of the full returns are of an order that the log does not have.
    """
    log, name = with_quantity(log, random)
    single = log[~log.duplicated(["user", "item"], keep=False) & (log[name] > 0)]
    chosen = single.sample(frac=0.04, random_state=random)
    full, again, partial = (
        chosen.iloc[part] for part in (slice(0, None, 2), slice(1, None, 4), slice(3, None, 4))
    )
    partial = partial[partial[name] > 1]

    def later(rows: pd.DataFrame, days: int, amounts: object) -> pd.DataFrame:
        return rows.assign(time=rows.time + days * DAY, **{name: amounts})

    decoys = [later(partial, 3, -1), later(again, 3, -again[name]), later(again, 6, again[name])]
    log = log.assign(planted=log.index.isin(full.index)).drop(
        full.sample(frac=share_kept, random_state=random).index
    )
    return with_rows(pd.concat([log, *decoys], ignore_index=True), later(full, 3, -full[name]))


def declared_bot(log: pd.DataFrame, random: Generator, share_disguised: float) -> pd.DataFrame:
    """Crawlers add 1% of rows, under 20 accounts. Some may send a browser's user agent."""
    if (name := column_like(log, "agent")) is None:
        log, name = log.assign(client=random.choice(BROWSERS, len(log))), "client"
    rows = log.sample(frac=0.01, random_state=random)
    agents = np.where(
        random.random(len(rows)) < share_disguised, BROWSERS[0], random.choice(CRAWLERS, len(rows))
    )
    users = (10**9 + random.integers(0, 20, len(rows))).astype(str)
    return with_rows(log, rows.assign(user=users, **{name: agents}))


def placeholder(log: pd.DataFrame, random: Generator, share: float) -> pd.DataFrame:
    """This share of the rows each get the user 0, the user guest, the item -1 and a time of 1970-01-01."""
    log, fate = log.copy(), random.random(len(log)) // share
    for number, (column, value) in enumerate((("user", "0"), ("user", "guest"), ("item", "-1"), ("time", 0))):
        log.loc[fate == number, [column, "planted"]] = value, True
    return log


def odd_item(log: pd.DataFrame, random: Generator, times_typical: float) -> pd.DataFrame:
    """Three fees with words for IDs, and three of the catalogue's items in outsized quantities."""
    log, name = with_quantity(log, random)
    counts = log.item.value_counts()
    outsized = log.item.isin(random.choice(counts.index[: len(counts) // 10], 3, replace=False))
    amounts = np.round(times_typical * log[name].median() * random.lognormal(0, 0.3, len(log)))
    log = log.assign(planted=outsized, **{name: np.where(outsized, amounts, log[name])})
    fees = log[~outsized].sample(n=outsized.sum(), random_state=random)
    return with_rows(log, fees.assign(item=random.choice(["SHIPPING", "GIFTWRAP", "TEST-1"], len(fees))))


def burst(log: pd.DataFrame, random: Generator, items_and_pause: tuple[int, int]) -> pd.DataFrame:
    """Ten accounts of 20 rows or more each get a run of so many rows, with pauses up to so many seconds."""
    (items, pause), sizes, runs = items_and_pause, log.user.value_counts(), []
    for user in random.choice(sizes.index[sizes >= 20], 10, replace=False):
        rows = log.drop_duplicates("item").sample(n=items, random_state=random)
        gaps = random.integers(max(pause // 2, 1), pause + 1, items)
        runs.append(rows.assign(user=user, time=random.choice(log.time) + gaps.cumsum()))
    return with_rows(log, pd.concat(runs))


def incident(log: pd.DataFrame, random: Generator, flood_and_share: tuple[float, float]) -> pd.DataFrame:
    """A day with so many times the usual rows; and a value with this share, which vanishes for 2% of the log.

    Either is left out at 0. Every row of either period counts as planted.
    """
    (times_usual, share), days = flood_and_share, log.time // DAY
    flood, vanishing = (log.time.quantile(random.uniform(low, low + 0.25)) for low in (0.3, 0.65))
    if share:
        quiet = log.time.between(vanishing, log.time[log.time >= vanishing].nsmallest(len(log) // 50).max())
        phones = (random.random(len(log)) < share) & ~quiet
        log = log.assign(planted=quiet, device=np.where(phones, "phone", "desktop"))
    if not times_usual:
        return log
    day, usual = days == flood // DAY, days[(days - flood // DAY).abs() <= 14].value_counts().median()
    added = log.sample(n=round((times_usual - 1) * max(day.sum(), usual)), replace=True, random_state=random)
    times = random.choice(log.time[day], len(added))
    return with_rows(log.assign(planted=log.planted | day), added.assign(time=times))


# For each kind: how it is planted, and its levels from the plainest, on which it is judged.
PLANTINGS: dict[str, tuple[Callable[..., pd.DataFrame], tuple[object, ...]]] = {
    "duplicate": (duplicate, (0, 1, 5)),
    "reversal": (reversal, (0, 0.5, 0.9)),
    "declared_bot": (declared_bot, (0, 0.5)),
    "placeholder": (placeholder, (0.03, 0.01, 0.001)),
    "odd_item": (odd_item, (5000, 100, 10)),
    "burst": (burst, ((60, 2), (25, 2), (60, 10), (10, 2), (60, 60))),
    "incident": (incident, ((10, 0.3), (10, 0), (5, 0), (0, 0.3), (0, 0.05), (0, 0.01))),
}
