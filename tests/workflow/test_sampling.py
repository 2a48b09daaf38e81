import ruleagent
from helpers import QUICK, TARGET, rated_log, split_of


def test_a_large_log_is_searched_on_a_sample_and_judged_in_full():
    log = rated_log(users=600)
    run = ruleagent.discover(log, target=TARGET, max_search_pairs=3600, **QUICK)
    assert run.summary["data"]["split"]["users"] == 200
    (sample_note,) = (note for note in run.summary["notes"] if "a random 200 of the 600 users" in note)
    assert "confirm them with train --rules" in sample_note
    assert (run.scores.ra_weight[log.rating < 4] < 1).mean() > 0.9
    assert not any(run.recommend(f"{user:04d}").fallback.any() for user in range(0, 600, 30))


def test_ready_made_parts_are_cut_to_the_sampled_users(ratings):
    log, valid, test = ratings[:3000], ratings[3000:3500], ratings[3500:]
    split = split_of(log, valid, test, most_pairs=1500)
    sampled = split.train.user_ids.to_pylist()
    assert 100 < len(sampled) < 140
    assert len(split.train) == log.user_id.isin(sampled).sum()
    for holdout, rows in ((split.validation, valid), (split.test, test)):
        assert len(holdout.relevant) + sum(holdout.left_out.values()) == rows.user_id.isin(sampled).sum()
    assert len(split.everything) == 3500
