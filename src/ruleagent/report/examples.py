"""A run's example rows as the page shows them: with dates, plain IDs, and the rules that a search finds."""

import re
from itertools import chain

import numpy as np
import pyarrow as pa

from ruleagent.logs.times import (
    ANY_ORDER,
    LEAST_EPOCH,
    as_iso,
    count_time_forms,
    infer_time_unit,
    to_microseconds,
)
from ruleagent.report import Json
from ruleagent.report.wording import bare_id
from ruleagent.rules.reasons import issue_heading
from ruleagent.rules.schema import RuleSet, paths


def examples_for_display(examples: Json, rules: RuleSet, summary: Json) -> Json:
    """The stored examples, ready to show. A weighted row gets the IDs of its rule and of those above it."""
    names, time_column = examples["columns"], summary["data"]["columns"]["time"]
    place = names.index(time_column) if time_column in names else None
    every = chain(examples["lowest"], examples["named"], *examples["of_rules"].values())
    unit = rules.columns.time_unit if rules.columns else None
    dates = {} if place is None else _epochs_as_dates([row["cells"][place] for row in every], unit)
    # The longest first, as one ID may begin another.
    families = sorted(
        ([rule.id for rule in path] for path in paths(rules.rules)), key=lambda ids: -len(ids[-1])
    )

    def readable(row: Json) -> Json:
        cells = list(row["cells"])
        if place is not None:
            cells[place] = re.sub(r"(?<=:\d\d)\.0+\b", "", dates.get(cells[place], cells[place]))
        return row | {"cells": [*map(bare_id, cells[:2]), *cells[2:]]}

    def weighted(row: Json) -> Json:
        own = (ids for ids in families if row["reason"].startswith((f"Rule {ids[-1]} ", f"Rule {ids[-1]}:")))
        return readable(row) | {"rules": next(own, [])}

    def named(row: Json) -> Json:
        # The page has its own words for the issue, and for whether the row was dropped.
        reason = row["reason"].removeprefix(f"{issue_heading(row['issue'])}: ")
        return readable(row) | {"reason": re.sub(r"\. Dropped by rule .*$", "", reason)}

    return examples | {
        "time_place": place,
        "named": list(map(named, examples["named"])),
        "accounts": [line | {"ids": list(map(bare_id, line["ids"]))} for line in examples["accounts"]],
        "lowest": list(map(weighted, examples["lowest"])),
        "of_rules": {name: list(map(weighted, rows)) for name, rows in examples["of_rules"].items()},
    }


def _epochs_as_dates(cells: list[str], unit: str | None) -> dict[str, str]:
    """Maps the cells that hold Unix times to dates in UTC. Small counts and written dates are left out."""
    array = pa.array([cell or None for cell in cells], pa.large_string())
    if (forms := count_time_forms(array))["written"]:
        return {}
    times, _ = to_microseconds(array, unit or infer_time_unit(forms), ANY_ORDER, str)
    dated = np.flatnonzero(times >= LEAST_EPOCH * 1e6)
    return {cells[row]: as_iso(times[row]).replace("T", " ").replace("Z", " UTC") for row in dated}
