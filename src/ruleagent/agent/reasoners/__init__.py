"""What makes the agent's choices."""

import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager

from ruleagent.agent.reasoner import Reasoner, ReasonerContext
from ruleagent.core.errors import InputError, suggest
from ruleagent.core.settings import Settings

ReasonerFactory = Callable[[ReasonerContext], AbstractContextManager[Reasoner]]

# Each is imported when it is asked for, as a language model's client is slow to load.
REASONERS = {"builtin": "builtin:open_builtin_reasoner", "llm": "llm:open_llm_reasoner"}


def reasoner_factory(settings: Settings) -> ReasonerFactory:
    """Looks up the reasoner that the settings name, and returns the function that opens it."""
    name = settings.reasoner or ("builtin" if settings.llm is None else "llm")
    if name not in REASONERS:
        raise InputError(f"There is no reasoner {name!r}. {suggest(name, REASONERS)}")
    if (name, settings.llm is None) in (("llm", True), ("builtin", False)):
        raise InputError("--reasoner llm and --llm go together. Pass --llm alone, or neither.")
    factory: ReasonerFactory = pkgutil.resolve_name(f"{__name__}.{REASONERS[name]}")
    return factory
