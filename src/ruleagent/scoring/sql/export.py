"""Rules as a query for someone to read, commit and run where their log lives."""

import csv
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings, Side
from ruleagent.logs.dialects import Dialect, comment_safe
from ruleagent.logs.roles import Roles
from ruleagent.logs.side_tables import (
    given_id_column,
    log_id_column,
    qualified,
    require_sides,
    unused_table_note,
)
from ruleagent.logs.times import ENGINES
from ruleagent.rules.schema import RuleSet
from ruleagent.rules.signals.catalogue import missing_time_error, write_term
from ruleagent.scoring.sql.layout import lay_out
from ruleagent.scoring.sql.needs import Requirements
from ruleagent.scoring.sql.source import StoredSide, StoredTable, TableSource, is_field
from ruleagent.scoring.sql.tidying import reads_times, tidy
from ruleagent.scoring.sql.typed import TypedSource
from ruleagent.scoring.sql.weights import WeightQuery

# Assumed where neither the rule file nor an option names the columns.
_USUAL = Roles("user_id", "item_id", "timestamp")


def parse_table(name: str) -> exp.Table:
    """A table's name as quoted SQL. Dots part it from its schema and catalogue, but not in double quotes."""
    try:
        parts = next(csv.reader([name], delimiter="."), [])
    except csv.Error:
        parts = []
    if not (0 < len(parts) <= 3 and all(parts)):
        raise InputError(
            f"{name!r} is no name of a table. Write table, schema.table or catalogue.schema.table."
        )
    quoted = [exp.to_identifier(part, quoted=True) for part in reversed(parts)]
    return exp.Table(**dict(zip(("this", "db", "catalog"), quoted, strict=False)))


@dataclass(frozen=True)
class TableNames:
    """The names of the tables that an exported query reads."""

    log: str
    history: str | None
    signals: str
    sides: Mapping[Side, str]
    # Gives the SQL that refers to a table of one of those names.
    refer: Callable[[str], exp.Table] = parse_table


@dataclass(frozen=True)
class ExportedQuery:
    text: str
    log: TableSource


def export_query(
    rules: RuleSet,
    dialect: Dialect,
    tables: TableNames,
    settings: Settings,
    notes: list[str],
    as_of: int | None,
) -> ExportedQuery:
    """The rules as SQL text. `notes` gain whatever was assumed, and head it."""
    needs = Requirements.of(rules)
    roles = _column_roles(needs, settings, notes)
    if needs.time_signals and roles.time is None:
        raise missing_time_error(needs.time_signals[0].name)
    sides = _side_tables(needs, roles, tables, settings, notes)
    settings = rules.columns.fill_formats(settings) if rules.columns else settings
    habits = (settings, *(side.stored.settings for side in sides))
    if not dialect.typed and dialect.name not in ENGINES and any(table.date_order for table in habits):
        notes.append("The query stops at dates such as 14/11/2023. Give such columns a type.")
    if dialect.name == "snowflake" and roles.time:
        notes.append("Run it in a session whose time zone is UTC: ALTER SESSION SET TIMEZONE = 'UTC'.")
    dotted = rules.columns.dotted if rules.columns else None
    own = [name for side in sides for name in side.columns]
    fields = [name for name in (*roles.names, *needs.columns) if is_field(name) and name not in own]
    if fields and dotted is None:
        notes.append(
            f"The query looks for {', '.join(fields)} both as a column and as a field of a record, which is "
            "slow. The rules.yaml that check --out writes says which it is."
        )
    for signals, why in (
        (needs.model_signals, "must come from a trained model"),
        (needs.account_signals, "cannot be computed in SQL"),
    ):
        if signals:
            notes.append(
                f"{', '.join(map(write_term, signals))} {why}, so the query joins the table "
                f"{tables.signals}. Write it with apply --signals-out, or pass --omit-loss-rules."
            )

    def source(table: str) -> TableSource:
        stored = StoredTable(tables.refer(table), settings, dotted)
        return (TypedSource if dialect.typed else TableSource)(stored, sides, roles, needs, dialect)

    log, history = source(tables.log), None if tables.history is None else source(tables.history)
    stored = tables.refer(tables.signals) if needs.stored_signals else None
    weights = WeightQuery(log, history, stored, as_of)
    results, last = (["ra_weight", "ra_rule"], "ra_issue") if rules.drop else (["ra_weight"], "ra_rule")
    query = weights.whole_rows([*results, last])
    opening = f"By ruleagent: each row of {tables.log}, with {', '.join(results)} and {last}."
    if isinstance(log, TypedSource):
        query = tidy(query)
        notes += log.assumptions(reads_times(query))
        return ExportedQuery(lay_out(query, dialect, [opening, *notes]), log)
    stale = "If the engine calls those ambiguous, the table has them from an earlier run. Drop them first."
    comments = [f"-- {comment_safe(line)}" for line in (opening, stale, *notes)]
    return ExportedQuery("\n".join([*comments, dialect.write(query), ""]), log)


