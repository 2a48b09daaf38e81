"""Discover readable rules for the interactions that mislead a recommender.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ruleagent._version import __version__

if TYPE_CHECKING:
    from ruleagent.api import check, discover, inspect, load, train
    from ruleagent.data.shop import Shop, simulate_shop
    from ruleagent.errors import DriftError, DriftWarning, InputError, LlmError, RuleAgentError
    from ruleagent.handover import Matrix, sample, to_matrix, to_recbole
    from ruleagent.models.own import OwnModel, TrainingData
    from ruleagent.production import apply, export
    from ruleagent.rules.schema import Rule, RuleSet
    from ruleagent.runs.run import Run
    from ruleagent.runtime import Progress
    from ruleagent.verdict.decision import Verdict

__all__ = [
    "DriftError",
    "DriftWarning",
    "InputError",
    "LlmError",
    "Matrix",
    "OwnModel",
    "Progress",
    "Rule",
    "RuleAgentError",
    "RuleSet",
    "Run",
    "Shop",
    "TrainingData",
    "Verdict",
    "__version__",
    "apply",
    "check",
    "discover",
    "export",
    "inspect",
    "load",
    "sample",
    "simulate_shop",
    "to_matrix",
    "to_recbole",
    "train",
]

# Searched in this order on first use, so that importing the package loads neither Numba nor DuckDB.
_HOMES = (
    "errors",
    "runtime",
    "data.shop",
    "verdict.decision",
    "rules.schema",
    "models.own",
    "api",
    "production",
    "handover",
)


def __getattr__(name: str) -> Any:
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := import_module(f"ruleagent.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'ruleagent' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
