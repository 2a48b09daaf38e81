"""What the caller asked for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ruleagent.core.errors import InputError
from ruleagent.core.settings import CheckOptions, DiscoverOptions, Settings, TrainOptions
from ruleagent.data.side_tables import SideSources
from ruleagent.io.reading import Source
from ruleagent.models.own import OwnSettings
from ruleagent.rules.schema import Rules, RuleSet, rule_set_of

Command = Literal["discover", "check", "train"]
# The settings that a rule file keeps, and brings to any run that does not pass its own.
REMEMBERED = {"target", "keep", "derive", "horizon", "repeats", "value", "candidates"}
_OPTIONS = {"discover": DiscoverOptions, "check": CheckOptions, "train": TrainOptions}


@dataclass(frozen=True, eq=False)
class Request:
    command: Command
    settings: Settings
    log: Source
    valid: Source = None
    test: Source = None
    rules_source: Source = None
    rules: RuleSet = field(default_factory=RuleSet)
    # Settings are saved, so they hold only its name.
    own_model: OwnSettings | None = None
    baseline_source: Source = None
    baseline: RuleSet | None = None
    sides: SideSources = field(default_factory=dict)

    @property
    def sources(self) -> dict[str, Source]:
        given = {"log": self.log, "valid": self.valid, "test": self.test, "rules": self.rules_source}
        given |= [("baseline", self.baseline_source), *self.sides.items()]
        return {name: source for name, source in given.items() if source is not None}

    def to_json(self, log_name: str) -> dict[str, Any]:
        """What a report needs to say how to repeat the run."""
        return {
            "command": self.command,
            "name": log_name,
            "inputs": {
                name: os.fspath(source) if isinstance(source, str | os.PathLike) else None
                for name, source in self.sources.items()
            },
        }


def request_for(
    command: Command,
    logs: tuple[Source, Source, Source],
    rules: Rules | None,
    baseline: Rules | None,
    options: Mapping[str, object],
    sides: SideSources | None = None,
) -> Request:
    given = RuleSet() if rules is None else rule_set_of(rules)
    if command == "check" and not given.rules:
        raise InputError("The rule file has no rules to check. For the plain model, use train.")
    values = given.model_dump(include=REMEMBERED)
    if options.get("split") not in (None, "backtest") or logs[1] is not None:
        del values["horizon"]
    values |= {name: value for name, value in options.items() if value or name not in values}
    for name in ("horizon", "repeats", "value", "candidates"):
        if options.get(name) in (False, ""):
            values.pop(name, None)
    own = None
    if not isinstance(values.get("model"), str | None):
        own = OwnSettings.of(values["model"])
        values["model"] = own.model
    settings = Settings.from_options(values, _OPTIONS[command])
    if settings.denoiser is not None and given.rules:
        raise InputError("Pass --rules or --denoiser, not both.")
    if settings.denoiser is not None and settings.drop_accounts:
        raise InputError("Pass --drop-accounts or --denoiser, not both.")
    if not isinstance(baseline, RuleSet | str | os.PathLike | None):
        raise InputError(f"The baseline is a {type(baseline).__name__}. Pass a rule file or a RuleSet.")
    current = None if baseline is None else rule_set_of(baseline)
    return Request(command, settings, *logs, rules, given, own, baseline, current, sides or {})
