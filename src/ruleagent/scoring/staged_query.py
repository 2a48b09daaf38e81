"""Rules as a query on a staged log in DuckDB: its steps as tables, and the signals that no query computes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from sqlglot import exp

from ruleagent.core.arrays import Mask
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.scratch import ArrayOnDisk
from ruleagent.logs.casts import Cast
from ruleagent.logs.database import Database, database, memory_released
from ruleagent.logs.dialects import DUCKDB, Sql, Steps, column, select, sql, with_steps
from ruleagent.logs.events import DistinctPairs, Events, positions
from ruleagent.logs.formats.cells import plain_array
from ruleagent.logs.log import NOT_KEPT, no_usable_rows
from ruleagent.logs.values import Numbers, Texts, Values
from ruleagent.rules.conditions import Comparison, Condition, Junction, OverEvents
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.signals.query import EVENTS, ITEM, SIGNALS, TIME, USER
from ruleagent.rules.signals.table import SignalTable
from ruleagent.rules.signals.terms import Term
from ruleagent.scoring.sql.conditions import FIT_COLUMN, PairTranslator
from ruleagent.scoring.sql.drops import DROP, KEPT, MARKED
from ruleagent.scoring.sql.weights import WeightQuery
from ruleagent.scoring.staging import CAUSE, StagedLog

# Beyond this, DuckDB spills to disk.
_MEMORY_BYTES_PER_THREAD = 1_000_000_000
_SIGNALS_TABLE, _FETCHED = "ra_loss_signals", "ra_fetched"


@contextmanager
def staged_database(logs: Sequence[StagedLog], threads: int) -> Iterator[Database]:
    """Stages the logs in temporary files, and yields a database to query them with while those last."""
    with TemporaryDirectory() as folder, database(threads, _MEMORY_BYTES_PER_THREAD) as engine:
        for number, staged in enumerate(logs):
            staged.stage(Path(folder, str(number)))
        pa.default_memory_pool().release_unused()
        yield engine


class FetchedMatcher(PairMatcher):
    """A matcher for the few conditions and terms that a query has computed. Their values stay on disk."""

    def __init__(self, pairs: DistinctPairs, arrays: Mapping[Condition | Term, ArrayOnDisk]) -> None:
        super().__init__(SignalTable(pairs))
        self._arrays = arrays

    def mask(self, condition: Condition) -> Mask:
        return self._arrays[condition].read()

    def values(self, term: Term, to: Cast = "cell") -> Values:
        return Numbers(self._arrays[term].read())


class StagedQuery:
    """The rules' query on a staged log. Making it runs the drop rules, and stores the signals of models."""

    def __init__(
        self,
        logs: Sequence[StagedLog],
        db: Database,
        reporter: Reporter,
        as_of: int | None = None,
        accounts: pa.Table | None = None,
        with_fit: bool = False,
        wanted: Iterable[Condition | Term] = (),
    ) -> None:
        """`logs` are the log, and then its history if it has one.

        `accounts` has each user's signals, if they are known. `with_fit` computes `fit` for the confidence,
        even if no rule reads it. `wanted` are the conditions and terms that `matcher` will know.
        """
        log, history = logs[0], logs[1] if logs[1:] else None
        self._needs, self.log, self.engine, self.reporter = log.needs, log, db, reporter
        self.history, self.as_of = history, as_of
        reporter.note(*(note for staged in logs for note in staged.notes))
        if not self.fetch(log.attach(exp.select("1")).where(f"{USER} IS NOT NULL").limit(1)):
            raise self.nothing_usable()
        reporter.note(*log.require_types(*logs[1:]))
        signals = exp.to_table(_SIGNALS_TABLE) if log.needs.stored_signals or with_fit else None
        self.query = WeightQuery(log, history, signals, as_of)
        self._ask_for(wanted, as_of, signals)
        self.steps = self.query.pair_steps(explained=True, counted=True)
        self.stored_signals: pa.Table | None = None
        self._tables = set[str]()
        # Accounts are judged on all their rows, and a model trains on those that are left.
        if log.needs.account_signals:
            self._register_signals(self._account_signals() if accounts is None else accounts)
        if log.needs.rules.drop:
            reporter.tell("doing", "Applying the drop rules")
            self.make_table(MARKED, self.steps)
        if log.needs.model_signals or with_fit:
            self._store_model_signals()

    def _ask_for(
        self, wanted: Iterable[Condition | Term], as_of: int | None, stored: exp.Table | None
    ) -> None:
        """Writes the steps for `matcher`. That comes first, as it adds to the events' columns."""
        pairs = self._pairs = PairTranslator(self.query.events.translator(EVENTS), as_of)
        self._wanted = {own: f"ra_wanted_{number}" for number, own in enumerate(dict.fromkeys(wanted))}
        self._outputs = [
            sql("COALESCE(x, FALSE)", x=pairs.condition(own))
            if isinstance(own, Comparison | Junction | OverEvents)
            else sql("CAST(x AS DOUBLE)", x=pairs.value(own))
            for own in self._wanted
        ]
        self._last_time = None
        if self.log.time is not None:
            last = pairs.signals.fold("max", column(TIME), "last time")
            self._last_time = pairs.signals.output(last.name, last)
        self._signal_steps = pairs.steps(stored)

    def fetch(self, query: Sql) -> list[Any]:
        """Runs a query in DuckDB, and returns all its rows."""
        return self.engine.execute(DUCKDB.write(query)).fetchall()

    def make_table(self, name: str, steps: Steps) -> None:
        """Stores one step's rows as a table, which later queries then read in its place."""
        query = with_steps(self._not_stored(steps), exp.select("*").from_(name))
        self.engine.execute(f"CREATE TABLE {name} AS {DUCKDB.write(query)}")
        self._tables.add(name)

    def event_steps(self) -> Steps:
        """The steps up to `ra_events`, without those that are tables by now."""
        return self._not_stored(self.query.events.steps())

    def _not_stored(self, steps: Steps) -> Steps:
        return {name: step for name, step in steps.items() if name not in self._tables}

    def fetch_pairs(self, steps: Steps, table: str) -> tuple[DistinctPairs, dict[str, ArrayOnDisk]]:
        """The pairs of a step that has a row for each, and its other columns. Only the pairs are held."""
        self.make_table(_FETCHED, steps | {_FETCHED: exp.select("*").from_(table)})
        ids, joins = {}, ""
        for key in (USER, ITEM):
            found = self.engine.sql(f"SELECT DISTINCT {key} FROM {_FETCHED} ORDER BY 1").to_arrow_table()
            ids[key], numbers = plain_array(found[0]), np.arange(len(found), dtype=np.int32)
            self.engine.register(f"{key}s", pa.table({key: ids[key], f"{key}_number": numbers}))
            joins += f" JOIN {key}s USING ({key})"
        query = (
            f"SELECT * EXCLUDE ({USER}, {ITEM}) FROM {_FETCHED}{joins} ORDER BY {USER}_number, {ITEM}_number"
        )
        rows = self.engine.sql(query).to_arrow_reader()
        empty = rows.schema.empty_table()
        arrays = {name: ArrayOnDisk(empty[name].to_numpy().dtype) for name in empty.column_names}
        for batch in rows:
            for name, array in arrays.items():
                array.append(batch[name].to_numpy(zero_copy_only=False))
        self.engine.execute(f"DROP TABLE {_FETCHED}")
        self._tables.remove(_FETCHED)
        users, items = (Texts(arrays.pop(f"{key}_number").read(), ids[key]) for key in (USER, ITEM))
        times = arrays.pop(TIME).read() if TIME in arrays else None
        return DistinctPairs(Events(self.log.roles, users, items, times, {})), arrays

    def matcher(self, timed: bool) -> "FetchedMatcher":
        """A matcher for what was `wanted` of the pairs. If `timed`, each has the time of its last event."""
        outputs = dict(zip(self._wanted.values(), self._outputs, strict=True))
        outputs |= {TIME: self._last_time} if timed and self._last_time else {}
        values = select({USER: column(USER), ITEM: column(ITEM)} | outputs, SIGNALS)
        steps = self._signal_steps | {"ra_wanted": self._pairs.join_percentiles(values)}
        pairs, arrays = self.fetch_pairs(self.event_steps() | steps, "ra_wanted")
        return FetchedMatcher(pairs, {wanted: arrays[name] for wanted, name in self._wanted.items()})

    def dropped_pairs(self) -> Events | None:
        """An event for each pair that has a dropped row, or None if there are no drop rules."""
        if not self._needs.rules.drop:
            return None
        rows = self._fetch_events(exp.select(USER, ITEM).distinct().from_(MARKED).where(f"{DROP} > 0"))
        users, items = (Texts.encode(plain_array(ids)) for ids in rows.columns)
        return Events(self.log.roles, users, items, None, {})

    def _account_signals(self) -> pa.Table:
        """Runs the account detectors in memory."""
        # The detectors and the models are slow to load, and most rules need none.
        from ruleagent.scoring.stored_signals import account_signals

        ratings = [self.query.events.value(name, "number") for name in self._needs.rating_columns]
        wanted = exp.select(USER, ITEM, *[TIME] * (self.log.time is not None), *ratings)
        if not len(rows := self._fetch_events(wanted.from_(KEPT if self._needs.rules.drop else EVENTS))):
            raise self.nothing_usable()
        self.reporter.tell("doing", "Comparing accounts, in memory")
        return account_signals(rows, self._needs)

    def _store_model_signals(self) -> None:
        """Trains the models in memory, and adds their signals to the table for the query."""
        from ruleagent.scoring.stored_signals import model_signals

        distinct = {"ra_distinct": exp.select(USER, ITEM).distinct().from_(EVENTS)}
        pairs, _ = self.fetch_pairs(self.event_steps() | distinct, "ra_distinct")
        if not len(pairs):
            raise self.nothing_usable()
        with memory_released(self.engine):
            table = model_signals(pairs, self._needs, self.log.workers, self.reporter)
        if (accounts := self.stored_signals) is not None and ITEM in accounts.column_names:
            for place, key in enumerate((USER, ITEM)):
                table, accounts = (
                    own.set_column(place, key, plain_array(own[key])) for own in (table, accounts)
                )
            table = accounts.drop_columns(FIT_COLUMN).join(table, [USER, ITEM], use_threads=False)
        elif accounts is not None:
            rows = positions(pairs.user_ids, plain_array(accounts[USER]))[pairs.interactions.users]
            for name in accounts.drop_columns(USER).column_names:
                table = table.append_column(name, accounts[name].take(rows))
        self._register_signals(table)

    def _fetch_events(self, query: exp.Select) -> pa.Table:
        return self.engine.sql(DUCKDB.write(with_steps(self.event_steps(), query))).to_arrow_table()

    def _register_signals(self, table: pa.Table) -> None:
        self.stored_signals = table
        self.engine.register(_SIGNALS_TABLE, table)

    def nothing_usable(self) -> InputError:
        """The error for a log whose every row is skipped, with the count of each cause."""
        causes = self.log.attach(exp.select(f"COALESCE({CAUSE}, '{NOT_KEPT}')", "COUNT(*)"))
        counts = dict(self.fetch(causes.group_by("1").order_by("1")))
        return no_usable_rows(self.log.name, counts, self.log.roles.time)
