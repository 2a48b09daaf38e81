"""Applying rules on this machine. The log is read a piece at a time, and DuckDB does the rest."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from ruleagent.core.errors import InputError, RuleAgentError
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.core.threads import Workers
from ruleagent.data.log import NOT_KEPT, nothing_usable, skip_reasons, typed_cells
from ruleagent.data.roles import ROLES_KEY
from ruleagent.data.side_tables import SideSources
from ruleagent.data.survey import RESULT_COLUMNS
from ruleagent.io.database import Database, database
from ruleagent.io.dialects import DUCKDB, with_steps
from ruleagent.io.reading import Source
from ruleagent.rules.schema import RuleSet
from ruleagent.scoring.drift import Share, shares_of
from ruleagent.scoring.notes import notes_on_rows
from ruleagent.scoring.staging import CAUSE, ROW, StagedLog
from ruleagent.signals.query import EVENTS, ITEM, TIME, USER
from ruleagent.signals.terms import columns_of
from ruleagent.sql.needs import Needs
from ruleagent.sql.source import of_log
from ruleagent.sql.weights import WEIGHTS, WeightQuery

_MEMORY_BYTES_PER_THREAD = 1_000_000_000
_LOSS_TABLE = "ra_loss_signals"
_RESULT_TYPES = (pa.float64(), pa.float64(), pa.string(), pa.string())


class Application:
    """Once made, every pair has been judged. `tables` then gives the log's rows with their results."""

    def __init__(
        self,
        rules: RuleSet,
        logs: list[StagedLog],
        engine: Database,
        typed: bool,
        threads: int,
        reporter: Reporter,
        as_of: int | None,
    ) -> None:
        self._log, self._engine, self._typed = logs[0], engine, typed
        self.frame, self._reporter = self._log.blank.frame, reporter
        self._skipped: Counter[str] = Counter()
        self._weights: Counter[str] = Counter()
        self._reporter.note(*(note for log in logs for note in log.notes))
        needs = Needs.of(rules)
        sources = [each.as_source() for each in logs]
        self._source, history = sources[0], next(iter(sources[1:]), None)
        if not len(
            engine.sql(
                DUCKDB.write(self._source.under(exp.select("1")).where(f"{USER} IS NOT NULL").limit(1))
            )
        ):
            raise self._nothing_usable()
        reporter.note(*self._log.require_types(*logs[1:]))
        losses = exp.to_table(_LOSS_TABLE) if needs.stored_signals else None
        self._query = WeightQuery(rules, DUCKDB, self._source, history, losses, as_of)
        steps = self._query.pair_steps(explained=True, counted=True)
        self.stored_signals = self._store(rules, needs, threads) if losses else None
        reporter.tell("doing", "Computing signals")
        judged = with_steps(steps, exp.select("*").from_(WEIGHTS))
        engine.execute(f"CREATE TABLE {WEIGHTS} AS {DUCKDB.write(judged)}")
        ((pairs, users, *shares),) = engine.execute(DUCKDB.write(self._query.shares({}))).fetchall()
        if not pairs:
            raise self._nothing_usable()
        self._pairs: int = pairs
        reporter.note(*notes_on_rows(needs, sources, self._query.events, engine, as_of))
        self.shares: list[Share] = shares_of(rules, shares, users)

    def tables(self) -> Iterator[pa.Table]:
        self._reporter.tell("doing", "Writing each row's result")
        rows = self._query.rows(self._query.events.steps_for_rows(), RESULT_COLUMNS, of_log(CAUSE))
        results = self._engine.sql(DUCKDB.write(rows.order_by(of_log(ROW)))).to_arrow_reader()
        waiting, done = results.schema.empty_table(), 0
        for raw in self._log.pieces():
            cells = typed_cells(raw, self._log.reading) if self._typed else raw.cells
            if (done := done + cells.num_rows) > self._log.rows:
                break
            while waiting.num_rows < cells.num_rows:
                waiting = pa.concat_tables([waiting, pa.Table.from_batches([results.read_next_batch()])])
            own, waiting = waiting.slice(0, cells.num_rows), waiting.slice(cells.num_rows)
            if own["ra_weight"].null_count:
                skipped = own["ra_weight"].is_null().combine_chunks()
                causes = own[CAUSE].filter(skipped).fill_null(NOT_KEPT).combine_chunks()
                why = skip_reasons(raw, pc.indices_nonzero(skipped).to_numpy().astype(int), causes)
                reasons = pc.replace_with_mask(own["ra_reason"].combine_chunks().cast(why.type), skipped, why)
                own = own.drop_columns("ra_reason").append_column("ra_reason", reasons)
                self._skipped.update(
                    {each["values"]: each["counts"] for each in causes.value_counts().to_pylist()}
                )
            weights = own["ra_weight"].to_numpy()
            self._weights["removed_rows"] += int((weights == 0).sum())
            self._weights["down_weighted_rows"] += int(((weights > 0) & (weights < 1)).sum())
            self._weights["up_weighted_rows"] += int((weights > 1).sum())
            for name, kind in zip(RESULT_COLUMNS, _RESULT_TYPES, strict=True):
                cells = cells.append_column(name, own[name].cast(kind))
            yield cells.replace_schema_metadata({ROLES_KEY: json.dumps(self._log.reading.roles.by_role())})
        if done != self._log.rows:
            raise RuleAgentError(
                f"{self._log.blank.name} changed while it was read. Wait until it is complete."
            )
        if self._skipped:
            causes = ", ".join(f"{count:,} {cause}" for cause, count in self._skipped.items())
            self._reporter.note(f"Skipped rows of {self._log.blank.name}: {causes}. Their weight is empty.")

    def summary(self) -> dict[str, Any]:
        """Once `tables` has run to its end."""
        return {
            "rows": self._log.rows,
            "skipped_rows": self._skipped.total(),
            "skipped_by_cause": dict(self._skipped),
            **self._weights,
            "pairs": self._pairs,
            "columns": self._log.reading.roles.by_role(),
            "rules": list(map(asdict, self.shares)),
            "drifted": any(share.drifted for share in self.shares),
            "notes": self._reporter.notes,
        }

    def _store(self, rules: RuleSet, needs: Needs, threads: int) -> pa.Table:
        # The models are slow to load, and most rules need none.
        from ruleagent.scoring.stored_signals import signal_table

        events, keys = self._query.events, exp.select(USER, ITEM).from_(EVENTS)
        ratings = list(
            dict.fromkeys(each.name for signal in needs.stored_signals for each in columns_of(signal))
        )
        if needs.stored_signals == needs.model_signals:
            wanted = keys.distinct()
        else:
            wanted = keys.select(
                *[TIME] * (self._source.time is not None), *(events.value(name, "number") for name in ratings)
            )
        rows = self._engine.sql(DUCKDB.write(with_steps(events.steps(), wanted))).to_arrow_table()
        if not rows.num_rows:
            raise self._nothing_usable()
        table = signal_table(rows, ratings, needs, rules.reference, Workers(threads), self._reporter)
        self._engine.register(_LOSS_TABLE, table)
        return table

    def _nothing_usable(self) -> InputError:
        causes = (
            self._source.under(exp.select(f"COALESCE({CAUSE}, '{NOT_KEPT}')", "COUNT(*)"))
            .group_by("1")
            .order_by("1")
        )
        counts = dict(self._engine.execute(DUCKDB.write(causes)).fetchall())
        return nothing_usable(self._log.blank.name, counts, self._source.roles.time)


@contextmanager
def applied(
    rules: RuleSet,
    log: Source,
    history: Source,
    sides: SideSources,
    settings: Settings,
    typed: bool,
    reporter: Reporter,
    as_of: int | None,
) -> Iterator[Application]:
    """With `typed`, the numbers of a text file come back as numbers, and otherwise as they were written."""
    needs, threads = Needs.of(rules), settings.thread_count
    reporter.tell("doing", "Reading the log")
    logs = [StagedLog(log, settings, needs, replace(needs.hints, typed=typed), sides)]
    if history is not None:
        try:
            logs.append(StagedLog(history, settings, needs, needs.hints, sides, logs[0]))
        except InputError as error:
            raise InputError("In the history: ", error.message) from None
    with TemporaryDirectory() as folder, database(threads, _MEMORY_BYTES_PER_THREAD) as engine:
        for number, each in enumerate(logs):
            each.stage(Path(folder, str(number)), Workers(threads))
        pa.default_memory_pool().release_unused()
        yield Application(rules, logs, engine, typed, threads, reporter, as_of)
