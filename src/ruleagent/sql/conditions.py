"""Conditions in SQL. A comparison with null is never true there either, and no condition is negated."""

from abc import ABC, abstractmethod

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.data.moments import YEAR_AT_START
from ruleagent.data.values import format_number
from ruleagent.io.dialects import Names, Sql, Steps, column, literal, select, sql
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents
from ruleagent.rules.matching import as_number, as_texts, no_text_for, not_for_rows
from ruleagent.signals.catalogue import no_arithmetic_on, write_term
from ruleagent.signals.terms import Arithmetic, Column, Percentile, Signal, Term
from ruleagent.sql.cells import finite
from ruleagent.sql.source import Value, double, operation


class Translator(ABC):
    """Writes conditions on the rows of one step, and the steps for their percentiles."""

    def __init__(self, step: str, names: Names, time_column: str | None) -> None:
        self._step, self._names, self._time_column = step, names, time_column
        self.percentile_step = f"{step}_percentiles"
        # The values that are ranked, and for each percentile's name, which of them and at what rank.
        self._ranked: dict[Term, Sql] = {}
        self.percentiles: dict[str, tuple[int, Percentile]] = {}

    @abstractmethod
    def _operand(self, term: Column | Signal) -> Value: ...

    @abstractmethod
    def time(self, term: Term) -> Sql:
        """A column, or its `min` or `max`, in microseconds."""

    @abstractmethod
    def _over_events(self, condition: OverEvents) -> Sql: ...

    def value(self, term: Term) -> Value:
        if not isinstance(term, Arithmetic):
            return self._operand(term)

        def walk(part: Term | float) -> Sql:
            if isinstance(part, Arithmetic):
                return operation(part.sign, walk(part.left), walk(part.right))
            if not isinstance(part, Column | Signal):
                return double(part)
            if (value := self._operand(part)).kind == "text":
                raise no_arithmetic_on(part, term)
            return sql("CAST(x AS DOUBLE)", x=value.sql)

        return Value(finite(walk(term)), "number")

    def condition(self, condition: Condition) -> Sql:
        match condition:
            case Junction(word, parts):
                return (exp.and_ if word == "and" else exp.or_)(*map(self.condition, parts))
            case OverEvents():
                return self._over_events(condition)
        if not (dates := condition.times(self._time_column)):
            return self._comparison(condition)
        as_times = _compared(self.time(condition.term), condition, list(map(literal, dates)))
        term = condition.term
        if isinstance(term, Column) and term.name != self._time_column and self.value(term).kind == "text":
            sortable = exp.RegexpLike(this=self.value(term).sql.copy(), expression=literal(YEAR_AT_START))
            return sql("COALESCE(x, y AND z)", x=as_times, y=sortable, z=self._comparison(condition))
        return as_times

    def _comparison(self, condition: Comparison) -> Sql:
        value, operator, against = self.value(condition.term), condition.operator, condition.value
        if against is None:
            return sql(f"x {operator}", x=value.sql)
        if isinstance(against, Percentile):
            return sql(f"x {operator} y", x=_number(value), y=self.percentile(condition.term, against))
        constants = condition.constants
        if condition.tests_part:
            if value.kind != "text":
                raise no_text_for(condition)
            place = exp.StrPosition(this=value.sql.copy(), substr=literal(str(against)))
            return sql("x > 0" if operator == "contains" else "x = 0", x=place)
        if value.kind == "text" and condition.exact and condition.side:
            left, *right = (
                sql("CAST(x AS DECIMAL(38, 9))", x=each) for each in (value.sql, literal(str(against)))
            )
        elif value.kind == "text" and (not condition.side or isinstance(against, str)):
            left, right = value.sql, list(map(literal, as_texts(constants)))
        else:
            left, right = _number(value), [literal(as_number(each, condition)) for each in constants]
        return _compared(left, condition, right)

    def percentile(self, term: Term, rank: Percentile) -> Sql:
        name = self._names.of((self._step, term, rank), f"{write_term(term)} {rank}")
        self._ranked[term] = _number(self.value(term))
        self.percentiles[name] = (list(self._ranked).index(term), rank)
        return column(name)

    def percentile_steps(self) -> Steps:
        """By nearest rank, from counts, as the engines' own percentile functions disagree.

        All share one pass: Spark computes a step anew for each step that reads it.
        """
        if not self.percentiles:
            return {}
        which, value = column("ra_which"), exp.case("ra_which")
        for number, each in enumerate(self._ranked.values()):
            value.when(literal(number), each, copy=False)
        first, *rest = (exp.select(exp.alias_(literal(n), "ra_which")) for n in range(len(self._ranked)))
        numbers = exp.union(first, *rest, distinct=False) if rest else first
        stacked = select({"ra_which": which, "ra_value": value}, self._step)
        counts = {
            "ra_which": which,
            "ra_value": column("ra_value"),
            "ra_up_to": sql("SUM(COUNT(*)) OVER (PARTITION BY ra_which ORDER BY ra_value)"),
            "ra_all": sql("SUM(COUNT(*)) OVER (PARTITION BY ra_which)"),
        }
        least = {
            name: sql(
                "MIN(CASE WHEN ra_which = x AND ra_up_to * 100 >= ra_all * y THEN ra_value END)",
                x=literal(number),
                y=exp.Literal.number(format_number(rank.rank)),
            )
            for name, (number, rank) in self.percentiles.items()
        }
        values, ranks = f"{self._step}_values", f"{self._step}_ranks"
        return {
            values: stacked.join(numbers.subquery("ra_numbers"), join_type="cross"),
            ranks: select(counts, values).where("ra_value IS NOT NULL").group_by("ra_which", "ra_value"),
            self.percentile_step: select(least, ranks),
        }

    def joined(self, query: exp.Select) -> exp.Select:
        """The query, with the percentiles that have been asked for in reach."""
        return query.join(self.percentile_step, join_type="cross") if self.percentiles else query


class RowTranslator(Translator):
    def __init__(self, step: str, names: Names, values: dict[str, Value], time_column: str | None) -> None:
        super().__init__(step, names, time_column)
        self._values = values

    def _operand(self, term: Term) -> Value:
        if not isinstance(term, Column):
            raise not_for_rows(write_term(term))
        return self._values[term.name]

    def time(self, term: Term) -> Sql:
        if (time := self._operand(term).time) is None:
            raise InputError(
                f"{write_term(term)} comes from --derive, so it is no date. Compare it with a number."
            )
        return time

    def _over_events(self, condition: OverEvents) -> Sql:
        raise not_for_rows(str(condition))


def _compared(left: Sql, comparison: Comparison, right: list[Sql]) -> Sql:
    if len(right) == 1 and not isinstance(comparison.value, tuple):
        return sql(f"x {comparison.operator} y", x=left, y=right[0])
    among = sql("x IN (1)", x=left)
    among.set("expressions", right)
    return among if comparison.operator in ("=", "in") else exp.not_(among)


def _number(value: Value) -> Sql:
    return value.sql if value.kind == "number" else sql("CAST(x AS DOUBLE)", x=value.sql)
