import numpy as np

from helpers import interactions
from ruleagent.core.resources import Workers
from ruleagent.models.fit import held_out_fit


def test_pairs_outside_their_users_taste_fit_worst():
    random = np.random.default_rng(0)
    real = {(user, user % 5 * 20 + item) for user in range(200) for item in random.choice(20, 10)}
    fake = {
        (user, (user + 1 + int(random.integers(4))) % 5 * 20 + int(random.integers(20)))
        for user in range(200)
    }
    data = interactions(real | fake, 200, 100)
    fit = held_out_fit(data, 0, Workers(2))
    is_fake = np.array([pair in fake for pair in zip(data.users, data.items, strict=True)])
    assert 0 < fit.min() < fit.max() < 1
    assert np.quantile(fit[is_fake], 0.9) < np.quantile(fit[~is_fake], 0.15)
    assert np.array_equal(fit, held_out_fit(data, 0, Workers(1)))
