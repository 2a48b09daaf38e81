"""The public function that finds the accounts that do not belong."""

import os
from pathlib import Path
from typing import Any, Unpack

from ruleagent.core.errors import InputError
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import AccountOptions, Settings
from ruleagent.data.side_tables import side_sources
from ruleagent.io.files import check_file_destination
from ruleagent.io.frames import is_spark
from ruleagent.io.reading import Source, source_files
from ruleagent.io.writing import is_parquet, with_formulas_escaped, write_file
from ruleagent.runs.account_table import account_table
from ruleagent.workflow.accounts import find_accounts
from ruleagent.workflow.notes import headline, notes_on_reading
from ruleagent.workflow.reading import read_inputs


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
