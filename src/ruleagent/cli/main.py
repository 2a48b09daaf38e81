"""The `ruleagent` command."""

import io
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

import ruleagent
from ruleagent.cli import display, production, results
from ruleagent.cli import options as opt
from ruleagent.cli.config import settings_of
from ruleagent.cli.terminal import announce, errors_as_messages, print_json, showing_progress
from ruleagent.core.settings import Settings

app = typer.Typer(
    help="Discover readable rules for the interactions that mislead a recommender.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_DEFAULTS = Settings()


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ruleagent {ruleagent.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    # A terminal that cannot show an ID must not end the command.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _arguments_of(context: typer.Context) -> dict[str, Any]:
    """What every command that makes a run passes on."""
    return {
        name: context.params[name] for name in ("valid", "test", "out", "resume", "overwrite")
    } | settings_of(context)


def _announce(out: Path | None, quiet: bool) -> None:
    if out is not None:
        report = f" Open {out / 'report.html'}." if (out / "report.html").exists() else ""
        announce(f"Wrote {out}: rules.yaml, the scored and the clean log, and the model.{report}", quiet)
    announce("", quiet)


def _report(run: "ruleagent.Run", as_json: bool) -> None:
    if as_json:
        print_json(run.summary)
    else:
        display.show_run(run)


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. By default, a new temporary one.")
    ] = None,
    overwrite: opt.Overwrite = False,
    seed: opt.Seed = 0,
    threads: opt.Threads = None,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
) -> None:
    """Discover rules on a simulated shop log, and see how much of its planted noise they find."""
    import pyarrow.parquet

    from ruleagent.api.demo import findings

    with errors_as_messages():
        shop = ruleagent.simulate_shop(seed=seed)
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
                seed=seed,
                threads=threads,
                out=out,
                overwrite=overwrite,
                progress=progress,
            )
        _announce(out, quiet)
        found = findings(shop, run)
        if as_json:
            print_json(run.summary | {"simulated": True, "planted": [vars(finding) for finding in found]})
        else:
            display.show_run(run)
            display.show_findings(found)


@app.command()
def inspect(
    context: typer.Context,
    log: opt.Log,
    target: opt.Target = None,
    keep: opt.Keep = None,
    derive: opt.Derive = None,
    ignore: opt.Ignore = None,
    user_col: opt.UserCol = None,
    item_col: opt.ItemCol = None,
    time_col: opt.TimeCol = None,
    date_order: opt.DateOrder = None,
    decimal: opt.Decimal = None,
    split: opt.Split = None,
    seed: opt.Seed = _DEFAULTS.seed,
    config: opt.Config = None,
    as_json: opt.AsJson = False,
) -> None:
    """Show how a log will be read, without training anything."""
    with errors_as_messages():
        report = ruleagent.inspect(log, **settings_of(context))
        (print_json if as_json else display.show_inspection)(report)


