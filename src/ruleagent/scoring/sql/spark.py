"""Spark frames as tables that a query can read."""

import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from sqlglot import exp

from ruleagent.core.settings import Settings
from ruleagent.logs.arithmetic import parse_formula
from ruleagent.logs.dialects import DERIVED, SPARK
from ruleagent.logs.formats.column_names import match_case
from ruleagent.logs.roles import Roles
from ruleagent.logs.side_tables import SideTable
from ruleagent.logs.spark import with_plain_names
from ruleagent.logs.values import Texts, Values
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.editing import without_model_rules
from ruleagent.rules.schema import DropRule, RuleSet
from ruleagent.rules.signals.in_duckdb import UnsampledTotals, item_query
from ruleagent.rules.signals.query import ITEM, TIME
from ruleagent.rules.signals.terms import Column, Signal, Term
from ruleagent.scoring.sql.cells import Type
from ruleagent.scoring.sql.drops import KEPT
from ruleagent.scoring.sql.events import EventQuery
from ruleagent.scoring.sql.needs import Requirements
from ruleagent.scoring.sql.source import StoredSide, StoredTable, TableSource

_TYPES: dict[str, Type] = {"double": "double", "float": "float", "timestamp": "timestamp"}
_TYPES |= {"interval day to second": "interval", "string": "text"}
_TYPES |= dict.fromkeys(("tinyint", "smallint", "int", "bigint", "decimal", "boolean"), "integer")


def frame_as_table(frame: Any, settings: Settings) -> StoredTable:
    """Registers a Spark frame as a view with plain column names, and notes its columns' types."""
    plain, stored_as = with_plain_names(frame)
    types = {name: _TYPES[bare] for name, kind in frame.dtypes if (bare := kind.partition("(")[0]) in _TYPES}
    return StoredTable(temporary_view(plain), settings, (), types, stored_as)


def upload_side_table(table: SideTable, needs: Requirements, session: Any) -> StoredSide:
    """Sends to the cluster the columns that the rules need of a side table that was read here."""

    def to_arrow(values: Values) -> pa.Array:
        if isinstance(values, Texts):
            return values.decode()
        numbers = pa.array(values.values, from_pandas=True)
        return numbers.cast(pa.bool_()) if values.boolean else numbers

    own = {name: match_case(name, table.values) for name in needs.columns}
    names = {name: f"column {number}" for number, name in enumerate(own) if own[name] in table.values}
    columns = {stored: to_arrow(table.values[own[name]])[:-1] for name, stored in names.items()}
    frame = session.createDataFrame(pa.table({"id": table.ids} | columns))
    stored = frame_as_table(frame, Settings(date_order=table.reading.date_order))
    return StoredSide(table.side, stored, "id", names)


def temporary_view(frame: Any) -> exp.Table:
    """Registers a frame under a new name. That stays, as Spark Connect looks it up anew at each action."""
    name = f"ruleagent_{uuid.uuid4().hex}"
    frame.createTempView(name)
    return exp.to_table(name)


def run_query(session: Any, query: exp.Select) -> Any:
    """The lazy Spark frame of a query's result.

    A step that is read once becomes a subquery. Spark would copy the whole plan behind each step of a WITH
    clause, and do so again for every frame that is derived from this one.
    """
    query = query.copy()
    tables = list(query.find_all(exp.Table))
    # Formulas stay, as there may be more of them than a parser can nest.
    for step in [step for step in query.ctes if not step.alias.startswith(DERIVED)]:
        readers = [table for table in tables if table.name == step.alias]
        if len(readers) == 1:
            readers[0].replace(step.pop().this.subquery(readers[0].alias_or_name, copy=False))
    if not query.ctes:
        query.set("with_", None)
    return session.sql(SPARK.write(query))


def aggregate_unsampled_users(
    frame: Any,
    roles: Roles,
    settings: Settings,
    tables: Sequence[SideTable],
    names: list[str],
    items: pa.Array,
    until: int | None,
    drop: tuple[DropRule, ...],
) -> UnsampledTotals:
    """Aggregates by item, on the cluster, the users that a sample left out, and the numeric columns `names`.

    Only a row for each of `items` is collected.
    """
    log = frame_as_table(frame, settings)
    numeric = (name for name, kind in (log.types or {}).items() if kind != "text")
    known = {*numeric, *(parse_formula(formula).name for formula in settings.derive)}
    names = [name for name in names if name in known]
    # The columns must be numbers, and may be empty.
    terms: list[Term] = [*(Signal("item_mean", (Column(name),)) for name in names), *map(Column, names)]
    reading = without_model_rules(RuleSet(keep=settings.keep, derive=settings.derive, drop=drop))[0]
    needs = Requirements.of(reading, *(Comparison(term, "is null") for term in terms))
    session, used = frame.sparkSession, set(needs.columns)
    sides = [upload_side_table(table, needs, session) for table in tables if used & set(table.values)]
    events = EventQuery(TableSource(log, sides, roles, needs, SPARK))
    values = [events.value(name, "number") for name in names]
    steps = events.steps()
    if until is not None and isinstance(kept := steps.get(KEPT), exp.Select):
        # Or a later return would drop an earlier order.
        steps[KEPT] = kept.where(f"{TIME} <= {until:d}")
    query = item_query(SPARK, steps, roles.time is not None, values, until)
    wanted = session.createDataFrame(pa.table({ITEM: items}))
    return UnsampledTotals(run_query(session, query).join(wanted, ITEM, "semi").toArrow(), names)
