"""Rules as data, and the rule file."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ruleagent.core.errors import InputError, first_problem
from ruleagent.core.settings import MOST_RULES, NO_COLUMN, DateOrder, Decimal, ModelSettings, Settings
from ruleagent.rules.conditions import Condition
from ruleagent.rules.parser import parse_condition

FORMAT_VERSION = 1
MOST_DEPTH = 16
LARGEST_FILE = 2_000_000


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Found(_Strict):
    """A rule as it stood on train and validation when it was discovered."""

    share: float = Field(ge=0, le=1)
    # The value that each percentile in the rule's condition had.
    percentiles: dict[str, float] = {}


class Rule(_Strict):
    """Fires where `when` and the conditions of its ancestors hold. Without a `weight` it only groups."""

    id: str = Field(min_length=1)
    label: str = ""
    when: str | None = None
    weight: float | None = Field(default=None, ge=0, le=1, strict=True)
    kind: Literal["noisy", "malicious"] = "noisy"
    why: str = ""
    found: Found | None = None
    children: tuple["Rule", ...] = ()

    @field_validator("when")
    @classmethod
    def _canonical(cls, text: str | None) -> str | None:
        return None if text is None else str(parse_condition(text))

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.weight is None and not self.children:
            raise ValueError(f"rule {self.id} has no effect; give it a weight or children")
        if self.weight is not None and self.when is None:
            raise ValueError(f"rule {self.id} has a weight but no condition; add 'when'")
        return self


class Reference(ModelSettings):
    """The plain training that loss signals are read from."""

    seed: int = Field(ge=0)


class Columns(_Strict):
    """How the log was read. One day's file may be too little to tell, and a query has no file to look at."""

    user: str
    item: str
    time: str | None = None
    date_order: DateOrder | None = None
    decimal: Decimal | None = None

    def filling(self, settings: Settings, names: Collection[str]) -> Settings:
        """The settings, with their gaps filled from here, if the log with these columns is of this kind."""
        roles = {"user_col": self.user, "item_col": self.item, "time_col": self.time}
        named = {getattr(settings, role) for role in roles} | set(settings.ignore)
        gaps = {
            role: name
            for role, name in roles.items()
            if getattr(settings, role) is None and name not in named
        }
        if not all(name in names for role, name in gaps.items() if role != "time_col"):
            return settings
        if self.time not in names:
            gaps.pop("time_col", None)
        if self.time is None and settings.time_col is None:
            gaps["time_col"] = NO_COLUMN
        habits = {
            "date_order": settings.date_order or self.date_order,
            "decimal": settings.decimal or self.decimal,
        }
        return settings.model_copy(update=gaps | habits)


class RuleSet(_Strict):
    """A tree of rules, with what is needed to compute their signals on another log."""

    target: str | None = None
    keep: str | None = None
    derive: tuple[str, ...] = ()
    columns: Columns | None = None
    reference: Reference | None = None
    rules: tuple[Rule, ...] = ()

    @model_validator(mode="after")
    def _within_limits_and_distinct(self) -> Self:
        for count, path in enumerate(paths(self.rules), 1):
            if count > MOST_RULES:
                raise ValueError(
                    f"there are over {MOST_RULES:,} rules; merge them, with 'in [...]' for lists"
                )
            if len(path) > MOST_DEPTH:
                raise ValueError(f"rules are nested over {MOST_DEPTH} deep; join conditions with 'and'")
        for name, count in Counter(rule.id for rule in self.walk()).items():
            if count > 1:
                raise ValueError(f"{count} rules have the id {name!r}; give each its own, in quotes")
        return self

    def walk(self) -> Iterator[Rule]:
        """Every rule, each parent before its children."""
        return (path[-1] for path in paths(self.rules))

    def to_yaml(self) -> str:
        content = self.model_dump(mode="json", exclude_defaults=True)
        if self.reference is not None:
            # In full, so that a later change of defaults cannot change what the file means.
            content["reference"] = self.reference.model_dump(exclude_none=True)
        document = {"format_version": FORMAT_VERSION, **content, "rules": content.get("rules", [])}
        return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=110)

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        return cls._parse(text, "The rule text")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                return cls._parse(file.read(LARGEST_FILE + 1), str(path))
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read the rule file {path} ({error}). Check the path.") from None

    @classmethod
    def _parse(cls, text: str, name: str) -> Self:
        if len(text) > LARGEST_FILE:
            raise InputError(
                f"{name} has over {LARGEST_FILE:,} characters, the limit for rules. Check the path."
            )
        try:
            document = yaml.load(text, _RuleLoader)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
        if not isinstance(document, dict) or "rules" not in document:
            raise InputError(
                f"{name} is not a rule file. It needs 'format_version: 1' and a list of 'rules'."
            )
        check_format_version(document.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, name)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            raise InputError(f"{name} has a mistake at {first_problem(error)}") from None


# A rule file, or the rules themselves.
Rules = RuleSet | str | os.PathLike[str]


def rule_set_of(rules: Rules) -> RuleSet:
    if not isinstance(rules, RuleSet | str | os.PathLike):
        raise InputError(
            f"A {type(rules).__name__} is not rules. Pass a rule file or a RuleSet first, then the log."
        )
    return rules if isinstance(rules, RuleSet) else RuleSet.read(rules)


class _RuleLoader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few aliases can expand to billions of rules.
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is repeated in the block at line {node.start_mark.line + 1}")
        return mapping


def check_format_version(found: object, known: int, name: str) -> None:
    if found != known:
        remedy = "Upgrade ruleagent." if isinstance(found, int) and found > known else "Check the file."
        raise InputError(f"{name} has format_version {found!r}, but this release reads {known}. {remedy}")


def paths(rules: tuple[Rule, ...], above: tuple[Rule, ...] = ()) -> Iterator[tuple[Rule, ...]]:
    """For each rule, its ancestors and then itself."""
    for rule in rules:
        yield (*above, rule)
        yield from paths(rule.children, (*above, rule))


def condition_of(rule: Rule) -> Condition | None:
    return None if rule.when is None else parse_condition(rule.when)


def conditions_in(rules: tuple[Rule, ...]) -> list[Condition]:
    return [parse_condition(path[-1].when) for path in paths(rules) if path[-1].when is not None]
