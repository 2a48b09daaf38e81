"""What `apply` should say of a log before its weights are trusted."""

from collections.abc import Iterator

import pyarrow as pa
from sqlglot import exp

from ruleagent.logs.database import Database
from ruleagent.logs.dialects import DUCKDB, Sql, with_steps
from ruleagent.logs.times import DAY, FEW, notes_on_strays
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.schema import RuleSet, needs_of
from ruleagent.rules.signals.behaviour import DATED, END_OF_LOG, RECENT_SHARE
from ruleagent.rules.signals.catalogue import AGE, write_term
from ruleagent.rules.signals.columns import OVER_EVENTS
from ruleagent.rules.signals.query import ENDING, EVENTS, ITEM, TIME, USER, end_steps
from ruleagent.rules.signals.terms import Percentile, Signal, operands
from ruleagent.scoring.sql.events import ONCE, READ, EventQuery
from ruleagent.scoring.sql.needs import Needs
from ruleagent.scoring.sql.source import Source

# A day in one zone can lie within two in another.
_ONE_DAY = 2 * DAY


def notes_on_rows(
    needs: Needs, sources: list[Source], events: EventQuery, engine: Database, as_of: int | None
) -> Iterator[str]:
    """`sources` are the log, and any history."""
    log, signals = sources[0], needs.time_signals

    def result(query: Sql) -> pa.Table:
        return engine.sql(DUCKDB.write(query)).to_arrow_table()

    for history in sources[1:]:
        for role, key in (("user", USER), ("item", ITEM)):
            shared = exp.column(key).isin(query=exp.select(key).from_(history.table))
            if not len(result(exp.select("1").from_(log.table).where(shared).limit(1))):
                yield f"The history shares no {role} with the log. IDs are text, so 7 is not 7.0 or 007."
        counts = exp.select(f"(SELECT COUNT({USER}) FROM {READ}) - (SELECT COUNT({USER}) FROM {ONCE})")
        if twice := result(with_steps(events.steps(), counts))[0][0].as_py():
            yield f"{twice:,} row(s) of the history are in the log too, and count once."
    needing = _needing_history(needs.rules, as_of)
    if log.time is None or not (needing or signals):
        return
    later = [
        f"COUNT(*) FILTER (WHERE {TIME} > {bound})"
        for bound in (END_OF_LOG, "NULL" if as_of is None else as_of)
    ]
    facts = (
        exp.select(f"APPROX_QUANTILE({TIME}, {FEW})", f"MAX({END_OF_LOG})", f"MAX({TIME})", *later)
        .from_(EVENTS)
        .join(ENDING, join_type="cross")
    )
    first, end, last, strays, after = (
        each[0].as_py() for each in result(with_steps(events.steps() | end_steps(), facts))
    )
    if as_of is not None and after and any(signal.name in DATED for signal in signals):
        yield (
            f"{after:,} row(s) are later than --as-of. They keep their place in every signal, "
            "and count as 0 days old."
        )
    elif signals:
        yield from notes_on_strays(strays, end, last)
    if needing and end - first < _ONE_DAY:
        yield (
            f"Nearly all rows lie within two days, but rule(s) {', '.join(needing)} "
            "need the earlier ones too. Apply the rules to all days together, or pass --history."
        )
    else:
        yield from _notes_on_short_log(signals, ((end if as_of is None else as_of) - first) / DAY)


def _notes_on_short_log(signals: list[Signal], days: float) -> Iterator[str]:
    """`days` is the age of the oldest rows, but for a few."""
    for signal in signals:
        match signal:
            case Signal(name, (float(span),)) if name == RECENT_SHARE and days <= span:
                yield (
                    f"Nearly all rows are recent enough for {write_term(signal)}, so it is about 1 for every "
                    "item. Apply the rules to a longer log, or pass --history."
                )


def _needing_history(rules: RuleSet, as_of: int | None) -> list[str]:
    """The rules that look beyond a pair's own rows. An age with a fixed threshold and `as_of` does not."""
    return [
        rule.id
        for rule in rules.walk()
        if any(
            term.name not in OVER_EVENTS
            and (term != AGE or as_of is None or isinstance(test.value, Percentile))
            for condition in needs_of(rule)
            for test in comparisons(condition)
            for term in operands(test.term)
            if isinstance(term, Signal)
        )
    ]
