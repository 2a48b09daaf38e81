"""Plan, act, remember, until a stopping condition is met."""

import math
import time
from collections.abc import Callable

from ruleagent.agent.actions import Actions
from ruleagent.agent.memory import Action, Stop
from ruleagent.agent.reasoner import HaltError
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import DEFAULT_MAX_ACTIONS
from ruleagent.rules.editing import Tree

# The search ends after this many rounds of proposals in a row that keep nothing.
PATIENCE = 5


def run_agent(
    actions: Actions,
    *,
    max_actions: int = DEFAULT_MAX_ACTIONS,
    deadline: float = math.inf,
    reporter: Reporter | None = None,
    on_change: Callable[[Tree], None] = lambda _: None,
) -> Stop:
    """Searches for rules, and returns why it stopped. It keeps only what passes the gate."""
    memory, reporter = actions.memory, reporter or Reporter()
    steps, first = memory.actions.steps, len(memory.actions.steps)

    def run() -> Stop:
        while memory.actions.rounds_without_change < PATIENCE:
            if len(steps) - first > max_actions:
                return "action_budget"
            if time.monotonic() > deadline:
                return "time_budget"
            if (plan := actions.reasoner.plan(actions.profile, memory)) is None:
                return "nothing_left"
            action, progress = plan.decision.action, f"Action {len(steps) - first} of at most {max_actions}"
            reporter.tell("doing", f"{progress}: {action.replace('_', ' ')}")
            outcome = actions.perform(action, plan.decision.reason, plan)
            if outcome and outcome.changed:
                on_change(memory.rules.in_force)
                reporter.tell("result", outcome.text)
        return "no_improvement"

    actions.perform(Action.INITIALISATION, str(actions.profile))
    try:
        stopped_by = run()
    except HaltError as halt:
        stopped_by = halt.cause
    # A budget may have ended the search before confidence reflection saw the last change.
    actions.assign_kinds()
    return stopped_by
