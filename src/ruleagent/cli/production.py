"""The commands that put rules and runs to work."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import ruleagent
from ruleagent.cli import display
from ruleagent.cli import options as opt
from ruleagent.cli.terminal import announce, print_json, showing_progress
from ruleagent.core.settings import (
    DEFAULT_SIGNALS_TABLE,
    DEFAULT_TABLE,
    SIDE_TABLES,
    ApplyOptions,
    JoinOptions,
    RoleOptions,
    SampleOptions,
)

app = Typer()

_APPLYING = "Applying rules"
Freeze = Annotated[
    bool,
    Option(
        "--freeze",
        help="Hold percentiles at the values that they had where the rules were found. By default they "
        "are taken afresh, as those in `keep` and inside `loss_exceeds(p95)` always are.",
        rich_help_panel=_APPLYING,
    ),
]
AsOf = Annotated[
    str | None,
    Option(
        metavar="DATE",
        help="The date that `age_days`, `item_age_days`, `item_idle_days` and `item_recent_share` count "
        "from, in place of the end of the log. Write 2024-01-31, "
        "which is midnight UTC, or add a time and a zone. A later pair stays, with the age 0 and a note. "
        "`user_age_days` does not change.",
        rich_help_panel=_APPLYING,
    ),
]
OmitLossRules = Annotated[
    bool,
    Option(
        "--omit-loss-rules",
        help="Leave out the rules that read loss history, `fit` or an account's suspicion, "
        "with their children.",
        rich_help_panel=_APPLYING,
    ),
]


@opt.command(app, ApplyOptions)
def apply(
    rules: opt.RuleFile,
    log: opt.Log,
    out: Annotated[
        Path,
        Option(metavar="FILE", help="The .parquet, .csv or .tsv file to write. The last two may add .gz."),
    ],
    history: Annotated[
        str | None, Option(metavar="LOG", help="Earlier rows, which signals and percentiles cover too.")
    ] = None,
    as_of: AsOf = None,
    freeze: Freeze = False,
    fail_on_drift: Annotated[
        bool,
        Option(
            "--fail-on-drift",
            help="Exit with 1 if a rule's share or mean factor has shifted much. The file is still written.",
        ),
    ] = False,
    omit_loss_rules: OmitLossRules = False,
    signals_out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write the signals that an exported query or Spark joins."),
    ] = None,
    *,
    items: opt.Items = None,
    users: opt.Users = None,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Weight every row of a log by a rule file, with no search, and compare each rule's share with before."""
    failure = None
    with showing_progress(quiet) as progress, warnings.catch_warnings():
        # The summary says it better.
        warnings.simplefilter("ignore", ruleagent.DriftWarning)
        try:
            summary = ruleagent.apply(
                rules,
                log,
                out=out,
                history=history,
                items=items,
                users=users,
                as_of=as_of,
                freeze=freeze,
                fail_on_drift=fail_on_drift,
                omit_loss_rules=omit_loss_rules,
                signals_out=signals_out,
                overwrite=overwrite,
                progress=progress,
                **settings,
            )
        except ruleagent.DriftError as error:
            summary, failure = error.result, error
    announce(f"Wrote {out}.", quiet)
    (print_json if as_json else display.show_application)(summary)
    if failure is not None:
        raise failure
    display.warn_of_drift(summary)


@opt.command(app, JoinOptions)
def export(
    rules: opt.RuleFile,
    dialect: Annotated[str, Option(metavar="NAME", help="duckdb, spark, postgres, bigquery or snowflake.")],
    table: Annotated[
        str, Option(metavar="NAME", help="The log's table. Dots part it from its schema.")
    ] = DEFAULT_TABLE,
    history_table: Annotated[
        str | None, Option(metavar="NAME", help="Earlier rows, which signals and percentiles cover too.")
    ] = None,
    signals_table: Annotated[
        str, Option(metavar="NAME", help="The table that holds what `apply --signals-out` wrote.")
    ] = DEFAULT_SIGNALS_TABLE,
    as_of: AsOf = None,
    freeze: Freeze = False,
    omit_loss_rules: OmitLossRules = False,
    items_table: Annotated[
        str | None, Option(metavar="NAME", help="The item table to join.", rich_help_panel=SIDE_TABLES)
    ] = None,
    users_table: Annotated[
        str | None, Option(metavar="NAME", help="The user table to join.", rich_help_panel=SIDE_TABLES)
    ] = None,
    **settings: Any,
) -> None:
    """Print one SQL query that adds `ra_weight` and `ra_rule` to each row of a table."""
    with showing_progress(quiet=True) as progress:
        query = ruleagent.export(
            rules,
            dialect=dialect,
            table=table,
            history_table=history_table,
            items_table=items_table,
            users_table=users_table,
            signals_table=signals_table,
            as_of=as_of,
            freeze=freeze,
            omit_loss_rules=omit_loss_rules,
            progress=progress,
            **settings,
        )
    display.show_query(query)


@opt.command(app, SampleOptions)
def sample(
    log: opt.Log,
    top_users: Annotated[int, Option(metavar="N", help="How many of the users with the most items.")] = 100,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .parquet, .csv or .tsv file. By default, CSV on stdout.")
    ] = None,
    *,
    items: opt.Items = None,
    users: opt.Users = None,
    overwrite: opt.Overwrite = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Take all rows of the most active users, to discover rules on before training on the full log."""
    from ruleagent.logs.formats.writing import write_tables

    with showing_progress(quiet) as progress:
        rows = ruleagent.sample(
            log,
            items=items,
            users=users,
            top_users=top_users,
            out=out,
            overwrite=overwrite,
            progress=progress,
            **settings,
        )
    if out is None:
        write_tables([rows], sys.stdout.buffer, ".csv")
    else:
        announce(f"Wrote {rows.num_rows:,} rows to {out}.", quiet)


@opt.command(app, RoleOptions, "date_order", "time_unit")
def handover(
    scored: Annotated[str, Argument(metavar="SCORED", help="A run folder, or a file that apply wrote.")],
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="NAME.npz for a SciPy matrix, with its IDs in NAME.ids.json, or NAME.inter for RecBole.",
        ),
    ],
    rules: Annotated[
        Path | None, Option(metavar="FILE", help="A rule file that names a text file's columns.")
    ] = None,
    *,
    overwrite: opt.Overwrite = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Write the cleaned log for implicit, LightFM or RecBole.

    The files hold the weights scaled to mean 1, as in the verdict. A run, and Parquet from `apply`, know
    their user and item columns. For text whose header does not show them, pass --rules, or --user-col and
    --item-col.
    """
    if out.suffix not in (".npz", ".inter"):
        raise ruleagent.InputError(f"Cannot tell the format of {out}. End its name in .npz or .inter.")
    with showing_progress(quiet) as progress:
        reading = {"rules": rules, "progress": progress, **settings}
        if out.suffix == ".npz":
            ruleagent.to_matrix(scored, **reading).save(out, overwrite=overwrite)
        else:
            with warnings.catch_warnings(record=True) as raised:
                warnings.simplefilter("always", UserWarning)
                ruleagent.to_recbole(scored, out, overwrite=overwrite, **reading)
            for each in raised:
                progress(ruleagent.Progress("note", str(each.message)))
    ids = f", and its IDs to {out.with_suffix('.ids.json')}" if out.suffix == ".npz" else ""
    announce(f"Wrote {out}{ids}.", quiet)
