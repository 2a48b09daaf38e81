"""Random rules for the awkward log."""

import numpy as np
import pandas as pd

from awkward import DWELL, SOURCE, awkward_log
from ruleagent import DropRule, Rule, RuleSet

_DWELL, _SOURCE = ('"' + name.replace('"', '""') + '"' for name in (DWELL, SOURCE))
# Each with the range of its values.
TERMS = {
    _DWELL: (0, 4),
    "length": (0, 4),
    "age_days": (0, 0.1),
    "user_pairs": (8, 17),
    f"{_DWELL} / length": (0, 3),
    "count() / user_pairs": (0, 0.4),
    f"(length - 2) * -1.5 / (sum({_DWELL}) - paid)": (-2, 2),
}
CONDITIONS = [
    f"{_SOURCE} contains 'a'",
    f"{_SOURCE} contains '''c' or what contains '_'",
    f"any({_SOURCE} not contains '\\' and length * length > 3)",
    f"any({_SOURCE} contains '${{')",
    "when < '2023-11-14 23:00'",
    "min(when) >= '2023-11-14T23:30+01:00'",
    "any(when in ['2023-11-14 22:13:20', '2023-11-14 22:13:35'])",
    "joined <= '2020-02-01'",
    f"{_DWELL} / length is null",
    "length / count() > p60",
    "none(paid = true)",
]


def dated_log():
    """`joined` has dates in two spellings, gaps, and a word."""
    log = awkward_log(rows=500)
    days = pd.Timestamp("2020-01-25") + pd.to_timedelta(log.row % 12, "D")
    joined = days.dt.strftime("%Y-%m-%d").where(log.row % 2 == 0, days.dt.strftime("%Y-%m-%dT00:00:00Z"))
    return log.assign(joined=joined.mask(log.row % 7 == 0, "never").mask(log.row % 11 == 0))


DROP_CONDITIONS = [
    "is_duplicate(row)",
    f"is_duplicate(20, row, {_SOURCE}, {_DWELL}, paid) and length < 4",
    "paid is null and has_twin(length)",
    "is_reversed(change)",
    f"is_reversed(length > 2, {_SOURCE} contains 'z' or paid = true, {_DWELL}) and length != 3",
    "is_reversed(length = 1, length = 0)",
    "in_burst(4, 150) or who = '007'",
    "in_action_burst(3, 100) and in_burst(2, 0)",
    f"what in ['x''y', 'é'] or {_SOURCE} = 'o''clock'",
    "when >= '2023-11-14 23:00' and when <= '2023-11-14 23:10:20'",
    f"{_DWELL} / length > 3",
]
COUNTED = ["count(length > 1) + 2.5 * count(paid = true)", f"count({_SOURCE} contains 'a') - length", _DWELL]


def dirty_log():
    """The dated log with signed amounts, and with rows again: twice, thrice, and 15 seconds later."""
    log = dated_log()
    log["change"] = np.where(log.row % 3 == 0, -log.length, log.length)
    copies = [log[::6], log[::18], log[::25].assign(when=log.when + 15)]
    return pd.concat([log, *copies], ignore_index=True)


def random_format_3(seed):
    """Five drop rules in any order, before `random_rules` and a factor that is a count."""
    random, rules = np.random.default_rng(seed), random_rules(seed, trees=2)
    whens = random.permutation(np.roll(DROP_CONDITIONS, -5 * seed)[:5]).tolist()
    drop = [DropRule(id=f"d'{n}", issue=("burst", "other")[n % 2], when=when) for n, when in enumerate(whens)]
    counted = Rule(id="counted", kind="weak", by=COUNTED[seed % len(COUNTED)])
    return RuleSet(keep=rules.keep, drop=drop, rules=[*rules.rules, counted])


def random_rules(seed, trees=4):
    random = np.random.default_rng(seed)

    def pick(options):
        return list(options)[random.integers(len(options))]

    def condition():
        term = pick(TERMS)
        threshold = f"{term} {pick(['<', '>='])} {random.uniform(*TERMS[term]):.2f}"
        return pick([threshold, pick(CONDITIONS), pick(CONDITIONS), f"{pick(CONDITIONS)} or {threshold}"])

    def rule(name, depth):
        # Few levels, so that factors tie. Only a top-level rule can always raise a weight.
        levels = [0, 0.1, 0.5, 0.5, 0.7, 1, *([] if depth else [1, 3, 3, 12.5])]
        children = [rule(f"{name}.{n}", depth + 1) for n in range(pick([0, 0, 1, 2]) * (depth < 2))]
        keys = {"id": name, "label": f"Label {name}", "children": children}
        keys |= pick(
            [{}, {}, {"kind": "noisy"}, {"kind": "malicious"}, {"kind": "stale"}, {"kind": "balance"}]
        )
        form = pick(["weight", "curve", *["group"] * bool(children)])
        if form == "weight":
            return Rule(**keys, when=condition(), weight=pick(levels))
        keys |= pick([{}, {"when": condition()}])
        if form == "group":
            return Rule(**keys)
        term = pick(TERMS)
        places = np.unique(
            [*random.uniform(*TERMS[term], pick([1, 2, 3])).round(2), *np.add(TERMS[term], [-0.001, 0])]
        )
        return Rule(**keys, by=term, curve=[(place, pick(levels)) for place in places.tolist()])

    keep = pick([None, "length * 2 != 6 and when > '2023-11-14 22:13:20'"])
    return RuleSet(format_version=2, keep=keep, rules=[rule(str(n), 0) for n in range(trees)])
