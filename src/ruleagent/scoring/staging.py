"""The first pass over a log: its IDs, its times and the columns that the rules test, as files on disk."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sqlglot import exp

from ruleagent.core.errors import InputError, UnclearDatesError
from ruleagent.core.settings import DateOrder, Settings
from ruleagent.core.threads import Workers
from ruleagent.data.log import RESULT_COLUMNS, Log, interpret
from ruleagent.data.moments import moments
from ruleagent.data.values import Numbers, Texts, first_word
from ruleagent.io.cells import as_text, is_text, plain_array
from ruleagent.io.dialects import literal, sql
from ruleagent.io.reading import Source, read_pieces
from ruleagent.io.table import RawTable
from ruleagent.rules.schema import Columns
from ruleagent.signals.query import ITEM, TIME, USER
from ruleagent.sql import source as query
from ruleagent.sql.needs import Kind, Needs

ROW, CAUSE = "ra_row", "ra_cause"
_MOST_PIECES_AT_ONCE = 4


@dataclass(frozen=True)
class _Seen:
    """What one piece showed of a column."""

    numbers: bool
    text: bool
    # A cell that is no number.
    word: str | None


@dataclass(frozen=True)
class _Piece:
    rows: int
    cells: pa.Schema
    typed: pa.Schema
    seen: dict[str, _Seen]
    notes: tuple[str, ...]


class StagedLog:
    """Opening it reads the first piece, so that a missing column is named before any work."""

    def __init__(
        self,
        source: Source,
        settings: Settings,
        needs: Needs,
        columns: Columns | None,
        like: Log | None = None,
    ) -> None:
        self._source, self._needs = source, needs
        with closing(read_pieces(source)) as pieces:
            first = next(pieces)
            self._whole = first if next(pieces, None) is None else None
        self._settings = columns.filling(settings, first.cells.column_names) if columns else settings
        try:
            self.first = interpret(first, self._settings, like)
        except UnclearDatesError:
            self._settings = self._settings.model_copy(update={"date_order": self._later_date_order()})
            self.first = interpret(first, self._settings, like)
        roles = self.first.rows.roles
        if like is not None and roles != like.rows.roles:
            raise InputError(
                f"There is no column {like.rows.roles.time!r} in {first.name}. Give it the log's columns."
            )
        # In JSON Lines, a field may first appear in a later piece.
        to_come = needs.columns if first.loose and self._whole is None else []
        needs.require([*self.first.rows.columns, *to_come], roles.time is not None)
        self._tests_time = roles.time in needs.columns
        self._dated = needs.dated(roles.time)
        self._pieces: list[_Piece] = []

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self._pieces)

    @property
    def notes(self) -> list[str]:
        """Of two notes that differ only in the cell that they cite, the first."""
        notes = [*self.first.notes, *(note for piece in self._pieces for note in piece.notes)]
        openings = [" ".join(note.split()[:5]) for note in notes]
        return [
            note
            for place, note in enumerate(notes)
            if place < len(self.first.notes) or openings.index(openings[place]) == place
        ]

    def stage(self, folder: Path, workers: Workers, every_type: bool) -> None:
        """With `every_type`, the other columns of a text file are parsed too, to learn their types."""
        folder.mkdir()
        self._files, numbers, raws = folder, count(), self._raws()
        while some := list(islice(raws, min(workers.threads, _MOST_PIECES_AT_ONCE))):
            starts = self.rows + np.cumsum([0, *(raw.cells.num_rows for raw in some)])
            files = [folder / f"{next(numbers)}.parquet" for _ in some]
            stage = partial(self._stage_piece, every_type)
            self._pieces += workers.map(stage, zip(some, starts.tolist(), files, strict=False))
        names = {name for piece in self._pieces for name in piece.cells.names}
        self._needs.require(sorted(names), self.first.rows.roles.time is not None)

    def kind(self, name: str, *others: "StagedLog") -> Kind:
        """As if the logs had been read whole, and as one."""
        seen, needs = [piece.seen[name] for log in (self, *others) for piece in log._pieces], self._needs
        word = next((each.word for each in seen if each.word is not None), None)
        if word is not None and (needs.ranked(name) or needs.computed_with(name)):
            raise InputError(
                f"The rules need numbers in {name}, but it holds text such as {word[:80]!r}. "
                "Correct those cells."
            )
        if any(each.text for each in seen) or (needs.compared_with_words(name) and self._is_text(name)):
            if needs.computed_with(name):
                raise InputError(f"The rules need numbers in {name}, but it holds codes, such as IDs.")
            return "text"
        return "number" if any(each.numbers for each in seen) else needs.likely_kind(name)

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
        time_column = self.first.rows.roles.time
        time = query.of_log(TIME) if time_column else None
        return query.Source(
            table, query.of_log(USER), query.of_log(ITEM), time, values, time_column=time_column
        )

    def again(self, typed: bool) -> Iterator[tuple[RawTable, pa.Table]]:
        """Each piece, and its cells under the one schema that fits them all."""
        cells, parsed = ([getattr(piece, name) for piece in self._pieces] for name in ("cells", "typed"))
        schema = _common_schema(parsed if typed else cells, cells)
        for raw in self._raws():
            own = self._interpreted(raw).typed if typed and raw.from_text else raw.cells
            yield raw, pa.table([_as_field(field, own, raw.cells) for field in schema], schema=schema)

    def _raws(self) -> Iterator[RawTable]:
        for raw in read_pieces(self._source) if self._whole is None else [self.first.raw]:
            stale = [name for name in RESULT_COLUMNS if name in raw.cells.column_names]
            yield replace(raw, cells=raw.cells.drop_columns(stale)) if stale else raw

    def _later_date_order(self) -> DateOrder | None:
        """The first days of a log may read either way, where later ones do not."""
        for raw in islice(read_pieces(self._source), 1, None):
            with suppress(UnclearDatesError):
                if order := interpret(raw, self._settings).date_order:
                    return order
        return None

    def _is_text(self, name: str) -> bool:
        return self.first.raw.from_text or is_text(plain_array(self.first.raw.cells[name][:1]).type)

    def _interpreted(self, raw: RawTable, only: list[str] | None = None) -> Log:
        if self._whole is not None:
            return self.first
        cells = raw.cells
        for name in chain(self.first.rows.roles.names, self._needs.columns):
            if name not in cells.column_names:
                cells = cells.append_column(name, pa.repeat("", cells.num_rows))
        raw = replace(raw, cells=cells.select(only) if only else cells)
        return interpret(raw, self._settings, self.first, self._tests_time)

    def _stage_piece(self, every_type: bool, job: tuple[RawTable, int, Path]) -> _Piece:
        raw, start, file = job
        needed = list(dict.fromkeys(chain(self.first.rows.roles.names, self._needs.columns)))
        log = self._interpreted(raw, None if every_type and raw.from_text else needed)
        events, skipped = log.rows, ~log.usable
        causes = Texts.encode(pa.array(log.skip_causes[skipped], pa.large_string()))
        codes = np.full(len(events), -1, np.int32)
        codes[skipped] = causes.codes
        staged = {
            ROW: pa.array(np.arange(start, start + len(events))),
            CAUSE: _encoded(Texts(codes, causes.labels)),
            USER: _encoded(replace(events.users, codes=np.where(skipped, -1, events.users.codes))),
            ITEM: _encoded(events.items),
        } | ({} if events.times is None else {TIME: pa.array(events.times, mask=skipped)})
        seen = {}
        for number, name in enumerate(self._needs.columns):
            values, cells = events.columns[name], plain_array(log.raw.cells[name])
            present = not values.missing.all()
            if isinstance(values, Numbers):
                # A later piece may show that the column is text after all.
                text = as_text(cells) if is_text(cells.type) else pa.nulls(len(cells), pa.string())
                numbers, seen[name] = pa.array(values.values, from_pandas=True), _Seen(present, False, None)
            else:
                text, numbers = _encoded(values), pa.nulls(len(cells), pa.float64())
                seen[name] = _Seen(False, present, first_word(values))
            staged |= {f"number {number}": numbers, f"text {number}": text}
            if name in self._dated:
                staged[f"time {number}"] = pa.array(moments(events, name), from_pandas=True)
        as_codes = [name for name, array in staged.items() if pa.types.is_dictionary(array.type)]
        pq.write_table(
            pa.table(staged), file, use_dictionary=as_codes, write_statistics=False, store_schema=False
        )
        typed = log.typed if every_type and raw.from_text else raw.cells
        # An empty column says nothing of its type.
        empty = [name for name, values in events.columns.items() if raw.from_text and values.missing.all()]
        fields = [each.with_type(pa.null()) if each.name in empty else each for each in typed.schema]
        return _Piece(len(events), raw.cells.schema, pa.schema(fields), seen, log.notes)


def _encoded(texts: Texts) -> pa.Array:
    return pa.DictionaryArray.from_arrays(pa.array(texts.codes, mask=texts.missing), texts.labels)


def _as_field(field: pa.Field, parsed: pa.Table, cells: pa.Table) -> pa.ChunkedArray:
    """A piece's column in the type of the whole. Text that has become numbers elsewhere was empty here."""
    if field.name not in cells.column_names or (is_text(parsed[field.name].type) and not is_text(field.type)):
        return pa.nulls(cells.num_rows, field.type)
    stays_text = is_text(field.type) and not is_text(parsed[field.name].type)
    return (cells if stays_text else parsed)[field.name].cast(field.type)


def _common_schema(wanted: list[pa.Schema], cells: list[pa.Schema]) -> pa.Schema:
    """A column whose pieces were parsed into types that do not mix stays as its cells are."""
    try:
        given = pa.unify_schemas(cells, promote_options="permissive").remove_metadata()
    except pa.ArrowException as error:
        raise InputError(
            f"The parts of the log disagree on a column's type ({error}). Make them agree."
        ) from None
    fields = []
    for field in given:
        own = [pa.schema([schema.field(field.name)]) for schema in wanted if field.name in schema.names]
        with suppress(pa.ArrowException):
            common = pa.unify_schemas(own, promote_options="permissive")[0]
            field = field if pa.types.is_null(common.type) else common
        fields.append(field.with_nullable(True))
    return pa.schema(fields)