def _side_tables(
    needs: Requirements, roles: Roles, names: TableNames, settings: Settings, notes: list[str]
) -> list[StoredSide]:
    """The side tables that the rules may read. The engine finds a column that the file does not place."""
    rules, remembered, sides = needs.rules, needs.rules.side_tables or {}, []
    tables = names.sides
    require_sides(tables, needs.columns, remembered, settings, "--{}-table")
    placed = {*roles.names, *(name for known in remembered.values() for name in known.columns)}
    prefixes = tuple(qualified(side, "") for side in tables)
    unplaced = [name for name in needs.columns if name not in placed and not name.startswith(prefixes)]
    for side, table in tables.items():
        known, prefix = remembered.get(side), qualified(side, "")
        own = {}
        for name in needs.columns:
            bare = name.removeprefix(prefix)
            is_qualified = bare != name and name not in roles.names and (not known or bare in known.columns)
            if is_qualified or (known and name in known.columns):
                own[name] = bare
        perhaps = () if known else tuple(unplaced)
        if not own and not perhaps:
            notes.append(unused_table_note(side))
            continue
        key = given_id_column(side, settings) or (known and known.id)
        if not key:
            key = log_id_column(side, roles)
            notes.append(f"The query takes {key} for the ID column of {table}. See --{side}-id.")
        dotted = rules.columns.dotted if rules.columns else None
        dotted = dotted and tuple(name.removeprefix(prefix) for name in dotted)
        stored = StoredTable(names.refer(table), known.fill_formats(settings) if known else settings, dotted)
        sides.append(StoredSide(side, stored, key, own, perhaps))
    if any(side.unplaced for side in sides):
        notes.append(
            f"The rule file does not say which table has {', '.join(unplaced)}, so the engine looks in each. "
            "If it calls one ambiguous, export the rules.yaml that check --out writes with the side tables."
        )
    return sides


def _column_roles(needs: Requirements, settings: Settings, notes: list[str]) -> Roles:
    """The user, item and time columns: from the options, or the rule file, or else the usual names."""
    given = {"user": settings.user_col, "item": settings.item_col, "time": settings.time_col}
    if (known := needs.rules.columns) is not None:
        clock = settings.clock_col or (None if given["time"] else known.clock)
        return Roles(**{role: name or getattr(known, role) for role, name in given.items()}, clock=clock)
    is_timed = needs.time_signals or needs.row_signals or _USUAL.time in needs.columns
    time = (_USUAL.time if is_timed else None) if given["time"] is None else given["time"] or None
    roles = Roles(
        given["user"] or _USUAL.user, given["item"] or _USUAL.item, time, time and settings.clock_col
    )
    if assumed := [role for role, name in given.items() if name is None]:
        took = ", ".join(f"{role} = {getattr(roles, role) or 'none'}" for role in assumed)
        flags = ", ".join(f"--{role}-col" for role in assumed)
        notes.append(
            f"The rule file does not name the log's columns, so the query takes {took}. See {flags}."
        )
    return roles
