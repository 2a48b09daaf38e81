"""The public functions that put known rules to work: `apply` and `export`."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from ruleagent.core.errors import DriftError, DriftWarning, InputError
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import DEFAULT_SIGNALS_TABLE, DEFAULT_TABLE, ApplyOptions, JoinOptions, Settings
from ruleagent.logs.dialects import dialect_named
from ruleagent.logs.formats import frames
from ruleagent.logs.formats.reading import Source
from ruleagent.logs.formats.writing import checked_destination, is_parquet, write_file
from ruleagent.logs.inference import RESULT_COLUMNS
from ruleagent.logs.side_tables import side_sources
from ruleagent.logs.times import iso_microseconds
from ruleagent.rules.editing import freeze_percentiles, with_accounts_dropped, without_model_rules
from ruleagent.rules.schema import Rules, RuleSet, rule_set_of
from ruleagent.rules.signals.behaviour import DATED
from ruleagent.rules.signals.catalogue import FIT
from ruleagent.scoring.drift import Drift, require_drift_baseline
from ruleagent.scoring.local import apply_locally
from ruleagent.scoring.spark import SparkScorer
from ruleagent.scoring.sql.dbt import DbtModel
from ruleagent.scoring.sql.export import TableNames, export_query
from ruleagent.scoring.sql.needs import Requirements


def apply(
    rules: Rules,
    log: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    history: Source = None,
    items: Source = None,
    users: Source = None,
    as_of: str | date | None = None,
    freeze: bool = False,
    fail_on_drift: bool = False,
    omit_loss_rules: bool = False,
    signals: Any = None,
    signals_out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[ApplyOptions],
) -> Any:
    """Give every row of a log its `ra_confidence`, `ra_weight`, `ra_rule`, `ra_reason` and `ra_issue`.

    Rows come back in their order, and one that a drop rule takes has weight 0. On a run's own log the weights
    are that run's, apart from a language model's reviews of single pairs; if the run had a `valid` file, pass
    it as `history`. A missing column is named before any work starts. A value in a rule that no cell holds
    gets a note, with the nearest values.

    Rules on columns and behaviour run out of core, with 1 GB of working memory a thread and the rest in
    `TMPDIR`. Only xlsx, JSON arrays, packed Parquet and side tables are read whole.

    Rules on `fit` or loss history first train their models in memory, and `ra_confidence` then ranks by
    `fit`, as a run's does. Without such rules `fit` is taken as 0.5, so every row that the rules do not call
    noise has a confidence of 0.75.

    For a Spark frame, the result is lazy and no rows are collected. `history` is then a Spark frame too.
    `items` and `users` may be Spark frames, files or local frames; they are joined as by `export`, so a fault
    may show only when the result is computed. Rules on `fit`, loss history or accounts need `signals` or
    `omit_loss_rules`. A percentile makes Spark compute the signals a second time, which `freeze` spares.

    Args:
        rules: A rule file or a `RuleSet`.
        log: A path, or a pandas, Polars, Arrow or Spark frame.
        out: A `.parquet`, `.csv` or `.tsv` file to write. The log is then never held in memory.
        history: Earlier rows, which signals and percentiles cover too. They are not in the result, and any
            that the log has too count once. One day alone would distort `user_pairs`, gaps and repeats.
        items: A table with a row for each item, for rules that read its columns. They are not in the result.
        users: A table with a row for each user, likewise.
        as_of: The date or time that `age_days`, `item_age_days`, `item_idle_days` and `item_recent_share`
            count from, in place of the log's last event. It is in UTC unless it has a zone. A later pair has
            the age 0.
        freeze: Hold percentiles at the values that they had where the rules were found.
        fail_on_drift: Raise `DriftError`, in place of a `DriftWarning`, if a rule's effect has shifted. A
            Spark frame is checked for drift only with this, as the check runs a job.
        omit_loss_rules: Leave out the rules that read loss history, `fit` or an account's suspicion.
        signals: For a Spark frame, the model's signals that `signals_out` wrote, as a Spark frame.
        signals_out: A file to write the model's signals to, for an exported query or Spark to join.
        overwrite: Replace files that exist.
        progress: Called with a `Progress` as the work goes on.
        **options: `user_col`, `item_col`, `time_col`, `clock_col`, `date_order`, `decimal`, `time_unit`,
            `items_id`, `users_id` and `threads`.

    Returns:
        The log with its results, as the kind of frame that went in, or as Arrow for a path. With `out`, the
        summary that `--json` prints instead: counts of rows, and each rule's share of pairs before and now.
    """
    settings, reporter = Settings.from_options(options, ApplyOptions), Reporter(progress)
    wanted, now, notes = _prepare_rules(rules, as_of, freeze, omit_loss_rules)
    sides = side_sources(items, users)
    if fail_on_drift:
        require_drift_baseline(wanted)
    if frames.is_spark(log):
        if out is not None or signals_out is not None:
            raise InputError(
                "For a Spark frame, leave out out and signals_out. Write the frame that comes back."
            )
        cluster = SparkScorer(wanted, log, history, sides, signals, settings, now)
        reporter.note(*notes, *cluster.notes)
        shares = cluster.measure_drift() if fail_on_drift else []
        scored = cluster.scored_frame()
        _report_drift(shares, fail_on_drift, scored)
        return scored
    if signals is not None:
        raise InputError("signals is for a Spark frame. Here they are computed, so leave it out.")
    if signals_out is not None and not Requirements.of(wanted).stored_signals:
        raise InputError(
            "No rule reads loss history or fit, or suspects accounts, so there are no signals to write. "
            "Leave out --signals-out."
        )
    inputs = (log, history, rules, items, users)
    file, signals_file = (checked_destination(path, overwrite, *inputs) for path in (out, signals_out))
    if file and signals_file and file.resolve() == signals_file.resolve():
        raise InputError("--out and --signals-out name one file. Give each its own.")

    typed = file is None or is_parquet(file.name)
    with apply_locally(wanted, log, history, sides, settings, typed, reporter, now) as result:
        reporter.note(*notes)
        if signals_file is not None:
            write_file([result.stored_signals], signals_file)
        if file is None:
            outcome = frames.to_extended_frame(
                result.frame, pa.concat_tables(result.scored_pieces()), RESULT_COLUMNS
            )
        else:
            reporter.note(*write_file(result.scored_pieces(), file))
            outcome = result.summary()
    _report_drift(result.drift, fail_on_drift, outcome)
    return outcome


def export(
    rules: Rules,
    *,
    dialect: str,
    typed: bool = False,
    dbt: str | os.PathLike[str] | None = None,
    table: str = DEFAULT_TABLE,
    history_table: str | None = None,
    items_table: str | None = None,
    users_table: str | None = None,
    signals_table: str = DEFAULT_SIGNALS_TABLE,
    as_of: str | date | None = None,
    freeze: bool = False,
    omit_loss_rules: bool = False,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[JoinOptions],
) -> str:
    """Write one SQL query that computes the signals, and gives each row its `ra_weight` and `ra_rule`.

    With drop rules, it gives `ra_issue` too. Whatever was assumed or left out is said in the query's opening
    comment, and to `progress`.

    With `typed`, the query is short and parses no cell. Each column must then have the type that the rules
    compare it with, and the times must be timestamps or dates, or else numbers in `time_unit`. Only null is
    missing. `dbt` writes that query as a dbt model, with its tests.

    Without `typed`, the query takes columns of any type, and reads the log as follows. The first two points,
    and that on dots, hold for a typed query too.

    - Columns have the names that the rule file remembers, unless `user_col`, `item_col` or `time_col` is
      passed. A file that remembers none gets `user_id`, `item_id`, and `timestamp` if a signal reads time.
    - Every name is quoted, in the table of signals too, so its case counts. Snowflake stores unquoted names
      in capitals.
    - If the table has `ra_weight` or `ra_rule` already, the engine refuses the name as ambiguous. Drop them
      first.
    - A name with a dot, such as `props.product_id`, is a column, or a field of a record, a map or JSON text.
      A run's rule file says which. Without that, the query reads each row as JSON to try both, which is slow.
    - A list of items stops the query. Unnest it first.
    - Cells are read as in a text file, whatever their type, so the IDs `NA` and `null` are missing.
      Comparisons mean what they do in `apply`, and the query stops where that would refuse. On Postgres and
      Snowflake the message comes within a failed cast.
    - A time is a timestamp, a date, a number or text. BigQuery and Snowflake read only ISO 8601 text, and
      stop at any other. On Snowflake, set the session's time zone to UTC.
    - A further scan of a column finds the unit of its times and the order of its dates, or its decimal mark.
      Where the column does not show them, the rule file or the options do.

    A side table is joined with a `LEFT JOIN`, on one row for each ID.

    - Its ID column is `items_id` or `users_id`, or else the one that the rule file remembers, or else has the
      log's name for it. IDs are compared as text.
    - The query fails if an ID has two values in a column that the rules read, or if none of the log's IDs is
      in the table. That check takes one more scan of the log's IDs. Rows that the table lacks are not
      counted.
    - If the rule file does not say which table has a column, that is left to the engine, which refuses a name
      that two tables have. Add `side_tables` to the file, or export the one that `check` writes.

    Args:
        rules: A rule file or a `RuleSet`.
        dialect: `duckdb`, `spark`, `postgres`, `bigquery` or `snowflake`.
        typed: Write a short query, for a table whose columns have proper types.
        dbt: A folder to write the typed query to, as `weighted_TABLE.sql` with its tests in
            `weighted_TABLE.yml`. If the folder is a dbt project, they go into its folder of models.
        table: The log's table. Dots part it from its schema. With `dbt`, the name of any table may also be
            `ref('model')` or `source('name', 'table')`.
        history_table: A table of earlier rows, which serve as `history` does in `apply`.
        items_table: A table with a row for each item, for rules that read its columns.
        users_table: A table with a row for each user, likewise.
        signals_table: The table that rules on `fit`, loss history or accounts join. Load it from the file
            that `apply` writes to `signals_out`, with its IDs as text. The query stops if it lacks a pair's
            `fit` or losses.
        as_of: As for `apply`. The date is written into the query.
        freeze: As for `apply`.
        omit_loss_rules: Leave out the rules that would join `signals_table`.
        overwrite: Replace the files of an earlier model in `dbt`.
        progress: Called with a `Progress` as the work goes on.
        **options: The command's flags for the columns and how they are written, with underscores.

    Returns:
        The query. With `dbt`, the text of the model.
    """
    settings = Settings.from_options(options, JoinOptions)
    wanted, now, notes = _prepare_rules(rules, as_of, freeze, omit_loss_rules)
    tables = TableNames(table, history_table, signals_table, side_sources(items_table, users_table))
    engine = replace(dialect_named(dialect), typed=typed or dbt is not None)
    if dbt is None:
        query = export_query(wanted, engine, tables, settings, notes, now).text
    else:
        model = DbtModel(Path(dbt).expanduser(), table)
        exported = export_query(wanted, engine, replace(tables, refer=model.refer), settings, notes, now)
        query = model.write(exported, overwrite, notes)
    Reporter(progress).note(*notes)
    return query


def _prepare_rules(
    source: Rules, as_of: str | date | None, freeze: bool, omit_loss_rules: bool
) -> tuple[RuleSet, int | None, list[str]]:
    """The rules as these options change them, `as_of` in microseconds since 1970, and notes for the user."""
    rules, now, notes = with_accounts_dropped(rule_set_of(source)), None, []
    if omit_loss_rules:
        needs = Requirements.of(rules)
        model = "a trained model" if FIT in needs.model_signals else "loss history"
        causes = [model] if needs.model_signals else []
        causes += ["comparing accounts"] * bool(needs.account_signals)
        rules, omitted = without_model_rules(rules)
        if omitted:
            notes.append(f"Left out, as they rest on {' or '.join(causes)}: rule(s) {', '.join(omitted)}.")
    rules = freeze_percentiles(rules) if freeze else rules
    if as_of is not None:
        if (now := iso_microseconds(str(as_of).strip())) is None:
            advice = "Write a date as 2024-01-31, or '2024-01-31 18:30'."
            raise InputError(f"Cannot read --as-of {as_of!r}. {advice}")
        if not any(signal.name in DATED for signal in Requirements.of(rules).time_signals):
            notes.append(f"--as-of changes nothing here, as no rule reads any of {', '.join(DATED)}.")
    return rules, now, notes


def _report_drift(shares: Iterable[Drift], fail: bool, outcome: Any) -> None:
    """Warns if any rule's effect has drifted, or with `fail` raises a `DriftError` that holds `outcome`."""
    if message := " ".join(str(share) for share in shares if share.drifted):
        if fail:
            raise DriftError(message, outcome)
        warnings.warn(message, DriftWarning, stacklevel=3)
