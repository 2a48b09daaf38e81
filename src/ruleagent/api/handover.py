"""The public functions that hand a cleaned log to another library: `to_matrix` and `to_recbole`."""

import json
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix, save_npz

from ruleagent.core.arrays import Floats, Mask
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import ReadOptions, Settings
from ruleagent.logs.events import Pairs
from ruleagent.logs.formats.cells import plain_array
from ruleagent.logs.formats.reading import Source, read_table, source_files
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.formats.writing import atomic_write, check_file_destination, write_tables
from ruleagent.logs.log import Log, id_type, interpret
from ruleagent.logs.numbers import parse_cells
from ruleagent.logs.values import Numbers, to_values
from ruleagent.rules.schema import Rules, rule_set_of
from ruleagent.runs.run import Run, read_run, scored_table

_IGNORED_BY_RECBOLE = (
    "RecBole's models ignore ra_weight, so only the rows of weight 0 are cleaned, and the verdict does not "
    "hold for them. Multiply your model's loss by that field, or hand the matrix to implicit's ALS."
)


@dataclass(frozen=True, eq=False)
class Matrix:
    """A cleaned log for implicit and LightFM, as `to_matrix` gives it.

    Attributes:
        weights: Users by items, with each pair's `ra_weight` scaled to mean 1, as in the verdict. A pair
            of weight 0 has no entry, so another library may recommend its item again. Its user and its item
            keep their places.
        user_ids: The ID of each row.
        item_ids: The ID of each column.
    """

    weights: csr_matrix
    user_ids: list[Any]
    item_ids: list[Any]

    def confidence(self, alpha: float) -> csr_matrix:
        """`1 + alpha * weights`, for implicit's ALS. A bare weight below 1 would count less than no row."""
        if not 0 <= alpha < np.inf:
            raise InputError(f"alpha is {alpha}. Pass a number of 0 or more, such as 10.")
        confidence = self.weights.copy()
        confidence.data = 1 + np.float32(alpha) * confidence.data
        return confidence

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a `.npz` file for `scipy.sparse.load_npz`, and beside it the IDs as `.ids.json`."""
        matrix = Path(path).expanduser()
        ids = matrix.with_suffix(".ids.json")
        for file in (matrix, ids):
            check_file_destination(file, overwrite, ())
        with atomic_write(matrix) as numbers, atomic_write(ids) as names:
            save_npz(numbers, self.weights)
            names.write(json.dumps({"users": self.user_ids, "items": self.item_ids}).encode())


def to_matrix(
    scored: Source,
    *,
    rules: Rules | None = None,
    progress: Listener | None = None,
    **options: Unpack[ReadOptions],
) -> Matrix:
    """Give the cleaned log as a SciPy matrix of users by items, for implicit and LightFM.

    Args:
        scored: A `Run`, a run folder, or a frame or file that has `ra_weight`, such as `apply` gives.
        rules: A rule file or a `RuleSet` that names the user and item columns. A run, and Parquet from
            `apply`, know their own.
        progress: Called with a `Progress` as the work goes on.
        **options: The flags for the columns and how they are written, with underscores.
    """
    log, pairs, weights = _read_weighted_pairs(scored, rules, progress, options)
    roles = log.rows.roles
    users, items = (
        ids.cast(id_type(log, name)).to_pylist()
        for ids, name in ((pairs.user_ids, roles.user), (pairs.item_ids, roles.item))
    )
    return Matrix(csr_matrix(pairs.interactions.matrix(weights)), users, items)


def to_recbole(
    scored: Source,
    path: str | os.PathLike[str],
    *,
    rules: Rules | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[ReadOptions],
) -> None:
    """Write the cleaned log as a RecBole `.inter` file.

    It has a row for each pair above weight 0: `user_id`, `item_id`, `ra_weight` scaled to mean 1, and its
    last `timestamp` in seconds. Rows are in the order of time, as RecBole rounds times to 32 bits and
    leaves ties as they are.

    RecBole looks for `DATA_PATH/NAME/NAME.inter`, and loads only the fields that you list: `load_col: {inter:
    [user_id, item_id, timestamp, ra_weight]}`. Its models do not weight their loss by that field, so a
    warning says when the weights differ.

    Args:
        scored: As for `to_matrix`.
        path: The file to write.
        rules: As for `to_matrix`.
        overwrite: Replace that file if it exists.
        progress: Called with a `Progress` as the work goes on.
        **options: As for `to_matrix`.
    """
    file = Path(path).expanduser()
    check_file_destination(file, overwrite, source_files(scored))
    _, pairs, weights = _read_weighted_pairs(scored, rules, progress, options)
    data, times = pairs.interactions, pairs.events.times
    columns = {
        "user_id:token": pairs.user_ids.take(data.users),
        "item_id:token": pairs.item_ids.take(data.items),
        "ra_weight:float": weights,
    } | ({} if times is None else {"timestamp:float": pairs.latest(times / 1e6)})
    # RecBole holds times as 32-bit floats, and leaves those that then tie in the order of the file.
    order = np.arange(len(pairs)) if times is None else np.argsort(times[pairs.last_event], kind="stable")
    with atomic_write(file) as opened:
        write_tables([pa.table(columns).take(order[weights[order] > 0])], opened, ".tsv")
    if len(np.unique(weights[weights > 0])) > 1:
        warnings.warn(_IGNORED_BY_RECBOLE, stacklevel=2)


def _read_weighted_pairs(
    scored: Source, rules: Rules | None, progress: Listener | None, options: ReadOptions
) -> tuple[Log, Pairs, Floats]:
    """Reads a scored log, and gives it with its user-item pairs and their weights, scaled to mean 1."""
    settings, reporter = Settings.from_options(options, ReadOptions), Reporter(progress)
    if isinstance(scored, str | os.PathLike) and Path(scored, "summary.json").expanduser().is_file():
        scored = read_run(Path(scored).expanduser())
    if isinstance(scored, Run):
        if (tuned := scored.summary["arms"]["cleaned"])["model"] == "als":
            reporter.note(
                f"The verdict's ALS trained on 1 + {tuned['confidence']:g} * weight, with "
                f"{tuned['dimension']} factors and a regularisation of {tuned['regularisation']:g}."
            )
        table, columns = scored_table(scored)
        raw, settings = RawTable.of(table, "the run"), columns.fill_settings(settings, table.column_names)
    else:
        raw, remembered = read_table(scored), None if rules is None else rule_set_of(rules).columns
        settings = remembered.fill_settings(settings, raw.cells.column_names) if remembered else settings
    given = raw.cells["ra_weight"] if "ra_weight" in raw.cells.column_names else None
    weights = None if given is None else to_values(parse_cells(plain_array(given), "point"))
    if not isinstance(weights, Numbers) or weights.missing.all():
        raise InputError(f"{raw.name} has no numbers under ra_weight. Pass a run, or the result of apply.")
    # Skipped rows go first, as their cells need not be readable. So do dropped ones, which are in no pair.
    judged = np.flatnonzero(~weights.missing & ~_is_dropped(raw, weights))
    log = interpret(raw.take(judged), settings)
    pairs = Pairs(log.events())
    weights = weights.take(judged)
    if not log.usable.all() or pairs.varies(weights):
        roles = log.rows.roles
        raise InputError(
            f"With {roles.user!r} as the user and {roles.item!r} as the item, a weighted row of "
            f"{raw.name} is unusable, or a pair has two weights. Pass --user-col and --item-col, "
            "or --rules. For several days, apply the rules to all of them together."
        )
    reporter.note(*log.notes)
    by_pair = pairs.latest(weights.values)
    return log, pairs, by_pair / by_pair[by_pair > 0].mean() if by_pair.any() else by_pair


def _is_dropped(raw: RawTable, weights: Numbers) -> Mask:
    """Marks the rows of a scored log that a drop rule took: they have an issue, and weight 0."""
    if "ra_issue" not in raw.column_names:
        return np.zeros(len(weights.values), bool)
    return np.asarray(~to_values(plain_array(raw.cells["ra_issue"])).missing & (weights.values == 0))
