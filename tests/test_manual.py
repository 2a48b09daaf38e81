"""The manual's examples, run in the order in which a reader meets them."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

import duckdb
import future
import numpy as np
import pandas as pd
import pytest

import ruleagent
from crowd import DAY, rows_of
from helpers import ROOT, grocery_log, invoke, rated_log
from pages import without_charts

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, languages):
    return re.findall(rf"```({languages})\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def follow(page):
    """Runs each `ruleagent` command and each block of Python. Gives the names that the Python defined."""
    names, commands = {}, 0
    for language, block in blocks(page, "sh|python"):
        if language == "python" and "spark" not in block:
            exec(block, names)
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[:1] == ["ruleagent"] and words[1] != "demo":
                result = invoke(*words[1 : words.index(">") if ">" in words else None])
                assert result.exit_code == 0, f"{line}\n{result.output}"
                if ">" in words:
                    Path(words[-1]).write_text(result.stdout, "utf-8")
                commands += 1
    assert commands
    return names


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder with small look-alikes of the files that the manual names, and short runs."""
    monkeypatch.chdir(tmp_path)
    for name in ("discover", "check", "train"):
        cheap = partial(getattr(ruleagent, name), split="random", effort="light")
        monkeypatch.setattr(ruleagent, name, cheap)
    monkeypatch.setattr("ruleagent.agent.loop.PATIENCE", 1)
    log = rated_log(users=130).sort_values("timestamp")
    log = log.assign(rating=2 * log.rating, user_id=log.user_id.astype(int))
    log.loc[log.index[log.user_id == 17][0], "item_id"] = "0114508"
    log.loc[log.index[log.user_id == 18][0], "item_id"] = "0499549"
    log.to_csv("ratings.csv", index=False)
    log[:-400].to_csv("earlier.csv", index=False)
    log[-400:].to_csv("today.csv", index=False)
    with without_charts():
        yield log


def test_the_readme(reader):
    reader.rename(columns={"rating": "Quantity"}).to_csv("online-retail.csv.gz", index=False)
    follow("README.md")
    assert Path("run/report.html").exists()


def test_the_readmes_figures_are_the_stored_results_of_the_benchmark():
    readme, results = (ROOT / "README.md").read_text("utf-8"), ROOT / "benchmarks/results"
    assert (results / "example.txt").read_text("utf-8") in readme
    rows = list(map(json.loads, (results / "future.jsonl").read_text().splitlines()))
    assert [line for line in future.gains(rows) if line not in readme] == []


def test_the_guide_to_hand_set_weights(reader, monkeypatch):
    for name in ("discover", "check"):
        monkeypatch.setattr(ruleagent, name, partial(getattr(ruleagent, name), split=None))
    events = grocery_log(users=40).drop(columns="price")
    events = events[events.timestamp < events.timestamp.min() + 56 * DAY]
    kinds = np.random.default_rng(0).choice(["view", "add_to_cart", "purchase"], len(events))
    events = events.assign(event=kinds)
    events.to_csv("events.csv", index=False)
    (_, strongest), (_, summed) = blocks("docs/guides/hand-set-weights.md", "yaml")
    Path("mine.yaml").write_text(strongest, "utf-8")
    names = follow("docs/guides/hand-set-weights.md")

    by_hand = events.event.map({"view": 1, "add_to_cart": 3, "purchase": 5})
    by_pair = by_hand.groupby([events.user_id, events.item_id])
    assert pd.read_csv("mine.csv").ra_weight.tolist() == by_pair.transform("max").tolist()
    added_up = ruleagent.apply(ruleagent.RuleSet.from_yaml(summed), events)
    assert added_up.ra_weight.tolist() == by_pair.transform("sum").tolist()
    for folder in ("run", "this-week"):
        summary = ruleagent.load(folder).summary
        assert {"current", "buy_again"} <= set(summary["test"])
        days = {
            (pd.Timestamp(week["end"]) - pd.Timestamp(week["cutoff"])).days for week in summary["windows"]
        }
        assert days == {7}
    scores = names["summary"]["test"]
    assert names["low"] < names["gain"] < names["high"]
    assert names["gain"] == pytest.approx(
        scores["cleaned"]["ndcg@20"] / scores["current"]["ndcg@20"] - 1, abs=1e-3
    )
    assert (names["weights"].nnz, names["weights"].data.mean()) == (by_pair.ngroups, pytest.approx(1))


