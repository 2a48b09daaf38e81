import json

import pandas as pd
import pytest

import ruleagent
from helpers import TARGET, Neighbours, invoke


def test_recommendations_for_everyone_go_to_a_file(run, run_folder, tmp_path):
    assert invoke("recommend", run_folder, "--all", "-k", 3, "--out", tmp_path / "all.csv").exit_code == 0
    written = pd.read_csv(tmp_path / "all.csv", dtype=str)
    assert len(written) == 240 * 3
    assert written[written.user == "0001"].item.tolist() == run.recommend("0001", 3)["item"].to_pylist()
    assert invoke("recommend", run_folder, "--all", "--user", "0001").exit_code == 2


@pytest.mark.parametrize("model", ["mf", "ease", Neighbours()])
def test_a_new_user_gets_unseen_items_of_their_own_taste(model, ratings):
    run = ruleagent.train(ratings[ratings.rating >= 4], model=model, target=TARGET, effort="light")
    listed = run.recommend_for_items(["i40", "i41", "i42"], k=5)
    assert all(43 <= int(item[1:]) < 60 for item in listed["item"])
    assert (len(listed), listed["fallback"].any()) == (5, False)


def test_unknown_items_of_a_new_user_are_named_and_end_in_popular_ones(run_folder):
    result = invoke("recommend", run_folder, "--item", "nothing", "--json")
    assert "such as 'nothing'" in result.stderr
    assert [row["fallback"] for row in json.loads(result.stdout)] == [True] * 10
