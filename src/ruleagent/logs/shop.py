"""A simulated shop log, with noise planted in it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.errors import InputError
from ruleagent.core.random_streams import generator

PLANTED_KINDS = ("misclick", "bot", "autoplay", "duplicate", "return", "fee")
HIDDEN_KINDS = ("skip", "bait")
# 2026-01-01, in seconds since 1970.
_START = 1_767_225_600
_DAY = 86_400
_DAYS = 60
# The latent factors of shoppers and products.
_TASTES = 8
_SOURCES = ("search", "category", "homepage", "email")
# Each shopper is shown the bait of one campaign.
_CAMPAIGNS = 8
# The shares of purchases that are returned and that are charged a fee, and of views that are logged twice.
_RETURNED, _WITH_FEE, _LOGGED_TWICE = 0.04, 0.1, 0.02
_FEE = "SHIPPING"
TITLE_WORDS = (
    ("Black", "Blue", "Green", "Grey", "Ochre", "Pink", "Red", "White"),
    ("bamboo", "canvas", "cork", "felt", "glass", "leather", "oak", "steel"),
    ("bag", "basket", "bowl", "box", "frame", "lamp", "mat", "stool", "tray", "vase"),
)


@dataclass(frozen=True, eq=False)
class Shop:
    """A simulated log, and the truth about it."""

    log: pa.Table
    # For each row: "real", "misclick", "bot", "autoplay", "duplicate", "return" or "fee". With `hidden`, it
    # may also be "skip" or "bait".
    truth: pa.Array
    # A target that is none of the planted signals.
    target: str = "any(purchased = true)"
    # With `hidden`, each product's title. Pass it as `items`.
    items: pa.Table | None = None


def simulate_shop(users: int = 1500, items: int = 500, *, seed: int = 0, hidden: bool = False) -> Shop:
    """Product views by shoppers with latent tastes, who buy some of what they like most.

    Misclicks have a short `dwell_seconds`, though real views can be as short. Bots work in bursts,
    and view bestsellers together with the products that they push. Rows whose `source` is "autoplay" show
    promoted products, whatever the shopper's taste. `device`, `screen_width` and `ab_group` mean nothing.

    Some views are logged twice. Some purchases are returned, by a later row with a negative `quantity`, and
    others come with a row for the item "SHIPPING".

    `hidden` adds two kinds that no single signal shows. Skips play a small share of the product's clip:
    `played_seconds / clip_seconds` is low. Bait has "FREE" in its title. Shoppers click it and hardly ever
    buy, but fake orders from throwaway accounts make its sales look ordinary.
    """
    if users < 20 or items < 50 or seed < 0:
        raise InputError("A shop needs at least 20 users and 50 items, and a seed of 0 or more.")
    shop = _ShopSimulator(users, items, generator(seed, "shop"))
    parts = [shop.real_views(), shop.promoted_views("misclick", items // 6, median_dwell=1.5)]
    parts += [shop.promoted_views("autoplay", items // 12), shop.bot_views()]
    table = pa.concat_tables([*parts, shop.skips(), *shop.bait()] if hidden else parts).sort_by("timestamp")
    table, titles = (shop.add_clips(table), shop.item_titles()) if hidden else (table, None)
    table = shop.add_dirt(table).sort_by("timestamp")
    return Shop(table.drop_columns("truth"), table["truth"].combine_chunks(), items=titles)


class _ShopSimulator:
    """Shoppers and products with latent factors. Its methods draw each kind of product view from them."""

    def __init__(self, users: int, items: int, random: np.random.Generator) -> None:
        self._random, self._users, self._items = random, users, items
        self._tastes = random.standard_normal((users, _TASTES))
        self._traits = random.standard_normal((items, _TASTES)) / np.sqrt(_TASTES)
        self._appeal = random.normal(0, 0.6, items)
        self._activity = np.clip(random.lognormal(2.9, 0.45, users).astype(np.int64), 4, items // 4)
        self._bait_in_campaign = max(items // 30, 1)

    def _draw_promoted(self, size: int, draws: int) -> Ints:
        """Draws products from a random set of `size` that is promoted to everyone alike."""
        return self._random.choice(self._random.choice(self._items, size, replace=False), draws)

    def _draw_users(self, rate: float) -> Ints:
        """Draws the user of each noisy view, with about `rate` of those for each of a user's real views."""
        return np.repeat(np.arange(self._users), self._random.poisson(rate * self._activity))

    def _draw_by_taste(self, taste: Floats, count: int) -> Ints:
        """Draws the distinct products that a shopper of this taste views, the most liked first."""
        order = -(2 * self._traits @ taste + self._appeal + self._random.gumbel(size=self._items))
        best = np.argpartition(order, count)[:count]
        return best[np.argsort(order[best])]

    def real_views(self) -> pa.Table:
        chosen = list(map(self._draw_by_taste, self._tastes, self._activity))
        users, items = np.repeat(np.arange(self._users), self._activity), np.concatenate(chosen)
        liking = (self._tastes[users] * self._traits[items]).sum(axis=1)
        return self._views("real", users, items, buying=0.6 / (1 + np.exp(1.5 - liking)))

    def promoted_views(self, truth: str, promoted: int, median_dwell: float = 25.0) -> pa.Table:
        """Views, by any shopper and whatever their taste, of a set of so many promoted products."""
        users = self._draw_users(0.25)
        return self._views(truth, users, self._draw_promoted(promoted, len(users)), median_dwell=median_dwell)

    def bot_views(self) -> pa.Table:
        """Views by bot accounts, seconds apart, of promoted items and bestsellers."""
        count, bursts, length = max(self._users // 15, 1), 3, 12
        users = np.repeat(np.arange(self._users, self._users + count), bursts * length)
        gaps = self._random.integers(1, 4, (count * bursts, length)).cumsum(axis=1)
        times = (self._random.integers(0, _DAYS * _DAY, (count * bursts, 1)) + gaps).ravel()
        pushed = self._draw_promoted(self._items // 25, len(users))
        bestsellers = self._random.choice(np.argsort(-self._appeal)[: self._items // 5], len(users))
        items = np.where(self._random.random(len(users)) < 0.5, pushed, bestsellers)
        return self._views("bot", users, items, buying=0.0, times=times)

    def skips(self) -> pa.Table:
        """Views that are skipped, as a feed shows each shopper what suits another's taste."""
        counts = np.minimum(self._random.poisson(0.4 * self._activity), self._items // 4)
        chosen = list(map(self._draw_by_taste, self._random.permutation(self._tastes), counts))
        return self._views("skip", np.repeat(np.arange(self._users), counts), np.concatenate(chosen))

    def bait(self) -> tuple[pa.Table, pa.Table]:
        """Shoppers' views of clickbait products, and fake orders of those by throwaway accounts."""
        users, size = self._draw_users(0.4), self._bait_in_campaign
        items = self._items + users % _CAMPAIGNS * size + self._random.integers(size, size=len(users))
        ordered = self._random.choice(items, len(items) // 8)
        throwaways = 2 * self._users + np.arange(len(ordered))
        return self._views("bait", users, items), self._views("bait", throwaways, ordered, buying=1.0)

    def add_clips(self, log: pa.Table) -> pa.Table:
        """Adds each view's clip length and time played. Lengths vary so that neither tells much alone."""
        skipped = np.asarray(log["truth"]) == "skip"
        share = np.minimum(self._random.lognormal(np.log(np.where(skipped, 0.3, 0.7)), 0.2), 1)
        size = self._random.lognormal(np.log(120), 1.5, len(log)) + 2
        log = log.append_column("clip_seconds", pa.array((size / np.sqrt(share)).round(1)))
        return log.append_column("played_seconds", pa.array((size * np.sqrt(share)).round(1)))

    def add_dirt(self, log: pa.Table) -> pa.Table:
        """Adds a quantity to each row, and then returns, fees and duplicates."""

        def changed(rows: pa.Table, **columns: object) -> pa.Table:
            for name, values in columns.items():
                field, cells = rows.field(name), np.broadcast_to(np.asarray(values), len(rows))
                rows = rows.set_column(rows.column_names.index(name), field, pa.array(cells).cast(field.type))
            return rows

        random, truth, bought = self._random, np.asarray(log["truth"]), np.asarray(log["purchased"])
        log = log.append_column("quantity", pa.array(bought * random.integers(1, 4, len(log))))
        fate, times = random.random(len(log)), np.asarray(log["timestamp"].cast(pa.int64()))
        returned = bought & (truth == "real") & (fate < _RETURNED)
        orders = changed(log.filter(returned), truth="return")
        later = np.minimum(times[returned] + random.integers(_DAY // 24, 3 * _DAY, len(orders)), times.max())
        returns = changed(orders, timestamp=later, purchased=False, quantity=-np.asarray(orders["quantity"]))
        fees = changed(log.filter(bought & (fate > 1 - _WITH_FEE)), item_id=_FEE, quantity=1, truth="fee")
        twice = changed(log.filter(~bought & (truth == "real") & (fate < _LOGGED_TWICE)), truth="duplicate")
        return pa.concat_tables([log.filter(~returned), orders, returns, fees, twice])

    def item_titles(self) -> pa.Table:
        count = self._items + _CAMPAIGNS * self._bait_in_campaign
        words = zip(*(self._random.choice(options, count) for options in TITLE_WORDS), strict=True)
        titles = ["FREE " * (item >= self._items) + " ".join(title) for item, title in enumerate(words)]
        ids = [*_format_item_ids(np.arange(count)).to_pylist(), _FEE]
        return pa.table({"item_id": ids, "title": [*titles, "Shipping and handling"]})

    def _views(
        self,
        truth: str,
        users: Ints,
        items: Ints,
        *,
        buying: Floats | float = 0.01,
        median_dwell: float = 25.0,
        times: Ints | None = None,
    ) -> pa.Table:
        """Log rows for these views, labelled `truth`, with their other columns drawn at random."""
        random, count = self._random, len(users)
        times = random.integers(0, _DAYS * _DAY, count) if times is None else times
        return pa.table(
            {
                "user_id": pa.array([f"u{user:05d}" for user in users], pa.string()),
                "item_id": _format_item_ids(items),
                "timestamp": pa.array(_START + times, pa.timestamp("s")),
                "dwell_seconds": random.lognormal(np.log(median_dwell), 0.9, count).round(1),
                "source": random.choice(["autoplay"] if truth == "autoplay" else _SOURCES, count),
                "purchased": random.random(count) < buying,
                "device": random.choice(["phone", "desktop", "tablet"], count, p=[0.6, 0.3, 0.1]),
                "screen_width": random.integers(320, 2560, count),
                "ab_group": random.choice(["a", "b"], count),
                "truth": pa.repeat(truth, count),
            }
        )


def _format_item_ids(items: Ints) -> pa.Array:
    return pa.array([f"sku-{item:04d}" for item in items], pa.string())
