"""The agent's memories and the log's statistics, as lines for a prompt. No line holds an ID."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest

import numpy as np

from ruleagent.agent.memory import ConfidenceEntry, Memory, Trial
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoners.llm.privacy import LEAST_USERS, users_of_each_label
from ruleagent.agent.reasoners.llm.prompting import one_line
from ruleagent.agent.trials.screening import Screen
from ruleagent.core.arrays import Floats
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.data.values import Texts, format_number
from ruleagent.rules.conditions import write_value
from ruleagent.rules.editing import Tree
from ruleagent.rules.judgement import NO_RULE
from ruleagent.rules.reviews import TOP_SCORE
from ruleagent.rules.schema import paths
from ruleagent.signals.catalogue import CATALOGUE, usage, write_term
from ruleagent.signals.table import SignalTable
from ruleagent.signals.terms import Column, Percentile, Signal

_SHOWN_SNAPSHOTS = 6
_SHOWN_CATEGORIES = 8
_SHOWN_EXAMPLES = 10
_MOST_CANDIDATES = 20
_LEAST_CANDIDATE_Z = 2


def _number(value: float) -> str:
    return format_number(float(f"{value:.2g}"))


def rule_lines(rules: Tree) -> str:
    lines = [
        f'id {rule.id}, parent "{above[-1].id if above else "none"}", when "{rule.when or ""}", '
        f"weight {1 if rule.weight is None else rule.weight:g}: {rule.label}"
        if rule.curve is None
        else f"id {rule.id}, a learned curve on {rule.by}. It stays in force, so do not list it."
        for *above, rule in paths(rules)
    ]
    return "\n".join(lines) or "(none)"


def column_lines(signals: SignalTable, profile: Profile) -> list[str]:
    terms = signals.searchable(profile.ignored_columns)
    return [
        _column_line(term, signals)
        for term in terms
        if isinstance(term, Column) and not profile.objection(term)
    ]


def _column_line(column: Column, signals: SignalTable) -> str:
    name, values = write_term(column), signals.event_values(column)
    present = ~values.missing
    if isinstance(values, Texts):
        shares = np.bincount(values.codes[present], minlength=len(values.labels)) / len(present)
        common = users_of_each_label(values, signals.pairs) >= LEAST_USERS
        shown = [code for code in np.argsort(-shares, kind="stable") if common[code]][:_SHOWN_CATEGORIES]
        facts = ", ".join(f"{write_value(values.labels[code].as_py())} {shares[code]:.0%}" for code in shown)
    elif values.boolean:
        facts = f"true in {values.values[present].mean():.0%}"
    else:
        facts = ", ".join(
            f"p{rank} {_number(Percentile(rank).of(values.values))}" for rank in (5, 25, 50, 75, 95)
        )
    if not present.all():
        facts += f"; {1 - present.mean():.0%} null"
    if signals.varies_within_pairs(column):
        facts += f"; varies within a pair, so write any({name} ...) or none({name} ...)"
    return f"{name}: {facts}"


def catalogue_lines(signals: SignalTable, profile: Profile) -> list[str]:
    """The families take turns, so that a tight budget still shows some of each."""
    terms = signals.searchable(profile.ignored_columns)
    names = {term.name for term in terms if isinstance(term, Signal) and not profile.objection(term)}
    families: dict[str, list[str]] = defaultdict(list)
    for entry in CATALOGUE.values():
        if entry.name in names:
            meaning = entry.meaning.format("value").removeprefix("the ").replace(" the ", " ")
            families[entry.needs].append(f"{usage(entry)}: {meaning}")
    return [line for turn in zip_longest(*families.values()) for line in turn if line]


def candidate_lines(screen: Screen, profile: Profile) -> list[str]:
    judgement = screen.judgement
    lines = []
    if profile.off_target is not None and profile.allows(profile.off_target):
        missed = screen.matcher.mask(profile.off_target)
        if (judgement.weights[missed] == 1).any():
            lines.append(f'"{profile.off_target}" covers {missed.mean():.0%}: the pairs that miss the target')
    scopes = {NO_RULE: ""} | {
        n: f", under rule {rule.id}" for n, rule in enumerate(judgement.rules) if rule.weight
    }
    screened = [
        (found.z, f'"{found.condition}" covers {found.share:.0%}{where}, strength {found.z:.0f}')
        for index, where in scopes.items()
        for found in screen.best_conditions(judgement.decider == index)
        if found.z >= _LEAST_CANDIDATE_Z
    ]
    return lines + [line for _, line in sorted(screened, key=lambda found: -found[0])[:_MOST_CANDIDATES]]


def trial_lines(memory: Memory) -> list[str]:
    """Within a step, refusals that cost no trial go first: they are the model's to mend."""
    return [
        f"{one_line(trial.proposal.change, 160)}: {_fate(trial)}"
        for step in reversed(memory.actions.steps)
        for trial in sorted(step.outcome.trials, key=lambda trial: trial.tried is not None)
        if trial.proposal.reviews is None
    ]


def _fate(trial: Trial) -> str:
    effect = trial.confirmed or trial.tried
    if effect is None:
        return f"refused, as {one_line(trial.why, 200)}"
    fate = "KEPT" if trial.kept else "promising, worth proposing again" if trial.outranked else "did not pay"
    return f"{fate} (z {effect.z:.1f})"


def step_lines(memory: Memory) -> list[str]:
    return [f"{step.action}: {one_line(step.outcome.text, 240)}" for step in reversed(memory.actions.steps)]


def confidence_lines(sample: Sequence[ConfidenceEntry]) -> Iterator[str]:
    """The whole sample by the rule that scored it, then its least trusted entries."""

    def cause(entry: ConfidenceEntry) -> str:
        return "Reviewed" if entry.reason.startswith("Reviewed") else entry.reason.partition(":")[0]

    for name, group in groupby(sorted(sample, key=cause), cause):
        scores, losses = np.array([(entry.confidence, entry.loss) for entry in group]).T
        yield (
            f"{name}: {len(scores)} of {len(sample)} pairs, {(scores < NOISY_BELOW).sum()} noisy, "
            f"mean score {scores.mean() * TOP_SCORE:.1f} of {TOP_SCORE}, mean loss {losses.mean():.2f}"
        )
    for entry in sorted(sample, key=lambda entry: entry.confidence)[:_SHOWN_EXAMPLES]:
        yield f"A pair with losses {_history(entry.history)}: {one_line(entry.reason, 100)}"


def typical_losses(sample: Sequence[ConfidenceEntry]) -> str:
    histories = np.array([entry.history for entry in sample])
    median, high = (_history(np.percentile(histories, rank, axis=0)) for rank in (50, 95))
    return f"median loss {median}\n95th percentile {high}"


def pair_lines(batch: Sequence[ConfidenceEntry]) -> str:
    return "\n".join(
        f"{number} | {_history(entry.history)} | {entry.loss:.2f} | {entry.confidence * TOP_SCORE:.2f} "
        f"| {one_line(entry.reason, 100)}"
        for number, entry in enumerate(batch, 1)
    )


def _history(losses: Floats) -> str:
    spans = np.array_split(losses, min(_SHOWN_SNAPSHOTS, len(losses)))
    return " ".join(f"{span.mean():.2f}" for span in spans)
