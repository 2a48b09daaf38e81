"""The functions of the public API."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from ruleagent.agent.reasoners import reasoner_factory
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Listener, ignore_progress
from ruleagent.core.settings import CheckOptions, DiscoverOptions, LogOptions, Settings, TrainOptions
from ruleagent.io.reading import Source
from ruleagent.models.own import OwnSettings
from ruleagent.rules.schema import Rules, RuleSet, rule_set_of
from ruleagent.runs.run import Run, read_run
from ruleagent.signals.catalogue import write_term
from ruleagent.workflow.dataset import Dataset
from ruleagent.workflow.job import Command, Job


def discover(
    log: Source,
    *,
    rules: Rules | None = None,
    valid: Source = None,
    test: Source = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[DiscoverOptions],
) -> Run:
    """Find rules for the interactions that mislead a recommender, and test whether they help.

    Args:
        log: A path, or a pandas, Polars or Arrow table, with a row for each interaction. Of a Spark
            frame, only a sample of whole users is brought here.
        rules: A rule file or a `RuleSet` to start from. It brings its `target`, `keep` and `derive`,
            unless those are passed here.
        valid: Ready-made validation rows. By default they are split from the log.
        test: Ready-made test rows, likewise. They have no effect on the rules or the model.
        out: The run folder to write. With it, the work is kept as it goes, in `OUT.partial`.
        resume: Go on from the work kept for `out`, if there is any.
        overwrite: Replace an earlier run in `out`, finished or not.
        progress: Called with a `Progress` as the work goes on.
        **options: The command's flags, with underscores: `target="rating >= 4"`, `keep`, `derive`,
            `ignore`, `user_col`, `item_col`, `time_col`, `date_order`, `decimal`, `split`, `seed`,
            `reasoner`, `model` (a name or an `OwnModel`),
            `device`, `preset`, `effort`, `threads`, `max_actions`, `max_seconds`, `max_drop`,
            `max_rules`, `max_search_pairs`, `eraser_alpha` and `examples`. For a language
            model: `llm`, `base_url`, `about`, `review`, `max_llm_calls`, `llm_context`,
            `llm_temperature`, `llm_timeout`, `llm_concurrency` and `llm_cache`.

    Raises:
        InputError: The log or a setting cannot be used, or the model's endpoint refuses a first call.
        LlmError: The endpoint failed later. The error's `run` holds the work up to then.
    """
    job = _job("discover", (log, valid, test), rules, options, progress)
    opener = reasoner_factory(job.settings)
    return job.run(lambda pipeline: pipeline.discover(opener, job.rules), out, resume, overwrite)


def check(
    rules: Rules,
    log: Source,
    *,
    valid: Source = None,
    test: Source = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[CheckOptions],
) -> Run:
    """Give rules that were written or edited the report and the verdict of discovered ones, rule by rule.

    The rules are not changed. The arguments are those of `discover`.
    """
    job = _job("check", (log, valid, test), rules, options, progress)
    return job.run(lambda pipeline: pipeline.check(job.rules), out, resume, overwrite)


def train(
    log: Source,
    *,
    rules: Rules | None = None,
    valid: Source = None,
    test: Source = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Tune, test and refit a recommender with no search: plain, under `rules`, or with a `denoiser`.

    A `denoiser` is tce, deca, bod, dcf or pld. The other arguments are those of `discover`.
    """
    job = _job("train", (log, valid, test), rules, options, progress)
    return job.run(lambda pipeline: pipeline.train(job.rules), out, resume, overwrite)


def inspect(log: Source, **options: Unpack[LogOptions]) -> dict[str, Any]:
    """How a log will be read: counts, column roles, signals, the split and warnings. Nothing is trained."""
    settings = Settings.from_options(options, LogOptions.__optional_keys__)
    dataset = Dataset(log, settings)
    report = dataset.facts() | dataset.split_facts()
    if dataset.on_target is not None:
        report["target"] = {
            "condition": settings.target,
            "matching_pairs": int(dataset.on_target.sum()),
            "scored_users": dataset.parts.test.scored_users,
        }
    signals = dataset.matcher.signals.searchable(settings.ignore)
    return report | {"signals": list(map(write_term, signals)), "notes": dataset.notes()}


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run folder."""
    return read_run(Path(path).expanduser())


def _job(
    command: Command,
    sources: tuple[Source, Source, Source],
    rules: Rules | None,
    options: Mapping[str, object],
    progress: Listener | None,
) -> Job:
    given = RuleSet() if rules is None else rule_set_of(rules)
    if command == "check" and not given.rules:
        raise InputError("The rule file has no rules to check. For the plain model, use train.")
    saved = given.model_dump(include={"target", "keep", "derive"})
    passed = {name: value for name, value in options.items() if value or name not in saved}
    allowed = {"discover": DiscoverOptions, "check": CheckOptions, "train": TrainOptions}[command]
    settings, own = _settings(saved | passed, frozenset(allowed.__annotations__))
    if settings.denoiser is not None and given.rules:
        raise InputError("Pass --rules or --denoiser, not both.")
    return Job(*sources, settings, own, progress or ignore_progress, command, given, rules)


def _settings(options: Mapping[str, object], allowed: frozenset[str]) -> tuple[Settings, OwnSettings | None]:
    """Settings are saved, so they hold only the name of a user's own model."""
    model = options.get("model", "")
    if isinstance(model, str):
        return Settings.from_options(options, allowed), None
    own = OwnSettings.of(model)
    return Settings.from_options({**options, "model": own.model}, allowed), own
