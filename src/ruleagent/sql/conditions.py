"""Conditions in SQL. A comparison with null is never true there either."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from sqlglot import exp

from ruleagent.data.casts import Cast
from ruleagent.data.roles import Roles
from ruleagent.data.values import format_number
from ruleagent.io.dialects import Dialect, Names, Sql, Steps, column, literal, matches, select, sql
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents
from ruleagent.rules.matching import not_for_rows
from ruleagent.rules.types import typed
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Arithmetic, Column, Percentile, Signal, Term
from ruleagent.sql.cells import finite
from ruleagent.sql.source import double, operation


class Translator(ABC):
    """Writes conditions on the rows of one step, and the steps for their percentiles."""

    def __init__(self, step: str, dialect: Dialect, names: Names, roles: Roles) -> None:
        self._step, self.dialect, self._names, self.roles = step, dialect, names, roles
        self.percentile_step = f"{step}_percentiles"
        # The values that are ranked, and for each percentile's name, which of them and at what rank.
        self._ranked: dict[Term, Sql] = {}
        self.percentiles: dict[str, tuple[int, Percentile]] = {}

    @abstractmethod
    def _operand(self, term: Column | Signal, to: Cast) -> Sql: ...

    @abstractmethod
    def _over_events(self, condition: OverEvents) -> Sql: ...

    def value(self, term: Term, to: Cast = "number") -> Sql:
        def walk(part: Term | float) -> Sql:
            if isinstance(part, Arithmetic):
                return operation(part.sign, walk(part.left), walk(part.right))
            if not isinstance(part, Column | Signal):
                return double(part)
            return sql("CAST(x AS DOUBLE)", x=self._operand(part, "number"))

        return finite(walk(term)) if isinstance(term, Arithmetic) else self._operand(term, to)

    def condition(self, condition: Condition) -> Sql:
        match condition:
            case Junction(word, parts):
                return (exp.and_ if word == "and" else exp.or_)(*map(self.condition, parts), copy=False)
            case OverEvents():
                return self._over_events(condition)
        if condition.cast is None:
            return self.condition(typed(condition, self.roles).condition)
        return self._comparison(self.value(condition.term, condition.cast), condition)

    def _comparison(self, value: Sql, test: Comparison) -> Sql:
        operator, against = test.operator, test.value
        if against is None:
            return sql(f"x {operator}", x=value)
        if operator.startswith("not "):
            return exp.not_(self._comparison(value, test.opposite()), copy=False)
        if isinstance(against, tuple):
            return self.dialect.among(value, against)
        if isinstance(against, Percentile):
            return sql(f"x {operator} y", x=value, y=self.percentile(test.term, against))
        if operator == "contains":
            return sql("x > 0", x=exp.StrPosition(this=value.copy(), substr=literal(against)))
        return (
            matches(value, str(against))
            if operator == "matches"
            else sql(f"x {operator} y", x=value, y=literal(against))
        )

    def percentile(self, term: Term, rank: Percentile) -> Sql:
        name = self._names.of((self._step, term, rank), f"{write_term(term)} {rank}")
        self._ranked[term] = self.value(term)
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
    def __init__(
        self, step: str, dialect: Dialect, names: Names, roles: Roles, cast: Callable[[str, Cast], Sql]
    ) -> None:
        super().__init__(step, dialect, names, roles)
        self._cast = cast

    def _operand(self, term: Term, to: Cast) -> Sql:
        if not isinstance(term, Column):
            raise not_for_rows(write_term(term))
        return self._cast(term.name, to)

    def _over_events(self, condition: OverEvents) -> Sql:
        raise not_for_rows(str(condition))
