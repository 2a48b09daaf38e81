"""Signals as steps of a query: from `ra_events`, a row for each event, to `ra_signals`, one for each pair.

No step depends on the order of rows. A user's events at one time are ordered by item, and where a pair
has several at one time, the greatest value stands for them.
"""

from typing import Literal

from sqlglot import exp

from ruleagent.logs.dialects import Aliases, Dialect, Sql, Steps, column, literal, select, sql
from ruleagent.logs.times import DAY, LAST, LATE, LEAST_SILENCE, YEARS_OF_SILENCE
from ruleagent.rules.signals.behaviour import END_OF_LOG
from ruleagent.rules.signals.terms import Definition

USER, ITEM, TIME = "ra_user", "ra_item", "ra_time"
EVENTS, SIGNALS, ENDING = "ra_events", "ra_signals", "ra_ending"
Fold = Literal["min", "max", "sum", "first", "last"]

_KEYS = {"u": column(USER), "i": column(ITEM), "t": column(TIME)}
# What a formula may use. Of the pair's events, and of the values of the signal's column:
_OF_EVENTS: dict[str, tuple[Fold, str]] = {
    "events": ("sum", "1"),
    "first_time": ("min", "t"),
    "last_time": ("max", "t"),
    "lowest": ("min", "x"),
    "highest": ("max", "x"),
    "total": ("sum", "x"),
    "latest": ("last", "x"),
}
# And of the pair's moments, its distinct times: how they fold, the step that computes each, and how.
_OF_MOMENTS: dict[str, tuple[Fold, str, str]] = {
    "ra_before": ("first", "ra_gaps", "t - LAG(t) OVER (PARTITION BY u ORDER BY t, i)"),
    "ra_after": ("last", "ra_gaps", "LEAD(t) OVER (PARTITION BY u ORDER BY t, i) - t"),
    "ra_at_once": ("max", "ra_bursts", "COUNT(*) OVER (PARTITION BY u, t)"),
    "ra_rate": (
        "max",
        "ra_bursts",
        "SUM(CASE WHEN ra_before = 0 THEN 0 ELSE 1 END) "
        "OVER (PARTITION BY u ORDER BY t RANGE BETWEEN 30000000 PRECEDING AND 30000000 FOLLOWING)",
    ),
}
_GROUPS = {USER: "ra_by_user", ITEM: "ra_by_item", "": "ra_whole"}


