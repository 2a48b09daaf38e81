"""The page in Chromium."""

import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from helpers import TARGET, rated_log, require
from pages import ATTACK, COLUMN, quick_check, report_of
from ruleagent import RuleSet

STICKING_OUT = """[...document.querySelectorAll("main *:not(svg *)")]
  .filter((element) => element.getBoundingClientRect().right > document.documentElement.clientWidth + 1)
  .map((element) => element.outerHTML.slice(0, 80))"""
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
    rules = "rules: [{id: 1, when: rating = 2, weight: 0.1}, {id: 2, when: rating = 1, weight: 0.1}]"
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

    page.fill("#search", user)
    assert set(rows.locator("td:first-child").all_inner_texts()) == {user}
    page.fill("#search", ".*")
    assert rows.count() == 0
    page.fill("#search", "")
    assert rows.count() == 200
    assert trouble == []


def test_in_a_notebook_the_report_works_within_its_frame(open_page, run):
    page, trouble = open_page(f"<meta charset=utf-8><h1>Notebook</h1>{run._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="Lowest confidence").click()
    frame.locator("#search").fill("no such row")
    assert frame.locator("#found").inner_text() == "0 of 200 shown"
    assert (page.inner_text("h1"), trouble) == ("Notebook", [])


SEARCHES = [
    ("user_id", "4", "user_id == 4"),
    ("item_id", " 4 ", "item_id == 4"),
    ("Anywhere", "4", "user_id == 4 or item_id == 4"),
    ("Anywhere", "Rule 2", "ra_rule == '2'"),
    ("Anywhere", "rule 1 NIGHT", "ra_rule == '1' and item_id % 2 == 1"),
    ("Anywhere", "1901", "item_id >= 50"),
    ("Deciding rule", "1", "ra_rule == '1'"),
    ("Title", "day 77", "item_id == 76"),
    ("timestamp", "2023-11-15", "1_700_006_400 <= timestamp < 1_700_092_800"),
]


def test_ids_and_rules_match_whole_and_a_column_can_be_chosen(open_page, numbered):
    page, _ = open_page(report_of(numbered))

    def pairs_shown():
        return [tuple(map(int, ids)) for ids in page.evaluate(IDS_SHOWN)]

    listed = numbered.scores.set_index(["user_id", "item_id"]).loc[pairs_shown()]
    for column, query, expected in SEARCHES:
        page.fill("#search", query)
        page.select_option("#column", label=column)
        matching = listed.query(expected).index.tolist()
        assert 0 < len(matching) < 200
        assert pairs_shown() == matching, (column, query)
        assert page.inner_text("#found") == f"{len(matching)} of 200 shown"


def test_after_back_the_box_and_the_rows_agree(open_page, numbered):
    page, _ = open_page(report_of(numbered))
    page.fill("#search", "no such row")
    page.goto("about:blank")
    page.go_back()
    state = (page.input_value("#search"), page.locator("#lowest-rows tbody tr:visible").count())
    assert state in (("", 200), ("no such row", 0))


def test_nothing_sticks_out_on_a_phone_or_a_desk(open_page, marked_up, curved, run, release_1):
    for shown in (marked_up, curved, run, release_1):
        page, trouble = open_page(report_of(shown))
        page.evaluate("document.querySelectorAll('details').forEach((element) => (element.open = true))")
        for width in (1280, 760, 390, 340):
            page.set_viewport_size({"width": width, "height": 800})
            assert (page.evaluate(STICKING_OUT), trouble) == ([], [])


def test_a_phone_shows_three_questions_and_each_reason_and_its_links_are_easy_to_tap(open_page, run):
    page, _ = open_page(report_of(run), width=390)
    questions = page.locator("#verdict h2")
    assert questions.all_inner_texts() == ["Did it help?", "What are the rules?", "What do I run next?"]
    assert questions.last.bounding_box()["y"] < 700
    links = page.locator(":is(a, summary):visible")
    assert (
        min(links.evaluate_all("(links) => links.map((link) => link.getBoundingClientRect().height)")) >= 44
    )
    reason = page.locator('[data-column="reason"]').first.bounding_box()
    assert 0 < reason["x"] < reason["x"] + reason["width"] < 390


def test_on_paper_no_list_scrolls_and_the_rows_are_few(open_page, run):
    page, _ = open_page(report_of(run), width=700)
    page.emulate_media(media="print")
    assert page.locator("#lowest-rows tbody tr:visible").count() == 20
    assert page.locator("#lowest .tall").evaluate("(list) => list.scrollHeight <= list.clientHeight")
    assert page.evaluate(STICKING_OUT) == []
