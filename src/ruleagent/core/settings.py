"""Everything that a user can set, validated in one place.

A setting is a field of `Settings`, and a key of the `...Options` of each function that takes it.
Its flag, its help and its key in a `--config` file follow from those.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict, get_args
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from ruleagent.core.errors import InputError, first_problem, suggest

if TYPE_CHECKING:
    from ruleagent.core.own_model import OwnModel

SplitKind = Literal["backtest", "time", "cutoff", "random"]
DateOrder = Literal["dmy", "mdy", "ymd"]
Decimal = Literal["point", "comma"]
TimeUnit = Literal["s", "ms", "us", "ns"]
Side = Literal["items", "users"]
Device = Literal["cpu", "cuda"]
EffortLevel = Literal["light", "full"]
AccountIssue = Literal["speed", "regularity", "ring", "crawler"]
# What the audit can find wrong with a row. A row that has several is named for the first.
Issue = Literal[
    "declared_bot", "placeholder", "odd_item", "duplicate", "reversal", AccountIssue, "incident", "burst"
]
ISSUES: tuple[Issue, ...] = get_args(Issue)
ACCOUNT_ISSUES: tuple[Issue, ...] = get_args(AccountIssue)
DEFAULT_DROPS: tuple[Issue, ...] = ("declared_bot", "placeholder", "duplicate", "reversal")
_DROP_WORDS = {"none": (), "default": DEFAULT_DROPS} | {issue: (issue,) for issue in ISSUES}
_Repeatable = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given or ())
]
# The limit on the size of any rule set.
MAX_RULES = 1000
# The default of `max_actions`.
DEFAULT_MAX_ACTIONS = 100
# The default of `max_rows_in_memory`.
DEFAULT_MAX_ROWS_IN_MEMORY = 8_000_000
# A pair whose weight or confidence is under this is noise.
NOISY_BELOW = 0.5
# As a time column: go without one.
NO_COLUMN = ""
DEFAULT_TABLE, DEFAULT_SIGNALS_TABLE = "events", "ra_loss_signals"
# The default of `review` under the paper's preset.
PAPER_REVIEW_PAIRS = 30
# The smallest context window of a language model that is accepted, in tokens.
MIN_LLM_CONTEXT = 2048
DAY_IN_SECONDS = 86_400
_HORIZON_UNITS = {"h": DAY_IN_SECONDS // 24, "d": DAY_IN_SECONDS, "w": 7 * DAY_IN_SECONDS}
# They cannot change a result, so they may differ when a run is resumed.
RESULT_NEUTRAL_SETTINGS = {"threads", "llm_timeout", "llm_concurrency"}
# Giving any of these changes the default model from als to mf.
_FOR_GRADIENT_MODELS = ("preset", "device", "denoiser", "eraser_alpha")
# Headings in --help, which flags that are not settings use too.
SIDE_TABLES, MEASURING, _AUDIT = "Side tables", "Measuring", "Audit"


class RoleOptions(TypedDict, total=False):
    """The settings that name a log's user, item and time columns."""

    user_col: str | None
    item_col: str | None
    time_col: str | None
    clock_col: str | None


class ReadOptions(RoleOptions, total=False):
    """The settings of `to_matrix` and `to_recbole`: the columns, and how dates and numbers are written."""

    date_order: DateOrder | None
    decimal: Decimal | None
    time_unit: TimeUnit | None


class JoinOptions(ReadOptions, total=False):
    """The settings of `export`, which also name the ID columns that side tables are joined on."""

    items_id: str | None
    users_id: str | None


class ApplyOptions(JoinOptions, total=False):
    threads: int | None


class SampleOptions(JoinOptions, total=False):
    keep: str | None
    derive: str | Sequence[str]


class LogOptions(SampleOptions, total=False):
    """The settings of `inspect`: how a log is read and split, and what counts as a hit."""

    target: str | None
    title_col: str | None
    ignore: str | Sequence[str]
    split: SplitKind | None
    horizon: str | None
    repeats: bool
    value: str | None
    candidates: str | None
    seed: int


class AccountOptions(SampleOptions, total=False):
    target: str | None
    title_col: str | None
    rating_col: str | None
    ignore: str | Sequence[str]


class AuditOptions(AccountOptions, total=False):
    drop: str | Sequence[str]


class ModelOptions(LogOptions, total=False):
    """The settings that `discover`, `check` and `train` share."""

    rating_col: str | None
    drop: str | Sequence[str]
    drop_accounts: bool
    model: "str | OwnModel"
    device: Device | None
    preset: Literal["paper"] | None
    effort: EffortLevel | None
    threads: int | None


