"""From the sample to all of a log that is too large for memory: its pairs, scored rows and model.

The rules run in DuckDB, as `apply` runs them. Only the pairs that a model trains on are held.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sqlglot import exp

from ruleagent.auditing.sharded import ShardedAudit
from ruleagent.backtest.lists import UNCOUNTED, BuyAgain, GlobalScorer, ListBuilder, ListSettings
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.progress import Reporter
from ruleagent.core.resources import release_free_memory
from ruleagent.logs.database import Database
from ruleagent.logs.dialects import Steps, sql
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.formats.writing import write_file
from ruleagent.logs.times import end_of_log
from ruleagent.models.base import Scorer
from ruleagent.report.story import full_sentence
from ruleagent.rules.conditions import Condition
from ruleagent.rules.dropping import dropped_by
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.schema import Found, RuleSet, condition_of, term_of
from ruleagent.rules.signals.accounts import Suspicion
from ruleagent.rules.signals.query import ITEM, TIME, USER
from ruleagent.rules.signals.table import SignalTable
from ruleagent.rules.signals.terms import Term
from ruleagent.runs.recommender import Recommender
from ruleagent.runs.rows import RowsOnDisk, cause_first, confidence_factors
from ruleagent.runs.run import Run
from ruleagent.runs.serving import Blend, Serving
from ruleagent.runs.steps.comparison import refit
from ruleagent.runs.steps.large_log import LargeLog
from ruleagent.runs.steps.prepare import PreparedRun
from ruleagent.scoring.drift import RuleDrift
from ruleagent.scoring.local import LocalScorer
from ruleagent.scoring.sql.conditions import stored_column
from ruleagent.scoring.sql.needs import Requirements
from ruleagent.scoring.sql.weights import WEIGHTS
from ruleagent.scoring.staged_query import StagedQuery, staged_database
from ruleagent.scoring.staging import ROW, StagedLog

_HELD_OUT = "ra_held_out"
# The place of the issue and the reason of a row that is skipped as its time is a default.
_DEFAULT_DATE = -2


@contextmanager
def _staged(prepared: PreparedRun, rules: RuleSet) -> Iterator[tuple[StagedLog, Database]]:
    """The whole log with the columns that these rules and `--candidates` read, and a database to query it."""
    request, candidates = prepared.request, prepared.split.objective.candidates
    prepared.reporter.tell("doing", "Reading the columns that the rules need")
    needs = Requirements.of(rules, *filter(None, [candidates]))
    log = StagedLog(request.log, request.settings, needs, request.sides, typed=True)
    with staged_database([log], request.settings.thread_count) as engine:
        log.workers = log.workers.limit_jobs(1)
        yield log, engine
    pa.default_memory_pool().release_unused()
    release_free_memory()


def _query(
    prepared: PreparedRun,
    staged: tuple[StagedLog, Database],
    suspicion: Suspicion,
    wanted: Iterable[Condition | Term | None],
    with_fit: bool = False,
) -> StagedQuery:
    """The rules' query, with the accounts' signals from an audit. It repeats none of the run's notes."""
    (log, engine), users, reporter = staged, prepared.large_log.user_ids, prepared.reporter
    signals = {stored_column(signal): suspicion(signal, users) for signal in log.needs.account_signals}
    quiet = Reporter(
        lambda progress: reporter.tell("doing", progress.text) if progress.kind == "doing" else None
    )
    accounts = pa.table({USER: users} | signals)
    return StagedQuery([log], engine, quiet, None, accounts, with_fit, filter(None, wanted))


def whole_training_pairs(
    prepared: PreparedRun, rules: RuleSet, cutoff: int | None, held_out: Ints
) -> tuple[PairMatcher, Events | None]:
    """A matcher for these rules on every user's training pairs, and the pairs that have a dropped row.

    The training rows are those up to `cutoff`, or without one, those not at the places `held_out`.
    """
    cleaning, candidates = prepared.split.cleaning, prepared.split.objective.candidates
    assert cleaning.suspicion is not None
    wanted = [own for rule in rules.walk() for own in (condition_of(rule), term_of(rule))]
    not_held_out = f"{ROW} NOT IN (SELECT {ROW} FROM {_HELD_OUT})"
    is_training = not_held_out if cutoff is None else f"{TIME} <= {cutoff:d}"
    # The drop rules are those that no test row had a say in.
    with _staged(prepared, rules.model_copy(update={"drop": cleaning.rules})) as (log, engine):
        engine.register(_HELD_OUT, pa.table({ROW: held_out}))
        training = log.only(sql(is_training)), engine
        query = _query(prepared, training, cleaning.suspicion, [*wanted, candidates])
        prepared.reporter.tell("doing", "Computing signals on the whole log's training rows")
        return query.matcher(timed=bool(candidates)), query.dropped_pairs()


