"""The page in Chromium."""

import shutil

import numpy as np
import pandas as pd
import pytest
from planting import Planter, Ring
from playwright.sync_api import sync_playwright

import ruleagent
from browser import layout_faults
from crowd import crowd
from helpers import TARGET, rated_log, require
from pages import (
    ATTACK,
    COLUMN,
    SAVED_RUNS,
    quick_check,
    report_of,
    with_margins,
    without_charts,
    without_recipe,
    words_of,
)
from ruleagent import RuleSet
from scripted_model import trying

IDS_SHOWN = """[...document.querySelectorAll("#lowest-rows tbody tr")]
  .filter((row) => row.checkVisibility())
  .map((row) => [0, 1].map((n) => row.querySelector(`[data-column="${n}"]`).textContent))"""


@pytest.fixture(scope="module")
def numbered():
    """Users and items share small numbers, which also stand in ratings, titles and reasons."""
    log = rated_log(users=45)
    log = log.assign(user_id=log.user_id.astype(int), item_id=log.item_id.str[1:].astype(int))
    titles = [
        f"{'Night' if item % 2 else 'Day'} Train {item + 1} ({1900 + item // 50})" for item in range(100)
    ]
    rules = """
    rules:
      - {id: 1, when: rating = 2, weight: 0.1}
      - {id: 6, when: rating = 1, children: [{id: "6.1", when: rating < 2, weight: 0.1}]}
    """
    items = pd.DataFrame({"item_id": range(100), "title": titles})
    return quick_check(RuleSet.from_yaml(rules), log, items=items, target=TARGET)


