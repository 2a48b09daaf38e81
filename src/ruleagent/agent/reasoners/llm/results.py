"""A tool's result as lines of text, within so many tokens."""

from typing import Any

from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.core.lines import one_line

_LONGEST_LINE = 1000
# For the line that says how many were left out of a list.
_TOKENS_FOR_A_CUT = 6


def as_text(result: dict[str, Any], tokens: int) -> str:
    """The longest list loses its last entries first."""
    lists = {key: list(map(_line, value)) for key, value in result.items() if _is_table(value)}
    plain = {
        key: f"{key}: {_line(value)}" for key, value in result.items() if key not in lists and value != []
    }
    costs = {key: [count_tokens(line) + 1 for line in lines] for key, lines in lists.items()}
    totals = {key: sum(each) for key, each in costs.items()}
    room = tokens - sum(count_tokens(line) + 1 for line in plain.values())
    room -= sum(count_tokens(key) + 2 + _TOKENS_FOR_A_CUT for key in lists)
    while sum(totals.values()) > max(room, 0):
        longest = max(totals, key=totals.__getitem__)
        totals[longest] -= costs[longest].pop()
    blocks = {key: _block(key, lines, len(costs[key])) for key, lines in lists.items()} | plain
    text = "\n".join(blocks[key] for key in result if key in blocks)
    while count_tokens(text) > tokens:
        text = text[: len(text) * 9 // 10]
    return text


def _is_table(value: object) -> bool:
    """A list of single words, such as a table's headings, stays on one line."""
    return isinstance(value, list) and not all(isinstance(each, str) and " " not in each for each in value)


def _block(key: str, lines: list[str], shown: int) -> str:
    more = [f"({len(lines) - shown} more)"] if shown < len(lines) else []
    return "\n".join([f"{key}:", *lines[:shown], *more])


def _line(value: object) -> str:
    if isinstance(value, dict):
        return " | ".join(f"{key} {_cell(each)}" for key, each in value.items())
    return " | ".join(map(_cell, value)) if isinstance(value, list) else _cell(value)


def _cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_cell, value))}]"
    return f"{value + 0.0:.10g}" if isinstance(value, float) else one_line(str(value), _LONGEST_LINE)
