"""The manual's examples, run in the order in which a reader meets them."""

import re
import shlex
from pathlib import Path

import pytest

from helpers import ROOT, invoke, rated_log

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def follow(page):
    """Runs each `ruleagent` command and each block of Python. Gives the names that the Python defined."""
    names, commands = {}, 0
    for language, block in re.findall(
        r"```(sh|python)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL
    ):
        if language == "python" and "spark" not in block:
            exec(block, names)
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[:1] == ["ruleagent"] and words[1] != "demo":
                result = invoke(*words[1 : words.index(">") if ">" in words else None])
                assert result.exit_code == 0, f"{line}\n{result.output}"
                commands += 1
    assert commands
    return names


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A folder with small look-alikes of the files that the manual names, and a short search."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ruleagent.training.effort.MOST_PAIRS_FOR_FULL", 0)
    monkeypatch.setattr("ruleagent.agent.loop.PATIENCE", 2)
    log = rated_log(users=130).sort_values("timestamp")
    log.to_csv("ml-latest-small.csv", index=False)
    log = log.assign(rating=2 * log.rating, user_id=log.user_id.astype(int))
    log.loc[log.index[log.user_id == 17][0], "item_id"] = "0114508"
    log.loc[log.index[log.user_id == 18][0], "item_id"] = "0499549"
    log.to_csv("ratings.csv", index=False)
    log[:-400].to_csv("earlier.csv", index=False)
    log[-400:].to_csv("today.csv", index=False)
    return log


def test_the_readme(reader):
    follow("README.md")
    assert Path("run/report.html").exists()


def test_the_page_on_accounts(reader):
    follow("docs/accounts.md")
    assert "ring_suspicion(rating)" in Path("without-bots/rules.yaml").read_text("utf-8")


def test_the_tutorial_and_then_production(reader):
    assert follow("docs/first-log.md")["run"].verdict == "helped"
    names = follow("docs/production.md")
    recommended = names["recommended"]
    assert len(recommended) == 10
    assert set(recommended) <= set(reader.item_id) - set(
        reader.item_id[(reader.user_id == 17) & (reader.rating >= 8)]
    )
    # User 17 likes the items of the third group.
    assert sum(40 <= int(item[1:]) < 60 for item in recommended) >= 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text("utf-8")) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]
