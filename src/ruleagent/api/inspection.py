"""The public functions that look at a log with no rules or training: `inspect` and `sample`."""

import os
from typing import Any, Unpack

import numpy as np
import pyarrow.compute as pc
import yaml

from ruleagent.core.errors import InputError, unredacted
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import LogOptions, SampleOptions, Settings
from ruleagent.logs.events import Pairs
from ruleagent.logs.formats import frames
from ruleagent.logs.formats.reading import Source, read_table
from ruleagent.logs.formats.writing import (
    checked_destination,
    is_parquet,
    write_file,
)
from ruleagent.logs.side_tables import side_sources
from ruleagent.report.wording import html_table
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.runs.steps.inputs import read_inputs, read_log, row_filter
from ruleagent.runs.steps.notes import notes_on_inputs
from ruleagent.runs.steps.splitting import split_inputs


class _Inspection(dict[str, Any]):
    """The dict that `inspect` returns, which a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return html_table([*inspection_lines(self), *(("Note", note) for note in self["notes"])])


# PyYAML goes by the exact type, and a program may dump what `inspect` gives.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(_Inspection, yaml.SafeDumper.represent_dict)


def inspect(
    log: Source, *, items: Source = None, users: Source = None, **options: Unpack[LogOptions]
) -> dict[str, Any]:
    """Show how a log will be read, without training anything.

    Args:
        log: A path, or a pandas, Polars or Arrow table. Of a Spark frame, only a sample of whole users is
            brought here.
        items: A table with a row for each item, as for `discover`.
        users: A table with a row for each user, likewise.
        **options: The command's flags, with underscores.

    Returns:
        The counts, the columns' roles, the range of times, skipped rows by cause, the split, the signals that
        a search would use, each column that it would not and why, and any notes. In a notebook, it shows as a
        table.
    """
    settings = Settings.from_options(options, LogOptions)
    inputs = read_inputs(log, settings, sides=side_sources(items, users))
    split = split_inputs(inputs, settings)
    report = inputs.describe() | {"split": split.describe()}
    if inputs.on_target is not None:
        report["target"] = {
            "condition": settings.target,
            "matching_pairs": int(inputs.on_target.sum()),
            "scored_users": report["split"]["test"]["scored_users"],
        }
    ignored = inputs.pairs.events.ignored(settings.ignore)
    signals = inputs.matcher.signals.searchable(ignored)
    report["unused_columns"] = inputs.matcher.signals.unused_columns(ignored)
    notes = list(map(unredacted, notes_on_inputs(split)))
    return _Inspection(report, signals=list(map(write_term, signals)), notes=notes)


def inspection_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    """The result of `inspect` as (label, text) lines for a terminal or a notebook, without its notes."""
    split = report["split"]
    skipped = ", ".join(f"{count:,} {cause}" for cause, count in report["skipped_by_cause"].items())
    lines = [("Rows", f"{report['rows']:,}"), ("Skipped", skipped or "0")]
    lines += [(name.capitalize(), f"{report[name]:,}") for name in ("users", "items", "pairs")]
    lines += [(f"{role.capitalize()} column", name or "none") for role, name in report["columns"].items()]
    if report["time_range"]:
        lines.append(("Times", " to ".join(report["time_range"])))
    for side, table in report.get("side_tables", {}).items():
        text = f"{table['name']}, by {table['id']}: {', '.join(table['columns']) or 'no other column'}"
        lines.append((f"{side.capitalize().removesuffix('s')} table", text))
    if target := report.get("target"):
        matching = target["matching_pairs"]
        lines.append(
            ("Target", f"{target['condition']} matches {matching:,} pairs ({matching / report['pairs']:.1%})")
        )
    in_validation, in_test = (split[part]["scored_users"] for part in ("validation", "test"))
    scored = f"{in_validation:,} users can be scored in validation, {in_test:,} in test"
    kind = split["kind"] + (f", with a horizon of {split['horizon']}" if split["horizon"] else "")
    kind += ", in place of a backtest" * split["fell_back"]
    lines += [("Split", f"{kind}: {scored}"), ("Signals", ", ".join(report["signals"]))]
    return lines + [("Not used", f"{name}: {why}") for name, why in report["unused_columns"].items()]


def sample(
    log: Source,
    *,
    items: Source = None,
    users: Source = None,
    top_users: int = 100,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[SampleOptions],
) -> Any:
    """Take the paper's dense subset: all rows of the users with the most items.

    Args:
        log: A path, or a pandas, Polars or Arrow table.
        items: A table of items, for `keep` and `derive`.
        users: A table of users, likewise.
        top_users: How many users to take. Of equals, the first IDs as text.
        out: A `.parquet`, `.csv` or `.tsv` file to write as well.
        overwrite: Replace that file if it exists.
        progress: Called with a `Progress` as the work goes on.
        **options: The command's flags, with underscores.

    Returns:
        The rows, as the kind of frame that went in, or as Arrow for a path.
    """
    if top_users < 1:
        raise InputError(f"Cannot take {top_users} users. Ask for 1 or more.")
    settings = Settings.from_options(options, SampleOptions)
    file = checked_destination(out, overwrite, log, items, users)
    read, reporter = read_log(read_table(log), settings, (), side_sources(items, users)), Reporter(progress)
    reporter.note(*read.notes)
    read = row_filter(read, settings.keep)(read)
    pairs = Pairs(read.events())
    busiest = np.argsort(-np.diff(pairs.interactions.offsets), kind="stable")[:top_users]
    chosen = np.asarray(pc.is_in(read.rows.users.decode(), pairs.user_ids.take(busiest)))
    typed = read.typed
    if file is not None:
        table = typed if is_parquet(file.name) else read.raw.cells
        reporter.note(*write_file([table.filter(chosen)], file))
    return frames.to_extended_frame(read.raw.frame, typed, [], chosen)
