"""--repeats, --value and --candidates."""

import json

import numpy as np
import pandas as pd
import pytest

import ruleagent
from helpers import grocery_log, invoke
from pages import without_charts, without_recipe
from ruleagent import InputError
from ruleagent.runs.steps.mcp_session import McpSession, Permissions

USERS = [f"u{user}" for user in range(6)]
COLUMNS = ["item", "event", "quantity", "price"]
GROCERIES = grocery_log(users=40)
WANTED = {"horizon": "14d", "repeats": True, "value": "price", "candidates": "item_idle_days <= 10"}
FLAGS = ["--horizon", "14d", "--repeats", "--value", "price", "--candidates", "item_idle_days <= 10"]
RULES = "format_version: 3\nrules: [{id: old, by: age_days, half_life: 30}]"


class Alphabetical:
    def fit(self, data):
        self.scores = -np.array([ord(item) for item in data.item_ids], float)

    def score(self, users):
        return np.tile(self.scores, (len(users), 1))


def rows_of(users, *rows):
    return pd.DataFrame([(user, *row) for user in users for row in rows], columns=["user", *COLUMNS])


def scored_on(*rows, **options):
    """Every user has a, and is shown b, c, d and e in that order. In the test, each has these rows."""
    log = [rows_of(USERS, ("a", "buy", 1, 1)), rows_of(["other"], *((item, "buy", 1, 1) for item in "bcde"))]
    # The price of b has risen, and that of c has fallen again.
    log += [rows_of(["later"], ("b", "buy", 1, 9), ("c", "buy", 1, 9)), rows_of(["last"], ("c", "buy", 1, 1))]
    valid, test = rows_of(USERS, ("z", "buy", 1, 1)), rows_of(USERS, *rows)
    log = pd.concat([*log, rows_of(["other"], ("z", "buy", 1, 1))])
    run = ruleagent.train(log, valid=valid, test=test, model=Alphabetical(), effort="light", **options)
    return run.summary["test"]["plain"], run.summary["data"]["split"]["test"]


def test_a_hit_counts_by_its_value():
    metrics, _ = scored_on(
        ("b", "buy", 1, 1), ("d", "buy", 2, 2), ("d", "buy", 1, 2), value="quantity * price"
    )
    assert metrics["ndcg@20"] == pytest.approx((1 + 6 / 2) / (6 + 1 / np.log2(3)))
    assert (metrics["value@20"], metrics["recall@20"]) == (7, 1)


def test_a_return_takes_its_value_back():
    in_full = [("b", "buy", 1, 0.1), ("b", "buy", 2, 0.1), ("b", "return", -3, 0.1)]
    in_part = [("d", "buy", 3, 2), ("d", "return", -1, 2)]
    metrics, counts = scored_on(*in_full, ("c", "return", -1, 5), *in_part, value="quantity * price")
    assert (metrics["ndcg@20"], metrics["value@20"]) == (0.5, 4)
    assert (counts["scored_pairs"], counts["no_value"]) == (6, 12)


@pytest.mark.parametrize(("value", "worth"), [("price", 3), ("sum(price)", 53)])
def test_under_any_only_the_rows_that_meet_the_target_add_up_unless_the_value_sums_them(value, worth):
    rows = [("b", "view", 1, 70), ("d", "view", 1, 50), ("d", "buy", 1, 3)]
    metrics, counts = scored_on(*rows, target="any(event = 'buy')", value=value)
    assert (metrics["ndcg@20"], metrics["value@20"], counts["off_target"]) == (0.5, worth, 6)


@pytest.mark.parametrize(("repeats", "unscored"), [(False, 6), (True, 0)])
def test_an_item_that_the_user_has_is_ranked_and_hits_only_with_repeats(repeats, unscored):
    metrics, counts = scored_on(("a", "buy", 1, 1), ("b", "buy", 1, 1), repeats=repeats)
    assert (metrics["ndcg@20"], counts["already_in_training"]) == (pytest.approx(1), unscored)
    assert scored_on(("c", "buy", 1, 1), repeats=repeats)[0]["ndcg@20"] == pytest.approx(
        1 / np.log2(3 + repeats)
    )


