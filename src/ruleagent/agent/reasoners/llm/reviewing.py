"""Confidence reflection by the model: which pairs it is shown, in what batches, and what that costs."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ruleagent.agent.memory import ConfidenceEntry, Memory
from ruleagent.agent.reasoners.llm import prompt_lines
from ruleagent.agent.reasoners.llm.client import Question
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section
from ruleagent.agent.reasoners.llm.replies import ConfidenceReflection

# What one pair takes of the context, in the prompt and the reply, with its share of the rest.
_TOKENS_PER_PAIR = 256
_LARGEST_BATCH = 64


class ReviewQueue:
    """The least certain pairs first. None comes up twice, unless all are reviewed each time."""

    def __init__(self, wanted: int | Literal["all"], pairs: int) -> None:
        self._repeats = wanted == "all"
        self.size = pairs if wanted == "all" else min(wanted, pairs)
        self._shown = np.zeros(pairs, bool)

    def calls(self, context: int) -> int:
        return math.ceil(self.size / _batch_size(context))

    def next_batches(self, memory: Memory, context: int) -> list[list[ConfidenceEntry]]:
        order = memory.confidence.least_certain_first()
        chosen = order if self._repeats else order[~self._shown[order]][: self.size]
        self._shown[chosen] = True
        entries, size = memory.confidence.entries(chosen), _batch_size(context)
        return [entries[start : start + size] for start in range(0, len(entries), size)]


def _batch_size(context: int) -> int:
    return min(max(context // _TOKENS_PER_PAIR, 1), _LARGEST_BATCH)


def question_on(
    batch: Sequence[ConfidenceEntry], system: str, rules: str, typical: str
) -> Question[ConfidenceReflection]:
    """Pairs go by their place in the batch, never by ID."""
    numbers = range(1, len(batch) + 1)

    def check(reply: ConfidenceReflection) -> str | None:
        scored = {review.pair for review in reply.reviews}
        return None if scored and scored <= set(numbers) else f"it must score the pairs 1 to {len(batch)}"

    prompt = Prompt(
        "confidence_reflection",
        {"pairs": prompt_lines.pair_lines(batch), "typical": typical},
        {"rules": Section(rules.splitlines(), 1)},
    )
    return Question(system, prompt, ConfidenceReflection, check=check)
