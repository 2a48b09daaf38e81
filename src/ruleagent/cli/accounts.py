"""The command that finds accounts, and how its findings look."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.table import Table
from typer import Option, Typer

import ruleagent
from ruleagent.cli import options as opt
from ruleagent.cli.terminal import announce, console, plain, print_json, showing_progress
from ruleagent.core.settings import AccountOptions

if TYPE_CHECKING:
    import pyarrow as pa

app = Typer()
_MOST_LINES = 20


@opt.command(app, AccountOptions)
def accounts(
    log: opt.Log,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .parquet, .csv or .tsv file, with every account.")
    ] = None,
    *,
    items: opt.Items = None,
    users: opt.Users = None,
    config: opt.Config = None,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Find bots, crawlers and rings, each with its evidence. It needs no target, and trains nothing."""
    from ruleagent.auditing.listing import counts_of

    with showing_progress(quiet) as progress:
        found = ruleagent.accounts(
            log, out=out, overwrite=overwrite, progress=progress, items=items, users=users, **settings
        )
    if out is not None:
        announce(f"Wrote {out}.", quiet)
    if as_json:
        print_json(counts_of(found) | {"findings": found.filter(found["ra_flagged"]).to_pylist()})
    else:
        show_accounts(found, _MOST_LINES, str(out or "the file that --out writes"))


def show_accounts(table: "pa.Table", most: int, file: str, advice: str = "") -> None:
    from ruleagent.auditing.listing import HEADINGS, counts_of, headline, lines_of

    screen, (lines, more) = console(), lines_of(table, most)
    if lines:
        shown = Table(box=None, pad_edge=False)
        for heading, share in zip(HEADINGS, (None, 24, None, None), strict=True):
            shown.add_column(heading, overflow="fold", max_width=share if screen.is_terminal else None)
        for line in lines:
            shown.add_row(*map(plain, line))
        screen.print(shown)
    rest = f" {more:,} of them are only in {file}." * (more > 0)
    screen.print(plain(headline(counts_of(table)), "bold") + plain(advice + rest))