@pytest.mark.parametrize(
    ("candidates", "rank"),
    [("item_pairs != 2", 2), ("in_stock = true", 1), ("price < 5", 2)],
    ids=["a signal", "an item table's column", "a log's column, at the item's latest row"],
)
def test_only_candidates_are_ranked_and_only_they_can_hit(candidates, rank):
    items = pd.DataFrame({"item": list("abcdez"), "in_stock": [True, False, False, True, True, True]})
    metrics, counts = scored_on(("b", "buy", 1, 1), ("d", "buy", 1, 1), candidates=candidates, items=items)
    assert metrics["ndcg@20"] == pytest.approx(1 / np.log2(1 + rank))
    assert (counts["scored_pairs"], counts["not_a_candidate"]) == (6, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "prise"}, "Did you mean 'price'"),
        ({"value": "price *"}, "Cannot read"),
        ({"value": "item_id"}, "item_id holds text.*need numbers"),
        ({"value": "price * item_pairs"}, "--value cannot use item_pairs"),
        ({"value": "price * -1"}, "No hit in validation has a --value above 0"),
        ({"candidates": "age_days < 7"}, "--candidates cannot use age_days"),
        ({"candidates": "in_stock = true"}, "no column 'in_stock'"),
        ({"candidates": "price > 99"}, "no item meets --candidates"),
        ({"repeats": True, "split": "random"}, "--repeats needs a split by time"),
    ],
)
def test_an_objective_that_cannot_be_met_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ruleagent.discover(GROCERIES, **options)


def test_candidates_are_those_at_the_end_of_the_log_and_the_validation_file():
    def served(live_in_log, live_in_valid):
        """The test rows are the latest of the log, and the validation file has a later row of every item."""
        last, end = GROCERIES.drop_duplicates("item_id"), GROCERIES.timestamp.max()
        log = pd.concat([GROCERIES.assign(live=1), last.assign(live=live_in_log, timestamp=end + 1)])
        valid = last.assign(live=live_in_valid, timestamp=end + 2)
        options = {"split": "cutoff", "repeats": True, "model": "ease", "effort": "light", "threads": 1}
        run = ruleagent.train(log, valid=valid, candidates="live = 1", **options)
        return len(run.recommend("u0", 5))

    assert served(live_in_log=0, live_in_valid=1) == 5
    with pytest.raises(InputError, match="no item meets --candidates live = 1"):
        served(live_in_log=1, live_in_valid=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groceries")
    GROCERIES.to_csv(folder / "log.csv", index=False)
    (folder / "rules.yaml").write_text(RULES)
    return folder


def summary_of(*command):
    result = invoke(*command, "--model", "ease", "--effort", "light", "--threads", 1, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def trained(folder):
    return summary_of(
        "train", folder / "log.csv", "--rules", folder / "rules.yaml", "--out", folder / "a", *FLAGS
    )


def test_train_follows_all_three(trained):
    counts = trained["data"]["split"]["test"]
    assert {name: trained["settings"][name] for name in WANTED} == WANTED
    assert counts["already_in_training"] == 0 < counts["not_a_candidate"]
    assert trained["test"]["buy_again"]["value@20"] > 0


@pytest.mark.parametrize("way", ["discover", "check", "check of a run's rules", "open_log"])
@without_recipe()
@without_charts()
def test_every_command_scores_the_same_hits_and_its_rule_file_remembers_them(trained, folder, tmp_path, way):
    log, out = folder / "log.csv", tmp_path / "run"
    if way == "open_log":
        toolbox = McpSession(Permissions(threads=1)).toolbox
        toolbox.call(
            "open_log", {"log": str(log), "model": "ease", "effort": "light", "max_rules": 1, **WANTED}
        )
        toolbox.call("finish", {"out": str(out)})
    else:
        commands = {
            "discover": ["discover", log, "--max-actions", 1, *FLAGS],
            "check": ["check", folder / "rules.yaml", log, *FLAGS],
            "check of a run's rules": ["check", folder / "a" / "rules.yaml", log],
        }
        summary_of(*commands[way], "--out", out)
    run = ruleagent.load(out)
    assert run.summary["data"]["split"] == trained["data"]["split"]
    assert run.summary["test"]["plain"] == trained["test"]["plain"]
    assert {name: getattr(run.rules, name) for name in WANTED} == WANTED
