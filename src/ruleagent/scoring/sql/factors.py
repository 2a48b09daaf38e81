"""Trees of rules in SQL: each tree's factor, the rule that set it, and the product of the factors."""

from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

from sqlglot import exp

from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.dialects import Sql, column, literal, sql
from ruleagent.rules import schema
from ruleagent.rules.conditions import join
from ruleagent.rules.curves import LARGEST_WEIGHT, MOST_HALVINGS, Curve
from ruleagent.rules.schema import Rule, factors_of
from ruleagent.rules.signals.behaviour import BEHAVIOUR_SIGNALS
from ruleagent.rules.signals.terms import Signal
from ruleagent.scoring.sql.conditions import Translator, described, double

# A rule's ancestors, and then itself.
Path = tuple[Rule, ...]
Columns = dict[str, Sql]
_LOWEST = "ra_lowest"
# Engines limit the depth of an expression, so a longer chain is put in brackets.
_LONGEST_CHAIN = 32
_NEVER_MISSING = {signal.name for signal in BEHAVIOUR_SIGNALS} - {"gap_before", "gap_after"}


@dataclass(frozen=True, eq=False)
class TreeSql:
    """One top-level rule and its descendants, as SQL for their factor and for the rule that set it."""

    # Its rules that can set the factor.
    paths: list[Path]
    factor: Sql
    # The id of the one that did. It means nothing where the factor is 1.
    setter: Sql

    def pick_by_setter(self, values: list[Sql]) -> Sql:
        """SQL that picks, from a value for each of `paths`, that of the rule that set the factor."""
        if len(values) == 1:
            return values[0]
        case = exp.case(self.setter.copy())
        for path, value in zip(self.paths, values, strict=True):
            case.when(literal(path[-1].id), value, copy=False)
        return case


