"""The public functions that look for what is wrong with a log: `audit` and `accounts`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from html import escape
from typing import Any, Unpack

import pyarrow as pa

from ruleagent.auditing.listing import audit_headline
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import DEFAULT_DROPS, AccountOptions, AuditOptions, Settings
from ruleagent.logs.formats import frames
from ruleagent.logs.formats.reading import Source
from ruleagent.logs.formats.writing import (
    atomic_write,
    checked_destination,
    is_parquet,
    with_formulas_escaped,
    write_file,
)
from ruleagent.logs.side_tables import side_sources
from ruleagent.report.wording import html_table
from ruleagent.rules.schema import RuleSet
from ruleagent.runs.rows import RowIssues, account_table
from ruleagent.runs.steps.cleaning import Cleaner, accounts_table, log_to_audit, report_accounts
from ruleagent.runs.steps.inputs import Inputs, read_inputs
from ruleagent.runs.steps.notes import describe_inputs, notes_on_reading


@dataclass(eq=False)
class Audit:
    """What `audit` returns; not constructed directly. In a notebook, it shows as a table of its findings.

    Attributes:
        summary: What `--json` prints: the counts of rows, and under `findings` each one's `issue`, `rows`,
            `evidence`, `examples`, `advice`, the condition `when` that selects its rows, and the
            `dropped_rows` among them that `rules` would take.
        rules: A `RuleSet` with the drop rules of the kinds that `drop` names, for `apply` and `export`.
    """

    summary: dict[str, Any]
    rules: RuleSet
    _issues: RowIssues
    _accounts: Callable[[], pa.Table]

    @cached_property
    def rows(self) -> Any:
        """Every input row, in order, with `ra_issue` and `ra_reason`, as the kind of frame that went in."""
        table = pa.concat_tables(self._issues.beside(self._issues.log.typed))
        return frames.to_extended_frame(self._issues.log.raw.frame, table, ["ra_issue", "ra_reason"])

    @cached_property
    def accounts(self) -> Any:
        """What `ruleagent.accounts` gives for the log."""
        return account_table(self._issues.log.raw.frame, self._accounts())

    def __repr__(self) -> str:
        lines = (f"{found['issue']}: {found['evidence']}" for found in self.summary["findings"])
        return "\n".join([audit_headline(self.summary), *lines])

    def _repr_html_(self) -> str:
        lines = [
            [own["issue"], f"{own['rows']:,}", own["evidence"], own["advice"]]
            for own in self.summary["findings"]
        ]
        table = html_table(lines, ("Issue", "Rows", "Evidence", "What to do")) if lines else ""
        return f"<p>{escape(audit_headline(self.summary))}</p>{table}"


def audit(
    log: Source,
    *,
    items: Source = None,
    users: Source = None,
    out: str | os.PathLike[str] | None = None,
    rules_out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[AuditOptions],
) -> Audit:
    """Find what is wrong with a log: duplicates, returns, fees, bots and more. Nothing is trained.

    Args:
        log: A path, or a pandas, Polars or Arrow table.
        items: A table of items, whose titles then stand in the evidence. Its columns serve `keep`.
        users: A table of users, for `keep`.
        out: A `.parquet`, `.csv` or `.tsv` file for every input row, with `ra_issue` and `ra_reason`.
        rules_out: A rule file to write, with the drop rules of the kinds that `drop` names.
        overwrite: Replace those files if they exist.
        progress: Called with a `Progress` as the work goes on.
        **options: The command's flags, with underscores, such as `drop`, `keep` and `user_col`.
    """
    settings, reporter = Settings.from_options(options, AuditOptions), Reporter(progress)
    file = checked_destination(out, overwrite, log, items, users)
    rule_file = checked_destination(rules_out, overwrite, log, items, users, is_table=False)
    if file and rule_file and file.resolve() == rule_file.resolve():
        raise InputError("--out and --rules-out name one file. Give each its own.")
    read = _read(log, items, users, settings, reporter)
    cleaner = Cleaner.of(read, settings, reporter, (), settings.issues_to_drop(DEFAULT_DROPS))
    issues, findings = RowIssues.of(read.log, cleaner.audit), cleaner.describe_findings()
    facts = read.describe()
    summary = {name: facts[name] for name in ("rows", "skipped_rows", "columns")}
    summary |= {
        "named_rows": sum(own["rows"] for own in findings),
        "findings": findings,
        "notes": reporter.notes,
    }
    rules = read.rule_set(settings).model_copy(update={"drop": cleaner.rules})
    if file is not None:
        cells = read.log.typed if is_parquet(file.name) else read.log.raw.cells
        reporter.note(*write_file(issues.beside(cells), file))
    if rule_file is not None:
        with atomic_write(rule_file) as opened:
            opened.write(rules.to_yaml().encode())
    return Audit(summary, rules, issues, partial(accounts_table, read, cleaner.audit.accounts))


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
    file = checked_destination(out, overwrite, log, items, users)
    read = _read(log, items, users, settings, reporter)
    reporter.tell("doing", "Looking for accounts that do not belong")
    findings = log_to_audit(read, settings, read.pairs).judge_accounts()
    report_accounts(read, findings, reporter)
    table = accounts_table(read, findings)
    if file is not None:
        write_file([table if is_parquet(file.name) else with_formulas_escaped(table)], file)
    return account_table(read.log.raw.frame, table)


def _read(log: Source, items: Source, users: Source, settings: Settings, reporter: Reporter) -> Inputs:
    """Reads a whole log into memory, and reports how."""
    if frames.is_spark(log):
        raise InputError("A log is audited in memory. Pass the Spark frame's toArrow(), or its files.")
    reporter.tell("doing", "Reading the log")
    read = read_inputs(log, settings, sides=side_sources(items, users))
    reporter.tell("result", describe_inputs(read))
    reporter.note(*notes_on_reading(read.log))
    return read
