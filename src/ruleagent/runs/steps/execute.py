"""The steps of a run in order. Their work is kept in `OUT.partial`, so that a stopped run can resume."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent._version import __version__
from ruleagent.core.cache import ResultCache, digest
from ruleagent.core.errors import InputError, LlmError
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import RESULT_NEUTRAL_SETTINGS
from ruleagent.logs.formats.writing import atomic_write
from ruleagent.runs.folder import check_destination, check_inputs_outside, locked, new_folder
from ruleagent.runs.run import Run, read_run, write_run
from ruleagent.runs.steps.baseline import require_usable_baseline
from ruleagent.runs.steps.finish import finish
from ruleagent.runs.steps.inputs import Inputs, Request
from ruleagent.runs.steps.prepare import PreparedRun, prepare
from ruleagent.runs.steps.search import SearchResult

_MANIFEST, _RULES, _RESULTS = "manifest.json", "rules.yaml", "results"
_UNFINISHED = "# The best rules so far of an unfinished run. They have had no verdict.\n"


def execute(
    request: Request,
    search: Callable[[PreparedRun], SearchResult],
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    listener: Listener | None = None,
) -> Run:
    """Makes a run: reads the log, gets rules from `search`, takes the verdict, and writes any `out`."""
    reporter = Reporter(listener)

    def run_steps(inputs: Inputs, cache: ResultCache) -> Run:
        prepared = prepare(request, inputs, cache, reporter)
        require_usable_baseline(prepared)
        return finish(search(prepared))

    if out is None:
        if resume:
            raise InputError("There is nothing to resume without a folder. Pass out as well.")
        return _raise_if_llm_failed(run_steps(request.read(reporter), ResultCache()))
    workspace = _Workspace(Path(out).expanduser(), resume, overwrite)
    with workspace.opened(request.input_files):
        inputs = request.read(reporter)
        if finished := workspace.begin(_manifest(request, inputs)):
            reporter.tell("note", f"The run in {out} had already finished.")
            return finished
        if resume:
            start = "Going on from the work" if workspace.had_work else "Starting afresh: there is no work"
            reporter.tell("note", f"{start} in {workspace.folder}.")
        run = run_steps(inputs, workspace)
        workspace.save(run)
        return _raise_if_llm_failed(run, f" The work so far is in {out}.")


def _manifest(request: Request, inputs: Inputs) -> dict[str, Any]:
    """All that decides a run's result: the release, digests of the inputs, and the settings."""
    logs = {"the log": inputs.log, "valid": inputs.valid, "test": inputs.test}
    tables: dict[str, str] = {table.side: table.digest() for table in inputs.log.sides}
    return {
        "the release": __version__,
        "the command": request.command,
        **{name: log.digest() if log else None for name, log in logs.items()},
        **({"the log": inputs.large.digest()} if inputs.large else {}),
        **{side: tables.get(side) for side in ("items", "users")},
        "rules": digest(request.rules.to_yaml()),
        "baseline": request.baseline and digest(request.baseline.to_yaml()),
        **request.settings.model_dump(mode="json", exclude=RESULT_NEUTRAL_SETTINGS),
    }


def _raise_if_llm_failed(run: Run, whereabouts: str = "") -> Run:
    """Returns the run, unless a failure of the language model's endpoint cut its search short."""
    if failure := (run.summary["llm"] or {}).get("failure"):
        raise LlmError(f"The search stopped early. {failure}{whereabouts}", run)
    return run