class Factors:
    """Writes the SQL for each tree's factor, and for a pair's weight and deciding rule.

    `stages` are the columns that each of three steps adds to the pairs, before `trees` can be read.
    """

    def __init__(self, rules: tuple[Rule, ...], pairs: Translator) -> None:
        self._pairs = pairs
        self.stages: tuple[Columns, Columns, Columns] = ({}, {}, {})
        every = (self._add_tree(rule, number) for number, rule in enumerate(rules, 1))
        self.trees = [tree for tree in every if tree is not None]
        self._lowest = _sql_least([literal(1), *(tree.factor for tree in self.trees)])
        # Some engines compute the operand of a CASE anew for each branch.
        if len(self.trees) > (_LONGEST_CHAIN if pairs.dialect.typed else 1):
            self.stages[2][_LOWEST], self._lowest = self._lowest, column(_LOWEST)

    def fires(self, path: Path) -> Sql | None:
        """SQL for whether the last rule of `path` fires on a pair, or None if it always does."""
        if schema.is_bare_group(path[-1]):
            below = [self.fires((*path, child)) for child in path[-1].children]
            return None if any(fires is None for fires in below) else exp.or_(*filter(None, below))
        conditions = list(filter(None, map(schema.condition_of, path)))
        return self._pairs.condition(join("and", *conditions)) if conditions else None

    def rule_factor(self, path: Path, otherwise: float = 1) -> Sql:
        """SQL for the factor of the last rule of `path` where it fires, else `otherwise`."""
        rule, fires = path[-1], self.fires(path)
        factor = double(factors_of(rule)[0])
        if term := schema.term_of(rule):
            value, typed = self._pairs.double(term), self._pairs.dialect.typed
            if rule.half_life is not None:
                factor = _decay(rule.half_life, rule.floor, value, typed)
            elif rule.curve is not None:
                is_filled = isinstance(term, Signal) and term.name in _NEVER_MISSING
                factor = (
                    _plain_curve(rule.curve, value, is_filled) if typed else _interpolate(rule.curve, value)
                )
            else:
                bounded = "CASE WHEN x < 0 THEN 0 WHEN x > y THEN y ELSE COALESCE(x, 1) END"
                factor = sql(bounded, x=value, y=sql(f"{LARGEST_WEIGHT:.0e}".replace("+", "")))
        return where_fires(fires, factor, otherwise)

    def weight(self) -> Sql:
        """SQL for a pair's weight: the product of all the trees' factors."""
        return sum_or_product("*", [tree.factor for tree in self.trees] or [double(1)])

    def noise_weight(self) -> Sql:
        """SQL for the product of only those factors that a rule of a noise kind has set."""
        return sum_or_product("*", [factor for _, factor in self._noise_factors()] or [double(1)])

    def opening_rule(self) -> Sql:
        """SQL for the id of the rule that opens a reason: as `Judgement.openers` picks it."""
        noisy = self._noise_factors()
        if not noisy or all(
            path[-1].kind in schema.NOISE_KINDS for tree in self.trees for path in tree.paths
        ):
            return self.deciding_rule()
        lowest = exp.case(self._pairs.dialect.on_one_line(_sql_least([double(1), *(x for _, x in noisy)])))
        for tree, factor in noisy:
            lowest.when(factor.copy(), tree.setter.copy(), copy=False)
        doubted = sql(f"x < {NOISY_BELOW}", x=self.noise_weight())
        return exp.case().when(doubted, lowest).else_(self.deciding_rule())

    def _noise_factors(self) -> list[tuple[TreeSql, Sql]]:
        """Each tree with a noise rule, and SQL for its factor where such a rule set it, or else 1."""
        factors = []
        for tree in self.trees:
            noisy = [path[-1].kind in schema.NOISE_KINDS for path in tree.paths]
            if all(noisy):
                factors.append((tree, tree.factor))
            elif any(noisy):
                by_kind = tree.pick_by_setter([tree.factor.copy() if own else literal(1) for own in noisy])
                factors.append((tree, sql("COALESCE(x, 1)", x=by_kind)))
        return factors

    def deciding_rule(self) -> Sql:
        """SQL for the id of the rule with the lowest factor under 1, or else the first over 1, or null."""
        if not self.trees:
            return sql("CAST(NULL AS TEXT)")
        changed = exp.case()
        for tree in self.trees:
            if len(self.trees) == 1 or _can_raise(tree.paths):
                changed.when(sql("x <> 1", x=tree.factor), tree.setter.copy(), copy=False)
        if len(self.trees) == 1:
            return changed
        case = exp.case(self._lowest.copy()).when(literal(1), changed if changed.args["ifs"] else exp.null())
        for tree in self.trees:
            case.when(tree.factor.copy(), tree.setter.copy(), copy=False)
        return case

    def _add_tree(self, top: Rule, number: int) -> TreeSql | None:
        """Adds to `stages` the columns for one top-level rule. None if it can change no weight."""
        weighted = [path for path in schema.paths((top,)) if factors_of(path[-1])]
        if not _can_raise(weighted):
            weighted = [path for path in weighted if path[-1].weight != 1]
        if not weighted:
            return None
        factor, setter = f"ra_factor_{number}", f"ra_setter_{number}"
        first, second, third = self.stages
        if len(weighted) == 1:
            first[factor] = described(self.rule_factor(weighted[0]), weighted[0][-1])
            return TreeSql(weighted, column(factor), literal(weighted[0][-1].id))
        if all(path[-1].by is None for path in weighted):
            weighted.sort(key=lambda path: factors_of(path[-1]))
            firing, weights = exp.case(), exp.case(column(setter))
            for path in weighted:
                rule = path[-1]
                fires = self.fires(path) or exp.true()
                firing.when(fires, described(literal(rule.id), rule), copy=False)
                weights.when(literal(rule.id), double(factors_of(rule)[0]), copy=False)
            first[setter], second[factor] = firing, weights.else_(literal(1))
        else:
            # Not null where a rule does not fire, as engines differ on the least of a null.
            never, lowest, owns = 2 * LARGEST_WEIGHT, exp.case(column(factor)), list[Sql]()
            for place, path in enumerate(weighted, 1):
                first[name := f"{factor}_{place}"] = described(self.rule_factor(path, never), path[-1])
                lowest.when(column(name), literal(path[-1].id), copy=False)
                owns.append(column(name))
            second[factor] = sql("COALESCE(NULLIF(x, y), 1)", x=_sql_least(owns), y=literal(never))
            third[setter] = lowest
        return TreeSql(weighted, column(factor), column(setter))


