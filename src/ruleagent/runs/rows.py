"""The tables that go back to the user: every input row with its result, and the accounts."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ruleagent.auditing.listing import HEADINGS, count_accounts, finding_lines, headline
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.core.scratch import scratch_folder
from ruleagent.core.settings import DEFAULT_MAX_ROWS_IN_MEMORY
from ruleagent.logs.formats import frames
from ruleagent.logs.formats.cells import as_text, null_unless, plain_array
from ruleagent.logs.formats.writing import write_tables
from ruleagent.logs.inference import RESULT_COLUMNS
from ruleagent.logs.log import Log, skip_reasons
from ruleagent.report.wording import html_table
from ruleagent.rules.reasons import drop_reason
from ruleagent.rules.reviews import ReviewedJudgement
from ruleagent.rules.schema import DropRule

if TYPE_CHECKING:
    from ruleagent.auditing.audit import Audit

# Building reasons takes several times their own memory.
_ROWS_AT_ONCE = 125_000
_MOST_ACCOUNTS_IN_NOTEBOOK = 30


def confidence_factors(listed: Mask) -> Floats:
    """Factors that take the confidence of the rows that the audit lists below 0.5, and keep their order."""
    return np.where(listed, 0.45, 1.0)


def cause_first(issues: pa.Array, reasons: pa.Array) -> pa.Array:
    """Each row's `ra_reason`: what the audit found, if anything, and then what the rules made of it."""
    return pc.binary_join_element_wise(issues, reasons, ". ", null_handling="skip")


@dataclass(frozen=True, eq=False)
class RowIssues:
    """What is wrong with each row of a log, by the audit and by any drop rules."""

    log: Log
    # For each row, its place in `issues` and `reasons`, or -1. The first places are those of `drop`.
    places: Ints
    issues: pa.Array
    reasons: pa.Array
    drop: Sequence[DropRule]

    @classmethod
    def of(
        cls, log: Log, audit: "Audit", drop: Sequence[DropRule] = (), dropped_by: Ints | None = None
    ) -> "RowIssues":
        """`dropped_by` gives each event's place in `drop`. A validation file's events follow the log's."""
        # The checks are slow to load, and reading a saved run needs none.
        from ruleagent.auditing.placeholders import skipped_for_a_default_date

        count = int(log.usable.sum())
        named, issues, reasons = audit.by_event()
        of_events = np.where(named < 0, -1, named + len(drop))
        of_events = of_events if dropped_by is None else np.where(dropped_by < 0, of_events, dropped_by)
        places = np.full(len(log.usable), -1, np.int32)
        places[log.usable] = of_events[:count]
        places[skipped_for_a_default_date(log)] = len(drop) + len(issues)
        texts = (
            [*(rule.issue for rule in drop), *issues, "placeholder"],
            [*map(drop_reason, drop), *reasons, ""],
        )
        return cls(log, places, pa.array(texts[0], pa.string()), pa.array(texts[1], pa.string()), drop)

    @cached_property
    def kept(self) -> Mask:
        """Marks the rows that are neither skipped nor dropped."""
        return self.log.usable & ((self.places < 0) | (self.places >= len(self.drop)))

    def rule_ids(self) -> pa.Array:
        """For each row, the id of the rule that drops it, or null."""
        ids = pa.array([rule.id for rule in self.drop], pa.string())
        return ids.take(pa.array(self.places, mask=self.kept | ~self.log.usable))

    def results(self, rows: slice) -> pa.Table:
        """The `ra_issue` and `ra_reason` of these rows. A skipped row has only a reason."""
        log, places = self.log, pa.array(self.places[rows], mask=self.places[rows] < 0)
        why, skipped = self.reasons.take(places), ~log.usable[rows]
        if len(unusable := rows.start + np.flatnonzero(skipped)):
            causes = skip_reasons(log.raw, unusable, log.skip_causes.take(unusable).decode())
            why = pc.replace_with_mask(why, pa.array(skipped), causes.cast(why.type))
        return pa.table({"ra_issue": self.issues.take(places), "ra_reason": why})

    def beside(self, cells: pa.Table) -> Iterator[pa.Table]:
        """Yields the log's cells in chunks of rows, with their `results`."""
        for start in range(0, len(cells), _ROWS_AT_ONCE):
            yield _side_by_side(
                cells.slice(start, _ROWS_AT_ONCE), self.results(slice(start, start + _ROWS_AT_ONCE))
            )


