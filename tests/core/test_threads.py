import threading

import pytest

from ruleagent.core.resources import Workers, map_on_idle_cores


def test_a_job_takes_over_the_core_of_one_that_has_ended():
    def meets():
        """Its two parts can only both end if they run at once."""
        both = threading.Barrier(2)
        try:
            return sorted(map_on_idle_cores(lambda _: both.wait(0.05), [0, 1])) == [0, 1]
        except threading.BrokenBarrierError:
            return False

    assert (
        Workers(2).map(lambda long: not long or any(meets() for _ in range(200)), [False, True]) == [True] * 2
    )


def test_no_more_parts_run_at_once_than_there_are_threads():
    running, most, lock = set(), [], threading.Lock()

    def part(name):
        with lock:
            running.add(name)
            most.append(len(running))
        threading.Event().wait(0.001)
        running.discard(name)
        return name

    def job(number):
        return [map_on_idle_cores(part, [(number, turn, n) for n in range(5)]) for turn in range(number)]

    assert Workers(3).map(job, range(6)) == Workers(1).map(job, range(6))
    assert max(most) <= 3


def test_a_limit_on_jobs_leaves_the_other_cores_to_their_parts():
    workers, all_parts = Workers(4).limit_jobs(2), threading.Barrier(4)
    # The four parts can only end if they run at once.
    met = workers.map(lambda _: map_on_idle_cores(lambda _: all_parts.wait(10), [0, 1]), [0, 1])
    assert sorted(met[0] + met[1]) == [0, 1, 2, 3]
    threads = workers.map(lambda _: threading.Event().wait(0.005) or threading.get_ident(), range(8))
    assert len(set(threads)) <= 2


def test_an_error_in_a_part_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        Workers(2).run(map_on_idle_cores, lambda part: 1 / part, [1, 0, 2])
