"""Choosing settings on validation. Every arm of a comparison is tuned by this one procedure."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Generic

import numpy as np
from numba.core.event import install_timer

from ruleagent.core.arrays import Floats
from ruleagent.core.errors import DivergedError
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.core.settings import EffortLevel, ModelSettings
from ruleagent.logs.splits import Holdout
from ruleagent.models.base import SettingsT, TuningSpace, changed
from ruleagent.models.ranking import HEAD_OF_LIST
from ruleagent.models.trainer import Validated, validate

# Beyond this many training pairs, a training is dear, and each measurement rests on many held-out pairs.
MOST_PAIRS_FOR_FULL = 100_000
# A longer axis is first searched two values at a time.
_LONG_AXIS = 10
# Enough to tell settings apart, and ranking for more would take longer than the training.
_MOST_SCORED_USERS = 4000
# With large validation: the held-out pairs to score, and where the log-rank levels off. A high penalty
# lifts the middle of a list at the cost of its top.
_PLENTY_OF_PAIRS, _TOP_OF_LIST = 20_000, 10
# A ridge is often level, and a walk along it would only follow noise.
_LEAST_GAIN, _LEAST_GAIN_ON_RIDGE = 0.002, 0.01
# In log-rank. It is about half a percent of NDCG@20.
_LEAST_GAIN_FOR_SIZE = 0.001
# The index of the weighting, and then an index into each setting's values.
_Point = tuple[int, ...]


@dataclass(frozen=True)
class Effort:
    """How much training a run spends on each of its measurements. The defaults are those of full effort."""

    level: EffortLevel = "full"
    # Tuning compares settings after this share of their epochs.
    tuning_share: float = 1
    # A trial is scored on at most this many users.
    trial_users: int | None = None
    # And a fold on at most this many.
    fold_users: int | None = None
    # A confirming run has at most this many epochs, and is scored after each of these shares of them.
    confirming_epochs: int = 200
    confirming_stops: tuple[float, ...] = (1 / 9, 1 / 3, 1)
    seeds_to_compare: int = 4
    # A lone arm has no interval to narrow.
    seeds_alone: int = 2
    # Cut from the training pairs, besides validation.
    most_folds: int = 4
    # A model that cannot start warm is judged on so many folds. With fewer, they get further seeds.
    runs_from_scratch: int = 4
    # Fewer folds do if they score this many users in all, but never fewer than one of each half.
    enough_users: float = math.inf

    def runs_on(self, holdouts: Sequence[Holdout], space: TuningSpace[Any]) -> int:
        """How many trainings from scratch measure one weighting. They take the holdouts in turn."""
        most = self.runs_from_scratch if space.seeded else min(self.runs_from_scratch, len(holdouts))
        enough = np.cumsum([holdout.scored_users for holdout in holdouts]) >= self.enough_users
        return min(max(1 + int(enough.argmax()), 2), most) if enough.any() else most


FULL = Effort()
LIGHT = Effort(
    level="light",
    tuning_share=1 / 6,
    trial_users=4000,
    fold_users=10_000,
    confirming_epochs=45,
    confirming_stops=(1 / 3, 1),
    seeds_to_compare=2,
    seeds_alone=1,
    most_folds=2,
    enough_users=10_000,
)


def is_large(training_pairs: int) -> bool:
    """Whether a log has so many training pairs that runs economise on it."""
    return training_pairs > MOST_PAIRS_FOR_FULL


def effort_for(level: EffortLevel | None, training_pairs: int) -> Effort:
    """The named effort; or else light for a large log, and full for any other."""
    return LIGHT if level == "light" or (level is None and is_large(training_pairs)) else FULL


@dataclass(frozen=True)
class Tuned(Validated[SettingsT]):
    """The best settings that tuning found, with their validation scores."""

    # Which of the weightings on offer did best.
    weighting: int
    # The same space, starting from these settings.
    space: TuningSpace[SettingsT]


def tune(
    holdouts: Sequence[Holdout],
    weightings: Sequence[Sequence[Floats]],
    space: TuningSpace[SettingsT],
    seed: int,
    workers: Workers,
    effort: Effort = FULL,
    on_timed: Callable[[float], None] | None = None,
) -> Tuned[SettingsT]:
    """Search one axis at a time, the weightings and then each model setting, until no step helps.

    A weighting has the weights of each holdout's training pairs. After the first fits, `on_timed` is told
    the seconds that a whole fit on one holdout takes.
    """
    plenty = _PLENTY_OF_PAIRS * holdouts[0].scored_users // len(holdouts[0].relevant)
    users = max(_MOST_SCORED_USERS, space.large_validation * plenty)
    holdouts = [holdout.sample_users(users, stream_key(seed, "tuning users")) for holdout in holdouts]
    key, start = stream_key(seed, "tuning"), space.start
    grid = _GridSearch(holdouts, weightings, space, key, workers, [on_timed] if on_timed else [])
    indices = (values.index(getattr(start, name)) for name, values in space.choices.items())
    best = (len(weightings) // 2, *indices)
    strides = [2 if length > _LONG_AXIS else 1 for length in grid.lengths]
    if effort.tuning_share < 1 and isinstance(start, ModelSettings) and space.choices:
        short = replace(grid, epochs=math.ceil(start.epochs * effort.tuning_share), results={})
        best = short.climb(best, strides)
        # Short runs favour more regularisation than long ones need, so the value below gets its chance.
        best = grid.best_of([best, *grid.steps(best, 1, [-strides[1]])])
    else:
        best = grid.polish(grid.climb(best, strides))
    found = grid.results[grid.best_of([best])]
    if found.log_rank == math.inf:
        raise DivergedError("Training diverged with every setting that was tried.")
    onward = found.settings
    if isinstance(start, ModelSettings):
        onward = changed(onward, epochs=start.epochs)
    return Tuned(**vars(found), weighting=best[0], space=replace(space, start=onward))


def uniform_weights(holdouts: Sequence[Holdout]) -> list[Floats]:
    """A weight of 1 for each training pair of each holdout."""
    return [np.ones(len(holdout.train)) for holdout in holdouts]


def tune_dimension(
    holdouts: Sequence[Holdout], plain: Tuned[SettingsT], seed: int, workers: Workers, effort: Effort
) -> Tuned[SettingsT]:
    """The plain model, tuned anew at each larger dimension for as long as that helps."""
    evenly, best = [uniform_weights(holdouts)], plain
    for size in plain.space.sizes:
        space = replace(plain.space, start=changed(best.settings, dimension=size))
        larger = tune(holdouts, evenly, space, seed, workers, effort)
        if larger.log_rank > best.log_rank - _LEAST_GAIN_FOR_SIZE:
            break
        best = larger
    return best


@dataclass(frozen=True)
class _GridSearch(Generic[SettingsT]):
    """A local search over a grid of weightings and settings. Each point is trained once, on demand."""

    holdouts: Sequence[Holdout]
    weightings: Sequence[Sequence[Floats]]
    space: TuningSpace[SettingsT]
    key: int
    workers: Workers
    # Who has yet to be told how long a fit takes.
    awaiting_time: list[Callable[[float], None]]
    # Train for exactly this long, in place of stopping early.
    epochs: int | None = None
    results: dict[_Point, Validated[SettingsT]] = field(default_factory=dict)

    @property
    def lengths(self) -> list[int]:
        return [len(self.weightings), *map(len, self.space.choices.values())]

    def steps(self, point: _Point, axis: int, moves: list[int]) -> list[_Point]:
        """The points that lie these many steps from `point` along one axis, and within the grid."""
        indices = (point[axis] + move for move in moves if 0 <= point[axis] + move < self.lengths[axis])
        return [(*point[:axis], index, *point[axis + 1 :]) for index in indices]

    def diagonals(self, point: _Point) -> list[_Point]:
        """The points that move the first two settings together, up or down."""
        second = [1] if self.space.large_validation else [1, 2]
        halves = ((half, half[1] - point[1]) for half in self.steps(point, 1, [1, -1]))
        return [end for half, sign in halves for end in self.steps(half, 2, [sign * move for move in second])]

    def best_of(self, points: list[_Point], least_gain: float = _LEAST_GAIN) -> _Point:
        """The point of lowest log-rank. With large validation, the first wins but for this relative gain."""
        new = [point for point in points if point not in self.results]
        with self._timed(len(new)) if new and self.awaiting_time else nullcontext():
            self.results.update(zip(new, self.workers.map(self._evaluate, new), strict=True))
        first = self.results[points[0]].log_rank
        handicap = least_gain * abs(first) if self.space.large_validation and first < math.inf else 0
        return min(points, key=lambda point: self.results[point].log_rank + handicap * (point != points[0]))

    def climb(self, best: _Point, strides: list[int]) -> _Point:
        """Coordinate descent: steps along one axis at a time, until no step on any axis helps."""
        axis = settled = 0
        while settled < len(strides):
            points = self.steps(best, axis, [0, -strides[axis], strides[axis]])
            if len(points) > 1 and (winner := self.best_of(points + self._spare_point(points, axis))) != best:
                best, settled = winner, 0
            else:
                axis, settled = (axis + 1) % len(strides), settled + 1
        return best

    def polish(self, best: _Point) -> _Point:
        """Refines a point by single steps, and along the ridge of two settings that offset each other."""
        best = self.climb(best, [1] * len(best))
        while self.space.coupled:
            if (across := self.best_of([best, *self.diagonals(best)], _LEAST_GAIN_ON_RIDGE)) == best:
                break
            best = self.climb(across, [1] * len(best))
        return best

    @contextmanager
    def _timed(self, points: int) -> Iterator[None]:
        """Times the training of so many points, less the time that a first run spends compiling kernels."""
        started, compiling = time.perf_counter(), list[float]()
        with install_timer("numba:compiler_lock", compiling.append):
            yield
        share = self.epochs / getattr(self.space.start, "epochs", 1) if self.epochs else 1
        fits = points * len(self.holdouts) * share
        self.awaiting_time.pop()((time.perf_counter() - started - sum(compiling)) / fits)

    def _spare_point(self, points: list[_Point], axis: int) -> list[_Point]:
        """One more point along the axis, if an odd number of short runs would leave a core idle."""
        new = [point for point in points if point not in self.results]
        if self.epochs is None or len(new) % 2 == 0:
            return []
        beyond = self.steps(new[-1], axis, [new[-1][axis] - points[0][axis]])
        return [point for point in beyond if point not in points]

    def _evaluate(self, point: _Point) -> Validated[SettingsT]:
        """Trains and scores the point, or looks it up in the cache. Divergence gets the worst score."""
        axes = zip(self.space.choices.items(), point[1:], strict=True)
        settings = changed(self.space.start, **{name: values[index] for (name, values), index in axes})
        if self.epochs is not None:
            settings = changed(settings, epochs=self.epochs)
        weights = self.weightings[point[0]]
        head = _TOP_OF_LIST if self.space.large_validation else HEAD_OF_LIST

        def results_of() -> Floats:
            found = validate(self.holdouts, weights, settings, self.key, self.epochs is None, head)
            return np.array([found.log_rank, found.ndcg, getattr(found.settings, "epochs", 0)])

        held = (ids for holdout in self.holdouts for ids in (holdout.relevant.users, holdout.relevant.items))
        try:
            found = self.workers.cache.get_or_compute(results_of, self.key, settings, *weights, head, *held)
        except DivergedError:
            return Validated(settings, math.inf, 0.0)
        log_rank, ndcg, epochs = found.tolist()
        return Validated(changed(settings, epochs=int(epochs)) if epochs else settings, log_rank, ndcg)
