"""Each rule's worth in words, by the verdict's own measure, and how those words add up to the verdict."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ruleagent.backtest.decision import Margin, Verdict

EARNS, HARMS, UNCLEAR, IDLE = "it earns its place", "it does harm", "no clear effect", "it sets no weight"
_MOST_NAMED = 8
_TOGETHER = {
    "helped": "Together the rules help",
    "hurt": "Together the rules hurt",
    "inconclusive": "Together the rules show no clear gain",
}


@dataclass(frozen=True)
class Worth:
    """Paired by user and seed, on test. Positive means that the part helps."""

    log_rank_gain: float
    z: float
    ndcg_gain: float
    ndcg_z: float
    margin: Margin


def standings(
    worth: Mapping[str, Worth], deciding: Collection[str], verdict: Verdict | None
) -> dict[str, str]:
    """`deciding` are the rules that are some pair's `ra_rule`. The `verdict` is given for a lone rule."""
    active = {name: each.margin for name, each in worth.items() if name in deciding or each.z != 0}
    found = {
        name: EARNS if margin.low > 0 else HARMS if margin.high < 0 else UNCLEAR
        for name, margin in active.items()
    }
    # It is all of the cleaning, so it is held to the whole of the verdict's test.
    if verdict is not None:
        found = dict.fromkeys(active, {Verdict.HELPED: EARNS, Verdict.HURT: HARMS}.get(verdict, UNCLEAR))
    return {name: found.get(name, IDLE) for name in worth}


def earning_and_harming(standing: Mapping[str, str | None]) -> tuple[list[str], list[str]]:
    earning, harming = ([name for name in standing if standing[name] == each] for each in (EARNS, HARMS))
    return earning, harming


def together(verdict: str, standing: Mapping[str, str | None]) -> str:
    """For several rules, whose lines would otherwise seem to quarrel with the verdict."""
    earning, harming = earning_and_harming(standing)
    opening = _TOGETHER.get(verdict, _TOGETHER["inconclusive"])
    if harming and verdict == "helped":
        return f"{opening}, and they would help more without {rules_named(harming)}."
    if harming and len(harming) < len(standing):
        despite = f" The harm offsets the gain from {rules_named(earning)}." if earning else ""
        return f"{opening}.{despite} Check them again without {rules_named(harming)}."
    if earning and verdict == "inconclusive":
        return f"{opening}, though there is one from {rules_named(earning)}. Check that part alone."
    if earning and verdict == "hurt":
        return f"{opening}, though they would hurt more without {rules_named(earning)}."
    if UNCLEAR in standing.values() and verdict in ("helped", "hurt"):
        return f"{opening}. One can show no clear effect because it is small, or because others cover for it."
    return f"{opening}."


def rules_named(ids: list[str]) -> str:
    more = [f"{len(ids) - _MOST_NAMED} more"] * (len(ids) > _MOST_NAMED)
    *first, last = ids[:_MOST_NAMED] + more
    return f"rules {', '.join(first)} and {last}" if first else f"rule {last}"
