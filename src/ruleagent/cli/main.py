"""The `ruleagent` command."""

import io
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option, Typer, echo

import ruleagent
from ruleagent.cli import accounts, display, mcp, production, results
from ruleagent.cli import options as opt
from ruleagent.cli.terminal import announce, print_json, showing_progress
from ruleagent.core.settings import CheckOptions, DiscoverOptions, LogOptions, TrainOptions

app = Typer(
    help="Discover readable rules for the interactions that mislead a recommender.",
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


def _print_version(asked: bool) -> None:
    if asked:
        echo(f"ruleagent {ruleagent.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    # A terminal that cannot show an ID must not end the command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _announce(out: Path | None, quiet: bool) -> None:
    if out is not None:
        report = f" Open {out / 'report.html'}." if (out / "report.html").exists() else ""
        announce(f"Wrote {out}: rules.yaml, the scored and the clean log, and the model.{report}", quiet)
    announce("", quiet)


def _make_and_show(
    make: Callable[..., "ruleagent.Run"],
    out: Path | None,
    *,
    items: opt.Items = None,
    users: opt.Users = None,
    baseline: opt.Baseline = None,
    valid: opt.Valid = None,
    test: opt.Test = None,
    config: opt.Config = None,
    resume: opt.Resume = False,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    make = partial(make, items=items, users=users, baseline=baseline, valid=valid, test=test, **settings)
    failure = None
    with showing_progress(quiet) as progress:
        try:
            run = make(out=out, resume=resume, overwrite=overwrite, progress=progress)
        except ruleagent.LlmError as error:
            run, failure = error.run, error
    _announce(out, quiet)
    if as_json:
        print_json(run.summary)
    else:
        display.show_run(run)
    if failure is not None:
        raise failure


@opt.command(app, "seed", "threads")
def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. By default, a new temporary one.")
    ] = None,
    overwrite: opt.Overwrite = False,
    *,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Discover rules on a simulated shop log, and see how much of its planted noise they find."""
    import pyarrow.parquet

    from ruleagent.api.demo import findings

    shop = ruleagent.simulate_shop(seed=settings["seed"])
    # As a file, so that the report names it as simulated, and its command can be repeated.
    log = Path(tempfile.mkdtemp(prefix="ruleagent-demo-"), "simulated-shop.parquet")
    pyarrow.parquet.write_table(shop.log, log)
    out = out or log.with_name("run")
    with showing_progress(quiet) as progress:
        intro = "This shop log is simulated, with misclicks, bots and autoplay planted."
        progress(ruleagent.Progress("result", f"{intro} Target: {shop.target}."))
        run = ruleagent.discover(
            log,
            target=shop.target,
            drop_accounts=True,
            out=out,
            overwrite=overwrite,
            progress=progress,
            **settings,
        )
    _announce(out, quiet)
    found = findings(shop, run)
    if as_json:
        print_json(run.summary | {"simulated": True, "planted": [vars(finding) for finding in found]})
    else:
        display.show_run(run)
        display.show_findings(found)


@opt.command(app, LogOptions)
def inspect(
    log: opt.Log,
    *,
    items: opt.Items = None,
    users: opt.Users = None,
    config: opt.Config = None,
    as_json: opt.AsJson = False,
    **settings: Any,
) -> None:
    """Show how a log will be read, without training anything.

    It lists the columns' roles, the range of times, skipped rows, the signals that a search would use, and
    each column that it would not, with why. With --target, it counts the pairs that match and the users who
    can be scored. Without, it suggests a target if a column looks like a rating, an event or a dwell time.
    """
    report = ruleagent.inspect(log, items=items, users=users, **settings)
    (print_json if as_json else display.show_inspection)(report)


@opt.command(app, DiscoverOptions, flags_of=_make_and_show)
def discover(
    log: opt.Log,
    out: opt.Out,
    rules: Annotated[Path | None, Option(metavar="FILE", help="Start from this rule file.")] = None,
    **flags: Any,
) -> None:
    """Find denoising rules, score every row, train on the cleaned log, and test whether it helped."""
    _make_and_show(partial(ruleagent.discover, log, rules=rules), out, **flags)


@opt.command(app, CheckOptions, flags_of=_make_and_show)
def check(
    rules: opt.RuleFile,
    log: opt.Log,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the run, with its report, in this folder.")
    ] = None,
    **flags: Any,
) -> None:
    """Test rules that you wrote or edited: what each is worth, and whether together they help."""
    _make_and_show(partial(ruleagent.check, rules, log), out, **flags)


@opt.command(app, TrainOptions, flags_of=_make_and_show)
def train(
    log: opt.Log,
    out: opt.Out,
    rules: Annotated[Path | None, Option(metavar="FILE", help="Weight the pairs by this rule file.")] = None,
    **flags: Any,
) -> None:
    """Tune, test and save a recommender with no search: plain, under rules, or with a rival denoiser."""
    _make_and_show(partial(ruleagent.train, log, rules=rules), out, **flags)


app.add_typer(accounts.app)
app.add_typer(production.app)
app.add_typer(results.app)
app.add_typer(mcp.app)
