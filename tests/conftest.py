import gc

import pytest
from hypothesis import settings

import ruleagent
from chat_server import KEY, ChatServer
from helpers import QUICK, TARGET, rated_log

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Spark's file takes longest, so it starts first, and the other worker does not end up waiting for it."""
    items.sort(key=lambda test: test.path.name != "test_spark.py")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Every run collects garbage, which would otherwise walk all that the tests have loaded."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_real_endpoint():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OPENAI_BASE_URL", raising=False)
        patch.setenv("OPENAI_API_KEY", KEY)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture
def server():
    with ChatServer() as server:
        yield server


@pytest.fixture
def short_waits(monkeypatch):
    """Cuts the pauses before a language model's endpoint is asked again to a fraction of a second."""
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    monkeypatch.setattr("ruleagent.agent.reasoners.llm.endpoint._RATE_LIMIT_SECONDS", 0.05)


@pytest.fixture(scope="session")
def ratings():
    return rated_log()


@pytest.fixture(scope="session")
def ratings_file(ratings, tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "ratings.csv"
    ratings.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def run(ratings_file):
    return ruleagent.discover(ratings_file, target=TARGET, threads=2, **QUICK)


@pytest.fixture(scope="session")
def run_folder(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run"
    run.save(path)
    return path
