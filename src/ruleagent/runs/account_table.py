"""The table of accounts as it goes back to the caller."""

from html import escape
from typing import Any

import pyarrow as pa

from ruleagent.abuse.listing import HEADINGS, counts_of, headline, lines_of
from ruleagent.io import frames
from ruleagent.report.notebook import html_table

_MOST_LINES = 30


class AccountTable:
    """An Arrow table that a notebook can show. Arrow's own class can be given no such method."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def __getattr__(self, name: str) -> Any:
        if name == "_table":
            raise AttributeError(name)
        return getattr(self._table, name)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)

    def __getitem__(self, key: object) -> Any:
        return self._table[key]

    def __len__(self) -> int:
        return len(self._table)

    def __repr__(self) -> str:
        return f"{headline(counts_of(self._table))}\n{self._table!r}"

    def _repr_html_(self) -> str:
        lines, more = lines_of(self._table, _MOST_LINES)
        words = headline(counts_of(self._table)) + f" {more:,} of them are not shown." * (more > 0)
        return f"<p>{escape(words)}</p>{html_table(lines, HEADINGS) if lines else ''}"


def account_table(frame: Any, table: pa.Table) -> Any:
    result = frames.like(frame, table)
    return AccountTable(table) if result is table else result
