"""Discover readable rules for the interactions that mislead a recommender.

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ruleagent._version import __version__

if TYPE_CHECKING:
    from ruleagent.api.handover import Matrix, sample, to_matrix, to_recbole
    from ruleagent.api.inspection import accounts, inspect
    from ruleagent.api.production import apply, export
    from ruleagent.api.runs import check, discover, load, train
    from ruleagent.backtest.verdict import Verdict
    from ruleagent.core.errors import DriftError, DriftWarning, InputError, LlmError, RuleAgentError
    from ruleagent.core.own_model import OwnModel, TrainingData
    from ruleagent.core.progress import Progress
    from ruleagent.logs.shop import Shop, simulate_shop
    from ruleagent.rules.schema import Rule, RuleSet
    from ruleagent.runs.run import Run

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
    "accounts",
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

# Each is imported on first use, so that a command loads only the libraries that it needs.
_HOMES = {
    "api.handover": ("Matrix", "sample", "to_matrix", "to_recbole"),
    "api.inspection": ("accounts", "inspect"),
    "api.production": ("apply", "export"),
    "api.runs": ("check", "discover", "load", "train"),
    "core.errors": ("DriftError", "DriftWarning", "InputError", "LlmError", "RuleAgentError"),
    "core.own_model": ("OwnModel", "TrainingData"),
    "core.progress": ("Progress",),
    "logs.shop": ("Shop", "simulate_shop"),
    "rules.schema": ("Rule", "RuleSet"),
    "runs.run": ("Run",),
    "backtest.verdict": ("Verdict",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ruleagent.{home}"), name)
    raise AttributeError(f"module 'ruleagent' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
