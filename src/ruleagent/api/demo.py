"""How a run's rules compare with the noise that was planted in a simulated shop."""

from dataclasses import dataclass

import numpy as np

from ruleagent.api.production import apply
from ruleagent.core.arrays import Mask
from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.shop import HIDDEN_KINDS, PLANTED_KINDS, Shop
from ruleagent.rules.schema import Rule
from ruleagent.runs.run import Run

# Below this, a rule is about something else and merely overlaps.
_LEAST_PRECISION = 0.5


@dataclass(frozen=True)
class Finding:
    kind: str
    rows: int
    # The rule that matches the kind best, and its scores over the rows that it takes below half.
    rule: str | None = None
    precision: float = 0.0
    recall: float = 0.0


def findings(shop: Shop, run: Run) -> list[Finding]:
    covered = {
        f"{rule.id} {rule.when or rule.by or rule.label}": _lowered(rule, shop, run)
        for rule in run.rules.rules
    }
    results = []
    for kind in PLANTED_KINDS if shop.items is None else (*PLANTED_KINDS, *HIDDEN_KINDS):
        planted = shop.truth.to_numpy(zero_copy_only=False) == kind
        missed = Finding(kind, int(planted.sum()))
        matches = [
            Finding(kind, missed.rows, rule, float(planted[rows].mean()), float(rows[planted].mean()))
            for rule, rows in covered.items()
            if rows.any() and planted[rows].mean() >= _LEAST_PRECISION
        ]
        results.append(max(matches, key=lambda found: found.precision * found.recall, default=missed))
    return results


def _lowered(rule: Rule, shop: Shop, run: Run) -> Mask:
    alone = run.rules.model_copy(update={"rules": (rule,)})
    return np.asarray(apply(alone, shop.log, items=shop.items)["ra_weight"]) < NOISY_BELOW
