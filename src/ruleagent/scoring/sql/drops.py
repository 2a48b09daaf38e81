"""Drop rules in SQL: the steps that mark each row with the first rule that drops it.

`rules/signals/rows.py` has the same row signals on arrays.
"""

from collections.abc import Sequence

from sqlglot import exp

from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import Sql, Steps, column, literal, select, sql
from ruleagent.rules.conditions import Comparison, Condition, conditions_within
from ruleagent.rules.signals.catalogue import is_row_signal, needs_accounts
from ruleagent.rules.signals.query import ITEM, TIME, USER
from ruleagent.rules.signals.rows import ACTION_BURST, DUPLICATE, NEARLY_ZERO, REVERSED, TWIN
from ruleagent.rules.signals.terms import Column, Signal, columns_of, numbers_of
from ruleagent.scoring.sql.conditions import (
    Translator,
    account_signal,
    described,
    join_accounts,
    one_if,
    stored_column,
)
from ruleagent.scoring.sql.needs import Requirements

# The steps with the rows that are interactions: before the drop rules, and with their marks.
KEPT, MARKED = "ra_kept", "ra_marked"
# A row's columns: the number of the rule that drops it, or null; and the key that leads back to the log.
DROP, KEY = "ra_drop", "ra_key"
# With a history: whether a row is the log's own.
NEW = "ra_new"
# The steps between those two are named so.
DROPPING = "ra_dropping_"
_DROPPED = "ra_dropped"


