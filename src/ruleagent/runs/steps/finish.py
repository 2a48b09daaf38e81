"""The last step of a run: weight every row, take the verdict on test, and refit on all rows."""

import re
from dataclasses import asdict
from functools import partial

import pyarrow as pa

from ruleagent.agent.tools.view import names_a_rare_value, private_columns
from ruleagent.core.errors import GAP, InputError
from ruleagent.core.resources import release_free_memory
from ruleagent.learning.learner import numbers_of
from ruleagent.logs.formats.reading import SOURCE_FILE_COLUMN
from ruleagent.logs.formats.writing import notes_on_formulas
from ruleagent.report.evidence import Judged, gather
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.editing import Tree, without_words
from ruleagent.rules.judgement import confidence, judge, with_findings
from ruleagent.rules.labels import Vocabulary, labelled
from ruleagent.rules.matching import PairMatcher
from ruleagent.rules.parser import parse_condition
from ruleagent.rules.schema import conditions_in, paths
from ruleagent.rules.signals.catalogue import FIT
from ruleagent.rules.signals.terms import columns_of
from ruleagent.runs.recommender import Recommender
from ruleagent.runs.rows import Rows
from ruleagent.runs.run import Run
from ruleagent.runs.serving import Serving
from ruleagent.runs.steps.comparison import compare
from ruleagent.runs.steps.notes import notes_on_bare_columns, notes_on_shares
from ruleagent.runs.steps.prepare import Prepared
from ruleagent.runs.steps.search import SearchResult, rule_file
from ruleagent.runs.steps.summary import describe_rules, summarise


def finish(prepared: Prepared, found: SearchResult) -> Run:
    split, settings, log, reporter = prepared.split, prepared.settings, prepared.inputs.log, prepared.reporter
    rules, plain, train = found.rules, found.plain, found.matcher
    discovery, reviews = found.discovery, found.reviews
    reporter.note(*notes_on_bare_columns(conditions_in(rules), prepared.inputs.matcher))
    reporter.tell("doing", "Computing signals on all rows")
    # With a test file the test trains on all the pairs, which are then trained on only once.
    test = plain.ready(split.test)
    same = test[-1].pairs is split.everything
    everything = test[-1].matcher if same else plain.completed(split.matcher_on(split.everything))
    # All at once, as their signals may each take a training, which can then run side by side.
    matchers = dict.fromkeys((everything, *(fold.matcher for fold in test)))
    weights = plain.workers.map(partial(reviews.weights_under, rules), matchers)[0]
    rule_set = rule_file(prepared, plain, with_findings(rules, everything))
    searched = reviews.over(judge(rules, train), split.train)
    if not (searched.weights.any() and weights.any()):
        raise InputError("The rules give every pair weight 0, which leaves nothing to train on. Loosen them.")

    comparison, model = compare(prepared, found, weights)

    reporter.tell("doing", "Finding each row's confidence")
    del weights
    if split.sample.partial:
        train.signals.release_values()
        release_free_memory()
    support = everything.numbers(FIT)
    # Only now, as it holds every rule's factor for every pair.
    final = reviews.over(judge(rules, everything), split.everything)
    reporter.note(*notes_on_shares(searched, final, settings.max_drop if discovery else 1))
    scores = reviews.confidence(confidence(final.noise, support), split.everything)
    evidence, accounts = None, prepared.accounts.table
    if found.reported:
        judged = Judged(log, everything, final, scores, reviews, accounts)
        bands = {rule.id: asdict(band) for rule in rules if (band := found.bands.get(numbers_of(rule)))}
        evidence = gather(judged, comparison.arms, [fold.holdout for fold in test], settings.examples) | {
            "bands": bands
        }
        evidence["request"] = prepared.request.to_json(log.raw.name)
    listed, objective = comparison.lists.scorer(everything), split.objective
    serving = Serving.of(listed, comparison.share, objective.repeats, objective.candidate_items(everything))
    recommender = Recommender.of(model, serving, split.everything, final.weights, log)
    # Where a rule read it, it is the largest array of a run, and the rows need its room.
    everything.signals.release_loss_history()
    rows = Rows.judged(log, everything, final, scores, reviews)
    if rows.clean_text is not None:
        reporter.note(*notes_on_formulas(rows.clean_text, "clean.csv"))
    pair_of_row = split.everything.of_event[: len(prepared.inputs.pairs.events)]
    described = describe_rules(searched, final, pair_of_row, comparison)
    summary = summarise(
        prepared, found, comparison, described, prepared.accounts.facts(split.everything, final.weights)
    )
    if evidence is not None:
        evidence |= _for_sharing(prepared, rules, train)
    actions = [step.to_json() for step in discovery.steps] if discovery else []
    exchanges = list(discovery.usage.exchanges) if discovery else []
    titles = log.titles and log.titles.only(
        pa.concat_arrays([log.rows.items.labels, split.everything.item_ids]).unique()
    )
    return Run(rule_set, summary, actions, exchanges, rows, recommender, evidence, titles, accounts)


def _for_sharing(prepared: Prepared, rules: Tree, train: PairMatcher) -> dict[str, object]:
    """What only the run can tell, for a copy of the report that may be made later."""
    pairs = prepared.split.sample.pairs
    settings = prepared.settings
    of_rows = filter(None, (settings.target, settings.keep, settings.candidates))
    conditions = [
        *conditions_in(rules),
        *(parse_condition(each, columns_only=each != settings.candidates) for each in of_rows),
    ]
    tests = (test for condition in conditions for test in comparisons(condition))
    rare = (each.name for test in tests if names_a_rare_value(test, pairs) for each in columns_of(test.term))
    private = dict.fromkeys(
        [*private_columns(pairs, settings), *rare, *{SOURCE_FILE_COLUMN} & set(pairs.events.columns)]
    )
    made = labelled(without_words(rules), Vocabulary.of(train))
    inputs = prepared.inputs
    names = [log.raw.name for log in (inputs.log, inputs.valid, inputs.test) if log]
    names += [table.name for table in inputs.log.sides]
    files = "|".join(rf"(?<!\w){re.escape(name)}(?!\w)" for name in names)
    return {
        "private_columns": [name for name in private if name != pairs.events.roles.time],
        "labels": {
            new.id: words.label for (*_, new), (*_, words) in zip(paths(rules), paths(made), strict=True)
        },
        "notes": [re.sub(files, GAP, note) for note in prepared.reporter.messages.values()],
    }
