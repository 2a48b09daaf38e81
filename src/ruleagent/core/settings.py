"""Everything that a user can set, validated in one place."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ruleagent.core.errors import InputError, first_problem, suggest

if TYPE_CHECKING:
    from ruleagent.core.own_model import OwnModel

SplitKind = Literal["time", "cutoff", "random"]
DateOrder = Literal["dmy", "mdy", "ymd"]
Decimal = Literal["point", "comma"]
Device = Literal["cpu", "cuda"]
EffortLevel = Literal["light", "full"]
MOST_RULES = 1000
# A pair whose weight or confidence is under this is noise.
NOISY_BELOW = 0.5
# As a time column: go without one.
NO_COLUMN = ""
DEFAULT_TABLE, DEFAULT_SIGNALS_TABLE = "events", "ra_loss_signals"
DEFAULT_REVIEW = 30
LEAST_CONTEXT = 2048
# They cannot change a result, so they may differ when a run is resumed.
FREE_TO_CHANGE = {"threads", "llm_timeout", "llm_concurrency"}


class RoleOptions(TypedDict, total=False):
    user_col: str | None
    item_col: str | None
    time_col: str | None


class ReadOptions(RoleOptions, total=False):
    date_order: DateOrder | None
    decimal: Decimal | None


class ApplyOptions(ReadOptions, total=False):
    threads: int | None


class SampleOptions(ReadOptions, total=False):
    keep: str | None
    derive: str | Sequence[str]


class LogOptions(SampleOptions, total=False):
    target: str | None
    ignore: str | Sequence[str]
    split: SplitKind | None
    seed: int


class ModelOptions(LogOptions, total=False):
    model: "str | OwnModel"
    device: Device | None
    preset: Literal["paper"] | None
    effort: EffortLevel | None
    threads: int | None


class TrainOptions(ModelOptions, total=False):
    denoiser: str | None


class CheckOptions(ModelOptions, total=False):
    max_search_pairs: int
    examples: bool


class LlmOptions(TypedDict, total=False):
    llm: str | None
    base_url: str | None
    about: str | None
    review: int | Literal["all"]
    max_llm_calls: int | None
    llm_context: int
    llm_temperature: float | None
    llm_timeout: float
    llm_concurrency: int
    llm_cache: str | os.PathLike[str] | None


class DiscoverOptions(CheckOptions, LlmOptions, total=False):
    reasoner: str | None
    max_actions: int
    max_seconds: float | None
    max_drop: float
    max_rules: int
    eraser_alpha: float


def url_problem(url: str) -> str | None:
    """It never quotes the URL. Settings are saved with the run, so they must hold no secret."""
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not (whole and url.isascii() and url.isprintable() and " " not in url):
        return "write it in full and with no spaces, such as http://127.0.0.1:11434/v1"
    if "@" in parts.netloc or parts.query:
        return "it may hold no password or query; put the key in OPENAI_API_KEY"
    return None


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    target: str | None = None
    keep: str | None = None
    derive: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    user_col: str | None = None
    item_col: str | None = None
    time_col: str | None = None
    date_order: DateOrder | None = None
    decimal: Decimal | None = None
    split: SplitKind | None = None
    seed: int = Field(default=0, ge=0)
    model: str = "mf"
    device: Device | None = None
    preset: Literal["paper"] | None = None
    effort: EffortLevel | None = None
    threads: int | None = Field(default=None, ge=1)
    denoiser: str | None = None
    reasoner: str | None = None
    max_actions: int = Field(default=60, ge=1)
    max_seconds: float | None = Field(default=None, gt=0)
    max_drop: float = Field(default=0.3, ge=0, lt=1)
    max_rules: int = Field(default=8, ge=1, le=MOST_RULES)
    max_search_pairs: int = Field(default=400_000, ge=1000)
    eraser_alpha: float = Field(default=0.01, ge=0, le=1)
    examples: bool = True
    llm: str | None = Field(default=None, min_length=1)
    base_url: str | None = None
    about: str | None = None
    review: Annotated[int, Field(ge=0)] | Literal["all"] = DEFAULT_REVIEW
    max_llm_calls: int | None = Field(default=None, ge=2)
    llm_context: int = Field(default=4096, ge=LEAST_CONTEXT)
    llm_temperature: float | None = Field(default=None, ge=0, le=2)
    llm_timeout: float = Field(default=300, gt=0, le=86_400)
    llm_concurrency: int = Field(default=4, ge=1, le=64)
    llm_cache: Path | None = None

    @field_validator("review", mode="before")
    @classmethod
    def _count_or_all(cls, value: Any) -> Any:
        if value != "all" and not str(value).isdecimal():
            raise ValueError("it is a number of pairs, or 'all'")
        return value

    @field_validator("base_url")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        if url is not None and (problem := url_problem(url)):
            raise ValueError(problem)
        return url

    @model_validator(mode="after")
    def _llm_settings_need_an_llm(self) -> Self:
        for name in sorted(LlmOptions.__optional_keys__) if self.llm is None else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name}: it is for a language model; name one with --llm")
        return self

    @field_validator("derive", "ignore", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value or ()

    @classmethod
    def from_options(cls, options: Mapping[str, object], kind: type) -> "Settings":
        """`kind` is the class above that lists the options on offer."""
        allowed = kind.__annotations__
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
