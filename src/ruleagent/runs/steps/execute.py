"""The steps of a run in order, with their work kept so that a stopped run can go on."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ruleagent._version import __version__
from ruleagent.core.cache import ResultCache, digest
from ruleagent.core.errors import InputError, LlmError
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import FREE_TO_CHANGE
from ruleagent.logs.formats.reading import source_files
from ruleagent.runs.run import Run
from ruleagent.runs.steps.baseline import require_usable_baseline
from ruleagent.runs.steps.finish import finish
from ruleagent.runs.steps.inputs import Inputs, Request, read_inputs
from ruleagent.runs.steps.prepare import Prepared, prepare
from ruleagent.runs.steps.search import SearchResult, with_policy
from ruleagent.runs.workspace import workspace


def execute(
    request: Request,
    search: Callable[[Prepared], SearchResult],
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    listener: Listener | None = None,
) -> Run:
    reporter = Reporter(listener)

    def read() -> Inputs:
        reporter.tell("doing", "Reading the log")
        rules = [request.rules, *filter(None, [request.baseline])]
        return read_inputs(request.log, request.settings, request.valid, request.test, rules, request.sides)

    def steps(inputs: Inputs, cache: ResultCache) -> Run:
        prepared = prepare(request, inputs, cache, reporter)
        require_usable_baseline(prepared)
        return finish(prepared, with_policy(prepared, search(prepared)))

    if out is None:
        if resume:
            raise InputError("There is nothing to resume without a folder. Pass out as well.")
        return _unless_cut_short(steps(read(), ResultCache()))
    files = [file for source in request.sources.values() for file in source_files(source)]
    with workspace(Path(out).expanduser(), resume, overwrite, files) as space:
        inputs = read()
        if finished := space.begin(_identity(request, inputs)):
            reporter.tell("note", f"The run in {out} had already finished.")
            return finished
        if resume:
            start = "Going on from the work" if space.had_work else "Starting afresh: there is no work"
            reporter.tell("note", f"{start} in {space.folder}.")
        run = steps(inputs, space)
        space.save(run)
        return _unless_cut_short(run, f" The work so far is in {out}.")


def _identity(request: Request, inputs: Inputs) -> dict[str, Any]:
    """All that decides the result."""
    logs = {"the log": inputs.log, "valid": inputs.valid, "test": inputs.test}
    tables: dict[str, str] = {table.side: table.digest() for table in inputs.log.sides}
    return {
        "the release": __version__,
        "the command": request.command,
        **{name: log.digest() if log else None for name, log in logs.items()},
        **{side: tables.get(side) for side in ("items", "users")},
        "rules": digest(request.rules.to_yaml()),
        "baseline": request.baseline and digest(request.baseline.to_yaml()),
        **request.settings.model_dump(mode="json", exclude=FREE_TO_CHANGE),
    }


def _unless_cut_short(run: Run, whereabouts: str = "") -> Run:
    if failure := (run.summary["llm"] or {}).get("failure"):
        raise LlmError(f"The search stopped early. {failure}{whereabouts}", run)
    return run
