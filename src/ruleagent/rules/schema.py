"""Rules as validated data: a rule, a set of rules, and what can be read off them."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic.functional_validators import AfterValidator, field_validator, model_validator

from ruleagent.core.errors import InputError, Private, first_problem
from ruleagent.core.settings import (
    MAX_RULES,
    NO_COLUMN,
    DateOrder,
    Decimal,
    Issue,
    ModelSettings,
    Settings,
    Side,
    SideColumns,
    TimeUnit,
)
from ruleagent.logs.formats.column_names import match_case
from ruleagent.rules.conditions import (
    Comparison,
    Condition,
    conditions_within,
    is_tighter,
    parts_of,
    terms_in,
)
from ruleagent.rules.curves import LARGEST_CURVE_VALUE, LARGEST_WEIGHT, Curve, check_curve
from ruleagent.rules.parser import parse_condition, parse_row_condition, parse_term
from ruleagent.rules.rule_file import dump_yaml, line_number_of, load_yaml, read_rule_text, upgrade_rules
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Term

Kind = Literal["noisy", "malicious", "weak", "stale", "balance"]
# The kinds that doubt a pair is genuine. The others only say how much it should count.
NOISE_KINDS: tuple[Kind, ...] = ("noisy", "malicious")

# As the update of a rule, it leaves the rule without a factor of its own.
NO_FACTOR: Mapping[str, None] = dict.fromkeys(("weight", "by", "curve", "half_life", "floor"))

_FORMAT_VERSION = 3
# Every walk of a tree of rules recurses.
_MOST_DEPTH = 16
# Each may add steps to a query.
_MOST_DROP_RULES = 50
# Conditions and terms are stored as the parser writes them back, so that equal rules have equal text.
_ConditionText = Annotated[str, AfterValidator(lambda text: str(parse_condition(text)))]
_TermText = Annotated[str, AfterValidator(lambda text: write_term(parse_term(text)))]


class _StrictModel(BaseModel):
    """An immutable pydantic model that refuses unknown keys, infinity and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Found(_StrictModel):
    """A rule's statistics on the log of the run that wrote it."""

    # The share of the pairs where it fires.
    share: float = Field(ge=0, le=1)
    # The value that each percentile in the rule's condition had.
    percentiles: dict[str, float] = {}
    # The rule's own factor over all pairs, with 1 where it does not fire. Format 1 lacks it.
    mean_factor: float | None = Field(default=None, ge=0)


class Rule(_StrictModel):
    """Fires where `when` and the conditions of its ancestors hold.

    It then gives its `weight`, or what its `curve` reads at the value of `by`, or a factor that halves with
    every `half_life` of `by`, down to `floor`, or else `by` itself. With none of these it only groups.
    """

    id: str = Field(min_length=1)
    kind: Kind = "noisy"
    label: str = ""
    when: _ConditionText | None = None
    weight: float | None = Field(default=None, ge=0, strict=True)
    by: _TermText | None = None
    curve: Annotated[Curve, AfterValidator(check_curve)] | None = None
    half_life: float | None = Field(default=None, gt=0, le=LARGEST_CURVE_VALUE, strict=True)
    floor: float | None = Field(default=None, ge=0, lt=1, strict=True)
    why: str = ""
    found: Found | None = None
    children: tuple["Rule", ...] = ()

    @field_validator("children")
    @classmethod
    def _pass_kind_to_children(cls, children: tuple["Rule", ...], info: ValidationInfo) -> tuple["Rule", ...]:
        kind = info.data.get("kind", "noisy")
        return children if kind == "noisy" else _with_default_kind(children, kind)

    @model_validator(mode="after")
    def _check_factor_fields(self) -> Self:
        """Refuses a rule that has no effect, or whose `weight`, `by`, `curve` and `half_life` conflict."""
        forms = [name for name in ("weight", "curve", "half_life") if getattr(self, name) is not None]
        if len(forms) > 1:
            raise ValueError(f"rule {self.id} has both a {forms[0]} and a {forms[1]}; keep one")
        if self.floor is not None and self.half_life is None:
            raise ValueError(f"rule {self.id} has a floor but no half_life; add one, or remove the floor")
        follows = self.curve is not None or self.half_life is not None
        if follows and self.by is None:
            raise ValueError(f"rule {self.id} has a {forms[0]}, but not what it follows; add 'by'")
        if self.by is not None and self.weight is not None:
            raise ValueError(f"rule {self.id} has both a weight and 'by'; keep one")
        if not factors_of(self) and not self.children:
            raise ValueError(f"rule {self.id} has no effect; give it a weight or children, or a curve")
        if self.weight is not None and self.when is None:
            raise ValueError(f"rule {self.id} has a weight but no condition; add 'when'")
        return self


