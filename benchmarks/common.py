"""What the benchmark scripts share: their flags, their data, and where results go."""

import argparse
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
TARGETS = {
    "movietweetings": "rating >= 8",
    "steam": "hours >= 2",
    "ml-latest-small": "rating >= 4",
    "amazon-digital-music": "rating >= 5",
    "online-retail": "sum(Quantity) > 0",
    "retailrocket": "any(event != 'view')",
    "kuairand": "long_view = 1",
}


def parser(description: str | None, seeds: int = 3, needs_data: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    if needs_data:
        result.add_argument("data", type=Path, help="the folder that holds logs/ and paper/")
    result.add_argument("--seeds", type=int, nargs="+", default=list(range(seeds)))
    result.add_argument("--threads", type=int)
    result.add_argument("--results", type=Path, default=RESULTS, help="where to store each run's figures")
    return result


def log_path(data: Path, name: str) -> Path:
    return next((data / "logs").glob(f"{name}.csv*"))


def rules_of(summary: dict[str, Any]) -> list[str]:
    return [
        f"{rule['id']}: {rule['when'] or rule['by']} -> {_factor(rule)}"
        for rule in summary["rules"]
        if rule["by"] or rule["weight"] is not None
    ]


def _factor(rule: dict[str, Any]) -> object:
    if rule["half_life"]:
        return f"half-life {rule['half_life']:g}, floor {rule['floor'] or 0:g}"
    return rule["curve"] or format(rule["weight"], "g")


def record(arguments: argparse.Namespace, name: str, rows: list[dict[str, Any]], row: dict[str, Any]) -> None:
    """Stored as each run ends, so that a stopped benchmark keeps what it has."""
    rows.append(row)
    print(json.dumps(row), flush=True)
    arguments.results.mkdir(parents=True, exist_ok=True)
    (arguments.results / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def cost_of(
    *words: object, checkout: Path | None = None, limit: float | None = None, stdout: Path | None = None
) -> dict[str, float]:
    """The time and the peak memory of Python, run with these arguments, and stopped after `limit` seconds."""
    started, line = time.perf_counter(), [sys.executable, *map(str, words)]
    paths = {"PYTHONPATH": str(checkout.resolve() / "src")} if checkout else {}
    opened = (
        [(os.POSIX_SPAWN_OPEN, 1, stdout, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)] if stdout else []
    )
    process = os.posix_spawn(sys.executable, line, os.environ | paths, file_actions=opened)
    alarm = threading.Timer(limit or threading.TIMEOUT_MAX, os.kill, (process, signal.SIGKILL))
    alarm.daemon = True
    alarm.start()
    _, status, usage = os.wait4(process, 0)
    alarm.cancel()
    cost = {"seconds": time.perf_counter() - started, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
    if status and limit and cost["seconds"] >= limit:
        return cost | {"stopped": True}
    if status:
        sys.exit(f"The command ended with {os.waitstatus_to_exitcode(status)}.")
    return cost
