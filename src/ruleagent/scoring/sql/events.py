"""The first steps of every query: from a table in some engine, to the rows that are interactions."""

from collections.abc import Iterable
from itertools import count

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import (
    DERIVED,
    Aliases,
    Sql,
    Steps,
    column,
    commented,
    concat,
    is_filled,
    literal,
    select,
    sql,
)
from ruleagent.logs.times import MAX_BAD_SHARE
from ruleagent.rules.signals.query import EVENTS, ITEM, TIME, USER
from ruleagent.rules.signals.terms import Column
from ruleagent.scoring.sql.conditions import Translator, arithmetic
from ruleagent.scoring.sql.drops import DROP, KEPT, KEY, MARKED, NEW, DropQuery
from ruleagent.scoring.sql.source import LOG, EventSource

# With a history, the steps with all rows of both, and with each once.
ALL_ROWS, DEDUPLICATED = "ra_read", "ra_once"
_ROWS, _TIME_TEXT, _RECORD = "ra_rows", "ra_time_text", "ra_record"
# Formulas that use each other are inlined in `keep`, where they may double at each level.
_MOST_EXPANSIONS = 100
# No cell is likely to hold it.
_BETWEEN_CELLS = "|~ra~|"


class EventQuery:
    """Builds the SQL steps that read a log's usable rows. Ask for columns by `value`, then for `steps`."""

    def __init__(
        self, log: EventSource, history: EventSource | None = None, stored: exp.Table | None = None
    ) -> None:
        """`stored` is the table of signals, in which a drop rule looks up accounts."""
        needs = self._needs = log.needs
        self._log, self._history, self._dialect, self._names = log, history, log.dialect, Aliases()
        self._formulas = {formula.name: formula for formula in needs.formulas}
        self._read: dict[str, tuple[str, Cast]] = {}
        self._keys = [USER, ITEM, *[TIME] * (log.time is not None)]
        # A typed query takes each row along as one record, rather than find it again by a key of its cells.
        has_row_tests, can_pack = bool(needs.keep or needs.rules.drop), self._dialect.has("pack")
        self.carries_rows = self._dialect.typed and has_row_tests and can_pack and history is None
        self._rows = self.translator(_ROWS)
        self._keep = self._rows.condition(needs.keep) if needs.keep else None
        self.keep_has_percentiles = bool(self._rows.percentiles)
        for name in (name for formula in needs.formulas for name in formula.columns):
            self.value(name, "number")
        self._drops = DropQuery(needs, self._rows, history is not None, stored, not self.carries_rows)
        # Rows that agree in these share their fate, but for the first of a set of duplicates.
        self._deciding_columns = list(dict.fromkeys(name for name, _ in self._read.values()))
        self._fault = None if log.validated or self._dialect.typed else self._first_fault()

    def translator(self, step: str) -> Translator:
        """A translator of conditions on the rows of that step, whose columns this query then reads."""
        return Translator(step, self._dialect, self._names, self._log.roles, self.value)

    def value(self, name: str, to: Cast) -> Sql:
        """The column of `ra_events` that will hold a column of the log, or a derived one, as that type."""
        if name not in self._formulas:
            usual = self._log.usual_cast(name)
            to = usual if to == "cell" else to
            is_bare = to == (usual if self._dialect.typed else "number")
            alias = self._names.of((Column(name), to), name if is_bare else f"{name} as {to}")
            if self._dialect.typed and (name, to) == (self._log.roles.time, "time"):
                alias = TIME
            self._read[alias] = name, to
            return column(alias)
        if to in ("time", "text"):
            raise InputError(f"{name} comes from --derive, so it is a number. Compare it with a number.")
        return column(self._names.of((Column(name), "number"), name))

    def steps(self) -> Steps:
        """The steps up to `ra_events`, which has the interactions that are not dropped."""
        every: exp.Query = self._select_events(self._log, new=True).where(*self._log.side_checks)
        if self._history is not None:
            every = every.union(self._select_events(self._history, new=False), distinct=False)
        usable = [is_filled(column(key)) for key in self._keys]
        steps: Steps = {**self._log.side_steps, ALL_ROWS: every}
        if self._fault is not None:
            steps["ra_first_fault"] = select({"ra_fault": self._fault}, ALL_ROWS)
            error = self._dialect.idiom("fail", column("ra_fault"))
            fails = sql("CASE WHEN ra_fault IS NULL THEN 0 ELSE x END", x=error)
            usable.append(exp.select(fails).from_("ra_first_fault").subquery().eq(0))
        steps |= self._deduplication_steps() if self._history else {}
        last = DEDUPLICATED if self._history else ALL_ROWS
        # A step for each, as a formula that is written into the next would double with every one.
        for number, formula in enumerate(self._needs.formulas, 1):
            result = arithmetic(formula.tree, lambda name: self.value(name, "number"))
            added = exp.alias_(result, self.value(formula.name, "number").this)
            steps[f"{DERIVED}{number}"], last = exp.select("*", added).from_(last), f"{DERIVED}{number}"
        rows = exp.select("*").from_(last).where(*usable)
        if self._dialect.typed and last == ALL_ROWS and not (self._keep or self.carries_rows):
            assert isinstance(every, exp.Select)
            del steps[ALL_ROWS]
            rows = every.where(*map(is_filled, self._log.key_cells))
        if self.keep_has_percentiles:
            steps |= {_ROWS: rows, **self._rows.percentile_steps()}
            rows = self._rows.join_percentiles(exp.select(f"{_ROWS}.*").from_(_ROWS))
        if not self._needs.rules.drop:
            return steps | {EVENTS: rows.where(self._keep)}
        left = exp.select("*").from_(MARKED).where(f"{DROP} IS NULL")
        return {**steps, KEPT: rows.where(self._keep), **self._drops.steps, EVENTS: left}

    def dropped_by(self, pairs: str) -> Sql:
        """SQL for the number of the rule that drops a row of `join_to_rows` with `pairs`, or null."""
        return self._drops.rule_of_row(column(USER, pairs), self._log.row_number is not None)

    def _key(self, source: EventSource) -> Sql:
        """SQL that tells a row from all that a drop rule could treat otherwise: its number, or its cells."""
        if source.row_number is not None:
            return source.row_number
        texts = (source.cast(name, "text") for name in self._deciding_columns)
        cells: Iterable[Sql] = filter(None, (source.user, source.item, source.time_text, *texts))
        if self._dialect.typed:
            own = (*source.key_cells, *(source.cast(name, "cell") for name in self._deciding_columns))
            cells = (sql("CAST(x AS TEXT)", x=cell) for cell in own)
        pieces = (piece for cell in cells for piece in (sql("COALESCE(x, '')", x=cell), _BETWEEN_CELLS))
        return self._dialect.on_one_line(concat(*pieces))

    def join_to_rows(self, pairs: str, *outputs: Sql) -> exp.Select:
        """Selects `outputs` for every row of the log, joined to its row of `pairs` unless it is skipped."""
        log, reads_cells = self._log, self._keep is not None or bool(self._needs.rules.drop)
        query = log.attach(exp.select(*outputs), reads_cells, reads_cells)
        query = self._drops.join_to_rows(query, self._key(log)) if self._needs.rules.drop else query
        usable = [self._inline_columns(self._keep)] if self._keep else []
        if log.time_text is not None:
            # Shorter than reading each time again.
            unread = select({_TIME_TEXT: column(_TIME_TEXT)}, ALL_ROWS).where(f"{TIME} IS NULL").distinct()
            on = column(_TIME_TEXT, "ra_unread").eq(log.time_text)
            query = query.join(unread.subquery("ra_unread"), on, join_type="left")
            usable.append(self.has_time())
        # Within the key, so that every engine sees a plain equality to join on.
        user = exp.case().when(exp.and_(*usable), log.user) if usable else log.user
        timed = map(is_filled, log.key_cells[2:])
        own = None if self._dialect.typed else pairs
        same = exp.and_(column(USER, own).eq(user), column(ITEM, own).eq(log.item), *timed)
        return self._rows.join_percentiles(query).join(pairs, same, join_type="left")

    def unpack_rows(self, pairs: str, results: list[Sql]) -> exp.Query:
        """Selects every row that `carries_rows` took along, with `results`, or nulls if it is skipped."""
        row = self._dialect.template("unpack", column(_RECORD))
        weighted = exp.select(row, *results).from_(MARKED if self._needs.rules.drop else EVENTS)
        weighted = weighted.join(pairs, using=[USER, ITEM], join_type="left")
        reasons = [sql("x IS NULL", x=column(key)) for key in self._keys]
        reasons += [sql("NOT COALESCE(x, FALSE)", x=self._keep)] if self._keep else []
        last = f"{DERIVED}{len(self._formulas)}" if self._formulas else ALL_ROWS
        skipped = exp.select(row.copy(), *(exp.null() for _ in results)).from_(last).where(exp.or_(*reasons))
        rest = commented(self._rows.join_percentiles(skipped), "The rows that are no interactions.")
        return exp.union(weighted, rest, distinct=False)

    def has_time(self) -> Sql:
        """SQL for whether a row of `join_to_rows` has a readable time. True in a log without times."""
        if (text := self._log.time_text) is None:
            return exp.true()
        return sql("x IS NOT NULL AND y IS NULL", x=text, y=column(_TIME_TEXT, "ra_unread"))

    def _first_fault(self) -> Sql:
        """SQL for the message with which `apply` would refuse the rows of `ra_read`, or null."""
        roles, rows = self._log.roles, self.translator(ALL_ROWS)
        case = exp.case().when(sql("COUNT(*) = 0"), exp.null())
        usable = exp.and_(*(sql("x IS NOT NULL", x=column(key)) for key in self._keys))

        def rows_where(*conditions: Sql) -> Sql:
            return sql("COUNT(CASE WHEN x THEN 1 END)", x=exp.and_(*conditions))

        def example(cell: Sql, where: Sql) -> Sql:
            return sql("MIN(CASE WHEN x THEN y END)", x=where, y=cell)

        def refuse(where: Sql, message: Sql) -> None:
            case.when(self._dialect.on_one_line(where), self._dialect.on_one_line(message), copy=False)

        if roles.time is not None:
            unread = sql(f"{_TIME_TEXT} IS NOT NULL AND {TIME} IS NULL")
            problem = f"Over {MAX_BAD_SHARE:.0%} of {roles.time} cannot be read as times, such as "
            many = sql(f"x > {MAX_BAD_SHARE} * COUNT(*)", x=rows_where(unread))
            refuse(many, concat(problem, example(column(_TIME_TEXT), unread)))
        problem = f"No row has all of {', '.join(roles.names[:3])}. Check those columns."
        refuse(rows_where(usable).eq(0), literal(problem))
        for fault in (fault for fault in self._needs.faults(roles) if fault.refuses):
            present = [exp.and_(usable, rows.condition(condition)) for condition in fault.present]
            holds: list[Sql] = [rows_where(condition) > 0 for condition in present]
            holds += [rows_where(usable, rows.condition(fault.absent)).eq(0)] if fault.absent else []
            cited = [example(self.value(fault.column, "cell"), present[0])] if present else []
            refuse(exp.and_(*holds), concat(fault.problem, *cited, fault.remedy))
        return case

    def _deduplication_steps(self) -> Steps:
        """The steps that count a row of both the log and the history once, if the history covers the log.

        With times, it must have most of the log's rows up to its own end. Without, it must have all.
        Otherwise such a row is a repeat.
        """
        names = list(dict.fromkeys([*self._keys, *self._read]))
        # BigQuery cannot partition by a double.
        alike = ", ".join([*self._keys, *(f"CAST({column(name).sql()} AS TEXT)" for name in self._read)])
        windows = {
            "ra_copy": f"ROW_NUMBER() OVER (PARTITION BY {alike}, {NEW} ORDER BY {NEW})",
            "ra_in_log": f"SUM({NEW}) OVER (PARTITION BY {alike})",
            "ra_in_history": f"SUM(1 - {NEW}) OVER (PARTITION BY {alike})",
        }
        counts = (exp.alias_(sql(window), name) for name, window in windows.items())
        counted = exp.select("*", *counts).from_(ALL_ROWS)
        own = exp.select(*map(column, (*names, NEW, *[KEY] * bool(self._needs.rules.drop))))
        if self._log.time is None:
            apart = f"(SELECT MAX(ra_in_log - ra_in_history) > 0 OR SUM({NEW}) < 2 FROM ra_copies)"
        else:
            end = f"(SELECT MAX({TIME}) FROM ra_copies WHERE {NEW} = 0)"
            shared = "SUM(CASE WHEN ra_copy <= ra_in_history THEN 1 ELSE 0 END)"
            apart = f"(SELECT 2 * {shared} <= COUNT(*) FROM ra_copies WHERE {NEW} = 1 AND {TIME} <= {end})"
        once = own.from_("ra_copies").where(f"{NEW} = 1 OR ra_copy > ra_in_log OR {apart}")
        if self._log.time is not None:
            start = f"(SELECT MIN({TIME}) FROM {ALL_ROWS} WHERE {NEW} = 1)"
            earlier = own.from_(ALL_ROWS).where(f"{TIME} < {start}")
            return {
                "ra_copies": counted.where(f"{TIME} >= {start}"),
                DEDUPLICATED: once.union(earlier, distinct=False),
            }
        return {"ra_copies": counted, DEDUPLICATED: once}

    def _inline_columns(self, condition: Sql) -> Sql:
        """Rewrites a condition on `ra_rows` as one on the log's own table, by inlining casts and formulas."""
        derived = {self.value(name, "number").name: formula for name, formula in self._formulas.items()}
        expansions = count()

        def meaning(alias: str) -> Sql:
            if alias in self._rows.percentiles:
                return column(alias, self._rows.percentile_step)
            if alias not in derived:
                return self._log.cast(*self._read[alias]).copy()
            if next(expansions) == _MOST_EXPANSIONS:
                raise InputError(
                    f"The formulas in keep use each other over {_MOST_EXPANSIONS} times. Flatten them."
                )
            return arithmetic(derived[alias].tree, lambda name: meaning(self.value(name, "number").name))

        return condition.transform(lambda node: meaning(node.name) if isinstance(node, exp.Column) else node)

    def _select_events(self, source: EventSource, new: bool) -> exp.Select:
        """Selects the keys and the requested columns of the log, which is `new`, or of the history."""
        keys = {USER: source.user, ITEM: source.item, TIME: source.time, _TIME_TEXT: source.time_text}
        named = {name: value for name, value in keys.items() if value is not None}
        named |= {alias: source.cast(name, to) for alias, (name, to) in self._read.items()}
        if self.carries_rows:
            named[_RECORD] = self._dialect.template("pack", exp.var(LOG))
        elif self._needs.rules.drop:
            named[KEY] = self._key(source)
        return source.attach(select(named | ({NEW: literal(int(new))} if self._history else {}), LOG))