class DropRule(_StrictModel):
    """Drops each row where `when` holds, before pairs and signals are made. `issue` says what is wrong."""

    id: str = Field(min_length=1)
    issue: Issue | Literal["other"] = "other"
    label: str = ""
    when: Annotated[str, AfterValidator(lambda text: str(parse_row_condition(text)))]
    why: str = ""
    # Names the language model that wrote it, if one did. Such a rule is for the log's owner to review.
    author: str = ""
    # Its share is of the rows.
    found: Found | None = None

    @property
    def condition(self) -> Condition:
        return parse_row_condition(self.when)


def _with_default_kind(rules: tuple[Rule, ...], kind: Kind) -> tuple[Rule, ...]:
    """Gives this kind to the rules that name none, and so on down to their children."""
    return tuple(
        rule
        if "kind" in rule.model_fields_set
        else rule.model_copy(update={"kind": kind, "children": _with_default_kind(rule.children, kind)})
        for rule in rules
    )


class Reference(ModelSettings):
    """The settings and the seed of the unweighted training that loss signals are read from."""

    seed: int = Field(ge=0)


class Columns(_StrictModel):
    """The roles of a log's columns and the formats of its cells, as a rule file remembers them.

    One day's file may be too little to guess them from, and a query has no file to look at.
    """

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

    def fill_settings(self, settings: Settings, names: Collection[str]) -> Settings:
        """Fills unset settings from here, unless a log with these columns lacks the user or the item."""
        roles = {"user_col": self.user, "item_col": self.item, "time_col": self.time}
        named = {getattr(settings, role) for role in roles} | set(settings.ignore)
        unset = (role for role in roles if getattr(settings, role) is None)
        gaps = {role: roles[role] for role in unset if roles[role] not in named}
        names = [*names, *(name for name in gaps.values() if name and match_case(name, names) in names)]
        if not all(name in names for role, name in gaps.items() if role != "time_col"):
            return settings
        if self.time not in names:
            gaps.pop("time_col", None)
        if gaps.get("time_col") and self.clock and settings.clock_col is None:
            gaps["clock_col"] = self.clock
        if self.time is None and settings.time_col is None:
            gaps["time_col"] = NO_COLUMN
        return self.fill_formats(settings).model_copy(update=gaps)

    def fill_formats(self, settings: Settings) -> Settings:
        """Fills in the date order, the decimal mark and the time unit, where the settings name none."""
        return settings.with_defaults(self.model_dump(include={"date_order", "decimal", "time_unit"}))


class RuleSet(_StrictModel):
    """Drop rules and trees of rules, with what is needed to compute their signals on another log.

    The drop rules run first, in order. Then the factors of the top-level rules multiply. Rules of an older
    `format_version` are converted at once, and give the weights that they gave.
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
    drop: tuple[DropRule, ...] = ()
    rules: tuple[Rule, ...] = ()

    @model_validator(mode="after")
    def _check_and_upgrade(self) -> Self:
        self._check_count_depth_and_ids()
        self.__dict__.update(self.upgraded().__dict__)
        _check_weights_above_one(self.rules)
        return self

    def _check_count_depth_and_ids(self) -> None:
        # The group that `upgraded` adds must never put a set over a limit.
        spare = self.format_version > 1 and any(map(is_bare_group, self.rules))
        for number, path in enumerate(paths(self.rules), 1):
            if number > MAX_RULES + spare:
                raise ValueError(f"there are over {MAX_RULES:,} rules; merge them, with 'in [...]' for lists")
            if len(path) > _MOST_DEPTH + (spare and is_bare_group(path[0])):
                raise ValueError(f"rules are nested over {_MOST_DEPTH} deep; join conditions with 'and'")
        if len(self.drop) > _MOST_DROP_RULES:
            raise ValueError(
                f"there are over {_MOST_DROP_RULES} drop rules; merge them, with 'in [...]' for lists"
            )
        ids = [*(rule.id for rule in self.drop), *(rule.id for rule in self.walk())]
        for name, times in Counter(ids).items():
            if times > 1:
                raise ValueError(f"{times} rules have the id {name!r}; give each its own, in quotes")

    def walk(self) -> Iterator[Rule]:
        """Every rule under `rules`, each parent before its children."""
        return (path[-1] for path in paths(self.rules))

    def upgraded(self) -> Self:
        """In the newest format, with the same weights. Every `RuleSet` has been through this."""
        if self.format_version == _FORMAT_VERSION:
            return self
        rules = tuple(map(Rule.model_validate, upgrade_rules(self.model_dump(exclude_unset=True))))
        return self.model_copy(update={"format_version": _FORMAT_VERSION, "rules": rules})

    def to_yaml(self) -> str:
        content = self.model_dump(mode="json", exclude_defaults=True)
        if self.reference is not None:
            # In full, so that a later change of defaults cannot change what the file means.
            content["reference"] = self.reference.model_dump(exclude_none=True)
        return dump_yaml({"format_version": self.format_version, **content})

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        return cls._parse_yaml(text, "The rule text")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        return cls._parse_yaml(read_rule_text(path), str(path))

    @classmethod
    def _parse_yaml(cls, text: str, name: str) -> Self:
        """Parses and validates the text of a rule file. Errors call it `name`, and give the line."""
        document = load_yaml(text, name)
        check_format_version(document["format_version"], _FORMAT_VERSION, name)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            mistake = f"(line {line_number_of(text, place)}) has a mistake at" if place else "has a mistake:"
            raise InputError(f"{name} {mistake} ", Private(first_problem(error))) from None


def _check_weights_above_one(rules: tuple[Rule, ...]) -> None:
    """Refuses a raised weight that an ancestor's lower one would always override, and too large a product."""
    for *above, rule in paths(rules):
        least = min(factors_of(rule), default=0)
        for ancestor in above if least > 1 else ():
            if least > max(factors_of(ancestor), default=least):
                raise ValueError(
                    f"rule {rule.id} can never decide: within a tree the lowest weight does, and that of "
                    f"rule {ancestor.id} is lower. Give the parent the higher weight and the child the "
                    "lower, or make both top-level rules, whose factors multiply"
                )
    stated = ([rule for *_, rule in paths((tree,)) if not is_own_factor(rule)] for tree in rules)
    largest = (max([1, *(factor for rule in tree for factor in factors_of(rule))]) for tree in stated)
    if math.prod(largest) > LARGEST_WEIGHT:
        raise ValueError(f"the factors could multiply to over {LARGEST_WEIGHT:g}; scale them down")


