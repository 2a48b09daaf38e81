"""Filling a prompt's template with as many lines as the model's context allows."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import groupby
from string import Template

import numpy as np

from ruleagent.agent.memory import ConfidenceEntry, Memory, Trial
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoners.llm.edits import is_carried_out
from ruleagent.core.arrays import Floats
from ruleagent.core.errors import one_line
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.learning.learner import Learner
from ruleagent.rules.editing import Tree
from ruleagent.rules.reviews import TOP_SCORE
from ruleagent.rules.schema import paths

# Errs on the high side: many tokenisers spend a token on each digit, and several on a rare character.
_TOKEN = re.compile(rb"[A-Za-z]{1,6}|[^ ]| (?=[0-9])")
_NOTHING = "(none)"


def count_tokens(text: str) -> int:
    return len(_TOKEN.findall(text.encode(errors="replace")))


@cache
def _template(name: str) -> Template:
    return Template((files(__package__) / "prompts" / f"{name}.txt").read_text("utf-8"))


def fill(name: str, **values: str) -> str:
    return _template(name).substitute(values).strip()


@dataclass(frozen=True)
class Section:
    """Lines in order of worth, and the share of the spare room that they have first call on."""

    lines: Sequence[str]
    share: float


@dataclass(frozen=True)
class Prompt:
    template: str
    required: Mapping[str, str] = field(default_factory=dict)
    optional: Mapping[str, Section] = field(default_factory=dict)

    def within(self, tokens: int) -> str | None:
        """The text, cut to this many tokens. None if what is required does not fit."""
        taken: dict[str, list[str]] = {name: [] for name in self.optional}
        room = spare = tokens - count_tokens(self._text(taken))
        if room < 0:
            return None
        # Each section gets its share, and then whatever the others left.
        for shares in (True, False):
            for name, section in self.optional.items():
                allowed = int(section.share * room) if shares else spare
                for line in section.lines[len(taken[name]) :]:
                    cost = count_tokens(line) + 1
                    if cost > min(allowed, spare):
                        break
                    taken[name].append(line)
                    allowed, spare = allowed - cost, spare - cost
        return self._text(taken)

    def _text(self, taken: Mapping[str, list[str]]) -> str:
        sections = {name: "\n".join(lines) or _NOTHING for name, lines in taken.items()}
        return fill(self.template, **self.required, **sections)


# MERGED The agent's memories as lines for a prompt. No line holds an ID.

_SHOWN_SNAPSHOTS = 6
_SHOWN_EXAMPLES = 100


def rule_lines(rules: Tree) -> str:
    lines = [
        f'id {rule.id}, parent "{above[-1].id if above else "none"}", when "{rule.when or ""}", '
        f"weight {1 if rule.weight is None else rule.weight:g}: {rule.label}"
        if rule.by is None
        else f"id {rule.id}, a curve on {rule.by}"
        for *above, rule in paths(rules)
    ]
    return "\n".join(lines) or "(none)"


def candidate_lines(learner: Learner, profile: Profile) -> list[str]:
    return [
        f'"{condition}" covers {share:.0%}, strength {z:.0f}'
        for condition, share, z in learner.removals(profile.max_drop)
        if z > 0
    ]


def trial_lines(memory: Memory) -> list[str]:
    """Within a step, refusals that cost no trial go first: they are the model's to mend."""
    return [
        f"{one_line(trial.proposal.change, 2000)}: {_fate(trial, memory.rules.in_force)}"
        for step in reversed(memory.actions.steps)
        for trial in sorted(step.outcome.trials, key=lambda trial: trial.tried is not None)
        if trial.proposal.reviews is None
    ]


def _fate(trial: Trial, in_force: Tree) -> str:
    effect = trial.confirmed or trial.tried
    if effect is None:
        return f"refused, as {one_line(trial.why, 200)}"
    fate = "KEPT" if trial.kept else "did not pay"
    if trial.outranked:
        fate = "now in force" if is_carried_out(trial, in_force) else "promising, worth proposing again"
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