@dataclass(frozen=True, eq=False)
class Rows:
    """Every row of a log, in order, with its confidence, weight, deciding rule, reason and issue."""

    # The log's columns and the results, but for the reasons and issues if those are compressed.
    columns: pa.Table
    # For a text file, the rows that survive cleaning with their cells as they were written.
    clean_text: pa.Table | None = None
    # The caller's frame, if they passed one.
    frame: Any = None
    # Expanded, they can take twice the memory of the log. Saving a run expands a chunk at a time.
    compressed_reasons: tuple[pa.Buffer, ...] = ()

    @classmethod
    def from_judgement(cls, issues: RowIssues, judgement: ReviewedJudgement, confidence: Floats) -> "Rows":
        """Gives each row of the log the result of its pair or of its drop rule. A skipped one has none."""
        log, kept, named = issues.log, issues.kept, issues.places >= 0
        pair_of_row = np.zeros(len(kept), np.int32)
        pair_of_row[kept] = judgement.matcher.signals.pairs.of_event[: kept.sum()]

        def reasons_from(start: int) -> pa.Table:
            rows = slice(start, start + _ROWS_AT_ONCE)
            own, of_pairs = issues.results(rows), judgement.reasons(pair_of_row[rows]).cast(pa.string())
            both = cause_first(own["ra_reason"], null_unless(of_pairs, kept[rows]))
            return pa.table({"ra_reason": both, "ra_issue": own["ra_issue"]})

        def by_row(values: Floats) -> pa.Array:
            return pa.array(values * kept, mask=~log.usable)

        trust = confidence[pair_of_row] * confidence_factors(named)
        table = log.typed.append_column("ra_confidence", by_row(trust))
        table = table.append_column("ra_weight", by_row(judgement.weights[pair_of_row]))
        rule_ids = pc.coalesce(issues.rule_ids(), judgement.rule_ids(pa.array(pair_of_row, mask=~kept)))
        table = table.append_column("ra_rule", rule_ids)
        text = None
        if log.raw.from_text:
            text = log.raw.cells.append_column("ra_weight", table["ra_weight"])
            text = text.filter(_has_positive_weight(text))
        reasons = tuple(
            _compress_reasons(reasons_from(start)) for start in range(0, len(kept), _ROWS_AT_ONCE)
        )
        return cls(table, text, log.raw.frame, reasons)

    @cached_property
    def table(self) -> pa.Table:
        """All rows and columns, with the reasons expanded."""
        return pa.concat_tables(self._chunks())

    def _chunks(self) -> Iterator[pa.Table]:
        """Yields the whole table in chunks of rows, expanding the reasons of one chunk at a time."""
        if not self.compressed_reasons:
            yield self.columns
        for number, compressed in enumerate(self.compressed_reasons):
            reasons = pa.ipc.open_stream(compressed).read_all()
            yield _side_by_side(self.columns.slice(number * _ROWS_AT_ONCE, len(reasons)), reasons)

    def scores(self, rows: Mask | None = None, **extra_columns: pa.Array) -> Any:
        """All rows or the chosen ones, with their results and any extra columns, as the caller's frame."""
        table = self.table
        for name, column in extra_columns.items():
            table = table.append_column(name, column)
        return frames.to_extended_frame(self.frame, table, [*RESULT_COLUMNS, *extra_columns], rows)

    def clean(self) -> Any:
        """The rows with a weight above 0, and `ra_weight`, as the caller's kind of frame."""
        return frames.to_extended_frame(
            self.frame, self._with_weight_only(), ["ra_weight"], _has_positive_weight(self.columns)
        )

    def holding(self, ids: Sequence[tuple[str, str]]) -> "Rows":
        """Rows among which are all that have any of these columns' IDs. In memory, that is all of them."""
        return self

    def _with_weight_only(self) -> pa.Table:
        """The log's columns and `ra_weight`, without the other results."""
        results = set(RESULT_COLUMNS) & set(self.columns.column_names)
        return self.columns.drop_columns(list(results - {"ra_weight"}))

    def write(self, folder: Path) -> None:
        """Writes `scores.parquet`, and `clean.csv` or `clean.parquet`."""
        _write_chunks(self._chunks(), folder / "scores.parquet")
        if self.clean_text is not None:
            _write_chunks([self.clean_text], folder / "clean.csv")
            return
        table = self._with_weight_only()
        chunks = (table.slice(start, _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))
        _write_chunks(
            (chunk.filter(_has_positive_weight(chunk)) for chunk in chunks), folder / "clean.parquet"
        )

    @classmethod
    def read(cls, folder: Path) -> "Rows":
        """Loads the rows that `write` saved."""
        table = pq.read_table(folder / "scores.parquet", partitioning=None)
        if not (folder / "clean.csv").exists():
            return cls(table)
        parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
        all_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(table.column_names, pa.string()))
        text = pyarrow.csv.read_csv(folder / "clean.csv", parse_options=parsing, convert_options=all_text)
        return cls(table, text)


