"""What dropping rows does by itself: the plain model without them, against the same model with them."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ruleagent.backtest.folds import Fold
from ruleagent.backtest.verdict import Margin
from ruleagent.core.arrays import Floats, Ints
from ruleagent.core.random_streams import stream_key
from ruleagent.core.resources import Workers
from ruleagent.core.settings import Issue
from ruleagent.logs.events import Events, Pairs, positions
from ruleagent.logs.splits import Holdout, clusters_of
from ruleagent.models.als import als_space
from ruleagent.models.ranking import Ranking, ranks_of
from ruleagent.models.trainer import fit_and_score
from ruleagent.models.tuning import effort_for, tune, uniform_weights
from ruleagent.runs.steps.splitting import Split

# Bounds the cost of ranking in each validation fold.
_MOST_SCORED_USERS = 4000
# A drop clearly harms if its whole interval is below 0, and it costs this share of NDCG@20 or more.
_LEAST_HARM = 0.02


def harmful_drops(split: Split, issues: Collection[Issue], workers: Workers) -> dict[Issue, Margin]:
    """Those of these kinds of drop that clearly harm a plain ALS on validation, with their margins."""
    seed, space, workers = split.settings.seed, als_space(split.train.interactions), workers.for_kernels()
    key = stream_key(seed, "drops")
    folds = [
        replace(fold, holdout=fold.holdout.sample_users(_MOST_SCORED_USERS, key)) for fold in split.tuning
    ]
    holdouts = [fold.holdout for fold in folds]
    if not all(holdout.scored_users for holdout in holdouts):
        return {}

    def ndcg(own: Sequence[Holdout], tuned: bool) -> Floats:
        effort = effort_for("light", len(split.train))
        best = (
            tune(own, [uniform_weights(own)], space, seed, workers, effort).settings if tuned else space.start
        )
        return workers.run(_plain_ndcg, best, key, workers, own)

    def harm(restored: Sequence[Holdout], tuned: bool) -> Margin | None:
        margin = Margin.between(ndcg(holdouts, tuned), ndcg(restored, tuned), *clusters_of(holdouts))
        return margin if margin.high < 0 and margin.difference < -_LEAST_HARM * margin.base else None

    # Too strong a penalty favours any further rows, so harm must also show when each side is tuned.
    return {
        issue: margin
        for issue in sorted(issues)
        if (restored := _with_dropped_rows(split, folds, [issue]))
        and harm(restored, tuned=False)
        and (margin := harm(restored, tuned=True))
    }


def effect_on_test(split: Split, plain: Floats, settings: Any, workers: Workers) -> Margin | None:
    """The plain arm's margin over the same model on all rows. None where the drops remove no whole pair."""
    if not (restored := _with_dropped_rows(split, split.test, {rule.issue for rule in split.cleaning.rules})):
        return None
    key = stream_key(split.settings.seed, "verdict", 0)
    ndcg = workers.run(_plain_ndcg, settings, key, workers, restored)
    return Margin.between(plain[:1], ndcg, *clusters_of([fold.holdout for fold in split.test]))


def _plain_ndcg(settings: Any, key: int, workers: Workers, holdouts: Sequence[Holdout]) -> Floats:
    """The NDCG@20 of each scored user of each holdout under unweighted training, as a table of one row."""

    def ranks() -> Ints:
        return np.concatenate(fit_and_score(holdouts, uniform_weights(holdouts), settings, key, ranks_of))

    identity = [pairs.keys for holdout in holdouts for pairs in (holdout.train, holdout.relevant)]
    return Ranking.of(holdouts, workers.cache.get_or_compute(ranks, "drops", settings, key, *identity)).ndcg(
        20
    )[None]


def _with_dropped_rows(split: Split, folds: Sequence[Fold], issues: Collection[str]) -> list[Holdout] | None:
    """The folds' holdouts, trained on the rows of these issues too. None if that adds no pair."""
    places = [place for place, rule in enumerate(split.cleaning.rules) if rule.issue in issues]
    holdouts = []
    for fold in folds:
        holdout, kept = fold.holdout, fold.pairs
        dropped, dropped_by = split.dropped.get(kept, (None, np.zeros(0)))
        if dropped is not None and (chosen := np.isin(dropped_by, places)).any():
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
