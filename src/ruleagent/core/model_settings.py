"""The settings of a gradient model. Rule files hold them, so they must load without the models."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from ruleagent.core.settings import Device


class ModelSettings(BaseModel):
    """With a seed, enough to repeat a training exactly."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = "mf"
    dimension: int = Field(default=64, ge=1, le=4096)
    optimiser: Literal["sgd", "adam"] = "sgd"
    # Adam's alone, which takes one or the other. SGD steps after every pair.
    batch_size: int | None = Field(default=None, ge=1)
    steps_per_epoch: int | None = Field(default=None, ge=1)
    learning_rate: float = Field(gt=0)
    regularisation: float = Field(ge=0)
    # XSimGCL's alone: the weight of its contrastive loss.
    contrast: float | None = Field(default=None, ge=0)
    epochs: int = Field(ge=1, le=100_000)
    # Whether it recommends with a running average of its embeddings.
    averaged: bool = True
    # Where PyTorch trains it; None for the kernels. Both take the same steps, so it is not saved.
    device: Device | None = Field(default=None, exclude=True)