@app.command()
def discover(
    context: typer.Context,
    log: opt.Log,
    out: opt.Out,
    rules: Annotated[Path | None, typer.Option(metavar="FILE", help="Start from this rule file.")] = None,
    target: opt.Target = None,
    keep: opt.Keep = None,
    derive: opt.Derive = None,
    ignore: opt.Ignore = None,
    user_col: opt.UserCol = None,
    item_col: opt.ItemCol = None,
    time_col: opt.TimeCol = None,
    date_order: opt.DateOrder = None,
    decimal: opt.Decimal = None,
    split: opt.Split = None,
    valid: opt.Valid = None,
    test: opt.Test = None,
    model: opt.Model = _DEFAULTS.model,
    device: opt.Device = None,
    preset: opt.Preset = None,
    effort: opt.Effort = None,
    reasoner: opt.Reasoner = None,
    max_actions: opt.MaxActions = _DEFAULTS.max_actions,
    max_seconds: opt.MaxSeconds = None,
    max_drop: opt.MaxDrop = _DEFAULTS.max_drop,
    max_rules: opt.MaxRules = _DEFAULTS.max_rules,
    max_search_pairs: opt.MaxSearchPairs = _DEFAULTS.max_search_pairs,
    eraser_alpha: opt.EraserAlpha = _DEFAULTS.eraser_alpha,
    examples: opt.Examples = True,
    llm: opt.Llm = None,
    base_url: opt.BaseUrl = None,
    about: opt.About = None,
    review: opt.Review = str(_DEFAULTS.review),
    max_llm_calls: opt.MaxLlmCalls = None,
    llm_context: opt.LlmContext = _DEFAULTS.llm_context,
    llm_temperature: opt.LlmTemperature = None,
    llm_timeout: opt.LlmTimeout = _DEFAULTS.llm_timeout,
    llm_concurrency: opt.LlmConcurrency = _DEFAULTS.llm_concurrency,
    llm_cache: opt.LlmCache = None,
    seed: opt.Seed = _DEFAULTS.seed,
    threads: opt.Threads = None,
    config: opt.Config = None,
    resume: opt.Resume = False,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
) -> None:
    """Find denoising rules, score every row, train on the cleaned log, and test whether it helped."""
    with errors_as_messages():
        failure = None
        with showing_progress(quiet) as progress:
            try:
                run = ruleagent.discover(log, rules=rules, progress=progress, **_arguments_of(context))
            except ruleagent.LlmError as error:
                run, failure = error.run, error
        _announce(out, quiet)
        _report(run, as_json)
        if failure is not None:
            raise failure


@app.command()
def check(
    context: typer.Context,
    rules: opt.RuleFile,
    log: opt.Log,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the run, with its report, in this folder.")
    ] = None,
    target: opt.Target = None,
    keep: opt.Keep = None,
    derive: opt.Derive = None,
    ignore: opt.Ignore = None,
    user_col: opt.UserCol = None,
    item_col: opt.ItemCol = None,
    time_col: opt.TimeCol = None,
    date_order: opt.DateOrder = None,
    decimal: opt.Decimal = None,
    split: opt.Split = None,
    valid: opt.Valid = None,
    test: opt.Test = None,
    model: opt.Model = _DEFAULTS.model,
    device: opt.Device = None,
    preset: opt.Preset = None,
    effort: opt.Effort = None,
    max_search_pairs: opt.MaxSearchPairs = _DEFAULTS.max_search_pairs,
    examples: opt.Examples = True,
    seed: opt.Seed = _DEFAULTS.seed,
    threads: opt.Threads = None,
    config: opt.Config = None,
    resume: opt.Resume = False,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
) -> None:
    """Test rules that you wrote or edited: what each is worth, and whether together they help."""
    with errors_as_messages():
        with showing_progress(quiet) as progress:
            run = ruleagent.check(rules, log, progress=progress, **_arguments_of(context))
        _announce(out, quiet)
        _report(run, as_json)


@app.command()
def train(
    context: typer.Context,
    log: opt.Log,
    out: opt.Out,
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Weight the pairs by this rule file.")
    ] = None,
    denoiser: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Train with a rival method: tce, deca, bod, dcf or pld."),
    ] = None,
    target: opt.Target = None,
    keep: opt.Keep = None,
    derive: opt.Derive = None,
    ignore: opt.Ignore = None,
    user_col: opt.UserCol = None,
    item_col: opt.ItemCol = None,
    time_col: opt.TimeCol = None,
    date_order: opt.DateOrder = None,
    decimal: opt.Decimal = None,
    split: opt.Split = None,
    valid: opt.Valid = None,
    test: opt.Test = None,
    model: opt.Model = _DEFAULTS.model,
    device: opt.Device = None,
    preset: opt.Preset = None,
    effort: opt.Effort = None,
    seed: opt.Seed = _DEFAULTS.seed,
    threads: opt.Threads = None,
    config: opt.Config = None,
    resume: opt.Resume = False,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
) -> None:
    """Tune, test and save a recommender with no search: plain, under rules, or with a rival denoiser."""
    with errors_as_messages():
        with showing_progress(quiet) as progress:
            run = ruleagent.train(log, rules=rules, progress=progress, **_arguments_of(context))
        _announce(out, quiet)
        _report(run, as_json)


app.add_typer(production.app)
app.add_typer(results.app)
