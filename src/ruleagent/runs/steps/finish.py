"""The last step of a run: weight every row, take the verdict on test, and refit on all rows."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from ruleagent.agent.tools.view import names_a_rare_value, private_columns
from ruleagent.core.errors import REDACTED, InputError
from ruleagent.core.resources import release_free_memory
from ruleagent.learning.learner import band_key
from ruleagent.logs.formats.reading import SOURCE_FILE_COLUMN
from ruleagent.logs.formats.writing import notes_on_formulas
from ruleagent.report.evidence import example_rows, gather_evidence
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.editing import Tree, without_labels
from ruleagent.rules.judgement import with_findings
from ruleagent.rules.labels import labelled
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import conditions_in, paths
from ruleagent.rules.signals.catalogue import FIT
from ruleagent.rules.signals.terms import columns_of
from ruleagent.rules.vocabulary import Vocabulary
from ruleagent.runs.recommender import Recommender
from ruleagent.runs.rows import RowIssues, Rows
from ruleagent.runs.run import Run
from ruleagent.runs.serving import Serving
from ruleagent.runs.steps.comparison import compare
from ruleagent.runs.steps.notes import notes_on_bare_columns, notes_on_drift
from ruleagent.runs.steps.prepare import PreparedRun
from ruleagent.runs.steps.search import SearchResult, build_rule_set
from ruleagent.runs.steps.summary import summarise
from ruleagent.runs.steps.whole_log import extend_to_whole_log


def finish(found: SearchResult) -> Run:
    """Turns a search's result into a `Run`: takes the verdict, refits the model, and scores every row."""
    run, serving = _finish_in_memory(found)
    if (prepared := found.plain.prepared).inputs.large is None:
        return run
    if found.weighting.reviews:
        prepared.reporter.note(
            "The model's reviews of single pairs count in the verdict, but not in the rows."
        )
    found.plain.release_signals()
    return extend_to_whole_log(run, prepared, serving)


def _finish_in_memory(found: SearchResult) -> tuple[Run, Serving]:
    """The run of the rows that are in memory, which for a large log are a sample's."""
    prepared = found.plain.prepared
    split, settings, log, reporter = prepared.split, prepared.settings, prepared.inputs.log, prepared.reporter
    rules, plain, train = found.rules, found.plain, found.matcher
    discovery, weighting = found.discovery, found.weighting
    reporter.note(*notes_on_bare_columns(conditions_in(rules), prepared.inputs.matcher))
    reporter.tell("doing", "Computing signals on all rows")
    # With a test file the test trains on all the pairs, which are then trained on only once.
    test = plain.with_model_signals(split.test)
    same = test[-1].pairs is split.all_pairs
    everything = test[-1].matcher if same else plain.add_model_signals(split.matcher_on(split.all_pairs))
    # All at once, as their signals may each take a training, which can then run side by side.
    matchers = dict.fromkeys((everything, *(fold.matcher for fold in test)))
    weights = plain.workers.map(weighting.weights, matchers)[0]
    rule_set = build_rule_set(plain, with_findings(rules, everything))
    searched = weighting.judge(train)
    if not (searched.weights.any() and weights.any()):
        raise InputError("The rules give every pair weight 0, which leaves nothing to train on. Loosen them.")

    comparison, blend = compare(prepared, found, everything, weights)

    reporter.tell("doing", "Finding each row's confidence")
    del weights
    if split.sample.partial:
        train.signals.release_values()
        release_free_memory()
    fit = everything.numbers(FIT)
    # Only now, as it holds every rule's factor for every pair.
    final = weighting.judge(everything)
    reporter.note(*notes_on_drift(searched, final, settings.max_drop if discovery else 1))
    scores = final.confidence(fit)
    cleaner = prepared.cleaner
    issues = RowIssues.of(log, cleaner.audit, rule_set.drop, cleaner.dropped_by)

    def accounts_and_evidence() -> tuple[pa.Table | None, dict[str, Any] | None]:
        accounts = cleaner.accounts_table()
        shown = found.reported and settings.examples
        examples = example_rows(log, issues, final, scores, accounts) if shown else None
        # The loss history, if a rule read it, is the run's largest array, and the rows need its memory.
        everything.signals.release_loss_history()
        if not found.reported:
            return accounts, None
        bands = {rule.id: asdict(band) for rule in rules if (band := found.bands.get(band_key(rule)))}
        evidence = gather_evidence(final, comparison.arms, test, examples)
        return accounts, evidence | {"bands": bands, "request": prepared.request.to_json(log.raw.name)}

    def scored_rows() -> Rows:
        # Those of a log on disk come later, and are not a sample's.
        return Rows(pa.table({})) if prepared.inputs.large else Rows.from_judgement(issues, final, scores)

    jobs: list[Callable[[], Any]] = [accounts_and_evidence, scored_rows]
    workers = plain.workers.for_kernels().limit_jobs(1 if split.sample.partial else None)
    (accounts, evidence), rows = workers.map(lambda job: job(), jobs)
    recommender = Recommender.build(blend, settings.repeats, split.all_pairs, final.weights, log)
    if rows.clean_text is not None:
        reporter.note(*notes_on_formulas(rows.clean_text, "clean.csv"))
    summary = summarise(prepared, found, comparison, searched, final, rule_set.drop)
    if evidence is not None:
        evidence |= _redaction_evidence(prepared, rules, train)
    actions = [step.to_json() for step in discovery.steps] if discovery else []
    exchanges = list(discovery.usage.exchanges) if discovery else []
    titles = log.titles and log.titles.only(
        pa.concat_arrays([log.rows.items.labels, split.all_pairs.item_ids]).unique()
    )
    run = Run(rule_set, summary, actions, exchanges, rows, recommender, evidence, titles, accounts)
    return run, comparison.serving


def _redaction_evidence(prepared: PreparedRun, rules: Tree, train: PairMatcher) -> dict[str, object]:
    """What a report without examples needs from the run: private columns, and safe labels and notes."""
    pairs, settings, inputs = prepared.split.sample.pairs, prepared.settings, prepared.inputs
    conditions = conditions_in(rules)
    for text in filter(None, (settings.target, settings.keep, settings.candidates)):
        conditions.append(parse_condition(text, columns_only=text != settings.candidates))
    tests = (test for test in comparisons(*conditions) if names_a_rare_value(test, pairs))
    rare = (column.name for test in tests for column in columns_of(test.term))
    private = [*private_columns(pairs, settings), *rare, *{SOURCE_FILE_COLUMN} & set(pairs.events.columns)]
    relabelled = paths(labelled(without_labels(rules), Vocabulary.of(train)))
    names = [log.raw.name for log in (inputs.log, inputs.valid, inputs.test) if log]
    names += [table.name for table in inputs.log.sides]
    files = "|".join(rf"(?<!\w){re.escape(name)}(?!\w)" for name in names)
    return {
        "private_columns": [name for name in dict.fromkeys(private) if name != pairs.events.roles.time],
        "labels": {old[-1].id: new[-1].label for old, new in zip(paths(rules), relabelled, strict=True)},
        "notes": [re.sub(files, REDACTED, note) for note in prepared.reporter.messages.values()],
    }
