"""`inspect` and `apply` on a simulated log, beside DuckDB queries that were written by hand. Needs Linux.

Each job is a process on the same cores. `inspect` is set beside a query for its counts, and `apply` beside
one that writes every row, in order, with the same results and as much memory. A log of ten rows shows the
time that starting takes.
"""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import duckdb
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import cost_of, parser, record

import ruleagent

SHOP_USERS, ITEMS = 30_000, 5000
RULES = """
rules:
  - {id: "1", label: Autoplay, when: any(source = 'autoplay'), weight: 0.25}
  - {id: "2", label: Glances, when: max(dwell_seconds) <= 4 and none(purchased = true), weight: 0}
  - {id: "3", label: Bursts, when: burst_rate > 8, weight: 0.1}
  - {id: "4", label: Heavy users, when: user_pairs > p90, weight: 0.5}
"""
BY_HAND = """
COPY (
    WITH log AS {log},
    rates AS (
        SELECT user_id, timestamp, count(*) OVER (
            PARTITION BY user_id ORDER BY timestamp
            RANGE BETWEEN {half_minute} PRECEDING AND {half_minute} FOLLOWING
        ) AS rate
        FROM (SELECT DISTINCT user_id, timestamp FROM log)
    ), pairs AS (
        SELECT user_id, item_id, bool_or(source = 'autoplay') AS autoplay, max(dwell_seconds) AS dwell,
            bool_or(purchased) AS bought, max(rate) AS rate
        FROM log JOIN rates USING (user_id, timestamp) GROUP BY ALL
    ), users AS (SELECT user_id, count(*) AS n FROM pairs GROUP BY ALL),
    heavy AS (
        SELECT min(n) AS p90 FROM (SELECT n, sum(n) OVER (ORDER BY n) / sum(n) OVER () AS up_to FROM users)
        WHERE up_to >= 0.9
    ), judged AS (
        SELECT *, CASE WHEN dwell <= 4 AND NOT bought THEN 2 WHEN rate > 8 THEN 3 WHEN autoplay THEN 1
            WHEN n > p90 THEN 4 END AS rule
        FROM pairs JOIN users USING (user_id), heavy
    )
    SELECT log.* EXCLUDE (file_row_number),
        coalesce([0.245, 0.045, 0.125][rule], 0.75)::DOUBLE AS ra_confidence,
        coalesce([0.25, 0, 0.1, 0.5][rule], 1)::DOUBLE AS ra_weight,
        rule::TEXT AS ra_rule,
        CASE rule
            WHEN 1 THEN 'Rule 1 Autoplay: the user has an event on the item where source is ''autoplay'''
            WHEN 2 THEN printf('Rule 2 Glances: the user''s highest dwell for the item is %.4g ', dwell)
                || if(dwell = 1, 'second', 'seconds')
                || ' (at most 4 seconds) and the user has no event on the item where purchased is true'
            WHEN 3 THEN 'Rule 3 Bursts: the user was making ' || rate
                || ' actions a minute (more than 8 actions)'
            WHEN 4 THEN 'Rule 4 Heavy users: the user has ' || n
                || ' items (in the highest 10% of the log: the cut is ' || p90 || ' items)'
            ELSE 'No rule applies'
        END AS ra_reason
    FROM log JOIN judged USING (user_id, item_id) ORDER BY file_row_number
) TO $out
"""
# A CSV file is slow to parse, so its rows are kept for the three steps that read them.
BY_FORMAT = {
    ".parquet": {
        "log": "NOT MATERIALIZED (FROM read_parquet($log, file_row_number = true))",
        "half_minute": "INTERVAL 30 SECONDS",
    },
    ".csv": {
        "log": "MATERIALIZED (SELECT *, row_number() OVER () AS file_row_number FROM read_csv($log))",
        "half_minute": "30",
    },
}
COUNTS = """
COPY (
    SELECT count(*) AS rows, count(DISTINCT user_id) AS users, count(DISTINCT item_id) AS items,
        count(DISTINCT (user_id, item_id)) AS pairs,
        list_transform([min(timestamp), max(timestamp)], lambda t: strftime({time}, '%Y-%m-%dT%H:%M:%SZ'))
            AS time_range
    FROM query_table($log)
) TO $out (FORMAT json)
"""
# Each log, and how DuckDB makes a timestamp of its time.
LOGS = {
    "log.parquet": "t",
    "log.csv": "make_timestamp(t * 1000000)",
    "written dates.csv": "t",
    "ten rows.csv": "t",
}
RUN_QUERY = """
import duckdb, sys
query, log, out, threads = sys.argv[1:]
limits = {"threads": threads, "memory_limit": f"{threads}GB", "temp_directory": out + ".tmp"}
engine = duckdb.connect(config=limits).execute("SET enable_progress_bar = false")
engine.execute(query, {"log": log, "out": out})
"""


