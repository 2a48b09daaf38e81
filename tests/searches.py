"""The search of `discover`, alone or with a quick verdict."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

from pages import without_charts, without_recipe
from ruleagent.agent.reasoners import reasoner_factory
from ruleagent.core.cache import ResultCache
from ruleagent.core.progress import Reporter
from ruleagent.logs.side_tables import side_sources
from ruleagent.models.tuning import tune
from ruleagent.runs.steps.discovery import discover_rules
from ruleagent.runs.steps.inputs import build_request, read_inputs
from ruleagent.runs.steps.prepare import prepare


def search(log, items=None, rules=None, reasoner=None, cache=None, listener=None, **options):
    """Returns the `SearchOutcome`. Searches of one log and model may share a `cache` of trainings."""
    options = {"effort": "light", "threads": 1} | options
    request = build_request("discover", (log, None, None), rules, None, options, side_sources(items, None))
    inputs = read_inputs(log, request.settings, sides=request.sides)
    prepared = prepare(request, inputs, cache or ResultCache(), Reporter(listener))
    factory = (lambda _: nullcontext(reasoner)) if reasoner else reasoner_factory(request.settings)
    return discover_rules(prepared, factory, with_recipe=False).discovery


def actions_of(found):
    """As a run has them."""
    return [step.to_json() for step in found.steps]


def trials_by_change(actions):
    return {trial["change"]: trial for step in actions for trial in step["trials"]}


@contextmanager
def sharing_trainings(cache):
    """Makes `discover` take its trainings from this cache."""
    with patch("ruleagent.runs.steps.execute.ResultCache", lambda: cache):
        yield


@contextmanager
def quick_verdicts():
    """Runs get no recipe arm and no charts, and each arm keeps the settings that its tuning starts from."""

    def at_start(holdouts, weightings, space, *rest):
        choices = {name: (getattr(space.start, name),) for name in space.choices}
        return tune(holdouts, weightings, replace(space, choices=choices, coupled=False), *rest)

    with without_recipe(), without_charts(), patch("ruleagent.backtest.arms.tune", at_start):
        yield