class DropQuery(Translator):
    """Translates drop rules, in order, into the steps from `ra_kept` to `ra_marked`."""

    def __init__(
        self,
        needs: Requirements,
        rows: Translator,
        has_history: bool,
        stored: exp.Table | None,
        has_key: bool,
    ) -> None:
        super().__init__(KEPT, rows.dialect, rows._names, rows.roles, rows._cast)
        self.steps, rules = Steps(), needs.rules.drop
        self._derived = {formula.name for formula in needs.formulas}
        self._has_history, self._stored, self._has_key = has_history, stored, has_key
        self._columns = [name for name in needs.columns if name not in rows.roles.names]
        self._time = column(TIME) if rows.roles.time else literal(0)
        # The rules so far: the column with those that have a step, and a branch for each later one.
        self._marks: Sql | None = None
        self._branches = list[exp.If]()
        self._has_copies, self._accounts = False, dict[Signal, Sql]()
        for number, rule in enumerate(rules, 1):
            test = self.condition(rule.condition)
            self._branches.append(exp.If(this=test, true=described(literal(number), rule)))
        if rules:
            self._add_step({DROP: self._mark()}, MARKED)

    def join_to_rows(self, query: exp.Select, key: Sql) -> exp.Select:
        """Joins each row of the log to the rules that drop rows with its key: one of them, and any others."""
        of_one = sql(f"CASE WHEN COUNT({DROP}) = COUNT(*) THEN MAX({DROP}) END")
        named = {KEY: column(KEY), "ra_of_first": of_one, "ra_of_others": sql(f"MIN({DROP})")}
        marked = select(named, MARKED).where(f"{NEW} = 1" if self._has_history else None)
        dropped = marked.group_by(KEY).having(f"COUNT({DROP}) > 0").subquery(_DROPPED)
        return query.join(dropped, column(KEY, _DROPPED).eq(key), join_type="left")

    def rule_of_row(self, user: Sql, keys_are_unique: bool) -> Sql:
        """SQL for the number of the rule that drops a row of `join_to_rows`, or null."""
        if not self._has_key:
            return column(DROP)
        if keys_are_unique or not self._has_copies:
            return column("ra_of_others")
        # By the user too, or all the rows that are not dropped would meet in one partition.
        place = sql(
            "ROW_NUMBER() OVER (PARTITION BY x, y ORDER BY ra_of_others)", x=column(KEY, _DROPPED), y=user
        )
        return sql("CASE WHEN x = 1 THEN ra_of_first ELSE ra_of_others END", x=place)

    def _operand(self, term: Column | Signal, to: Cast) -> Sql:
        """SQL for a column, an account's suspicion, or a row signal as 1 or 0. A signal adds its steps."""
        if isinstance(term, Column):
            return super()._operand(term, to)
        if not needs_accounts(term):
            return one_if(self._row_signal(term))
        if term not in self._accounts:
            (self._accounts[term],) = self._add_columns(**{stored_column(term): account_signal(term)})
        return self._accounts[term].copy()

    def condition(self, condition: Condition) -> Sql:
        match condition:
            case Comparison(Signal() as signal, "=", 1.0) if is_row_signal(signal):
                return self._row_signal(signal)
        return super().condition(condition)

    def _row_signal(self, signal: Signal) -> Sql:
        """SQL for whether a row signal holds, among the rows that the rules so far have left."""
        if self._branches:
            (self._marks,), self._branches = self._add_columns(dropped_so_far=self._mark()), []
        if signal.name in (DUPLICATE, TWIN):
            return self._copies(signal)
        return self._reversed(signal) if signal.name == REVERSED else self._burst(signal)

    def _cell(self, own: Column) -> Sql:
        """SQL for a column in a form that rows can be partitioned by. BigQuery takes no double there."""
        if self.dialect.typed and self.dialect.name != "bigquery":
            return self.value(own, "cell")
        is_derived = own.name in self._derived
        return sql("CAST(x AS TEXT)", x=self.value(own)) if is_derived else self.value(own, "text")

    def _copies(self, signal: Signal) -> Sql:
        """SQL for `is_duplicate` or `has_twin`."""
        alike = [column(ITEM), *map(self._cell, columns_of(signal))]
        if signal.name == TWIN:
            timed = [column(TIME)] * bool(self.roles.time)
            return self._add_columns(twins=self._over(sql("COUNT(*)"), *alike, *timed))[0] > 1
        self._has_copies = True
        # Of copies at one time, the same one must come first whenever an engine computes the step.
        others = (own for own in map(Column, self._columns) if own not in columns_of(signal))
        ties = [KEY] if self._has_key else [self._cell(own).name for own in others]
        order = [*[TIME] * bool(self.roles.time), *[NEW] * self._has_history, *ties] or [ITEM]
        (before,) = self._add_columns(last_copy=self._over(sql("LAG(x)", x=self._time), *alike, order=order))
        return sql("t - x <= y", t=self._time, x=before, y=literal(sum(numbers_of(signal)) * 1e6))

    def _reversed(self, signal: Signal) -> Sql:
        """SQL for `is_reversed`."""
        given = [self.value(own) for own in columns_of(signal)]
        if tests := conditions_within(signal):
            orders, returns = map(self.condition, tests)
            size = sql("COALESCE(ABS(x), 1)", x=given[0]) if given else literal(1)
            amount = sql("CASE WHEN r THEN -1 WHEN o THEN 1 ELSE 0 END * x", r=returns, o=orders, x=size)
        else:
            amount = given[0]
        of_pair = ("SUM(x)", "MAX(CASE WHEN x > 0 THEN t END)", "MAX(CASE WHEN x < 0 THEN t END)")
        windows = [self._over(sql(text, x=amount, t=self._time), column(ITEM)) for text in of_pair]
        total, ordered, returned = self._add_columns(
            net=windows[0], last_order=windows[1], last_return=windows[2]
        )
        undone = f"x <> 0 AND total <= {NEARLY_ZERO:f} AND COALESCE(ordered, returned) <= returned"
        return sql(undone, x=amount, total=total, ordered=ordered, returned=returned)

    def _burst(self, signal: Signal) -> Sql:
        """SQL for `in_burst` or `in_action_burst`."""
        least, seconds = numbers_of(signal)
        lags = [self._over(sql(f"LAG({key})"), order=[TIME, ITEM]) for key in (TIME, ITEM)]
        time, item = self._add_columns(time_before=lags[0], item_before=lags[1])
        follows = sql(f"{TIME} - x <= y", x=time, y=literal(seconds * 1e6))
        same = sql(f"{ITEM} = x" + f" OR {TIME} = y" * (signal.name == ACTION_BURST), x=item, y=time)
        (run,) = self._add_columns(run=self._over(sql("SUM(1 - x)", x=one_if(follows)), order=[TIME]))
        (size,) = self._add_columns(
            run_size=self._over(sql("SUM(1 - x)", x=one_if(exp.and_(follows, same))), run)
        )
        return sql("x >= y", x=size, y=literal(least))

    def _over(self, value: Sql, *keys: Sql, order: Sequence[str] = ()) -> Sql:
        """A window over a user's rows with the same `keys`, apart from those that earlier rules dropped."""
        by = [key.copy() for key in (column(USER), *keys, self._marks) if key is not None]
        ordered = exp.Order(expressions=[exp.Ordered(this=column(name)) for name in order]) if order else None
        return exp.Window(this=value, partition_by=by, order=ordered)

    def _mark(self) -> Sql:
        """SQL for the number of the first of the rules so far that drops a row, or null."""
        later = exp.Case(ifs=self._branches)
        return later if self._marks is None else sql("COALESCE(x, y)", x=self._marks, y=later)

    def _add_columns(self, **values: Sql) -> list[Sql]:
        """Adds a step with these columns, whose names gain the step's number."""
        return self._add_step({f"ra_{name}_{len(self.steps) + 1}": value for name, value in values.items()})

    def _add_step(self, added: dict[str, Sql], name: str | None = None) -> list[Sql]:
        """Adds a step with these columns beside all the earlier ones, and returns references to them."""
        last = [KEPT, *self.steps][-1]
        step = exp.select(f"{last}.*", *select(added, last).selects).from_(last)
        if self._stored is not None:
            step = join_accounts(step, column(USER, last), self._stored, self.dialect)
        self.steps[name or f"{DROPPING}{len(self.steps) + 1}"] = step
        return list(map(column, added))
