"""The first steps of every query: from a table in someone's engine, to the rows that are interactions."""

from itertools import count

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.io.dialects import DERIVED, Names, Sql, Steps, column, literal, select, sql
from ruleagent.signals.query import EVENTS, ITEM, TIME, USER
from ruleagent.signals.terms import Column
from ruleagent.sql.conditions import RowTranslator
from ruleagent.sql.factors import Columns
from ruleagent.sql.needs import Needs
from ruleagent.sql.source import LOG, Source, Value, double, operation

# With a history: whether a row is the log's own.
NEW = "ra_new"
_ROWS = "ra_rows"
_MOST_EXPANSIONS = 100


class EventQuery:
    def __init__(self, needs: Needs, log: Source, names: Names, history: Source | None = None) -> None:
        self._needs, self._log, self._names, self._history = needs, log, names, history
        # Each column, as `ra_events` has it.
        self.values = {
            name: Value(
                column(self._alias(name)), value.kind, value.time and column(self._alias(name, as_time=True))
            )
            for name, value in log.values.items()
        } | {each.name: Value(column(self._alias(each.name)), "number") for each in needs.formulas}
        self._rows = RowTranslator(_ROWS, names, self.values, log.time_column)
        self._keep = self._rows.condition(needs.keep) if needs.keep else None

    def steps(self) -> Steps:
        """Up to `ra_events`: the rows that are interactions."""
        every: exp.Query = self._read(self._log, new=True).where(*(side.check for side in self._log.sides))
        if self._history is not None:
            every = every.union(self._read(self._history, new=False), distinct=False)
        whole = [
            sql("x IS NOT NULL", x=column(key))
            for key in (USER, ITEM, *[TIME] * (self._log.time is not None))
        ]
        steps: Steps = {**self._log.side_steps, "ra_read": every}
        # A step for each, as a formula that is written into the next would double with every one.
        for number, formula in enumerate(self._needs.formulas, 1):
            result = formula.evaluate(lambda name: self.values[name].sql, double, operation)
            added = exp.alias_(result, column(self._alias(formula.name)).this)
            steps[f"{DERIVED}{number}"] = exp.select("*", added).from_(list(steps)[-1])
        rows = exp.select("*").from_(list(steps)[-1]).where(*whole)
        if not self._rows.percentiles:
            return steps | {EVENTS: rows.where(self._keep)}
        kept = self._rows.joined(exp.select(f"{_ROWS}.*").from_(_ROWS)).where(self._keep)
        return {**steps, _ROWS: rows, **self._rows.percentile_steps(), EVENTS: kept}

    def steps_for_rows(self) -> Steps:
        """What `beside` needs where the pairs are a table: only percentiles of `keep`, if it has any."""
        return self.steps() if self._rows.percentiles else {}

    def beside(self, pairs: str, *outputs: Sql) -> exp.Select:
        """Every row of the log, joined to its row of `pairs` unless it is skipped."""
        log = self._log
        usable = [each for each in (log.has_time, self._keep and self._in_place(self._keep)) if each]
        # Within the key, so that every engine sees a plain equality to join on.
        user = exp.case().when(exp.and_(*usable), log.user) if usable else log.user
        same = exp.and_(column(USER, pairs).eq(user), column(ITEM, pairs).eq(log.item))
        query = log.under(exp.select(*outputs), with_sides=self._keep is not None)
        return self._rows.joined(query).join(pairs, same, join_type="left")

    def _in_place(self, condition: Sql) -> Sql:
        """A condition on `ra_rows`, as one on the log's own table."""
        meanings = self._by_alias(self._log)
        meanings |= {name: column(name, self._rows.percentile_step) for name in self._rows.percentiles}
        formulas, expansions = {self._alias(each.name): each for each in self._needs.formulas}, count()

        def meaning(alias: str) -> Sql:
            if alias not in formulas:
                return meanings[alias].copy()
            if next(expansions) == _MOST_EXPANSIONS:
                raise InputError(
                    f"The formulas in keep use each other over {_MOST_EXPANSIONS} times. Flatten them."
                )
            return formulas[alias].evaluate(lambda name: meaning(self._alias(name)), double, operation)

        return condition.transform(lambda node: meaning(node.name) if isinstance(node, exp.Column) else node)

    def _read(self, source: Source, new: bool) -> exp.Select:
        named = {USER: source.user, ITEM: source.item} | ({} if source.time is None else {TIME: source.time})
        named |= self._by_alias(source)
        return source.under(select(named | ({NEW: literal(int(new))} if self._history else {}), LOG))

    def _alias(self, name: str, as_time: bool = False) -> str:
        return (
            self._names.of(("time", name), f"{name} as time")
            if as_time
            else self._names.of(Column(name), name)
        )

    def _by_alias(self, source: Source) -> Columns:
        values = source.values.items()
        times = {self._alias(name, as_time=True): value.time for name, value in values if value.time}
        return {self._alias(name): value.sql for name, value in values} | times
