"""From the arms' test results to one word and one sentence."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from ruleagent.core.arrays import Floats
from ruleagent.evaluation.paired import interval


class Verdict(StrEnum):
    """Whether cleaning helped. Each member equals its name as text: `run.verdict == "helped"`."""

    HELPED = "helped"
    HURT = "hurt"
    INCONCLUSIVE = "inconclusive"
    NO_RULES = "no_rules"


@dataclass(frozen=True)
class Margin:
    """Test NDCG@20 of the cleaned arm less another's, with its paired 95% interval."""

    difference: float
    low: float
    high: float
    # The other arm's NDCG@20.
    base: float

    @classmethod
    def between(cls, cleaned: Floats, other: Floats) -> "Margin":
        return cls(float((cleaned - other).mean()), *interval(cleaned - other), float(other.mean()))

    def __str__(self) -> str:
        values = (self.difference, self.low, self.high)
        shown = [f"{value / self.base:+.1%}" if self.base else f"{value:+.4f}" for value in values]
        return "{} (95% interval {} to {})".format(*shown)


def decide(margins: Mapping[str, Margin], has_rules: bool) -> Verdict:
    if not has_rules:
        return Verdict.NO_RULES
    if all(margins[arm].low > 0 for arm in ("plain", "shuffled") if arm in margins):
        return Verdict.HELPED
    return Verdict.HURT if margins["plain"].high < 0 else Verdict.INCONCLUSIVE


def sentence(verdict: Verdict, margins: Mapping[str, Margin], searched: bool) -> str:
    plain = margins["plain"]
    change = f"test NDCG@20 went from {plain.base:.4f} to {plain.base + plain.difference:.4f}, {plain}"
    if verdict is Verdict.NO_RULES:
        opening = "No rule earned its place" if searched else "No rules were applied"
        text = f"{opening}, so the log is unchanged. Test NDCG@20 is {plain.base:.4f}."
    elif verdict is not Verdict.INCONCLUSIVE:
        text = f"Cleaning {verdict}: {change}."
    elif plain.low > 0:
        over_shuffled = margins["shuffled"]
        text = f"Inconclusive: {change}, but the margin over shuffled weights is only {over_shuffled}."
    else:
        text = f"Inconclusive: {change}, which could be chance."
    if "target_only" in margins:
        text += (
            f" Against simply down-weighting every off-target pair, the margin is {margins['target_only']}."
        )
    return text
