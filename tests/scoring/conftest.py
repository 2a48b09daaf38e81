import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def fewer_garbage_collections():
    """Building SQL makes many small objects, and at the default threshold the collector keeps rescanning."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    yield
    gc.set_threshold(*usual)
