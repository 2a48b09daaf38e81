"""From the caller's files or frames to kept rows and their pairs."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa

from ruleagent.backtest.folds import Objective
from ruleagent.core.arrays import Mask
from ruleagent.core.settings import Settings
from ruleagent.data.events import Pairs
from ruleagent.data.log import NOT_KEPT, Log, interpret
from ruleagent.data.side_tables import SideSources
from ruleagent.data.spark import SPARK_FRAME, UserSample
from ruleagent.data.survey import Hints
from ruleagent.data.times import as_iso
from ruleagent.io.frames import is_spark
from ruleagent.io.reading import Source, read_table
from ruleagent.io.table import RawTable
from ruleagent.rules.conditions import Comparison
from ruleagent.rules.matching import PairMatcher, RowMatcher
from ruleagent.rules.named_values import columns_read, conditions_of, named_values, notes_on_unmatched
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import RuleSet, conditions_in
from ruleagent.signals.table import SignalTable


@dataclass(frozen=True, eq=False)
class Inputs:
    log: Log
    # Ready-made held-out rows.
    valid: Log | None
    test: Log | None
    pairs: Pairs
    matcher: PairMatcher
    objective: Objective
    on_target: Mask | None
    # For a Spark frame: the users that were collected, and the others' rows if there are any.
    on_cluster: UserSample | None
    left_on_cluster: Any

    def facts(self) -> dict[str, Any]:
        times = self.pairs.events.times
        sides = {table.side: table.facts(self.pairs.events) for table in self.log.sides}
        return {
            "rows": len(self.log.rows),
            "skipped_rows": len(self.log.rows) - len(self.pairs.events),
            "skipped_by_cause": self.log.skipped_by_cause(),
            "first_skipped": self.log.first_skipped(),
            "users": self.pairs.interactions.n_users,
            "items": self.pairs.interactions.n_items,
            "pairs": len(self.pairs),
            "columns": asdict(self.log.rows.roles),
            "time_range": None if times is None else [as_iso(times.min()), as_iso(times.max())],
        } | ({"side_tables": sides} if sides else {})


def read_inputs(
    source: Source,
    settings: Settings,
    valid: Source = None,
    test: Source = None,
    rules: Sequence[RuleSet] = (),
    sides: SideSources | None = None,
) -> Inputs:
    """Of `rules`, the first may remember the columns."""
    objective = Objective.of(settings)
    on_cluster = UserSample.of(source, settings) if is_spark(source) else None
    # The rest of a Spark frame needs them whole, too.
    collected = {side: _whole(each) if on_cluster else each for side, each in (sides or {}).items()}
    log = read_log(_read(source, on_cluster), settings, rules, collected)
    kept = row_filter(log, settings.keep)
    log = kept(log)
    # Arrow would hold on to the memory that it parsed in, out of NumPy's reach.
    pa.default_memory_pool().release_unused()
    pairs = Pairs(log.events())
    matcher = PairMatcher(SignalTable(pairs, threads=settings.thread_count))
    on_target = None if objective.target is None else objective.on_target(matcher)
    valid_log, test_log = (
        None if part is None else kept(interpret(_read(part, on_cluster), settings, log.reading.hints, log))
        for part in (valid, test)
    )
    left = on_cluster.rest(source) if on_cluster and on_cluster.share < 1 else None
    return Inputs(log, valid_log, test_log, pairs, matcher, objective, on_target, on_cluster, left)


def read_log(raw: RawTable, settings: Settings, rules: Sequence[RuleSet], sides: SideSources) -> Log:
    """With the columns of its side tables and of `derive`. Every row is still kept."""
    flags = RuleSet(format_version=3, target=settings.target, keep=settings.keep)
    conditions = [*conditions_of(flags), *(each for given in rules for each in conditions_in(given.rules))]
    objective = Objective.of(settings)
    conditions += [objective.candidates] if objective.candidates else []
    conditions += [Comparison(objective.value, ">", 0.0)] if objective.value else []
    hints = Hints(
        rules[0].columns.filling if rules and rules[0].columns else None,
        named_values(conditions),
        tested=columns_read(conditions, settings.derive),
        sides={side: each for given in reversed(rules) for side, each in (given.side_tables or {}).items()},
    )
    log = interpret(raw, settings, hints, sides=sides)
    unmatched = notes_on_unmatched(conditions, log.rows.columns.get, log.rows.roles.time)
    return replace(log, notes=(*log.notes, *unmatched))


def row_filter(log: Log, keep: str | None) -> Callable[[Log], Log]:
    """Skips the rows that miss `keep`, in any log. Its percentiles are always those of this one."""
    if keep is None:
        return lambda other: other
    parsed = parse_condition(keep, columns_only=True)
    condition = RowMatcher(log.events()).frozen(parsed)
    return lambda other: other.skipping(~RowMatcher(other.rows).mask(condition), NOT_KEPT)


def _read(source: Source, on_cluster: UserSample | None) -> RawTable:
    if on_cluster is None or not is_spark(source):
        return read_table(source)
    return replace(read_table(on_cluster.collect(source)), name=SPARK_FRAME)


def _whole(source: Source) -> Source:
    return source.toArrow() if is_spark(source) else source
