"""Multi-path planning without a language model."""

from collections import Counter

from ruleagent.agent.memory import Action, Memory, Plan, View


def plan(memory: Memory) -> Plan:
    views = {
        "confidence": _from_confidence(memory),
        "rule": _from_rules(memory),
        "action": _from_history(memory),
    }
    if views["confidence"].action is Action.CONFIDENCE_REFLECTION:
        decision = View(
            Action.CONFIDENCE_REFLECTION, "Training reads the scores, so stale ones are mended first."
        )
    else:
        # Of views with equal votes, the latest has seen the most.
        action, votes = Counter(view.action for view in reversed(views.values())).most_common(1)[0]
        reason = next(view.reason for view in reversed(views.values()) if view.action is action)
        decision = View(action, f"{reason} ({votes} of 3 views agree.)")
    return Plan(views["confidence"], views["rule"], views["action"], decision)


def _from_confidence(memory: Memory) -> View:
    confidence, rules = memory.confidence, memory.rules
    if confidence.scored_under not in (rules.in_force, *(proposal.rules for proposal in rules.pending)):
        return View(Action.CONFIDENCE_REFLECTION, "The scores come from rules that are no longer in force.")
    state = f"The scores are current, with {confidence.noisy_share:.1%} of pairs noisy"
    if rules.pending_trained:
        return View(Action.EVALUATION, f"{state}, and have been trained on.")
    if rules.pending:
        return View(Action.TRAINING, f"{state}, and are ready to train on.")
    return View(Action.RULE_REFLECTION, f"{state}; only new rules would change them.")


def _from_rules(memory: Memory) -> View:
    rules = memory.rules
    if rules.pending_trained:
        return View(Action.EVALUATION, f"{len(rules.pending)} trained proposal(s) await a decision.")
    if rules.pending:
        return View(Action.TRAINING, f"{len(rules.pending)} proposal(s) have not been tried.")
    if memory.actions.steps[-1].action is Action.RULE_REFLECTION:
        return View(Action.EVALUATION, "No change to the rules is left to try.")
    return View(Action.RULE_REFLECTION, f"No proposal is open, after {len(rules.trials)} trial(s).")


def _from_history(memory: Memory) -> View:
    last = memory.actions.steps[-1]
    if last.action is Action.EVALUATION:
        if last.outcome.changed:
            return View(Action.CONFIDENCE_REFLECTION, "The last evaluation changed the rules.")
        failures = memory.actions.evaluations_without_improvement
        return View(
            Action.RULE_REFLECTION, f"{failures} evaluation(s) in a row found no gain; look elsewhere."
        )
    if last.action is Action.CONFIDENCE_REFLECTION:
        return View(Action.RULE_REFLECTION, "The scores were just renewed, so the rules can be rethought.")
    if last.action is Action.TRAINING or not memory.rules.pending:
        return View(Action.EVALUATION, f"The last {last.action.replace('_', ' ')} has not been measured.")
    return View(Action.TRAINING, f"The last {last.action.replace('_', ' ')} left changes to try.")
