"""A log's IDs, its times and the columns that the rules test, as files on disk."""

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
from ruleagent.data.log import log_of_piece, with_sides
from ruleagent.data.moments import moments
from ruleagent.data.side_names import idle_note
from ruleagent.data.side_tables import Coverage, SideSources, SideTable, read_sides
from ruleagent.data.survey import Hints, Reading, survey
from ruleagent.data.times import require_few_unreadable
from ruleagent.data.values import Numbers, Texts, first_word
from ruleagent.io.cells import as_text, is_text, plain_array
from ruleagent.io.dialects import literal, sql
from ruleagent.io.reading import Source, open_log
from ruleagent.io.table import RawTable
from ruleagent.signals.query import ITEM, TIME, USER
from ruleagent.sql import source as query
from ruleagent.sql.needs import Kind, Needs

ROW, CAUSE = "ra_row", "ra_cause"
_MOST_PIECES_AT_ONCE = 4


@dataclass(frozen=True)
class _Piece:
    rows: int
    # Of each column that has any value: its kind, and a cell that is no number.
    seen: dict[str, tuple[Kind, str | None]]
    unreadable_times: tuple[int, str]
    notes: tuple[str, ...]
    # By each side table.
    coverage: list[Coverage]


class StagedLog:
    """Opening it surveys the log, so that a missing column is named before any work."""

    reading: Reading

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
        tables = like._sides if like else read_sides(sides, roles, names, settings, hints)
        self._sides: tuple[SideTable, ...] = tuple(table for table in tables if table.values)
        self._side_of = {name: table for table in self._sides for name in table.values}
        self._notes_on_sides = [] if like else [note for table in tables for note in table.notes]
        self._notes_on_sides += [idle_note(table.side) for table in tables if not table.values]
        needs.require([*names, *(name for table in tables for name in table.names)], roles.time is not None)
        self._needs, self._dated, self._staged = needs, needs.dated(roles.time), list[_Piece]()

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self._staged)

    @property
    def notes(self) -> list[str]:
        """Of the pieces' notes that differ only in the cell that they cite, one."""
        cited = {note.partition("'")[0]: note for piece in reversed(self._staged) for note in piece.notes}
        return [*self.reading.notes, *cited.values(), *self._notes_on_sides]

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

    def kind(self, name: str, *others: "StagedLog") -> Kind:
        """Of the logs as one."""
        seen = [piece.seen[name] for log in (self, *others) for piece in log._staged if name in piece.seen]
        word, needs = next((word for _, word in seen if word is not None), None), self._needs
        if word is not None and (needs.ranked(name) or needs.computed_with(name)):
            raise InputError(
                f"The rules need numbers in {name}, but it holds text such as {word[:80]!r}. "
                "Correct those cells."
            )
        cells = self._side_of[name].cells[name] if name in self._side_of else self.blank.cells[name]
        written = is_text(plain_array(cells).type)
        if any(kind == "text" for kind, _ in seen) or (needs.compared_with_words(name) and written):
            if needs.computed_with(name):
                raise InputError(f"The rules need numbers in {name}, but it holds codes, such as IDs.")
            return "text"
        return "number" if seen and not needs.exact(name) else needs.likely_kind(name)

    def as_source(self, kinds: dict[str, Kind]) -> query.Source:
        files = exp.array(*(literal(str(file)) for file in sorted(self._files.iterdir())))
        table = exp.Table(this=sql("READ_PARQUET(x)", x=files))
        values = {
            name: query.Value(
                query.of_log(f"{kinds[name]} {number}"),
                kinds[name],
                query.of_log(f"time {number}") if name in self._dated else None,
            )
            for number, name in enumerate(self._needs.columns)
        }
        time_column = self.reading.roles.time
        time = query.of_log(TIME) if time_column else None
        return query.Source(
            table, query.of_log(USER), query.of_log(ITEM), time, values, time_column=time_column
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
        seen: dict[str, tuple[Kind, str | None]] = {}
        for number, name in enumerate(self._needs.columns):
            values, side = events.columns[name], self._side_of.get(name)
            if isinstance(values, Numbers):
                cells = side.cells[name].take(side.rows_of(events)) if side else plain_array(raw.cells[name])
                # The rules or the history may yet make text of it.
                written = is_text(cells.type) or self._needs.exact(name)
                text = (
                    as_text(cells, self.reading.missing(name, raw))
                    if written
                    else pa.nulls(len(cells), pa.string())
                )
                numbers = pa.array(values.values, from_pandas=True)
            else:
                text, numbers = _encoded(values), pa.nulls(len(events), pa.float64())
            if not values.missing.all():
                seen[name] = ("number", None) if isinstance(values, Numbers) else ("text", first_word(values))
            staged |= {f"number {number}": numbers, f"text {number}": text}
            if name in self._dated:
                staged[f"time {number}"] = pa.array(moments(events, name), from_pandas=True)
        as_codes = [name for name, array in staged.items() if pa.types.is_dictionary(array.type)]
        pq.write_table(
            pa.table(staged), file, use_dictionary=as_codes, write_statistics=False, store_schema=False
        )
        coverage = [table.coverage(events, log.usable) for table in self._sides]
        return _Piece(len(events), seen, log.unreadable_times(), log.notes, coverage)


def _encoded(texts: Texts) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.array(texts.codes, mask=texts.missing), texts.labels)
