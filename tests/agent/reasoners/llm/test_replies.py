import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruleagent.agent.reasoners.llm.replies import RuleReflection, parse_reply

_JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["rules", "id", "when", "kind"]), inner),
    max_leaves=10,
)
_CHATTER = st.text(st.characters(exclude_characters="{<"))
_RULE = {"id": st.sampled_from(["1", "2.1"]), "when": st.text(max_size=30)}


@given(_CHATTER, st.lists(st.fixed_dictionaries(_RULE), max_size=5), st.text())
def test_rules_come_through_any_chatter_exactly(before, rules, after):
    reply = parse_reply(before + json.dumps({"rules": rules}) + after, RuleReflection)
    assert [rule.model_dump(include=set(_RULE)) for rule in reply.rules] == rules


@given(_CHATTER, st.sampled_from([("", "it holds no JSON object"), ('{"rules": [', "it is not valid JSON")]))
def test_a_reply_with_no_whole_object_is_refused_as_such(chatter, case):
    ending, reason = case
    with pytest.raises(ValueError, match=f"^{reason}$"):
        parse_reply(chatter + ending, RuleReflection)


@given(_JSON)
def test_any_value_for_rules_is_taken_whole_or_refused_at_its_place(rules):
    try:
        reply = parse_reply(json.dumps({"rules": rules}), RuleReflection)
    except ValueError as problem:
        assert re.match(r"rules(\[\d+\](\.(id|when|kind))?)?: \w", str(problem))
    else:
        assert len(reply.rules) == len(rules)
