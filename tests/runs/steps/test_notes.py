import pandas as pd
import pytest

import ruleagent
from helpers import TARGET


def test_a_bare_column_that_varies_within_pairs_is_pointed_out(ratings):
    notes = ruleagent.inspect(pd.concat([ratings, ratings[:1].assign(rating=3)]), target=TARGET)["notes"]
    assert any("last event's value" in note and "max(rating)" in note for note in notes)


def test_a_stray_word_among_numbers_is_pointed_out(ratings):
    dwell = ["unknown", *map(str, range(len(ratings) - 1))]
    assert any(
        "such as 'unknown'" in note for note in ruleagent.inspect(ratings.assign(dwell=dwell))["notes"]
    )


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"user_id": ["a", None, None], "session_id": list("stu")}, "'user_id' is 67% empty"),
        ({"user_id": ["a", None, None], "session_id": list("stu")}, "To use 'session_id', pass --user-col"),
        ({"user_id": [2.0**60, 1, 2]}, "rounded to floating point"),
        ({"user_id": ["1.23457E+11", "1", "2"]}, "rounded to floating point"),
        ({"user_id": ["12", "12.0", "7"]}, "both '12' and '12.0'"),
        ({"user_id": list("abc"), "time": [1, 2, 3]}, "small numbers in time as seconds"),
        ({"session_id": list("stu")}, "Most users (100%) have under 4 pairs"),
        ({"user_id": ["a", "b", None]}, "1 no user (the first at row 3)"),
    ],
)
def test_inspect_warns(columns, warning):
    assert warning in " ".join(ruleagent.inspect(pd.DataFrame(columns | {"item": list("xyz")}))["notes"])


def test_a_curve_that_meets_the_whole_log_elsewhere_than_the_training_pairs_is_pointed_out(ratings):
    # Every user has 18 pairs, and fewer in training.
    rules = ruleagent.RuleSet.from_yaml(
        "format_version: 2\nrules: [{id: steep, by: user_pairs, curve: [[16, 1], [18, 0.2]]},"
        " {id: gentle, by: user_pairs, curve: [[10, 1], [100, 0.2]]}]"
    )
    (note,) = (
        note
        for note in ruleagent.train(ratings, rules=rules, model="ease", effort="light").summary["notes"]
        if "Rule" in note
    )
    assert note.startswith("Rule steep has a mean factor of 0.2 on all pairs, but 1 on the training pairs")
