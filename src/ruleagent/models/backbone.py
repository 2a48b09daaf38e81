"""The recommender that a run's rules are judged on: named, the user's own, or the best on validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.errors import DivergedError, InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.core.settings import ModelSettings, Settings
from ruleagent.logs.events import Interactions
from ruleagent.logs.splits import Holdout
from ruleagent.models import AUTO, GRADIENT_MODELS, MODELS, tuning_space
from ruleagent.models.als import als_space
from ruleagent.models.base import RefitSettings, TuningSpace
from ruleagent.models.denoisers import denoiser_named
from ruleagent.models.trainer import reference_settings, validate
from ruleagent.models.tuning import Effort, Tuned, tune, tune_dimension, uniform_weights

# EASE's time grows with the square or the cube of this, and a search fits it about sixty times.
_LARGEST_AUTO_EASE = 15_000


@dataclass(frozen=True)
class Backbone:
    """The recommender that a run chose, tuned without weights."""

    plain: Tuned[Any]
    # The same as `plain`, or the model with fewer factors.
    for_search: Tuned[Any]
    # What losses are read from: the same model, or `mf` beside one that has no BPR loss.
    with_losses: ModelSettings
    # The NDCG@20 that each model was chosen by: on validation, and on any further folds.
    considered: dict[str, float]


def candidate_spaces(
    settings: Settings, own: RefitSettings | None, searched: Interactions, largest: Interactions
) -> tuple[list[TuningSpace[Any]], list[str]]:
    """The tuning spaces to choose among, and a note on each that was left out."""
    paper, als = settings.preset == "paper", als_space(searched, settings.effort == "full")

    def space(name: str) -> TuningSpace[Any]:
        return als if name == "als" else tuning_space(name, paper, settings.device)

    if settings.denoiser is not None:
        denoiser_named(settings.denoiser)
        if settings.device:
            raise InputError("A denoiser runs on the default kernels. Leave out --device.")
    if settings.model == AUTO:
        spaces = [space(name) for name in (GRADIENT_MODELS if paper or settings.denoiser else MODELS)]
        obstacles = [_obstacle(found, largest, auto=True) for found in spaces]
        return (
            [found for found, obstacle in zip(spaces, obstacles, strict=True) if obstacle is None],
            [f"Left out of --model auto: {obstacle}" for obstacle in obstacles if obstacle],
        )
    chosen = space(settings.model) if own is None else TuningSpace(own)
    if isinstance(chosen.start, RefitSettings) and (paper or settings.device or settings.denoiser):
        flag = "--preset paper" if paper else "--device" if settings.device else "--denoiser"
        raise InputError(f"{flag} is for {', '.join(GRADIENT_MODELS)}. Leave it out, or choose one of those.")
    if obstacle := _obstacle(chosen, largest, auto=False):
        raise InputError(obstacle)
    return [chosen], []


def choose_backbone(
    spaces: list[TuningSpace[Any]],
    validation: Sequence[Holdout],
    further: Callable[[], list[Holdout]],
    seed: int,
    effort: Effort,
    workers: Workers,
    reporter: Reporter,
    on_timed: Callable[[TuningSpace[Any], float], None] = lambda *_: None,
) -> Backbone:
    """Tunes a model in each space, and takes the best by NDCG@20. `on_timed` is told what a fit takes."""
    searched, results = dict[str, Tuned[Any]](), dict[str, Tuned[Any]]()
    for space in spaces:
        name, few_workers = space.start.model, workers.limit_jobs(space.most_fits)
        reporter.tell("doing", f"Tuning plain {name} on validation")
        evenly, timed = [uniform_weights(validation)], partial(on_timed, space)
        searched[name] = tune(validation, evenly, space, seed, few_workers, effort, timed)
        results[name] = tune_dimension(validation, searched[name], seed, workers, effort)
        reporter.tell("result", _describe(results[name]))
    considered = {name: result.ndcg for name, result in results.items()}
    # A small validation part is a lottery, and flatters whichever model had the most settings to tune on it.
    if len(results) > 1 and effort.level == "full" and (folds := further()):
        reporter.tell("doing", "Comparing the models on further folds")
        considered = {name: _pooled_ndcg(results[name], validation, folds, seed, workers) for name in results}
        scores = ", ".join(f"{name} {ndcg:.4f}" for name, ndcg in considered.items())
        reporter.tell("result", f"NDCG@20 with {len(folds)} more fold(s): {scores}.")
    best = results[max(considered, key=considered.__getitem__)]
    if len(results) > 1:
        reporter.tell("result", f"Chose {best.settings.model}.")
    with_losses = best.settings
    if isinstance(with_losses, RefitSettings):
        mf = results["mf"].settings if "mf" in results else tuning_space("mf").start
        with_losses = reference_settings(mf)
    return Backbone(best, searched[best.settings.model], with_losses, considered)


def _pooled_ndcg(
    tuned: Tuned[Any], validation: Sequence[Holdout], folds: list[Holdout], seed: int, workers: Workers
) -> float:
    """The mean NDCG@20 over validation and refits on the folds, each counted by its scored pairs."""

    def refitted(place: int) -> float:
        fold, key = folds[place], stream_key(seed, "choosing", place)

        def ndcg() -> Floats:
            found = validate([fold], uniform_weights([fold]), tuned.settings, key, stop_early=False)
            return np.array([found.ndcg])

        try:
            return float(workers.cache.get_or_compute(ndcg, key, tuned.settings)[0])
        except DivergedError:
            return 0.0

    scores = workers.limit_jobs(tuned.space.most_fits).map(refitted, range(len(folds)))
    sizes = [sum(len(held.relevant) for held in validation), *(len(held.relevant) for held in folds)]
    return float(np.average([tuned.ndcg, *scores], weights=sizes))


def _obstacle(space: TuningSpace[Any], data: Interactions, auto: bool) -> str | None:
    """Why the space's model cannot be fitted here, or is too slow for `--model auto`; or None."""
    if isinstance(space.start, RefitSettings) and (why := space.start.why_infeasible(data)):
        return why
    if auto and space.start.model == "ease" and min(data.n_users, data.n_items) > _LARGEST_AUTO_EASE:
        return f"ease is slow beyond {_LARGEST_AUTO_EASE:,} users and items. Name it to use it all the same."
    return None


def _describe(tuned: Tuned[Any]) -> str:
    """A progress line with the model's validation NDCG and its tuned settings."""
    sized = ("dimension",) if tuned.space.sizes else ()
    values = tuned.settings.model_dump(include={*tuned.space.choices, *sized, "epochs"})
    chosen = ", ".join(f"{name.replace('_', ' ')} {value:g}" for name, value in values.items())
    return f"Plain {tuned.settings.model}: validation NDCG@20 {tuned.ndcg:.4f}{chosen and f' ({chosen})'}."
