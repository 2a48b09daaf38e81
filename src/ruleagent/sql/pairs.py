"""Conditions on pairs in SQL, which ask for the signals that they need as they are written."""

from sqlglot import exp

from ruleagent.io.dialects import Dialect, Names, Sql, Steps, column, literal, select, sql
from ruleagent.rules.conditions import OverEvents
from ruleagent.signals.behaviour import DATED, END_OF_LOG
from ruleagent.signals.catalogue import CATALOGUE, is_stored, needs_accounts, needs_numbers, write_term
from ruleagent.signals.query import EVENTS, ITEM, SIGNALS, USER, Fold, SignalQuery
from ruleagent.signals.terms import Column, Signal, Term, column_of, columns_of
from ruleagent.sql.conditions import RowTranslator, Translator
from ruleagent.sql.source import Source, Value

LOSSES = "ra_losses"
# The column of a pair's support in a table of a model's signals. Saved tables have this name.
SUPPORT = "ra_evidence"
NEUTRAL_SUPPORT = 0.5
# Whole numbers in a column of floats are 7 to `apply`, and 7.0 to most engines.
_LESS_POINT_ZERO = "CASE WHEN x LIKE '%.0' THEN SUBSTRING(x, 1, LENGTH(x) - 2) ELSE x END"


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

    def __init__(
        self, dialect: Dialect, log: Source, names: Names, values: dict[str, Value], as_of: int | None
    ) -> None:
        super().__init__(SIGNALS, names, log.time_column)
        self._rows = RowTranslator(EVENTS, names, values, log.time_column)
        self._as_of = as_of
        self.signals = SignalQuery(dialect, log.time is not None, names)

    def time(self, term: Term) -> Sql:
        of = columns_of(term)[0]
        how: Fold = "last" if isinstance(term, Column) else "min" if term == Signal("min", (of,)) else "max"
        folded = self.signals.fold(how, self._rows.time(of), f"{how} time {of.name}")
        return self.signals.output(folded.name, folded)

    def _operand(self, term: Column | Signal) -> Value:
        name, of = self._names.of(term, write_term(term)), column_of(term)
        given = self._rows.value(of) if of else None
        if isinstance(term, Column):
            assert given is not None
            last = self.signals.fold("last", given.sql, f"latest {term.name}")
            return Value(self.signals.output(name, last), given.kind)
        if given and given.kind == "text":
            raise needs_numbers(term)
        if is_stored(term):
            return Value(self.signals.output(name, column(stored_column(term), LOSSES)), "number")
        definition = CATALOGUE[term.name]
        constants: dict[str, Sql] = {
            parameter: literal(argument)
            for parameter, argument in zip(definition.parameters, term.arguments, strict=False)
            if isinstance(argument, float | int)
        }
        if term.name in DATED and self._as_of is not None:
            constants[END_OF_LOG] = sql(f"{self._as_of:d}")
        formula = self.signals.formula(definition, given.sql if given else None, **constants)
        return Value(self.signals.output(name, formula), "number")

    def _over_events(self, condition: OverEvents) -> Sql:
        hint = f"any {condition.condition}"
        holds = sql("CASE WHEN x THEN 1 ELSE 0 END", x=self._rows.condition(condition.condition))
        found = self.signals.fold("max", holds, hint)
        return self.signals.output(found.name, found).eq(int(condition.quantifier == "any"))

    def steps(self, losses: exp.Table | None, exact_ids: bool) -> Steps:
        """From `ra_events` to `ra_signals`, and the percentiles."""
        steps = self.signals.steps(self._rows.joined(exp.select().from_(EVENTS)))
        if losses is not None:
            signals = steps.pop(SIGNALS)
            assert isinstance(signals, exp.Select)
            as_key = "x" if exact_ids else _LESS_POINT_ZERO
            keys = {key: sql(as_key, x=sql("CAST(x AS TEXT)", x=_quoted(key))) for key in (USER, ITEM)}
            used = dict.fromkeys(each.name for each in signals.find_all(exp.Column) if each.table == LOSSES)
            # Grouped, so that a table that was loaded twice cannot repeat a row of the log.
            values = {name: sql("MAX(x)", x=_quoted(name)) for name in used}
            steps[LOSSES] = select(keys | values, losses).group_by("1", "2")
            same = [sql(as_key, x=column(key, "ra_pairs")).eq(column(key, LOSSES)) for key in keys]
            steps[SIGNALS] = signals.join(LOSSES, exp.and_(*same), join_type="left")
        return self._rows.percentile_steps() | steps | self.percentile_steps()
