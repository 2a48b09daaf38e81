"""Conditions in SQL. A comparison with null is never true there either."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from sqlglot import exp

from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import Dialect, Names, Sql, Steps, column, concat, literal, matches, select, sql
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import format_number
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents
from ruleagent.rules.matching import not_for_rows
from ruleagent.rules.signals.behaviour import DATED, END_OF_LOG
from ruleagent.rules.signals.catalogue import CATALOGUE, is_stored, needs_accounts, write_term
from ruleagent.rules.signals.query import EVENTS, ITEM, SIGNALS, USER, SignalQuery
from ruleagent.rules.signals.terms import Arithmetic, Column, Percentile, Signal, Term, column_of
from ruleagent.rules.types import typed
from ruleagent.scoring.sql.cells import finite
from ruleagent.scoring.sql.source import double, operation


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


# MERGED Conditions on pairs in SQL, which ask for the signals that they need as they are written.

LOSSES, _FOUND = "ra_losses", "ra_found"
# The column of a pair's support in a table of a model's signals. Saved tables have this name.
SUPPORT = "ra_evidence"
NEUTRAL_SUPPORT = 0.5


def stored_column(signal: Signal) -> str:
    """Its name in a table of a model's signals. It depends on the signal alone, so a table outlives edits."""
    if needs_accounts(signal):
        return signal.name + "_rated" * bool(signal.arguments)
    return write_term(signal).translate(
        str.maketrans({"(": "_", ",": "_", " ": "_", ".": "_", "-": "m", "+": "", ")": ""})
    )


def _quoted(name: str) -> Sql:
    """As every name in a user's table is, so that an engine that folds case treats them alike."""
    return exp.column(name, quoted=True)


class PairTranslator(Translator):
    """With `as_of`, in microseconds, ages count from then and not from the end of the log.

    A later pair has the age 0.
    """

    def __init__(self, rows: RowTranslator, names: Names, as_of: int | None) -> None:
        super().__init__(SIGNALS, rows.dialect, names, rows.roles)
        self._rows, self._as_of = rows, as_of
        self.signals = SignalQuery(rows.dialect, rows.roles.time is not None, names)

    def _operand(self, term: Column | Signal, to: Cast) -> Sql:
        hint, of = write_term(term) + f" as {to}" * (to != "number"), column_of(term)
        name = self._names.of((term, to), hint)
        if name in self.signals.outputs:
            return column(name)
        given = self._rows.value(of, to) if of else None
        if isinstance(term, Column):
            assert given is not None
            return self.signals.output(name, self.signals.fold("last", given, f"latest {hint}"))
        if is_stored(term):
            return self.signals.output(name, self._stored(term))
        definition = CATALOGUE[term.name]
        constants: dict[str, Sql] = {
            parameter: literal(argument)
            for parameter, argument in zip(definition.parameters, term.arguments, strict=False)
            if isinstance(argument, float | int)
        }
        if term.name in DATED and self._as_of is not None:
            constants[END_OF_LOG] = sql(f"{self._as_of:d}")
        return self.signals.output(name, self.signals.formula(definition, given, **constants))

    def _stored(self, signal: Signal) -> Sql:
        """A table that is out of date stops the query, as a pair that it lacks would escape the rule."""
        value = column(stored_column(signal), LOSSES)
        if needs_accounts(signal):
            return value
        why = concat("Write the table of signals again. It lacks a pair of the item ", column(ITEM))
        lacking = sql("CAST(x AS DOUBLE)", x=self.dialect.idiom("fail", why))
        return sql("CASE WHEN x IS NULL THEN y ELSE z END", x=column(_FOUND, LOSSES), y=lacking, z=value)

    def _over_events(self, condition: OverEvents) -> Sql:
        hint = f"any {condition.condition.brief}"
        holds = sql("CASE WHEN x THEN 1 ELSE 0 END", x=self._rows.condition(condition.condition))
        found = self.signals.fold("max", holds, hint)
        return self.signals.output(found.name, found).eq(int(condition.quantifier == "any"))

    def steps(self, losses: exp.Table | None) -> Steps:
        """From `ra_events` to `ra_signals`, and the percentiles."""
        steps = self.signals.steps(self._rows.joined(exp.select().from_(EVENTS)))
        if losses is not None:
            signals = steps.pop(SIGNALS)
            assert isinstance(signals, exp.Select)
            keys = {key: self.dialect.template("text", _quoted(key)) for key in (USER, ITEM)}
            used = dict.fromkeys(each.name for each in signals.find_all(exp.Column) if each.table == LOSSES)
            # Grouped, so that a table that was loaded twice cannot repeat a row of the log.
            values = {name: sql("MAX(x)", x=_quoted(name)) for name in used} | {_FOUND: literal(1)}
            steps[LOSSES] = select(keys | values, losses).group_by("1", "2")
            same = [column(key, "ra_pairs").eq(column(key, LOSSES)) for key in keys]
            steps[SIGNALS] = signals.join(LOSSES, exp.and_(*same), join_type="left")
        return self._rows.percentile_steps() | steps | self.percentile_steps()
