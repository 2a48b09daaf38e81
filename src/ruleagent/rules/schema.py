"""Rules as data, and the rule file."""

import io
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ruleagent.core.errors import InputError, Private, first_problem
from ruleagent.core.settings import (
    MOST_RULES,
    NO_COLUMN,
    DateOrder,
    Decimal,
    ModelSettings,
    Settings,
    Side,
    SideColumns,
    TimeUnit,
)
from ruleagent.logs.formats.column_names import as_spelled
from ruleagent.logs.formats.text import Text
from ruleagent.rules.conditions import Comparison, Condition, signals_in
from ruleagent.rules.curves import FARTHEST, Curve, check_curve
from ruleagent.rules.parser import parse_condition, parse_term, with_names_quoted
from ruleagent.rules.rule_file import OneLine, RuleDumper, RuleLoader, line_of
from ruleagent.rules.signals.behaviour import ITEM_AGES, RECENT_SHARE
from ruleagent.rules.signals.catalogue import FIT, write_term
from ruleagent.rules.signals.terms import Term

Kind = Literal["noisy", "malicious", "stale", "balance"]
# The kinds that doubt a pair is genuine. The others only say how much it should count.
NOISE_KINDS: tuple[Kind, ...] = ("noisy", "malicious")

# As the update of a rule, it leaves the rule without a factor of its own.
NO_FACTOR: Mapping[str, None] = dict.fromkeys(("weight", "by", "curve", "half_life", "floor"))

FORMAT_VERSION = 3
# The bare names that are signals today, and columns in a file of an older format.
_COLUMNS_IN_FORMAT = {1: (FIT.name, *ITEM_AGES), 2: ITEM_AGES}
_KEYS_OF_FORMAT_3 = ("horizon", "repeats", "value", "candidates")
MOST_DEPTH = 16
LARGEST_WEIGHT = 1e12
LARGEST_FILE = 2_000_000
_MOST_BYTES_IN_A_CHARACTER = 4


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Found(_Strict):
    """A rule as it stood on the log of the run that wrote it."""

    share: float = Field(ge=0, le=1)
    # The value that each percentile in the rule's condition had.
    percentiles: dict[str, float] = {}
    # The rule's own factor over all pairs, with 1 where it does not fire. Format 1 lacks it.
    mean_factor: float | None = Field(default=None, ge=0)


class Rule(_Strict):
    """Fires where `when` and the conditions of its ancestors hold.

    It then gives its `weight`, or what its `curve` reads at the value of `by`, or a factor that halves with
    every `half_life` of `by`, down to `floor`. With none of these it only groups.
    """

    id: str = Field(min_length=1)
    kind: Kind = "noisy"
    label: str = ""
    when: str | None = None
    weight: float | None = Field(default=None, ge=0, strict=True)
    by: str | None = None
    curve: Curve | None = None
    half_life: float | None = Field(default=None, gt=0, le=FARTHEST, strict=True)
    floor: float | None = Field(default=None, ge=0, lt=1, strict=True)
    why: str = ""
    found: Found | None = None
    children: tuple["Rule", ...] = ()

    @field_validator("when")
    @classmethod
    def _canonical(cls, text: str | None) -> str | None:
        return None if text is None else str(parse_condition(text))

    @field_validator("by")
    @classmethod
    def _canonical_term(cls, text: str | None) -> str | None:
        return None if text is None else write_term(parse_term(text))

    @field_validator("curve")
    @classmethod
    def _sound(cls, curve: Curve | None) -> Curve | None:
        return None if curve is None else check_curve(curve)

    @field_validator("children")
    @classmethod
    def _of_this_kind(cls, children: tuple["Rule", ...], info: ValidationInfo) -> tuple["Rule", ...]:
        kind = info.data.get("kind", "noisy")
        return children if kind == "noisy" else _inheriting(children, kind)

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        forms = [name for name in ("weight", "curve", "half_life") if getattr(self, name) is not None]
        if len(forms) > 1:
            raise ValueError(f"rule {self.id} has both a {forms[0]} and a {forms[1]}; keep one")
        if self.floor is not None and self.half_life is None:
            raise ValueError(f"rule {self.id} has a floor but no half_life; add one, or remove the floor")
        follows = self.curve is not None or self.half_life is not None
        if follows and self.by is None:
            raise ValueError(f"rule {self.id} has a {forms[0]}, but not what it follows; add 'by'")
        if self.by is not None and not follows:
            raise ValueError(
                f"rule {self.id} has 'by' but no curve; add one, such as [[0, 1], [30, 0.5]], or a half_life"
            )
        if not factors_of(self) and not self.children:
            raise ValueError(f"rule {self.id} has no effect; give it a weight or children, or a curve")
        if self.weight is not None and self.when is None:
            raise ValueError(f"rule {self.id} has a weight but no condition; add 'when'")
        return self


