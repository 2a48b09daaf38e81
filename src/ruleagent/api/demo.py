"""How a run's rules compare with the noise that was planted in a simulated shop."""

from dataclasses import dataclass

import numpy as np

from ruleagent.api.production import apply
from ruleagent.core.arrays import Mask
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.shop import HIDDEN_KINDS, PLANTED_KINDS, Shop
from ruleagent.runs.run import Run

# Below this, a rule is about something else and merely overlaps.
_MIN_PRECISION = 0.5


@dataclass(frozen=True)
class PlantedNoiseMatch:
    """One kind of planted noise, its number of rows, and the rule that matches it best, if any does."""

    kind: str
    rows: int
    rule: str | None = None
    # Of the rows that the rule drops, or to which it alone gives a weight below `NOISY_BELOW`.
    precision: float = 0.0
    recall: float = 0.0


def match_planted_noise(shop: Shop, run: Run) -> list[PlantedNoiseMatch]:
    """For each kind of noise planted in `shop`, the run's rule with the highest precision times recall."""
    covered = dict[str, Mask]()
    deciding = np.asarray(apply(run.rules, shop.log, items=shop.items)["ra_rule"])
    for dropping in run.rules.drop:
        covered[f"drop {dropping.when}"] = deciding == dropping.id
    for rule in run.rules.rules:
        alone = run.rules.model_copy(update={"drop": (), "rules": (rule,)})
        weights = np.asarray(apply(alone, shop.log, items=shop.items)["ra_weight"])
        covered[f"{rule.id} {rule.when or rule.by or rule.label} [{rule.kind}]"] = weights < NOISY_BELOW
    results = []
    for kind in PLANTED_KINDS if shop.items is None else (*PLANTED_KINDS, *HIDDEN_KINDS):
        planted = shop.truth.to_numpy(zero_copy_only=False) == kind
        missed = PlantedNoiseMatch(kind, int(planted.sum()))
        matches = [
            PlantedNoiseMatch(
                kind, missed.rows, rule, float(planted[rows].mean()), float(rows[planted].mean())
            )
            for rule, rows in covered.items()
            if rows.any() and planted[rows].mean() >= _MIN_PRECISION
        ]
        results.append(max(matches, key=lambda found: found.precision * found.recall, default=missed))
    return results
