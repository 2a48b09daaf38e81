import json

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import load_npz

import ruleagent
from helpers import invoke
from ruleagent import InputError

SCORED = pd.DataFrame(
    {
        "user": [7, 7, 10, 10, 3],
        "item": ["b", "b", "tab\there", "gone", "b"],
        "time": [1_700_000_000, 1_700_000_060, 1_700_000_001, 1_700_000_002, None],
        "ra_weight": [0.5, 0.5, 1, 0, None],
    }
)


def test_the_matrix_has_one_entry_a_pair_under_the_ids_as_they_came():
    matrix = ruleagent.to_matrix(SCORED)
    assert (matrix.user_ids, matrix.item_ids) == ([10, 7], ["b", "gone", "tab\there"])
    assert matrix.weights.toarray() == pytest.approx(np.array([[0, 0, 1], [0.5, 0, 0]]) / 0.75)
    assert matrix.weights.nnz == 2
    with pytest.raises(InputError, match="no numbers under ra_weight"):
        ruleagent.to_matrix(SCORED.drop(columns="ra_weight"))


def test_confidence_for_als_is_above_1_for_each_pair_that_is_left_whatever_its_weight():
    matrix = ruleagent.to_matrix(SCORED.assign(ra_weight=[0.25, 0.25, 3.75, 0, None]))
    assert matrix.confidence(4).toarray().tolist() == [[0, 0, 8.5], [1.5, 0, 0]]
    assert matrix.weights.toarray().tolist() == [[0, 0, 1.875], [0.125, 0, 0]]
    with pytest.raises(InputError, match="alpha is -1"):
        matrix.confidence(-1)


def test_the_recbole_file_has_a_typed_header_and_a_row_for_each_pair_that_is_left(tmp_path):
    with pytest.warns(UserWarning, match="RecBole"):
        ruleagent.to_recbole(SCORED, tmp_path / "shop.inter")
    assert pd.read_csv(tmp_path / "shop.inter", sep="\t").to_dict("list") == {
        "user_id:token": [10, 7],
        "item_id:token": ["tab\there", "b"],
        "ra_weight:float": pytest.approx([4 / 3, 2 / 3]),
        "timestamp:float": [1_700_000_001, 1_700_000_060],
    }


def test_the_recbole_file_is_in_the_order_of_time(tmp_path):
    log = pd.DataFrame(
        {"user": "u", "item": list("abc"), "time": [1_700_000_009, 1_700_000_001, 1_700_000_005]}
    )
    ruleagent.to_recbole(log.assign(ra_weight=1.0), tmp_path / "shop.inter")
    assert pd.read_csv(tmp_path / "shop.inter", sep="\t")["item_id:token"].tolist() == list("bca")


def test_a_run_folder_is_handed_over_as_files(run, run_folder, tmp_path):
    assert invoke("handover", run_folder, "--out", tmp_path / "clean.npz").exit_code == 0
    matrix, ids = load_npz(tmp_path / "clean.npz"), json.loads((tmp_path / "clean.ids.json").read_text())
    mean = (
        run.scores.to_pandas().drop_duplicates(["user_id", "item_id"]).query("ra_weight > 0").ra_weight.mean()
    )
    for row in run.scores[:50].to_pylist():
        place = ids["users"].index(row["user_id"]), ids["items"].index(row["item_id"])
        assert matrix[place] == pytest.approx(row["ra_weight"] / mean)
    assert invoke("handover", run_folder, "--out", tmp_path / "clean.npz").exit_code == 2


def test_a_file_from_apply_is_handed_over_with_the_columns_that_were_judged(tmp_path):
    log = pd.DataFrame({"session": ["s", "t"], "user_id": [None, "u"], "item_id": ["a", "a"]})
    rules = ruleagent.RuleSet(columns={"user": "session", "item": "item_id"})
    for name in ("out.parquet", "out.csv"):
        ruleagent.apply(rules, log, out=tmp_path / name)
    assert ruleagent.to_matrix(tmp_path / "out.parquet").user_ids == ["s", "t"]
    assert ruleagent.to_matrix(tmp_path / "out.csv", rules=rules).user_ids == ["s", "t"]
    with pytest.raises(InputError, match="With 'user_id' as the user"):
        ruleagent.to_matrix(tmp_path / "out.csv")
