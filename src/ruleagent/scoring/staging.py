"""A log's IDs, its times and the casts of columns that the rules test, as files on disk."""

from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.core.threads import Workers
from ruleagent.data.events import Events
from ruleagent.data.log import log_of_piece, with_sides
from ruleagent.data.side_names import idle_note
from ruleagent.data.side_tables import Coverage, SideSources, SideTable, read_sides
from ruleagent.data.survey import Hints, Reading, survey
from ruleagent.data.times import require_few_unreadable
from ruleagent.data.values import Texts
from ruleagent.io.dialects import literal, sql
from ruleagent.io.reading import Source, open_log
from ruleagent.io.table import RawTable
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.matching import Findings, RowMatcher, find_faults, refuse_faults
from ruleagent.rules.named_values import notes_on_unmatched, unmatched
from ruleagent.signals.query import ITEM, TIME, USER
from ruleagent.signals.terms import Column
from ruleagent.sql import source as query
from ruleagent.sql.needs import Needs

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
