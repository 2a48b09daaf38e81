"""Text for a language model, cut to fit its context: prompts from templates, and the results of tools."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from string import Template
from typing import Any

from ruleagent.core.errors import one_line

# Errs on the high side: many tokenisers spend a token on each digit, and several on a rare character.
_TOKEN = re.compile(rb"[A-Za-z]{1,6}|[^ ]| (?=[0-9])")
# For the line that says how many entries were left out of a list.
_TOKENS_FOR_A_CUT = 6


def count_tokens(text: str) -> int:
    """A generous estimate of the number of tokens in the text, with no tokeniser."""
    return len(_TOKEN.findall(text.encode(errors="replace")))


def fill(name: str, **values: str) -> str:
    """The named template of the `prompts` folder, with these values put in."""
    template = Template((files(__package__) / "prompts" / f"{name}.txt").read_text("utf-8"))
    return template.substitute(values).strip()


@dataclass(frozen=True)
class Section:
    """Optional lines of a prompt, the most useful first, with their share of the prompt's spare tokens."""

    lines: Sequence[str]
    share: float


@dataclass(frozen=True)
class Prompt:
    """A template's name, with values that must go into it and sections that are cut to fit."""

    template: str
    required: Mapping[str, str] = field(default_factory=dict)
    optional: Mapping[str, Section] = field(default_factory=dict)

    def within(self, tokens: int) -> str | None:
        """The text, cut to this many tokens. None if what is required does not fit."""
        taken: dict[str, list[str]] = {name: [] for name in self.optional}
        room = spare = tokens - count_tokens(self._render(taken))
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
        return self._render(taken)

    def _render(self, taken: Mapping[str, list[str]]) -> str:
        sections = {name: "\n".join(lines) or "(none)" for name, lines in taken.items()}
        return fill(self.template, **self.required, **sections)


def format_result(result: dict[str, Any], tokens: int) -> str:
    """A tool's result as lines of text within so many tokens. The longest list is cut first, from its end."""
    tables = {key: list(map(_format_line, value)) for key, value in result.items() if _is_table(value)}
    others = [key for key, value in result.items() if key not in tables and value != []]
    blocks = {key: f"{key}: {_format_line(result[key])}" for key in others}
    costs = {key: [count_tokens(line) + 1 for line in lines] for key, lines in tables.items()}
    room = tokens - sum(count_tokens(line) + 1 for line in blocks.values())
    room -= sum(count_tokens(key) + 2 + _TOKENS_FOR_A_CUT for key in tables)
    while sum(map(sum, costs.values())) > max(room, 0):
        max(costs.values(), key=sum).pop()
    for key, lines in tables.items():
        shown = len(costs[key])
        more = [f"({len(lines) - shown} more)"] if shown < len(lines) else []
        blocks[key] = "\n".join([f"{key}:", *lines[:shown], *more])
    return clipped("\n".join(blocks[key] for key in result if key in blocks), tokens)


def clipped(text: str, tokens: int) -> str:
    """The start of the text, within so many tokens."""
    while count_tokens(text) > tokens:
        text = text[: len(text) * 9 // 10]
    return text


def _is_table(value: object) -> bool:
    """Whether a value is a list that takes a line for each entry. A list of single words does not."""
    return isinstance(value, list) and not all(isinstance(word, str) and " " not in word for word in value)


def _format_line(value: object) -> str:
    """A value as one line of text, with | between the entries of a dict or a list."""
    if isinstance(value, dict):
        return " | ".join(f"{key} {_format_cell(cell)}" for key, cell in value.items())
    return " | ".join(map(_format_cell, value)) if isinstance(value, list) else _format_cell(value)


def _format_cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_format_cell, value))}]"
    return f"{value + 0.0:.10g}" if isinstance(value, float) else one_line(str(value), 1000)
