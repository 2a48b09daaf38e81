"""A log that is too large for memory, cut on disk into shards. Each has all the rows of some random users."""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Ints
from ruleagent.core.cache import digest
from ruleagent.core.random_streams import generator
from ruleagent.core.scratch import scratch_folder
from ruleagent.logs.events import Events
from ruleagent.logs.formats.table import RawTable, concat_pieces
from ruleagent.logs.inference import LogFormat
from ruleagent.logs.log import Log
from ruleagent.logs.values import LazyTexts, Numbers, Texts, Values

_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
# The format of a column that is stored as it was read, as it is slow to parse and seldom needed.
_UNPARSED = "unparsed"


class Shards:
    """Temporary files that hold each shard's cells until they are parsed, and then its events.

    Both come with their rows' places in the log. The files go when this object does.
    """

    def __init__(self, pieces: Iterable[RawTable], reading: LogFormat, count: int, seed: int) -> None:
        self.count, self._reading, self._folder = count, reading, scratch_folder(self)
        self._multiplier = generator(seed, "shards").integers(2**64, dtype=np.uint64) | np.uint64(1)
        # For each piece: its file, which has a batch for each shard, and how many of its columns are cells.
        self._pieces, start = list[tuple[Path, int]](), 0
        for number, piece in enumerate(pieces):
            self._pieces.append((file := self._folder / f"piece {number}", piece.cells.num_columns))
            self._write_piece(piece, np.arange(len(piece.cells)) + start, file)
            start += len(piece.cells)

    def _write_piece(self, piece: RawTable, rows: Ints, file: Path) -> None:
        users = self._reading.parse_ids(self._reading.roles.user, piece)
        checksums = np.array([zlib.crc32(user) for user in users.labels.cast(pa.binary()).to_pylist()], "u8")
        # Multiply-shift hashing, as checksums of IDs that count upwards are far from random.
        hashes = np.append((checksums * self._multiplier >> np.uint64(32)).astype(np.int64), 0)
        shard_of = np.where(users.missing, rows, hashes[users.codes]) % self.count
        columns = [*piece.cells.columns, *piece.origins.columns, pa.array(rows)]
        table = pa.table(columns, [*piece.column_names, *piece.origins.column_names, "place"])
        (batch,) = table.take(np.argsort(shard_of, kind="stable")).combine_chunks().to_batches()
        sizes = np.bincount(shard_of, minlength=self.count)
        with pa.ipc.new_file(file, batch.schema, options=_COMPRESSED) as writer:
            for end, size in zip(np.cumsum(sizes), sizes, strict=True):
                writer.write_batch(batch.slice(end - size, size))

    def cells(self, shards: Sequence[int]) -> tuple[RawTable, Ints]:
        """The rows of these shards as they were read, in the log's order, and their places in the log."""
        parts, places = [], []
        for file, width in self._pieces:
            with pa.OSFile(str(file)) as opened:
                table = pa.Table.from_batches(map(pa.ipc.open_file(opened).get_batch, shards))
            *origins, last = range(width, table.num_columns)
            table = table.take(np.argsort(table[last])) if len(shards) > 1 else table
            cells = table.select(range(width))
            parts.append(replace(self._reading.blank, cells=cells, origins=table.select(origins)))
            places.append(table[last].to_numpy())
        return concat_pieces(parts), np.concatenate(places)

    def discard_cells(self) -> None:
        """Frees the disk space of the cells, once every shard's events are stored."""
        for file, _ in self._pieces:
            file.unlink()

    def store(self, shard: int, log: Log, rows: Ints) -> str:
        """Writes the usable rows of a shard, whose places in the log are `rows`. Returns their digest."""
        events, rows = log.rows.where(log.usable), rows[log.usable]
        arrays = [pa.array(rows), pa.array(rows if events.times is None else events.times)]
        # For each column: its spelling if it is text, or whether its numbers are booleans.
        formats: list[str | bool | None] = []
        for name, values in events.columns.items():
            if isinstance(values, LazyTexts) and name in log.raw.column_names:
                arrays.append(log.raw.cells[name].filter(log.usable).combine_chunks())
                formats.append(_UNPARSED)
            elif isinstance(values, Texts):
                codes = pa.array(values.codes, mask=values.missing)
                arrays.append(pa.DictionaryArray.from_arrays(codes, values.labels))
                formats.append(values.spelling)
            else:
                arrays.append(pa.array(values.values))
                formats.append(values.boolean)
        batch = pa.record_batch(arrays, ["", "", *events.columns], metadata={"formats": json.dumps(formats)})
        with pa.ipc.new_file(self._file_of(shard), batch.schema, options=_COMPRESSED) as writer:
            writer.write_batch(batch)
        return digest(np.fromfile(self._file_of(shard), np.uint8))

    def events(self, shard: int, like: Events) -> tuple[Events, Ints]:
        """Reads what `store` wrote. The events have the roles and the side tables of those `like` them."""
        with pa.OSFile(str(self._file_of(shard))) as opened:
            batch = pa.ipc.open_file(opened).get_batch(0)
        rows, times, *arrays = batch.columns
        columns: dict[str, Values] = {}
        formats = json.loads(batch.schema.metadata[b"formats"])
        for name, array, written in zip(batch.schema.names[2:], arrays, formats, strict=True):
            if written == _UNPARSED:
                columns[name] = self._reading.parse_values(name, RawTable.of(pa.table({name: array}), ""))
            elif pa.types.is_dictionary(array.type):
                columns[name] = Texts(np.asarray(array.indices.fill_null(-1)), array.dictionary, written)
            else:
                columns[name] = Numbers(np.asarray(array), written)
        users, items = columns[like.roles.user], columns[like.roles.item]
        assert isinstance(users, Texts) and isinstance(items, Texts)
        times = None if like.times is None else np.asarray(times)
        return replace(like, users=users, items=items, times=times, columns=columns), np.asarray(rows)

    def _file_of(self, shard: int) -> Path:
        return self._folder / f"events {shard}"
