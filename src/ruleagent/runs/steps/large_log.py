"""A log with more rows than a run may hold. It is kept on disk in shards, of which a few are the sample."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Ints, distinct
from ruleagent.core.cache import digest
from ruleagent.core.errors import unredacted
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import map_ahead, release_free_memory
from ruleagent.core.settings import Settings
from ruleagent.logs.events import Events
from ruleagent.logs.formats.reading import Source, open_log
from ruleagent.logs.formats.table import RawTable, concat_pieces
from ruleagent.logs.inference import Hints, infer_format
from ruleagent.logs.log import Log, interpret, notes_on_skipped
from ruleagent.logs.shards import Shards
from ruleagent.logs.times import as_iso, require_few_unreadable
from ruleagent.logs.values import Texts

_Result = TypeVar("_Result")


def read_or_count(source: Source, most_rows: int) -> RawTable | int:
    """A log's cells, or only the number of its rows if it has more than `most_rows`."""
    pieces, rows = list[RawTable](), 0
    for piece in open_log(source)():
        rows += len(piece.cells)
        pieces = [*pieces, piece] if rows <= most_rows else []
    return concat_pieces(pieces) if pieces else rows


@dataclass(frozen=True, eq=False)
class _ShardFacts:
    """What one shard adds to the description of its log."""

    user_ids: pa.Array
    item_ids: pa.Array
    pairs: int
    # The first and the last, if there are any.
    times: list[int]
    # For each cause of skipping: the number of rows, and the first one's place in the log and in its file.
    skipped: dict[str, tuple[int, int, str]]
    unreadable_times: tuple[int, str]
    default_dates: Ints
    notes: tuple[str, ...]
    digest: str


class LargeLog:
    """A log in shards on disk. Its format is inferred from all its rows. `parse` comes before any `map`."""

    def __init__(
        self, source: Source, rows: int, settings: Settings, hints: Hints, reporter: Reporter
    ) -> None:
        self.n_rows, self._settings, self._reporter = rows, settings, reporter
        self.reading, pieces = infer_format(open_log(source), settings, hints)

        def counted_pieces() -> Iterator[RawTable]:
            done = 0
            for piece in pieces():
                reporter.tell_share("Sorting the log's users into shards", done, rows)
                done += len(piece.cells)
                yield piece

        # The sample is made of whole shards, so each is at most half of it.
        count = math.ceil(2 * rows / min(settings.max_search_pairs, settings.max_rows_in_memory // 2))
        self._shards = Shards(counted_pieces(), self.reading, count, settings.seed)
        self._sampled = self._shards_for_sample()

    def _shards_for_sample(self) -> int:
        """How many of the first shards have about the pairs that a search wants, in half the rows allowed."""
        settings, pairs, rows = self._settings, 0, 0
        for shard in range(self._shards.count):
            raw, _ = self._shards.cells([shard])
            more = _count_pairs(*(self.reading.parse_ids(name, raw) for name in self.reading.roles.names[:2]))
            rows += len(raw.cells)
            if pairs and (
                pairs + more / 2 > settings.max_search_pairs or 2 * rows > settings.max_rows_in_memory
            ):
                break
            pairs += more
        return shard

    def sample_cells(self) -> RawTable:
        """The rows of the sampled users, in the log's order."""
        raw, self.sample_rows = self._shards.cells(range(self._sampled))
        return raw

    def parse(self, sample: Log, kept: Callable[[Log], Log]) -> None:
        """Parses every shard as the sample was, and stores the rows that are `kept` as its events."""
        # The checks are slow to load, and most logs never come here.
        from ruleagent.auditing.placeholders import skipped_for_a_default_date

        def parse_shard(shard: int) -> _ShardFacts:
            raw, rows = self._shards.cells([shard])
            log = kept(interpret(raw, self._settings, self.reading.hints, sample, reading=self.reading))
            events, places = log.rows.where(log.usable), log.first_skipped()
            counts = log.skipped_by_cause().items()
            return _ShardFacts(
                events.users.drop_unused_labels().labels,
                events.items.drop_unused_labels().labels,
                _count_pairs(events.users, events.items),
                [] if events.times is None or not len(events) else [events.times.min(), events.times.max()],
                {cause: (count, rows[log.skipped_for(cause)[0]], places[cause]) for cause, count in counts},
                log.unreadable_times(),
                rows[skipped_for_a_default_date(log)],
                log.notes,
                self._shards.store(shard, log, rows),
            )

        self._like = sample.rows
        facts = self._facts = list(self._in_turn("Parsing the log", parse_shard, range(self._shards.count)))
        self._shards.discard_cells()
        counts, firsts = zip(*(own.unreadable_times for own in facts), strict=True)
        require_few_unreadable(sum(counts), self.n_rows, next(filter(None, firsts), ""))
        self.user_ids = pa.concat_arrays([own.user_ids for own in facts]).sort()
        self.item_ids = pc.unique(pa.concat_arrays([own.item_ids for own in facts])).sort()
        # The rows that are skipped as their time is a default, such as 0.
        self.default_dates = np.concatenate([own.default_dates for own in facts])

    def map(
        self, doing: str, function: Callable[[Events, Ints], _Result], outside_sample: bool = False
    ) -> Iterator[_Result]:
        """Yields `function` of each shard's events and their places in the log, and tells how far it is."""
        shards = range(self._sampled * outside_sample, self._shards.count)
        filled = [shard for shard in shards if self._facts[shard].pairs]
        return self._in_turn(doing, lambda shard: function(*self._shards.events(shard, self._like)), filled)

    def _in_turn(
        self, doing: str, function: Callable[[int], _Result], shards: Sequence[int]
    ) -> Iterator[_Result]:
        for done, result in enumerate(map_ahead(function, shards, self._settings.thread_count)):
            self._reporter.tell_share(doing, done, len(shards))
            yield result
        release_free_memory()

    def digest(self) -> str:
        return digest(*(own.digest for own in self._facts))

    def _skipped(self) -> tuple[dict[str, int], dict[str, str]]:
        """For each cause of skipping, how many rows it has, and where the first is in the input."""
        entries = [(cause, *entry) for own in self._facts for cause, entry in own.skipped.items()]
        counts, firsts = Counter[str](), dict[str, str]()
        for cause, count, _, place in sorted(entries, key=lambda entry: entry[2]):
            counts[cause] += count
            firsts.setdefault(cause, place)
        return dict(counts), firsts

    def notes(self) -> Iterator[str]:
        """The warnings from reading its shards, and a note on any rows that were skipped."""
        yield from dict.fromkeys(note for own in self._facts for note in own.notes)
        yield from notes_on_skipped(self.reading.blank.name, *self._skipped())

    def describe(self) -> dict[str, Any]:
        """The whole log's counts and range of times, as `Inputs.describe` gives them."""
        (counts, firsts), times = self._skipped(), [time for own in self._facts for time in own.times]
        return {
            "rows": self.n_rows,
            "skipped_rows": sum(counts.values()),
            "skipped_by_cause": counts,
            "first_skipped": {cause: unredacted(place) for cause, place in firsts.items()},
            "users": len(self.user_ids),
            "items": len(self.item_ids),
            "pairs": sum(own.pairs for own in self._facts),
            "time_range": [as_iso(min(times)), as_iso(max(times))] if times else None,
        }


def _count_pairs(users: Texts, items: Texts) -> int:
    keys = users.codes.astype(np.int64) * len(items.labels) + items.codes
    return len(distinct(keys[~(users.missing | items.missing)]))
