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
    arguments = flags.parse_args()
    rows: list[dict[str, Any]] = []
    for size in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            log, out = Path(folder, "log.parquet"), Path(folder, "run")
            # Made elsewhere, as a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_log, log, size, arguments.seeds[0]).result()
            options = ["--target", ruleagent.Shop.target, "--threads", arguments.threads or 2]
            cost = cost_of("-m", "ruleagent", "discover", log, "--out", out, *options)
            summary = json.loads((out / "summary.json").read_text())
        found = {"verdict": summary["verdict"], "rules": rules_of(summary)}
        record(arguments, "scale", rows, {"rows": summary["data"]["rows"], **cost, **found})


if __name__ == "__main__":
    main()
