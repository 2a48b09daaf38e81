"""Time and peak memory of a whole `ruleagent discover`, on simulated shop logs of two sizes. Needs Linux."""

import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from common import cost_of, parser, record, rules_of

import ruleagent

ROWS_PER_USER = 32
ITEMS = 5000


def write_log(path: Path, rows: int, seed: int) -> None:
    pq.write_table(ruleagent.simulate_shop(rows // ROWS_PER_USER, ITEMS, seed=seed).log[:rows], path)


def main() -> None:
    flags = parser(__doc__, seeds=1, needs_data=False)
    flags.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    flags.add_argument("--against", type=Path, help="another checkout, to run on the last log")
    flags.add_argument("--patience", type=float, help="stop that one after this many times our own time")
    arguments = flags.parse_args()
    rows: list[dict[str, Any]] = []
    for size in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            log, out = Path(folder, "log.parquet"), Path(folder, "run")
            # Made elsewhere, as a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_log, log, size, arguments.seeds[0]).result()
            options = ["--target", ruleagent.Shop.target, "--threads", arguments.threads or 2]
            line = ["-m", "ruleagent", "discover", log, *options, "--out"]
            cost = cost_of(*line, out)
            summary = json.loads((out / "summary.json").read_text())
            found = {key: summary[key] for key in ("verdict", "sentence", "whole_log")}
            found |= {
                "rules": rules_of(summary),
                "training_pairs": summary["data"]["split"]["training_pairs"],
            }
            record(arguments, "scale", rows, {"rows": summary["data"]["rows"], **cost, **found})
            if arguments.against and size == arguments.rows[-1]:
                limit = arguments.patience and arguments.patience * cost["seconds"]
                other = cost_of(*line, Path(folder, "other"), checkout=arguments.against, limit=limit)
                record(
                    arguments,
                    "scale",
                    rows,
                    {"rows": summary["data"]["rows"], "other_checkout": True, **other},
                )


if __name__ == "__main__":
    main()
