"""`apply` on CSV and Parquet, in turns with another checkout; and `inspect` on written dates. Needs Linux."""

import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import duckdb
from apply import RULES, write_log
from common import cost_of, parser, record

DATED_ROWS = 2_000_000
TIMES = {"epochs": "epoch(timestamp)::BIGINT", "day first": "strftime(timestamp, '%d/%m/%Y %H:%M:%S')"}


def write_logs(folder: Path, rows: int, seed: int) -> None:
    write_log(folder / "log.parquet", rows, seed)
    log = duckdb.read_parquet(str(folder / "log.parquet"))
    log.select(f"* REPLACE ({TIMES['epochs']} AS timestamp)").write_csv(str(folder / "log.csv"))
    for name, time in TIMES.items():
        log.select(f"* REPLACE ({time} AS timestamp)").limit(DATED_ROWS).write_csv(
            str(folder / f"{name}.csv")
        )


def in_turns(jobs: dict[str, tuple[list[object], Path | None]], repeats: int) -> dict[str, Any]:
    costs = [
        {
            name: cost_of("-m", "ruleagent", *words, checkout=checkout)
            for name, (words, checkout) in jobs.items()
        }
        for _ in range(repeats)
    ]
    medians = {
        name: {key: statistics.median(cost[name][key] for cost in costs) for key in costs[0][name]}
        for name in jobs
    }
    first, second = (median["seconds"] for median in medians.values())
    return medians | {"ratio": first / second}


def main() -> None:
    flags = parser(__doc__, seeds=1, needs_data=False)
    flags.add_argument("--against", type=Path, required=True, help="another checkout")
    flags.add_argument("--rows", type=int, default=5_000_000)
    flags.add_argument("--repeats", type=int, default=3)
    arguments = flags.parse_args()
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rules.yaml").write_text(RULES)
        # Made elsewhere, as a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_logs, folder, arguments.rows, arguments.seeds[0]).result()
        for ending in ("csv", "parquet"):
            line = [
                "apply",
                folder / "rules.yaml",
                folder / f"log.{ending}",
                "--overwrite",
                "--quiet",
                "--out",
            ]
            ours, theirs = (folder / f"{who}.{ending}" for who in ("ours", "theirs"))
            jobs = {"ours": ([*line, ours], None), "other": ([*line, theirs], arguments.against)}
            record(
                arguments, "reading", rows, {"job": f"apply, {ending}", **in_turns(jobs, arguments.repeats)}
            )
            query = "SELECT count(*) FROM '{}' a POSITIONAL JOIN '{}' b WHERE a.ra_weight != b.ra_weight"
            if differing := duckdb.sql(query.format(ours, theirs)).fetchall()[0][0]:
                sys.exit(f"The two checkouts differ in {differing:,} weights.")
        jobs = {name: (["inspect", folder / f"{name}.csv"], None) for name in reversed(TIMES)}
        record(arguments, "reading", rows, {"job": "inspect", **in_turns(jobs, arguments.repeats)})


if __name__ == "__main__":
    main()
