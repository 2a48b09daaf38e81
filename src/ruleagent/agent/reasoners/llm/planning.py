"""Which actions the model may choose among. Any other would change nothing, and still cost a step."""

from ruleagent.agent.memory import Action, Memory

PURPOSES = {
    Action.RULE_REFLECTION: "rethink the rules, and propose changes",
    Action.TRAINING: "try the waiting proposals by training on them",
    Action.EVALUATION: "keep the best tried proposal, if it pays",
    Action.CONFIDENCE_REFLECTION: "score the pairs again from the rules and the latest losses",
}


def open_actions(memory: Memory) -> list[Action]:
    rules, done = memory.rules, [step.action for step in memory.actions.steps]
    just_reflected = done[-1] is Action.RULE_REFLECTION
    # A reflection that left nothing to try is evaluated too, so that it counts towards stopping.
    if rules.pending_trained or (just_reflected and not rules.pending):
        return [Action.EVALUATION]
    actions = [Action.TRAINING] if rules.pending else []
    if not just_reflected and all(proposal.reviews for proposal in rules.pending):
        actions.append(Action.RULE_REFLECTION)
    # The two reflections take turns, or a model that favours reviews would never get to the rules.
    reflections = [each for each in done if each in (Action.RULE_REFLECTION, Action.CONFIDENCE_REFLECTION)]
    if reflections[-1:] != [Action.CONFIDENCE_REFLECTION] and not any(each.reviews for each in rules.pending):
        actions.append(Action.CONFIDENCE_REFLECTION)
    return actions
