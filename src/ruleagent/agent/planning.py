"""The planning module: which actions have something to do, and the built-in choice among them."""

from ruleagent.agent.memory import Action, Memory, Plan, View

PURPOSES = {
    Action.RULE_REFLECTION: "rethink the rules, and propose changes",
    Action.TRAINING: "try the waiting proposals by training on them",
    Action.EVALUATION: "keep the best tried proposal, if it pays",
    Action.CONFIDENCE_REFLECTION: "score the pairs again from the rules and the latest losses",
}


def open_actions(memory: Memory, reviewing: bool = False) -> list[Action]:
    """Any other would change nothing. A reasoner that is `reviewing` pairs can always score some more."""
    rules = memory.rules
    if rules.pending_trained:
        return [Action.EVALUATION]
    actions = [Action.TRAINING] if rules.pending else []
    if not rules.exhausted and all(proposal.reviews for proposal in rules.pending):
        actions.append(Action.RULE_REFLECTION)
    # The two reflections take turns, or a model that favours reviews would never get to the rules.
    both = (Action.RULE_REFLECTION, Action.CONFIDENCE_REFLECTION)
    latest = [step.action for step in memory.actions.steps if step.action in both][-1:]
    may_review = latest != [Action.CONFIDENCE_REFLECTION] and not any(each.reviews for each in rules.pending)
    if _scores_are_stale(memory) or (reviewing and may_review):
        actions.append(Action.CONFIDENCE_REFLECTION)
    return actions


def plan(memory: Memory) -> Plan | None:
    """Multi-path planning: a view from each memory, and then a decision. None if nothing is left to do."""
    if not (options := open_actions(memory)):
        return None
    rules, last, work = memory.rules, memory.actions.steps[-1], options[0]
    waiting = {
        Action.EVALUATION: f"{len(rules.pending)} trained proposal(s) await the gate.",
        Action.TRAINING: f"{len(rules.pending)} proposal(s) have not been tried.",
        Action.RULE_REFLECTION: f"No proposal is open, after {len(rules.trials)} trial(s).",
        Action.CONFIDENCE_REFLECTION: "No change to the rules is left to try.",
    }
    from_rules = View(work, waiting[work])
    if Action.CONFIDENCE_REFLECTION in options:
        from_confidence = View(
            Action.CONFIDENCE_REFLECTION, "The scores come from rules that are no longer in force."
        )
    else:
        from_confidence = View(
            work, f"The scores are current, with {memory.confidence.noisy_share:.1%} of pairs noisy."
        )
    if last.outcome.changed and Action.CONFIDENCE_REFLECTION in options:
        from_history = View(Action.CONFIDENCE_REFLECTION, "The last evaluation changed the rules.")
    else:
        barren = memory.actions.rounds_without_change
        from_history = View(
            work, f"After the {last.action.replace('_', ' ')}, {barren} round(s) in a row have kept nothing."
        )
    # The other actions read the scores, so stale ones are mended first.
    decision = from_confidence if Action.CONFIDENCE_REFLECTION in options else from_rules
    return Plan(from_confidence, from_rules, from_history, decision)


def _scores_are_stale(memory: Memory) -> bool:
    return memory.confidence.scored_under not in (
        memory.rules.in_force,
        *(each.rules for each in memory.rules.pending),
    )
