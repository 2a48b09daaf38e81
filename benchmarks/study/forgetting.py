"""Figure 3: ways to forget the same pairs, from one trained model and with its settings."""

import time
from collections.abc import Iterator

import numpy as np

from ruleagent.core.arrays import Floats
from ruleagent.core.random_streams import stream_key
from ruleagent.logs.events import Pairs
from ruleagent.models.base import Model
from ruleagent.models.loss_eraser import erase
from ruleagent.models.ranking import rank_held_out
from ruleagent.models.trainer import fit
from ruleagent.rules.judgement import confidence, fit_from_losses
from ruleagent.rules.signals.losses import mean_loss
from study.contest import Contest
from study.plan import ERASINGS, FORGOTTEN
from study.store import Row


def strategies(contest: Contest) -> Iterator[tuple[str, Row]]:
    """Each runs twice: on train, to be scored on validation; and with validation, to be timed and tested."""
    split, weights = contest.split, contest.cleaning(FORGOTTEN[contest.name]).weights
    runs = map(_trained, (contest, contest), (split.train, split.train_and_valid), weights)
    for (name, first, _), (_, second, seconds) in zip(*runs, strict=True):
        validation = float(rank_held_out(contest.validation, first.embeddings).ndcg(20).mean())
        facts = {"validation_ndcg@20": round(validation, 6), "seconds": round(seconds, 4)}
        yield name, contest.metrics([rank_held_out(contest.test, second.embeddings)]) | facts


def _trained(contest: Contest, pairs: Pairs, weights: Floats) -> Iterator[tuple[str, Model, float]]:
    data, settings, ones = pairs.interactions, contest.backbone.plain.settings, np.ones(len(pairs))
    fitting, erasing = stream_key(contest.seed, "verdict", 0), stream_key(contest.seed, "erasing")
    pair_fit = fit_from_losses(mean_loss(contest.matcher(pairs).signals.loss_history))
    graded = confidence(weights, pair_fit)

    def timed(name: str, train, *arguments) -> tuple[str, Model, float]:
        started = time.perf_counter()
        return name, train(*arguments), time.perf_counter() - started

    yield (first := timed("plain", fit, data, ones, settings, fitting))
    yield timed("retrained", fit, data, weights, settings, fitting)
    yield timed("control", erase, first[1], data, ones, ones, 0, erasing)
    for name, way in ERASINGS.items():
        # With confidence 0 in every dropped pair, each is reversed in full.
        trust = graded if way.adaptive else weights
        yield timed(name, erase, first[1], data, weights, trust, way.alpha, erasing, way.progressive)
