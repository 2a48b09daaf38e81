"""The start and end of a search that an MCP client's model drives: opening a log, and writing the run."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.tools.arguments import Finish, OpenLog
from ruleagent.agent.tools.search import SearchTally, ToolSearch
from ruleagent.agent.tools.session import Result
from ruleagent.agent.tools.toolbox import Toolbox
from ruleagent.agent.tools.view import value_visibility_test, withhold_private_columns
from ruleagent.core.cache import ResultCache
from ruleagent.core.errors import InputError, unredacted
from ruleagent.core.progress import Listener, Reporter
from ruleagent.core.settings import NO_COLUMN
from ruleagent.logs.formats.reading import source_files
from ruleagent.logs.side_tables import side_sources
from ruleagent.rules.editing import Tree
from ruleagent.rules.schema import NO_FACTOR, paths
from ruleagent.runs.folder import check_destination
from ruleagent.runs.steps.baseline import require_usable_baseline
from ruleagent.runs.steps.confirmation import confirm_on_whole_log
from ruleagent.runs.steps.discovery import Discovery
from ruleagent.runs.steps.finish import finish
from ruleagent.runs.steps.inputs import Request, build_request
from ruleagent.runs.steps.prepare import prepare

_REASONER = "mcp"
_NOT_SETTINGS = {"log", "out", "items", "users", "rules", "baseline", "valid", "test", "no_time"}
_ROLE_ARGUMENTS = {"user_col", "item_col", "time_col", "no_time"}
_SPLIT_ARGUMENTS = {"seed", "split", "horizon", "keep", "valid", "test", *_ROLE_ARGUMENTS}
_ARMS = (
    "All are without the dropped rows. plain has no weights; cleaned has the rules of rules.yaml; served is "
    "cleaned, blended with a list, as the run recommends. The others are alternatives: recipe is the usual "
    "weights tuned by search, and shuffled is a control."
)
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
class _LogHistory:
    """What the model has done with one log. Reopening it resets neither the gate nor these warnings."""

    tally: SearchTally = field(default_factory=SearchTally)
    splits: set[str] = field(default_factory=set)
    tested: bool = False

    def record_opening(self, call: OpenLog) -> list[str]:
        """Records the call's split, and returns a warning if the model may have seen its test rows."""
        self.splits.add(call.model_dump_json(include=_SPLIT_ARGUMENTS))
        if self.tested:
            return [f"The model had seen a verdict on this log {_FLATTERS}"]
        if (self.tally.trials or self.tally.looks) and len(self.splits) > 1:
            return [f"The model had studied this log under another split {_FLATTERS}"]
        return []


class McpSession:
    """Gives an MCP client the tools to open a log, edit rules and finish a run. Only `finish` writes."""

    def __init__(self, permissions: Permissions, listener: Listener | None = None) -> None:
        self._permissions, self._listener = permissions, listener
        # Of the log that is open: its search, the folder that was named for its run, and its history.
        self._open: tuple[Discovery, str | None, _LogHistory] | None = None
        self._histories = defaultdict[tuple[Path, ...], _LogHistory](_LogHistory)
        self.toolbox = Toolbox(opener=self._open_log, closer=self._finish_run)

    def _open_log(self, call: OpenLog) -> tuple[ToolSearch, Result]:
        """The tool `open_log`: reads the log, runs the built-in search, and hands its result to the model."""
        request, reporter = self._build_request(call), Reporter(self._listener)
        if call.out or self._permissions.out:
            self._checked_destination(call.out, request)
        inputs = request.read(reporter)
        may_see = value_visibility_test(inputs.pairs, request.settings)
        try:
            prepared = prepare(request, inputs, ResultCache(), reporter)
        except InputError as error:
            raise InputError(unredacted(error.message, may_see)) from None
        require_usable_baseline(prepared)
        withheld = withhold_private_columns(prepared.split.train_and_valid, request.settings, reporter)
        discovery = Discovery(prepared, BuiltinReasoner())
        found = discovery.agent().memory.rules.in_force
        history = self._histories[tuple(file.resolve() for file in source_files(request.log))]
        reporter.note(*history.record_opening(call), *_notes_on_changed_rules(request, found))
        self._open = discovery, call.out, history
        notes = [str(unredacted(note, may_see)) for note in reporter.messages.values()]
        facts = {"flagged_accounts": len(prepared.cleaner.audit.accounts.flagged_ids), "notes": notes}
        return ToolSearch(discovery, withheld, _REASONER, history.tally), facts

    def _finish_run(self, search: ToolSearch, call: Finish) -> Result:
        """The tool `finish`: takes the verdict on the model's rules, and writes the run folder."""
        assert self._open is not None
        discovery, named, history = self._open
        prepared = discovery.prepared
        out = self._checked_destination(call.out or named, prepared.request)
        search.close()
        run = finish(confirm_on_whole_log(discovery.result(_REASONER, "model_finished")))
        prepared.reporter.tell("doing", "Writing the run")
        run.save(out, overwrite=self._permissions.overwrite)
        history.tested = True
        self._open, summary = None, run.summary
        return {
            "out": str(out),
            "report": str(out / "report.html"),
            **{key: summary[key] for key in ("verdict", "sentence")},
            "your_drop_rules": [rule.id for rule in run.rules.drop if rule.author],
            "arms": _ARMS,
            "test_ndcg@20": {arm: round(metrics["ndcg@20"], 4) for arm, metrics in summary["test"].items()},
        }

    def _build_request(self, call: OpenLog) -> Request:
        """The `discover` request for an `open_log` call, within the owner's permissions."""
        allowed = self._permissions
        options = call.model_dump(exclude=_NOT_SETTINGS, exclude_none=True)
        options |= {"ignore": (*allowed.ignore, *call.ignore), "threads": allowed.threads}
        options |= {"time_col": NO_COLUMN} if call.no_time else {}
        logs, sides = (call.log, call.valid, call.test), side_sources(call.items, call.users)
        request = build_request("discover", logs, call.rules, call.baseline, options, sides)
        return replace(request, settings=request.settings.model_copy(update={"show_rows": allowed.show_rows}))

    def _checked_destination(self, named: str | None, request: Request) -> Path:
        """The folder to write the run to. Refuses one that the owner's permissions do not allow."""
        fixed = self._permissions.out and self._permissions.out.expanduser().resolve()
        out = Path(named).expanduser().resolve() if named else fixed
        if out is None:
            raise InputError("Name a new folder for the run, as out.")
        if fixed and out != fixed:
            raise InputError(f"This server was started to write {fixed} alone. Leave out the argument out.")
        if (out / "summary.json").exists() and not self._permissions.overwrite:
            remedy = "Ask the owner to move it, or" if fixed else "Name another as out, or ask the owner"
            raise InputError(f"{out} already holds a run. {remedy} to start the server with --overwrite.")
        check_destination(out, self._permissions.overwrite, request.input_files)
        return out


def _notes_on_changed_rules(request: Request, found: Tree) -> list[str]:
    """A note that names the given rules which the built-in search removed or changed, if there are any."""
    given = request.rules.walk()
    left = [rule.model_dump(include={"when", *NO_FACTOR}) for *_, rule in paths(found)]
    gone = ", ".join(rule.id for rule in given if rule.model_dump(include={"when", *NO_FACTOR}) not in left)
    return [f"The built-in search retired or changed these of the given rules: {gone}."] if gone else []
