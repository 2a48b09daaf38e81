"""Replies on disk, one file each, so that a repeated run costs nothing."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

from platformdirs import user_cache_path
from pydantic import ValidationError

from ruleagent.agent.reasoners.llm.completion import Completion
from ruleagent.core.errors import InputError


class ReplyCache:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder.expanduser() if folder else user_cache_path("ruleagent") / "llm"
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise InputError(
                f"Cannot cache replies in {self._folder} ({error.strerror}). Pass another --llm-cache."
            ) from None

    def get(self, request: object) -> Completion | None:
        try:
            return Completion.model_validate_json(self._path(request).read_bytes())
        except (OSError, ValidationError):
            return None

    def put(self, request: object, completion: Completion) -> bool:
        """Whether it was stored. A full disk must not cost the run a reply that it has paid for."""
        try:
            handle, scratch = tempfile.mkstemp(dir=self._folder, suffix=".part")
            with os.fdopen(handle, "wb") as file:
                file.write(completion.model_dump_json().encode())
            Path(scratch).replace(self._path(request))
        except OSError:
            return False
        return True

    def _path(self, request: object) -> Path:
        return self._folder / f"{hashlib.sha256(json.dumps(request).encode()).hexdigest()}.json"
