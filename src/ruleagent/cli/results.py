"""The commands that read a run folder."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

import ruleagent
from ruleagent.cli import display, explanations
from ruleagent.cli import options as opt
from ruleagent.cli.terminal import announce, print_json
from ruleagent.io.files import check_file_destination, new_file

app = Typer()


@opt.command(app)
def explain(
    folder: opt.RunFolder,
    user: Annotated[str, Option(metavar="ID", help="A user ID, as in the log.")],
    item: Annotated[
        str | None, Option(metavar="ID", help="An item ID. By default, all of the user's.")
    ] = None,
    as_json: opt.AsJson = False,
) -> None:
    """Show one user's rows and weights, or in full why those with one item got theirs."""
    run = ruleagent.load(folder)
    rows = run.explain(user, item).to_pylist()
    if as_json:
        print_json(rows)
    else:
        (explanations.show_user if item is None else explanations.show_pair)(run, rows)


@opt.command(app, "threads")
def recommend(
    folder: opt.RunFolder,
    user: Annotated[str | None, Option(metavar="ID", help="For this user of the log.")] = None,
    item: Annotated[
        list[str] | None, Option(metavar="ID", help="For a new user who has this item. Repeatable.")
    ] = None,
    everyone: Annotated[bool, Option("--all", help="For every user of the log. It needs --out.")] = False,
    k: Annotated[int, Option("-k", metavar="N", help="How many items.")] = 10,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .parquet, .csv or .tsv file to write.")
    ] = None,
    *,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Recommend items from a run, by its model blended with its best list: for one user, a new user, or all.

    Pass one of --user, --item and --all. A run with titles adds the column `title` to every list.
    """
    from ruleagent.io.writing import is_parquet, write_file

    if (user is not None) + bool(item) + everyone != 1:
        raise ruleagent.InputError("Say for whom, with one of --user, --item and --all.")
    if everyone and out is None:
        raise ruleagent.InputError("--all writes a file. Name it with --out.")
    if out is not None:
        is_parquet(out.name)
        check_file_destination(out, overwrite, folder.rglob("*"))
    run = ruleagent.load(folder)
    with display.showing_warnings():
        if everyone:
            table = run.recommend_all(k, **settings)
        else:
            table = run.recommend_for_items(item, k) if item else run.recommend(user, k)
    if out is None:
        (print_json if as_json else display.show_recommendations)(table.to_pylist())
    else:
        for note in write_file([table], out):
            announce(f"Note: {note}", quiet=False)
        announce(f"Wrote {table.num_rows:,} recommendations to {out}.", quiet)


@opt.command(app, "examples")
def report(
    folder: opt.RunFolder,
    out: Annotated[Path, Option(metavar="FILE", help="The HTML file to write.")],
    *,
    overwrite: opt.Overwrite = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Write a run's report again, such as with no IDs or rows, to share."""
    check_file_destination(out, overwrite, (each for each in folder.rglob("*") if each.suffix != ".html"))
    page = ruleagent.load(folder).report(**settings)
    with new_file(out) as file:
        file.write(page.encode())
    announce(f"Wrote {out}.", quiet)
