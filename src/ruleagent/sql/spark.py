"""Spark frames as tables that a query can read."""

import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from sqlglot import exp

from ruleagent.core.settings import Settings
from ruleagent.data.derive import parse_formula
from ruleagent.data.roles import Roles
from ruleagent.data.side_tables import SideTable
from ruleagent.data.spark import with_plain_names
from ruleagent.data.values import Texts
from ruleagent.io.cells import as_text, is_text
from ruleagent.io.dialects import SPARK, Names
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.schema import RuleSet
from ruleagent.signals.by_item import item_query
from ruleagent.signals.catalogue import AGE
from ruleagent.signals.query import ITEM
from ruleagent.signals.rest import SummedRest
from ruleagent.signals.terms import Column, Signal
from ruleagent.sql.cells import Type
from ruleagent.sql.events import EventQuery
from ruleagent.sql.needs import Needs
from ruleagent.sql.source import Source
from ruleagent.sql.stored import Stored, StoredSide, typed_source

_TYPES: dict[str, Type] = {"double": "double", "float": "float", "timestamp": "timestamp"}
_TYPES["interval day to second"] = "interval"
_TYPES |= dict.fromkeys(("tinyint", "smallint", "int", "bigint", "decimal", "boolean"), "integer")


def source_of(
    frame: Any, sides: Sequence[StoredSide], roles: Roles, needs: Needs, settings: Settings
) -> Source:
    return typed_source(stored_frame(frame, settings), sides, roles, needs, SPARK)


def stored_frame(frame: Any, settings: Settings) -> Stored:
    plain, stored = with_plain_names(frame)
    return Stored(view_of(plain), settings, _types_of(frame), stored)


def sent_to_cluster(table: SideTable, needs: Needs, session: Any) -> StoredSide:
    """The columns that are needed, of a table that was read here."""

    def cells(name: str) -> pa.Array:
        values, written = table.values[name], table.cells[name]
        if isinstance(values, Texts):
            return values.decode()
        as_text_too = needs.exact(name) or (needs.compared_with_words(name) and is_text(written.type))
        return as_text(written) if as_text_too else pa.array(values.values, from_pandas=True)

    names = {name: f"column {number}" for number, name in enumerate(needs.columns) if name in table.values}
    columns = {"id": table.ids} | {own: cells(name)[:-1] for name, own in names.items()}
    frame = session.createDataFrame(pa.table(columns))
    return StoredSide(table.side, stored_frame(frame, Settings()), "id", names)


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
) -> SummedRest:
    """Of the users in `frame`, and of these numeric columns. Only a row for each of `items` is collected."""
    known = {*_types_of(frame), *(parse_formula(each).name for each in settings.derive)}
    names = [name for name in names if name in known]
    needs = _needs_of_rest(roles, settings, names)
    session, used = frame.sparkSession, set(needs.columns)
    sides = [sent_to_cluster(table, needs, session) for table in tables if used & set(table.values)]
    events = EventQuery(needs, source_of(frame, sides, roles, needs, settings), Names())
    values = [events.values[name].sql for name in names]
    query = item_query(SPARK, events.steps(), roles.time is not None, values, until)
    wanted = session.createDataFrame(pa.table({ITEM: items}))
    return SummedRest(session.sql(SPARK.write(query)).join(wanted, ITEM, "semi").toArrow(), names)


def untyped_columns(frame: Any, roles: Roles, settings: Settings) -> list[str]:
    """Text that `rest_on_cluster` would cast to times or numbers. Spark reads few of their spellings."""
    needs = _needs_of_rest(roles, settings, [parse_formula(each).name for each in settings.derive])
    numeric = (name for name in needs.columns if needs.likely_kind(name) == "number")
    cast = {roles.time, *needs.dated(roles.time), *numeric} - {roles.user, roles.item}
    return [name for name, kind in frame.dtypes if name in cast and kind == "string"]


def _needs_of_rest(roles: Roles, settings: Settings, names: list[str]) -> Needs:
    signals = [Signal("item_mean", (Column(name),)) for name in names] + [AGE] * (roles.time is not None)
    reading = RuleSet(format_version=3, keep=settings.keep, derive=settings.derive)
    return Needs.of(reading, *(Comparison(signal, "is null") for signal in signals))


def _types_of(frame: Any) -> dict[str, Type]:
    return {name: _TYPES[bare] for name, kind in frame.dtypes if (bare := kind.partition("(")[0]) in _TYPES}