class SignalQuery:
    """Builds the SQL steps that compute signals for each user-item pair, and only those asked for."""

    def __init__(self, dialect: Dialect, timed: bool, names: Aliases | None = None) -> None:
        self._dialect, self._timed, self._names = dialect, timed, names or Aliases()
        self._folds: dict[str, tuple[Fold, Sql]] = {}
        self._of_moments: dict[str, None] = {}
        self._groups: dict[str, dict[str, Sql]] = {}
        self._needs_end = False
        self.outputs: dict[str, Sql] = {}

    def fold(self, how: Fold, value: Sql, hint: str) -> Sql:
        """Asks for a value of each event to be aggregated for its pair, and returns the resulting column."""
        # Without times, all of a pair's events tie for last.
        how = "max" if how == "last" and not self._timed else how
        name = self._names.of((how, value.sql()), hint)
        self._folds[name] = (how, value)
        return column(name)

    def formula(self, definition: Definition, value: Sql | None = None, **constants: Sql) -> Sql:
        """The SQL expression of a signal, whose aggregates and windows it adds to the query.

        `value` is that of the signal's column, if it takes one. `constants` replace names in its SQL.
        """
        assert definition.sql is not None
        parts, of = dict[str, Sql](_KEYS) | constants, {"x": value} if value else {}
        for name in (node.name for node in sql(definition.sql).find_all(exp.Column)):
            if name in _OF_EVENTS:
                how, template = _OF_EVENTS[name]
                hint = f"{name} {value.name}" if value else name
                parts[name] = self.fold(how, sql(template, **_KEYS, **of), hint)
            elif name in _OF_MOMENTS:
                self._of_moments[name] = None
            self._needs_end |= name == END_OF_LOG and name not in constants
        return sql(definition.sql, **parts).transform(
            lambda node: self._window_to_join(node, definition.name)
        )

    def output(self, name: str, value: Sql) -> Sql:
        """Adds a column to the final step, `ra_signals`, and returns a reference to it."""
        self.outputs[name] = value
        return column(name)

    def steps(self, events: exp.Select | None = None) -> Steps:
        """All the steps up to `ra_signals`. `events` may join to `ra_events` what the folds need."""
        steps = self.pair_steps(events)
        keys: dict[str, Sql] = {key: column(key, "ra_pairs") for key in (USER, ITEM)}
        outputs = {name: value.transform(_qualify_pair_keys) for name, value in self.outputs.items()}
        signals = select(keys | outputs, "ra_pairs")
        if self._needs_end:
            steps |= end_steps()
        for key, values in self._groups.items():
            group = _GROUPS[key]
            steps[group] = self._group_step(key, values)
            on = keys[key].eq(column(key, group)) if key else None
            signals = signals.join(group, on=on, join_type=None if key else "cross")
        if self._needs_end:
            signals = signals.join(ENDING, join_type="cross")
        return steps | {SIGNALS: signals}

    def pair_steps(self, events: exp.Select | None = None) -> Steps:
        """The steps up to `ra_pairs`, which has a row for each pair with its aggregated events."""
        events = events or exp.select().from_(EVENTS)
        keys: dict[str, Sql] = {key: column(key) for key in (USER, ITEM)}
        at_once = {
            name: self._aggregate_sql("max" if how == "last" else how, value)
            for name, (how, value) in self._folds.items()
        }
        lasts = {name: value for name, (how, value) in self._folds.items() if how == "last"}
        # One sorted aggregate is shorter than a step that settles ties, but slower.
        if not self._of_moments and (not lasts or (self._dialect.typed and self._dialect.has("latest"))):
            at_once |= {name: self._dialect.template("latest", value) for name, value in lasts.items()}
            return {"ra_pairs": _group_by(events, keys, at_once)}
        steps: Steps = {"ra_moments": _group_by(events, keys | {TIME: column(TIME)}, at_once)}
        needed = {*self._of_moments, *(["ra_before"] if "ra_rate" in self._of_moments else [])}
        for step in ("ra_gaps", "ra_bursts"):
            windows = [
                exp.alias_(sql(template, **_KEYS), name)
                for name, (_, home, template) in _OF_MOMENTS.items()
                if home == step and name in needed
            ]
            if windows:
                steps[step] = exp.select("*", *windows).from_(list(steps)[-1])
        folds = {name: how for name, (how, _) in self._folds.items()}
        folds |= {name: _OF_MOMENTS[name][0] for name in self._of_moments}
        over_time = {name: self._aggregate_sql(how, column(name)) for name, how in folds.items()}
        return steps | {"ra_pairs": _group_by(exp.select().from_(list(steps)[-1]), keys, over_time)}

    def _aggregate_sql(self, how: Fold, value: Sql) -> Sql:
        if self._dialect.typed and how == "sum" and value == literal(1):
            return sql("COUNT(*)")
        return self._dialect.idiom(how, value) if how in ("first", "last") else sql(f"{how}(x)", x=value)

    def _window_to_join(self, node: Sql, hint: str) -> Sql:
        """Replaces an unordered window by a column of a joined GROUP BY, which spares engines a sort."""
        if not isinstance(node, exp.Window) or node.args.get("order"):
            return node
        # A window is shorter to read, but not every engine has one for the median.
        if self._dialect.typed and not _is_median(node.this):
            return node
        key = "".join(part.name for part in node.args.get("partition_by") or ())
        name = self._names.of((key, node.this.sql()), f"{hint} {node.this.key}")
        self._groups.setdefault(key, {})[name] = node.this.copy()
        return column(name)

    def _group_step(self, key: str, values: dict[str, Sql]) -> exp.Select:
        """The step that computes these aggregates of pairs by user, by item, or for the key "" over all."""
        by: dict[str, Sql] = {key: column(key)} if key else {}
        pairs = exp.select().from_("ra_pairs")
        if any(node.name == END_OF_LOG for value in values.values() for node in value.find_all(exp.Column)):
            pairs = pairs.join(ENDING, join_type="cross")
        if self._dialect.name != "bigquery" or not any(map(_is_median, values.values())):
            return _group_by(pairs, by, values)
        # BigQuery has an exact median only as a window.
        windows = {
            name: exp.Window(
                this=sql("PERCENTILE_CONT(x, 0.5)", x=value.this) if _is_median(value) else value,
                partition_by=list(by.values()),
            )
            for name, value in values.items()
        }
        return pairs.select(*select(by | windows, "ra_pairs").selects).distinct()


def end_steps() -> Steps:
    """The steps to `ra_ending`, whose one row has the end of the log as in `end_of_log`."""
    days = {
        "ra_last": "MAX(t)",
        "ra_silence": "LEAD(MIN(t)) OVER (ORDER BY MAX(t)) - MAX(t)",
        "ra_up_to": "100 * SUM(COUNT(*)) OVER (ORDER BY MAX(t))",
        "ra_all": "SUM(COUNT(*)) OVER ()",
    }
    late = exp.select("*", "ra_last - MIN(ra_last) OVER () AS ra_lately").from_("ra_days")
    long = f"ra_silence IS NULL OR ra_silence > GREATEST(ra_lately, {LEAST_SILENCE // DAY} * 864e8)"
    by_day = select({name: sql(text, **_KEYS) for name, text in days.items()}, EVENTS)
    return {
        "ra_days": by_day.group_by(sql("FLOOR(t / 864e8)", **_KEYS)),
        "ra_late_days": late.where(f"ra_up_to >= {LATE} * ra_all"),
        ENDING: select({END_OF_LOG: sql("MIN(ra_last)")}, "ra_late_days").where(
            f"ra_up_to >= {LAST} * ra_all OR ra_silence > {YEARS_OF_SILENCE // DAY} * 864e8", long
        ),
    }


def _group_by(source: exp.Select, keys: dict[str, Sql], aggregates: dict[str, Sql]) -> exp.Select:
    return source.select(*select(keys | aggregates, "source").selects).group_by(*keys.values())


def _is_median(value: Sql) -> bool:
    return isinstance(value, exp.Median)


def _qualify_pair_keys(node: Sql) -> Sql:
    """Prefixes the user or the item column with the table `ra_pairs`. Any other node stays as it is."""
    is_key = isinstance(node, exp.Column) and node.name in (USER, ITEM)
    return column(node.name, "ra_pairs") if is_key else node
