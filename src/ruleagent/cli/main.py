"""The `ruleagent` commands. Each declares its flags, calls the public API and prints the result.

Imports within a command are those that are slow to load, and that the other commands do not need.
"""

import io
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer, echo

import ruleagent
from ruleagent.cli import display, explanation
from ruleagent.cli.options import REQUIRED, argument, command, config_option, option, switch
from ruleagent.cli.terminal import announce, print_json, showing_progress, warnings_as_notes
from ruleagent.core import settings
from ruleagent.core.errors import DriftError, DriftWarning, InputError, LlmError, install_hint

_APPLYING = "Applying rules"
_side_table_option = partial(option, group=settings.SIDE_TABLES)
_measuring_option = partial(option, group=settings.MEASURING)
_out_option = partial(option, "--out", kind=Path)

_LOG = argument("log", "LOG", "A CSV, TSV, Parquet, JSON or xlsx file, or a folder or glob of such files.")
_RULES = argument("rules", "RULES", "A rule file.", Path)
_FOLDER = argument("folder", "DIR", "A run folder.", Path)
_OUT = _out_option("DIR", "The run folder to write.", default=REQUIRED)
_SIDE_TABLES = (
    _side_table_option("--items", "FILE", "A table with a row for each item. Rules may read its columns."),
    _side_table_option("--users", "FILE", "A table with a row for each user. Rules may read its columns."),
)
_OVERWRITE = switch("--overwrite", "Replace an earlier run or file at --out.")
_JSON = switch("--json", "Print the result as JSON.")
_QUIET = switch("--quiet -q", "Show no progress.")
_OUTPUT_FLAGS = (_OVERWRITE, _JSON, _QUIET)
_CONFIG = config_option(
    "Take defaults for flags from a TOML file. A key is the name of a flag that takes a value, "
    "other than --rules, and an unknown key is an error. Paths start from the file's folder."
)
_BASELINE = _measuring_option(
    "--baseline",
    "FILE",
    "A rule file with the weights that you use today. The run compares its own rules with them.",
    Path,
)
_VALID = _measuring_option("--valid", "FILE", "Your own validation rows. The final model trains on them too.")
_TEST = _measuring_option(
    "--test",
    "FILE",
    "Your own test rows, which nothing trains on. Without --valid, the validation rows come from the log.",
)
_RESUME = switch(
    "--resume",
    "Continue an interrupted run. If there is none, start a new one. If it has already finished, "
    "print its result.",
)
_RUN_FLAGS = (*_SIDE_TABLES, _BASELINE, _VALID, _TEST, _CONFIG, _RESUME, *_OUTPUT_FLAGS)
_AS_OF = option(
    "--as-of",
    "DATE",
    "The date that `age_days`, `item_age_days`, `item_idle_days` and `item_recent_share` count from, in "
    "place of the end of the log. Write 2024-01-31, which is midnight UTC, or add a time and a zone. A later "
    "pair stays, with the age 0 and a note. `user_age_days` does not change.",
    group=_APPLYING,
)
_FREEZE = switch(
    "--freeze",
    "For a percentile in a rule, such as p95, use the value that the rule file recorded. By default, "
    "it is computed from this log. Those in `keep` and inside `loss_exceeds(p95)` are always "
    "computed.",
    _APPLYING,
)
_OMIT_LOSS_RULES = switch(
    "--omit-loss-rules",
    "Leave out the rules that SQL cannot compute, with their children. Those read loss history, `fit` "
    "or an account's suspicion.",
    _APPLYING,
)

