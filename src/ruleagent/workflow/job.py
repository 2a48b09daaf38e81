"""From a request to a saved run: reading, the workspace, and what makes two runs the same."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ruleagent._version import __version__
from ruleagent.core.cache import ResultCache, digest
from ruleagent.core.errors import InputError, LlmError
from ruleagent.core.progress import Listener, Progress
from ruleagent.core.settings import Settings
from ruleagent.io.reading import Source, source_files
from ruleagent.models.base import RefitSettings
from ruleagent.rules.schema import RuleSet
from ruleagent.runs.run import Run
from ruleagent.runs.workspace import workspace
from ruleagent.workflow.dataset import Dataset
from ruleagent.workflow.pipeline import Pipeline

Command = Literal["discover", "check", "train"]
_FREE_TO_CHANGE = {"threads", "llm_timeout", "llm_concurrency"}


@dataclass(frozen=True)
class Job:
    log: Source
    valid: Source
    test: Source
    settings: Settings
    own: RefitSettings | None
    listener: Listener
    command: Command
    rules: RuleSet
    rules_source: Source

    def run(
        self,
        work: Callable[[Pipeline], Run],
        out: str | os.PathLike[str] | None,
        resume: bool,
        overwrite: bool,
    ) -> Run:
        if out is None:
            if resume:
                raise InputError("There is nothing to resume without a folder. Pass out as well.")
            return _unless_cut_short(work(self._pipeline(self._read(), None)))
        sources = (self.log, self.valid, self.test, self.rules_source)
        inputs = [file for source in sources for file in source_files(source)]
        with workspace(Path(out).expanduser(), resume, overwrite, inputs) as space:
            dataset = self._read()
            if finished := space.begin(self._identity(dataset)):
                self.listener(Progress("note", f"The run in {out} had already finished."))
                return finished
            if resume:
                start = "Going on from the work" if space.had_work else "Starting afresh: there is no work"
                self.listener(Progress("note", f"{start} in {space.folder}."))
            run = work(self._pipeline(dataset, space))
            space.save(run)
            return _unless_cut_short(run, f" The work so far is in {out}.")

    def _read(self) -> Dataset:
        self.listener(Progress("doing", "Reading the log"))
        most_pairs = self.settings.max_search_pairs if self.command != "train" else None
        return Dataset(self.log, self.settings, self.valid, self.test, most_pairs, self.rules.columns)

    def _pipeline(self, dataset: Dataset, cache: ResultCache | None) -> Pipeline:
        sources = {"log": self.log, "valid": self.valid, "test": self.test, "rules": self.rules_source}
        request = {
            "command": self.command,
            "name": dataset.log.raw.name,
            "inputs": {
                name: os.fspath(source) if isinstance(source, str | os.PathLike) else None
                for name, source in sources.items()
                if source is not None
            },
            "start": self.rules.to_yaml() if self.command == "discover" and self.rules.rules else None,
        }
        return Pipeline(dataset, self.settings, self.listener, self.own, cache, request)

    def _identity(self, dataset: Dataset) -> dict[str, Any]:
        return {
            "the release": __version__,
            "the command": self.command,
            **dataset.digests(),
            "rules": digest(self.rules.to_yaml()),
            **self.settings.model_dump(mode="json", exclude=_FREE_TO_CHANGE),
        }


def _unless_cut_short(run: Run, whereabouts: str = "") -> Run:
    if failure := (run.summary["llm"] or {}).get("failure"):
        raise LlmError(f"The search stopped early. {failure}{whereabouts}", run)
    return run
