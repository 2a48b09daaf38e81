import pytest

from ruleagent.verdict.decision import Margin, decide, sentence


@pytest.mark.parametrize(
    ("plain", "shuffled", "verdict", "words"),
    [
        ((0.01, 0.03), (0.01, 0.03), "helped", "helped: test NDCG@20 went from 0.2000 to 0.2200, +10.0%"),
        ((0.01, 0.03), (-0.01, 0.03), "inconclusive", "margin over shuffled weights"),
        ((-0.01, 0.03), (0.01, 0.03), "inconclusive", "could be chance"),
        ((-0.03, -0.01), (0.01, 0.03), "hurt", "hurt"),
    ],
)
def test_verdicts(plain, shuffled, verdict, words):
    margins = {
        name: Margin(sum(ends) / 2, *ends, 0.2) for name, ends in (("plain", plain), ("shuffled", shuffled))
    }
    assert decide(margins, has_rules=True) == verdict
    assert words in sentence(decide(margins, has_rules=True), margins, searched=True)
    assert decide(margins, has_rules=False) == "no_rules"
