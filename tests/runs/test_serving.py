"""The blend of a model and a list, and what `recommend` makes of a run's objective."""

import json

import numpy as np
import pytest

import ruleagent
from helpers import Neighbours, blocks, grocery_log
from ruleagent import InputError
from ruleagent.backtest.lists import GlobalScorer
from ruleagent.models.base import Embeddings
from ruleagent.models.ranking import ranks_of
from ruleagent.runs.serving import SHARES, Blend, ranks_by_share

LOG = grocery_log(users=60)
OPTIONS = {"horizon": "14d", "threads": 1, "effort": "light"}


def model_and_list():
    random = np.random.default_rng(100)
    return Embeddings(
        *(random.normal(size=(count, 4)).astype(np.float32) for count in (60, 40))
    ), GlobalScorer(random.normal(size=40))


def blended(model, listed, share):
    holdout = blocks()
    return ranks_of(holdout, Blend(model, listed, share, holdout.hidden, None)).tolist()


def test_the_shares_are_tuned_on_the_ranks_that_are_served_and_reach_both_ends():
    model, listed = model_and_list()
    ranks = ranks_by_share(blocks(), model, listed).tolist()
    assert ranks == [blended(model, listed, share) for share in SHARES]
    assert [ranks[0], ranks[-1]] == [ranks_of(blocks(), side).tolist() for side in (model, listed)]


def test_a_share_means_the_same_at_any_scale_of_either_side():
    model, listed = model_and_list()
    scales = 2 ** np.arange(60, dtype=np.float32)[:, None]
    larger = Embeddings(model.users * scales, model.items), GlobalScorer(listed.scores + 4)
    assert blended(*larger, 0.5) == blended(model, listed, 0.5)


@pytest.mark.parametrize("model", ["als", "ease", Neighbours()])
def test_with_repeats_a_users_staples_come_first_also_after_loading(model, tmp_path):
    run = ruleagent.train(LOG, model=model, repeats=True, out=tmp_path / "run", **OPTIONS)
    ndcg = {arm: metrics["ndcg@20"] for arm, metrics in run.summary["test"].items()}
    assert ndcg["served"] > 0.97 * max(ndcg.values())
    staples = set(LOG[(LOG.user_id == "u3") & LOG.item_id.str.startswith("s")].item_id)
    assert len(staples & set(run.recommend("u3", 6).item)) >= 4
    assert "s1" in set(run.recommend_for_items(["s1"], 5).item)
    assert all(item.startswith("m3") for item in run.recommend("nobody", 5).item)
    loaded = ruleagent.load(tmp_path / "run")
    assert loaded.recommend_all(5).to_pandas().equals(run.recommend_all(5))
    assert loaded.recommend_for_items(["s1"]).to_pandas().equals(run.recommend_for_items(["s1"]))


@pytest.mark.parametrize("model", ["als", Neighbours()])
def test_only_the_candidates_at_the_end_of_the_log_are_served(model, tmp_path):
    ruleagent.train(LOG, model=model, candidates="item_age_days <= 30", out=tmp_path / "run", **OPTIONS)
    run = ruleagent.load(tmp_path / "run")
    for table in (run.recommend_all(50), run.recommend("nobody", 50), run.recommend_for_items(["s1"], 50)):
        assert {item[:2] for item in table["item"].to_pylist()} == {"m3"}
    assert not set(run.recommend("u3", 50)["item"].to_pylist()) & set(LOG[LOG.user_id == "u3"].item_id)


@pytest.fixture(scope="module")
def by_value():
    return ruleagent.train(LOG, repeats=True, value="price", **OPTIONS)


def test_the_list_follows_values(by_value):
    assert by_value.summary["arms"]["popular"]["counted"] == "value"
    assert by_value.recommend("nobody", 5).item.str.endswith("7").all()


def test_a_damaged_list_is_refused_and_a_folder_without_one_is_a_plain_model(by_value, tmp_path):
    by_value.save(tmp_path / "run")
    np.save(tmp_path / "run/model/trending_levels.npy", np.zeros(3))
    with pytest.raises(InputError, match="do not fit"):
        ruleagent.load(tmp_path / "run")
    ids = json.loads((tmp_path / "run/model/ids.json").read_text())
    del ids["serving"]
    (tmp_path / "run/model/ids.json").write_text(json.dumps(ids))
    listed = ruleagent.load(tmp_path / "run").recommend("u3")["item"].to_pylist()
    assert not set(listed) & set(LOG[LOG.user_id == "u3"].item_id)
