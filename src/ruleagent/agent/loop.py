"""Plan, act, remember, until a stopping condition is met."""

import math
import time
from collections.abc import Callable

from ruleagent.agent.actions import Actions
from ruleagent.agent.memory import Action, Discovery, Plan, Step, Stop
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import HaltError, Reasoner
from ruleagent.backtest.trials import Trials
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import MAX_ACTIONS
from ruleagent.learning.learner import Learner
from ruleagent.rules.editing import Tree

PATIENCE = 5


def run_agent(
    profile: Profile,
    reasoner: Reasoner,
    learner: Learner,
    trials: Trials,
    *,
    start: Tree = (),
    max_actions: int = MAX_ACTIONS,
    deadline: float = math.inf,
    reporter: Reporter | None = None,
    on_change: Callable[[Tree], None] = lambda _: None,
) -> Discovery:
    """A change is adopted only once it has passed the gate, so the search can stop at any step."""
    actions = Actions(profile, reasoner, learner, trials, start)
    memory, reporter = actions.memory, reporter or Reporter()
    steps = memory.actions.steps

    def act(action: Action, reason: str, plan: Plan | None) -> None:
        if outcome := actions.perform(action):
            steps.append(Step(len(steps), action, reason, plan, outcome, reasoner.take_fallbacks()))
        if outcome and outcome.changed:
            on_change(memory.rules.in_force)
            reporter.tell("result", outcome.text)

    def run() -> Stop:
        while memory.actions.rounds_without_change < PATIENCE:
            if len(steps) > max_actions:
                return "action_budget"
            if time.monotonic() > deadline:
                return "time_budget"
            if (plan := reasoner.plan(profile, memory)) is None:
                return "nothing_left"
            action = plan.decision.action
            reporter.tell(
                "doing", f"Action {len(steps)} of at most {max_actions}: {action.replace('_', ' ')}"
            )
            act(action, plan.decision.reason, plan)
        return "no_improvement"

    act(Action.INITIALISATION, str(profile), None)
    try:
        stopped_by = run()
    except HaltError as halt:
        stopped_by = halt.cause
    # A budget may have ended the search before confidence reflection saw the last change.
    actions.decide_kinds()
    found = trials.in_force
    return Discovery(found.rules, found.reviews, steps, stopped_by, reasoner.name, reasoner.usage())
