"""Example rows as the page shows them: with dates, and with the rule that decided each."""

import numpy as np
import pyarrow as pa

from ruleagent.data.dates import ANY_ORDER
from ruleagent.data.times import LEAST_EPOCH, as_iso, tally, to_microseconds, unit_of
from ruleagent.report import Json
from ruleagent.rules.schema import RuleSet


def for_reading(examples: Json, rules: RuleSet, time_column: str | None) -> Json:
    names = examples["columns"]
    place = names.index(time_column) if time_column in names else None
    every = [*examples["lowest"], *(row for rows in examples["of_rules"].values() for row in rows)]
    unit = rules.columns.time_unit if rules.columns else None
    dates = {} if place is None else _dates([row["cells"][place] for row in every], unit)
    # The longest first, as one ID may begin another.
    ids = sorted((rule.id for rule in rules.walk()), key=len, reverse=True)

    def shown(row: Json) -> Json:
        cells = [dates.get(cell, cell) if at == place else cell for at, cell in enumerate(row["cells"])]
        deciding = (each for each in ids if row["reason"].startswith((f"Rule {each} ", f"Rule {each}:")))
        return row | {"cells": cells, "rule": next(deciding, "")}

    return examples | {
        "time_place": place,
        "lowest": list(map(shown, examples["lowest"])),
        "of_rules": {name: list(map(shown, rows)) for name, rows in examples["of_rules"].items()},
    }


def _dates(cells: list[str], unit: str | None) -> dict[str, str]:
    """For times that are written as numbers, and are more than a count."""
    array = pa.array([cell or None for cell in cells], pa.large_string())
    if (forms := tally(array))["written"]:
        return {}
    times, _ = to_microseconds(array, unit or unit_of(forms), ANY_ORDER, str)
    dated = np.flatnonzero(times >= LEAST_EPOCH * 1e6)
    return {cells[row]: as_iso(times[row]).replace("T", " ").replace("Z", " UTC") for row in dated}
