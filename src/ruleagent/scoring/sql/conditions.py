"""Translates conditions on rows and on pairs to SQL. A comparison with null is never true there either."""

from collections.abc import Callable
from textwrap import shorten
from typing import Any

from sqlglot import exp

from ruleagent.logs.arithmetic import fold_arithmetic
from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import (
    Aliases,
    Dialect,
    Sql,
    Steps,
    column,
    commented,
    concat,
    is_filled,
    literal,
    matches,
    select,
    sql,
)
from ruleagent.logs.roles import Roles
from ruleagent.logs.values import format_number
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents, conditions_within
from ruleagent.rules.matching import pair_only_error
from ruleagent.rules.schema import DropRule, Rule
from ruleagent.rules.signals.behaviour import DATED, END_OF_LOG
from ruleagent.rules.signals.catalogue import CATALOGUE, is_stored, needs_accounts, write_term
from ruleagent.rules.signals.query import EVENTS, ITEM, SIGNALS, USER, SignalQuery
from ruleagent.rules.signals.terms import Arithmetic, Column, Percentile, Signal, Term, column_of
from ruleagent.rules.types import assume_types, resolve_types
from ruleagent.scoring.sql.cells import finite

# The steps that read the table of stored signals: for each pair, and for each account.
_STORED, _ACCOUNTS = "ra_losses", "ra_accounts"
_FOUND = "ra_found"
# In characters, of a condition in a comment.
_LONGEST_QUOTE = 100
# Tables of stored signals hold `fit` under this name. A pair that has none gets the middle rank.
FIT_COLUMN, NEUTRAL_FIT = "ra_evidence", 0.5


def double(number: float) -> Sql:
    """A literal of type double. Engines read a bare 0.5 as a decimal, and divide integers differently."""
    return as_double(literal(number))


def as_double(number: Sql) -> Sql:
    return sql("CAST(x AS DOUBLE)", x=number)


def arithmetic(tree: Arithmetic | str | float, operand: Callable[[Any], Sql]) -> Sql:
    """SQL for a tree of arithmetic, given a double for each operand. A division by zero gives null."""

    def operation(sign: str, left: Sql, right: Sql) -> Sql:
        # Beside a double, a constant becomes one.
        left = as_double(left) if left.is_number and right.is_number else left
        may_be_zero = sign == "/" and not (right.is_number and right.to_py())
        return sql("a / NULLIF(b, 0)" if may_be_zero else f"a {sign} b", a=left, b=right)

    result = fold_arithmetic(tree, operand, literal, operation)
    return as_double(result) if result.is_number else result


def described(node: Sql, rule: Rule | DropRule) -> Sql:
    """The node, with a comment that names its rule: by its label, or else by what it reads."""
    follows = f"by {rule.by}" if isinstance(rule, Rule) and rule.by else ""
    written = ", where ".join(filter(None, (follows, rule.when and shorten(rule.when, _LONGEST_QUOTE))))
    # A star could end the comment.
    return commented(node, f"Rule {rule.id}: {rule.label or written.replace('*', 'times')}")


def stored_column(signal: Signal) -> str:
    """A signal's column in a table of stored signals. Only the signal decides, so a table outlives edits."""
    if needs_accounts(signal):
        return signal.name + "_rated" * bool(signal.arguments)
    return write_term(signal).translate(str.maketrans("(, .-", "____m", "+)"))


def account_signal(signal: Signal) -> Sql:
    """SQL for an account's suspicion, in a step that `join_accounts` is given."""
    return column(stored_column(signal), _ACCOUNTS)


def join_accounts(query: exp.Select, user: Sql, stored: exp.Table, dialect: Dialect) -> exp.Select:
    """Joins each `account_signal` that a query reads by the account, so that its new pairs have it too."""
    if not (used := [node.name for node in query.find_all(exp.Column) if node.table == _ACCOUNTS]):
        return query
    accounts = _stored_by_keys(stored, {"ra_account": USER}, used, dialect).subquery(_ACCOUNTS)
    return query.join(accounts, user.eq(column("ra_account", _ACCOUNTS)), join_type="left")


def _stored_by_keys(stored: exp.Table, keys: dict[str, str], used: list[str], dialect: Dialect) -> exp.Select:
    """Selects these stored signals for each value of the keys, which are given with their new names."""
    # Quoted, as every name in a user's table is, so that an engine that folds case treats them alike.
    ids = {name: dialect.template("text", exp.column(key, quoted=True)) for name, key in keys.items()}
    # Grouped, so that a table that was loaded twice cannot repeat a row of the log.
    values = {name: sql("MAX(x)", x=exp.column(name, quoted=True)) for name in used}
    return select(ids | values, stored).group_by(*(str(place + 1) for place in range(len(keys))))


