"""What the caller asked for, and reading their files or frames into kept rows and user-item pairs."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa

from ruleagent.backtest.folds import Objective
from ruleagent.core.arrays import Mask
from ruleagent.core.errors import InputError, unredacted
from ruleagent.core.progress import Reporter
from ruleagent.core.settings import CheckOptions, DiscoverOptions, Settings, TrainOptions
from ruleagent.logs.events import Pairs
from ruleagent.logs.formats.frames import is_spark
from ruleagent.logs.formats.reading import Source, read_table, source_files
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.inference import Hints, LogFormat
from ruleagent.logs.log import NOT_KEPT, Log, interpret
from ruleagent.logs.side_tables import SideSources
from ruleagent.logs.spark import SPARK_FRAME, UserSample, unnested_frame
from ruleagent.logs.times import as_iso
from ruleagent.rules.conditions import Comparison, Condition
from ruleagent.rules.dropping import require_times
from ruleagent.rules.editing import with_accounts_dropped
from ruleagent.rules.matching import PairMatcher, RowMatcher, require_types
from ruleagent.rules.named_values import conditions_of, notes_on_unmatched, reading_hints, unmatched_values
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import Columns, Rules, RuleSet, rule_set_of
from ruleagent.rules.signals.table import SignalTable
from ruleagent.runs.steps.large_log import LargeLog, read_or_count

if TYPE_CHECKING:
    from ruleagent.models.own import OwnSettings

Command = Literal["discover", "check", "train"]
# The settings that a rule file keeps, and brings to any run that does not pass its own.
REMEMBERED = {"target", "keep", "derive", "horizon", "repeats", "value", "candidates"}
_OPTIONS = {"discover": DiscoverOptions, "check": CheckOptions, "train": TrainOptions}


@dataclass(frozen=True, eq=False)
class Inputs:
    """A log that has been read, with its user-item pairs and the objective to measure on them."""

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
    # The log's columns that have a dot in their own name, and are no fields of a record.
    dotted: Sequence[str]
    # All of a log that is too large for memory. `log` and `pairs` are then those of a sample of its users.
    large: LargeLog | None = None

    @cached_property
    def all_pairs(self) -> Pairs:
        """The pairs of the log together with any validation file."""
        if self.valid is None:
            return self.pairs
        return Pairs(self.pairs.events.concat(self.valid.events(), self.valid.raw.name))

    def rule_set(self, settings: Settings) -> RuleSet:
        """A `RuleSet` without rules, which remembers the objective and how the log was read."""
        log, read = self.log, self.log.reading
        habits: dict[str, object] = {
            "date_order": read.date_order,
            "decimal": read.decimal,
            "time_unit": read.settings.time_unit,
        }
        flat = [*self.dotted, *(name for table in log.sides for name in table.dotted)]
        if with_dots := [name for name in log.rows.columns if "." in name]:
            habits["dotted"] = [name for name in with_dots if name in flat]
        columns = Columns.model_validate(read.roles.by_role() | habits)
        sides = {table.side: table.remembered() for table in log.sides} or None
        return RuleSet(**settings.model_dump(include=REMEMBERED), columns=columns, side_tables=sides)

    def describe(self) -> dict[str, Any]:
        """The log's counts, column roles and range of times, for the summary."""
        times = self.pairs.events.times
        sides = {table.side: table.facts(self.pairs.events) for table in self.log.sides}
        facts = {
            "rows": len(self.log.rows),
            "skipped_rows": len(self.log.rows) - len(self.pairs.events),
            "skipped_by_cause": self.log.skipped_by_cause(),
            "first_skipped": {cause: unredacted(place) for cause, place in self.log.first_skipped().items()},
            "users": self.pairs.interactions.n_users,
            "items": self.pairs.interactions.n_items,
            "pairs": len(self.pairs),
            "columns": self.log.rows.roles.by_role(),
            "time_range": None if times is None else [as_iso(times.min()), as_iso(times.max())],
        }
        return (
            facts | (self.large.describe() if self.large else {}) | ({"side_tables": sides} if sides else {})
        )


