import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def one_native_thread():
    """On tables this small, the threads of BLAS and PyTorch only spin."""
    with threadpool_limits(1):
        yield