class _Workspace(ResultCache):
    """The folder `OUT.partial`, which caches an unfinished run's results on disk."""

    def __init__(self, out: Path, resume: bool, overwrite: bool) -> None:
        self._out, self._resume, self._overwrite = out, resume, overwrite
        self.folder = out.resolve().with_name(f"{out.resolve().name}.partial")
        self._manifest_file, self._fingerprint = self.folder / _MANIFEST, ""
        # Whether the folder holds the work of an earlier attempt.
        self.had_work = False

    @contextmanager
    def opened(self, inputs: list[Path]) -> Iterator[None]:
        """Locks the output. The work is kept after any failure but bad input, which resuming cannot mend."""
        check_destination(self._out, self._overwrite or self._resume, inputs)
        with locked(self._out):
            self.had_work = self._manifest_file.exists()
            self._require_writable(inputs)
            try:
                yield
            except InputError:
                if not self.had_work:
                    self._discard()
                raise
            except BaseException as error:
                if self._manifest_file.exists():
                    rules = self.folder / _RULES
                    best = f"The best rules so far are in {rules}. " if rules.exists() else ""
                    error.add_note(f"{best}To go on from here, repeat the command with --resume.")
                raise
            self._discard()

    def _require_writable(self, inputs: list[Path]) -> None:
        """Refuses to start where the output or this folder holds something that may not be replaced."""
        # Again, as taking the lock may have restored a run that was moved aside.
        check_destination(self._out, self._overwrite or self._resume, inputs)
        check_inputs_outside(self.folder, inputs)
        own = {_MANIFEST, _RULES, _RESULTS}
        if self.folder.is_file() or any(entry.name not in own for entry in self.folder.glob("[!.]*")):
            remedy = "Move it, or choose another --out."
            raise InputError(f"{self.folder} is in the way of this run's work. {remedy}")
        if self.had_work and not (self._resume or self._overwrite):
            remedy = "Pass --resume to go on, or --overwrite to start again."
            raise InputError(f"{self.folder} holds an unfinished run. {remedy}")

    def begin(self, manifest: dict[str, Any]) -> Run | None:
        """Resumes the work or starts it afresh. Returns the run if this very one has already finished."""
        self._fingerprint = digest(sorted(manifest.items()))
        resuming = self._resume and self.had_work
        if resuming:
            self._require_same_manifest(manifest)
        if self._resume and (self._out / "summary.json").exists() and not (resuming and self._overwrite):
            earlier = read_run(self._out)
            if earlier.summary.get("fingerprint") == self._fingerprint:
                self._overwrite = True
                if not resuming and not (earlier.summary["llm"] or {}).get("failure"):
                    return earlier
            elif not self._overwrite:
                raise InputError(
                    f"{self._out} holds a finished run of another log or other settings. "
                    "Choose another --out, or pass --overwrite."
                )
        if not resuming:
            self._discard()
            self.had_work = False
            (self.folder / _RESULTS).mkdir(parents=True)
            with atomic_write(self._manifest_file) as file:
                file.write(json.dumps(manifest, indent=2).encode())
        return None

    def _require_same_manifest(self, manifest: dict[str, Any]) -> None:
        """Refuses to resume work whose inputs or settings differ from these."""
        remedy = "pass --overwrite in place of --resume to start again"
        try:
            before = {**json.loads(self._manifest_file.read_bytes())}
        except (ValueError, TypeError):
            raise InputError(f"{self.folder} is damaged, so {remedy}.") from None
        if changed := [name for name, value in manifest.items() if before.get(name) != value]:
            raise InputError(
                f"Cannot resume, as this has changed: {', '.join(changed)}. "
                f"Restore what {self._manifest_file} records, or {remedy}."
            )

    def get_or_compute(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        """Loads the array that is stored under `identity`, or computes and stores it."""
        path = self.folder / _RESULTS / f"{digest(*identity)}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(path, allow_pickle=False))
        result = compute()
        with atomic_write(path) as file:
            np.save(file, result, allow_pickle=False)
        return result

    def checkpoint_rules(self, text: str) -> None:
        """Writes the best rules so far, as a rule file."""
        with atomic_write(self.folder / _RULES) as file:
            file.write((_UNFINISHED + text).encode())

    def save(self, run: Run) -> None:
        """Writes the finished run to the output folder, with the fingerprint of its manifest."""
        run.summary["fingerprint"] = self._fingerprint
        with new_folder(self._out, self._overwrite) as folder:
            write_run(run, folder)

    def _discard(self) -> None:
        """Deletes the work. The manifest goes first, so that a half-deleted folder is never resumed."""
        self._manifest_file.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
