"""Running the cells that have no stored result yet, side by side."""

import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

from threadpoolctl import threadpool_limits

from study.contest import Contest
from study.forgetting import strategies
from study.plan import SEARCHES, TIMED, Cell
from study.store import Row, add_row, key_of, read_rows


@dataclass(frozen=True)
class Folders:
    data: Path
    results: Path
    work: Path


@dataclass(frozen=True)
class Job:
    experiment: str
    cell: Cell
    seed: int

    def outstanding(self, results: Path) -> "Job":
        cell, done = self.cell, set(map(key_of, read_rows(results, self.experiment)))
        arms = tuple(arm for arm in cell.arms if (cell.data, cell.model, arm, self.seed) not in done)
        # A search changes with the code, so its gain is paired with a plain row from the same code.
        if "plain" not in arms and set(arms) & set(SEARCHES):
            arms = ("plain", *arms)
        return replace(self, cell=replace(cell, arms=arms))


def run_all(jobs: list[Job], folders: Folders, workers: int) -> None:
    """The timed jobs come last, and have the machine to themselves."""
    for timed, processes in ((False, workers), (True, 1)):
        with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
            started = [pool.submit(run, job, folders) for job in jobs if (job.experiment == TIMED) is timed]
            try:
                for future in as_completed(started):
                    future.result()
            finally:
                pool.shutdown(cancel_futures=True)


def run(job: Job, folders: Folders) -> None:
    cell, started = job.outstanding(folders.results).cell, time.monotonic()
    if not cell.arms:
        return
    with threadpool_limits(1):
        contest = Contest(cell.data, cell.model, job.seed, folders.data, folders.work)
        results: Iterator[tuple[str, Row]] = (
            strategies(contest)
            if job.experiment == TIMED
            else ((arm, contest.result(arm)) for arm in cell.arms)
        )
        for arm, result in results:
            key = {"data": cell.data, "model": cell.model, "arm": arm, "seed": job.seed}
            add_row(folders.results, job.experiment, key | result)
            seconds, started = time.monotonic() - started, time.monotonic()
            print(
                *key.values(), f"NDCG@20 {result['ndcg@20']:.4f}", f"{seconds:.0f} s", sep=" | ", flush=True
            )
