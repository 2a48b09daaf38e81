"""The arguments of each tool. A model reads these docstrings and descriptions."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ruleagent.core.errors import InputError, first_problem, suggest
from ruleagent.core.settings import DateOrder, Decimal, EffortLevel, Issue, SplitKind, TimeUnit
from ruleagent.rules.schema import Kind

_Expression = Annotated[str, Field(max_length=1000)]
_EXPRESSIONS, _NO_EXPRESSION = ("within", "when", "by"), ("none", "null", "true")
_Share = Annotated[float, Field(ge=0, le=1)]


class Call(BaseModel):
    """The base of a tool's validated arguments."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Drops empty arguments, as some clients fill in every key; and parses lists that come as text."""
        if not isinstance(given, dict):
            return given
        given = dict(given)
        for key, field in cls.model_fields.items():
            if isinstance(given.get(key), str) and "tuple" in str(field.annotation):
                with suppress(ValueError, RecursionError):
                    given[key] = json.loads(given[key])
        blanks = {key for key, value in given.items() if value in (None, "", [])}
        blanks |= {key for key in _EXPRESSIONS if str(given.get(key)).casefold() in _NO_EXPRESSION}
        return {key: value for key, value in given.items() if key not in blanks}


class OpenLog(Call):
    """Start a search on a log of users and items, in place of any that is open.

    The learner finds what it can, which takes from seconds to minutes. Returns what audit and describe do.
    """

    log: str = Field(description="Path of a CSV, Parquet, JSON or xlsx file, or a folder or glob of parts.")
    target: _Expression | None = Field(
        None, description="Which held-out pairs count as good, such as rating >= 4. Ask the user if in doubt."
    )
    out: str | None = Field(None, description="A new folder for the run. It may wait until finish.")
    keep: _Expression | None = Field(None, description="Which rows are interactions at all: is_click = 1.")
    items: str | None = Field(None, description="Path of a table with a row for each item.")
    users: str | None = Field(None, description="Path of a table with a row for each user.")
    rules: str | None = Field(None, description="Path of a rule file to start from.")
    baseline: str | None = Field(None, description="Path of the rules in use today, to compare with.")
    valid: str | None = Field(None, description="Path of ready-made validation rows.")
    test: str | None = Field(None, description="Path of ready-made test rows.")
    ignore: tuple[str, ...] = Field((), description="Columns to keep out of the rules.")
    drop: str | None = Field(None, description="Kinds of finding to drop, such as default,odd_item, or none.")
    drop_accounts: bool = Field(False, description="Drop the accounts that are flagged as bots or rings.")
    user_col: str | None = Field(None, description="This and the following are found where they can be.")
    item_col: str | None = None
    time_col: str | None = None
    no_time: bool = Field(False, description="Treat the log as one without times.")
    items_id: str | None = None
    users_id: str | None = None
    title_col: str | None = None
    date_order: DateOrder | None = None
    decimal: Decimal | None = None
    time_unit: TimeUnit | None = None
    split: SplitKind | None = None
    horizon: str | None = Field(None, description="How long a model serves before retraining, such as 7d.")
    repeats: bool | None = Field(None, description="Whether items that a user already has count as hits.")
    value: _Expression | None = Field(None, description="What a hit counts for: quantity * price.")
    candidates: _Expression | None = Field(None, description="The items to rank: item_age_days <= 7.")
    model: str | None = Field(None, description="als by default; or mf, gmf, lightgcn, xsimgcl, ease, auto.")
    effort: EffortLevel | None = None
    max_rules: int | None = Field(None, description="8 by default.")
    seed: int | None = None


class Audit(Call):
    """What is wrong with the log: duplicates, returns, odd items, bots. Also the items that weigh most."""


class Query(Call):
    """One DuckDB SELECT on the table log, of the training rows. It gives up to 1,000 rows."""

    sql: str = Field(max_length=10_000)


class Pair(Call):
    """The events of one user with one item, and the reason for their weight."""

    user: int = Field(description="Its user_number.", ge=0, lt=2**31)
    item: str


class Describe(Call):
    """The columns, signals, weight rules in force, their score, hints and trials so far."""


class Profile(Call):
    """Training pairs by the value of an expression. A high z speaks for lowering them."""

    expression: _Expression = Field(description="A column, a signal, arithmetic on them, or a condition.")
    within: _Expression | None = Field(None, description="A condition, to look at some pairs only.")


