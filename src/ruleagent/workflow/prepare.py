"""The first step of a run: the split, and all else that can be settled without training."""

import time
from dataclasses import dataclass
from typing import Any

from ruleagent.core.cache import ResultCache
from ruleagent.core.progress import Listener, Progress, Reporter
from ruleagent.core.threads import Workers
from ruleagent.models.base import TuningSpace
from ruleagent.training.backbone import candidates
from ruleagent.training.effort import Effort, effort_for
from ruleagent.workflow.notes import headline, notes_on_inputs
from ruleagent.workflow.reading import Inputs
from ruleagent.workflow.refusals import require_matching_target, require_scored_users
from ruleagent.workflow.request import Request
from ruleagent.workflow.splitting import Split, split_inputs


@dataclass(frozen=True, eq=False)
class Prepared:
    request: Request
    inputs: Inputs
    split: Split
    effort: Effort
    # One for each model to choose among.
    spaces: list[TuningSpace[Any]]
    workers: Workers
    reporter: Reporter
    started: float


def prepare(request: Request, inputs: Inputs, cache: ResultCache, listener: Listener) -> Prepared:
    started, settings, reporter = time.monotonic(), request.settings, Reporter(listener)
    reporter(Progress("result", headline(inputs)))
    require_matching_target(inputs, settings.target)
    split = split_inputs(inputs, settings, None if request.command == "train" else settings.max_search_pairs)
    require_scored_users(split)
    spaces, left_out = candidates(settings, request.own_model, split.everything.interactions)
    reporter.note(*notes_on_inputs(inputs, split), *left_out)
    effort = effort_for(settings.effort, len(split.train))
    workers = Workers(settings.thread_count, request.own_model is None and settings.device is None, cache)
    return Prepared(request, inputs, split, effort, spaces, workers, reporter, started)