def read_inputs(
    source: Source,
    settings: Settings,
    valid: Source = None,
    test: Source = None,
    rules: Sequence[RuleSet] = (),
    sides: SideSources | None = None,
    large_log_reporter: Reporter | None = None,
) -> Inputs:
    """Reads the log and any held-out files. Of a Spark frame, only a sample of users is collected.

    The rule sets say which columns are needed. The first may also remember the columns' roles.
    With `large_log_reporter`, a log that is too large for memory is kept on disk, and a sample is read.
    """
    objective = Objective.of(settings)
    on_cluster, sides, unopened = None, sides or {}, None
    if is_spark(source):
        unopened = source.columns
        filters = RuleSet(target=settings.target, keep=settings.keep)
        conditions = [condition for rule_set in (filters, *rules) for condition in conditions_of(rule_set)]
        hints = reading_hints(conditions, settings.derive)
        source, valid, test = (
            unnested_frame(part, settings, hints) if is_spark(part) else part
            for part in (source, valid, test)
        )
        on_cluster = UserSample.of(source, settings)
        # The users that stay on the cluster need the whole side tables too.
        sides = {side: table.toArrow() if is_spark(table) else table for side, table in sides.items()}

    def read(part: Source) -> RawTable:
        if on_cluster is None or not is_spark(part):
            return read_table(part)
        return replace(read_table(on_cluster.collect(part)), name=SPARK_FRAME)

    raw = read_or_count(source, settings.max_rows_in_memory) if large_log_reporter else read(source)
    large = None
    if isinstance(raw, int):
        assert large_log_reporter is not None
        large = LargeLog(source, raw, settings, _hints_for(settings, rules), large_log_reporter)
        raw = large.sample_cells()
    log = read_log(raw, settings, rules, sides, large.reading if large else None)
    kept = row_filter(log, settings.keep)
    if large:
        large.parse(log, kept)
    log = kept(log)
    # Arrow would hold on to the memory that it parsed in, out of NumPy's reach.
    pa.default_memory_pool().release_unused()
    pairs = Pairs(log.events())
    matcher = PairMatcher(SignalTable(pairs, threads=settings.thread_count))
    on_target = None if objective.target is None else objective.on_target(matcher)
    valid_log, test_log = (
        None if part is None else kept(interpret(read(part), settings, log.reading.hints, log))
        for part in (valid, test)
    )
    left = on_cluster.rest(source) if on_cluster and on_cluster.share < 1 else None
    # A Spark frame's records were opened before it was read.
    dotted = unopened or log.reading.dotted
    return Inputs(
        log, valid_log, test_log, pairs, matcher, objective, on_target, on_cluster, left, dotted, large
    )


def _conditions_to_read(
    settings: Settings, rules: Sequence[RuleSet]
) -> tuple[list[Condition], list[Condition]]:
    """The conditions of the objective and of the first rule set; and those together with the other sets'."""
    objective = Objective.of(settings)
    main, *others = rules or [RuleSet()]
    own = conditions_of(RuleSet(target=settings.target, keep=settings.keep, drop=main.drop, rules=main.rules))
    own += [objective.candidates] if objective.candidates else []
    own += [Comparison(objective.value, ">", 0.0)] if objective.value else []
    untargeted = (other.model_copy(update={"target": None}) for other in others)
    return own, [*own, *(condition for other in untargeted for condition in conditions_of(other))]


def _hints_for(settings: Settings, rules: Sequence[RuleSet]) -> Hints:
    """What the reader must know of the objective and the rules."""
    return replace(
        reading_hints(_conditions_to_read(settings, rules)[1], settings.derive),
        filling=rules[0].columns.fill_settings if rules and rules[0].columns else None,
        sides={side: spec for given in reversed(rules) for side, spec in (given.side_tables or {}).items()},
    )


def read_log(
    raw: RawTable,
    settings: Settings,
    rules: Sequence[RuleSet],
    sides: SideSources,
    reading: LogFormat | None = None,
) -> Log:
    """Interprets a raw table as a log, with side tables and derived columns, and type-checks conditions."""
    own, conditions = _conditions_to_read(settings, rules)
    hints = reading.hints if reading else _hints_for(settings, rules)
    log = interpret(raw, settings, hints, sides=sides, reading=reading)
    events = log.rows if log.usable.any() else log.events()
    for rule_set in rules:
        require_times(rule_set, events.times is not None)
    notes = require_types(own, events, log.usable)
    notes += notes_on_unmatched(unmatched_values(conditions, RowMatcher(events)), events)
    return replace(log, notes=(*log.notes, *notes))