def extend_to_whole_log(run: Run, prepared: PreparedRun, serving: Serving) -> Run:
    """The sample's run, with every row of the log scored, and its model trained on all of them."""
    large, audit, reporter = prepared.large_log, prepared.cleaner.sharded, prepared.reporter
    assert audit is not None
    objective, rows = prepared.split.objective, RowsOnDisk()
    with _staged(prepared, run.rules) as staged:
        query = _query(prepared, staged, audit.suspicion, [objective.candidates], with_fit=True)
        scorer, counts = LocalScorer(query), _RowCounts(audit)
        places = _name_rows(large, audit)
        write_file(counts.with_listed_issues(scorer.scored_pieces(), places), rows.scores_file)
        del places
        reporter.note(*_write_clean_rows(staged[0], rows, reporter))
        candidates = objective.candidate_items(query.matcher(timed=True)) if objective.candidates else None
        weighted: Steps = {"ra_weighted": exp.select(USER, ITEM, "ra_weight").from_(WEIGHTS)}
        (pairs, columns), dropped = query.fetch_pairs(weighted, "ra_weighted"), query.dropped_pairs()
        shares = {
            own.as_dict()["id"]: own.as_dict()["now"] for own in scorer.drift if isinstance(own, RuleDrift)
        }
        del query, scorer

    listed = _served_list(prepared, run.rules, audit, pairs, serving.listed)
    reporter.tell("doing", "Training the recommender on the whole log")
    hidden, weights = objective.hidden_pairs(pairs, dropped), columns["ra_weight"].read()
    model = prepared.workers.run(refit, prepared, pairs, weights, serving.model)
    blend, log = Blend(model, listed, serving.share, hidden, candidates), prepared.inputs.log
    recommender = Recommender.build(blend, objective.repeats, pairs, weights, log)

    usable = large.n_rows - large.describe()["skipped_rows"]
    found = (Found(share=round(counts.by_rule[rule.id] / usable, 6)) for rule in run.rules.drop)
    drop = tuple(
        rule.model_copy(update={"found": own}) for rule, own in zip(run.rules.drop, found, strict=True)
    )
    summary = run.summary | {
        "rules": [
            rule | {"share_after_refit": shares[rule["id"]], "rows_decided": counts.by_rule[rule["id"]]}
            for rule in run.summary["rules"]
        ],
        "audit": counts.describe(run.summary["audit"], len(large.default_dates)),
        "accounts": prepared.cleaner.describe_accounts(weights, pairs),
        "notes": reporter.notes,
        "seconds": round(time.monotonic() - prepared.started, 1),
    }
    summary["sentence"] = full_sentence(summary)
    rules = run.rules.model_copy(update={"drop": drop})
    titles = log.titles and log.titles.only(large.item_ids)
    return replace(run, rules=rules, summary=summary, _rows=rows, _recommender=recommender, _titles=titles)


def _name_rows(large: LargeLog, audit: ShardedAudit) -> Ints:
    """For each row of the log, the place of its issue and its reason in the audit's lists, or else -1."""
    places = np.full(large.n_rows, -1, np.int32)
    doing = "Naming the rows that the audit lists"
    for rows, own in large.map(doing, lambda events, rows: (rows, audit.name_rows(events))):
        places[rows] = own
    places[large.default_dates] = _DEFAULT_DATE
    return places


