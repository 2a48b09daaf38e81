"""Rules as a query for someone to read, commit and run where their log lives."""

from dataclasses import dataclass

from sqlglot import exp

from ruleagent.core.settings import Settings
from ruleagent.data.roles import Roles
from ruleagent.io.dialects import DUCKDB, dialect_named, remark
from ruleagent.rules.schema import RuleSet
from ruleagent.signals.catalogue import no_time_for, write_term
from ruleagent.sql.needs import Needs
from ruleagent.sql.source import LOG, table_named, typed_source
from ruleagent.sql.weights import WeightQuery

_USUAL = Roles("user_id", "item_id", "timestamp")


@dataclass(frozen=True)
class Tables:
    log: str
    history: str | None
    signals: str


def export_query(
    rules: RuleSet, name: str, tables: Tables, settings: Settings, notes: list[str], as_of: int | None
) -> str:
    """`notes` head the query, and gain whatever was assumed."""
    dialect, needs = dialect_named(name), Needs.of(rules)
    roles = _roles(rules, needs, settings, notes)
    if needs.time_signals and roles.time is None:
        raise no_time_for(needs.time_signals[0].name)
    settings = rules.columns.with_habits(settings) if rules.columns else settings
    if dialect is not DUCKDB and (settings.date_order or settings.decimal == "comma"):
        notes.append(
            "The query cannot read dates such as 14/11/2023, or decimal commas. Give such columns a type."
        )
    if needs.model_signals:
        notes.append(
            f"{', '.join(map(write_term, needs.model_signals))} must come from a trained model, so the query "
            f"joins the table {tables.signals}. Write it with apply --signals-out, or pass --omit-loss-rules."
        )
    log, history = (
        None if table is None else typed_source(table_named(table), roles, needs, dialect, settings)
        for table in (tables.log, tables.history)
    )
    assert log is not None
    losses = table_named(tables.signals) if needs.model_signals else None
    weights = WeightQuery(rules, dialect, log, history, losses, as_of)
    query = weights.rows(weights.pair_steps(), ["ra_weight", "ra_rule"], exp.column(exp.Star(), LOG))
    opening = (
        f"By ruleagent: each row of {tables.log}, with ra_weight and ra_rule.",
        "If the engine calls those ambiguous, the table has them from an earlier run. Drop them first.",
    )
    comments = [f"-- {remark(line)}" for line in (*opening, *notes)]
    return "\n".join([*comments, dialect.write(query), ""])


def _roles(rules: RuleSet, needs: Needs, settings: Settings, notes: list[str]) -> Roles:
    given = {"user": settings.user_col, "item": settings.item_col, "time": settings.time_col}
    if rules.columns is not None:
        return Roles(**{role: name or getattr(rules.columns, role) for role, name in given.items()})
    time = given["time"] or (
        _USUAL.time if needs.time_signals or _USUAL.time in needs.dated(_USUAL.time) else None
    )
    roles = Roles(given["user"] or _USUAL.user, given["item"] or _USUAL.item, time)
    if assumed := [role for role, name in given.items() if name is None]:
        took = ", ".join(f"{role} = {getattr(roles, role) or 'none'}" for role in assumed)
        flags = ", ".join(f"--{role}-col" for role in assumed)
        notes.append(
            f"The rule file does not name the log's columns, so the query takes {took}. See {flags}."
        )
    return roles