def _inheriting(rules: tuple[Rule, ...], kind: Kind) -> tuple[Rule, ...]:
    return tuple(
        rule
        if "kind" in rule.model_fields_set
        else rule.model_copy(update={"kind": kind, "children": _inheriting(rule.children, kind)})
        for rule in rules
    )


class Reference(ModelSettings):
    """The plain training that loss signals are read from."""

    seed: int = Field(ge=0)


class Columns(_Strict):
    """How the log was read. One day's file may be too little to tell, and a query has no file to look at."""

    user: str
    item: str
    time: str | None = None
    # The time of day, where `time` has only the date.
    clock: str | None = None
    # The columns with a dot in their own name. If they are given, any other such name is a field of a record.
    dotted: tuple[str, ...] | None = None
    date_order: DateOrder | None = None
    decimal: Decimal | None = None
    time_unit: TimeUnit | None = None

    def filling(self, settings: Settings, names: Collection[str]) -> Settings:
        """The settings, with their gaps filled from here, if the log with these columns is of this kind."""
        roles = {"user_col": self.user, "item_col": self.item, "time_col": self.time}
        named = {getattr(settings, role) for role in roles} | set(settings.ignore)
        gaps = {
            role: name
            for role, name in roles.items()
            if getattr(settings, role) is None and name not in named
        }
        names = [*names, *(name for name in gaps.values() if name and as_spelled(name, names) in names)]
        if not all(name in names for role, name in gaps.items() if role != "time_col"):
            return settings
        if self.time not in names:
            gaps.pop("time_col", None)
        if gaps.get("time_col") and self.clock and settings.clock_col is None:
            gaps["clock_col"] = self.clock
        if self.time is None and settings.time_col is None:
            gaps["time_col"] = NO_COLUMN
        return self.with_habits(settings).model_copy(update=gaps)

    def with_habits(self, settings: Settings) -> Settings:
        return settings.filled(self.model_dump(include={"date_order", "decimal", "time_unit"}))


