from hypothesis import given
from hypothesis import strategies as st

from ruleagent.agent.reasoners.llm.prompting import Prompt, Section, count_tokens, format_result


@given(st.lists(st.text(max_size=200), max_size=30), st.integers(300, 1500))
def test_a_prompt_keeps_to_its_budget(lines, tokens):
    sections = {name: Section(lines, 0.3) for name in ("rules", "steps", "confidence")}
    assert count_tokens(Prompt("planning", {"options": "", "pending": ""}, sections).within(tokens)) <= tokens


@given(st.lists(st.text(max_size=200), max_size=30), st.integers(0, 1500))
def test_a_tools_result_keeps_to_its_budget(lines, tokens):
    assert (
        count_tokens(format_result({"task": " ".join(lines), "lines": lines, "rows": [[1, 2.5]]}, tokens))
        <= tokens
    )


def test_the_longest_list_of_a_result_is_cut_first_and_says_so():
    result = {"long": [f"line {n}" for n in range(100)], "short": [{"id": "1", "weight": 0.5}], "z": -0.0}
    assert format_result(result, 46).splitlines() == [
        *["long:", "line 0", "line 1", "line 2", "(97 more)"],
        *["short:", "id 1 | weight 0.5", "z: 0"],
    ]
