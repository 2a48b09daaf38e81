"""How long a run will take, from the time of its first fits and the number that it plans.

It is only told to the caller. No choice of a run depends on it, so runs stay deterministic.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from ruleagent.core.progress import Reporter
from ruleagent.core.settings import ModelSettings
from ruleagent.models.als import AlsSettings
from ruleagent.models.base import TuningSpace
from ruleagent.models.tuning import Effort
from ruleagent.runs.steps.splitting import Split

# A shorter wait needs no warning.
_LEAST_SECONDS = 60
# The counts below are typical of the benchmarks' logs. A search judges so many weightings for each
# rule that it keeps, and tunes so many in all.
_WEIGHTINGS_PER_RULE, _TUNED_WEIGHTINGS = 6, 3
# Signals of time bring further rules.
_RULES, _RULES_WITH_TIMES = 2.5, 6
# With ALS, the learner and the trials take as long as so many fits on each fold.
_ALS_FITS_PER_FOLD = 25
# The arms that are tuned besides the plain one.
_TUNED_ARMS = 3


@dataclass(frozen=True, eq=False)
class Forecast:
    """Tells how long the tuning of each model will take, and the rest of the run once its model is known."""

    command: str
    has_rules: bool
    split: Split
    effort: Effort
    spaces: list[TuningSpace[Any]]
    reporter: Reporter
    # By model: the wall time of a fit on one fold, while as many run side by side as can.
    _seconds: dict[str, float] = field(default_factory=dict, init=False)

    def first_fits_took(self, space: TuningSpace[Any], seconds: float) -> None:
        """Takes the time of one fit of this model, and tells what follows from it."""
        name, fits = space.start.model, self._fits_to_tune(space)
        self._seconds[name] = seconds
        if len(self.spaces) == 1:
            self._tell(name, fits + self._fits_after_tuning(space), "the run")
        else:
            self._tell(name, fits, "tuning it")

    def chose(self, space: TuningSpace[Any]) -> None:
        """Tells the time that is left, if there were several models to choose among."""
        if len(self.spaces) > 1 and space.start.model in self._seconds:
            self._tell(space.start.model, self._fits_after_tuning(space), "the rest of the run")

    def _tell(self, name: str, fits: float, what: str) -> None:
        each = self._seconds[name]
        if each * fits >= _LEAST_SECONDS:
            plan = f"A fit of {name} takes {_in_words(each)}, and about {fits:.0f} are planned"
            more = " Carrying the result from the sample to the whole log comes on top." * self._leaves_sample
            # Beside a quick ALS, computing signals and trying more factors can take most of the time.
            wait = f"{'at least' if name == 'als' else 'roughly'} {_in_words(each * fits)}"
            self.reporter.tell("result", f"{plan}, so {what} should take {wait}.{more}")

    @property
    def _leaves_sample(self) -> bool:
        return self.split.sample.chosen is not None or self.split.inputs.large is not None

    @property
    def _rules(self) -> float:
        return _RULES if self.split.train.events.times is None else _RULES_WITH_TIMES

    def _fits_to_tune(self, space: TuningSpace[Any]) -> float:
        """The fits of one walk over the settings. Those that are cut short count by their share."""
        points: float = 1 + 3 * len(space.choices) + 2 * space.coupled
        if isinstance(space.start, ModelSettings) and space.choices and self.effort.tuning_share < 1:
            points = 2 + points * self.effort.tuning_share
        return points * len(self.split.tuning)

    def _fits_after_tuning(self, space: TuningSpace[Any]) -> float:
        """The fits of the search, the verdict and the refit."""
        effort, tests = self.effort, len(self.split.test)
        if self.command == "train" and not self.has_rules:
            return max(effort.seeds_alone * space.seeded, tests) + len(self.split.tuning) + 1
        scoring = (2 + _TUNED_ARMS) * max(effort.seeds_to_compare * space.seeded, tests) + self._rules * tests
        verdict = _TUNED_ARMS * self._fits_to_tune(space) + scoring + 2
        # Of the search, `check` needs only the recipe.
        return verdict + {"discover": 1, "check": 0.5}.get(self.command, 0) * self._fits_to_search(space)

    def _fits_to_search(self, space: TuningSpace[Any]) -> float:
        holdouts = [fold.holdout for fold in self.split.validation]
        if self.split.kind != "backtest":
            holdouts *= 1 + self.effort.most_folds
        if isinstance(space.start, AlsSettings):
            return _ALS_FITS_PER_FOLD * len(holdouts)
        trials = _WEIGHTINGS_PER_RULE * self._rules * self.effort.runs_on(holdouts, space)
        if isinstance(space.start, ModelSettings):
            return trials * min(self.effort.confirming_epochs / space.start.epochs, 1)
        return trials + _TUNED_WEIGHTINGS * self._fits_to_tune(space) * bool(space.choices)


def _in_words(seconds: float) -> str:
    """A duration in a unit that suits it, to two digits at most."""
    unit, size = ("hour", 3600) if seconds >= 7200 else ("minute", 60) if seconds >= 90 else ("second", 1)
    count = round(seconds / size, 0 if seconds >= 10 else -math.floor(math.log10(seconds)))
    return f"{count:g} {unit}{'s' * (count != 1)}"
