"""Whether a reader can tell from a rule's label alone how much ten of its rows count.

`questions` writes the test and its key. Give the questions to a model with no other context, and its reply to
`score`. Neither the choice of rules nor that of rows looks at a label.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.settings import Settings
from ruleagent.logs.side_tables import side_sources
from ruleagent.logs.values import Texts
from ruleagent.rules.conditions import comparisons
from ruleagent.rules.judgement import factor_where_firing
from ruleagent.rules.labels import label_of
from ruleagent.rules.matching import Matcher, PairMatcher
from ruleagent.rules.schema import Rule, RuleSet, clauses_along, factors_of, paths, term_of, terms_read
from ruleagent.rules.signals.catalogue import is_stored
from ruleagent.rules.signals.terms import Percentile, Term
from ruleagent.rules.vocabulary import Vocabulary
from ruleagent.runs.steps.inputs import read_inputs

RULES, ROWS, SEED = 20, 10, 0
# A row is right if its factor is this close, and is below 1 exactly when the true one is.
TOLERANCE = 0.15
# A rule is right if so many of its rows are.
LEAST_RIGHT_ROWS = 9
INSTRUCTIONS = f"""# How much does each row count?

Each question gives the label of a rule that sets how much the rows of a recommender's log count,
and {ROWS} rows with the values that the rule reads. From the label alone, estimate each row's factor:
1 if it counts in full, 0.5 if it counts half, and 0 if it is left out. Answer with one line for each
question and nothing else: its number, a colon, and the factors of its rows in order.

    1: 1, 0.8, 0.35, 0.35, 1, 0.1, 0.55, 1, 0.02, 0.9
"""


def testable_rules(run: Path) -> list[tuple[Rule, ...]]:
    """A run's rules that have a factor, but for those whose signals take a trained model or a detector."""
    found = (path for path in paths(RuleSet.read(run / "rules.yaml").rules) if factors_of(path[-1]))
    return [path for path in found if not any(map(is_stored, terms_read(path[:1])))]


def matcher_of(run: Path) -> PairMatcher:
    """The pairs of a run's log. Its scores hold every row, but side tables must be where they were."""
    inputs = json.loads((run / "evidence.json").read_text())["request"]["inputs"]
    rules, sides = RuleSet.read(run / "rules.yaml"), side_sources(inputs.get("items"), inputs.get("users"))
    return read_inputs(
        run / "scores.parquet", Settings(derive=rules.derive), rules=[rules], sides=sides
    ).matcher


def true_factors(path: tuple[Rule, ...], matcher: PairMatcher) -> Floats:
    fires = np.ones(len(matcher.signals), bool)
    for clause in clauses_along(path):
        fires &= matcher.mask(clause)
    return np.where(fires, factor_where_firing(path[-1], matcher), 1.0)


def spread_pairs(factors: Floats, random: np.random.Generator) -> Ints:
    """Half at even steps through the pairs in order of factor, and half at even steps through the factors."""
    half, shuffled = ROWS // 2, random.permutation(len(factors))
    order = shuffled[np.argsort(factors[shuffled], kind="stable")]
    chosen = list(order[((np.arange(half) + 0.5) / half * len(order)).astype(int)])
    for level in np.linspace(factors.min(), factors.max(), ROWS - half):
        others = shuffled[~np.isin(shuffled, chosen)]
        chosen.append(others[np.abs(factors[others] - level).argmin()])
    return random.permutation(chosen)


def values_in_words(term: Term, matcher: Matcher, places: Ints, vocabulary: Vocabulary) -> list[str]:
    values = matcher.values(term).take(places)
    cells = values.decode().to_pylist() if isinstance(values, Texts) else values.values.tolist()
    return [vocabulary.value_in_words(term, cell) for cell in cells]


