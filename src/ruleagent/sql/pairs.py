"""Conditions on pairs in SQL, which ask for the signals that they need as they are written."""

from sqlglot import exp

from ruleagent.data.casts import Cast
from ruleagent.io.dialects import Names, Sql, Steps, column, concat, literal, select, sql
from ruleagent.rules.conditions import OverEvents
from ruleagent.signals.behaviour import DATED, END_OF_LOG
from ruleagent.signals.catalogue import CATALOGUE, is_stored, needs_accounts, write_term
from ruleagent.signals.query import EVENTS, ITEM, SIGNALS, USER, SignalQuery
from ruleagent.signals.terms import Column, Signal, column_of
from ruleagent.sql.conditions import RowTranslator, Translator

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
