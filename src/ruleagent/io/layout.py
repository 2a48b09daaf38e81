"""How a text table is laid out, judged from its first lines: the separator, any titles, and the header."""

import csv
import re
from collections import Counter

from ruleagent.core.errors import InputError
from ruleagent.io.cells import NUMBER_PATTERN
from ruleagent.io.column_names import MADE_UP_NAMES, names_a_role

SPACES = " "
_SEPARATORS = ("\t", "::", ";", ",", "|")
_MOST_TITLE_LINES = 30


def cells_of(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return line.split()
    if separator == "::":
        return line.split("::")
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return line.split(separator)


def find_separator(sample: list[str], name: str) -> str:
    def merit(separator: str) -> tuple[bool, bool, float]:
        rows = [cells_of(line, separator) for line in sample]
        usual, lines = Counter(map(len, rows)).most_common(1)[0]
        # Cells that span lines can hide how wide the rows are.
        has_roles = _role_header(rows) is not None or (separator != SPACES and _role_header(rows[:1]) == 0)
        return has_roles, sum(len(row) > 1 for row in rows) * 2 > len(rows), lines if usual > 1 else 0

    merits = {separator: merit(separator) for separator in (*_SEPARATORS, SPACES)}
    # Spaces come last: they also occur inside the cells of other formats.
    best = max(_SEPARATORS, key=merits.__getitem__)
    if not merits[best][0] and merits[SPACES][0] and merits[SPACES][2] >= merits[best][2]:
        return SPACES
    for separator in (best, SPACES):
        if any(merits[separator][:2]):
            return separator
    raise InputError(
        f"{name} has only one column. A log needs a user and an item in each row, "
        "separated by commas, tabs, semicolons, bars or spaces."
    )


def _role_header(rows: list[list[str]]) -> int | None:
    """The first row that names two roles and is as wide as the rows after it."""
    for index, row in enumerate(rows[:_MOST_TITLE_LINES]):
        below = [len(each) for each in rows[index + 1 :]]
        if len(row) > 1 and (not below or len(row) in below) and sum(map(names_a_role, row[:200])) >= 2:
            return index
    return None


def count_title_rows(rows: list[list[str]]) -> int:
    """Rows above the header, when none of them could be a row of the table."""
    filled = [sum(map(bool, row)) for row in rows]
    if (index := _role_header(rows)) is not None:
        above = zip(rows[:index], filled, strict=False)
        return (
            index if all(count < filled[index] or len(row) != len(rows[index]) for row, count in above) else 0
        )
    index = next((index for index, count in enumerate(filled[:_MOST_TITLE_LINES]) if count > 1), 0)
    return index if is_header(rows[index], rows[index + 1 :]) else 0


def is_header(first: list[str], rest: list[list[str]]) -> bool:
    if sum(map(names_a_role, first)) >= 2 or first[:2] == MADE_UP_NAMES:
        return True
    if any(re.match(NUMBER_PATTERN, cell) for cell in first):
        return False
    # A name stands out from its column: it does not recur, and lacks the digits that the values have.
    columns = list(zip(*(row for row in rest if len(row) == len(first) and row != first), strict=True))
    if any(cell and cell in column for cell, column in zip(first, columns, strict=False)):
        return False
    return (
        any(map(names_a_role, first))
        or not any(re.search(r"\d", cell) for cell in first)
        or any(
            cell and all(re.match(NUMBER_PATTERN, value) for value in column)
            for cell, column in zip(first, columns, strict=False)
        )
    )


def is_adjacency_list(rows: list[list[str]]) -> bool:
    """One user a line, then their items: lines differ in length, and no user comes twice."""
    return (
        len({len(row) for row in rows}) > 2
        and len({row[0] for row in rows}) == len(rows)
        and not any(map(names_a_role, rows[0]))
        and _role_header(rows) is None
    )
