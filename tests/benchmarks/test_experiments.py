"""The benchmark command: its data, its statistics, its fairness and its page."""

import numpy as np
import pandas as pd
import pytest
from common import RESULTS
from study import page, plots, running
from study.cases import with_noise
from study.contest import Contest
from study.plan import STRATEGIES, TIMED, Cell
from study.pooling import Runs, by_group
from study.running import Folders, Job, run
from study.store import add_row, read_rows
from study.tables import tables

import ruleagent
from helpers import rated_log
from pages import without_recipe

LOG = rated_log(users=130)
PAIRS = LOG[["user_id", "item_id"]]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Look-alikes of one log and of one of the paper's sets."""
    monkeypatch.setattr("ruleagent.models.tuning.MOST_PAIRS_FOR_FULL", 0)
    monkeypatch.setattr("ruleagent.agent.loop.PATIENCE", 2)
    (tmp_path / "logs").mkdir()
    LOG.assign(rating=2 * LOG.rating, user_id="u" + LOG.user_id).to_csv(
        tmp_path / "logs" / "movietweetings.csv", index=False
    )
    small = tmp_path / "paper" / "beauty-small"
    small.mkdir(parents=True)
    for name, part in (("train", PAIRS[:1850]), ("test", PAIRS[1850:])):
        part.assign(one=1).to_csv(small / f"{name}.txt", sep=" ", header=False, index=False)
    return Folders(tmp_path, tmp_path / "results", tmp_path / "work")


def contest_on(folders, data, work="work"):
    return Contest(data, "mf", 0, folders.data, folders.data / work)


def test_added_pairs_are_new_and_follow_popularity_only_if_asked():
    random = np.random.default_rng(0)
    skewed = {"user": random.integers(0, 400, 4000), "item": random.geometric(0.02, 4000)}
    pairs, typical = pd.DataFrame(skewed).drop_duplicates(), {}
    for by_popularity in (False, True):
        case = with_noise(pairs, 0.2, by_popularity, seed=0)
        added = case.log[case.real_rows :]
        assert len(added) == round(0.2 * case.real_rows)
        assert len(pd.concat([case.log, case.test]).drop_duplicates()) == len(pairs) + len(added)
        typical[by_popularity] = added["item"].median()
    assert typical[True] == pytest.approx(pairs["item"].median(), rel=0.2)
    assert typical[False] > 2 * typical[True]


def runs_of(*by_seed):
    users = list(map(str, range(len(by_seed[0]))))
    return Runs({seed: {"groups": {"ndcg@20": by_group(ndcg, users)}} for seed, ndcg in enumerate(by_seed)})


def test_intervals_from_groups_of_users_cover_the_true_gain():
    random, covered = np.random.default_rng(0), []
    for _ in range(2000):
        base = 1 + random.normal(0, 0.01, 100)
        gain = runs_of(base + random.normal(0.05, 0.2, 100)).gain_over(runs_of(base))
        covered.append(gain.low < 0.05 < gain.high)
    assert 0.93 < np.mean(covered) < 0.97


def test_a_gain_uses_only_the_seeds_that_both_arms_have():
    ones = np.ones(50)
    assert runs_of(1.1 * ones).gain_over(runs_of(ones, 9 * ones)).mean == pytest.approx(0.1)
    assert runs_of(ones).gain_over(Runs({})) is None


@without_recipe()
def test_its_arms_are_those_of_the_product(folders):
    contest, path = contest_on(folders, "movietweetings"), folders.data / "logs" / "movietweetings.csv"
    options = {"target": "rating >= 8", "split": "random", "model": "mf"}
    plain = ruleagent.train(path, **options).summary["test"]["plain"]
    assert contest.result("plain")["ndcg@20"] == pytest.approx(plain["ndcg@20"], abs=1e-6)
    found, rules = ruleagent.discover(path, **options), contest.result("rules")
    assert len(rules["rules"]) == len(found.summary["rules"]) > 0
    assert rules["settings"].items() <= found.summary["arms"]["cleaned"].items()


def test_another_test_file_changes_no_choice(folders):
    def results(work):
        contest = contest_on(folders, "beauty-small", work)
        return [contest.result(arm) for arm in ("plain", "tce", "published", "rules", "confirmed")]

    before, test = results("first"), folders.data / "paper" / "beauty-small" / "test.txt"
    test.write_text("".join(test.read_text().splitlines(keepends=True)[::2]))
    for one, other in zip(before, results("second"), strict=True):
        assert (one["settings"], one.get("rules")) == (other["settings"], other.get("rules"))
        assert one["ndcg@20"] != other["ndcg@20"]


def test_the_oracle_drops_exactly_the_added_pairs(folders):
    contest = contest_on(folders, "movietweetings 20% uniform")
    _, weights = contest.cleaning("oracle").weights
    assert (weights.sum(), len(weights)) == (contest.case.real_rows, len(contest.case.log))
    assert contest.result("oracle")["ndcg@20"] > contest.result("plain")["ndcg@20"]


def test_a_second_run_does_only_what_is_missing(folders, monkeypatch):
    run(Job("table2", Cell("movietweetings", "mf", ("plain",), 1), 0), folders)
    asked, result = [], Contest.result
    monkeypatch.setattr(Contest, "result", lambda contest, arm: asked.append(arm) or result(contest, arm))
    both = Job("table2", Cell("movietweetings", "mf", ("plain", "hand"), 1), 0)
    run(both, folders)
    monkeypatch.setattr(running, "Contest", None)
    run(both, folders)
    assert asked == ["hand"]
    hand, plain = read_rows(folders.results, "table2")
    assert hand["ndcg@20"] > plain["ndcg@20"]


def test_a_missing_search_brings_its_plain_row_again(tmp_path):
    job = Job("table2", Cell("beauty-small", "gmf", ("plain", "tce", "rules"), 1), 0)
    for stored, left in (("plain", ("plain", "tce", "rules")), ("rules", ("tce",))):
        add_row(tmp_path, "table2", {"data": "beauty-small", "model": "gmf", "arm": stored, "seed": 0})
        assert job.outstanding(tmp_path).cell.arms == left


def test_each_way_of_forgetting_gives_its_own_model(folders):
    run(Job(TIMED, Cell("movietweetings", "mf", STRATEGIES, 1), 0), folders)
    rows = {row["arm"]: row for row in read_rows(folders.results, TIMED)}
    assert rows.keys() == set(STRATEGIES)
    assert len({row["ndcg@20"] for arm, row in rows.items() if "0.01" not in arm}) == 7
    assert rows["alpha 0.1"]["ndcg@20"] > rows["control"]["ndcg@20"]


def test_the_page_shows_the_stored_results(tmp_path):
    text = page.PAGE.read_text("utf-8")
    assert page.filled(text, RESULTS) == text
    plots.draw_all(*page.stored(RESULTS), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in page.PLOTS.iterdir()}


def test_the_tables_leave_out_what_has_no_result():
    assert all(len(table.splitlines()) == 2 for table in tables([], []).values())
    rows, timed = page.stored(RESULTS)
    whole = tables(rows, timed)
    fewer = tables([row for row in rows if row["arm"] != "tce"], timed)
    for name in ("beauty", "beauty-small"):
        kept = [line for line in whole[name].splitlines() if "T-CE" not in line]
        assert fewer[name].splitlines() == kept != whole[name].splitlines()
