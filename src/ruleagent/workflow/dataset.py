"""From the caller's input to kept rows, parts and relevance: everything before the first training."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Mask
from ruleagent.core.errors import InputError, shell_quoted
from ruleagent.core.settings import Settings, SplitKind
from ruleagent.data.events import Events, Pairs, positions
from ruleagent.data.holdout import Holdout
from ruleagent.data.log import NOT_KEPT, Log, interpret
from ruleagent.data.spark import SPARK_FRAME, UserSample
from ruleagent.data.splits import TEST, TRAIN, VALID, inner_splits, sample_users, split_events
from ruleagent.data.values import Numbers
from ruleagent.io.frames import is_spark
from ruleagent.io.reading import Source, read_table
from ruleagent.io.table import RawTable
from ruleagent.rules.conditions import Condition, comparisons
from ruleagent.rules.hints import suggest_target
from ruleagent.rules.matching import PairMatcher, RowMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import Columns
from ruleagent.signals.catalogue import BARE_NAMES, write_term
from ruleagent.signals.columns import OVER_EVENTS
from ruleagent.signals.table import SignalTable
from ruleagent.signals.terms import Column, Signal

LEAST_SCORED_USERS = 5
_FEW_SCORED_USERS, _FEW_PAIRS = 100, 4
_NEARLY_NONE, _NEARLY_ALL = 0.02, 0.98
_TARGET_SIGNALS = (*OVER_EVENTS, "count")


@dataclass(frozen=True, eq=False)
class Parts:
    kind: SplitKind
    train: Pairs
    train_and_valid: Pairs
    # What the last refit trains on: the log's events first, then those of any validation file.
    everything: Pairs
    # With its percentiles frozen on train and validation.
    target: Condition | None
    validation: Holdout
    test: Holdout


class Dataset:
    """With more than `most_pairs`, the parts hold a random sample of the users."""

    def __init__(
        self,
        source: Source,
        settings: Settings,
        valid: Source = None,
        test: Source = None,
        most_pairs: int | None = None,
        columns: Columns | None = None,
    ) -> None:
        self.target = _parse_target(settings.target)
        self._on_cluster = UserSample.of(source, settings) if is_spark(source) else None
        raw = self._read(source)
        self._settings = settings = columns.filling(settings, raw.cells.column_names) if columns else settings
        self.log = interpret(raw, settings)
        del raw
        self._kept = keeper(self.log, settings.keep)
        self.log = self._kept(self.log)
        # Arrow would hold on to the memory that it parsed in, out of NumPy's reach.
        pa.default_memory_pool().release_unused()
        self.pairs = Pairs(self.log.events())
        self.matcher = PairMatcher(SignalTable(self.pairs, threads=settings.thread_count))
        self.on_target = None if self.target is None else self.matcher.mask(self.target)
        self._valid, self._test = (
            None if part is None else self._held_out_log(part) for part in (valid, test)
        )
        self._sample = self.pairs
        if most_pairs is not None and self._on_cluster is None and len(self.pairs) > most_pairs:
            sampled = sample_users(self.pairs, most_pairs, settings.seed)
            self._sample = self.pairs if sampled.all() else Pairs(self.pairs.events.where(sampled))
        self._sampled_here = self._sample is not self.pairs
        self.sampled = self._sampled_here or (self._on_cluster is not None and self._on_cluster.share < 1)

    def _read(self, source: Source) -> RawTable:
        if self._on_cluster is None or not is_spark(source):
            return read_table(source)
        return replace(read_table(self._on_cluster.collect(source)), name=SPARK_FRAME)

    def _held_out_log(self, source: Source) -> Log:
        return self._kept(interpret(self._read(source), self._settings, self.log))

    def _in_sample(self, events: Events) -> Events:
        if not self._sampled_here:
            return events
        return events.where((positions(events.users.labels, self._sample.user_ids) >= 0)[events.users.codes])

    @cached_property
    def parts(self) -> Parts:
        events, everything = self._sample.events, self.pairs
        kind = self._settings.split or ("random" if events.times is None or self._settings.preset else "time")
        part = split_events(
            self._sample, kind, self._settings.seed, valid=self._valid is None, test=self._test is None
        )
        if self._valid is not None:
            valid, name = self._valid.events(), self._valid.raw.name
            everything = Pairs(self.pairs.events.followed_by(valid, name))
            events = events.followed_by(self._in_sample(valid), name)
            part = np.append(part, np.full(len(events) - len(part), VALID))
        train = Pairs(events.where(part == TRAIN))
        holds_all = (part != TEST).sum() == len(everything.events)
        seen = everything if holds_all else Pairs(events.where(part != TEST))
        target = self.target and PairMatcher(SignalTable(seen)).frozen(self.target)
        test = events.where(part == TEST) if self._test is None else self._in_sample(self._test.events())
        return Parts(
            kind,
            train,
            seen,
            everything,
            target,
            _holdout(train, events.where(part == VALID), target),
            _holdout(seen, test, target),
        )

    def inner_folds(self) -> list[tuple[Pairs, Holdout]]:
        """More held-out pairs for the search and the choice of model, cut from the training part.

        None with a validation file: it may be cleaner than the log, and then it alone says what is good.
        """
        parts = self.parts
        events = parts.train.events
        folds = []
        for held in inner_splits(parts.train, parts.kind, self._settings.seed) if self._valid is None else ():
            train = Pairs(events.where(~held))
            folds.append((train, _holdout(train, events.where(held), parts.target)))
        return [(train, holdout) for train, holdout in folds if holdout.scored_users >= LEAST_SCORED_USERS]

    def require_enough(self) -> None:
        """Refuse a log on which nothing could be measured."""
        if self.on_target is not None and not self.on_target.any():
            raise InputError(
                f"The target {self._settings.target!r} matches no pair. "
                f"{self._target_values()}Loosen --target."
            )
        for name, holdout in (("validation", self.parts.validation), ("test", self.parts.test)):
            if holdout.scored_users < LEAST_SCORED_USERS:
                causes = [
                    f"{count:,} {cause.replace('_', ' ')}"
                    for cause, count in holdout.left_out.items()
                    if count
                ]
                detail = f" (held-out pairs left out: {', '.join(causes)})" if causes else ""
                more = (
                    "Raise --max-search-pairs, or use"
                    if self.sampled
                    else "Use more rows, with several items each, or"
                )
                raise InputError(
                    f"Too few rows to split: of {len(self._sample):,} pairs, only {holdout.scored_users} "
                    f"user(s) can be scored in {name}, and {LEAST_SCORED_USERS} are needed{detail}. "
                    f"{more} another --split or --target."
                )

    def _target_values(self) -> str:
        assert self.target is not None
        term = next(comparisons(self.target)).term
        values = self.matcher.values(term)
        if values.missing.all():
            return f"{write_term(term)} is empty. "
        if isinstance(values, Numbers):
            return (
                f"{write_term(term)} runs from {np.nanmin(values.values):g} to {np.nanmax(values.values):g}. "
            )
        return (
            f"{write_term(term)} has values such as {', '.join(map(repr, values.labels[:6].to_pylist()))}. "
        )

    def facts(self) -> dict[str, Any]:
        pairs = self.pairs
        return {
            "rows": len(self.log.rows),
            "skipped_rows": len(self.log.rows) - len(pairs.events),
            "skipped_by_cause": self.log.skipped_by_cause(),
            "first_skipped": self.log.first_skipped(),
            "users": pairs.interactions.n_users,
            "items": pairs.interactions.n_items,
            "pairs": len(pairs),
            "columns": asdict(pairs.events.roles),
        }

    def digests(self) -> dict[str, str | None]:
        """Of the contents of the log and of any held-out files."""
        logs = {"the log": self.log, "valid": self._valid, "test": self._test}
        return {name: log.digest() if log else None for name, log in logs.items()}

    def split_facts(self) -> dict[str, Any]:
        parts = self.parts
        return {
            "split": {
                "kind": parts.kind,
                "users": self._sample.interactions.n_users,
                "training_pairs": len(parts.train),
                "validation": parts.validation.counts(),
                "test": parts.test.counts(),
            }
        }

    def headline(self) -> str:
        facts = self.facts()
        roles = ", ".join(f"{role} = {name}" for role, name in facts["columns"].items() if name is not None)
        counts = "{rows:,} rows, {users:,} users, {items:,} items, {pairs:,} pairs".format(**facts)
        return f"Read {self.log.raw.name}: {counts} ({roles})."

    def notes(self) -> list[str]:
        """What the user should know before trusting a result."""
        notes: list[str] = []
        for log in filter(None, (self.log, self._valid, self._test)):
            notes += log.notes
            if not log.usable.all():
                notes.append(f"Skipped rows of {log.raw.name}: {log.describe_skipped()}.")
        notes += [
            f'{name} is both a column and a signal. In a rule, the column is written "{name}".'
            for name in self.pairs.events.columns
            if name in BARE_NAMES
        ]
        if self._on_cluster is not None and self.sampled:
            notes.append(
                f"This run is of a random {self._on_cluster.share:.2%} of the Spark frame's users, and so "
                "are its rows and its model. To weight every row, pass its rules and the frame to apply."
            )
        elif self.sampled:
            notes.append(
                f"The search and the verdict use a random {self._sample.interactions.n_users:,} of the "
                f"{self.pairs.interactions.n_users:,} users. The rules then apply to all rows, where they "
                "can do worse: confirm them with train --rules. To use more users, raise --max-search-pairs."
            )
        return notes + self._target_notes() + self._history_notes() + self._split_notes()

    def _target_notes(self) -> list[str]:
        if self.target is None or self.on_target is None:
            hint = suggest_target(self.matcher)
            if hint is None:
                return []
            text = shell_quoted(str(hint))
            return [
                f"With no target, every held-out pair counts as good, noise included. Try --target {text}."
            ]
        notes = self.notes_on_bare_columns([self.target])
        share = self.on_target.mean()
        if not _NEARLY_NONE <= share <= _NEARLY_ALL:
            extent = "none" if share < _NEARLY_NONE else "all"
            notes.append(
                f"Nearly {extent} of the pairs ({share:.1%}) match the target, so it tells little apart."
            )
        return notes

    def notes_on_bare_columns(self, conditions: list[Condition]) -> list[str]:
        terms = [
            found.term for condition in conditions for found in comparisons(condition, within_events=False)
        ]
        notes = []
        for term in dict.fromkeys(terms):
            if isinstance(term, Column) and self.matcher.signals.varies_within_pairs(term):
                name = write_term(term)
                numeric = isinstance(self.matcher.values(term), Numbers)
                forms = f"min({name}), max({name}), sum({name}), " if numeric else ""
                notes.append(
                    f"{name} varies within pairs, and on its own means the last event's value. "
                    f"The alternatives are {forms}any({name} ...) and none({name} ...)."
                )
        return notes

    def _history_notes(self) -> list[str]:
        short = (np.diff(self.pairs.interactions.offsets) < _FEW_PAIRS).mean()
        if short <= 0.5:
            return []
        return [
            f"Most users ({short:.0%}) have under {_FEW_PAIRS} pairs, often too few to be scored. "
            "If they are sessions, name a more lasting ID with --user-col."
        ]

    def _split_notes(self) -> list[str]:
        scored, users = self.parts.validation.scored_users, self._sample.interactions.n_users
        if scored < LEAST_SCORED_USERS:
            return [f"Too few users can be scored in validation ({scored}) to train or to discover rules."]
        if scored < _FEW_SCORED_USERS:
            return [f"Only {scored} users can be scored in validation, so only large effects can be found."]
        if (in_test := self.parts.test.scored_users) < users / 4:
            return [
                f"Only {in_test:,} of {users:,} users can be scored in test; the verdict is about them alone."
            ]
        return []


def keeper(log: Log, keep: str | None) -> Callable[[Log], Log]:
    """Skips the rows that miss `keep`, in any log. Its percentiles are always those of this one."""
    if keep is None:
        return lambda other: other
    parsed = parse_condition(keep, columns_only=True)
    condition = RowMatcher(log.events()).frozen(parsed)
    return lambda other: other.skipping(~RowMatcher(other.rows).mask(condition), NOT_KEPT)


def _parse_target(text: str | None) -> Condition | None:
    if text is None:
        return None
    target = parse_condition(text, columns_only=True)
    for comparison in comparisons(target):
        if isinstance(comparison.term, Signal) and comparison.term.name not in _TARGET_SIGNALS:
            raise InputError(
                f"--target cannot use {write_term(comparison.term)}, which depends on other pairs. "
                "Use columns, with min, max, sum, count, any or none."
            )
    return target


def _holdout(train: Pairs, events: Events, target: Condition | None) -> Holdout:
    held = Pairs(events)
    on_target: Mask = np.ones(len(held), bool)
    if target is not None and len(held):
        on_target = PairMatcher(SignalTable(held)).mask(target)
    return Holdout.between(train, held, on_target)
