"""Recommenders that train on weighted pairs."""

from ruleagent.errors import InputError, suggest
from ruleagent.models.adam import AdamFactorisation
from ruleagent.models.base import Model, ModelSettings, Recipe
from ruleagent.models.mf import MF_RECIPE, MatrixFactorisation

_RECIPES = {"mf": MF_RECIPE}
_MODELS: dict[tuple[str, str], type[Model]] = {
    ("mf", "sgd"): MatrixFactorisation,
    ("mf", "adam"): AdamFactorisation,
}


def recipe_for(name: str, paper: bool = False) -> Recipe:
    """With `paper`, the paper's hyper-parameters: only the number of epochs is left to validation."""
    if name not in _RECIPES:
        raise InputError(f"There is no model {name!r}. {suggest(name, _RECIPES)}")
    if not paper:
        return _RECIPES[name]
    return Recipe(
        ModelSettings(
            model=name, optimiser="adam", batch_size=512, learning_rate=0.001, regularisation=1e-4, epochs=360
        )
    )


def model_for(settings: ModelSettings) -> type[Model]:
    if (settings.model, settings.optimiser) not in _MODELS:
        raise InputError(f"There is no model {settings.model!r}. {suggest(settings.model, _RECIPES)}")
    return _MODELS[settings.model, settings.optimiser]
