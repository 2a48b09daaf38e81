"""The tools over the Model Context Protocol, on standard input and output. It needs the extra `mcp`."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from ruleagent._version import __version__
from ruleagent.agent.tools.arguments import tool_description, tool_names, tool_parameters
from ruleagent.agent.tools.toolbox import GUIDE
from ruleagent.core.errors import RuleAgentError
from ruleagent.core.progress import Progress
from ruleagent.runs.steps.mcp_session import McpSession, Permissions

_INSTRUCTIONS = f"""\
RuleAgent learns readable rules for how much each interaction of a log should count. Start with open_log. \
If a call times out, its work goes on: wait with describe, or repeat finish. Where a message names a flag \
such as --user-col, pass the argument user_col to open_log.
{GUIDE}"""
# A client gives up on a call that stays silent for long, so progress is repeated even if it is unchanged.
_POLL_SECONDS, _HEARTBEAT_SECONDS = 0.2, 5
_READ_ONLY = ("audit", "query", "pair", "describe", "profile")
# A call that the client gave up on: its tool's name, and its result.
_Abandoned = tuple[str, Future[types.CallToolResult]]


def build_server(permissions: Permissions) -> Server[Any]:
    """An MCP server that offers the agent's tools, within what `permissions` allow."""
    handlers = _Handlers(permissions)
    return Server(
        "ruleagent",
        version=__version__,
        instructions=_INSTRUCTIONS,
        lifespan=handlers.lifespan,
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
    )


async def serve(server: Server[Any]) -> None:
    """Runs `server` on standard input and output, until the client closes the input."""
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


class _Handlers:
    """Answers an MCP client's requests to list the tools and to call one."""

    def __init__(self, permissions: Permissions) -> None:
        self._permissions, self._toolbox = permissions, McpSession(permissions, self._record_progress).toolbox
        # Calls run in turn, even after a client has given one up, and the server answers pings meanwhile.
        self._worker, self._doing = ThreadPoolExecutor(1), ""
        self._abandoned: _Abandoned | None = None

    @asynccontextmanager
    async def lifespan(self, _: Server[Any]) -> AsyncIterator[None]:
        """Waits for the last call when the client leaves, so that a `finish` still writes its run."""
        with self._worker:
            yield

    async def list_tools(self, *_: Any) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=list(map(self._describe_tool, tool_names(self._permissions.show_rows)))
        )

    async def call_tool(
        self, context: ServerRequestContext[Any], call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        """Runs a tool on the worker thread, and sends the client progress until its result is ready."""
        job = self._worker.submit(self._run_tool, call, self._abandoned)
        work, self._abandoned = asyncio.wrap_future(job), None
        told, when, reports = "", time.monotonic(), count(1)
        try:
            while not (await asyncio.wait([work], timeout=_POLL_SECONDS))[0]:
                if self._doing != told or time.monotonic() - when > _HEARTBEAT_SECONDS:
                    told, when = self._doing, time.monotonic()
                    await context.session.report_progress(next(reports), message=told)
            return work.result()
        except asyncio.CancelledError:
            self._abandoned = call.name, job
            raise

    def _run_tool(
        self, call: types.CallToolRequestParams, abandoned: _Abandoned | None
    ) -> types.CallToolResult:
        """Calls a tool. An error becomes an error result, with none of the log's values in its text."""
        # A client that has missed an error would take the search that was open before for the new one.
        if abandoned and abandoned[0] != call.name and (missed := abandoned[1].result()).is_error:
            why = " ".join(part.text for part in missed.content if isinstance(part, types.TextContent))
            return _error(f"This call was not run, as your earlier {abandoned[0][:40]} failed. {why}")
        self._doing = f"Working on {call.name[:40]}"
        try:
            result = self._toolbox.call(call.name, call.arguments)
        except Exception as error:
            text = error.message if isinstance(error, RuleAgentError) else str(error)
            if not isinstance(error, RuleAgentError | OSError):
                # Its words may quote the log, so they go to the owner alone.
                logging.getLogger(__name__).exception("%s failed", call.name)
                text = (
                    f"{call.name} failed with {type(error).__name__}. Check the arguments, paths above all."
                )
            return _error(text)
        text = json.dumps(result, ensure_ascii=False)
        return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=result)

    def _record_progress(self, progress: Progress) -> None:
        """Keeps the current step for progress messages, but no result or note, which may quote the log."""
        if progress.kind == "doing":
            self._doing = progress.text

    def _describe_tool(self, name: str) -> types.Tool:
        hints = types.ToolAnnotations(
            read_only_hint=name in _READ_ONLY,
            destructive_hint=name == "open_log" or (name == "finish" and self._permissions.overwrite),
            open_world_hint=False,
        )
        schema = tool_parameters(name, ("out",) if self._permissions.out else ())
        return types.Tool(
            name=name, description=tool_description(name), input_schema=schema, annotations=hints
        )


def _error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)
