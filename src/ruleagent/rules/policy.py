"""Rules on accounts alone. They are policy, so they need not show a gain."""

from ruleagent.rules.conditions import comparisons
from ruleagent.rules.schema import Rule, conditions_in
from ruleagent.signals.catalogue import needs_accounts


def is_policy(rule: Rule) -> bool:
    tests = (test for condition in conditions_in((rule,)) for test in comparisons(condition))
    return rule.kind == "malicious" and all(needs_accounts(test.term) for test in tests)
