"""The denoisers that RuleAgent is compared with. They act during training, and write no rules."""

import pkgutil
from dataclasses import replace
from typing import Any

from ruleagent.core.errors import InputError, install_hint, suggest
from ruleagent.core.settings import ModelSettings
from ruleagent.models import GRADIENT_MODELS
from ruleagent.models.base import Denoiser, TuningSpace

# Each is imported when it is asked for, as some need PyTorch.
DENOISERS = {
    "tce": "tce:TruncatedLoss",
    "deca": "deca:CrossModelAgreement",
    "bod": "bod:BiLevel",
    "dcf": "dcf:DoubleCorrection",
    "pld": "pld:PersonalLosses",
}


class DenoisedSettings(ModelSettings):
    """A gradient model's settings, with the name of the denoiser that it trains under."""

    denoiser: str
    # The value of its main setting.
    strength: float


def denoiser_named(name: str) -> type[Denoiser]:
    """Imports the denoiser that `--denoiser` names, or says what to install for it."""
    if name not in DENOISERS:
        raise InputError(f"There is no denoiser {name!r}. {suggest(name, DENOISERS)}")
    try:
        found: type[Denoiser] = pkgutil.resolve_name(f"{__name__}.{DENOISERS[name]}")
    except ModuleNotFoundError as error:
        raise InputError(install_hint(error.name or "torch", name) or str(error)) from None
    return found


def describe_effect(name: str, epochs: int) -> str:
    """A note on what the denoiser did to a model that trained for so many epochs."""
    if epochs <= denoiser_named(name).warm_up:
        return f"{name} never acted: validation was best at epoch {epochs}, within its plain warm-up."
    return f"{name} acts within training: it shapes the model, and every row keeps weight 1."


def denoised_space(space: TuningSpace[Any], name: str) -> TuningSpace[Any]:
    """The tuning space for training under a denoiser: it has one more axis, the denoiser's strength."""
    denoiser = denoiser_named(name)
    if denoiser.own_objective and space.start.optimiser != "adam":
        space, _ = GRADIENT_MODELS[space.start.model]["adam"]
    start = DenoisedSettings(**space.start.model_dump(), denoiser=name, strength=denoiser.strengths[2])
    return replace(space, start=start, choices=space.choices | {"strength": denoiser.strengths})
