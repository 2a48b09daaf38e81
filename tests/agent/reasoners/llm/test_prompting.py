from hypothesis import given
from hypothesis import strategies as st

from ruleagent.agent.reasoners.llm.prompting import Prompt, Section, count_tokens


@given(st.lists(st.text(max_size=200), max_size=30), st.integers(300, 1500))
def test_a_prompt_keeps_to_its_budget(lines, tokens):
    sections = {name: Section(lines, 0.3) for name in ("rules", "steps", "confidence")}
    assert count_tokens(Prompt("planning", {"options": "", "pending": ""}, sections).within(tokens)) <= tokens
