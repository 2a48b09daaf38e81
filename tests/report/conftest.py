import numpy as np
import pytest

import ruleagent
from helpers import TARGET, rated_log
from pages import ATTACK, COLUMN, RELEASE_1, quick_check
from ruleagent import Rule, RuleSet


@pytest.fixture(scope="session")
def marked_up():
    """A checked run whose IDs, column names, values and rules all hold markup."""
    log = rated_log(users=60).rename(columns={"rating": COLUMN})
    log = log.assign(
        user_id=ATTACK + log.user_id, kind=np.where(log[COLUMN] > 3, "$\\frac{$", "</svg><b>\x1b")
    )
    rules = (
        Rule(id="<i>", label=ATTACK, why=COLUMN, when=f"\"{COLUMN}\" <= 2 and kind != '<u>'", weight=0.1),
        Rule(id="2", label="Item i77", when="item_id = 'i77'", weight=0),
    )
    return quick_check(RuleSet(keep="item_id != 'i108'", rules=rules), log)


@pytest.fixture(scope="session")
def curved():
    """A checked run of format 2, with a weight above 1, a baseline, and rules that read IDs."""
    log = rated_log(users=60)
    log = log.assign(item_id=log.item_id.str[1:].astype(int) + 77_000, user_id="someone" + log.user_id)
    rules = f"""
    format_version: 2
    rules:
      - {{id: rated, by: rating, curve: [[2, 0.1], [4, 1]]}}
      - {{id: age, kind: stale, label: '{ATTACK}', by: age_days, curve: [[0, 1], [5, 0.25]]}}
      - {{id: top, when: rating = 5, weight: 30}}
      - {{id: item, kind: balance, by: item_id, curve: [[77003, 1], [77110, 0.5]]}}
      - {{id: user, when: user_id contains 'someone001' and timestamp > '2023-11-16', weight: 0.9}}
    """
    baseline = RuleSet.from_yaml("rules: [{id: a, when: item_id = 77101, weight: 0.5}]")
    return quick_check(RuleSet.from_yaml(rules), log, baseline=baseline, target=TARGET)


@pytest.fixture(scope="session")
def release_1():
    return ruleagent.load(RELEASE_1)
