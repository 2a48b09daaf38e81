"""The public functions that make a run, or open one."""

import os
from functools import partial
from pathlib import Path
from typing import Unpack

from ruleagent.agent.reasoners import reasoner_factory
from ruleagent.core.progress import Listener
from ruleagent.core.settings import CheckOptions, DiscoverOptions, TrainOptions
from ruleagent.logs.formats.reading import Source
from ruleagent.logs.side_tables import side_sources
from ruleagent.rules.schema import Rules
from ruleagent.runs.run import Run, read_run
from ruleagent.runs.steps.discovery import discover_rules
from ruleagent.runs.steps.execute import execute
from ruleagent.runs.steps.inputs import build_request
from ruleagent.runs.steps.search import measure_given_rules, take_given_rules


def discover(
    log: Source,
    *,
    items: Source = None,
    users: Source = None,
    rules: Rules | None = None,
    baseline: Rules | None = None,
    valid: Source = None,
    test: Source = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[DiscoverOptions],
) -> Run:
    """Find rules for the interactions that mislead a recommender, and test whether they help.

    Of a Spark frame, whole users are drawn on the cluster, about `max_search_pairs` pairs' worth. Spark sums
    up the other users into one row for each of the sample's items, so that signals are the whole frame's.
    That covers the columns that Spark types as numbers or booleans. If the time is text, or a number that
    `keep` or `derive` reads, `item_pairs` is only estimated from the sample, with a note. Nothing else is
    collected but side tables, which come whole.

    Args:
        log: A path, or a pandas, Polars, Arrow or Spark frame, with a row for each interaction.
        items: A table with a row for each item, as a path or a frame. Rules may read its columns.
        users: A table with a row for each user, likewise.
        rules: A rule file or a `RuleSet` to start from. It brings its `target`, `keep` and `derive`,
            unless those are passed here. The learner adds to its rules, and the agent may then refine,
            renumber or retire them.
        baseline: The rules that you use today, likewise. They only add an arm to the verdict.
        valid: Ready-made validation rows. By default they are split from the log.
        test: Ready-made test rows, likewise. They have no effect on the rules or the model.
        out: The run folder to write. With it, the work is kept as it goes, in `OUT.partial`.
            Without it, nothing is kept.
        resume: Go on from the work kept for `out`, if there is any.
        overwrite: Replace an earlier run in `out`, finished or not.
        progress: Called with a `Progress` as the work goes on.
        **options: The command's flags, with underscores: `target="rating >= 4"`, `max_rules=4` and so on.
            `ruleagent discover --help` explains each. Here, `model` may also be an `OwnModel`.

    Raises:
        InputError: The log or a setting cannot be used, or the model's endpoint refuses a first call.
        LlmError: The endpoint failed later. The error's `run` holds the work up to then.
    """
    request = build_request(
        "discover", (log, valid, test), rules, baseline, options, side_sources(items, users)
    )
    search = partial(discover_rules, open_reasoner=reasoner_factory(request.settings))
    return execute(request, search, out, resume, overwrite, progress)


def check(
    rules: Rules,
    log: Source,
    *,
    items: Source = None,
    users: Source = None,
    baseline: Rules | None = None,
    valid: Source = None,
    test: Source = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[CheckOptions],
) -> Run:
    """Give rules that were written or edited the report and the verdict of discovered ones, rule by rule.

    It also trains without each rule in turn, and says whether that rule earns its place, does harm, has no
    clear effect or sets no weight. No rule is changed, but the run's rules gain the shares, mean factors and
    percentiles that `apply` needs for `fail_on_drift` and `freeze`.

    The other arguments are those of `discover`.

    Args:
        rules: A rule file or a `RuleSet`.
        log: A path or a frame, as for `discover`.
        out: The run folder to write, as for `discover`.
    """
    request = build_request("check", (log, valid, test), rules, baseline, options, side_sources(items, users))
    return execute(request, measure_given_rules, out, resume, overwrite, progress)


def train(
    log: Source,
    *,
    items: Source = None,
    users: Source = None,
    rules: Rules | None = None,
    baseline: Rules | None = None,
    valid: Source = None,
    test: Source = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Listener | None = None,
    **options: Unpack[TrainOptions],
) -> Run:
    """Tune, test and refit a recommender with no search: plain, under `rules`, or with a `denoiser`.

    Each pair's loss is scaled by its weight, and zeroed at weight 0. The run has no report.

    The other arguments are those of `discover`.

    Args:
        log: A path or a frame, as for `discover`.
        rules: A rule file or a `RuleSet` that weights the pairs.
        out: The run folder to write, as for `discover`.
    """
    request = build_request("train", (log, valid, test), rules, baseline, options, side_sources(items, users))
    return execute(request, take_given_rules, out, resume, overwrite, progress)


def load(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, of this release or an earlier one.

    Args:
        path: The `out` of a finished run, or a folder that `Run.save` wrote.
    """
    return read_run(Path(path).expanduser())