def facts_of(
    path: tuple[Rule, ...], matcher: PairMatcher, pair: int, vocabulary: Vocabulary
) -> Iterator[str]:
    """Each value that a rule reads of one pair, after its title."""
    clauses, place = clauses_along(path), np.array([pair])
    of_pair = list(comparisons(*clauses, within_events=False))
    for term in filter(None, (term_of(path[-1]), *(test.term for test in of_pair))):
        yield f"{vocabulary.words_for(term).title}: {values_in_words(term, matcher, place, vocabulary)[0]}"
    for test in comparisons(*clauses):
        if test not in of_pair:
            events = np.flatnonzero(matcher.signals.pairs.of_event == pair)
            cells = ", ".join(dict.fromkeys(values_in_words(test.term, matcher.rows, events, vocabulary)))
            yield f"{Vocabulary().words_for(test.term).title} in the user's events on the item: {cells}"
        elif isinstance(test.value, Percentile):
            numbers = matcher.numbers(test.term)
            lower = (numbers[~np.isnan(numbers)] < numbers[pair]).mean()
            yield f"which is higher than in {lower:.1%} of the log"


def write_questions(runs: list[Path], questions: Path, key: Path) -> None:
    pool = [(run, path) for run in sorted(runs) for path in testable_rules(run)]
    if len(pool) < RULES:
        raise SystemExit(f"These runs have only {len(pool)} rules to test, and {RULES} are needed.")
    random = np.random.default_rng(SEED)
    chosen = [pool[place] for place in random.permutation(len(pool))[:RULES]]
    texts, answers = {}, {}
    for run in dict(chosen):
        matcher = matcher_of(run)
        vocabulary = Vocabulary.of(matcher)
        for number, path in ((number, path) for number, (own, path) in enumerate(chosen, 1) if own == run):
            factors, label = true_factors(path, matcher), label_of(path, vocabulary)
            pairs = spread_pairs(factors, random)
            rows = ("; ".join(dict.fromkeys(facts_of(path, matcher, pair, vocabulary))) for pair in pairs)
            listed = "\n".join(f"{place}. {row}" for place, row in enumerate(rows, 1))
            texts[number] = f"\n## Question {number}\n\nLabel: {label}\n\n{listed}\n"
            answers[number] = {"rule": f"{run.name} {path[-1].id}", "factors": factors[pairs].tolist()}
    questions.write_text(INSTRUCTIONS + "".join(text for _, text in sorted(texts.items())), "utf-8")
    key.write_text(json.dumps(dict(sorted(answers.items())), indent=1))
    print(f"Chose {RULES} of {len(pool)} rules.")


def right_rows(reply: str, key: dict[str, dict]) -> dict[str, int]:
    """For each question, how many rows the reply has right. One without a factor for each row has none."""
    given = dict(re.findall(r"^\s*(\d+):(.*)$", reply, re.MULTILINE))
    counts = {}
    for number, answer in key.items():
        truth = np.array(answer["factors"])
        guess = np.array(re.findall(r"\d*\.?\d+", given.get(number, "")), float)
        if len(guess) != len(truth):
            counts[number] = 0
        else:
            counts[number] = int(((np.abs(guess - truth) <= TOLERANCE) & ((guess < 1) == (truth < 1))).sum())
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    asking, scoring = steps.add_parser("questions"), steps.add_parser("score")
    asking.add_argument("runs", type=Path, nargs="+", help="the folders of finished runs")
    asking.add_argument("--out", type=Path, default=Path("questions.md"))
    scoring.add_argument("answers", type=Path)
    for step in (asking, scoring):
        step.add_argument("--key", type=Path, default=Path("key.json"))
    arguments = parser.parse_args()
    if arguments.step == "questions":
        write_questions(arguments.runs, arguments.out, arguments.key)
        return
    key = json.loads(arguments.key.read_text())
    counts = right_rows(arguments.answers.read_text("utf-8"), key)
    for number, count in counts.items():
        print(f"{number:>2} {key[number]['rule']}: {count} of {ROWS} rows")
    print(f"{sum(count >= LEAST_RIGHT_ROWS for count in counts.values())} of {len(counts)} rules are right.")


if __name__ == "__main__":
    main()
