"""The command that offers the tools to a coding assistant."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from ruleagent.cli import options as opt
from ruleagent.core.errors import InputError, missing_extra
from ruleagent.core.settings import ModelOptions, Settings

app = Typer()


@opt.command(app, "show_rows", "ignore", "threads")
def mcp(
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The only run folder that it may write. By default, the model names one."),
    ] = None,
    overwrite: opt.Overwrite = False,
    **settings: Any,
) -> None:
    """Let a coding assistant drive a search: an MCP server on standard input and output."""
    if why := missing_extra("mcp", "This command", "ruleagent[mcp]"):
        raise InputError(why)
    from ruleagent.api.mcp_server import serve
    from ruleagent.runs.steps.mcp_session import Permissions

    show_rows = settings.pop("show_rows")
    checked = Settings.from_options(settings, ModelOptions)
    serve(Permissions(out, overwrite, show_rows, checked.ignore, checked.threads))