def row_filter(log: Log, keep: str | None) -> Callable[[Log], Log]:
    """A function that skips any log's rows that miss `keep`, whose percentiles are taken on this log."""
    if keep is None:
        return lambda other: other
    parsed = parse_condition(keep, columns_only=True)
    condition = RowMatcher(log.events()).freeze_percentiles(parsed)
    return lambda other: other.skipping(~RowMatcher(other.rows).mask(condition), NOT_KEPT)


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments of one call to `discover`, `check` or `train`, with its rule files read."""

    command: Command
    settings: Settings
    log: Source
    valid: Source = None
    test: Source = None
    rules_source: Source = None
    rules: RuleSet = field(default_factory=RuleSet)
    # The caller's own model. Settings are saved, so they hold only its name.
    own_model: "OwnSettings | None" = None
    baseline_source: Source = None
    baseline: RuleSet | None = None
    sides: SideSources = field(default_factory=dict)

    @property
    def sources(self) -> dict[str, Source]:
        """Each input that was given, as a path or an object, by the name of its argument."""
        given = {"log": self.log, "valid": self.valid, "test": self.test, "rules": self.rules_source}
        given |= [("baseline", self.baseline_source), *self.sides.items()]
        return {name: source for name, source in given.items() if source is not None}

    @property
    def input_files(self) -> list[Path]:
        return [file for source in self.sources.values() for file in source_files(source)]

    def read(self, reporter: Reporter) -> Inputs:
        """Reads the request's log, held-out files and side tables."""
        reporter.tell("doing", "Reading the log")
        rules = [self.rules, *filter(None, [self.baseline])]
        # `train` judges on all users, and a model of the caller's may read every event. A pipe is read once.
        whole = self.command == "train" or self.own_model or self.valid is not None or self.test is not None
        files = source_files(self.log)
        on_disk = reporter if files and all(file.is_file() for file in files) and not whole else None
        return read_inputs(self.log, self.settings, self.valid, self.test, rules, self.sides, on_disk)

    def to_json(self, log_name: str) -> dict[str, Any]:
        """What a report needs to say how to repeat the run."""
        paths = {
            name: os.fspath(source) if isinstance(source, str | os.PathLike) else None
            for name, source in self.sources.items()
        }
        return {"command": self.command, "name": log_name, "inputs": paths}


def build_request(
    command: Command,
    logs: tuple[Source, Source, Source],
    rules: Rules | None,
    baseline: Rules | None,
    options: Mapping[str, object],
    sides: SideSources | None = None,
) -> Request:
    """Validates a call's arguments into a `Request`. `logs` are the log, `valid` and `test`.

    The settings that the rule file remembers apply unless the options replace them.
    """
    given = RuleSet() if rules is None else with_accounts_dropped(rule_set_of(rules))
    if command == "check" and not (given.rules or given.drop):
        raise InputError("The rule file has no rules to check. For the plain model, use train.")
    values = given.model_dump(include=REMEMBERED)
    if options.get("split") not in (None, "backtest") or logs[1] is not None:
        del values["horizon"]
    values |= {name: value for name, value in options.items() if value or name not in values}
    for name in ("horizon", "repeats", "value", "candidates"):
        if options.get(name) in (False, ""):
            values.pop(name, None)
    own = None
    if not isinstance(values.get("model"), str | None):
        # The models are slow to load, and `inspect` needs none.
        from ruleagent.models.own import OwnSettings

        own = OwnSettings.of(values["model"])
        values["model"] = own.model
    settings = Settings.from_options(values, _OPTIONS[command])
    own = own and own.model_copy(update={"ignore": settings.ignore})
    if settings.denoiser is not None and given.rules:
        raise InputError("Pass --rules or --denoiser, not both.")
    if not isinstance(baseline, RuleSet | str | os.PathLike | None):
        raise InputError(f"The baseline is a {type(baseline).__name__}. Pass a rule file or a RuleSet.")
    current = None if baseline is None else with_accounts_dropped(rule_set_of(baseline))
    return Request(command, settings, *logs, rules, given, own, baseline, current, sides or {})
