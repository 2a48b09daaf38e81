"""The planning module: which actions have something to do, and the built-in choice among them."""

from ruleagent.agent.memory import Action, Memory, Plan, View


def open_actions(memory: Memory, reviewing: bool = False) -> list[Action]:
    """The actions that could change something now. A reasoner that is `reviewing` can always score more."""
    rules = memory.rules
    if rules.pending_effects:
        return [Action.EVALUATION]
    actions = [Action.TRAINING] if rules.pending else []
    are_reviews = [bool(proposal.reviews) for proposal in rules.pending]
    if not rules.exhausted and all(are_reviews):
        actions.append(Action.RULE_REFLECTION)
    # The two reflections take turns, or a model that favours reviews would never get to the rules.
    both = (Action.RULE_REFLECTION, Action.CONFIDENCE_REFLECTION)
    latest = [step.action for step in memory.actions.steps if step.action in both][-1:]
    may_review = reviewing and latest != [Action.CONFIDENCE_REFLECTION] and not any(are_reviews)
    current = (rules.in_force, *(proposal.rules for proposal in rules.pending))
    if may_review or memory.confidence.scored_under not in current:
        actions.append(Action.CONFIDENCE_REFLECTION)
    return actions


def plan_by_priority(memory: Memory) -> Plan | None:
    """Multi-path planning by fixed priorities: three views, then a decision. None if nothing is left."""
    if not (options := open_actions(memory)):
        return None
    rules, last, work = memory.rules, memory.actions.steps[-1], options[0]
    waiting = {
        Action.EVALUATION: f"{len(rules.pending)} trained proposal(s) await the gate.",
        Action.TRAINING: f"{len(rules.pending)} proposal(s) have not been tried.",
        Action.RULE_REFLECTION: f"No proposal is open, after {len(rules.trials)} trial(s).",
        Action.CONFIDENCE_REFLECTION: "No change to the rules is left to try.",
    }
    rounds = f"{memory.actions.rounds_without_change} round(s) in a row have kept nothing"
    from_rules = View(work, waiting[work])
    from_history = View(work, f"After the {last.action.replace('_', ' ')}, {rounds}.")
    if Action.CONFIDENCE_REFLECTION not in options:
        current = f"The scores are current, with {memory.confidence.noisy_share:.1%} of pairs noisy."
        return Plan(View(work, current), from_rules, from_history, decision=from_rules)
    # The other actions read the scores, so stale ones are computed again first.
    rescore = View(Action.CONFIDENCE_REFLECTION, "The scores come from rules that are no longer in force.")
    if last.outcome.changed:
        from_history = View(Action.CONFIDENCE_REFLECTION, "The last evaluation changed the rules.")
    return Plan(rescore, from_rules, from_history, decision=rescore)
