"""The first steps of every query: from a table in someone's engine, to the rows that are interactions."""

from collections.abc import Iterator
from itertools import count

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import DERIVED, Dialect, Names, Sql, Steps, column, concat, literal, select, sql
from ruleagent.logs.times import FEW
from ruleagent.rules.signals.query import EVENTS, ITEM, TIME, USER
from ruleagent.rules.signals.terms import Column
from ruleagent.scoring.sql.conditions import RowTranslator
from ruleagent.scoring.sql.factors import Columns
from ruleagent.scoring.sql.needs import Needs
from ruleagent.scoring.sql.source import LOG, Source, double, operation

# With a history: whether a row is the log's own; and the steps with all rows of both, and with each once.
NEW, READ, ONCE = "ra_new", "ra_read", "ra_once"
_ROWS, _TIME_TEXT = "ra_rows", "ra_time_text"
_MOST_EXPANSIONS = 100


class EventQuery:
    """Ask for columns, and then for the steps that read them."""

    def __init__(
        self, needs: Needs, dialect: Dialect, log: Source, names: Names, history: Source | None = None
    ) -> None:
        self._needs, self._dialect, self._log, self._names, self._history = (
            needs,
            dialect,
            log,
            names,
            history,
        )
        self._formulas = {each.name: each for each in needs.formulas}
        self._read: dict[str, tuple[str, Cast]] = {}
        self._keys = [USER, ITEM, *[TIME] * (log.time is not None)]
        self._rows = self.translator(_ROWS)
        self._keep = self._rows.condition(needs.keep) if needs.keep else None
        for name in (name for each in needs.formulas for name in each.columns):
            self.value(name, "number")
        self._fault = None if log.checked else self._first_fault()

    def translator(self, step: str) -> RowTranslator:
        return RowTranslator(step, self._dialect, self._names, self._log.roles, self.value)

    def value(self, name: str, to: Cast) -> Sql:
        """A column, as `ra_events` has it."""
        if name not in self._formulas:
            to = "text" if to == "cell" and not self._log.checked else to
            alias = self._names.of((Column(name), to), name if to == "number" else f"{name} as {to}")
            self._read[alias] = name, to
            return column(alias)
        if to in ("time", "text"):
            raise InputError(f"{name} comes from --derive, so it is a number. Compare it with a number.")
        return column(self._names.of(Column(name), name))

    def steps(self) -> Steps:
        """Up to `ra_events`: the rows that are interactions."""
        every: exp.Query = self._rows_of(self._log, new=True).where(*(side.check for side in self._log.sides))
        if self._history is not None:
            every = every.union(self._rows_of(self._history, new=False), distinct=False)
        usable = [sql("x IS NOT NULL", x=column(key)) for key in self._keys]
        steps: Steps = {**self._log.side_steps, READ: every}
        if self._fault is not None:
            steps["ra_first_fault"] = select({"ra_fault": self._fault}, READ)
            fails = sql(
                "CASE WHEN ra_fault IS NULL THEN 0 ELSE x END",
                x=self._dialect.idiom("fail", column("ra_fault")),
            )
            usable.append(exp.select(fails).from_("ra_first_fault").subquery().eq(0))
        steps |= self._without_overlap() if self._history else {}
        last = ONCE if self._history else READ
        # A step for each, as a formula that is written into the next would double with every one.
        for number, formula in enumerate(self._needs.formulas, 1):
            result = formula.evaluate(lambda name: self.value(name, "number"), double, operation)
            added = exp.alias_(result, self.value(formula.name, "number").this)
            steps[f"{DERIVED}{number}"], last = exp.select("*", added).from_(last), f"{DERIVED}{number}"
        rows = exp.select("*").from_(last).where(*usable)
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
        query = log.under(exp.select(*outputs), self._keep is not None, self._keep is not None)
        usable = [self._in_place(self._keep)] if self._keep else []
        if log.time_text is not None:
            # Shorter than reading each time again.
            unread = select({_TIME_TEXT: column(_TIME_TEXT)}, READ).where(f"{TIME} IS NULL").distinct()
            query = query.join(
                unread.subquery("ra_unread"),
                column(_TIME_TEXT, "ra_unread").eq(log.time_text),
                join_type="left",
            )
            usable.append(self.has_time())
        # Within the key, so that every engine sees a plain equality to join on.
        user = exp.case().when(exp.and_(*usable), log.user) if usable else log.user
        same = exp.and_(column(USER, pairs).eq(user), column(ITEM, pairs).eq(log.item))
        return self._rows.joined(query).join(pairs, same, join_type="left")

    def has_time(self) -> Sql:
        """For a row of `beside`."""
        if (text := self._log.time_text) is None:
            return exp.true()
        return sql("x IS NOT NULL AND y IS NULL", x=text, y=column(_TIME_TEXT, "ra_unread"))

    def _first_fault(self) -> Sql:
        """The message with which `apply` would refuse the rows of `ra_read`, or null."""
        case = exp.case().when(sql("COUNT(*) = 0"), exp.null())
        for holds, message in self._faults():
            case.when(self._dialect.on_one_line(holds), self._dialect.on_one_line(message), copy=False)
        return case

    def _faults(self) -> Iterator[tuple[Sql, Sql]]:
        roles, rows = self._log.roles, self.translator(READ)
        usable = exp.and_(*(sql("x IS NOT NULL", x=column(key)) for key in self._keys))

        def rows_where(*conditions: Sql) -> Sql:
            return sql("COUNT(CASE WHEN x THEN 1 END)", x=exp.and_(*conditions))

        def example(cell: Sql, where: Sql) -> Sql:
            return sql("MIN(CASE WHEN x THEN y END)", x=where, y=cell)

        if roles.time is not None:
            unread = sql(f"{_TIME_TEXT} IS NOT NULL AND {TIME} IS NULL")
            many = sql(f"x > {FEW} * COUNT(*)", x=rows_where(unread))
            yield (
                many,
                concat(
                    f"Over {FEW:.0%} of {roles.time} cannot be read as times, such as ",
                    example(column(_TIME_TEXT), unread),
                ),
            )
        yield (
            rows_where(usable).eq(0),
            literal(f"No row has all of {', '.join(roles.names[:3])}. Check those columns."),
        )
        for fault in (each for each in self._needs.faults(roles) if each.refuses):
            present = [exp.and_(usable, rows.condition(each)) for each in fault.present]
            holds: list[Sql] = [rows_where(each) > 0 for each in present]
            holds += [rows_where(usable, rows.condition(fault.absent)).eq(0)] if fault.absent else []
            yield (
                exp.and_(*holds),
                concat(
                    fault.problem,
                    *(example(self.value(fault.column, "cell"), each) for each in present[:1]),
                    fault.remedy,
                ),
            )

    def _without_overlap(self) -> Steps:
        """A row that both have counts once, if the history covers the log. If not, it is a repeat.

        With times, it must have most of the log's rows up to its own end. Without, it must have all.
        """
        names = [*self._keys, *self._read]
        # BigQuery cannot partition by a double.
        alike = ", ".join([*self._keys, *(f"CAST({column(name).sql()} AS TEXT)" for name in self._read)])
        windows = {
            "ra_copy": f"ROW_NUMBER() OVER (PARTITION BY {alike}, {NEW} ORDER BY {NEW})",
            "ra_in_log": f"SUM({NEW}) OVER (PARTITION BY {alike})",
            "ra_in_history": f"SUM(1 - {NEW}) OVER (PARTITION BY {alike})",
        }
        counted = exp.select("*", *(exp.alias_(sql(each), name) for name, each in windows.items())).from_(
            READ
        )
        own = exp.select(*map(column, (*names, NEW)))
        if self._log.time is None:
            apart = f"(SELECT MAX(ra_in_log - ra_in_history) > 0 OR SUM({NEW}) < 2 FROM ra_copies)"
        else:
            end = f"(SELECT MAX({TIME}) FROM ra_copies WHERE {NEW} = 0)"
            shared = "SUM(CASE WHEN ra_copy <= ra_in_history THEN 1 ELSE 0 END)"
            apart = f"(SELECT 2 * {shared} <= COUNT(*) FROM ra_copies WHERE {NEW} = 1 AND {TIME} <= {end})"
        once = own.from_("ra_copies").where(f"{NEW} = 1 OR ra_copy > ra_in_log OR {apart}")
        if self._log.time is None:
            return {"ra_copies": counted, ONCE: once}
        start = f"(SELECT MIN({TIME}) FROM {READ} WHERE {NEW} = 1)"
        earlier = own.from_(READ).where(f"{TIME} < {start}")
        return {"ra_copies": counted.where(f"{TIME} >= {start}"), ONCE: once.union(earlier, distinct=False)}

    def _in_place(self, condition: Sql) -> Sql:
        """A condition on `ra_rows`, as one on the log's own table."""
        derived, expansions = (
            {self.value(name, "number").name: each for name, each in self._formulas.items()},
            count(),
        )

        def meaning(alias: str) -> Sql:
            if alias in self._rows.percentiles:
                return column(alias, self._rows.percentile_step)
            if alias not in derived:
                return self._log.cast(*self._read[alias]).copy()
            if next(expansions) == _MOST_EXPANSIONS:
                raise InputError(
                    f"The formulas in keep use each other over {_MOST_EXPANSIONS} times. Flatten them."
                )
            return derived[alias].evaluate(
                lambda name: meaning(self.value(name, "number").name), double, operation
            )

        return condition.transform(lambda node: meaning(node.name) if isinstance(node, exp.Column) else node)

    def _rows_of(self, source: Source, new: bool) -> exp.Select:
        named: Columns = {USER: source.user, ITEM: source.item} | (
            {} if source.time is None else {TIME: source.time}
        )
        named |= {} if source.time_text is None else {_TIME_TEXT: source.time_text}
        named |= {alias: source.cast(*each) for alias, each in self._read.items()}
        return source.under(select(named | ({NEW: literal(int(new))} if self._history else {}), LOG))