class TrainOptions(ModelOptions, total=False):
    denoiser: str | None


class CheckOptions(ModelOptions, total=False):
    max_search_pairs: int
    max_rows_in_memory: int
    examples: bool


class LlmOptions(TypedDict, total=False):
    llm: str | None
    base_url: str | None
    about: str | None
    show_rows: bool
    review: int | Literal["all"] | None
    max_llm_calls: int | None
    llm_context: int | None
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


def horizon_in_seconds(text: str) -> int:
    """Parses a period such as 12h, 7d or 2w."""
    found = re.fullmatch(r"\s*(\d{1,5}(?:\.\d+)?)\s*(h|hours?|d|days?|w|weeks?)\s*", text.lower())
    if found is None or (seconds := round(float(found[1]) * _HORIZON_UNITS[found[2][0]])) < 1:
        raise ValueError("write a number above 0 and then h, d or w, such as 12h, 7d or 2w")
    return seconds


def url_problem(url: str) -> str | None:
    """Why an endpoint's URL is unusable, or None. It is saved with the run, so it may hold no secret."""
    # The reason never quotes the URL.
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not (whole and url.isascii() and url.isprintable() and " " not in url):
        return "write it in full and with no spaces, such as http://127.0.0.1:11434/v1"
    if "api-version" in parts.query or "/openai/deployments/" in parts.path:
        return (
            "for Azure, write https://RESOURCE.openai.azure.com/openai/v1/ and pass the deployment as --llm"
        )
    if "@" in parts.netloc or parts.query:
        return "it may hold no password or query; put the key in OPENAI_API_KEY"
    return None


def _setting(default: Any, metavar: str | None, text: str, group: str | None = None, **limits: Any) -> Any:
    """A field of `Settings` with its flag's help: `metavar` follows the flag, and `group` heads it."""
    return Field(default, description=text, json_schema_extra={"metavar": metavar, "group": group}, **limits)


_reading, _side, _measuring, _search, _llm = (
    partial(_setting, group=group)
    for group in ("Reading the log", SIDE_TABLES, MEASURING, "Search", "Language model")
)


