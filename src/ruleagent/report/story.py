"""What a run's summary says, in the words and the order that the report and the terminal share."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ruleagent.backtest.verdict import (
    FELL_BACK,
    LISTS,
    Margin,
    Verdict,
    alternative_names,
    reconcile_standings,
    strongest_arm,
    verdict_sentence,
)
from ruleagent.logs.values import round_significant
from ruleagent.report import Json
from ruleagent.report.wording import percent, spoken_horizon
from ruleagent.rules.amounts import counted
from ruleagent.rules.schema import Rule, factors_of

# The arms that a team could have without a search.
RIVALS = ("current", "target_only", "recipe", *LISTS)
ISSUE_NAMES = {
    "declared_bot": "Declared bots",
    "placeholder": "Placeholder IDs and dates",
    "odd_item": "Items unlike the rest",
    "duplicate": "Events logged twice",
    "reversal": "Returned or cancelled orders",
    "speed": "Accounts that act too fast",
    "regularity": "Accounts that act by the clock",
    "ring": "Accounts that act in a ring",
    "crawler": "Accounts that crawl the catalogue",
    "incident": "Periods when the logging changed",
    "burst": "Bursts within real accounts",
}
Tone = Literal["good", "mixed", "bad", "neutral"]


@dataclass(frozen=True)
class Problem:
    """One kind of fault in a log, with its number of rows and what the run did with them."""

    name: str
    rows: int
    outcome: str


def margins_of(summary: Json) -> dict[str, Margin]:
    """The weights' margin over each alternative."""
    return {name: Margin(**margin) for name, margin in summary["interval"].items()}


def names_of(summary: Json) -> dict[str, str]:
    """Each alternative as a sentence names it."""
    return alternative_names(_is_trending(summary))


def _is_trending(summary: Json) -> bool:
    return bool(summary["arms"].get("popular", {}).get("model") == "trending")


def headline(verdict: str, margins: Mapping[str, Margin], names: Mapping[str, str]) -> tuple[Tone, str]:
    """The result in one sentence, with its tone. It is good only if the weights clearly beat every rival."""
    ahead = _rivals(margins, clearly_ahead=True)
    better = f"{names[strongest_arm(ahead)]} did better" if ahead else ""
    if verdict == "hurt":
        return "bad", "The weights made the recommendations worse."
    if verdict == "no_rules":
        return "neutral", f"No rule improved the recommendations{better and ', and '}{better}."
    if verdict == "inconclusive":
        plain = margins["plain"]
        text = "changed nothing" if plain.low == plain.high == 0 else "made no clear difference"
        text = "were not clearly better than the same weights shuffled" if plain.low > 0 else text
        return "mixed", f"The weights {text}{better and ', and '}{better}."
    if ahead:
        return "mixed", f"The weights helped, but {better}."
    if level := _rivals(margins, clearly_ahead=False):
        name = strongest_arm(level)
        if level[name].difference < 0:
            return "mixed", f"The weights helped, but {names[name]} may do better."
        return "mixed", f"The weights helped, but not clearly more than {names[name]}."
    return "good", "The weights helped, and beat every alternative that was tried."


def leading_margins(
    verdict: str, margins: Mapping[str, Margin], names: Mapping[str, str]
) -> list[tuple[Margin, str]]:
    """The margins under the headline, each with what it is over. That over the best alternative is first."""
    best = strongest_arm(margins)
    if verdict == "no_rules":
        over = f"with no weights, against {names[best]}"
        return [] if best in ("plain", "shuffled") else [(margins[best], over)]
    # Whichever rival the headline names must stand under it.
    named = _rivals(margins, clearly_ahead=True) or _rivals(margins, clearly_ahead=False)
    wanted = [best, "plain", "current", *([strongest_arm(named)] if named and verdict == "helped" else [])]
    wanted += ["shuffled"] * (verdict == "inconclusive" and margins["plain"].low > 0)
    return [
        (margins[name], f"over {'the best alternative, ' * (name == best)}{names[name]}")
        for name in dict.fromkeys(wanted)
        if name in margins
    ]


def _rivals(margins: Mapping[str, Margin], clearly_ahead: bool) -> dict[str, Margin]:
    """The rivals that clearly beat the weights, or else all those that the weights do not clearly beat."""
    rivals = {name: margins[name] for name in RIVALS if name in margins}
    return {name: own for name, own in rivals.items() if (own.high < 0 if clearly_ahead else own.low <= 0)}


def likely_range(margin: Margin) -> str:
    """A margin's 95% interval in words."""
    return "likely {1} to {2}".format(*margin.formatted)


def tested_on(summary: Json) -> str:
    """What the gains were measured on, such as "2 test windows of 30 days"."""
    if windows := summary["windows"]:
        horizon = spoken_horizon(summary["data"]["split"]["horizon"])
        return f"{counted(len(windows), 'test window')} of {horizon}"
    return "rows that were kept out of training"


def unscored_percents(summary: Json) -> dict[str, int]:
    """The percentages of the test's activity that no model is scored on, by cause."""
    percents = {key.replace("_", " "): round(100 * share) for key, share in summary["unscored"].items()}
    return {cause: share for cause, share in percents.items() if share}


