"""The public function that shows how a log is read."""

from typing import Any, Unpack

from ruleagent.core.settings import LogOptions, Settings
from ruleagent.io.reading import Source
from ruleagent.signals.catalogue import write_term
from ruleagent.workflow.notes import notes_on_inputs
from ruleagent.workflow.reading import read_inputs
from ruleagent.workflow.splitting import split_inputs


def inspect(log: Source, **options: Unpack[LogOptions]) -> dict[str, Any]:
    """How a log will be read: counts, column roles, signals, the split and warnings. Nothing is trained."""
    settings = Settings.from_options(options, LogOptions)
    inputs = read_inputs(log, settings)
    split = split_inputs(inputs, settings)
    report = inputs.facts() | {"split": split.facts()}
    if inputs.on_target is not None:
        report["target"] = {
            "condition": settings.target,
            "matching_pairs": int(inputs.on_target.sum()),
            "scored_users": split.test.scored_users,
        }
    signals = inputs.matcher.signals.searchable(settings.ignore)
    report["unused_columns"] = inputs.matcher.signals.unused_columns(settings.ignore)
    return report | {"signals": list(map(write_term, signals)), "notes": notes_on_inputs(inputs, split)}
