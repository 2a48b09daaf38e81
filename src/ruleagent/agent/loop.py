"""Plan, act, remember, until a stopping condition is met."""

import time
from collections.abc import Callable

from ruleagent.agent.actions import Actions
from ruleagent.agent.discovery import Discovery, Stop
from ruleagent.agent.memory import Action, Step
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import HaltError, Proposer, Reasoner
from ruleagent.agent.trials.runner import TrialRunner
from ruleagent.core.progress import Reporter
from ruleagent.rules.editing import Tree

PATIENCE = 5


def run_agent(
    profile: Profile,
    reasoner: Reasoner,
    learner: Proposer,
    runner: TrialRunner,
    *,
    start: Tree = (),
    max_actions: int,
    deadline: float,
    reporter: Reporter,
    on_change: Callable[[Tree], None],
) -> Discovery:
    """A change is adopted only once it has held up, so the rules in force are always the best seen."""
    actions = Actions(profile, reasoner, learner, runner, start)
    memory = actions.memory
    steps = memory.actions.steps
    steps.append(Step(0, Action.INITIALISATION, str(profile), None, actions.perform(Action.INITIALISATION)))

    def stop() -> Stop | None:
        if memory.actions.evaluations_without_improvement >= PATIENCE:
            return "no_improvement"
        if len(steps) > max_actions:
            return "action_budget"
        return "time_budget" if time.monotonic() > deadline else None

    def take_step() -> None:
        plan = reasoner.plan(profile, memory)
        action = plan.decision.action
        reporter.tell("doing", f"Action {len(steps)} of at most {max_actions}: {action.replace('_', ' ')}")
        outcome = actions.perform(action)
        steps.append(Step(len(steps), action, plan.decision.reason, plan, outcome, reasoner.take_fallbacks()))
        if outcome.changed:
            on_change(memory.rules.in_force)
            reporter.tell("result", outcome.text)

    try:
        while (stopped_by := stop()) is None:
            take_step()
    except HaltError as halt:
        stopped_by = halt.cause
    return Discovery(
        memory.rules.in_force, memory.rules.reviews, steps, stopped_by, reasoner.name, reasoner.usage()
    )