class RuleSet(_Strict):
    """Trees of rules, with what is needed to compute their signals on another log.

    The factors of the top-level rules multiply. Rules of an older `format_version` are converted at once, and
    give the weights that they gave.
    """

    format_version: Literal[1, 2, 3] = 3
    target: str | None = None
    keep: str | None = None
    derive: tuple[str, ...] = ()
    # How the rules were judged. No weight depends on these four.
    horizon: str | None = None
    repeats: bool = False
    value: str | None = None
    candidates: str | None = None
    columns: Columns | None = None
    side_tables: dict[Side, SideColumns] | None = None
    reference: Reference | None = None
    rules: tuple[Rule, ...] = ()

    @model_validator(mode="after")
    def _of_one_format(self) -> Self:
        self._check_count_and_ids()
        if (
            self.format_version < FORMAT_VERSION
            and (oldest := self._oldest_format())[0] > self.format_version
        ):
            raise ValueError(_needs_later_format(oldest[1], oldest[0], self.format_version))
        self.__dict__.update(self.upgraded().__dict__)
        _check_raised_weights(self.rules)
        return self

    def _oldest_format(self) -> tuple[int, str]:
        """That can hold these rules, and what rules out the one before it."""
        keys = (f"there is the key {key}" for key in _KEYS_OF_FORMAT_3 if getattr(self, key))
        for version, novelties in (
            (3, (*map(_new_in_format_3, self.walk()), *keys)),
            (2, map(_new_in_format_2, self.walk())),
        ):
            if novelty := next(filter(None, novelties), None):
                return version, novelty
        return 1, ""

    def _check_count_and_ids(self) -> None:
        # The group that `upgraded` adds must never put a set over a limit.
        spare = self.format_version > 1 and any(map(is_bare_group, self.rules))
        for number, path in enumerate(paths(self.rules), 1):
            if number > MOST_RULES + spare:
                raise ValueError(
                    f"there are over {MOST_RULES:,} rules; merge them, with 'in [...]' for lists"
                )
            if len(path) > MOST_DEPTH + (spare and is_bare_group(path[0])):
                raise ValueError(f"rules are nested over {MOST_DEPTH} deep; join conditions with 'and'")
        for name, times in Counter(rule.id for rule in self.walk()).items():
            if times > 1:
                raise ValueError(f"{times} rules have the id {name!r}; give each its own, in quotes")

    def walk(self) -> Iterator[Rule]:
        """Every rule, each parent before its children."""
        return (path[-1] for path in paths(self.rules))

    def upgraded(self) -> Self:
        """In the newest format, with the same weights. Every `RuleSet` has been through this."""
        if self.format_version == FORMAT_VERSION:
            return self
        rules = _with_columns(self.rules, _COLUMNS_IN_FORMAT[self.format_version])
        partial_trees = sum(any(each not in (0, 1) for each in _factors_within(rule)) for rule in rules)
        if self.format_version == 1 and partial_trees > 1:
            rules = _as_one_tree(rules)
        return self.model_copy(update={"format_version": FORMAT_VERSION, "rules": rules})

    def to_yaml(self) -> str:
        content = self.model_dump(mode="json", exclude_defaults=True, exclude={"rules"})
        if self.reference is not None:
            # In full, so that a later change of defaults cannot change what the file means.
            content["reference"] = self.reference.model_dump(exclude_none=True)
        for table in content.get("side_tables", {}).values():
            table["columns"] = OneLine(table["columns"])
        rules = [self._written(rule, "noisy") for rule in self.rules]
        document = {"format_version": self.format_version, **content, "rules": rules}
        return yaml.dump(document, Dumper=RuleDumper, sort_keys=False, allow_unicode=True, width=110)

    def _written(self, rule: Rule, unless_named: Kind) -> dict[str, Any]:
        own = rule.model_dump(mode="json", exclude_defaults=True, exclude={"kind", "children"})
        own = {"id": rule.id, **({} if rule.kind == unless_named else {"kind": rule.kind}), **own}
        if rule.curve is not None:
            own["curve"] = OneLine([_whole_if_so(each) for each in point] for point in rule.curve)
        if rule.half_life is not None:
            own["half_life"] = _whole_if_so(rule.half_life)
        if rule.children:
            own["children"] = [self._written(child, rule.kind) for child in rule.children]
        return own

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        return cls._parse(text, "The rule text")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(_MOST_BYTES_IN_A_CHARACTER * LARGEST_FILE + 1)
        except OSError as error:
            raise InputError(f"Cannot read the rule file {path} ({error}). Check the path.") from None
        blocks = Text(partial(io.BytesIO, data), str(path)).settled().blocks()
        return cls._parse("".join(block for _, block in blocks), str(path))

    @classmethod
    def _parse(cls, text: str, name: str) -> Self:
        if len(text) > LARGEST_FILE:
            raise InputError(
                f"{name} has over {LARGEST_FILE:,} characters, the limit for rules. Check the path."
            )
        try:
            document = yaml.load(text, RuleLoader)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            # It quotes the file, which may be a log that was passed by mistake.
            problem = Private(" ".join(str(error).replace('in "<unicode string>", ', "at ").split()))
            tabs = " Indent with spaces, not tabs." * ("'\\t'" in problem.text)
            raise InputError(f"{name} is not valid YAML: ", problem, tabs) from None
        if not isinstance(document, dict) or "rules" not in document:
            raise InputError(
                f"{name} is not a rule file. It needs 'format_version: 3' and a list of 'rules'."
            )
        version = document.setdefault("format_version", 1)
        check_format_version(version, FORMAT_VERSION, name)
        if version == 1:
            _name_every_kind(document["rules"])
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            where = " at" if error.errors()[0]["loc"] else ":"
            line = f" (line {line_of(text, error.errors()[0]['loc'])})" * (where == " at")
            raise InputError(f"{name}{line} has a mistake{where} ", Private(first_problem(error))) from None


