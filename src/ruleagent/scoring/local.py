"""Applying rules on this machine. The log is read a piece at a time, and DuckDB does the rest."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sqlglot import exp

from ruleagent.core.errors import InputError, RuleAgentError
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import Workers
from ruleagent.core.settings import Settings
from ruleagent.logs.database import Database, database
from ruleagent.logs.dialects import DUCKDB, literal, sql, with_steps
from ruleagent.logs.events import Events
from ruleagent.logs.formats.reading import Source, open_log
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.log import NOT_KEPT, log_of_piece, nothing_usable, skip_reasons, typed_cells, with_sides
from ruleagent.logs.roles import ROLES_KEY
from ruleagent.logs.side_columns import idle_note
from ruleagent.logs.side_tables import Coverage, SideSources, SideTable, read_sides
from ruleagent.logs.survey import RESULT_COLUMNS, Hints, Reading, survey
from ruleagent.logs.times import require_few_unreadable
from ruleagent.logs.values import Texts
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.matching import Findings, RowMatcher, find_faults, refuse_faults
from ruleagent.rules.named_values import notes_on_unmatched, unmatched
from ruleagent.rules.schema import RuleSet
from ruleagent.rules.signals.query import EVENTS, ITEM, TIME, USER
from ruleagent.rules.signals.terms import Column, columns_of
from ruleagent.scoring.drift import Share, shares_of
from ruleagent.scoring.notes import notes_on_rows
from ruleagent.scoring.sql import source as query
from ruleagent.scoring.sql.needs import Needs
from ruleagent.scoring.sql.source import of_log
from ruleagent.scoring.sql.weights import WEIGHTS, WeightQuery

# MERGED A log's IDs, its times and the casts of columns that the rules test, as files on disk.

ROW, CAUSE = "ra_row", "ra_cause"
_MOST_PIECES_AT_ONCE = 4


@dataclass(frozen=True)
class _Piece:
    rows: int
    findings: Findings
    unmatched: list[Comparison]
    unreadable_times: tuple[int, str]
    notes: tuple[str, ...]
    # By each side table.
    coverage: list[Coverage]


class StagedLog:
    """Opening it surveys the log, so that a missing column is named before any work."""

    reading: Reading
    _first_rows: Events

    def __init__(
        self,
        source: Source,
        settings: Settings,
        needs: Needs,
        hints: Hints,
        sides: SideSources,
        like: "StagedLog | None" = None,
    ) -> None:
        """A history is read `like` the log, and has its side tables."""
        self.reading, self.pieces = survey(open_log(source), settings, hints, like.reading if like else None)
        self.blank, roles = self.reading.blank, self.reading.roles
        if like is not None and roles != like.reading.roles:
            raise InputError(
                f"There is no column {like.reading.roles.time!r} in {self.blank.name}. "
                "Give it the log's columns."
            )
        names, self._is_history = self.blank.cells.column_names, like is not None
        tables = like._sides if like else read_sides(sides, self.reading, names, settings)
        self._sides: tuple[SideTable, ...] = tuple(table for table in tables if table.values)
        self._notes_on_sides = [] if like else [note for table in tables for note in table.notes]
        self._notes_on_sides += [idle_note(table.side) for table in tables if not table.values]
        needs.require([*names, *(name for table in tables for name in table.names)], roles.time is not None)
        self._faults, self._tests, self._staged = needs.faults(roles), needs.comparisons, list[_Piece]()
        # The name under which each is staged.
        self._casts = {cast: f"column {number}" for number, cast in enumerate(needs.casts(roles))}

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self._staged)

    @property
    def notes(self) -> list[str]:
        """Of the pieces' notes that differ only in the cell that they cite, one."""
        cited = dict.fromkeys(note for piece in self._staged for note in piece.notes)
        return [*self.reading.notes, *cited, *self._notes_on_sides]

    def stage(self, folder: Path, workers: Workers) -> None:
        folder.mkdir()
        self._files, numbers, raws = folder, count(), self.pieces()
        while some := list(islice(raws, min(workers.threads, _MOST_PIECES_AT_ONCE))):
            starts = self.rows + np.cumsum([0, *(raw.cells.num_rows for raw in some)])
            files = [folder / f"{next(numbers)}.parquet" for _ in some]
            self._staged += workers.map(self._stage_piece, zip(some, starts.tolist(), files, strict=False))
        counts, firsts = zip(*(piece.unreadable_times for piece in self._staged), strict=True)
        require_few_unreadable(sum(counts), self.rows, next(filter(None, firsts), ""))
        for number, table in enumerate(self._sides):
            found = sum((piece.coverage[number] for piece in self._staged), Coverage())
            self._notes_on_sides += table.notes_on(found, self.blank.name, must_match=not self._is_history)

    def require_types(self, *history: "StagedLog") -> list[str]:
        """Of the logs as one. Gives notes on cells that are passed over, and on values that no cell has."""
        pieces = [piece for log in (self, *history) for piece in log._staged]
        notes = refuse_faults(self._faults, [piece.findings for piece in pieces])
        nowhere = [test for test in pieces[0].unmatched if all(test in piece.unmatched for piece in pieces)]
        return notes + notes_on_unmatched(nowhere, self._first_rows)

    def as_source(self) -> query.Source:
        files = exp.array(*(literal(str(file)) for file in sorted(self._files.iterdir())))
        roles, table = self.reading.roles, exp.Table(this=sql("READ_PARQUET(x)", x=files))
        ids, time = (query.of_log(USER), query.of_log(ITEM)), query.of_log(TIME) if roles.time else None
        return query.Source(
            table, roles, *ids, time, lambda *cast: query.of_log(self._casts[cast]), checked=True
        )

    def _stage_piece(self, job: tuple[RawTable, int, Path]) -> _Piece:
        raw, start, file = job
        log = with_sides(log_of_piece(raw, self.reading), self._sides)
        events, skipped = log.rows, ~log.usable
        causes = Texts.encode(pa.array(log.skip_causes[skipped], pa.large_string()))
        codes = np.full(len(events), -1, np.int32)
        codes[skipped] = causes.codes
        staged = {
            ROW: pa.array(np.arange(start, start + len(events))),
            CAUSE: _encoded(Texts(codes, causes.labels)),
            USER: _encoded(Texts(np.where(skipped, -1, events.users.codes), events.users.labels)),
            ITEM: _encoded(events.items),
        } | ({} if events.times is None else {TIME: pa.array(events.times, mask=skipped)})
        matcher = RowMatcher(events)
        if start == 0:
            self._first_rows = events
        for (name, to), own in self._casts.items():
            values = matcher.values(Column(name), to)
            if to == "cell":
                staged[own] = pa.array(np.ones(len(events), bool), mask=values.missing)
            else:
                staged[own] = (
                    _encoded(values)
                    if isinstance(values, Texts)
                    else pa.array(values.values, from_pandas=True)
                )
        as_codes = [name for name, array in staged.items() if pa.types.is_dictionary(array.type)]
        pq.write_table(
            pa.table(staged), file, use_dictionary=as_codes, write_statistics=False, store_schema=False
        )
        coverage = [table.coverage(events, log.usable) for table in self._sides]
        return _Piece(
            len(events),
            find_faults(self._faults, matcher, log.usable),
            unmatched(self._tests, events),
            log.unreadable_times(),
            log.notes,
            coverage,
        )


def _encoded(texts: Texts) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.array(texts.codes, mask=texts.missing), texts.labels)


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