app = Typer(
    help="Find the faults in an interaction log, and learn readable rules for how much each row should "
    "count when you train a recommender.",
    epilog=(
        "Results go to stdout and progress to stderr. The exit status is 0 on success, 2 for bad input, "
        "130 after Ctrl-C and 1 for other failures."
    ),
    # It fills a docstring's paragraphs to the terminal's width, and the reference takes the same text.
    rich_markup_mode="markdown",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_command = partial(command, app)


def _print_version(asked: bool) -> None:
    if asked:
        echo(f"ruleagent {ruleagent.__version__}")
        raise Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Offers `--version`, and has stdout escape what it cannot encode, so that no ID can end a command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _announce_run_folder(out: Path | None, quiet: bool) -> None:
    if out is not None:
        report = f" Open {out / 'report.html'}." if (out / "report.html").exists() else ""
        announce(f"Wrote {out}: rules.yaml, the scored and the clean log, and the model.{report}", quiet)
    announce("", quiet)


def _make_and_show_run(
    make: Callable[..., "ruleagent.Run"], json: bool = False, quiet: bool = False, **flags: Any
) -> None:
    """Calls `discover`, `check` or `train`, and prints its run even if the language model failed midway."""
    from ruleagent.cli.run_display import show_run, show_test_metrics

    failure = None
    with showing_progress(quiet) as progress:
        try:
            run = make(progress=progress, **flags)
        except LlmError as error:
            run, failure = error.run, error
    _announce_run_folder(flags.get("out"), quiet)
    if json:
        print_json(run.summary)
    else:
        show_run(run)
        # A plain training has no report to leave the table to.
        if make is ruleagent.train:
            show_test_metrics(run.summary)
    if failure is not None:
        raise failure


@_command(
    _out_option("DIR", "The run folder. By default, a new temporary one."),
    _OVERWRITE,
    "seed",
    "threads",
    _JSON,
    _QUIET,
)
def demo(out: Path | None, seed: int, json: bool, quiet: bool, **flags: Any) -> None:
    """Discover rules on a simulated shop log, and see how much of its planted noise they find."""
    import pyarrow.parquet

    from ruleagent.api.demo import match_planted_noise
    from ruleagent.cli.run_display import show_planted_noise, show_run

    shop = ruleagent.simulate_shop(seed=seed)
    # As a file, so that the report names it as simulated, and its command can be repeated.
    log = Path(tempfile.mkdtemp(prefix="ruleagent-demo-"), "simulated-shop.parquet")
    pyarrow.parquet.write_table(shop.log, log)
    out = out or log.with_name("run")
    with showing_progress(quiet) as progress:
        intro = "This shop log is simulated, with misclicks, bots, autoplay, duplicates, returns and a fee."
        progress(ruleagent.Progress("result", f"{intro} Target: {shop.target}."))
        flags |= {"target": shop.target, "drop": "default,odd_item", "drop_accounts": True}
        run = ruleagent.discover(log, seed=seed, out=out, progress=progress, **flags)
    _announce_run_folder(out, quiet)
    found = match_planted_noise(shop, run)
    if json:
        print_json(run.summary | {"simulated": True, "planted": [vars(finding) for finding in found]})
    else:
        show_run(run)
        show_planted_noise(found)


@_command(_LOG, settings.LogOptions, *_SIDE_TABLES, _CONFIG, _JSON)
def inspect(json: bool, **flags: Any) -> None:
    """Show how a log will be read, without training anything.

    It lists the columns' roles, the range of times, skipped rows, the signals that a search would use, and
    each column that it would not, with why. With --target, it counts the pairs that match and the users who
    can be scored. Without, it suggests a target if a column looks like a rating, an event or a dwell time.
    """
    (print_json if json else display.show_inspection)(ruleagent.inspect(**flags))


@_command(
    _LOG,
    _OUT,
    option("--rules", "FILE", "Start from this rule file.", Path),
    settings.DiscoverOptions,
    *_RUN_FLAGS,
)
def discover(**flags: Any) -> None:
    """Audit a log, learn rules that weight its rows, and test whether they improve recommendations."""
    _make_and_show_run(ruleagent.discover, **flags)


@_command(
    _RULES,
    _LOG,
    _out_option("DIR", "Keep the run, with its report, in this folder."),
    settings.CheckOptions,
    *_RUN_FLAGS,
)
def check(**flags: Any) -> None:
    """Test rules that you wrote or edited: what each is worth, and whether together they help."""
    _make_and_show_run(ruleagent.check, **flags)


@_command(
    _LOG,
    _OUT,
    option("--rules", "FILE", "Weight the pairs by this rule file.", Path),
    settings.TrainOptions,
    *_RUN_FLAGS,
)
def train(**flags: Any) -> None:
    """Tune, test and save a recommender, without searching for rules.

    It trains with no weights, unless you pass --rules or --denoiser.
    """
    _make_and_show_run(ruleagent.train, **flags)


@_command(
    _LOG,
    _out_option("FILE", "A .parquet, .csv or .tsv file: every row, with ra_issue and ra_reason."),
    option(
        "--rules-out",
        "FILE",
        "Write a rule file that drops the faults that --drop names. Run it with apply or export.",
        Path,
    ),
    settings.AuditOptions,
    *_SIDE_TABLES,
    _CONFIG,
    *_OUTPUT_FLAGS,
)
def audit(out: Path | None, rules_out: Path | None, json: bool, quiet: bool, **flags: Any) -> None:
    """Find what is wrong with a log, with the evidence. It needs no target, and trains nothing.

    It looks for duplicates, returns, declared crawlers, placeholder IDs and dates, fees and other odd items,
    imports, periods when the logging changed, and accounts that do not belong.
    """
    with showing_progress(quiet) as progress:
        found = ruleagent.audit(out=out, rules_out=rules_out, progress=progress, **flags)
    for file in filter(None, (out, rules_out)):
        announce(f"Wrote {file}.", quiet)
    (print_json if json else display.show_audit)(found.summary)


@_command(
    _LOG,
    _out_option("FILE", "A .parquet, .csv or .tsv file, with every account."),
    settings.AccountOptions,
    *_SIDE_TABLES,
    _CONFIG,
    *_OUTPUT_FLAGS,
)
def accounts(out: Path | None, json: bool, quiet: bool, **flags: Any) -> None:
    """Find bots, crawlers and rings, each with its evidence. It needs no target, and trains nothing."""
    from ruleagent.auditing.listing import count_accounts

    with showing_progress(quiet) as progress:
        found = ruleagent.accounts(out=out, progress=progress, **flags)
    if out is not None:
        announce(f"Wrote {out}.", quiet)
    if json:
        print_json(count_accounts(found) | {"findings": found.filter(found["ra_flagged"]).to_pylist()})
    else:
        display.show_accounts(found, str(out or "the file that --out writes"))


@_command(
    _RULES,
    _LOG,
    _out_option(
        "FILE", "The .parquet, .csv or .tsv file to write. The last two may add .gz.", default=REQUIRED
    ),
    option(
        "--history",
        "LOG",
        "Earlier rows of the log. They count in signals and percentiles, but are not in the output.",
    ),
    _AS_OF,
    _FREEZE,
    switch(
        "--fail-on-drift",
        "Exit with status 1 if a rule affects much more or less of this log than of the one on which it "
        "was found. The file is still written.",
    ),
    _OMIT_LOSS_RULES,
    option(
        "--signals-out",
        "FILE",
        "Also write the signals that SQL cannot compute, for an exported query or Spark to join.",
        Path,
    ),
    settings.ApplyOptions,
    *_SIDE_TABLES,
    *_OUTPUT_FLAGS,
)
def apply(out: Path, json: bool, quiet: bool, **flags: Any) -> None:
    """Give every row of a log its weight under a rule file, without searching for rules.

    It warns of drift, which is a large change in how much of the log a rule affects.
    """
    failure = None
    # `warn_of_drift` reports drift in place of the Python warning.
    with showing_progress(quiet) as progress, warnings.catch_warnings(action="ignore", category=DriftWarning):
        try:
            summary = ruleagent.apply(out=out, progress=progress, **flags)
        except DriftError as error:
            summary, failure = error.result, error
    announce(f"Wrote {out}.", quiet)
    (print_json if json else display.show_applied_rules)(summary)
    if failure is not None:
        raise failure
    display.warn_of_drift(summary)


@_command(
    _RULES,
    option("--dialect", "NAME", "duckdb, spark, postgres, bigquery or snowflake.", default=REQUIRED),
    switch("--typed", "Write a short query, for a table whose columns have proper types."),
    option(
        "--dbt", "DIR", "Write the typed query as a dbt model with tests, in this project or folder.", Path
    ),
    option(
        "--table",
        "NAME",
        "The log's table, such as shop.events. With --dbt, it may also be \"ref('stg_events')\".",
        str,
        settings.DEFAULT_TABLE,
    ),
    option(
        "--history-table",
        "NAME",
        "Earlier rows of the log. They count in signals and percentiles, but are not in the output.",
    ),
    option(
        "--signals-table",
        "NAME",
        "The table that holds what `apply --signals-out` wrote.",
        default=settings.DEFAULT_SIGNALS_TABLE,
    ),
    _AS_OF,
    _FREEZE,
    _OMIT_LOSS_RULES,
    _side_table_option("--items-table", "NAME", "The item table to join."),
    _side_table_option("--users-table", "NAME", "The user table to join."),
    settings.JoinOptions,
    switch("--overwrite", "Replace an earlier model in --dbt."),
)
def export(**flags: Any) -> None:
    """Print one SQL query that adds `ra_weight` and `ra_rule` to each row of a table."""
    with showing_progress(quiet=True) as progress:
        query = ruleagent.export(progress=progress, **flags)
    if not flags.get("dbt"):
        display.show_query(query)


@_command(
    _LOG,
    option(
        "--top-users", "N", "How many users to take, starting with those who have the most items.", int, 100
    ),
    _out_option("FILE", "A .parquet, .csv or .tsv file. By default, CSV on stdout."),
    settings.SampleOptions,
    *_SIDE_TABLES,
    _OVERWRITE,
    _QUIET,
)
def sample(top_users: int, out: Path | None, quiet: bool, **flags: Any) -> None:
    """Take all rows of the most active users, to discover rules on before training on the full log."""
    from ruleagent.logs.formats.writing import write_tables

    with showing_progress(quiet) as progress:
        rows = ruleagent.sample(top_users=top_users, out=out, progress=progress, **flags)
    if out is None:
        write_tables([rows], sys.stdout.buffer, ".csv")
    else:
        announce(f"Wrote {rows.num_rows:,} rows to {out}.", quiet)


@_command(
    argument("scored", "SCORED", "A run folder, or a file that apply wrote."),
    _out_option(
        "FILE",
        "NAME.npz for a SciPy matrix, with its IDs in NAME.ids.json, or NAME.inter for RecBole.",
        default=REQUIRED,
    ),
    option("--rules", "FILE", "A rule file from which to take the names of the user and item columns.", Path),
    settings.RoleOptions,
    "date_order",
    "time_unit",
    _OVERWRITE,
    _QUIET,
)
def handover(out: Path, overwrite: bool, quiet: bool, **flags: Any) -> None:
    """Write the cleaned log for implicit, LightFM or RecBole.

    The files hold the weights scaled to mean 1, as in the verdict. A run, and Parquet from `apply`, know
    their user and item columns. For text whose header does not show them, pass --rules, or --user-col and
    --item-col.
    """
    if out.suffix not in (".npz", ".inter"):
        raise InputError(f"Cannot tell the format of {out}. End its name in .npz or .inter.")
    with warnings_as_notes(), showing_progress(quiet) as progress:
        if out.suffix == ".npz":
            ruleagent.to_matrix(progress=progress, **flags).save(out, overwrite=overwrite)
        else:
            ruleagent.to_recbole(path=out, overwrite=overwrite, progress=progress, **flags)
    ids = f", and its IDs to {out.with_suffix('.ids.json')}" if out.suffix == ".npz" else ""
    announce(f"Wrote {out}{ids}.", quiet)


@_command(
    _FOLDER,
    option("--user", "ID", "A user ID, as in the log.", default=REQUIRED),
    option("--item", "ID", "An item ID, as in the log. Without it, all the user's rows are listed."),
    _JSON,
)
def explain(folder: Path, user: str, item: str | None, json: bool) -> None:
    """Explain the weight of a user's rows with one item, or list all the user's rows with their weights."""
    run = ruleagent.load(folder)
    rows = run.explain(user, item).to_pylist()
    if json:
        print_json(rows)
    else:
        (explanation.explain_user if item is None else explanation.explain_pair)(run, rows)


@_command(
    _FOLDER,
    option("--user", "ID", "For this user of the log."),
    option("--item", "ID", "For a new user who has this item. Repeatable.", list[str]),
    switch("--all", "For every user of the log. It needs --out.").replace(name="everyone"),
    option("-k", "N", "How many items.", int, 10),
    _out_option("FILE", "A .parquet, .csv or .tsv file to write."),
    "threads",
    *_OUTPUT_FLAGS,
)
def recommend(
    folder: Path,
    user: str | None,
    item: list[str] | None,
    everyone: bool,
    k: int,
    out: Path | None,
    threads: int | None,
    overwrite: bool,
    json: bool,
    quiet: bool,
) -> None:
    """Recommend items from a run, for one user, for a new user, or for all users.

    Pass one of --user, --item and --all. The run's model is blended with a trending or buy-again list, if
    that did better on validation. If the run has item titles, each list has the column `title`.
    """
    from ruleagent.logs.formats.writing import checked_destination, write_file

    if (user is not None) + bool(item) + everyone != 1:
        raise InputError("Say for whom, with one of --user, --item and --all.")
    if everyone and out is None:
        raise InputError("--all writes a file. Name it with --out.")
    out = checked_destination(out, overwrite, *filter(Path.is_file, folder.rglob("*")))
    run = ruleagent.load(folder)
    with warnings_as_notes():
        if everyone:
            table = run.recommend_all(k, threads=threads)
        else:
            table = run.recommend_for_items(item, k) if item else run.recommend(user, k)
    if out is None:
        (print_json if json else display.show_recommendations)(table.to_pylist())
    else:
        for note in write_file([table], out):
            announce(f"Note: {note}", quiet=False)
        announce(f"Wrote {table.num_rows:,} recommendations to {out}.", quiet)


@_command(
    _FOLDER, _out_option("FILE", "The HTML file to write.", default=REQUIRED), "examples", _OVERWRITE, _QUIET
)
def report(folder: Path, out: Path, examples: bool, overwrite: bool, quiet: bool) -> None:
    """Write a run's report again. With --no-examples it holds no IDs or rows, so that you can share it."""
    from ruleagent.logs.formats.writing import atomic_write, check_file_destination

    check_file_destination(out, overwrite, (path for path in folder.rglob("*") if path.suffix != ".html"))
    page = ruleagent.load(folder).report(examples=examples)
    with atomic_write(out) as file:
        file.write(page.encode())
    announce(f"Wrote {out}.", quiet)


@_command(
    _out_option("DIR", "The only run folder that it may write. By default, the model names one."),
    _OVERWRITE,
    "ignore",
    "threads",
    "show_rows",
)
def mcp(out: Path | None, overwrite: bool, show_rows: bool, **flags: Any) -> None:
    """Let a coding assistant drive a search: an MCP server on standard input and output."""
    if why := install_hint("mcp", "This command", "ruleagent[mcp]"):
        raise InputError(why)
    import asyncio

    from ruleagent.api.mcp_server import build_server, serve
    from ruleagent.runs.steps.mcp_session import Permissions

    checked = settings.Settings.from_options(flags, settings.ModelOptions)
    asyncio.run(serve(build_server(Permissions(out, overwrite, show_rows, checked.ignore, checked.threads))))
