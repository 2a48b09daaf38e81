"""Time and peak memory of a whole `ruleagent discover`, on simulated shop logs of two sizes. Needs Linux."""

import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import cost_of, parser, record, rules_of

import ruleagent

# A little under the simulator's mean, so that a shop has the rows that are asked for.
ROWS_PER_USER = 32
# Simulating takes about 400 bytes a row.
ROWS_PER_SHOP = 5_000_000
ITEMS = 5000


def write_log(path: Path, rows: int, seed: int) -> None:
    """Shops one after another, which share the IDs of their products and have their own shoppers."""
    with ExitStack() as stack:
        for number, start in enumerate(range(0, rows, ROWS_PER_SHOP)):
            size = min(ROWS_PER_SHOP, rows - start)
            shop = ruleagent.simulate_shop(size // ROWS_PER_USER, ITEMS, seed=seed + number).log[:size]
            shop = shop.set_column(
                0, "user_id", pc.binary_join_element_wise(shop["user_id"], str(number), "-")
            )
            if number == 0:
                writer = stack.enter_context(pq.ParquetWriter(path, shop.schema))
            writer.write_table(shop)


def main() -> None:
    flags = parser(__doc__, seeds=1, needs_data=False)
    flags.add_argument("--rows", type=int, nargs="+", default=[5_000_000, 50_000_000])
    flags.add_argument("--logs", type=Path, help="a folder to keep the simulated logs in, for another run")
    arguments = flags.parse_args()
    rows: list[dict[str, Any]] = []
    for size in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            log, out = Path(arguments.logs or folder, f"shop-{size}.parquet"), Path(folder, "run")
            if not log.exists():
                # Made elsewhere, as a child's peak memory starts from its parent's.
                with ProcessPoolExecutor(1) as pool:
                    pool.submit(write_log, log, size, arguments.seeds[0]).result()
            options = ["--target", ruleagent.Shop.target, "--threads", arguments.threads or 2]
            cost = cost_of("-m", "ruleagent", "discover", log, *options, "--out", out)
            summary = json.loads((out / "summary.json").read_text())
            found = {key: summary[key] for key in ("verdict", "sentence", "whole_log")}
            found |= {
                "rules": rules_of(summary),
                "training_pairs": summary["data"]["split"]["training_pairs"],
            }
            record(arguments, "scale", rows, {"rows": summary["data"]["rows"], **cost, **found})
    small, large = (pick(rows, key=lambda row: row["rows"]) for pick in (min, max))
    size, seconds = (large[key] / small[key] for key in ("rows", "seconds"))
    print(f"{size:.1f} times the rows take {seconds:.1f} times as long.")


if __name__ == "__main__":
    main()
