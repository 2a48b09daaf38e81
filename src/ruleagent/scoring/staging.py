"""Reads a log a piece at a time, and stages on disk its IDs, its times and the columns that rules test."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.core.resources import Workers, map_ahead
from ruleagent.core.settings import Settings
from ruleagent.logs.dialects import DUCKDB, Sql, literal, sql
from ruleagent.logs.formats.reading import Source, open_log
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.inference import LogFormat, infer_format
from ruleagent.logs.log import join_side_tables, parse_piece
from ruleagent.logs.side_tables import Coverage, SideSources, SideTable, read_sides, unused_table_note
from ruleagent.logs.times import require_few_unreadable
from ruleagent.logs.values import Texts
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.matching import Findings, RowMatcher, find_faults, refuse_faults
from ruleagent.rules.named_values import notes_on_unmatched, unmatched_values
from ruleagent.rules.signals.query import ITEM, TIME, USER
from ruleagent.rules.signals.terms import Column
from ruleagent.scoring.sql.needs import Requirements
from ruleagent.scoring.sql.source import EventSource, log_column

# The staged columns for a row's place in the log, and for why it is skipped.
ROW, CAUSE = "ra_row", "ra_cause"


class _PieceSummary(NamedTuple):
    """What staging found in one piece of a log, for the checks that cover all pieces."""

    rows: int
    findings: Findings
    unmatched: list[Comparison]
    unreadable_times: tuple[int, str]
    notes: tuple[str, ...]
    # By each side table.
    coverage: list[Coverage]


class StagedLog(EventSource):
    """A log as Parquet files that DuckDB can query. Opening it names a missing column before any work."""

    validated = True
    reading: LogFormat

    def __init__(
        self,
        source: Source,
        settings: Settings,
        needs: Requirements,
        sides: SideSources,
        typed: bool = False,
        main: "StagedLog | None" = None,
    ) -> None:
        """A history is read in the manner of the `main` log, and has its side tables."""
        hints, like = replace(needs.hints, typed=typed), main.reading if main else None
        self.reading, self.pieces = infer_format(open_log(source), settings, hints, like)
        super().__init__(exp.null(), roles := self.reading.roles, needs, DUCKDB)
        self.name, self.typed, self._is_history = self.reading.blank.name, typed, main is not None
        if main and roles != main.roles:
            raise InputError(
                f"There is no column {main.roles.time!r} in {self.name}. Give it the log's columns."
            )
        names = self.reading.blank.cells.column_names
        tables = main._sides if main else read_sides(sides, self.reading, names, settings)
        self._sides: tuple[SideTable, ...] = tuple(table for table in tables if table.values)
        self._notes_on_sides = [] if main else [note for table in tables for note in table.notes]
        self._notes_on_sides += [unused_table_note(table.side) for table in tables if not table.values]
        needs.require([*names, *(name for table in tables for name in table.names)], roles.time is not None)
        self._faults, self._staged = needs.faults(roles), list[_PieceSummary]()
        self._staged_names = {cast: f"column {number}" for number, cast in enumerate(needs.casts(roles))}
        self.workers = Workers(settings.thread_count)
        self.user, self.item, self.row_number = log_column(USER), log_column(ITEM), log_column(ROW)
        self.time = log_column(TIME) if roles.time else None
        self.cast = lambda name, to: log_column(self._staged_names[name, to])

    @property
    def n_rows(self) -> int:
        return sum(piece.rows for piece in self._staged)

    @property
    def notes(self) -> list[str]:
        """The notes from reading the log and its side tables, with those that pieces repeat given once."""
        of_pieces = dict.fromkeys(note for piece in self._staged for note in piece.notes)
        return [*self.reading.notes, *of_pieces, *self._notes_on_sides]

    def stage(self, folder: Path) -> None:
        """Writes a Parquet file for each piece, and checks the times and side tables over all of them."""
        folder.mkdir()
        self._staged += map_ahead(self._stage_piece, self._numbered_pieces(folder), self.workers.threads)
        files = exp.array(*(literal(str(file)) for file in sorted(folder.iterdir())))
        self.table = exp.Table(this=sql("READ_PARQUET(x)", x=files))
        counts, firsts = zip(*(piece.unreadable_times for piece in self._staged), strict=True)
        require_few_unreadable(sum(counts), self.n_rows, next(filter(None, firsts), ""))
        for number, table in enumerate(self._sides):
            found = sum((piece.coverage[number] for piece in self._staged), Coverage())
            self._notes_on_sides += table.notes_on(found, self.name, must_match=not self._is_history)

    def only(self, condition: Sql) -> "StagedLog":
        """The staged rows for which a condition on their keys holds."""
        part = copy.copy(self)
        part.table = self.attach(exp.select("*")).where(condition).subquery()
        return part

    def require_types(self, *history: "StagedLog") -> list[str]:
        """Refuses columns whose type does not suit the rules, and returns notes on what matches nothing."""
        pieces = [piece for log in (self, *history) for piece in log._staged]
        notes = refuse_faults(self._faults, [piece.findings for piece in pieces])
        nowhere = [test for test in pieces[0].unmatched if all(test in piece.unmatched for piece in pieces)]
        return notes + notes_on_unmatched(nowhere, self._first_rows)

    def _numbered_pieces(self, folder: Path) -> Iterator[tuple[RawTable, int, Path]]:
        """Yields each piece of the log, the number of its first row, and the file to stage it in."""
        start = 0
        for number, raw in enumerate(self.pieces()):
            yield raw, start, folder / f"{number}.parquet"
            start += raw.cells.num_rows

    def _stage_piece(self, job: tuple[RawTable, int, Path]) -> _PieceSummary:
        """Writes one piece's row numbers, keys and cast columns to its Parquet file."""
        raw, start, file = job
        log = join_side_tables(parse_piece(raw, self.reading), self._sides)
        events, skipped = log.rows, ~log.usable
        staged = {
            ROW: pa.array(np.arange(start, start + len(events))),
            CAUSE: _dictionary_array(log.skip_causes),
            USER: _dictionary_array(Texts(np.where(skipped, -1, events.users.codes), events.users.labels)),
            ITEM: _dictionary_array(events.items),
        } | ({} if events.times is None else {TIME: pa.array(events.times, mask=skipped)})
        matcher = RowMatcher(events)
        if start == 0:
            self._first_rows = events
        for (name, to), own in self._staged_names.items():
            values = matcher.values(Column(name), to)
            if to == "cell":
                staged[own] = pa.array(np.ones(len(events), bool), mask=values.missing)
            elif isinstance(values, Texts):
                staged[own] = _dictionary_array(values)
            else:
                staged[own] = pa.array(values.values, from_pandas=True)
        coded = [name for name, array in staged.items() if pa.types.is_dictionary(array.type)]
        pq.write_table(
            pa.table(staged), file, use_dictionary=coded, write_statistics=False, store_schema=False
        )
        coverage = [table.coverage(events, log.usable) for table in self._sides]
        findings = find_faults(self._faults, matcher, log.usable)
        misses = unmatched_values(self.needs.comparisons, matcher)
        return _PieceSummary(len(events), findings, misses, log.unreadable_times(), log.notes, coverage)


def _dictionary_array(texts: Texts) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.array(texts.codes, mask=texts.missing), texts.labels)
