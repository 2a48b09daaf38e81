import pytest

from ruleagent.backtest.verdict import (
    EARNS,
    HARMS,
    IDLE,
    UNCLEAR,
    Margin,
    Verdict,
    Worth,
    reconcile_standings,
    rule_standings,
)


def worth(low, high, z=5.0):
    return Worth(0.1, z, (low + high) / 2, z, Margin((low + high) / 2, low, high, 0.2))


def test_a_rule_is_judged_by_the_interval_that_stands_beside_it():
    found = {
        "a": worth(0.01, 0.03, z=1),
        "b": worth(-0.01, 0.03),
        "c": worth(-0.03, -0.01),
        "d": worth(0, 0, z=0),
    }
    assert list(rule_standings(found, "abc", None).values()) == [EARNS, UNCLEAR, HARMS, IDLE]


@pytest.mark.parametrize(
    ("verdict", "expected"), [(Verdict.HELPED, EARNS), (Verdict.INCONCLUSIVE, UNCLEAR), (Verdict.HURT, HARMS)]
)
def test_a_lone_rule_stands_as_the_verdict_does(verdict, expected):
    assert rule_standings({"a": worth(0.01, 0.03)}, "a", verdict) == {"a": expected}


@pytest.mark.parametrize(
    ("verdict", "words", "expected"),
    [
        ("helped", [EARNS, EARNS], "Together the rules help."),
        ("helped", [UNCLEAR, UNCLEAR], "because others cover for it"),
        ("helped", [EARNS, HARMS, HARMS], "would help more without rules b and c."),
        ("inconclusive", [EARNS, HARMS], "offsets the gain from rule a. Check them again without rule b."),
        ("hurt", [UNCLEAR, HARMS], "Together the rules hurt. Check them again without rule b."),
        ("inconclusive", [EARNS, UNCLEAR], "no clear gain, though there is one from rule a."),
    ],
)
def test_lines_that_seem_to_quarrel_with_the_verdict_are_explained(verdict, words, expected):
    assert expected in reconcile_standings(verdict, dict(zip("abc", words, strict=False)))
