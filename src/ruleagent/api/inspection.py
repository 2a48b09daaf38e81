"""The public function that shows how a log is read."""

import os
from pathlib import Path
from typing import Any, Unpack

import yaml

from ruleagent.core.errors import InputError, revealed
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import AccountOptions, LogOptions, Settings
from ruleagent.logs.formats.frames import is_spark
from ruleagent.logs.formats.reading import Source, source_files
from ruleagent.logs.formats.writing import (
    check_file_destination,
    is_parquet,
    with_formulas_escaped,
    write_file,
)
from ruleagent.logs.side_tables import side_sources
from ruleagent.report.wording import html_table
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.runs.rows import account_table
from ruleagent.runs.steps.accounts import find_accounts
from ruleagent.runs.steps.inputs import read_inputs
from ruleagent.runs.steps.notes import headline, notes_on_inputs, notes_on_reading
from ruleagent.runs.steps.splitting import split_inputs


class _Inspection(dict[str, Any]):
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
    report = inputs.facts() | {"split": split.facts()}
    if inputs.on_target is not None:
        report["target"] = {
            "condition": settings.target,
            "matching_pairs": int(inputs.on_target.sum()),
            "scored_users": report["split"]["test"]["scored_users"],
        }
    ignored = inputs.pairs.events.ignored(settings.ignore)
    signals = inputs.matcher.signals.searchable(ignored)
    report["unused_columns"] = inputs.matcher.signals.unused_columns(ignored)
    return _Inspection(
        report,
        signals=list(map(write_term, signals)),
        notes=list(map(revealed, notes_on_inputs(inputs, split, settings.horizon))),
    )


def inspection_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    """All but the notes, as a terminal and a notebook show it."""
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


# MERGED The public function that finds the accounts that do not belong.


def accounts(
    log: Source,
    *,
    items: Source = None,
    users: Source = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[AccountOptions],
) -> Any:
    """Find bots, crawlers and rings, each judged against the log's own accounts. Nothing is trained.

    Args:
        log: A path, or a pandas, Polars or Arrow table. Times and ratings are used if it has them.
        items: A table of items, whose titles then stand in reasons. Its columns serve `keep`.
        users: A table of users, for `keep`.
        out: A `.parquet`, `.csv` or `.tsv` file to write as well. In text, an apostrophe goes before a cell
            that a spreadsheet would run as a formula.
        overwrite: Replace that file if it exists.
        progress: Called with a `Progress` as the work goes on.
        **options: The command's flags, with underscores, such as `rating_col`, `keep` and `user_col`.

    Returns:
        A row for each account, the most suspicious first, with its ID, `ra_suspicion`, `ra_flagged`,
        `ra_kind`, `ra_group` and `ra_reason`. It is a pandas or Polars frame if the log was. Otherwise it
        stands in for an Arrow table, which `pyarrow.table` takes out of it.
    """
    settings, reporter = Settings.from_options(options, AccountOptions), Reporter(progress)
    if is_spark(log):
        raise InputError("Accounts are compared in memory. Pass the Spark frame's toArrow(), or its files.")
    file = None if out is None else Path(out).expanduser()
    if file is not None:
        is_parquet(file.name)
        inputs = [path for each in (log, items, users) for path in source_files(each)]
        check_file_destination(file, overwrite, inputs)
    reporter.tell("doing", "Reading the log")
    read = read_inputs(log, settings, sides=side_sources(items, users))
    reporter.tell("result", headline(read))
    reporter.note(*notes_on_reading(read.log))
    table = find_accounts(read, settings, reporter).table
    if file is not None:
        write_file([table if is_parquet(file.name) else with_formulas_escaped(table)], file)
    return account_table(read.log.raw.frame, table)
