"""`ruleagent apply` on a simulated Parquet log, beside a hand-written DuckDB query. Needs Linux.

Both write every row, in order, with the same four results, and get the same threads and memory.
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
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
    WITH log AS NOT MATERIALIZED (SELECT * FROM read_parquet($log, file_row_number = true)),
    rates AS (
        SELECT user_id, timestamp, count(*) OVER (
            PARTITION BY user_id ORDER BY timestamp
            RANGE BETWEEN INTERVAL 30 SECONDS PRECEDING AND INTERVAL 30 SECONDS FOLLOWING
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
        coalesce([2.5 / 6, 0.5 / 6, 1.5 / 6, 0.75][rule], 0.8)::DOUBLE AS ra_confidence,
        coalesce([0.25, 0, 0.1, 0.5][rule], 1)::DOUBLE AS ra_weight,
        rule::TEXT AS ra_rule,
        CASE rule
            WHEN 1 THEN 'Rule 1 Autoplay: any(source = ''autoplay'')'
            WHEN 2 THEN printf('Rule 2 Glances: max(dwell_seconds) %.4g <= 4', dwell)
                || ' and none(purchased = true)'
            WHEN 3 THEN 'Rule 3 Bursts: burst_rate ' || rate || ' > 8'
            WHEN 4 THEN 'Rule 4 Heavy users: user_pairs ' || n || ' > p90 (' || p90 || ')'
            ELSE 'No rule applies'
        END AS ra_reason
    FROM log JOIN judged USING (user_id, item_id) ORDER BY file_row_number
) TO $out
"""
RUN_BY_HAND = """
import duckdb, sys
query, log, out, threads = sys.argv[1:]
limits = {"threads": threads, "memory_limit": f"{threads}GB", "temp_directory": out + ".tmp"}
engine = duckdb.connect(config=limits).execute("SET enable_progress_bar = false")
engine.execute(query, {"log": log, "out": out})
"""


def write_log(path: Path, rows: int, seed: int) -> None:
    """One shop of about a million rows, over and over with other users."""
    shop = ruleagent.simulate_shop(SHOP_USERS, ITEMS, seed=seed).log
    with pq.ParquetWriter(path, shop.schema) as writer:
        for copy, start in enumerate(range(0, rows, len(shop))):
            users = pc.binary_join_element_wise(shop["user_id"], str(copy), "-")
            writer.write_table(shop.set_column(0, "user_id", users)[: rows - start])


def differing_rows(ours: Path, by_hand: Path) -> int:
    same = " AND ".join(
        f"a.{name} IS NOT DISTINCT FROM b.{name}" for name in ("user_id", "ra_weight", "ra_rule", "ra_reason")
    )
    query = (
        "SELECT count(*) FROM read_parquet($ours) a POSITIONAL JOIN read_parquet($by_hand) b "
        f"WHERE ({same} AND abs(a.ra_confidence - b.ra_confidence) < 1e-9) IS NOT TRUE"
    )
    return duckdb.execute(query, {"ours": str(ours), "by_hand": str(by_hand)}).fetchall()[0][0]


def main() -> None:
    flags = parser(__doc__, seeds=1, needs_data=False)
    flags.add_argument("--rows", type=int, default=50_000_000)
    arguments = flags.parse_args()
    rows: list[dict[str, Any]] = []
    threads = arguments.threads or 2
    with tempfile.TemporaryDirectory() as folder:
        log, rules, ours, by_hand = (
            Path(folder, name) for name in ("log.parquet", "rules.yaml", "a.parquet", "b.parquet")
        )
        rules.write_text(RULES)
        # Made elsewhere, as a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_log, log, arguments.rows, arguments.seeds[0]).result()
        for job, words in {
            "apply": ["-m", "ruleagent", "apply", rules, log, "--out", ours, "--threads", threads],
            "by hand": ["-c", RUN_BY_HAND, BY_HAND, log, by_hand, threads],
        }.items():
            record(arguments, "apply", rows, {"job": job, "rows": arguments.rows, **cost_of(*words)})
        if differing := differing_rows(ours, by_hand):
            sys.exit(f"The two outputs differ in {differing:,} rows.")
    print(f"The outputs agree. apply takes {rows[0]['seconds'] / rows[1]['seconds']:.2f} times as long.")


if __name__ == "__main__":
    main()
