import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import matcher_of, one_pair_a_row
from ruleagent import InputError, RuleSet
from ruleagent.rules.judgement import confidence, fit_from_losses, judge, with_findings
from ruleagent.rules.reasons import reason_texts

TREE = """
format_version: 1
rules:
  - id: "1"
    label: Lukewarm ratings
    when: rating <= 7
    weight: 0.5
    children:
      - {id: "1.1", label: Disliked, when: rating <= 5, weight: 0.1}
      - {id: "1.2", label: Pushed, when: "source in ['ad', 'mail']", weight: 0.3}
  - {id: "2", when: dwell < p40 or dwell is null, weight: 0.2, kind: malicious}
"""
LOG = one_pair_a_row(
    rating=[9, 7, 3, 6, 9, 6], source=["ad", "-", "ad", "ad", "-", "-"], dwell=[9, 9, 5, 9, None, 1.5]
)

# The rules that the paper's appendix reports, in its own hierarchy.
APPENDIX = """
rules:
  - id: "1"
    children:
      - id: "1.1"
        when: loss_last > p95
        weight: 0.5
        children:
          - {id: 1.1.1, when: loss_exceeds(p95) >= 3, weight: 0}
  - id: "2"
    children:
      - id: "2.1"
        children:
          - {id: 2.1.1, when: loss_var(5) > 0.5, weight: 0}
      - id: "2.2"
        children:
          - {id: 2.2.1, when: "loss_swings(0.06, 0.8) >= 4", weight: 0}
  - id: "3"
    children:
      - {id: "3.1", when: loss_vs_user > 1 or loss_vs_user < -0.25, weight: 0}
"""


def test_the_lowest_weight_wins_and_children_need_their_parent():
    matcher = matcher_of(LOG)
    judgement = judge(RuleSet.from_yaml(TREE).upgraded().rules, matcher)
    assert judgement.weights.tolist() == [1, 0.5, 0.1, 0.3, 0.2, 0.2]
    assert reason_texts(judgement, matcher, np.arange(6)).to_pylist() == [
        "No rule applies",
        "Rule 1 Lukewarm ratings: rating is 7 (at most 7)",
        "Rule 1.1 Disliked: rating is 3 (at most 5)",
        "Rule 1.2 Pushed: rating is 6 (at most 7) and source is 'ad' ('ad' or 'mail')",
        "Rule 2: dwell is missing",
        "Rule 2: dwell is 1.5 (in the lowest 40% of the log: the cut is 5)",
    ]


def test_each_rule_of_the_papers_appendix_fires_on_the_right_rows():
    losses = np.full((60, 8), 0.3)
    losses[0] = 2
    losses[1, -1] = 0.9
    losses[2] = [0.3, 0.3, 0.3, 0.1, 2.1, 0.1, 2.1, 0.1]
    losses[3] = [0.01, 0.9, 0.4, 0.01, 0.9, 0.01, 0.3, 0.3]
    losses[4] = 0.01
    # Near misses: variance before the window, and three swings only.
    losses[5, :2] = 2.5
    losses[6, :4] = [0.01, 0.9, 0.01, 0.9]
    matcher = matcher_of({"user": ["u"] * 60, "item": [f"{item:02d}" for item in range(60)]}, losses)
    judgement = judge(RuleSet.from_yaml(APPENDIX).rules, matcher)
    fired = {
        rule.id: np.flatnonzero(mask).tolist()
        for rule, mask in zip(judgement.rules, judgement.fires, strict=True)
    }
    assert fired == {
        "1": [0, 1],
        "1.1": [0, 1],
        "1.1.1": [0],
        "2": [2, 3],
        "2.1": [2],
        "2.1.1": [2],
        "2.2": [3],
        "2.2.1": [3],
        "3": [0, 4],
        "3.1": [0, 4],
    }
    assert judgement.weights[:7].tolist() == [0, 0.5, 0, 0, 0, 1, 1]


@given(st.lists(st.tuples(st.floats(0, 2), st.integers(0, 9)), min_size=1))
def test_confidence_is_low_exactly_where_noise_is_and_otherwise_follows_fit(pairs):
    noise, losses = np.array(pairs, float).T
    scores = confidence(noise, fit_from_losses(losses))
    assert ((scores >= 0) & (scores <= 1)).all()
    assert np.array_equal(scores < 0.5, noise < 0.5)
    for equal in (noise >= 0.5, *(noise == level for level in set(noise))):
        assert np.array_equal(*(np.argsort(order[equal], kind="stable") for order in (scores, -losses)))


def test_a_file_survives_a_round_trip_with_its_findings():
    rules = RuleSet(target="rating >= 8", rules=with_findings(RuleSet.from_yaml(TREE).rules, matcher_of(LOG)))
    assert RuleSet.from_yaml(rules.to_yaml()) == rules
    assert rules.to_yaml().startswith("format_version: 3\n")
    second = rules.rules[0].children[1]
    assert (second.found.share, second.found.percentiles) == (0.333333, {"dwell p40": 5})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: [", "not valid YAML"),
        ("- 1", "not a rule file"),
        ("format_version: 4\nrules: []", "Upgrade ruleagent"),
        ("rules: [{id: a, when: x >, weight: 0}]", r"rules\[0\].when: Cannot read the condition"),
        ("rules: [{id: a, when: x > 1, weight: 2}]", "Add 'format_version: 2'"),
        ("rules: [{id: a, when: x > 1, weight: 0, lable: b}]", "lable: this key is not known"),
        ("rules: [{id: a, when: x > 1}]", "give it a weight or children"),
        ("rules: [{id: a, weight: 0}]", "no condition"),
        ("rules: [{id: a, when: x > 1, when: x < 1, weight: 0}]", "repeated"),
        ("rules: [{id: a, when: x > 1, weight: 0}, {id: a, when: x > 2, weight: 0}]", "2 rules have the id"),
        ("rules: [&a {id: a, when: x > 1, weight: 0}, *a]", "aliases"),
        ("rules: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_malformed_file_names_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        RuleSet.from_yaml(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "rules:\n" + "".join(f"- {{id: r{n}, when: x > 1, weight: 0}}\n" for n in range(1001)),
            "over 1,000 rules",
        ),
        (
            "rules: ["
            + "".join(f"{{id: r{n}, when: x > 1, weight: 0, children: [" for n in range(17))
            + "]}" * 17
            + "]",
            "over 16 deep",
        ),
        ("rules: []\n#" + "x" * 2_000_000, "over 2,000,000 characters"),
    ],
    ids=["count", "depth", "size"],
)
def test_a_rule_file_has_limits(text, message):
    with pytest.raises(InputError, match=message):
        RuleSet.from_yaml(text)
