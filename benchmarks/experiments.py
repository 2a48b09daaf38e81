"""The paper's experiments. Runs what is not stored, then writes the tables and plots of the docs."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from common import RESULTS
from study.page import write_page
from study.plan import EXPERIMENTS
from study.running import Folders, Job, run_all


def chosen_jobs(arguments: argparse.Namespace) -> list[Job]:
    """Seed by seed, so that a stopped run has something of everything."""
    jobs = [
        Job(
            name,
            replace(cell, arms=tuple(arm for arm in cell.arms if arm in (arguments.arms or cell.arms))),
            seed,
        )
        for name in arguments.experiments
        for cell in EXPERIMENTS[name]
        if cell.data in (arguments.sets or [cell.data])
        for seed in arguments.seeds or range(cell.seeds)
    ]
    return sorted(jobs, key=lambda job: job.seed)


def main() -> None:
    cells = [cell for experiment in EXPERIMENTS.values() for cell in experiment]
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument(
        "data", type=Path, nargs="?", help="holds logs/ and paper/; without it, nothing is run"
    )
    flags.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    flags.add_argument("--sets", nargs="+", choices=sorted({cell.data for cell in cells}), metavar="NAME")
    flags.add_argument(
        "--arms", nargs="+", choices=sorted({arm for cell in cells for arm in cell.arms}), metavar="ARM"
    )
    flags.add_argument("--seeds", type=int, nargs="+", help="in place of each cell's own")
    flags.add_argument("--workers", type=int, default=os.cpu_count())
    flags.add_argument("--results", type=Path, default=RESULTS, help="elsewhere, the docs are left alone")
    flags.add_argument("--work", type=Path, default=RESULTS.with_name("work"), help="for finished trainings")
    arguments = flags.parse_args()
    if arguments.data:
        folders = Folders(arguments.data, arguments.results, arguments.work)
        run_all(chosen_jobs(arguments), folders, arguments.workers)
    if arguments.results == RESULTS:
        write_page(RESULTS)


if __name__ == "__main__":
    main()
