"""What dropping rows does by itself: the plain model without them, against the same model with them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.verdict import LEAST_HARM, DropEffect, Margin
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.splits import Holdout, clusters_of
from ruleagent.models.als import als_space
from ruleagent.models.own import OwnSettings
from ruleagent.models.ranking import Ranking, rough_ranks
from ruleagent.models.trainer import fit_and_score
from ruleagent.models.tuning import effort_for, tune, uniform_weights
from ruleagent.runs.steps.splitting import Split

# Bounds the cost of ranking in each validation fold.
_MOST_SCORED_USERS = 4000


def effect_on_validation(split: Split, places: Collection[int], workers: Workers) -> DropEffect:
    """What the drop rules at these places among the split's do to a plain ALS on validation."""
    seed, space, workers = split.settings.seed, als_space(split.train.interactions), workers.for_kernels()
    key = stream_key(seed, "drops")
    folds = [
        replace(fold, holdout=fold.holdout.sample_users(_MOST_SCORED_USERS, key)) for fold in split.tuning
    ]
    holdouts, restored = [fold.holdout for fold in folds], _with_dropped_rows(split, folds, places)
    if not (restored and all(holdout.scored_users for holdout in holdouts)):
        return DropEffect(None, harms=False)

    def ndcg(own: Sequence[Holdout], tuned: bool) -> Floats:
        best = _tuned_als(split, own, workers) if tuned else space.start
        return workers.run(_plain_ndcg, best, key, workers, own)

    # Too strong a penalty favours any further rows, so harm must also show when each side is tuned.
    for tuned in (False, True):
        margin = Margin.between(ndcg(holdouts, tuned), ndcg(restored, tuned), *clusters_of(holdouts))
        if not (harms := margin.high < 0 and margin.difference < -LEAST_HARM * margin.base):
            break
    return DropEffect(margin, harms)


def effect_on_test(split: Split, plain: Floats, settings: Any, workers: Workers) -> Margin | None:
    """The plain arm's margin over the same model on all rows. None where the drops remove no whole pair.

    A user's own model is never given a dropped row, so a plain ALS stands in for it on both sides.
    """
    if not (restored := _with_dropped_rows(split, split.test, range(len(split.cleaning.rules)))):
        return None
    key = stream_key(split.settings.seed, "verdict", 0)
    if isinstance(settings, OwnSettings):
        workers = workers.for_kernels()
        settings = _tuned_als(split, [fold.holdout for fold in split.tuning], workers)
        plain = workers.run(_plain_ndcg, settings, key, workers, [fold.holdout for fold in split.test])
    ndcg = workers.run(_plain_ndcg, settings, key, workers, restored)
    return Margin.between(plain[:1], ndcg, *clusters_of([fold.holdout for fold in split.test]))


def _tuned_als(split: Split, holdouts: Sequence[Holdout], workers: Workers) -> Any:
    """The settings of a plain ALS, tuned lightly on these holdouts."""
    space, effort = als_space(split.train.interactions), effort_for("light", len(split.train))
    return tune(holdouts, [uniform_weights(holdouts)], space, split.settings.seed, workers, effort).settings


def _plain_ndcg(settings: Any, key: int, workers: Workers, holdouts: Sequence[Holdout]) -> Floats:
    """The NDCG@20 of each scored user of each holdout under unweighted training, as a table of one row."""

    def ranks() -> Ints:
        return np.concatenate(fit_and_score(holdouts, uniform_weights(holdouts), settings, key, rough_ranks))

    identity = [pairs.keys for holdout in holdouts for pairs in (holdout.train, holdout.relevant)]
    return Ranking.of(holdouts, workers.cache.get_or_compute(ranks, "drops", settings, key, *identity)).ndcg(
        20
    )[None]


def _with_dropped_rows(split: Split, folds: Sequence[Fold], places: Collection[int]) -> list[Holdout] | None:
    """The folds' holdouts, trained on the rows of these drop rules too. None if that adds no pair."""
    holdouts = []
    for fold in folds:
        holdout, kept = fold.holdout, fold.pairs
        dropped, dropped_by = split.dropped.get(kept, (None, np.zeros(0)))
        if dropped is not None and (chosen := np.isin(dropped_by, list(places))).any():
            restored = Pairs(kept.events.only_ids().concat(dropped.where(chosen), "the log"))
            holdout = _renumbered(holdout, restored, dropped)
        holdouts.append(holdout)
    grown = any(len(own.train) > len(fold.pairs) for own, fold in zip(holdouts, folds, strict=True))
    return holdouts if grown else None


def _renumbered(holdout: Holdout, pairs: Pairs, dropped: Events) -> Holdout:
    """The holdout with these pairs, which include its own, to train on."""
    old, train = holdout.train, pairs.interactions
    users, items = positions(old.user_ids, pairs.user_ids), positions(old.item_ids, pairs.item_ids)
    hits = replace(train, users=users[holdout.relevant.users], items=items[holdout.relevant.items])
    candidates = None
    if holdout.candidates is not None:
        candidates = np.isin(np.arange(train.n_items), items[holdout.candidates])
    return replace(holdout, train=train, relevant=hits, candidates=candidates, seen=pairs.including(dropped))
