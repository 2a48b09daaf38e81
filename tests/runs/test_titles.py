"""A run with an item table: what it learns from it, remembers of it, and shows of its titles."""

import json

import pandas as pd
import pytest

import ruleagent
from helpers import TARGET, invoke, rated_log
from pages import without_charts, without_recipe
from ruleagent import InputError, Rule, RuleSet
from ruleagent.agent.tools.view import private_columns
from ruleagent.core.settings import Settings
from ruleagent.runs.steps.inputs import read_inputs

LOG = rated_log(users=100)
ITEMS = pd.DataFrame(
    {
        "item_id": [f"i{number}" for number in range(100)],
        "name": [f"<i>Film\x1b {number}</i>" for number in range(100)],
        "genres": ["Horror|War" if number % 3 else "Comedy" for number in range(100)],
    }
)
TITLES = dict(zip(ITEMS.item_id, ITEMS.name, strict=True))
RULES = RuleSet(
    format_version=2,
    rules=(
        Rule(id="1", label="Bad horror", when="genres contains 'Horror' and rating < 3", weight=0.1),
        Rule(id="2", when="name contains 'm\x1b 77<'", weight=0.5),
    ),
)
OPTIONS = {"target": TARGET, "model": "ease", "effort": "light", "threads": 1}


@pytest.fixture(scope="module")
@without_recipe()
@without_charts()
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("titled")
    LOG.to_csv(root / "log.csv", index=False)
    ITEMS.to_csv(root / "items.csv", index=False)
    ruleagent.check(RULES, root / "log.csv", items=root / "items.csv", out=root / "run", **OPTIONS)
    return root / "run"


@without_charts()
def test_the_run_remembers_the_table_and_keeps_its_columns_out_of_the_rows(folder):
    run = ruleagent.load(folder)
    assert run.rules.side_tables["items"].columns == ("name", "genres")
    assert run.clean.column_names == [*LOG.columns, "ra_weight"]
    assert (
        ruleagent.apply(run.rules, LOG, items=ITEMS).ra_weight.tolist() == run.scores["ra_weight"].to_pylist()
    )
    assert "items=" in run.report()


def test_a_run_with_another_table_is_another_run(folder, tmp_path):
    log, table = folder.with_name("log.csv"), folder.with_name("items.csv")
    assert ruleagent.check(RULES, log, items=table, out=folder, resume=True, **OPTIONS).verdict
    with pytest.raises(InputError, match="finished run of another log or other settings"):
        ruleagent.check(RULES, log, items=ITEMS.assign(genres="War"), out=folder, resume=True, **OPTIONS)


def test_recommendations_have_titles_only_where_the_run_does(folder, run):
    titled = ruleagent.load(folder)
    for table in (titled.recommend("0001"), titled.recommend_all(2), titled.recommend_for_items(["i1"])):
        assert table["title"].to_pylist() == [TITLES[item] for item in table["item"].to_pylist()]
    assert "<i>Film\\x1b " in invoke("recommend", folder, "--user", "0001").stdout
    assert run.recommend("0001").column_names == ["item", "score", "fallback"]


def test_explain_with_no_item_shows_all_of_a_users_rows(folder, run_folder):
    rows = json.loads(invoke("explain", folder, "--user", "0001", "--json").stdout)
    own = LOG[LOG.user_id == "0001"]
    assert [(row["item_id"], row["title"]) for row in rows] == [(item, TITLES[item]) for item in own.item_id]
    shown = invoke("explain", folder, "--user", "0001").stdout
    assert "User 0001 has 18 row(s)" in shown
    assert shown.count("<i>Film\\x1b ") == 18
    assert shown.count("Bad horror") == 1
    assert "rule 1: genres is 'Horror|War' (contains 'Horror')" in shown
    assert "<i>Film" in invoke("explain", folder, "--user", "0001", "--item", own.item_id.iloc[0]).stdout
    assert "User 0001 has 18 row(s)" in invoke("explain", run_folder, "--user", "0001").stdout


@without_charts()
def test_the_report_shows_titles_as_text_and_a_shared_one_has_none(folder):
    run = ruleagent.load(folder)
    assert '<span class="soft">&lt;i&gt;Film' in run.report()
    assert "<i>Film" not in run.report()
    shared = run.report(examples=False)
    assert "Film" not in shared
    assert "77&lt;" not in shared


def test_titles_are_withheld_from_a_language_model_even_if_they_look_like_categories():
    items = ITEMS.assign(shelf=ITEMS.genres, kind=ITEMS.genres)
    settings = Settings(title_col="shelf")
    withheld = private_columns(read_inputs(LOG, settings, sides={"items": items}).pairs, settings)
    assert "shelf" in withheld
    assert "kind" not in withheld
