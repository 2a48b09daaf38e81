"""Redoes the README's figures of weights and speed, and stores them in place of the old. Run it when idle."""

import subprocess
import sys
import time
from pathlib import Path

from common import parser

SCRIPTS = {"speed.py": [], "future.py": ["--afresh"]}


def main() -> None:
    parser(__doc__).parse_args()
    started = time.monotonic()
    for script, flags in SCRIPTS.items():
        subprocess.run([sys.executable, Path(__file__).with_name(script), *sys.argv[1:], *flags], check=True)
    print(f"\nIt took {(time.monotonic() - started) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
