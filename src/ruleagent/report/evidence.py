"""What a report shows beyond the summary, taken while the pairs are at hand. Its size is bounded."""

import platform
from importlib.metadata import version

import numpy as np

from ruleagent.backtest.arms import Arm
from ruleagent.core.arrays import Floats, Ints, Mask
from ruleagent.data.holdout import Holdout
from ruleagent.evaluation.metrics import Ranking
from ruleagent.report import Json
from ruleagent.report.distributions import distributions_of, only_tested, spread_along_curve
from ruleagent.report.examples import Judged, examples_of
from ruleagent.rules.judgement import Judgement, factor_where_firing
from ruleagent.rules.schema import factors_of

_MOST_DETAILED_RULES, _GROUPS, _OVERLAPS = 24, 5, 3
_HEAD_SHARE = 0.2
_LIBRARIES = ("numpy", "numba", "duckdb", "pyarrow")


def gather(judged: Judged, arms: dict[str, Arm], test: list[Holdout], examples: bool) -> Json:
    """Without `examples`, it holds no row of the log."""
    judgement, data = judged.judgement, judged.matcher.signals.pairs.interactions
    detailed = range(min(len(judgement.paths), _MOST_DETAILED_RULES))
    evidence = {
        "arms": _arms(arms, test),
        "rules": {judgement.rules[index].id: _rule(judged, index, examples) for index in detailed},
        "weight_removed": float(1 - judgement.weights.mean()),
        "users": _who_pays(data.users, judgement.weights),
        "items": _who_pays(data.items, judgement.weights),
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
    }
    return evidence | {"examples": examples_of(judged, detailed) if examples else None}


def _in_the_tail(test: Holdout) -> Mask:
    popularity = np.bincount(test.train.items, minlength=test.train.n_items)
    head = np.argsort(-popularity, kind="stable")[: round(_HEAD_SHARE * len(popularity))]
    return ~np.isin(test.relevant.items, head)


def _arms(arms: dict[str, Arm], test: list[Holdout]) -> Json:
    tail = np.concatenate([_in_the_tail(holdout) for holdout in test])

    def described(arm: Arm) -> Json:
        rankings = arm.rankings if tail.any() else []
        recalls = [Ranking(each.users[tail], each.ranks[tail]).recall(20) for each in rankings]
        return {"coverage": arm.coverage, "tail_recall": float(np.mean(recalls)) if recalls else None}

    return {name: described(arm) for name, arm in arms.items()}


def _rule(judged: Judged, index: int, examples: bool) -> Json:
    judgement, matcher = judged.judgement, judged.matcher
    rule, fires = judgement.paths[index][-1], judgement.fires[index]
    spreads = distributions_of(rule, fires, matcher)
    factors = np.broadcast_to(factor_where_firing(rule, matcher), len(fires))
    return {
        "overlaps": _overlaps(judgement, index) if rule.when else None,
        "distributions": spreads if examples else list(map(only_tested, spreads)),
        "along_curve": spread_along_curve(rule, fires, matcher),
        "mean_factor": float(factors[fires].mean()) if rule.by and fires.any() else None,
        "share_changed": float(
            np.average(fires & (factors != 1), weights=matcher.signals.pairs.event_counts)
        ),
    }


def _overlaps(judgement: Judgement, index: int) -> list[tuple[str, float]]:
    """The conditions outside its own line that cover the most of its pairs, and what share."""
    own, fires = judgement.paths[index], judgement.fires[index]
    covered = max(int(np.count_nonzero(fires)), 1)
    shares = [
        (path[-1].id, int(np.count_nonzero(fires & other)) / covered)
        for path, other in zip(judgement.paths, judgement.fires, strict=True)
        if path[-1].when and factors_of(path[-1]) and own[-1] not in path and path[-1] not in own
    ]
    return sorted((each for each in shares if each[1]), key=lambda each: -each[1])[:_OVERLAPS]


def _who_pays(owners: Ints, weights: Floats) -> Json:
    """Users or items in groups by their number of pairs. Each group has about as many pairs as the others."""
    sizes, kept = np.bincount(owners), np.bincount(owners, weights)
    shares = np.arange(1, _GROUPS) / _GROUPS
    group_of = np.searchsorted(
        np.unique(np.quantile(sizes, shares, weights=sizes, method="inverted_cdf")), sizes
    )
    groups = [
        {
            "least": int(sizes[members].min()),
            "most": int(sizes[members].max()),
            "count": int(members.sum()),
            "removed": float(1 - kept[members].sum() / sizes[members].sum()),
        }
        for members in (group_of == group for group in np.unique(group_of))
    ]
    return {"groups": groups, "count": len(sizes), "left_with_nothing": int((kept == 0).sum())}
