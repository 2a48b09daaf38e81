"""Trees of rules in SQL: each one's factor, the rule that set it, and what the factors come to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from sqlglot import exp

from ruleagent.logs.dialects import Sql, column, commented, literal, sql
from ruleagent.rules.conditions import join
from ruleagent.rules.curves import MOST_HALVINGS, Curve
from ruleagent.rules.schema import (
    LARGEST_WEIGHT,
    NOISE_KINDS,
    Rule,
    condition_of,
    factors_of,
    is_bare_group,
    paths,
    term_of,
)
from ruleagent.scoring.sql.conditions import Translator
from ruleagent.scoring.sql.source import double

Path = tuple[Rule, ...]
Columns = dict[str, Sql]
LOWEST = "ra_lowest"
# Engines limit the depth of an expression, so a longer chain is put in brackets.
_LONGEST_CHAIN = 32


@dataclass(frozen=True, eq=False)
class TreeSql:
    # Its rules that can set the factor.
    paths: list[Path]
    factor: Sql
    # The id of the one that did. It means nothing where the factor is 1.
    setter: Sql

    def of_setter(self, values: list[Sql]) -> Sql:
        """Of a value for each of `paths`, that of the rule that set the factor."""
        if len(values) == 1:
            return values[0]
        case = exp.case(self.setter.copy())
        for path, value in zip(self.paths, values, strict=True):
            case.when(literal(path[-1].id), value, copy=False)
        return case


class Factors:
    """`stages` are the columns that each of three steps adds to the pairs, before `trees` can be read."""

    def __init__(self, rules: tuple[Rule, ...], pairs: Translator) -> None:
        self._pairs = pairs
        self.stages: tuple[Columns, Columns, Columns] = ({}, {}, {})
        every = (self._tree(rule, number) for number, rule in enumerate(rules, 1))
        self.trees = [tree for tree in every if tree is not None]
        if len(self.trees) > 1:
            self.stages[2][LOWEST] = _least([tree.factor for tree in self.trees])

    def fires(self, path: Path) -> Sql | None:
        """None where it always does."""
        if is_bare_group(path[-1]):
            below = [self.fires((*path, child)) for child in path[-1].children]
            return None if any(each is None for each in below) else exp.or_(*filter(None, below))
        conditions = list(filter(None, map(condition_of, path)))
        return self._pairs.condition(join("and", *conditions)) if conditions else None

    def own(self, path: Path, otherwise: float = 1) -> Sql:
        """The last rule's factor where it fires."""
        rule, fires = path[-1], self.fires(path)
        term = term_of(rule)
        value = None if term is None else sql("CAST(x AS DOUBLE)", x=self._pairs.value(term))
        if value is not None and rule.half_life is not None:
            factor = _decayed(rule.half_life, rule.floor, value)
        elif value is not None and rule.curve is not None:
            factor = _along(rule.curve, value)
        else:
            factor = double(factors_of(rule)[0])
        return (
            factor
            if fires is None
            else exp.Case(ifs=[exp.If(this=fires, true=factor)], default=literal(otherwise))
        )

    def weight(self) -> Sql:
        return chain("*", [tree.factor for tree in self.trees] or [double(1)])

    def noise(self) -> Sql:
        factors = []
        for tree in self.trees:
            noisy = [path[-1].kind in NOISE_KINDS for path in tree.paths]
            if all(noisy):
                factors.append(tree.factor)
            elif any(noisy):
                by_kind = tree.of_setter([tree.factor.copy() if each else literal(1) for each in noisy])
                factors.append(sql("COALESCE(x, 1)", x=by_kind))
        return chain("*", factors or [double(1)])

    def decider(self) -> Sql:
        if not self.trees:
            return sql("CAST(NULL AS TEXT)")
        case = exp.case()
        for tree in self.trees if len(self.trees) > 1 else ():
            lowest = sql("x < 1 AND x = y", x=tree.factor, y=column(LOWEST))
            case.when(lowest, tree.setter.copy(), copy=False)
        for tree in self.trees:
            if len(self.trees) == 1 or any(each > 1 for path in tree.paths for each in factors_of(path[-1])):
                case.when(sql("x <> 1", x=tree.factor), tree.setter.copy(), copy=False)
        return case

    def _tree(self, top: Rule, number: int) -> TreeSql | None:
        weighted = [path for path in paths((top,)) if factors_of(path[-1])]
        if all(each <= 1 for path in weighted for each in factors_of(path[-1])):
            weighted = [path for path in weighted if path[-1].weight != 1]
        if not weighted:
            return None
        factor, setter = f"ra_factor_{number}", f"ra_setter_{number}"
        first, second, third = self.stages
        if len(weighted) == 1:
            first[factor] = commented(self.own(weighted[0]), weighted[0][-1].label)
            return TreeSql(weighted, column(factor), literal(weighted[0][-1].id))
        if all(path[-1].by is None for path in weighted):
            weighted.sort(key=lambda path: factors_of(path[-1]))
            firing, weights = exp.case(), exp.case(column(setter))
            for path in weighted:
                rule = path[-1]
                firing.when(
                    self.fires(path) or exp.true(), commented(literal(rule.id), rule.label), copy=False
                )
                weights.when(literal(rule.id), double(factors_of(rule)[0]), copy=False)
            first[setter], second[factor] = firing, weights.else_(literal(1))
        else:
            # Not null where a rule does not fire, as engines differ on the least of a null.
            never, lowest, owns = 2 * LARGEST_WEIGHT, exp.case(column(factor)), []
            for place, path in enumerate(weighted, 1):
                first[name := f"{factor}_{place}"] = commented(self.own(path, never), path[-1].label)
                lowest.when(column(name), literal(path[-1].id), copy=False)
                owns.append(column(name))
            second[factor] = sql("COALESCE(NULLIF(x, y), 1)", x=_least(owns), y=literal(never))
            third[setter] = lowest
        return TreeSql(weighted, column(factor), column(setter))


