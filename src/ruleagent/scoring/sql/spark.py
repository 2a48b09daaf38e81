"""Spark frames as tables that a query can read."""

import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from sqlglot import exp

from ruleagent.core.settings import Settings
from ruleagent.logs.derive import parse_formula
from ruleagent.logs.dialects import SPARK, Names
from ruleagent.logs.formats.column_names import as_spelled
from ruleagent.logs.roles import Roles
from ruleagent.logs.side_tables import SideTable
from ruleagent.logs.spark import with_plain_names
from ruleagent.logs.values import Texts, Values
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.schema import RuleSet
from ruleagent.rules.signals.catalogue import AGE
from ruleagent.rules.signals.in_duckdb import Rest, item_query
from ruleagent.rules.signals.query import ITEM
from ruleagent.rules.signals.terms import Column, Signal
from ruleagent.scoring.sql.cells import Type
from ruleagent.scoring.sql.events import EventQuery
from ruleagent.scoring.sql.needs import Needs
from ruleagent.scoring.sql.source import Source
from ruleagent.scoring.sql.stored import Stored, StoredSide, typed_source

_TYPES: dict[str, Type] = {"double": "double", "float": "float", "timestamp": "timestamp"}
_TYPES["interval day to second"] = "interval"
_TYPES |= dict.fromkeys(("tinyint", "smallint", "int", "bigint", "decimal", "boolean"), "integer")


def source_of(
    frame: Any, sides: Sequence[StoredSide], roles: Roles, needs: Needs, settings: Settings
) -> Source:
    return typed_source(stored_frame(frame, settings), sides, roles, needs, SPARK)


def stored_frame(frame: Any, settings: Settings) -> Stored:
    plain, stored = with_plain_names(frame)
    return Stored(view_of(plain), settings, (), _types_of(frame), stored)


def sent_to_cluster(table: SideTable, needs: Needs, session: Any) -> StoredSide:
    """The columns that are needed, of a table that was read here."""

    def cells(values: Values) -> pa.Array:
        if isinstance(values, Texts):
            return values.decode()
        numbers = pa.array(values.values, from_pandas=True)
        return numbers.cast(pa.bool_()) if values.boolean else numbers

    own = {name: as_spelled(name, table.values) for name in needs.columns}
    names = {name: f"column {number}" for number, name in enumerate(own) if own[name] in table.values}
    columns = {"id": table.ids} | {
        stored: cells(table.values[own[name]])[:-1] for name, stored in names.items()
    }
    frame = session.createDataFrame(pa.table(columns))
    return StoredSide(
        table.side, stored_frame(frame, Settings(date_order=table.reading.date_order)), "id", names
    )


def view_of(frame: Any) -> exp.Table:
    """It stays until the session ends, as Spark Connect looks it up anew at each action."""
    name = f"ruleagent_{uuid.uuid4().hex}"
    frame.createTempView(name)
    return exp.to_table(name)


def rest_on_cluster(
    frame: Any,
    roles: Roles,
    settings: Settings,
    tables: Sequence[SideTable],
    names: list[str],
    items: pa.Array,
    until: int | None,
) -> Rest:
    """Of the users in `frame`, and of these numeric columns. Only a row for each of `items` is collected."""
    known = {*_types_of(frame), *(parse_formula(each).name for each in settings.derive)}
    names = [name for name in names if name in known]
    needs = _needs_of_rest(roles, settings, names)
    session, used = frame.sparkSession, set(needs.columns)
    sides = [sent_to_cluster(table, needs, session) for table in tables if used & set(table.values)]
    events = EventQuery(needs, SPARK, source_of(frame, sides, roles, needs, settings), Names())
    values = [events.value(name, "number") for name in names]
    query = item_query(SPARK, events.steps(), roles.time is not None, values, until)
    wanted = session.createDataFrame(pa.table({ITEM: items}))
    return Rest(session.sql(SPARK.write(query)).join(wanted, ITEM, "semi").toArrow(), names)


def _needs_of_rest(roles: Roles, settings: Settings, names: list[str]) -> Needs:
    signals = [Signal("item_mean", (Column(name),)) for name in names] + [AGE] * (roles.time is not None)
    optional = (Comparison(Column(name), "is null") for name in names)
    reading = RuleSet(keep=settings.keep, derive=settings.derive)
    return Needs.of(reading, *(Comparison(signal, "is null") for signal in signals), *optional)


def _types_of(frame: Any) -> dict[str, Type]:
    return {name: _TYPES[bare] for name, kind in frame.dtypes if (bare := kind.partition("(")[0]) in _TYPES}
