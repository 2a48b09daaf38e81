"""What `accounts` flags, in real logs with and without planted accounts, and what dropping them undoes."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from common import TARGETS, cost_of, log_path, parser, record
from planting import PROFILES, Planter, Ring, plain_log
from scale import write_log

import ruleagent

Row = dict[str, Any]
PLANTED_IN = ("movietweetings", "ml-latest-small", "amazon-digital-music", "online-retail", "steam")
EXPOSED_IN = ("movietweetings", "amazon-digital-music")
RING_SIZES = (5, 12, 30)
OTHERS = "Other accounts"
SUBTLER_RINGS = {
    "3 items": Ring(targets=3),
    "2 items": Ring(targets=2),
    "1 item": Ring(targets=1),
    "each has 60% of the items": Ring(targets=10, coverage=0.6),
    "each has 40% of the items": Ring(targets=10, coverage=0.4),
    "other items drawn by popularity": Ring(profile="mimic"),
    "3 accounts": Ring(size=3),
}
SUBTLER_BOTS: dict[str, Callable[[Planter, str], None]] = {
    "Fast bot, 20 items": lambda planter, kind: planter.fast_bot(kind, items=20),
    "Fast bot, 5 s apart": lambda planter, kind: planter.fast_bot(kind, seconds=5),
    "Fast bot, 15 s apart": lambda planter, kind: planter.fast_bot(kind, seconds=15),
    "Fast bot, 30 s apart": lambda planter, kind: planter.fast_bot(kind, seconds=30),
    "Regular bot, 15% off": lambda planter, kind: planter.regular_bot(kind, jitter=0.15),
    "Regular bot, 40% off": lambda planter, kind: planter.regular_bot(kind, jitter=0.4),
}
SUBTLER_CRAWLERS = {
    "Crawler, 100 items": (100, 0),
    "Crawler, 60 items": (60, 0),
    "Crawler, by the root of popularity": (300, 0.5),
}


def flagged_in(planter: Planter, name: str, seed: int) -> Iterator[Row]:
    found = ruleagent.accounts(planter.log)
    for kind, flags in found.groupby(found.user.map(planter.kinds).fillna(OTHERS)).ra_flagged:
        yield {"log": name, "seed": seed, "kind": kind, "accounts": len(flags), "flagged": int(flags.sum())}


def plantings(flags: Namespace) -> Iterator[tuple[str, int, pd.DataFrame]]:
    for name in PLANTED_IN:
        real = plain_log(flags.data, name)
        yield from ((name, seed, real) for seed in flags.seeds)


def planted(flags: Namespace) -> Iterator[Row]:
    for name, seed, real in plantings(flags):
        timed = "timestamp" in real
        for size, burst in product(RING_SIZES, (False, True)[: 1 + timed]):
            planter = Planter(real, [seed, size, burst])
            for profile in PROFILES:
                planter.ring(f"Ring, {profile}{', in a burst' * burst}", Ring(size, profile, burst))
            planter.crawler("Crawler")
            if timed:
                planter.fast_bot("Fast bot")
                planter.regular_bot("Regular bot")
            yield from (row | {"ring_size": size} for row in flagged_in(planter, name, seed))


def subtler(flags: Namespace) -> Iterator[Row]:
    for name, seed, real in plantings(flags):
        for number, (ring, bot, crawler) in enumerate(
            zip_longest(SUBTLER_RINGS, SUBTLER_BOTS, SUBTLER_CRAWLERS)
        ):
            planter = Planter(real, [seed, number])
            planter.ring(f"Ring, {ring}", SUBTLER_RINGS[ring])
            for _ in range(2):
                if bot and "timestamp" in real:
                    SUBTLER_BOTS[bot](planter, bot)
                if crawler:
                    planter.crawler(crawler, *SUBTLER_CRAWLERS[crawler])
            yield from flagged_in(planter, name, seed)


def untouched(flags: Namespace) -> Iterator[Row]:
    for name in TARGETS:
        found = pa.table(ruleagent.accounts(log_path(flags.data, name))).to_pandas()
        flagged = found[found.ra_flagged]
        reasons = dict(zip(map(str, flagged.iloc[:, 0]), flagged.ra_reason, strict=True))
        yield {
            "log": name,
            "kind": OTHERS,
            "accounts": len(found),
            "flagged": len(flagged),
            "reasons": reasons,
        }


def exposure(flags: Namespace) -> Iterator[Row]:
    """The pushed items' share of the real accounts' top 20."""
    for name, seed in product(EXPOSED_IN, flags.seeds):
        planter = Planter(real := plain_log(flags.data, name), [seed])
        for profile in PROFILES:
            planter.ring(profile, Ring(30, profile, burst=profile == "average"))
        runs = {"before": (real, False), "attacked": (planter.log, False), "dropped": (planter.log, True)}
        row: Row = {"log": name, "seed": seed}
        for arm, (log, drop) in runs.items():
            options = {"target": TARGETS[name], "split": "random", "seed": seed, "threads": flags.threads}
            lists = ruleagent.discover(log, drop_accounts=drop, **options).recommend_all(20)
            row[arm] = float(lists[~lists.user.isin(planter.kinds)].item.isin(planter.pushed).mean())
        yield row


def write_with_a_universal_item(path: Path, rows: int, seed: int) -> None:
    write_log(path, rows, seed)
    log = pq.read_table(path)
    first = log.take(np.unique(log["user_id"].combine_chunks().dictionary_encode().indices, True)[1])
    everyones = first.set_column(1, "item_id", pa.repeat("home page", len(first)))
    pq.write_table(pa.concat_tables([everyones, log])[:rows], path)


def large(flags: Namespace) -> Iterator[Row]:
    """Run it on an idle machine. Needs Linux."""
    ruleagent.accounts(ruleagent.simulate_shop().log)
    for write in (write_log, write_with_a_universal_item):
        with tempfile.TemporaryDirectory() as folder:
            log, out = Path(folder, "log.parquet"), Path(folder, "accounts.parquet")
            # Made elsewhere, as a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write, log, flags.rows, flags.seeds[0]).result()
            lines = {"inspect": [], "accounts": ["--out", out, "--quiet"]}
            costs = {name: cost_of("-m", "ruleagent", name, log, *more) for name, more in lines.items()}
            yield {"rows": flags.rows, "universal_item": write is not write_log, **costs}


PARTS = {part.__name__: part for part in (large, untouched, planted, subtler, exposure)}


def summary(rows: list[Row]) -> str:
    table = pd.DataFrame(rows)
    if "kind" in table:
        sums = table.pivot_table(["flagged", "accounts"], "kind", "log", "sum", margins=True, sort=False)
        return (100 * sums.flagged / sums.accounts).round(2).to_string()
    if "dropped" in table:
        table = table.groupby("log")[["before", "attacked", "dropped"]].mean()
        table["undone"] = (table.attacked - table.dropped) / (table.attacked - table.before)
    return table.to_string()


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_argument("--rows", type=int, default=10_000_000, help="for `large`")
    flags = options.parse_args()
    for part in flags.parts:
        rows: list[Row] = []
        for row in PARTS[part](flags):
            record(flags, f"accounts_{part}", rows, row)
        print(f"\n{part}\n{summary(rows)}\n")


if __name__ == "__main__":
    main()
