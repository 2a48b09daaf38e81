"""Filling a prompt's template with as many lines as the model's context allows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from string import Template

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
