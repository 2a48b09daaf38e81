"""Recommenders that train on weighted pairs."""

from ruleagent.errors import InputError, suggest
from ruleagent.models.base import Model
from ruleagent.models.mf import MatrixFactorisation

_MODELS: dict[str, type[Model]] = {"mf": MatrixFactorisation}


def model_named(name: str) -> type[Model]:
    if name not in _MODELS:
        raise InputError(f"There is no model {name!r}. {suggest(name, _MODELS)}")
    return _MODELS[name]