def _can_raise(paths: list[Path]) -> bool:
    """Whether any of these rules can give a factor above 1."""
    return any(factor > 1 for path in paths for factor in factors_of(path[-1]))


def where_fires(fires: Sql | None, value: Sql, otherwise: float) -> Sql:
    """SQL for `value` where a rule fires, and else `otherwise`. With `fires` None, it always does."""
    if fires is None:
        return value
    return exp.Case(ifs=[exp.If(this=fires, true=value)], default=literal(otherwise))


def sum_or_product(sign: str, parts: list[Sql]) -> Sql:
    """SQL for the sum or the product of `parts`, from left to right."""
    if len(parts) > _LONGEST_CHAIN:
        starts = range(0, len(parts), _LONGEST_CHAIN)
        return sum_or_product(
            sign, [exp.paren(sum_or_product(sign, parts[n : n + _LONGEST_CHAIN])) for n in starts]
        )
    result = parts[0].copy()
    for part in parts[1:]:
        result = (exp.Mul if sign == "*" else exp.Add)(this=result, expression=part.copy())
    return result


def _sql_least(values: list[Sql]) -> Sql:
    return exp.Anonymous(this="LEAST", expressions=[value.copy() for value in values])


def _decay(half_life: float, floor: float | None, x: Sql, typed: bool) -> Sql:
    """SQL for exponential decay, by the same operations as on arrays. A power's last bit may differ."""
    if typed:
        halvings = _sql_least([sql("x / y", x=x, y=literal(half_life)), literal(MOST_HALVINGS)])
    else:
        halvings = sql("x / y", x=_sql_least([x, literal(MOST_HALVINGS * half_life)]), y=literal(half_life))
    factor: Sql = exp.Anonymous(this="POWER", expressions=[literal(0.5), halvings])
    if floor:
        factor = exp.Anonymous(this="GREATEST", expressions=[factor, literal(floor)])
    return exp.case().when(sql("x > 0", x=x), factor).else_(literal(1))


def _plain_curve(curve: Curve, x: Sql, is_filled: bool) -> Sql:
    """SQL for the curve at `x` as one writes it by hand. Between its points, the last bits may differ."""

    def difference(left: float, right: float) -> Sql:
        # In decimals, so that 1 - 0.8 is 0.2.
        return literal(float(abs(Decimal(repr(left)) - Decimal(repr(right)))))

    case = exp.case().when(sql("x <= y", x=x, y=literal(curve[0][0])), literal(curve[0][1]))
    for (start, low), (end, high) in pairwise(curve):
        beyond = sql("x - y" if start > 0 else "x + y", x=x, y=literal(abs(start))) if start else x
        parts = {
            "low": literal(low),
            "x": beyond,
            "rise": difference(high, low),
            "run": difference(end, start),
        }
        line = sql(f"low {'+' if high > low else '-'} rise * x{' / run' * (end - start != 1)}", **parts)
        case.when(sql("x < y", x=x, y=literal(end)), literal(low) if low == high else line, copy=False)
    end, last = curve[-1]
    if not is_filled and last != 1:
        case.when(sql("x >= y", x=x, y=literal(end)), literal(last), copy=False)
        last = 1
    # Without a slope, no branch would be a double.
    is_flat = len({factor for _, factor in curve}) == 1
    return case.else_(double(last) if is_flat else literal(last))


def _interpolate(curve: Curve, x: Sql) -> Sql:
    """SQL for the piecewise linear curve at `x`, by the same operations as on arrays."""
    case = exp.case().when(sql("x IS NULL", x=x), double(1))
    case.when(sql("x <= y", x=x, y=literal(curve[0][0])), double(curve[0][1]), copy=False)
    for (start, low), (end, high) in pairwise(curve):
        numbers = {"low": low, "rise": high - low, "start": start, "run": end - start}
        line = sql("low + rise * ((x - start) / run)", x=x, **{n: literal(v) for n, v in numbers.items()})
        case.when(sql("x < y", x=x, y=literal(end)), double(low) if low == high else line, copy=False)
    return case.else_(double(curve[-1][1]))
