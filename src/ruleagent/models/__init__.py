"""Recommenders that train on weighted pairs."""

from dataclasses import replace

from ruleagent.errors import InputError, suggest
from ruleagent.models.base import Model, ModelSettings, Recipe
from ruleagent.models.batched import BatchedModel
from ruleagent.models.gmf import GMF_RECIPE, GeneralisedFactorisation
from ruleagent.models.lightgcn import LIGHTGCN_RECIPE, LightGcn
from ruleagent.models.mf import MF_RECIPE, MatrixFactorisation
from ruleagent.models.xsimgcl import XSIMGCL_RECIPE, XSimGcl

# For each name, its recipe, and its class under each optimiser.
MODELS: dict[str, tuple[Recipe, dict[str, type[Model]]]] = {
    "mf": (MF_RECIPE, {"sgd": MatrixFactorisation, "adam": BatchedModel}),
    "gmf": (GMF_RECIPE, {"adam": GeneralisedFactorisation}),
    "lightgcn": (LIGHTGCN_RECIPE, {"adam": LightGcn}),
    "xsimgcl": (XSIMGCL_RECIPE, {"adam": XSimGcl}),
}
_PAPER = {
    "optimiser": "adam",
    "batch_size": 512,
    "learning_rate": 0.001,
    "regularisation": 1e-4,
    "epochs": 360,
}


def recipe_for(name: str, pairs: int, paper: bool = False) -> Recipe:
    """With `paper`, the paper's hyper-parameters: only the number of epochs is left to validation."""
    recipe, _ = _entry(name)
    if paper:
        return Recipe(ModelSettings.model_validate({"model": name, **_PAPER}))
    if recipe.steps_per_epoch is None:
        return recipe
    return replace(
        recipe, start=recipe.start.model_copy(update={"batch_size": -(-pairs // recipe.steps_per_epoch)})
    )


def model_for(settings: ModelSettings) -> type[Model]:
    _, classes = _entry(settings.model)
    if settings.optimiser not in classes:
        raise InputError(
            f"{settings.model} cannot train with {settings.optimiser}. Set its optimiser to adam."
        )
    return classes[settings.optimiser]


def _entry(name: str) -> tuple[Recipe, dict[str, type[Model]]]:
    if name not in MODELS:
        raise InputError(f"There is no model {name!r}. {suggest(name, MODELS)}")
    return MODELS[name]
