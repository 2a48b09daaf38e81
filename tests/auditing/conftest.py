import pytest

from crowd import crowd


@pytest.fixture(scope="session")
def people():
    return crowd()
