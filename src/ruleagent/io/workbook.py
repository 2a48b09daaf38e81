"""Excel workbooks. A sheet is turned into text, and then read like any other table."""

import csv
import io
from dataclasses import replace
from functools import partial
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from ruleagent.core.errors import InputError, empty_log
from ruleagent.core.messages import Private
from ruleagent.io.column_names import names_a_role
from ruleagent.io.delimited import delimited_reader
from ruleagent.io.table import RawTable, joined
from ruleagent.io.text import Text


def read_workbook(data: bytes, path: Path) -> list[RawTable]:
    """The sheet that looks most like a log, and any others with the same header."""
    sheets: dict[str, RawTable] = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in book.sheet_names:
            text = io.StringIO()
            rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            csv.writer(text, lineterminator="\n").writerows(
                [_as_written(cell) for cell in row] if any(cell != "" for cell in row) else [] for row in rows
            )
            sheet = Text(partial(io.BytesIO, text.getvalue().encode()), path.name)
            if text.getvalue().strip() and (pieces := list(delimited_reader(sheet, ",")())):
                sheets[name] = joined(pieces)
    except CalamineError as error:
        raise InputError(
            f"{path} cannot be read as a workbook (", Private(str(error)), "). Save it as CSV."
        ) from None
    if not sheets:
        raise empty_log(path)
    best = max(
        sheets.values(),
        key=lambda sheet: (min(sum(map(names_a_role, sheet.cells.column_names)), 2), sheet.cells.num_rows),
    )
    if len(sheets) == 1:
        return [best]
    chosen = {name: each for name, each in sheets.items() if each.cells.schema == best.cells.schema}
    note = f"Read the sheet(s) {', '.join(chosen)} of the {len(sheets)} in {path.name}."
    names = {name: f"{path.name}:{name}" if len(chosen) > 1 else path.name for name in chosen}
    return [replace(each, name=names[name], notes=(note, *each.notes)) for name, each in chosen.items()]


def _as_written(cell: object) -> str:
    """Excel holds whole numbers as doubles."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