class Settings(BaseModel):
    """Every setting of a command or function, with its default, its limits and its help."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    target: str | None = _setting(
        None,
        "COND",
        'Which interactions you want more of, such as "rating >= 4". Only these count as hits in '
        "evaluation, but the model still trains on the others.",
    )
    keep: str | None = _reading(
        None,
        "COND",
        'Use only the rows that meet this condition, such as "is_click = 1". The others are skipped in '
        "both training and evaluation. It may test IDs.",
    )
    derive: _Repeatable = _reading(
        (),
        "FORMULA",
        'Add a column, such as "watched = play_ms / duration_ms", with `+ - * /` and brackets. '
        "Division by zero gives null. Repeatable.",
    )
    ignore: _Repeatable = _reading(
        (),
        "COL",
        "Do not use this column in rules, or guess it as the user, item or time. Pass it for a column "
        "that your daily log will lack. Repeatable.",
    )
    user_col: str | None = _reading(None, "COL", "The user column. By default, it is guessed.")
    item_col: str | None = _reading(None, "COL", "The item column. By default, it is guessed.")
    time_col: str | None = _reading(
        None, "COL", "The time column, or '' for none. By default, it is guessed."
    )
    clock_col: str | None = _reading(
        None,
        "COL",
        "The column with the time of day, if the time column has only dates. By default, it is guessed if "
        "the time column is.",
    )
    date_order: DateOrder | None = _reading(None, None, "How to read a date such as 01/02/03.")
    decimal: Decimal | None = _reading(
        None, None, "The decimal mark, for a file in which a number such as 1,234 is ambiguous."
    )
    time_unit: TimeUnit | None = _reading(
        None,
        None,
        "The unit of numeric times. Pass it if they are too small to be Unix times, or to export a typed "
        "query for a column of Unix times.",
    )
    items_id: str | None = _side(None, "COL", "The ID column of the item table. By default, it is guessed.")
    users_id: str | None = _side(None, "COL", "The ID column of the user table. By default, it is guessed.")
    title_col: str | None = _side(None, "COL", "The item table's column of titles, or '' for none.")
    rating_col: str | None = _setting(
        None,
        "COL",
        "The column of ratings, or '' for none. By default, one with a name such as `rating` or `stars`, "
        "or in a file with no header, one with at most 11 values.",
        _AUDIT,
    )
    drop: _Repeatable = _setting(
        (),
        "KINDS",
        "The kinds of fault to drop, such as duplicate,odd_item. Pass none to drop nothing. The word "
        f"default stands for {', '.join(DEFAULT_DROPS)}, which discover drops unless you "
        "say otherwise.",
        _AUDIT,
    )
    drop_accounts: bool = _setting(
        False, None, f"Also drop the accounts that are flagged for {', '.join(ACCOUNT_ISSUES)}.", _AUDIT
    )
    split: SplitKind | None = _measuring(
        None,
        None,
        "How data is held out for evaluation. The default is backtest, which trains up to a date and "
        "scores what happened next, or random if the log has no times.",
    )
    horizon: str | None = _measuring(
        None,
        "PERIOD",
        "How long a model serves before you retrain it, such as 12h, 7d or 2w. By default, the shortest "
        "round period that scores enough users.",
    )
    repeats: bool = _measuring(
        False, None, "Items that a user already has may be recommended again, and count as hits."
    )
    value: str | None = _measuring(
        None,
        "EXPR",
        'Count each hit in proportion to this amount, such as "quantity * price". It is summed over the '
        "user's rows with the item.",
    )
    candidates: str | None = _measuring(
        None,
        "COND",
        "Recommend only the items that meet this condition at the time of training, such as "
        '"item_age_days <= 7".',
    )
    seed: int = _setting(0, "N", "Seeds the split and all training.", ge=0)
    model: str = _measuring(
        None,
        "NAME",
        "The recommender: als, mf, gmf, lightgcn, xsimgcl, ease, or auto for the best on validation. "
        "The default is als, or mf if another flag needs a model that is trained by gradient descent.",
    )
    device: Device | None = _measuring(
        None, None, "Train with PyTorch on this device. On a CPU, it is quicker to leave this out."
    )
    preset: Literal["paper"] | None = _setting(
        None,
        None,
        "Follow the RuleAgent paper: rules read training losses and remove pairs, the split is random, "
        "and the hyperparameters are the paper's.",
    )
    effort: EffortLevel | None = _measuring(
        None,
        None,
        "How much tuning and training to do. The default is full, or the quicker light on a large log.",
    )
    threads: int | None = _setting(
        None, "N", "Cores to use; all by default. Results do not depend on it.", ge=1
    )
    denoiser: str | None = _setting(
        None,
        "NAME",
        "Train with another published denoising method in place of rules: tce, deca, bod, dcf or pld.",
    )
    reasoner: str | None = _search(None, "NAME", "What proposes rules: builtin, or llm with --llm.")
    max_actions: int = _search(
        DEFAULT_MAX_ACTIONS,
        "N",
        "The most steps that the search may take. Trying a round of changes takes about four.",
        ge=1,
    )
    max_seconds: float | None = _search(
        None,
        "S",
        "Stop the search after this many seconds. The same seed may then give different rules.",
        gt=0,
    )
    max_drop: float = _search(0.3, "SHARE", "The largest share of pairs that may get weight 0.", ge=0, lt=1)
    max_rules: int = _search(
        8,
        "N",
        "The most rules that a run may keep, including children. The built-in search never writes more "
        "than 8.",
        ge=1,
        le=MAX_RULES,
    )
    max_search_pairs: int = _search(
        2_100_000,
        "N",
        "If the log has more user-item pairs than this, search on a sample of its users.",
        ge=1000,
    )
    max_rows_in_memory: int = _search(
        DEFAULT_MAX_ROWS_IN_MEMORY,
        "N",
        "If the log's files have more rows than this, keep them on disk, in TMPDIR.",
        ge=2000,
    )
    eraser_alpha: float = _search(
        0.01,
        "A",
        "The strength of LossEraser, the paper's method for making a model unlearn removed pairs.",
        ge=0,
        le=1,
    )
    examples: bool = _setting(True, None, "Whether the report shows IDs and rows of the log.")
    llm: str | None = _llm(
        None,
        "NAME",
        "Let this language model add to the rules. Its key is read from OPENAI_API_KEY.",
        min_length=1,
    )
    base_url: str | None = _llm(None, "URL", "Any OpenAI-compatible endpoint. OpenAI's by default.")
    about: str | None = _llm(None, "TEXT", "What you know about the log, for the model to read.")
    show_rows: bool = _llm(False, None, "Let the model query rows, with items' IDs, titles and other text.")
    review: Annotated[int, Field(ge=0)] | Literal["all"] | None = _llm(
        None,
        "N|all",
        "How many user-item pairs the language model judges one by one, each time that the search looks "
        "for noise. The default is 30 with --preset, and otherwise 0.",
    )
    max_llm_calls: int | None = _llm(
        None,
        "N",
        "End the search after this many calls. The default is 60, or more with a large --review.",
        ge=2,
    )
    llm_context: int | None = _llm(
        None,
        "TOKENS",
        "The most tokens for a prompt together with its reply. The default is 32768 at an https URL, and "
        "otherwise 4096.",
        ge=MIN_LLM_CONTEXT,
    )
    llm_temperature: float | None = _llm(
        None, "T", "The sampling temperature. By default, the endpoint chooses it.", ge=0, le=2
    )
    llm_timeout: float = _llm(300, "S", "Seconds to wait for one reply.", gt=0, le=86_400)
    llm_concurrency: int = _llm(
        4, "N", "How many requests for --review are sent at the same time.", ge=1, le=64
    )
    llm_cache: Path | None = _llm(None, "DIR", "Where replies are cached. By default, your cache folder.")

    @model_validator(mode="before")
    @classmethod
    def _default_model(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Unless a model is named, chooses als, or mf if another setting needs gradient training."""
        if given.get("model") is not None:
            return given
        defaults = {name: cls.model_fields[name].default for name in _FOR_GRADIENT_MODELS}
        needs_gradients = any(given.get(name, default) != default for name, default in defaults.items())
        return {**given, "model": "mf" if needs_gradients else "als"}

    @field_validator("review", mode="before")
    @classmethod
    def _check_review(cls, value: Any) -> Any:
        """Refuses a `--review` that is neither a number of pairs for the model to review, nor `all`."""
        if value not in ("all", None) and not str(value).isdecimal():
            raise ValueError("it is a number of pairs, or 'all'")
        return value

    @field_validator("drop", mode="before")
    @classmethod
    def _check_drop(cls, given: Any) -> tuple[str, ...]:
        """Parts the words of `--drop` at commas and spaces, and refuses any that is no kind of issue."""
        if not given:
            return () if given is None else ("none",)
        text = (
            ",".join(map(str, given))
            if isinstance(given, Collection) and not isinstance(given, str)
            else str(given)
        )
        words = tuple(re.findall(r"[^,\s]+", text.lower().replace("-", "_")))
        for word in (word for word in words if word not in _DROP_WORDS):
            raise ValueError(f"there is no kind {word!r}; choose from {', '.join(_DROP_WORDS)}")
        if "none" in words and len(set(words)) > 1:
            raise ValueError("none goes alone")
        return words

    @field_validator("horizon")
    @classmethod
    def _check_horizon(cls, text: str | None) -> str | None:
        """Refuses a `--horizon` that is no period, such as `7d`."""
        if text is not None:
            horizon_in_seconds(text)
        return text

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str | None) -> str | None:
        """Refuses a `--base-url` that cannot be the address of a language model's endpoint."""
        if url is not None and (problem := url_problem(url)):
            raise ValueError(problem)
        return url

    @model_validator(mode="after")
    def _refuse_llm_settings_without_llm(self) -> Self:
        for name in sorted(LlmOptions.__optional_keys__) if self.llm is None else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name}: it is for a language model; name one with --llm")
        return self

    @classmethod
    def from_options(cls, options: Mapping[str, object], kind: type) -> "Settings":
        """Validates a caller's keyword options, which must be keys of the `...Options` class `kind`."""
        allowed = kind.__annotations__
        for name in options:
            if name not in allowed:
                raise InputError(f"There is no setting {name!r} here. {suggest(name, sorted(allowed))}")
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise InputError(f"Bad setting {first_problem(error)}.") from None

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        """A copy in which each unset setting takes its value from `defaults`."""
        return self.model_copy(update={key: getattr(self, key) or value for key, value in defaults.items()})

    def issues_to_drop(self, by_default: Sequence[Issue] = ()) -> set[Issue]:
        """The issues that `--drop` names, or else the default ones, and those of `--drop-accounts`."""
        named = {issue for word in self.drop for issue in _DROP_WORDS[word]} if self.drop else set(by_default)
        return named | set(ACCOUNT_ISSUES if self.drop_accounts else ())

    @property
    def thread_count(self) -> int:
        if self.threads is not None:
            return self.threads
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SideColumns(BaseModel):
    """How a side table was read, as under `side_tables` in a rule file."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    id: str | None = None
    # As rules name them.
    columns: tuple[str, ...]
    date_order: DateOrder | None = None
    decimal: Decimal | None = None

    def fill_formats(self, settings: Settings) -> Settings:
        """`settings`, with this table's date order and decimal mark wherever the user gave none."""
        return settings.with_defaults(self.model_dump(include={"date_order", "decimal"}))


class ModelSettings(BaseModel):
    """A gradient model, as under `reference` in a rule file. With a seed, enough to repeat its training."""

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
