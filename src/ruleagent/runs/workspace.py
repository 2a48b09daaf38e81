"""A run that is under way. Its work is kept in `OUT.partial` until the run folder is in place."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ruleagent.core.cache import ResultCache, digest
from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.logs.formats.writing import new_file
from ruleagent.runs.folder import check_destination, check_inputs_outside, locked, new_folder
from ruleagent.runs.run import Run, read_run, write_run

_MANIFEST, _RULES, _RESULTS = "manifest.json", "rules.yaml", "results"
_UNFINISHED = "# The best rules so far of an unfinished run. They have had no verdict.\n"


class Workspace(ResultCache):
    def __init__(self, out: Path, resume: bool, overwrite: bool) -> None:
        self._out, self._resume, self._overwrite = out, resume, overwrite
        self.folder = out.resolve().with_name(f"{out.resolve().name}.partial")
        self.had_work = self.has_work
        self._fingerprint = ""

    @property
    def has_work(self) -> bool:
        return (self.folder / _MANIFEST).exists()

    def check(self, inputs: list[Path]) -> None:
        """Whatever can be refused before the log is read."""
        check_destination(self._out, self._overwrite or self._resume, inputs)
        check_inputs_outside(self.folder, inputs)
        own = {_MANIFEST, _RULES, _RESULTS}
        if self.folder.is_file() or any(entry.name not in own for entry in self.folder.glob("[!.]*")):
            raise InputError(
                f"{self.folder} is in the way of this run's work. Move it, or choose another --out."
            )
        if self.had_work and not (self._resume or self._overwrite):
            raise InputError(
                f"{self.folder} holds an unfinished run. "
                "Pass --resume to go on, or --overwrite to start again."
            )

    def begin(self, identity: dict[str, Any]) -> Run | None:
        """`identity` is all that decides the result. Gives the run, if this very one has already finished."""
        self._fingerprint = digest(sorted(identity.items()))
        resuming = self._resume and self.had_work
        if resuming:
            self._require_same(identity)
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
            self.discard()
            self.had_work = False
            (self.folder / _RESULTS).mkdir(parents=True)
            with new_file(self.folder / _MANIFEST) as file:
                file.write(json.dumps(identity, indent=2).encode())
        return None

    def _require_same(self, identity: dict[str, Any]) -> None:
        remedy = "pass --overwrite in place of --resume to start again"
        try:
            # A setting that is newer than the work was at its default.
            before = Settings().model_dump(mode="json") | json.loads((self.folder / _MANIFEST).read_bytes())
        except (ValueError, TypeError):
            raise InputError(f"{self.folder} is damaged, so {remedy}.") from None
        if changed := [name for name, value in identity.items() if before.get(name) != value]:
            raise InputError(
                f"Cannot resume, as this has changed: {', '.join(changed)}. "
                f"Restore what {self.folder / _MANIFEST} records, or {remedy}."
            )

    def get_or_compute(self, compute: Callable[[], NDArray[Any]], *identity: object) -> NDArray[Any]:
        path = self.folder / _RESULTS / f"{digest(*identity)}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(path, allow_pickle=False))
        result = compute()
        with new_file(path) as file:
            np.save(file, result, allow_pickle=False)
        return result

    def keep_rules(self, text: str) -> None:
        with new_file(self.folder / _RULES) as file:
            file.write((_UNFINISHED + text).encode())

    def save(self, run: Run) -> None:
        run.summary["fingerprint"] = self._fingerprint
        with new_folder(self._out, self._overwrite) as folder:
            write_run(run, folder)

    def discard(self) -> None:
        # The manifest goes first, so that what is left of the rest is never resumed.
        (self.folder / _MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    def advice(self) -> str:
        rules = self.folder / _RULES
        best = f"The best rules so far are in {rules}. " if rules.exists() else ""
        return f"{best}To go on from here, repeat the command with --resume."


@contextmanager
def workspace(out: Path, resume: bool, overwrite: bool, inputs: list[Path]) -> Iterator[Workspace]:
    """The work is kept if the run stops for any cause but bad input, which no resuming would mend."""
    check_destination(out, overwrite or resume, inputs)
    with locked(out):
        work = Workspace(out, resume, overwrite)
        work.check(inputs)
        try:
            yield work
        except InputError:
            if not work.had_work:
                work.discard()
            raise
        except BaseException as error:
            if work.has_work:
                error.add_note(work.advice())
            raise
        work.discard()
