import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Every run collects garbage, which would otherwise walk all that the test session has loaded."""
    gc.freeze()
    yield
    gc.unfreeze()