def write_logs(folder: Path, rows: int, seed: int) -> None:
    """One shop of about a million rows, over and over with other users, in each format."""
    shop = ruleagent.simulate_shop(SHOP_USERS, ITEMS, seed=seed).log
    with pq.ParquetWriter(folder / "log.parquet", shop.schema) as writer:
        for copy, start in enumerate(range(0, rows, len(shop))):
            users = pc.binary_join_element_wise(shop["user_id"], str(copy), "-")
            writer.write_table(shop.set_column(0, "user_id", users)[: rows - start])
    log = duckdb.connect().read_parquet(str(folder / "log.parquet"))
    log.select("* REPLACE (epoch(timestamp)::BIGINT AS timestamp)").write_csv(str(folder / "log.csv"))
    log.write_csv(str(folder / "written dates.csv"))
    log.limit(10).write_csv(str(folder / "ten rows.csv"))


def require_same_counts(ours: Path, by_hand: Path) -> None:
    report, counts = (json.loads(file.read_text()) for file in (ours, by_hand))
    if differing := [name for name, count in counts.items() if report[name] != count]:
        sys.exit(f"inspect and the query differ in: {', '.join(differing)}.")


def require_same_rows(ours: Path, by_hand: Path) -> None:
    names = ("user_id", "item_id", "ra_weight", "ra_rule", "ra_reason")
    same = " AND ".join(f"a.{name} IS NOT DISTINCT FROM b.{name}" for name in names)
    query = (
        "SELECT count(*) FROM query_table($ours) a POSITIONAL JOIN query_table($by_hand) b "
        f"WHERE ({same} AND abs(a.ra_confidence - b.ra_confidence) < 1e-9) IS NOT TRUE"
    )
    files = {"ours": str(ours), "by_hand": str(by_hand)}
    if differing := duckdb.connect().execute(query, files).fetchall()[0][0]:
        sys.exit(f"apply and the query differ in {differing:,} rows.")


def in_turns(
    ours: Sequence[object], by_hand: Sequence[object], repeats: int, printed: Path
) -> dict[str, Any]:
    """The median costs of a command and of a query, and the ratio of their times."""
    turns = [(cost_of("-m", "ruleagent", *ours, stdout=printed), cost_of(*by_hand)) for _ in range(repeats)]
    own, other = (
        {key: median(cost[key] for cost in costs) for key in costs[0]} for costs in zip(*turns, strict=True)
    )
    return {"ruleagent": own, "duckdb": other, "ratio": own["seconds"] / other["seconds"]}


def main() -> None:
    flags = parser(__doc__, seeds=1, needs_data=False)
    flags.add_argument("--rows", type=int, default=5_000_000)
    flags.add_argument("--repeats", type=int, default=3)
    arguments = flags.parse_args()
    cores = sorted(os.sched_getaffinity(0))[: arguments.threads or 2]
    os.sched_setaffinity(0, cores)
    rows: list[dict[str, Any]] = []
    # The logs are written and compared elsewhere, as a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(1) as pool:
        folder = Path(temporary)
        (rules := folder / "rules.yaml").write_text(RULES)
        pool.submit(write_logs, folder, arguments.rows, arguments.seeds[0]).result()
        printed = folder / "printed.json"

        def measure(job: str, log: Path, words: list[object], query: str, by_hand: Path) -> dict[str, Any]:
            theirs = ["-c", RUN_QUERY, query, log, by_hand, len(cores)]
            costs = in_turns([job, *words, "--json"], theirs, arguments.repeats, printed)
            return {"job": job, "log": log.name, "rows": json.loads(printed.read_text())["rows"], **costs}

        for name, time in LOGS.items():
            log, by_hand = folder / name, folder / "counts.json"
            row = measure("inspect", log, [log], COUNTS.format(time=time), by_hand)
            require_same_counts(printed, by_hand)
            record(arguments, "reading", rows, row)
        for ending, parts in BY_FORMAT.items():
            log, ours, by_hand = (folder / f"{name}{ending}" for name in ("log", "ours", "by hand"))
            words = [rules, log, "--out", ours, "--overwrite", "--quiet"]
            row = measure("apply", log, words, BY_HAND.format(**parts), by_hand)
            pool.submit(require_same_rows, ours, by_hand).result()
            record(arguments, "reading", rows, row)


if __name__ == "__main__":
    main()
