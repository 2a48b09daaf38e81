"""Conditions in SQL. A comparison with null is never true there either, and no condition is negated."""

from abc import ABC, abstractmethod

from sqlglot import exp

from ruleagent.data.values import format_number
from ruleagent.io.dialects import Names, Sql, Steps, column, literal, select, sql
from ruleagent.rules.conditions import Condition, Junction, OverEvents
from ruleagent.rules.matching import as_number, as_texts, not_for_rows
from ruleagent.signals.catalogue import write_term
from ruleagent.signals.terms import Column, Percentile, Term
from ruleagent.sql.source import Value


class Translator(ABC):
    """Writes conditions on the rows of one step, and the steps for their percentiles."""

    def __init__(self, step: str, names: Names) -> None:
        self._step, self._names = step, names
        self.percentile_step = f"{step}_percentiles"
        # The values that are ranked, and for each percentile's name, which of them and at what rank.
        self._ranked: dict[Term, Sql] = {}
        self.percentiles: dict[str, tuple[int, Percentile]] = {}

    @abstractmethod
    def value(self, term: Term) -> Value: ...

    @abstractmethod
    def _over_events(self, condition: OverEvents) -> Sql: ...

    def condition(self, condition: Condition) -> Sql:
        match condition:
            case Junction(word, parts):
                return (exp.and_ if word == "and" else exp.or_)(*map(self.condition, parts))
            case OverEvents():
                return self._over_events(condition)
        value, operator, against = self.value(condition.term), condition.operator, condition.value
        if against is None:
            return sql(f"x {operator}", x=value.sql)
        if isinstance(against, Percentile):
            return sql(f"x {operator} y", x=_number(value), y=self.percentile(condition.term, against))
        constants = against if isinstance(against, tuple) else (against,)
        if value.kind == "text" and (not condition.side or isinstance(against, str)):
            left, right = value.sql, list(map(literal, as_texts(constants)))
        else:
            left, right = _number(value), [literal(as_number(each, condition)) for each in constants]
        if len(right) == 1 and not isinstance(against, tuple):
            return sql(f"x {operator} y", x=left, y=right[0])
        among = sql("x IN (1)", x=left)
        among.set("expressions", right)
        return among if operator in ("=", "in") else exp.not_(among)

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
    def __init__(self, step: str, names: Names, values: dict[str, Value]) -> None:
        super().__init__(step, names)
        self._values = values

    def value(self, term: Term) -> Value:
        if not isinstance(term, Column):
            raise not_for_rows(write_term(term))
        return self._values[term.name]

    def _over_events(self, condition: OverEvents) -> Sql:
        raise not_for_rows(str(condition))


def _number(value: Value) -> Sql:
    return value.sql if value.kind == "number" else sql("CAST(x AS DOUBLE)", x=value.sql)
