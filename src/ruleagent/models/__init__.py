"""Recommenders that train on weighted pairs."""

from dataclasses import replace
from typing import Any

from ruleagent.core.errors import InputError, install_hint, suggest
from ruleagent.core.settings import Device, ModelSettings
from ruleagent.models.als import ALS_SPACE
from ruleagent.models.base import ModelMaker, TuningSpace, changed
from ruleagent.models.batched import BATCHED_MF_SPACE, BatchedModel
from ruleagent.models.ease import EASE_SPACE
from ruleagent.models.gmf import GMF_SPACE, GeneralisedFactorisation
from ruleagent.models.lightgcn import LIGHTGCN_SPACE, LightGcn
from ruleagent.models.mf import MF_SPACE, MatrixFactorisation
from ruleagent.models.xsimgcl import XSIMGCL_SPACE, XSimGcl

# For each name, the tuning space and the class under each optimiser. The first is the default.
GRADIENT_MODELS: dict[str, dict[str, tuple[TuningSpace[ModelSettings], ModelMaker]]] = {
    "mf": {"sgd": (MF_SPACE, MatrixFactorisation), "adam": (BATCHED_MF_SPACE, BatchedModel)},
    "gmf": {"adam": (GMF_SPACE, GeneralisedFactorisation)},
    "lightgcn": {"adam": (LIGHTGCN_SPACE, LightGcn)},
    "xsimgcl": {"adam": (XSIMGCL_SPACE, XSimGcl)},
}
REFIT_MODELS: dict[str, TuningSpace[Any]] = {"ease": EASE_SPACE, "als": ALS_SPACE}
MODELS = (*GRADIENT_MODELS, *REFIT_MODELS)
AUTO = "auto"
_PAPER_SETTINGS = {
    "optimiser": "adam",
    "batch_size": 512,
    "learning_rate": 0.001,
    "regularisation": 1e-4,
    "epochs": 360,
    "averaged": False,
}


def tuning_space(name: str, paper: bool = False, device: Device | None = None) -> TuningSpace[Any]:
    """A named model's tuning space. With `paper`, the paper's settings, where only the epochs are tuned."""
    if name not in MODELS:
        raise InputError(f"There is no model {name!r}. {suggest(name, (*MODELS, AUTO))}")
    if name in REFIT_MODELS:
        return REFIT_MODELS[name]
    if device is not None:
        _require_torch_device(device)
    if paper:
        return TuningSpace(ModelSettings.model_validate({"model": name, "device": device, **_PAPER_SETTINGS}))
    optimisers = GRADIENT_MODELS[name]
    space, _ = optimisers["adam"] if device else next(iter(optimisers.values()))
    return replace(space, start=changed(space.start, device=device))


def model_for(settings: ModelSettings) -> ModelMaker:
    """The class that trains a gradient model with these settings, on the kernels or on PyTorch."""
    model, optimiser = settings.model, settings.optimiser
    if model not in GRADIENT_MODELS:
        raise InputError(f"Losses cannot be read from {model!r}. {suggest(model, GRADIENT_MODELS)}")
    if optimiser not in GRADIENT_MODELS[model]:
        raise InputError(f"{model} cannot train with {optimiser}. Set its optimiser to adam.")
    if settings.device is None or optimiser != "adam":
        return GRADIENT_MODELS[model][optimiser][1]
    from ruleagent.models.pytorch import MODULES, TorchModel

    if model not in MODULES:
        raise InputError(f"{model} has no PyTorch module. Leave out --device.")
    return TorchModel


def _require_torch_device(device: Device) -> None:
    if problem := install_hint("torch", "--device"):
        raise InputError(problem)
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device here. Install its CUDA build, or leave out --device.")