@pytest.fixture(scope="module")
def tab():
    """One page for all the tests, as each new one starts a renderer."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(program, "Chromium is not installed, so the report was not opened in a browser")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags).new_page(offline=True)


@pytest.fixture
def open_page(tab, tmp_path):
    """A function that shows some HTML, and returns the page and a list of errors and outside requests."""
    path, trouble = tmp_path / "report.html", []
    listeners = {
        "request": lambda request: request.url == path.as_uri() or trouble.append(request.url),
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error),
    }

    def show(text, width=1200):
        path.write_text(text, "utf-8")
        tab.emulate_media(media="screen")
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(path.as_uri())
        return tab, trouble

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)


def test_markup_in_a_log_stays_text_and_can_be_searched_for(open_page, marked_up):
    page, trouble = open_page(report_of(marked_up))
    assert page.title().startswith("RuleAgent")
    assert page.locator("script").count() == 1
    assert page.locator("main i, main u, img:not([src^='data:'])").count() == 0
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert COLUMN in page.locator("#lowest-rows tbody tr").first.inner_text()
    rows = page.locator("#lowest-rows tbody tr:visible")
    assert rows.count() == 200
    user = rows.first.locator("td").first.inner_text()
    assert user.startswith(ATTACK)

    page.fill("#lowest input", user)
    assert set(rows.locator("td:first-child").all_inner_texts()) == {user}
    page.fill("#lowest input", ".*")
    assert rows.count() == 0
    page.fill("#lowest input", "")
    assert rows.count() == 200
    assert trouble == []


def test_in_a_notebook_the_report_works_within_its_frame(open_page, run):
    page, trouble = open_page(f"<meta charset=utf-8><h1>Notebook</h1>{run._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="Least trusted rows").click()
    frame.locator("#lowest input").fill("no such row")
    assert frame.locator("#lowest [role=status]").inner_text() == "0 of 200 shown"
    assert (page.inner_text("h1"), trouble) == ("Notebook", [])


SEARCHES = {
    "4": "user_id == 4",
    " 4.0 ": "user_id == 4",
    "user_id 4": "user_id == 4",
    "User: 4": "user_id == 4",
    "item_id 4": "item_id == 4",
    "item 4": "item_id == 4",
    "76": "item_id == 76",
    "Rule 6": "ra_rule == '6.1'",
    "rule 6.1": "ra_rule == '6.1'",
    "rule 1 NIGHT": "ra_rule == '1' and item_id % 2 == 1",
    "user 4 rating 1": "user_id == 4 and rating == 1",
    "1901": "item_id >= 50",
    "day title 77": "item_id == 76",
    "2023-11-15": "1_700_006_400 <= timestamp < 1_700_092_800",
}


@without_charts()
def test_a_bare_id_is_a_users_a_column_can_be_named_and_a_rule_finds_its_children(open_page, numbered):
    page, _ = open_page(report_of(numbered))

    def pairs_shown():
        return [tuple(map(int, ids)) for ids in page.evaluate(IDS_SHOWN)]

    listed = numbered.scores.set_index(["user_id", "item_id"]).loc[pairs_shown()]
    for query, expected in SEARCHES.items():
        page.fill("#lowest input", query)
        matching = listed.query(expected).index.tolist()
        assert 0 < len(matching) < 200, query
        assert pairs_shown() == matching, query
        assert page.inner_text("#lowest [role=status]").startswith(f"{len(matching)} of 200 shown")
    page.fill("#lowest input", "4")
    assert page.inner_text("#lowest [role=status]").endswith('for user_id 4. For the item, type "item 4"')


def test_after_back_the_box_and_the_rows_agree(open_page, numbered):
    page, _ = open_page(report_of(numbered))
    page.fill("#lowest input", "no such row")
    page.goto("about:blank")
    page.go_back()
    state = (page.input_value("#lowest input"), page.locator("#lowest-rows tbody tr:visible").count())
    assert state in (("", 200), ("no such row", 0))


def test_nothing_sticks_out_or_overlaps_on_a_phone_or_a_desk(open_page, marked_up, curved, run, release_1):
    for shown in (marked_up, curved, run, release_1):
        assert_sound(*open_page(report_of(shown)), widths=(1280, 760, 390, 340))


def assert_sound(page, trouble, widths=(1280, 390)):
    for width in widths:
        page.set_viewport_size({"width": width, "height": 800})
        assert (layout_faults(page), trouble) == ([], [])


def test_the_check_of_the_layout_sees_an_overlap_and_an_overflow(open_page):
    page, _ = open_page('<main><p>one</p><p style="margin-top: -30px; width: 3000px">two</p></main>')
    assert [fault.partition(":")[0] for fault in layout_faults(page)] == ["sticks out", "overlap"]


@without_charts()
@pytest.mark.parametrize(
    ("folder", "verdict", "scores", "headline", "tone"),
    [
        ("2/checked", "hurt", {"plain": 1.3}, "The weights made the recommendations worse.", "bad"),
        ("3/checked", "inconclusive", {"plain": 0.98}, "The weights made no clear difference.", "mixed"),
    ],
)
def test_weights_that_did_not_help_are_not_to_be_used(open_page, folder, verdict, scores, headline, tone):
    page, trouble = open_page(with_margins(ruleagent.load(SAVED_RUNS / folder), verdict, **scores).report())
    assert page.inner_text(f".{tone} .headline") == headline
    assert "Keep training as you do now" in page.inner_text(".next")
    assert_sound(page, trouble)


@without_recipe()
def test_a_search_that_tried_nothing_says_so_and_draws_nothing(open_page):
    pairs = np.random.default_rng(0).integers(0, 40, (700, 2))
    run = ruleagent.discover(pd.DataFrame(pairs, columns=["user", "item"]), max_actions=1, effort="light")
    page, trouble = open_page(run.report())
    assert page.inner_text(".neutral .headline").startswith("No rule improved the recommendations")
    assert "The search found no change worth trying. That does not show" in page.inner_text("#rules")
    assert "proposed 0 changes in 1 action." in page.inner_text("#history")
    assert page.locator("img, .chart").count() == 0
    assert_sound(page, trouble)


@without_recipe()
@without_charts()
def test_a_language_models_run_says_what_it_proposed_and_its_words_stay_text(open_page, server, tmp_path):
    idea = {"when": "rating = 5", "label": ATTACK}
    server.script["tools"] = trying([idea])
    options = {"llm": "<b>tiny", "base_url": server.url, "llm_cache": tmp_path, "target": TARGET}
    found = ruleagent.discover(rated_log(users=60), effort="light", **options)
    page, usage = found.report(), found.summary["llm"]
    assert "<b>tiny" not in page and "<img src=x" not in page
    assert "The language model <b>tiny then proposed 1" in words_of(page, "history")
    assert "rating = 5" in words_of(page, "history")
    assert f"{usage['calls']} calls, {usage['prompt_tokens']:,} tokens in" in words_of(page, "run")
    assert_sound(*open_page(page))


@without_charts()
def test_a_ring_duplicates_and_skipped_rows_are_shown_and_can_be_searched(open_page):
    planter = Planter(crowd(200, seed=100), 100)
    planter.ring("ring", Ring(12, burst=True))
    members, honest = sorted(planter.kinds), planter.log[~planter.log.user.isin(planter.kinds)]
    log = pd.concat([planter.log, honest[:20], honest[:7].assign(user=None)])
    rules = RuleSet.from_yaml("rules: [{id: 1, when: rating = 1, weight: 0.5}]")
    page, trouble = open_page(quick_check(rules, log, split="random").report())
    faults = " ".join(page.inner_text(".faults").split())
    assert "7 rows Unusable: no user (skipped)" in faults and "Accounts that act in a ring (kept)" in faults
    assert "No user. The first is at row" in page.inner_text(".findings")

    accounts = page.locator("#accounts tbody tr:visible")
    for query in (members[-1], f"account {members[-1]}", "ring"):
        page.fill("#accounts input", query)
        assert accounts.count() == 1 and "12 accounts" in accounts.inner_text()
    page.fill("#accounts input", f"account {members[-1]}0")
    assert accounts.count() == 0

    page.fill("#named-rows input", "duplicate")
    assert page.locator("#named-rows tbody tr:visible").count() == 20
    page.fill("#named-rows input", members[0])
    assert set(page.locator("#named-rows td:first-child:visible").all_inner_texts()) == {members[0]}
    assert_sound(page, trouble)


def test_a_phone_shows_the_verdict_first_and_each_reason_and_its_links_are_easy_to_tap(open_page, run):
    page, _ = open_page(report_of(run), width=390)
    assert page.locator(".limits h2").bounding_box()["y"] < 700
    links = page.locator(":is(a, summary):visible")
    assert (
        min(links.evaluate_all("(links) => links.map((link) => link.getBoundingClientRect().height)")) >= 44
    )
    reason = page.locator('#lowest [data-column="reason"]').first.bounding_box()
    assert 0 < reason["x"] < reason["x"] + reason["width"] < 390


def test_on_paper_no_list_scrolls_and_the_rows_are_few(open_page, run):
    page, _ = open_page(report_of(run), width=700)
    page.emulate_media(media="print")
    assert page.locator("#lowest-rows tbody tr:visible").count() == 20
    assert page.locator("#lowest .tall").evaluate("(list) => list.scrollHeight <= list.clientHeight")
    assert layout_faults(page) == []
