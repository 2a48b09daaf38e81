import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import log_of, matcher_of, matching, one_pair_a_row
from ruleagent import InputError
from ruleagent.rules.conditions import Comparison, OverEvents, join
from ruleagent.rules.named_values import suggest_target
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.signals.terms import Column, Percentile, Signal

LOG = one_pair_a_row(
    n=[1, 2, 3, None],
    kind=["a", "it's", None, "b"],
    flag=[True, False, True, None],
    code=["007", "7", "8", "9"],
)
CASES = [
    ("n <= 2", [0, 1]),
    ("n > p50", [2]),
    ("n != 2", [0, 2]),
    ("n == 2e0", [1]),
    ("n not in [1, 2]", [2]),
    ("n is null", [3]),
    ("kind IS NOT NULL", [0, 1, 3]),
    ("kind = 'it''s'", [1]),
    ('kind = "a"', [0]),
    ("kind != 'a'", [1, 3]),
    ("kind in ('a', 'b')", [0, 3]),
    ("kind >= 'b'", [1, 3]),
    ("kind not in ['a']", [1, 3]),
    ("kind contains 't'", [1]),
    ("(n + 1) / (n - 1) >= 2", [1, 2]),
    ("flag = true", [0, 2]),
    ("flag = 0", [1]),
    ("code = 007", [0]),
    ("code = 7", [1]),
    ("code > 7", [2, 3]),
    ("user = 'u002'", [2]),
    ("n = 3 or n = 1 and kind = 'b'", [2]),
    ("(n = 3 or n = 1) and kind = 'a'", [0]),
]

numbers = st.floats(allow_nan=False, allow_infinity=False)
percentiles = st.builds(Percentile, st.floats(0, 100))
constants = numbers | st.text() | st.booleans()
columns = st.builds(Column, st.text() | st.sampled_from(["loss_mean", "and", "count", "p95", "None"]))
terms = st.one_of(
    columns,
    st.sampled_from([Signal("count"), Signal("loss_var"), Signal("loss_var", (5.0,))]),
    st.builds(Signal, st.just("sum"), st.tuples(columns)),
    st.builds(Signal, st.just("loss_swings"), st.tuples(numbers, percentiles)),
)


def conditions(term, *others):
    simple = st.one_of(
        st.builds(
            Comparison, term, st.sampled_from(["<", "<=", ">", ">=", "=", "!="]), constants | percentiles
        ),
        st.builds(
            Comparison, term, st.sampled_from(["in", "not in"]), st.lists(constants, min_size=1).map(tuple)
        ),
        st.builds(Comparison, term, st.sampled_from(["is null", "is not null"])),
        *others,
    )
    return st.recursive(
        simple, lambda inner: st.builds(join, st.sampled_from(["and", "or"]), inner, inner), max_leaves=5
    )


@given(conditions(terms, st.builds(OverEvents, st.sampled_from(["any", "none"]), conditions(columns))))
def test_printing_then_parsing_gives_the_same_condition(condition):
    assert parse_condition(str(condition)) == condition


@given(
    st.text()
    | st.lists(st.sampled_from([*"()[],'\"<=-.5", " and ", "any", "sum", "x", " in ", "p9"])).map("".join)
)
def test_any_text_is_parsed_or_refused(text):
    try:
        condition = parse_condition(text)
    except InputError as error:
        assert repr(text[:200]) in str(error)
    else:
        assert parse_condition(str(condition)) == condition


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_matching_and_its_complement(text, expected):
    matcher = matcher_of(LOG)
    assert matching(matcher, text) == expected
    assert matching(matcher, str(matcher.complement(parse_condition(text)))) == sorted(
        {0, 1, 2, 3} - set(expected)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a column or a signal"),
        ("n >=", "but it ends"),
        ("n => 4", "found '>'"),
        ("kind = a", "single quotes"),
        ("kind = text", "found 'text'"),
        ("n > 2 * n", "arithmetic goes on the left"),
        ("n contains '1'", "holds numbers"),
        ("n < '2015-01-01'", "holds no dates"),
        ("n > 1 n < 3", "'and', 'or' or the end"),
        ("n > p101", "between p0 and p100"),
        ("n > 1e999", "expected a number"),
        ("loss_exceed(3) > 1", "Did you mean 'loss_exceeds'"),
        ("los_mean > 1", "Did you mean 'loss_mean'"),
        ("loss_swings(1) > 1", r"loss_swings\(level, level\)"),
        ("loss_var(0.5) > 1", "whole number"),
        ("any(sum(n) > 1)", "single events"),
        ("__import__('os').system('x') > 1", "no signal '__import__'"),
        ("(" * 500 + "n > 1", "nest more than"),
        ("kind > 3", "holds text such as 'a'"),
        ("n < 'high'", "holds no words"),
        ("sum(kind) > 1", "need numbers"),
    ],
)
def test_a_bad_condition_names_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        matching(matcher_of(LOG), text)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("-n - -1e3", 996),
        ("n-1e-1*(2+8)", 3),
        ("1_000 / 0x10 + .5", 63),
        ("'a-b' * \"a-b\" / 'it\\'s'", 3),
        ("größe + मूल्य  # a comment", 3),
        ("+".join(["n"] * 200), 800),
    ],
)
def test_a_formula_spells_numbers_and_names_as_python_does(formula, expected):
    columns = {"n": [4], "a-b": [3], "it's": [3], "größe": [1], "मूल्य": [2]}
    log = log_of(one_pair_a_row(**columns), derive=[f"x = {formula}"])
    assert log.rows.columns["x"].values.tolist() == [expected]


@pytest.mark.parametrize(
    "formula", ["", "+n", "n ** 2", "n % 2", "abs(n)", "(n", "n n", "'n", "1e999", "n.x"]
)
def test_a_formula_is_only_arithmetic(formula):
    with pytest.raises(InputError, match="Cannot read --derive"):
        log_of(LOG, derive=[f"x = {formula}"])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Book-Rating": [1, 4, 4, 5]}, '"Book-Rating" >= 4'),
        ({"event_type": ["view", "cart", "purchase", "view"]}, "any(event_type = 'purchase')"),
        ({"dwell_ms": [0, 0, 0, 1234]}, "dwell_ms >= 1234"),
        ({"purchased": [True, False, False, False]}, "any(purchased = true)"),
        ({"price": [1, 2, 3, 4]}, "None"),
    ],
)
def test_suggested_targets(columns, expected):
    assert str(suggest_target(matcher_of(one_pair_a_row(**columns)))) == expected
