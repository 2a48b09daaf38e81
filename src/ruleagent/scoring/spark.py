"""Applies rules on a Spark cluster, by the query that `export` writes. No row reaches the driver."""

from typing import Any

from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.logs.dialects import SPARK, Sql, literal, sql
from ruleagent.logs.formats.frames import is_spark
from ruleagent.logs.inference import RESULT_COLUMNS
from ruleagent.logs.log import NOT_KEPT
from ruleagent.logs.side_tables import (
    ROLE_OF,
    Header,
    SideSources,
    header_of,
    name_sides,
    parse_side_table,
    read_side,
    unused_table_note,
    usable_names,
)
from ruleagent.logs.spark import roles_of, unnested_frame
from ruleagent.rules.schema import RuleSet
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.query import ITEM, USER
from ruleagent.scoring.drift import Drift, measure_drift
from ruleagent.scoring.sql.conditions import FIT_COLUMN, stored_column
from ruleagent.scoring.sql.needs import Requirements
from ruleagent.scoring.sql.source import LOG, StoredSide, TableSource
from ruleagent.scoring.sql.spark import frame_as_table, run_query, temporary_view, upload_side_table
from ruleagent.scoring.sql.weights import WeightQuery


class SparkScorer:
    """Rules applied to a Spark frame. Making it checks the columns and builds the query, but runs no job."""

    def __init__(
        self,
        rules: RuleSet,
        frame: Any,
        history: Any,
        sides: SideSources,
        signals: Any,
        settings: Settings,
        as_of: int | None,
    ) -> None:
        self._needs, self._session, self._settings = Requirements.of(rules), frame.sparkSession, settings
        if not all(other is None or is_spark(other) for other in (history, signals)):
            raise InputError("With a Spark frame, history and signals must be Spark frames too.")
        frame = frame.drop(*(name for name in RESULT_COLUMNS if name in frame.columns))
        if known := rules.columns:
            named = filter(None, (known.user, known.item, known.time))
            nested = [name for name in named if name.split(".")[0] in frame.columns]
            self._settings = known.fill_settings(settings, [*frame.columns, *nested])
        self._frame = frame = unnested_frame(frame, self._settings, self._needs.hints)
        self._roles, self.notes = roles_of(frame, self._settings)
        self._side_names: list[str] = []
        self._sides = self._side_tables(sides, settings)
        self._log = self._event_source(frame)
        if history is not None:
            history = self._event_source(unnested_frame(history, self._settings, self._needs.hints))
        self._query = WeightQuery(self._log, history, self._signals_view(signals), as_of)

    def scored_frame(self) -> Any:
        """A lazy Spark frame of the log's rows, with the result columns added."""
        query, log = self._query, self._log
        rows = query.rows(query.pair_steps(explained=True), RESULT_COLUMNS, exp.column(exp.Star(), LOG))
        skipped = exp.case()
        for role, value in {"user": log.user, "item": log.item}.items():
            skipped = skipped.when(sql("x IS NULL", x=value), literal(f"Skipped: no {role}"))
        skipped = skipped.when(exp.not_(query.events.has_time()), literal("Skipped: no time"))
        reason: Sql = next(result for result in rows.selects if result.alias_or_name == "ra_reason")
        reason.replace(
            sql("COALESCE(x, y)", x=reason.unalias(), y=skipped.else_(literal(f"Skipped: {NOT_KEPT}")))
        )
        return run_query(self._session, rows).toDF(*self._frame.columns, *RESULT_COLUMNS)

    def measure_drift(self) -> list[Drift]:
        """Measures the drift of each rule. This runs Spark jobs, which each return one row."""
        query, rules = self._query, self._needs.rules
        of_pairs = run_query(self._session, query.shares(query.pair_steps(counted=True))).first()
        of_rows = (
            run_query(self._session, query.drop_shares(query.events.steps())).first() if rules.drop else ()
        )
        if not (of_rows or of_pairs)[0]:
            raise InputError("No row of the Spark frame is usable. Check the rules' keep, and the columns.")
        return measure_drift(rules, of_rows, of_pairs)

    def _event_source(self, frame: Any) -> TableSource:
        """The log or the history as a source for the query, once it is seen to have the needed columns."""
        if absent := [name for name in self._roles.names if name not in frame.columns]:
            raise InputError(f"There is no column {absent[0]!r} in the history. Give it the log's columns.")
        self._needs.require([*frame.columns, *self._side_names], self._roles.time is not None)
        table = frame_as_table(frame, self._settings)
        return TableSource(table, self._sides, self._roles, self._needs, SPARK)

    def _side_tables(self, sources: SideSources, settings: Settings) -> list[StoredSide]:
        """The side tables that the rules read. A file or a local frame is read here, and uploaded."""
        needs, remembered = self._needs, self._needs.rules.side_tables or {}
        raws = {side: read_side(side, source) for side, source in sources.items() if not is_spark(source)}
        headers = [
            header_of(side, raws[side])
            if side in raws
            else Header(side, f"the {ROLE_OF[side]} table", source.columns)
            for side, source in sources.items()
        ]
        hints = needs.hints.match_case(usable_names(headers, self._frame.columns))
        namings = name_sides(headers, self._roles, self._frame.columns, settings, hints.tested, remembered)
        spellings, stored = dict(zip(needs.columns, hints.tested, strict=True)), []
        for side, header, naming in zip(sources, headers, namings, strict=True):
            used = {name: naming.columns[own] for name, own in spellings.items() if own in naming.columns}
            self._side_names += naming.columns
            if not used:
                self.notes += [*naming.notes, unused_table_note(side)]
            elif side in raws:
                table = parse_side_table(raws[side], header, naming, settings, hints)
                stored.append(upload_side_table(table, needs, self._session))
                self.notes += table.notes
            else:
                stored.append(StoredSide(side, frame_as_table(sources[side], settings), naming.id, used))
                self.notes += naming.notes
        return stored

    def _signals_view(self, signals: Any) -> exp.Table | None:
        """A view of the frame of stored signals, if the rules need any. It must have all that they need."""
        if not (wanted := self._needs.stored_signals):
            return None
        if signals is None:
            lacks = "trains no model" if self._needs.model_signals else "does not compare accounts"
            raise InputError(
                f"The rules use {', '.join(map(write_term, wanted))}, but Spark {lacks}. "
                "Pass the table that apply --signals-out writes as signals=, or omit_loss_rules=True."
            )
        for name in (USER, ITEM, FIT_COLUMN, *map(stored_column, wanted)):
            if name not in signals.columns:
                raise InputError(f"The signals have no column {name!r}. Write them again, with these rules.")
        return temporary_view(signals)
