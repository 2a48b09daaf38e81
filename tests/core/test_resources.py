import gc
import weakref

import numpy as np

from ruleagent.core.resources import Workers, map_on_idle_cores


def test_what_the_parts_of_a_job_read_is_freed_without_the_cycle_collector():
    def job():
        held = np.ones(1)
        map_on_idle_cores(lambda _: held.sum(), [0, 1])
        return weakref.ref(held)

    gc.disable()
    try:
        assert Workers(2).run(job)() is None
    finally:
        gc.enable()
