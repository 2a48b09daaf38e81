"""Arguments and flags that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ruleagent.cli.config import use_config

_LOG, _MEASURE, _SEARCH, _LLM = "Reading the log", "Measuring", "Search", "Language model"


class SplitChoice(StrEnum):
    time = "time"
    cutoff = "cutoff"
    random = "random"


class DeviceChoice(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class DateOrderChoice(StrEnum):
    dmy = "dmy"
    mdy = "mdy"
    ymd = "ymd"


class DecimalChoice(StrEnum):
    point = "point"
    comma = "comma"


class EffortChoice(StrEnum):
    light = "light"
    full = "full"


class PresetChoice(StrEnum):
    paper = "paper"


Log = Annotated[
    str,
    Argument(metavar="LOG", help="A text table, Parquet, JSON Lines or xlsx, or a folder or glob of parts."),
]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
RuleFile = Annotated[Path, Argument(metavar="RULES", help="A rule file.")]
OverwriteFile = Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")]
Out = Annotated[Path, Option(metavar="DIR", help="The run folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run in that folder.")]
Resume = Annotated[bool, Option("--resume", help="Go on with a run that was stopped.")]
Config = Annotated[
    Path | None,
    Option(
        metavar="FILE", callback=use_config, is_eager=True, help="Take defaults for flags from a TOML file."
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="Cores to use; all by default. Results do not depend on it.")
]
Seed = Annotated[int, Option(metavar="N", help="Seeds the split and all training.")]
Examples = Annotated[
    bool, Option("--examples/--no-examples", help="Whether the report shows IDs and rows of the log.")
]

Target = Annotated[
    str | None, Option(metavar="COND", help='Which held-out pairs count as good, such as "rating >= 4".')
]
Keep = Annotated[
    str | None,
    Option(
        metavar="COND",
        help='Which rows are interactions at all, such as "is_click = 1".',
        rich_help_panel=_LOG,
    ),
]
Derive = Annotated[
    list[str] | None,
    Option(
        metavar="FORMULA",
        help='Add a column, such as "watched = play_ms / duration_ms". Repeatable.',
        rich_help_panel=_LOG,
    ),
]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="COL", help="Keep a column out of the rules. Repeatable.", rich_help_panel=_LOG),
]
UserCol = Annotated[str | None, Option(metavar="COL", help="The user column.", rich_help_panel=_LOG)]
ItemCol = Annotated[str | None, Option(metavar="COL", help="The item column.", rich_help_panel=_LOG)]
TimeCol = Annotated[str | None, Option(metavar="COL", help="The time column.", rich_help_panel=_LOG)]
DateOrder = Annotated[
    DateOrderChoice | None, Option(help="How to read a date such as 01/02/03.", rich_help_panel=_LOG)
]
Decimal = Annotated[
    DecimalChoice | None, Option(help="The decimal mark, where 1,234 could be either.", rich_help_panel=_LOG)
]

Split = Annotated[
    SplitChoice | None,
    Option(
        help="How pairs are held out. By default time, or random if there is no time column.",
        rich_help_panel=_MEASURE,
    ),
]
Valid = Annotated[
    str | None, Option(metavar="FILE", help="Ready-made validation rows.", rich_help_panel=_MEASURE)
]
Test = Annotated[str | None, Option(metavar="FILE", help="Ready-made test rows.", rich_help_panel=_MEASURE)]
Model = Annotated[
    str,
    Option(
        metavar="NAME",
        help="The recommender: mf, gmf, lightgcn, xsimgcl, ease, als, or auto for the best on validation.",
        rich_help_panel=_MEASURE,
    ),
]
Device = Annotated[
    DeviceChoice | None,
    Option(
        help="Train with PyTorch there. On a CPU, the default kernels are quicker.", rich_help_panel=_MEASURE
    ),
]
Preset = Annotated[
    PresetChoice | None,
    Option(help="The paper's set-up: loss signals, removal, a random split and its hyper-parameters."),
]
Effort = Annotated[
    EffortChoice | None,
    Option(
        help="How much training each measurement gets. By default full, or light on a large log.",
        rich_help_panel=_MEASURE,
    ),
]

Reasoner = Annotated[
    str | None,
    Option(metavar="NAME", help="What proposes rules: builtin, or llm with --llm.", rich_help_panel=_SEARCH),
]
MaxActions = Annotated[
    int, Option(metavar="N", help="The agent's budget of actions.", rich_help_panel=_SEARCH)
]
MaxSeconds = Annotated[
    float | None,
    Option(
        metavar="S", help="A time budget for the search. It makes runs unrepeatable.", rich_help_panel=_SEARCH
    ),
]
MaxDrop = Annotated[
    float, Option(metavar="SHARE", help="The most pairs that may get weight 0.", rich_help_panel=_SEARCH)
]
MaxRules = Annotated[
    int, Option(metavar="N", help="The most rules, children included.", rich_help_panel=_SEARCH)
]
MaxSearchPairs = Annotated[
    int,
    Option(metavar="N", help="A larger log is searched on a sample of its users.", rich_help_panel=_SEARCH),
]
EraserAlpha = Annotated[
    float, Option(metavar="A", help="The strength of LossEraser's term.", rich_help_panel=_SEARCH)
]


def _llm_option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_LLM)


Llm = Annotated[
    str | None, _llm_option("NAME", "Let this model drive the agent. Its key is read from OPENAI_API_KEY.")
]
BaseUrl = Annotated[str | None, _llm_option("URL", "Any OpenAI-compatible endpoint. OpenAI's by default.")]
About = Annotated[str | None, _llm_option("TEXT", "What you know about the log, for the model to read.")]
Review = Annotated[str, _llm_option("N|all", "Pairs that the model scores at each confidence reflection.")]
MaxLlmCalls = Annotated[
    int | None, _llm_option("N", "The search ends after this many calls: 60, or more with a large --review.")
]
LlmContext = Annotated[int, _llm_option("TOKENS", "The most that a prompt and its reply take together.")]
LlmTemperature = Annotated[float | None, _llm_option("T", "By default, the endpoint's own.")]
LlmTimeout = Annotated[float, _llm_option("S", "Seconds to wait for one reply.")]
LlmConcurrency = Annotated[int, _llm_option("N", "Review batches that are sent at once.")]
LlmCache = Annotated[
    Path | None, _llm_option("DIR", "Where replies are cached. By default, your cache folder.")
]