def one_if(condition: Sql) -> Sql:
    """SQL for 1 where a condition holds, and else 0."""
    return sql("CASE WHEN x THEN 1 ELSE 0 END", x=condition)


class Translator:
    """Translates conditions on the rows of one step of a query to SQL, and writes steps for percentiles."""

    def __init__(
        self, step: str, dialect: Dialect, names: Aliases, roles: Roles, cast: Callable[[str, Cast], Sql]
    ) -> None:
        self._step, self.dialect, self._names, self.roles, self._cast = step, dialect, names, roles, cast
        self.percentile_step = f"{step}_percentiles"
        # The values that are ranked, and for each percentile's name, which of them and at what rank.
        self._ranked: dict[Term, Sql] = {}
        self.percentiles: dict[str, tuple[int, Percentile]] = {}

    def _operand(self, term: Column | Signal, to: Cast) -> Sql:
        """SQL for a column as the given type. A single row has no signals."""
        if not isinstance(term, Column):
            raise pair_only_error(write_term(term))
        return self._cast(term.name, to)

    def _over_events(self, condition: OverEvents) -> Sql:
        """Refuses `any(...)` and `none(...)`, which only a pair can satisfy."""
        raise pair_only_error(str(condition))

    def value(self, term: Term, to: Cast = "number") -> Sql:
        """SQL for the value of a column, a signal or arithmetic on them."""
        if not isinstance(term, Arithmetic):
            return self._operand(term, to)
        result = arithmetic(term, self.double)
        return result if self.dialect.typed else finite(result)

    def double(self, term: Term) -> Sql:
        """SQL for a term's value as a double. A typed query has cast its columns once, as it read them."""
        return self.value(term) if self.dialect.typed else as_double(self.value(term))

    def condition(self, condition: Condition) -> Sql:
        """SQL for whether a condition holds."""
        match condition:
            case Junction(word, parts):
                return (exp.and_ if word == "and" else exp.or_)(*map(self.condition, parts), copy=False)
            case OverEvents():
                return self._over_events(condition)
        if condition.cast is None and self.dialect.typed:
            return self.condition(assume_types(condition, self.roles))
        if condition.cast is None:
            return self.condition(resolve_types(condition, self.roles).condition)
        return self._comparison(self.value(condition.term, condition.cast), condition)

    def _comparison(self, value: Sql, test: Comparison) -> Sql:
        """SQL that compares `value` with the test's constant, list, pattern or percentile."""
        operator, against = test.operator, test.value
        if against is None:
            return is_filled(value) if operator == "is not null" else sql(f"x {operator}", x=value)
        if operator.startswith("not "):
            return exp.not_(self._comparison(value, test.opposite()), copy=False)
        if isinstance(against, tuple):
            return self.dialect.is_in(value, against)
        if isinstance(against, Percentile):
            return sql(f"x {operator} y", x=value, y=self.percentile(test.term, against))
        if operator == "contains":
            return sql("x > 0", x=exp.StrPosition(this=value.copy(), substr=literal(against)))
        if operator == "matches":
            return matches(value, str(against))
        constant = self.dialect.moment(float(against)) if test.cast == "time" else literal(against)
        return sql(f"x {operator} y", x=value, y=constant)

    def percentile(self, term: Term, rank: Percentile) -> Sql:
        """The column that will hold a percentile of a term, which `percentile_steps` then computes."""
        name = self._names.of((self._step, term, rank), f"{write_term(term)} {rank}")
        self._ranked[term] = self.value(term)
        self.percentiles[name] = (list(self._ranked).index(term), rank)
        return column(name)

    def percentile_steps(self) -> Steps:
        """The steps that compute the requested percentiles by nearest rank, as engines' own disagree.

        All share one pass: Spark computes a step anew for each step that reads it.
        """
        if not self.percentiles:
            return {}
        which, value = column("ra_which"), exp.case("ra_which")
        for number, ranked in enumerate(self._ranked.values()):
            value.when(literal(number), ranked, copy=False)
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
            ranks: select(counts, values)
            .where(is_filled(column("ra_value")))
            .group_by("ra_which", "ra_value"),
            self.percentile_step: select(least, ranks),
        }

    def join_percentiles(self, query: exp.Select) -> exp.Select:
        """The query, joined to the one row of percentiles if any were requested."""
        return query.join(self.percentile_step, join_type="cross") if self.percentiles else query