def chain(sign: str, parts: list[Sql]) -> Sql:
    """The sum or the product, from left to right."""
    if len(parts) > _LONGEST_CHAIN:
        starts = range(0, len(parts), _LONGEST_CHAIN)
        return chain(sign, [exp.paren(chain(sign, parts[n : n + _LONGEST_CHAIN])) for n in starts])
    result = parts[0].copy()
    for part in parts[1:]:
        result = (exp.Mul if sign == "*" else exp.Add)(this=result, expression=part.copy())
    return result


def _least(values: Sequence[Sql]) -> Sql:
    return exp.Anonymous(this="LEAST", expressions=[each.copy() for each in values])


def _decayed(half_life: float, floor: float | None, x: Sql) -> Sql:
    """The operations are those of `curves.decayed`, but engines may differ in a power's last bit."""
    halvings = sql("x / y", x=_least([x, double(MOST_HALVINGS * half_life)]), y=double(half_life))
    factor = sql("POWER(half, halvings)", half=double(0.5), halvings=halvings)
    if floor:
        factor = exp.Anonymous(this="GREATEST", expressions=[factor, double(floor)])
    return exp.case().when(sql("x > 0", x=x), factor).else_(double(1))


def _along(curve: Curve, x: Sql) -> Sql:
    """The operations are those of `curves.along`."""
    case = exp.case().when(sql("x IS NULL", x=x), double(1))
    case.when(sql("x <= y", x=x, y=literal(curve[0][0])), double(curve[0][1]), copy=False)
    for (start, low), (end, high) in pairwise(curve):
        numbers = {"low": low, "rise": high - low, "start": start, "run": end - start}
        line = sql("low + rise * ((x - start) / run)", x=x, **{n: literal(v) for n, v in numbers.items()})
        case.when(sql("x < y", x=x, y=literal(end)), double(low) if low == high else line, copy=False)
    return case.else_(double(curve[-1][1]))
