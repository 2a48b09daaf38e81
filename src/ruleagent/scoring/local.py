"""Applies rules on this machine: DuckDB weights the pairs of a staged log, out of core."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from ruleagent.core.errors import InputError, RuleAgentError
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import Settings
from ruleagent.logs.dialects import DUCKDB, with_steps
from ruleagent.logs.formats.reading import Source
from ruleagent.logs.inference import RESULT_COLUMNS
from ruleagent.logs.log import NOT_KEPT, skip_reasons, typed_cells
from ruleagent.logs.roles import ROLES_KEY
from ruleagent.logs.side_tables import SideSources
from ruleagent.logs.times import DAY, MAX_BAD_SHARE, notes_on_strays
from ruleagent.rules.schema import RuleSet
from ruleagent.rules.signals.behaviour import DATED, END_OF_LOG, RECENT_SHARE
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.query import ENDING, EVENTS, ITEM, TIME, USER, end_steps
from ruleagent.scoring.drift import DropDrift, RuleDrift, measure_drift
from ruleagent.scoring.sql.events import ALL_ROWS, DEDUPLICATED
from ruleagent.scoring.sql.needs import Requirements
from ruleagent.scoring.sql.source import log_column
from ruleagent.scoring.sql.weights import WEIGHTS
from ruleagent.scoring.staged_query import StagedQuery, staged_database
from ruleagent.scoring.staging import CAUSE, ROW, StagedLog

_RESULT_TYPES = (pa.float64(), pa.float64(), pa.string(), pa.string(), pa.string())
# A day in one zone can lie within two in another.
_ONE_DAY = 2 * DAY


class LocalScorer:
    """Rules applied to a staged log in DuckDB. Making it weights every pair; `scored_pieces` gives rows."""

    def __init__(self, staged: StagedQuery) -> None:
        log, history, as_of, drops = staged.log, staged.history, staged.as_of, staged.log.needs.rules.drop
        self._staged, self._query, self._log, self._needs = staged, staged.query, log, log.needs
        self._fetch, self.stored_signals = staged.fetch, staged.stored_signals
        reporter = self._reporter = staged.reporter
        self.frame, self._skipped, self._weights = log.reading.blank.frame, Counter[str](), Counter[str]()
        reporter.tell("doing", "Computing signals")
        staged.make_table(WEIGHTS, staged.steps)
        [of_pairs] = self._fetch(self._query.shares({}))
        [of_rows] = self._fetch(self._query.drop_shares({})) if drops else [()]
        if not (of_rows or of_pairs)[0]:
            raise staged.nothing_usable()
        self._pairs = of_pairs[0] or 0
        reporter.note(*(self._notes_on_history(history) if history else ()))
        reporter.note(*(self._notes_on_times(as_of) if self._pairs else ()))
        self.drift = measure_drift(log.needs.rules, of_rows, of_pairs)

    def scored_pieces(self) -> Iterator[pa.Table]:
        """Reads the log again, and yields its rows a piece at a time, with the result columns added."""
        log, events = self._log, self._query.events
        # The pairs are a table by now, so only percentiles in `keep` need steps.
        steps = self._staged.event_steps() if events.keep_has_percentiles else {}
        rows = self._query.rows(steps, RESULT_COLUMNS, log_column(CAUSE)).order_by(log_column(ROW))
        results = self._staged.engine.sql(DUCKDB.write(rows)).to_arrow_reader()
        waiting, done = results.schema.empty_table(), 0
        for raw in log.pieces():
            self._reporter.tell_share("Writing each row's result", done, log.n_rows)
            cells = typed_cells(raw, log.reading) if log.typed else raw.cells
            if (done := done + cells.num_rows) > log.n_rows:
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
                self._skipped += {row["values"]: row["counts"] for row in causes.value_counts().to_pylist()}
            weights = own["ra_weight"].to_numpy()
            self._weights["dropped_rows"] += len(own) - own["ra_issue"].null_count
            self._weights["removed_rows"] += int((weights == 0).sum())
            self._weights["down_weighted_rows"] += int(((weights > 0) & (weights < 1)).sum())
            self._weights["up_weighted_rows"] += int((weights > 1).sum())
            for name, kind in zip(RESULT_COLUMNS, _RESULT_TYPES, strict=True):
                cells = cells.append_column(name, own[name].cast(kind))
            yield cells.replace_schema_metadata({ROLES_KEY: json.dumps(log.roles.by_role())})
        if done != log.n_rows:
            raise RuleAgentError(f"{log.name} changed while it was read. Wait until it is complete.")
        if self._skipped:
            causes = ", ".join(f"{count:,} {cause}" for cause, count in self._skipped.items())
            self._reporter.note(f"Skipped rows of {log.name}: {causes}. Their weight is empty.")

    def summary(self) -> dict[str, Any]:
        """The counts of rows and each rule's drift, as `--json` prints them, once `scored_pieces` ends."""
        return {
            "rows": self._log.n_rows,
            "skipped_rows": self._skipped.total(),
            "skipped_by_cause": dict(self._skipped),
            **self._weights,
            "pairs": self._pairs,
            "columns": self._log.roles.by_role(),
            "drop": [share.as_dict() for share in self.drift if isinstance(share, DropDrift)],
            "rules": [share.as_dict() for share in self.drift if isinstance(share, RuleDrift)],
            "drifted": any(share.drifted for share in self.drift),
            "notes": self._reporter.notes,
        }

    def _notes_on_history(self, history: StagedLog) -> Iterator[str]:
        """Yields warnings for a history that shares no IDs with the log, or repeats some of its rows."""
        for role, key in (("user", USER), ("item", ITEM)):
            shared = exp.column(key).isin(query=exp.select(key).from_(history.table))
            if not self._fetch(exp.select("1").from_(self._log.table).where(shared).limit(1)):
                yield f"The history shares no {role} with the log. IDs are text, so 7 is not 7.0 or 007."
        lost = f"(SELECT COUNT({USER}) FROM {ALL_ROWS}) - (SELECT COUNT({USER}) FROM {DEDUPLICATED})"
        if twice := self._fetch(with_steps(self._query.events.steps(), exp.select(lost)))[0][0]:
            yield f"{twice:,} row(s) of the history are in the log too, and count once."

    def _notes_on_times(self, as_of: int | None) -> Iterator[str]:
        """Yields warnings for rows beyond the log's end or `as_of`, and for a log too short for the rules."""
        signals, needing = self._needs.time_signals, self._needs.rules_needing_history(as_of is not None)
        if self._log.time is None or not (needing or signals):
            return
        bounds = (END_OF_LOG, "NULL" if as_of is None else as_of)
        later = (f"COUNT(*) FILTER (WHERE {TIME} > {bound})" for bound in bounds)
        facts = exp.select(
            f"APPROX_QUANTILE({TIME}, {MAX_BAD_SHARE})", f"MAX({END_OF_LOG})", f"MAX({TIME})", *later
        )
        facts = facts.from_(EVENTS).join(ENDING, join_type="cross")
        steps = self._staged.event_steps() | end_steps()
        ((first, end, last, strays, after),) = self._fetch(with_steps(steps, facts))
        if after and any(signal.name in DATED for signal in signals):
            yield (
                f"{after:,} row(s) are later than --as-of. They keep their place in every signal, "
                "and count as 0 days old."
            )
        elif signals:
            yield from notes_on_strays(strays, end, last)
        if needing and end - first < _ONE_DAY:
            yield (
                f"Nearly all rows lie within two days, but rule(s) {', '.join(needing)} "
                "need the earlier ones too. Apply the rules to all days together, or pass --history."
            )
            return
        days = ((end if as_of is None else as_of) - first) / DAY
        for signal in (signal for signal in signals if signal.name == RECENT_SHARE):
            if isinstance(span := signal.arguments[0], float) and days <= span:
                yield (
                    f"Nearly all rows are recent enough for {write_term(signal)}, so it is about 1 for every "
                    "item. Apply the rules to a longer log, or pass --history."
                )


@contextmanager
def apply_locally(
    rules: RuleSet,
    log: Source,
    history: Source,
    sides: SideSources,
    settings: Settings,
    typed: bool,
    reporter: Reporter,
    as_of: int | None,
) -> Iterator[LocalScorer]:
    """Stages a log in temporary files, and yields the rules' results on it while those files last.

    With `typed`, the numbers of a text file come back as numbers, and otherwise as they were written.
    """
    needs = Requirements.of(rules)
    reporter.tell("doing", "Reading the log")
    logs = [StagedLog(log, settings, needs, sides, typed)]
    if history is not None:
        try:
            logs.append(StagedLog(history, settings, needs, sides, main=logs[0]))
        except InputError as error:
            raise InputError("In the history: ", error.message) from None
    with staged_database(logs, settings.thread_count) as engine:
        yield LocalScorer(StagedQuery(logs, engine, reporter, as_of))