class Change(Call):
    """One rule that `try_rules` is to add or, given its id, to change."""

    when: _Expression | None = Field(
        default=None, description="The pairs to lower. A threshold of ? is learned."
    )
    by: _Expression | None = Field(default=None, description="A number to learn a curve on.")
    weight: _Share | None = Field(default=None, description="Omit it, and it is learned.")
    curve: Annotated[tuple[tuple[float, _Share], ...], Field(max_length=20)] | None = Field(
        default=None, description="[value, factor] points. Omit it, and it is learned."
    )
    kind: Kind | None = None
    label: str | None = Field(default=None, description="What the rule does, in plain words.")
    why: str | None = None
    id: str | None = Field(default=None, description="Only to change a rule in force: its id.")
    parent: str | None = Field(
        default=None, description="Seldom needed: a rule's id, or a heading, to go under."
    )


class Drop(Call):
    """One drop rule that `try_rules` is to add."""

    when: Annotated[str, Field(max_length=10_000)] | None = Field(default=None, description="On single rows.")
    issue: Issue | None = Field(
        default=None, description="Without when, all that the audit lists of this kind."
    )
    label: str | None = None
    why: str = Field(description="For the log's owner, who reviews the rule.")


class TryRules(Call):
    """Measure weight rules, whose numbers are learned, or else drop rules. Nothing is kept until commit."""

    rules: Annotated[tuple[Change, ...], Field(max_length=8)] = ()
    drop: Annotated[tuple[Drop, ...], Field(max_length=8)] = Field(
        default=(), description="Rows that are no choice."
    )
    retire: tuple[str, ...] = Field(default=(), description="Ids of rules to remove.")


class Wording(Call):
    """A new label, and perhaps a new why, for the rule with this id."""

    id: str
    label: str
    why: str | None = None


class Commit(Call):
    """Keep a trial that passed. Also give rules better labels, which needs no trial."""

    trial: int | None = None
    labels: tuple[Wording, ...] = ()


class AskOwner(Call):
    """Leave the log's owner a question, such as what a code means. It goes into the report, unanswered."""

    question: str


class Finish(Call):
    """End the search. The rules in force are then tested, once."""

    out: str | None = Field(None, description="A new folder for the run, unless open_log named one.")


TOOL_ARGUMENTS: dict[str, type[Call]] = {
    "open_log": OpenLog,
    "audit": Audit,
    "query": Query,
    "pair": Pair,
    "describe": Describe,
    "profile": Profile,
    "try_rules": TryRules,
    "commit": Commit,
    "ask_owner": AskOwner,
    "finish": Finish,
}
_LIST_ENTRIES: dict[str, type[Call]] = {"rules": Change, "drop": Drop, "labels": Wording}


def tool_names(shows_rows: bool) -> list[str]:
    """The tools to offer. Two are of no use unless the owner lets rows be seen."""
    return [name for name in TOOL_ARGUMENTS if shows_rows or name not in ("query", "pair")]


def parse_call(name: str, arguments: object) -> Call:
    """Validates the arguments of the named tool. Its `InputError` tells a model what the tool takes."""
    if name not in TOOL_ARGUMENTS:
        raise InputError(f"There is no tool {name[:80]!r}. {suggest(name[:80], TOOL_ARGUMENTS)}")
    try:
        return TOOL_ARGUMENTS[name].model_validate(arguments or {})
    except ValidationError as error:
        problem, place = first_problem(error)[:300].replace("tuple", "list"), error.errors()[0]["loc"]
        kind = _LIST_ENTRIES.get(str(place[0])) if len(place) > 1 else None
        keys = ", ".join((kind or TOOL_ARGUMENTS[name]).model_fields) or "no arguments"
        raise InputError(f"Bad argument {problem}. {'Each' if kind else name} takes {keys}.") from None


def tool_description(name: str) -> str:
    """The named tool's description for a model, on one line."""
    return " ".join(str(TOOL_ARGUMENTS[name].__doc__).split())


def tool_parameters(name: str, without: Collection[str] = ()) -> dict[str, Any]:
    """The JSON Schema of a tool's arguments as every endpoint takes it: no references, nulls or bounds."""
    whole = TOOL_ARGUMENTS[name].model_json_schema()

    def plain(node: dict[str, Any]) -> dict[str, Any]:
        words = {"description": node["description"]} if "description" in node else {}
        if "anyOf" in node:
            return plain(node["anyOf"][0]) | words
        if "$ref" in node:
            return plain(whole["$defs"][node["$ref"].rpartition("/")[2]])
        result: dict[str, Any] = {key: node[key] for key in ("type", "enum", "required") if key in node}
        if node["type"] == "array":
            result["items"] = plain(node.get("items") or node["prefixItems"][0])
        if node["type"] == "object":
            inner = node["properties"].items()
            return result | {"properties": {key: plain(value) for key, value in inner if key not in without}}
        return result | words

    return plain(whole)