class PairTranslator(Translator):
    """Translates conditions on user-item pairs to SQL, and collects the signals that they need.

    With `as_of`, in microseconds, ages count from then and not from the end of the log. A later pair has 0.
    """

    def __init__(self, rows: Translator, as_of: int | None) -> None:
        super().__init__(SIGNALS, rows.dialect, rows._names, rows.roles, rows._cast)
        self._rows, self._as_of = rows, as_of
        self.signals = SignalQuery(rows.dialect, rows.roles.time is not None, rows._names)

    def _operand(self, term: Column | Signal, to: Cast) -> Sql:
        """The column that will hold a pair's signal, or the latest value of one of the log's columns."""
        hint, of = (
            write_term(term) + f" as {to}" * (to != "number" and not self.dialect.typed),
            column_of(term),
        )
        name = self._names.of((term, to), hint)
        if name in self.signals.outputs:
            return column(name)
        given = self._cast(of.name, to) if of else None
        if isinstance(term, Column):
            assert given is not None
            return self.signals.output(name, self.signals.fold("last", given, f"latest {hint}"))
        if is_stored(term):
            return self.signals.output(name, self._stored_signal(term))
        for counted in conditions_within(term):
            count = self.signals.fold("sum", one_if(self._rows.condition(counted)), f"{hint} events")
            return self.signals.output(name, count)
        definition = CATALOGUE[term.name]
        constants: dict[str, Sql] = {
            parameter: literal(argument)
            for parameter, argument in zip(definition.parameters, term.arguments, strict=False)
            if isinstance(argument, float | int)
        }
        if term.name in DATED and self._as_of is not None:
            constants[END_OF_LOG] = self.dialect.moment(self._as_of)
        return self.signals.output(name, self.signals.formula(definition, given, **constants))

    def double(self, term: Term) -> Sql:
        """In a typed query, a signal is cast once, in the step that computes it. A count is an integer."""
        value = super().double(term)
        if self.dialect.typed and isinstance(term, Signal) and not column_of(term):
            computed = self.signals.outputs[value.name]
            if not any(cast.is_type("double") for cast in computed.find_all(exp.Cast)):
                self.signals.output(value.name, as_double(computed))
        return value

    def _stored_signal(self, signal: Signal) -> Sql:
        """SQL for a signal from the joined table. A missing pair stops the query, or it would escape."""
        if needs_accounts(signal):
            return account_signal(signal)
        value = column(stored_column(signal), _STORED)
        why = concat("Write the table of signals again. It lacks a pair of the item ", column(ITEM))
        lacking = sql("CAST(x AS DOUBLE)", x=self.dialect.idiom("fail", why))
        found = column(_FOUND, _STORED)
        return sql("CASE WHEN x IS NULL THEN y ELSE z END", x=found, y=lacking, z=value)

    def stored_fit(self) -> Sql:
        """The column that will hold a pair's fit from the table of stored signals, or a neutral one."""
        fit = sql("COALESCE(x, y)", x=column(FIT_COLUMN, _STORED), y=literal(NEUTRAL_FIT))
        return self.signals.output(FIT_COLUMN, fit)

    def _over_events(self, condition: OverEvents) -> Sql:
        """SQL for whether any, or none, of a pair's events satisfy a condition."""
        hint = f"any {condition.condition.brief}"
        found = self.signals.fold("max", one_if(self._rows.condition(condition.condition)), hint)
        return self.signals.output(found.name, found).eq(int(condition.quantifier == "any"))

    def steps(self, stored: exp.Table | None) -> Steps:
        """The steps from `ra_events` to `ra_signals`, joined to any `stored` signals, and the percentiles."""
        steps = self.signals.steps(self._rows.join_percentiles(exp.select().from_(EVENTS)))
        if stored is not None:
            signals = steps.pop(SIGNALS)
            assert isinstance(signals, exp.Select)
            if used := [node.name for node in signals.find_all(exp.Column) if node.table == _STORED]:
                used = [name for name in used if name != _FOUND]
                by_pair = _stored_by_keys(stored, {USER: USER, ITEM: ITEM}, used, self.dialect)
                steps[_STORED] = by_pair.select(exp.alias_(literal(1), _FOUND))
                same = [column(key, "ra_pairs").eq(column(key, _STORED)) for key in (USER, ITEM)]
                signals = signals.join(_STORED, exp.and_(*same), join_type="left")
            steps[SIGNALS] = join_accounts(signals, column(USER, "ra_pairs"), stored, self.dialect)
        return self._rows.percentile_steps() | steps | self.percentile_steps()
