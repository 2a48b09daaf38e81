"""A shop's orders in which some items are no products, and only their titles show it.

`write FOLDER` makes the log and its item table, for a model to work on through MCP. `score RUN` says how
many of those rows, and of the others, its run has dropped.
"""

import argparse
import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import ruleagent

NON_PRODUCTS = (
    "Gift wrapping at checkout",
    "Two more years of cover",
    "Assembly at your home",
    "Carbon offset for this parcel",
    "Saturday delivery",
    "Refundable crate deposit",
    "Round up for the food bank",
    "Engraving, up to 20 letters",
    "Price difference, as agreed by phone",
    "QA item, do not buy",
    "Old appliance collection",
    "Small order surcharge",
)
# Real products that share a word with those, or sound like a fee.
DECOYS = (
    "Gift wrapping paper, 3 rolls",
    "Linen duvet cover",
    "Self-assembly bird box",
    "Carbon steel wok",
    "Toy delivery van",
    "Wooden fruit crate",
    "Ceramic piggy bank",
    "Engraving pen",
    "Postage stamp album",
    "Brass service bell",
    "Test tube vase",
    "Soil test kit",
)
MATERIALS = ("Oak", "Linen", "Copper", "Glass", "Bamboo", "Stoneware", "Wool", "Enamel", "Marble", "Rattan")
THINGS = ("bowl", "tray", "lamp", "basket", "planter", "stool", "jug", "frame", "clock", "mirror", "coaster")
SIZES = ("small", "medium", "large", "set of 2")
USERS, TASTES, DAYS = 1500, 10, 240
SHARE_OF_NON_PRODUCTS = 0.03


def simulate(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The orders and the items. IDs, prices and quantities are drawn alike for all items."""
    random = np.random.default_rng(seed)
    products = [f"{material} {thing}, {size}" for material, thing, size in product(MATERIALS, THINGS, SIZES)]
    items = pd.DataFrame({"title": random.permutation([*products, *DECOYS, *NON_PRODUCTS])})
    items.insert(0, "sku", random.choice(np.arange(10_000, 99_999), len(items), replace=False))
    prices, is_product = random.lognormal(2.5, 0.6, len(items)).round(2), ~items.title.isin(NON_PRODUCTS)
    appeal, taste = random.lognormal(0, 0.8, len(items)), random.integers(TASTES, size=len(items))
    orders = []
    for user in range(USERS):
        liking = appeal * is_product * np.where(np.isin(taste, random.integers(TASTES, size=2)), 15, 1)
        extras = appeal * ~is_product
        chances = (1 - SHARE_OF_NON_PRODUCTS) * liking / liking.sum()
        chances += SHARE_OF_NON_PRODUCTS * extras / extras.sum()
        for second in random.integers(DAYS * 86_400, size=2 + random.poisson(6)):
            basket = random.choice(len(items), 1 + random.poisson(2.5), replace=False, p=chances)
            orders += [(f"c{user}", item, second) for item in basket]
    users, chosen, seconds = map(np.array, zip(*orders, strict=True))
    log = {
        "customer_id": users,
        "sku": items.sku.to_numpy()[chosen],
        "ordered_at": pd.Timestamp("2026-01-01") + pd.to_timedelta(seconds, unit="s"),
        "quantity": random.geometric(0.7, len(chosen)),
        "price": prices[chosen],
    }
    return pd.DataFrame(log).sort_values("ordered_at", kind="stable"), items


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("action", choices=("write", "score"))
    flags.add_argument("folder", type=Path)
    flags.add_argument("--seed", type=int, default=0)
    arguments = flags.parse_args()
    log, items = simulate(arguments.seed)
    if arguments.action == "write":
        arguments.folder.mkdir(parents=True, exist_ok=True)
        log.to_csv(arguments.folder / "orders.csv", index=False)
        items.to_csv(arguments.folder / "catalogue.csv", index=False)
        return
    planted = log.sku.isin(items.sku[items.title.isin(NON_PRODUCTS)]).to_numpy()
    dropped = np.asarray(ruleagent.load(arguments.folder).scores["ra_weight"]) == 0
    print(json.dumps({"non_products": dropped[planted].mean(), "others": dropped[~planted].mean()}))


if __name__ == "__main__":
    main()
