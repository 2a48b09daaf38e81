"""The two ends of a search that an outside model drives: reading its log, and making its run."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ruleagent.agent.memory import Discovery
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.tools.arguments import Finish, OpenLog
from ruleagent.agent.tools.search import Result, Search, Tally
from ruleagent.agent.tools.toolbox import Toolbox
from ruleagent.agent.tools.view import what_a_model_may_see, withheld_and_noted
from ruleagent.core.cache import ResultCache
from ruleagent.core.errors import InputError, revealed
from ruleagent.core.progress import Listener, Reporter
from ruleagent.logs.formats.reading import source_files
from ruleagent.logs.side_tables import side_sources
from ruleagent.rules.editing import is_policy
from ruleagent.rules.schema import NO_FACTOR, paths
from ruleagent.runs.folder import check_destination
from ruleagent.runs.steps.baseline import require_usable_baseline
from ruleagent.runs.steps.finish import finish
from ruleagent.runs.steps.inputs import Request, read_inputs, request_for
from ruleagent.runs.steps.prepare import prepare
from ruleagent.runs.steps.search import Groundwork, confirmed, with_policy

REASONER = "mcp"
_NOT_SETTINGS = {"log", "out", "items", "users", "rules", "baseline", "valid", "test"}
_SPLIT_BY = {"seed", "split", "horizon", "keep", "valid", "test", "user_col", "item_col", "time_col"}
_FLATTERS = "before it chose these rules, so the verdict may flatter them."


@dataclass(frozen=True)
class Permissions:
    """What the owner allowed when starting the server. No call can widen them."""

    # If given, the only folder that may be written.
    out: Path | None = None
    overwrite: bool = False
    show_rows: bool = False
    ignore: tuple[str, ...] = ()
    threads: int | None = None


@dataclass
class _Past:
    """Of one log. Opening it again neither lowers the pass mark, nor hides a look at its test rows."""

    tally: Tally = field(default_factory=Tally)
    splits: set[str] = field(default_factory=set)
    tested: bool = False

    def notes_on(self, call: OpenLog) -> list[str]:
        self.splits.add(call.model_dump_json(include=_SPLIT_BY))
        if self.tested:
            return [f"The model had seen a verdict on this log {_FLATTERS}"]
        looked = self.tally.trials or self.tally.looks
        return [f"The model had studied this log under another split {_FLATTERS}"] * bool(
            looked and len(self.splits) > 1
        )


@dataclass(frozen=True, eq=False)
class _Open:
    ground: Groundwork
    out: str | None
    past: _Past


class Host:
    """It writes nothing before `finish`."""

    def __init__(self, permissions: Permissions, listener: Listener | None = None) -> None:
        self._permissions, self._listener = permissions, listener
        self._open: _Open | None = None
        self._pasts = defaultdict[tuple[Path, ...], _Past](_Past)
        self.toolbox = Toolbox(opener=self._opened, closer=self._finished)

    def _opened(self, call: OpenLog) -> tuple[Search, Result]:
        request, reporter = self._request(call), Reporter(self._listener)
        if call.out or self._permissions.out:
            self._destination(call.out, request)
        reporter.tell("doing", "Reading the log")
        rules = [request.rules, *filter(None, [request.baseline])]
        inputs = read_inputs(request.log, request.settings, request.valid, request.test, rules, request.sides)
        may_see = what_a_model_may_see(inputs.pairs, request.settings)
        try:
            prepared = prepare(request, inputs, ResultCache(), reporter)
        except InputError as error:
            raise InputError(revealed(error.message, may_see)) from None
        require_usable_baseline(prepared)
        withheld = withheld_and_noted(prepared.split.train_and_valid, request.settings, reporter)
        ground = Groundwork.laid(prepared)
        found = replace(ground.run_agent(BuiltinReasoner()), reasoner=REASONER, stopped_by="model_finished")
        past = self._pasts[tuple(file.resolve() for file in source_files(request.log))]
        reporter.note(*past.notes_on(call), *_on_given_rules(request, found))
        search = ground.search(found, withheld, past.tally)
        self._open = _Open(ground, call.out, past)
        notes = [str(revealed(note, may_see)) for note in reporter.messages.values()]
        return search, {"flagged_accounts": len(prepared.accounts.flagged_ids), "notes": notes}

    def _finished(self, search: Search, call: Finish) -> Result:
        assert self._open is not None
        ground, prepared = self._open.ground, self._open.ground.prepared
        out = self._destination(call.out or self._open.out, prepared.request)
        run = finish(prepared, with_policy(prepared, confirmed(prepared, ground.result(search.discovery))))
        prepared.reporter.tell("doing", "Writing the run")
        run.save(out, overwrite=self._permissions.overwrite)
        self._open.past.tested = True
        self._open, summary = None, run.summary
        return {
            "out": str(out),
            "report": str(out / "report.html"),
            **{key: summary[key] for key in ("verdict", "sentence")},
            "test_ndcg@20": {arm: round(metrics["ndcg@20"], 4) for arm, metrics in summary["test"].items()},
        }

    def _request(self, call: OpenLog) -> Request:
        allowed = self._permissions
        options: Mapping[str, Any] = call.model_dump(exclude=_NOT_SETTINGS, exclude_none=True)
        options = {**options, "ignore": (*allowed.ignore, *call.ignore), "threads": allowed.threads}
        logs, sides = (call.log, call.valid, call.test), side_sources(call.items, call.users)
        request = request_for("discover", logs, call.rules, call.baseline, options, sides)
        return replace(request, settings=request.settings.model_copy(update={"show_rows": allowed.show_rows}))

    def _destination(self, named: str | None, request: Request) -> Path:
        fixed = self._permissions.out and self._permissions.out.expanduser().resolve()
        out = Path(named).expanduser().resolve() if named else fixed
        if out is None:
            raise InputError("Name a new folder for the run, as out.")
        if fixed and out != fixed:
            raise InputError(f"This server was started to write {fixed} alone. Leave out the argument out.")
        if (out / "summary.json").exists() and not self._permissions.overwrite:
            remedy = "Ask the owner to move it, or" if fixed else "Name another as out, or ask the owner"
            raise InputError(f"{out} already holds a run. {remedy} to start the server with --overwrite.")
        files = [file for source in request.sources.values() for file in source_files(source)]
        check_destination(out, self._permissions.overwrite, files)
        return out


def _on_given_rules(request: Request, found: Discovery) -> list[str]:
    given = (path[-1] for path in paths(tuple(rule for rule in request.rules.rules if not is_policy(rule))))
    left = [rule.model_dump(include={"when", *NO_FACTOR}) for *_, rule in paths(found.rules)]
    gone = [rule.id for rule in given if rule.model_dump(include={"when", *NO_FACTOR}) not in left]
    return [f"The built-in search retired or changed these of the given rules: {', '.join(gone)}."] * bool(
        gone
    )