def limits(summary: Json) -> list[str]:
    """Sentences on what the verdict cannot speak for."""
    return list(filter(None, [_on_fallback(summary), _on_unscored(summary), _on_sample(summary)]))


def _on_fallback(summary: Json) -> str:
    return FELL_BACK if summary["data"]["split"]["fell_back"] else ""


def _on_unscored(summary: Json) -> str:
    if not (percents := unscored_percents(summary)):
        return ""
    when = "held-out" if summary["data"]["split"]["kind"] == "random" else "later"
    activity = f"the {when} activity{' that met the target' * bool(summary['settings']['target'])}"
    parts = ", ".join(f"{cause} ({share}%)" for cause, share in percents.items())
    return f"The verdict cannot speak for {sum(percents.values())}% of {activity}: {parts}."


def _on_sample(summary: Json) -> str:
    if (share := summary["data"]["split"]["share_of_users"]) >= 1:
        return ""
    return f"These figures are of a random {round_significant(100 * share, 2):g}% of the log's users."


def drop_effect(summary: Json) -> str:
    """What dropping rows did, which is no part of the weights' gain. Empty if no row was dropped."""
    if not (audit := summary["audit"]) or not audit["dropped_rows"]:
        return ""
    quality = (
        "a plain ALS's ranking" if summary["settings"]["model"].startswith("own:") else "ranking quality"
    )
    what = f"left {quality} as it was"
    if audit["effect"]:
        margin = Margin(**audit["effect"])
        what = f"moved {quality} by {margin.formatted[0]} ({likely_range(margin)})"
    return f"Apart from the weights, dropping {counted(audit['dropped_rows'], 'row')} {what}."


def full_sentence(summary: Json) -> str:
    """The `sentence` of a summary: the verdict with its margins and its limits, for use out of context."""
    verdict, searched = Verdict(summary["verdict"]), summary["search"] is not None
    result = verdict_sentence(verdict, margins_of(summary), searched, _is_trending(summary))
    parts = [_on_fallback(summary), result, drop_effect(summary), _on_unscored(summary), _on_sample(summary)]
    return " ".join(filter(None, parts))


def outcome_of(rows: int, dropped: int) -> str:
    """What became of a finding's rows."""
    if dropped in (0, rows):
        return "dropped" if dropped else "kept"
    return f"{dropped:,} of them dropped"


def problems(summary: Json) -> list[Problem]:
    """Each kind of fault in the log, the largest first: skipped rows, and what the audit found."""
    found = [
        Problem(f"Unusable: {cause}", rows, "skipped")
        for cause, rows in summary["data"]["skipped_by_cause"].items()
    ]
    rows, dropped = Counter[str](), Counter[str]()
    for finding in summary["audit"]["findings"] if summary["audit"] else ():
        # A finding that has rows and no condition is about skipped rows, which are counted above.
        if finding["when"] or not finding["rows"]:
            rows[finding["issue"]] += finding["rows"]
            dropped[finding["issue"]] += finding["dropped_rows"]
    found += [Problem(ISSUE_NAMES[issue], n, outcome_of(n, dropped[issue])) for issue, n in rows.items()]
    if summary["audit"] and (others := summary["audit"]["dropped_rows"] - dropped.total()) > 0:
        found.append(Problem("Matched by other drop rules", others, "dropped"))
    return sorted(found, key=lambda problem: -problem.rows)


def touches_nothing(measured: Json) -> bool:
    """Whether a rule covers no row, or gives all that it covers a factor of 1."""
    return measured["share_of_rows"] == 0 or (measured["share_changed"] == 0 and bool(measured.get("by")))


def reach_of(rule: Rule, measured: Json) -> str:
    """A sentence on the share of rows that a rule changes. Empty if the run did not measure it."""
    changed, halved, factors = measured["share_changed"], measured["share_halved"], factors_of(rule)
    if measured["share_of_rows"] is None:
        return ""
    if touches_nothing(measured):
        return "Changes no row of this log."
    if changed is None and rule.weight is not None:
        changed = measured["share_of_rows"]
    if not changed or not factors or set(factors) == {1}:
        return f"Covers {percent(measured['share_of_rows'])} of rows."
    verb = "Lowers" if max(factors) <= 1 else "Raises" if min(factors) >= 1 else "Changes"
    if rule.by and halved == changed:
        return f"Lowers {percent(changed)} of rows to half or less."
    if rule.by and halved:
        return f"{verb} {percent(changed)} of rows, and {percent(halved)} count half or less."
    return f"{verb} {percent(changed)} of rows."


def together(summary: Json) -> str:
    """A sentence on how the single rules' effects fit the verdict. Empty unless several were measured."""
    standings = {
        rule["id"]: rule["standing"] for rule in summary["rules"] if "margin" in (rule["worth"] or ())
    }
    return reconcile_standings(summary["verdict"], standings) if len(standings) > 1 else ""


def window_gains(summary: Json, over: str) -> list[float | None]:
    """The weights' relative gain over an alternative in each test window, or None where that scored 0."""
    scores = (window["ndcg@20"] for window in summary["windows"])
    return [own["cleaned"] / own[over] - 1 if own[over] else None for own in scores]
