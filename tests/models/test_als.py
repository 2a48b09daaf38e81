import numpy as np
import pytest
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from helpers import random_pairs
from ruleagent.core.resources import Workers
from ruleagent.models.als import Als, AlsSettings, sides_of

DATA = random_pairs(90, 60, 1200)
EXTRA = np.random.default_rng(0).uniform(0.1, 8, len(DATA))


@pytest.mark.parametrize(("steps", "tolerance"), [(16, 1e-3), (2, 0.03)])
def test_it_agrees_with_implicit_from_the_same_start(steps, tolerance):
    ours = Als.untrained(DATA, 16, 0)
    with threadpool_limits(1, "blas"):
        theirs = AlternatingLeastSquares(16, 4.0, use_cg=False, iterations=11, num_threads=1)
        theirs.user_factors, theirs.item_factors = ours.users.copy(), ours.items.copy()
        theirs.fit(csr_matrix((1 + EXTRA, (DATA.users, DATA.items))), show_progress=False)
    # Ours ends with the users, and theirs with the items.
    ours = ours.train(EXTRA, 4.0, 10, steps, 1.0)
    users, items = ours.users, ours.train(EXTRA, 4.0, 1, steps, 1.0).items
    expected = theirs.user_factors @ theirs.item_factors.T
    assert np.linalg.norm(users @ items.T - expected) < tolerance * np.linalg.norm(expected)


def objective(model):
    misses, confidence = model.users @ model.items.T, np.ones((DATA.n_users, DATA.n_items))
    misses[DATA.users, DATA.items] -= 1
    confidence[DATA.users, DATA.items] += EXTRA
    return (confidence * misses**2).sum() + 4.0 * ((model.users**2).sum() + (model.items**2).sum())


def test_overshooting_reaches_the_same_optimum_sooner():
    def after(sweeps, **relaxation):
        return objective(Als.untrained(DATA, 16, 0).train(EXTRA, 4.0, sweeps, **relaxation))

    assert after(6) < after(9, relaxation=1.0)
    assert after(150) == pytest.approx(after(300, relaxation=1.0), rel=0.005)


def test_under_a_crushing_penalty_the_scores_follow_the_data_and_not_the_seed():
    data, settings = random_pairs(60, 40, 600), AlsSettings(regularisation=1000, confidence=5)
    fits = [settings.fit(data, np.ones(len(data)), key) for key in (0, 1)]
    scores = [(fit.users.astype(float) @ fit.items.T).ravel() for fit in fits]
    assert np.corrcoef(*scores)[0, 1] > 0.99


def test_a_pair_of_weight_0_is_an_empty_cell():
    kept = np.arange(len(DATA)) % 3 > 0
    fewer = type(DATA)(DATA.users[kept], DATA.items[kept], DATA.n_users, DATA.n_items)
    zeroed, absent = (
        Als.untrained(data, 16, 0).train(extra, 4.0, 3)
        for data, extra in ((DATA, EXTRA * kept), (fewer, EXTRA[kept]))
    )
    np.testing.assert_allclose(zeroed.items, absent.items, atol=1e-5)


def test_a_warm_start_goes_on_where_training_stopped_and_leaves_its_origin_alone():
    origin = Als.untrained(DATA, 16, 0).train(EXTRA, 4.0, 2, relaxation=1.0)
    before = origin.items.copy()
    resumed, unbroken = origin.train(EXTRA, 4.0, 3, relaxation=1.0), Als.untrained(DATA, 16, 0)
    np.testing.assert_allclose(resumed.items, unbroken.train(EXTRA, 4.0, 5, relaxation=1.0).items, atol=1e-4)
    assert np.array_equal(origin.items, before)


def test_the_thread_count_changes_no_byte():
    data = random_pairs(6000, 2000, 50_000)

    def fitted():
        model = Als.untrained(data, 16, 0)
        assert len(sides_of(data)[0].blocks) > 1
        return model.train(np.full(len(data), 3.0), 10.0, 2).users.tobytes()

    assert len({Workers(threads).run(fitted) for threads in (1, 2, 3)}) == 1
