"""What a search found, and how it ended."""

from dataclasses import dataclass
from typing import Any, Literal

from ruleagent.agent.memory import Step
from ruleagent.rules.editing import Tree
from ruleagent.rules.reviews import Reviews

Halt = Literal["call_budget", "endpoint_failed"]
Stop = (
    Literal["nothing_left", "no_improvement", "action_budget", "time_budget", "model_finished", "model_stuck"]
    | Halt
)


@dataclass(frozen=True)
class ReasonerUsage:
    """What a reasoner spent, for the summary, and every exchange that it had."""

    totals: dict[str, Any] | None = None
    exchanges: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class Discovery:
    rules: Tree
    reviews: Reviews
    steps: list[Step]
    stopped_by: Stop
    reasoner: str
    usage: ReasonerUsage
