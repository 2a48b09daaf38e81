"""The verdict on all the rules, and the standing of each: from test margins to a word and a sentence."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum

from ruleagent.backtest.statistics import confidence_interval
from ruleagent.backtest.windows import NO_BACKTEST
from ruleagent.core.arrays import Floats, Ints

_ALTERNATIVES = {
    "plain": "no weights",
    "shuffled": "shuffled weights",
    "target_only": "weighting by the target alone",
    "recipe": "the usual recipe of weights",
    "current": "your current rules",
    "popular": "a most-popular list",
    "buy_again": "a buy-again list",
}
LISTS = ("popular", "buy_again")
FELL_BACK = f"{NO_BACKTEST}, so part of each user's rows was held out, which tends to overstate gains."
# A rule's standing.
EARNS, HARMS, UNCLEAR, IDLE = "it earns its place", "it does harm", "no clear effect", "it sets no weight"
# A sentence names this many rules, and counts the rest.
_MOST_NAMED = 8
_TOGETHER = {"helped": "Together the rules help", "hurt": "Together the rules hurt"}


class Verdict(StrEnum):
    """Whether the weights helped. Each member equals its name as text: `run.verdict == "helped"`."""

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
    def between(cls, cleaned: Floats, other: Floats, *clusters: Ints) -> "Margin":
        """From two [seed, user in a window] tables of NDCG. A table of one row is paired with every seed."""
        differences = cleaned - other
        return cls(
            float(differences.mean()), *confidence_interval(differences, *clusters), float(other.mean())
        )

    @property
    def formatted(self) -> list[str]:
        """The difference and the interval's ends as text: percentages of the base, unless that is 0."""
        values = (self.difference, self.low, self.high)
        return [f"{value / self.base:+.1%}" if self.base else f"{value:+.4f}" for value in values]

    def __str__(self) -> str:
        return "{} (95% interval {} to {})".format(*self.formatted)


# A drop clearly harms if its whole interval is below 0, and it costs this share of NDCG@20 or more.
LEAST_HARM = 0.02


@dataclass(frozen=True)
class DropEffect:
    """What dropping some rows does to a plain model on validation."""

    # None if they take no whole pair, and so cannot change that model.
    margin: Margin | None
    harms: bool


def decide_verdict(margins: Mapping[str, Margin], has_rules: bool) -> Verdict:
    """The verdict: helped if the rules clearly beat plain and shuffled, hurt if clearly below plain."""
    if not has_rules:
        return Verdict.NO_RULES
    if all(margins[arm].low > 0 for arm in ("plain", "shuffled") if arm in margins):
        return Verdict.HELPED
    return Verdict.HURT if margins["plain"].high < 0 else Verdict.INCONCLUSIVE


def strongest_arm(margins: Mapping[str, Margin]) -> str:
    """The name of the alternative arm with the highest test NDCG@20. Of equals, the first."""
    return max(margins, key=lambda name: margins[name].base)


def alternative_names(trending: bool) -> dict[str, str]:
    """Each other arm as a sentence names it. `trending` says that the popular arm is a trending list."""
    return _ALTERNATIVES | ({"popular": "a trending list"} if trending else {})


def verdict_sentence(
    verdict: Verdict, margins: Mapping[str, Margin], searched: bool, trending: bool = False
) -> str:
    """The verdict in words, with its margins."""
    plain, best, words = margins["plain"], strongest_arm(margins), alternative_names(trending)
    change = f"test NDCG@20 went from {plain.base:.4f} to {plain.base + plain.difference:.4f}, {plain}"
    opening = f"Against the strongest alternative, {words[best]}, the margin is {margins[best]}."
    if best == "plain":
        opening = "No alternative did better than the model with no weights."
    if verdict is Verdict.NO_RULES:
        cause = "No rule earned its place" if searched else "No weights were applied"
        text = f"{cause}, so all pairs count alike. Test NDCG@20 is {plain.base:.4f}."
    elif verdict is not Verdict.INCONCLUSIVE:
        text = f"The weights {verdict}: {change}."
    elif plain.low > 0:
        text = f"Inconclusive: {change}, but the margin over shuffled weights is only {margins['shuffled']}."
    else:
        text = f"Inconclusive: {change}, which could be chance."
    lists = {name: margins[name] for name in LISTS if name in margins and margins[name].difference < 0}
    if lists:
        listed = lists[name := strongest_arm(lists)]
        doubt = "" if listed.high < 0 else ", though that could be chance"
        scores = f"{listed.base:.4f} to {listed.base + listed.difference:.4f}"
        text += f" {words[name].capitalize()} beats the model, {scores}{doubt}."
    return f"{opening} {text}"


@dataclass(frozen=True)
class Worth:
    """What one rule adds on test: the gain over the same rules without it, paired by user and seed."""

    log_rank_gain: float
    z: float
    ndcg_gain: float
    ndcg_z: float
    margin: Margin


def rule_standings(
    worth: Mapping[str, Worth], deciding: Collection[str], verdict: Verdict | None
) -> dict[str, str]:
    """For each rule id, whether the rule helps, harms, has no clear effect, or sets no weight.

    `deciding` are the rules that are some pair's `ra_rule`. The `verdict` is given if there is only one rule.
    """
    active = {name: gain.margin for name, gain in worth.items() if name in deciding or gain.z != 0}
    found = {
        name: EARNS if margin.low > 0 else HARMS if margin.high < 0 else UNCLEAR
        for name, margin in active.items()
    }
    # A lone rule is all of the weighting, so it stands as the verdict does.
    if verdict is not None:
        found = dict.fromkeys(active, {Verdict.HELPED: EARNS, Verdict.HURT: HARMS}.get(verdict, UNCLEAR))
    return {name: found.get(name, IDLE) for name in worth}


def earning_and_harming(standing: Mapping[str, str | None]) -> tuple[list[str], list[str]]:
    """The ids of the rules that clearly help, and of those that clearly harm."""
    earning, harming = ([name for name in standing if standing[name] == word] for word in (EARNS, HARMS))
    return earning, harming


def reconcile_standings(verdict: str, standing: Mapping[str, str | None]) -> str:
    """A sentence that reconciles the verdict on all the rules with the standings of the single ones."""
    earning, harming = earning_and_harming(standing)
    opening = _TOGETHER.get(verdict, "Together the rules show no clear gain")
    if harming and verdict == "helped":
        return f"{opening}, and they would help more without {list_rule_ids(harming)}."
    if harming and len(harming) < len(standing):
        despite = f" The harm offsets the gain from {list_rule_ids(earning)}." if earning else ""
        return f"{opening}.{despite} Check them again without {list_rule_ids(harming)}."
    if earning and verdict == "inconclusive":
        return f"{opening}, though there is one from {list_rule_ids(earning)}. Check that part alone."
    if earning and verdict == "hurt":
        return f"{opening}, though they would hurt more without {list_rule_ids(earning)}."
    if UNCLEAR in standing.values() and verdict in ("helped", "hurt"):
        return f"{opening}. One may show no clear effect because it is small, or because others cover for it."
    return f"{opening}."


def list_rule_ids(ids: list[str]) -> str:
    """The ids as a phrase, such as "rule 1" or "rules 1, 2 and 3". A long list is cut short."""
    more = [f"{len(ids) - _MOST_NAMED} more"] * (len(ids) > _MOST_NAMED)
    *first, last = ids[:_MOST_NAMED] + more
    return f"rules {', '.join(first)} and {last}" if first else f"rule {last}"