def _as_one_tree(rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """Under one group, where the lowest weight of all decides, as it does in format 1."""
    taken = {path[-1].id for path in paths(rules)}
    name = next(name for n in count(1) if (name := "all" if n == 1 else f"all{n}") not in taken)
    return (Rule(id=name, label="The lowest weight of these decides", children=rules),)


def _needs_later_format(novelty: str, needed: int, version: int) -> str:
    still_columns = _COLUMNS_IN_FORMAT.get(needed, ())
    names = " or ".join(name for name in _COLUMNS_IN_FORMAT[version] if name not in still_columns)
    multiply = "The factors of top-level rules then multiply, where now the lowest decides, and a bare"
    return (
        f"{novelty}, which needs format {needed}. {'Add' if version == 1 else 'Write'} "
        f"'format_version: {needed}'. {multiply if version == 1 else 'Then a bare'} {names} is the signal, "
        "not a column"
    )


def _new_in_format_3(rule: Rule) -> str | None:
    if rule.half_life is not None:
        return f"rule {rule.id} has a half_life"
    reads_share = any(signal.name == RECENT_SHARE for signal in signals_in(needs_of(rule)))
    return f"rule {rule.id} reads {RECENT_SHARE}" if reads_share else None


def _new_in_format_2(rule: Rule) -> str | None:
    if rule.curve is not None:
        return f"rule {rule.id} has a curve"
    if rule.kind not in NOISE_KINDS:
        return f"rule {rule.id} is of the kind {rule.kind}"
    if (rule.weight or 0) > 1:
        return f"rule {rule.id} has a weight above 1"
    return f"rule {rule.id} has a mean_factor" if rule.found and rule.found.mean_factor is not None else None


def _check_raised_weights(rules: tuple[Rule, ...]) -> None:
    for *above, rule in paths(rules):
        least = min(factors_of(rule), default=0)
        for ancestor in above if least > 1 else ():
            if least > max(factors_of(ancestor), default=least):
                raise ValueError(
                    f"rule {rule.id} can never decide: within a tree the lowest weight does, and that of "
                    f"rule {ancestor.id} is lower. Give the parent the higher weight and the child the "
                    "lower, or make both top-level rules, whose factors multiply"
                )
    if math.prod(max(1, *_factors_within(rule)) for rule in rules) > LARGEST_WEIGHT:
        raise ValueError(f"the factors could multiply to over {LARGEST_WEIGHT:g}; scale them down")


def _factors_within(tree: Rule) -> list[float]:
    return [factor for path in paths((tree,)) for factor in factors_of(path[-1])]


def _with_columns(rules: tuple[Rule, ...], names: Collection[str]) -> tuple[Rule, ...]:
    """With each of these names in quotes, which make it a column."""

    def rewritten(rule: Rule) -> Rule:
        update: dict[str, Any] = {"children": _with_columns(rule.children, names)}
        for key, text in (("when", rule.when), ("by", rule.by)):
            update[key] = text and with_names_quoted(text, names)
        if rule.found is not None:
            values = {with_names_quoted(key, names): value for key, value in rule.found.percentiles.items()}
            update["found"] = rule.found.model_copy(update={"percentiles": values})
        return rule.model_copy(update=update)

    return tuple(map(rewritten, rules))


def _name_every_kind(rules: object) -> None:
    """In format 1, a child does not take its parent's kind."""
    for rule in rules if isinstance(rules, list) else ():
        if isinstance(rule, dict):
            rule.setdefault("kind", "noisy")
            _name_every_kind(rule.get("children"))


# A rule file, or the rules themselves.
Rules = RuleSet | str | os.PathLike[str]


def rule_set_of(rules: Rules) -> RuleSet:
    if not isinstance(rules, RuleSet | str | os.PathLike):
        raise InputError(
            f"A {type(rules).__name__} is not rules. Pass a rule file or a RuleSet first, then the log."
        )
    return rules if isinstance(rules, RuleSet) else RuleSet.read(rules)


def _whole_if_so(number: float) -> float:
    return int(number) if float(number).is_integer() else float(number)


def check_format_version(found: object, newest: int, name: str) -> None:
    if found not in range(1, newest + 1):
        remedy = "Upgrade ruleagent." if isinstance(found, int) and found > newest else "Check the file."
        raise InputError(
            f"{name} has format_version {found!r}, but this release reads 1 to {newest}. {remedy}"
        )


def paths(rules: tuple[Rule, ...], above: tuple[Rule, ...] = ()) -> Iterator[tuple[Rule, ...]]:
    """For each rule, its ancestors and then itself."""
    for rule in rules:
        yield (*above, rule)
        yield from paths(rule.children, (*above, rule))


def condition_of(rule: Rule) -> Condition | None:
    return None if rule.when is None else parse_condition(rule.when)


def term_of(rule: Rule) -> Term | None:
    """What its curve or its decay follows."""
    return None if rule.by is None else parse_term(rule.by)


def factors_of(rule: Rule) -> list[float]:
    """Its weight, the factor at each point of its curve, or the two ends of its decay. A group has none."""
    if rule.half_life is not None:
        return [1.0, rule.floor or 0.0]
    return [factor for _, factor in rule.curve or ()] if rule.weight is None else [rule.weight]


def is_bare_group(rule: Rule) -> bool:
    """It covers what its children cover, not everything."""
    return rule.when is None and rule.by is None


def needs_of(rule: Rule) -> list[Condition]:
    """What it tests. `by` counts as a threshold on its term, as both ask the same of a log."""
    term, condition = term_of(rule), condition_of(rule)
    return list(filter(None, (condition, Comparison(term, ">=", 0.0) if term else None)))


def conditions_in(rules: tuple[Rule, ...]) -> list[Condition]:
    return [condition for path in paths(rules) for condition in needs_of(path[-1])]
