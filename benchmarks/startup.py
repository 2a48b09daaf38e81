"""`inspect` and `apply` on a ten-row file, which is all start-up. Run it on an idle machine.

With --against, another checkout's commands take turns with this one's, in the same environment.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from common import parser, record

LOG = "user_id,item_id,rating,timestamp\n" + "".join(
    f"{row % 3},{row},{row + 1},{1_700_000_000 + 60 * row}\n" for row in range(10)
)
RULES = "rules: [{id: '1', when: rating <= 7, weight: 0.5}]"
COMMANDS = {"inspect": "inspect log.csv", "apply": "apply rules.yaml log.csv --out scored.csv --overwrite"}


def seconds(checkout: Path, command: str, folder: str) -> float:
    started, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    line = [sys.executable, "-m", "ruleagent", *command.split()]
    subprocess.run(line, check=True, capture_output=True, cwd=folder, env=environment)
    return time.perf_counter() - started


def main() -> None:
    flags = parser(__doc__, seeds=1, needs_data=False)
    flags.add_argument("--against", type=Path, help="another checkout, such as that of a release")
    flags.add_argument("--repeats", type=int, default=15)
    arguments = flags.parse_args()
    checkouts = [Path(__file__).parents[1], *filter(None, [arguments.against])]
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log.csv").write_text(LOG)
        Path(folder, "rules.yaml").write_text(RULES)
        for job, command in COMMANDS.items():
            turns = [
                [seconds(checkout, command, folder) for checkout in checkouts]
                for _ in range(arguments.repeats + 1)
            ]
            # The first turn only warms the caches.
            ours, *other = map(median, zip(*turns[1:], strict=True))
            beside = {"other_seconds": other[0], "ratio": ours / other[0]} if other else {}
            record(arguments, "startup", rows, {"job": job, "seconds": ours, **beside})


if __name__ == "__main__":
    main()
