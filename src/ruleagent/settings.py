"""Everything that a user can set, validated in one place."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ruleagent.errors import InputError, first_problem, suggest

SplitKind = Literal["time", "cutoff", "random"]


class LogOptions(TypedDict, total=False):
    """Keyword arguments of every function that reads a log."""

    target: str | None
    keep: str | None
    derive: str | Sequence[str]
    ignore: str | Sequence[str]
    user_col: str | None
    item_col: str | None
    time_col: str | None
    split: SplitKind | None
    seed: int


class TrainOptions(LogOptions, total=False):
    model: str
    threads: int | None


class DiscoverOptions(TrainOptions, total=False):
    max_actions: int
    max_seconds: float | None
    max_drop: float
    max_rules: int
    eraser_alpha: float


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    target: str | None = None
    keep: str | None = None
    derive: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    user_col: str | None = None
    item_col: str | None = None
    time_col: str | None = None
    split: SplitKind | None = None
    seed: int = Field(default=0, ge=0)
    model: str = "mf"
    threads: int | None = Field(default=None, ge=1)
    max_actions: int = Field(default=60, ge=1)
    max_seconds: float | None = Field(default=None, gt=0)
    max_drop: float = Field(default=0.3, ge=0, lt=1)
    max_rules: int = Field(default=8, ge=1)
    eraser_alpha: float = Field(default=0.01, ge=0, le=1)

    @field_validator("derive", "ignore", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value or ()

    @classmethod
    def from_options(cls, options: Mapping[str, object], allowed: frozenset[str]) -> "Settings":
        for name in options:
            if name not in allowed:
                raise InputError(f"There is no setting {name!r} here. {suggest(name, sorted(allowed))}")
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise InputError(f"Bad setting {first_problem(error)}.") from None

    @property
    def thread_count(self) -> int:
        if self.threads is not None:
            return self.threads
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