# A rule file, or the rules themselves.
Rules = RuleSet | str | os.PathLike[str]


def rule_set_of(rules: Rules) -> RuleSet:
    """The given `RuleSet`, or the one that is read from the given path."""
    if not isinstance(rules, RuleSet | str | os.PathLike):
        raise InputError(
            f"A {type(rules).__name__} is not rules. Pass a rule file or a RuleSet first, then the log."
        )
    return rules if isinstance(rules, RuleSet) else RuleSet.read(rules)


def check_format_version(found: object, newest: int, name: str) -> None:
    """Refuses the file `name` if this release cannot read its `format_version`."""
    if found not in range(1, newest + 1):
        remedy = "Upgrade ruleagent." if isinstance(found, int) and found > newest else "Check the file."
        raise InputError(
            f"{name} has format_version {found!r}, but this release reads 1 to {newest}. {remedy}"
        )


def count_rules(rules: tuple[Rule, ...]) -> int:
    """How many rules there are, at any depth."""
    return sum(1 for _ in paths(rules))


def paths(rules: tuple[Rule, ...], above: tuple[Rule, ...] = ()) -> Iterator[tuple[Rule, ...]]:
    """For each rule at any depth, parents first: a tuple of its ancestors and then itself."""
    for rule in rules:
        yield (*above, rule)
        yield from paths(rule.children, (*above, rule))


def condition_of(rule: Rule) -> Condition | None:
    return None if rule.when is None else parse_condition(rule.when)


def clauses_along(path: tuple[Rule, ...]) -> list[Condition]:
    """The clauses that a rule and its ancestors join by `and`, less thresholds that a tighter one implies."""
    conditions = filter(None, map(condition_of, path))
    clauses = dict.fromkeys(clause for condition in conditions for clause in parts_of(condition, "and"))
    return [clause for clause in clauses if not any(is_tighter(other, clause) for other in clauses)]


def term_of(rule: Rule) -> Term | None:
    """A rule's parsed `by`: the term that its curve or its decay is a function of."""
    return None if rule.by is None else parse_term(rule.by)


def factors_of(rule: Rule) -> list[float]:
    """A rule's weight, the factor at each point of its curve, or else its two ends. A group has none."""
    if is_own_factor(rule):
        return [0.0, LARGEST_WEIGHT]
    if rule.half_life is not None:
        return [1.0, rule.floor or 0.0]
    return [factor for _, factor in rule.curve or ()] if rule.weight is None else [rule.weight]


def is_own_factor(rule: Rule) -> bool:
    """Whether a rule's `by` is itself the factor, as it has no curve and no decay."""
    return rule.by is not None and rule.curve is None and rule.half_life is None


def is_bare_group(rule: Rule) -> bool:
    """Whether a rule has no condition and no factor. It then covers just what its children cover."""
    return rule.when is None and rule.by is None


def own_conditions(rule: Rule) -> list[Condition]:
    """A rule's own condition, and its `by` as a threshold on that term, as both ask the same of a log."""
    term, condition = term_of(rule), condition_of(rule)
    return list(filter(None, (condition, Comparison(term, ">=", 0.0) if term else None)))


def conditions_in(rules: tuple[Rule, ...]) -> list[Condition]:
    """The conditions of the rules at every depth, with each `by` as a threshold on its term."""
    return [condition for path in paths(rules) for condition in own_conditions(path[-1])]


def terms_read(rules: tuple[Rule, ...]) -> list[Term]:
    """The terms that the rules read at every depth, with repeats: those of `by`, then those of conditions."""
    every = [path[-1] for path in paths(rules)]
    followed = list(filter(None, map(term_of, every)))
    counted = (condition for term in followed for condition in conditions_within(term))
    return [*followed, *terms_in([*counted, *map(condition_of, every)])]