class _RowCounts:
    """Adds the audit's listed issues to scored rows, and counts the rows by finding and by rule."""

    def __init__(self, audit: ShardedAudit) -> None:
        self._audit, self.by_rule = audit, Counter[str]()
        self._named, self._dropped = np.zeros((2, len(audit.reasons)), np.int64)

    def with_listed_issues(self, pieces: Iterable[pa.Table], places: Ints) -> Iterator[pa.Table]:
        issues, reasons = (
            pa.array(texts, pa.string()) for texts in (self._audit.issues, self._audit.reasons)
        )
        for piece in pieces:
            own, places = np.split(places, [len(piece)])
            dropped = np.asarray(piece["ra_issue"].is_valid())
            self._named += np.bincount(own[own >= 0], minlength=len(issues))
            self._dropped += np.bincount(own[(own >= 0) & dropped], minlength=len(issues))
            self.by_rule += {
                row["values"]: row["counts"] for row in piece["ra_rule"].value_counts().to_pylist()
            }
            listed = (own >= 0) & ~dropped & np.asarray(piece["ra_weight"].is_valid())
            named = pa.array(own, mask=~listed)
            undated = pc.if_else(own == _DEFAULT_DATE, "placeholder", None)
            results = {
                "ra_confidence": pc.multiply(piece["ra_confidence"], confidence_factors(listed)),
                "ra_reason": cause_first(reasons.take(named), piece["ra_reason"]),
                "ra_issue": pc.coalesce(piece["ra_issue"], issues.take(named), undated),
            }
            for name, values in results.items():
                piece = piece.set_column(piece.column_names.index(name), name, values)
            yield piece

    def describe(self, of_sample: dict[str, Any], default_dates: int) -> dict[str, Any]:
        """The summary's entry for the audit, with the whole log's findings and counts in the sample's."""
        findings = self._audit.describe(self._named, self._dropped, default_dates)
        drop = [rule | {"rows": self.by_rule[rule["id"]]} for rule in of_sample["drop"]]
        return of_sample | {
            "findings": findings,
            "drop": drop,
            "dropped_rows": sum(own["rows"] for own in drop),
        }


def _write_clean_rows(log: StagedLog, rows: RowsOnDisk, reporter: Reporter) -> list[str]:
    """Writes the rows that have a weight above 0. Returns a warning if a spreadsheet would run any."""
    weights = pq.read_table(rows.scores_file, columns=["ra_weight"])[0]
    name = "clean.csv" if log.reading.blank.from_text else "clean.parquet"

    def clean_pieces() -> Iterator[pa.Table]:
        done = 0
        for raw in log.pieces():
            reporter.tell_share("Writing the clean rows", done, log.n_rows)
            own, done = weights.slice(done, len(raw.cells)), done + len(raw.cells)
            yield raw.cells.append_column("ra_weight", own).filter(pc.greater(own, 0))

    return write_file(clean_pieces(), rows.folder / name)


def _served_list(
    prepared: PreparedRun, rules: RuleSet, audit: ShardedAudit, pairs: Pairs, settings: ListSettings
) -> Scorer:
    """The trending or buy-again list with these settings, counted over all shards for these pairs."""
    large, objective, sampled = prepared.large_log, prepared.split.objective, prepared.inputs.pairs.events
    data, end = pairs.interactions, None if sampled.times is None else end_of_log(sampled.times)

    def builders(doing: str) -> Iterator[tuple[ListBuilder, Ints]]:
        """Yields a builder for each shard, and the number that each of its items has among `pairs`."""

        def build(events: Events, _: Ints) -> ListBuilder:
            kept = events.where(dropped_by(rules.drop, events, audit.suspicion) == NO_RULE)
            return ListBuilder.of(PairMatcher(SignalTable(Pairs(kept))), objective, end)

        for builder in filter(lambda builder: len(builder.pairs), large.map(doing, build)):
            yield builder, positions(builder.pairs.item_ids, pairs.item_ids)

    # One more entry takes the items that `pairs` lack, as a percentile in --keep is the sample's in a shard.
    counts: Floats = np.full(data.n_items + 1, UNCOUNTED)
    for builder, items in builders("Counting the trending items"):
        own = builder.scorer(settings.behind or settings)
        assert isinstance(own, GlobalScorer)
        counts[items] = np.logaddexp2(counts[items], own.scores)
    if settings.behind is None:
        return GlobalScorer(counts[:-1])
    levels, keys = np.full(len(data), UNCOUNTED), data.keys
    for builder, items in builders("Counting what each user buys again"):
        some, users = builder.pairs.interactions, positions(builder.pairs.user_ids, pairs.user_ids)
        wanted = data.keys_of(users[some.users], items[some.items])
        places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        known = (keys[places] == wanted) & (items[some.items] >= 0)
        levels[places[known]] = builder.buy_again_levels(settings, counts[items], counts[:-1].max())[known]
    return BuyAgain(data, levels, GlobalScorer(counts[:-1]))
