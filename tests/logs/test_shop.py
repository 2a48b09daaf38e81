import ruleagent


def test_the_simulated_shop_is_seeded_and_its_noise_overlaps_with_real_views():
    shop = ruleagent.simulate_shop(100, 60, seed=1)
    assert shop.log.equals(ruleagent.simulate_shop(100, 60, seed=1).log)
    assert not shop.log.equals(ruleagent.simulate_shop(100, 60, seed=2).log)
    dwell = shop.log.to_pandas().dwell_seconds.groupby(shop.truth.to_pylist())
    assert set(dwell.groups) == {"real", "misclick", "bot", "autoplay", "duplicate", "return", "fee"}
    assert dwell.min()["real"] < dwell.quantile(0.8)["misclick"] < dwell.median()["real"]