def test_the_guide_to_cleaning(reader):
    def bot(user):
        rows = rows_of(user, [f"i{item}" for item in range(40)], gaps=[1, 2] * 20)
        return rows.rename(columns={"user": "user_id", "item": "item_id"}).assign(quantity=1)[sound.columns]

    def with_codes(rows):
        return rows.replace({"item_id": {item: str(10_000 + n) for n, item in enumerate(items)}})

    sound = reader.drop(columns="rating").assign(quantity=1)
    items = sorted(set(sound.item_id))
    returned, kept = sound[:30], sound[30:]
    dirt = {
        "duplicate": kept[:40],
        "reversal": pd.concat([returned, returned.assign(quantity=-1, timestamp=returned.timestamp + DAY)]),
        "odd_item": kept[40:90].assign(item_id="POSTAGE"),
        "speed": bot(900),
    }
    log = pd.concat([kept, *dirt.values()])
    with_codes(log).to_csv("orders.csv", index=False)
    with_codes(pd.concat([log, bot(901)])).to_csv("later.csv", index=False)
    follow("docs/guides/clean-my-log.md")

    found = pd.read_csv("audited.csv").ra_issue.value_counts().to_dict()
    assert found == {issue: len(rows) for issue, rows in dirt.items()}
    flagged = pd.read_csv("accounts.csv").query("ra_flagged")
    assert flagged[["user_id", "ra_kind"]].values.tolist() == [[900, "speed"]]
    for file in ("clean-orders.csv", "run/clean.csv"):
        assert pd.read_csv(file).timestamp.tolist() == kept.timestamp.tolist()
    by_user = pd.read_parquet("later-marked.parquet").groupby("user_id").ra_weight.max()
    assert set(map(int, by_user.index[by_user == 0])) == {900, 901}
    assert Path("signals.parquet").exists()

    ((_, staff),) = blocks("docs/guides/clean-my-log.md", "yaml")
    edited = ruleagent.RuleSet.from_yaml(Path("drop.yaml").read_text().replace("drop:\n", f"drop:\n{staff}"))
    marked = ruleagent.apply(edited, "orders.csv").to_pandas()
    assert set(map(int, marked.user_id[marked.ra_rule == "staff"])) == {1, 2}


def test_the_tutorial_and_then_the_warehouse_and_production(reader):
    assert follow("docs/first-log.md")["run"].verdict == "helped"

    follow("docs/guides/warehouse.md")
    assert_the_warehouse_has(pd.read_parquet("checked.parquet"))
    # The next day brings the first rows of a new user, and the same query runs again.
    new = reader[-5:].assign(user_id=900, timestamp=reader.timestamp.max() + 86_400)
    pd.concat([reader, new]).to_csv("ratings.csv", index=False)
    ((_, daily_job),) = blocks("docs/guides/warehouse.md", "python")
    exec(daily_job, {})
    assert_the_warehouse_has(ruleagent.apply("run/rules.yaml", "ratings.csv").to_pandas())
    reader.to_csv("ratings.csv", index=False)

    names = follow("docs/production.md")
    recommended = names["recommended"]
    assert len(recommended) == 10
    assert set(recommended) <= set(reader.item_id) - set(
        reader.item_id[(reader.user_id == 17) & (reader.rating >= 8)]
    )
    # User 17 likes the items of the third group.
    assert sum(40 <= int(item[1:]) < 60 for item in recommended) >= 5


def assert_the_warehouse_has(scored):
    def by_pair(rows):
        return dict(zip(zip(map(int, rows.user_id), rows.item_id, strict=True), rows.ra_weight, strict=True))

    with duckdb.connect("shop.duckdb") as warehouse:
        weights = warehouse.table("weights").df()
    assert len(weights) == len(scored) and weights.ra_weight.nunique() > 1
    assert by_pair(weights) == pytest.approx(by_pair(scored))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text("utf-8")) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
        ]