class RowsOnDisk:
    """The rows of a log that is too large for memory, as a run folder's files. They load on demand."""

    frame = None

    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, it has a temporary one for the caller to fill."""
        self.folder = folder.resolve() if folder else scratch_folder(self)
        self.scores_file = self.folder / "scores.parquet"

    @cached_property
    def table(self) -> pa.Table:
        return pq.read_table(self.scores_file, partitioning=None)

    def scores(self) -> pa.Table:
        return self.table

    def clean(self) -> pa.Table:
        return Rows(self.table).clean()

    def holding(self, ids: Sequence[tuple[str, str]]) -> Rows:
        """The rows that have any of these IDs, each of which comes after its column's name."""
        with pq.ParquetFile(self.scores_file) as file:
            found = [file.schema_arrow.empty_table()]
            for group in range(file.num_row_groups):
                keys = file.read_row_group(group, list(dict(ids)))
                if (mask := np.any([has_id(keys[name], text) for name, text in ids], axis=0)).any():
                    found.append(file.read_row_group(group).filter(mask))
        return Rows(pa.concat_tables(found))

    def write(self, folder: Path) -> None:
        for name in ("scores.parquet", "clean.csv", "clean.parquet"):
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)


def read_rows(folder: Path) -> Rows | RowsOnDisk:
    """The rows of a run folder. Those of a large log stay on disk."""
    is_large = pq.read_metadata(folder / "scores.parquet").num_rows > DEFAULT_MAX_ROWS_IN_MEMORY
    return RowsOnDisk(folder) if is_large else Rows.read(folder)


def has_id(cells: pa.ChunkedArray, text: str) -> Mask:
    """Marks the cells of a user or item column that hold this ID."""
    return np.asarray(pc.equal(as_text(plain_array(cells), missing=()), text).fill_null(False))


def _side_by_side(table: pa.Table, more: pa.Table) -> pa.Table:
    for name in more.column_names:
        table = table.append_column(name, more[name])
    return table


def _compress_reasons(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as stream:
        stream.write_table(table)
    return sink.getvalue()


def _write_chunks(chunks: Iterable[pa.Table], path: Path) -> None:
    with path.open("wb") as file:
        write_tables(chunks, file, path.name)


def _has_positive_weight(table: pa.Table) -> Mask:
    return np.asarray(pc.greater(table["ra_weight"], 0).fill_null(False))


class AccountTable:
    """Wraps an Arrow table of accounts so that a notebook can show it, as Arrow's class is closed."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __getattr__(self, name: str) -> Any:
        if name == "_table":
            raise AttributeError(name)
        return getattr(self._table, name)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)

    def __getitem__(self, key: object) -> Any:
        return self._table[key]

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"{headline(count_accounts(self._table))}\n{self._table!r}"

    def _repr_html_(self) -> str:
        lines, more = finding_lines(self._table, _MOST_ACCOUNTS_IN_NOTEBOOK)
        words = headline(count_accounts(self._table)) + f" {more:,} of them are not shown." * (more > 0)
        return f"<p>{escape(words)}</p>{html_table(lines, HEADINGS) if lines else ''}"


def account_table(frame: Any, table: pa.Table) -> Any:
    """The table of accounts as the same kind of frame as `frame`, or else as an `AccountTable`."""
    result = frames.to_frame_like(frame, table)
    return AccountTable(table) if result is table else result
