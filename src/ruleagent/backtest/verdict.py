"""From the arms' test results to one word and one sentence."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum

from ruleagent.backtest.statistics import interval
from ruleagent.backtest.windows import NO_BACKTEST
from ruleagent.core.arrays import Floats, Ints

_IN_WORDS = {
    "plain": "the plain model",
    "shuffled": "shuffled weights",
    "target_only": "one weight for all off-target pairs",
    "recipe": "the usual recipe of weights",
    "current": "your current rules",
    "popular": "a most-popular list",
    "buy_again": "a buy-again list",
}
LISTS = ("popular", "buy_again")
FELL_BACK = f"{NO_BACKTEST}, so a split within users stood in, which tends to overstate gains."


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
    def between(cls, cleaned: Floats, other: Floats, *clusters: Ints) -> "Margin":
        """Each is [seed, user in a window]. An arm with one row meets every seed of the other with it."""
        differences = cleaned - other
        return cls(float(differences.mean()), *interval(differences, *clusters), float(other.mean()))

    @property
    def shown(self) -> list[str]:
        """The difference and the interval's ends, against the base where there is one."""
        values = (self.difference, self.low, self.high)
        return [f"{value / self.base:+.1%}" if self.base else f"{value:+.4f}" for value in values]

    def __str__(self) -> str:
        return "{} (95% interval {} to {})".format(*self.shown)


def decide(margins: Mapping[str, Margin], has_rules: bool) -> Verdict:
    if not has_rules:
        return Verdict.NO_RULES
    if all(margins[arm].low > 0 for arm in ("plain", "shuffled") if arm in margins):
        return Verdict.HELPED
    return Verdict.HURT if margins["plain"].high < 0 else Verdict.INCONCLUSIVE


def strongest(margins: Mapping[str, Margin]) -> str:
    """The other arm with the highest test NDCG@20. Of equals, the first."""
    return max(margins, key=lambda name: margins[name].base)


def sentence(verdict: Verdict, margins: Mapping[str, Margin], searched: bool, trending: bool = False) -> str:
    """With `trending`, that is the kind of list that the popular arm is."""
    plain, best = margins["plain"], strongest(margins)
    words = _IN_WORDS | ({"popular": "a trending list"} if trending else {})
    change = f"test NDCG@20 went from {plain.base:.4f} to {plain.base + plain.difference:.4f}, {plain}"
    opening = f"Against the strongest alternative, {words[best]}, the margin is {margins[best]}."
    if best == "plain":
        opening = "No alternative did better than the plain model."
    if verdict is Verdict.NO_RULES:
        cause = "No rule earned its place" if searched else "No rules were applied"
        text = f"{cause}, so the log is unchanged. Test NDCG@20 is {plain.base:.4f}."
    elif verdict is not Verdict.INCONCLUSIVE:
        text = f"Cleaning {verdict}: {change}."
    elif plain.low > 0:
        text = f"Inconclusive: {change}, but the margin over shuffled weights is only {margins['shuffled']}."
    else:
        text = f"Inconclusive: {change}, which could be chance."
    lists = {name: margins[name] for name in LISTS if name in margins and margins[name].difference < 0}
    if lists:
        listed = lists[name := strongest(lists)]
        doubt = "" if listed.high < 0 else ", though that could be chance"
        scores = f"{listed.base:.4f} to {listed.base + listed.difference:.4f}"
        text += f" {words[name].capitalize()} beats the model, {scores}{doubt}."
    return f"{opening} {text}"


# MERGED Each rule's worth in words, by the verdict's own measure, and how those words add up to the verdict.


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
