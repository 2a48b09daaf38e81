import base64
import html
import os
import re
import shlex
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import ruleagent
from helpers import ROOT, TARGET, invoke, rated_log, require
from ruleagent import InputError, Rule, RuleSet
from ruleagent.report import page as report_page
from ruleagent.report.evidence import _who_pays
from ruleagent.report.redaction import IdRemover
from ruleagent.verdict.decision import Margin

ATTACK = '<img src=x onerror="document.title=1">'
COLUMN = "</td><script>document.title=2</script>"
SECTIONS = ["verdict", "rules", "accounts", "who-pays", "history", "lowest", "run"]


@pytest.fixture(scope="module")
def marked_up():
    """A checked run whose IDs, column names, values and rules all hold markup."""
    log = rated_log(users=60).rename(columns={"rating": COLUMN})
    log = log.assign(
        user_id=ATTACK + log.user_id, kind=np.where(log[COLUMN] > 3, "$\\frac{$", "</svg><b>\x1b")
    )
    rules = (
        Rule(id="<i>", label=ATTACK, why=COLUMN, when=f"\"{COLUMN}\" <= 2 and kind != '<u>'", weight=0.1),
        Rule(id="2", label="Item i107", when="item_id = 'i107'", weight=0),
    )
    return ruleagent.check(RuleSet(keep="item_id != 'i108'", rules=rules), log, effort="light")


@pytest.fixture(scope="module")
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
    return ruleagent.check(RuleSet.from_yaml(rules), log, baseline=baseline, model="ease", target=TARGET)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(program, "Chromium is not installed, so the report was not opened in a browser")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


def opened(browser, text, path, width=1200):
    path.write_text(text, "utf-8")
    page, trouble = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.goto(path.as_uri())
    return page, trouble


def test_markup_in_a_log_stays_text_and_the_search_box_filters_rows(browser, marked_up, tmp_path):
    page, trouble = opened(browser, marked_up.report(), tmp_path / "report.html")
    assert page.title().startswith("RuleAgent")
    assert page.locator("script").count() == 1
    assert page.locator("main i, main u, img:not([src^='data:'])").count() == 0
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert COLUMN in page.locator("#lowest-rows thead").inner_text()
    rows = page.locator("#lowest-rows tbody tr:visible")
    assert rows.count() == 200
    user = rows.first.locator("td").first.inner_text()
    assert user.startswith(ATTACK)

    item = rows.first.locator("td").nth(1).inner_text()
    page.fill("#search", f"{user[-6:]} {item.upper()}")
    assert rows.count() == 1
    assert page.inner_text("#found") == "1 of 200 shown"
    page.fill("#search", ".*")
    assert rows.count() == 0
    page.fill("#search", "")
    assert rows.count() == 200
    assert trouble == []


def test_the_page_fits_a_phone(browser, marked_up, tmp_path):
    page, _ = opened(browser, marked_up.report(), tmp_path / "report.html", width=360)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_in_a_notebook_the_report_works_within_its_frame(browser, run, tmp_path):
    page, trouble = opened(
        browser, f"<meta charset=utf-8><h1>Notebook</h1>{run._repr_html_()}", tmp_path / "notebook.html"
    )
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="Lowest confidence").click()
    frame.locator("#search").fill("no such row")
    assert frame.locator("#found").inner_text() == "0 of 200 shown"
    assert (page.inner_text("h1"), trouble) == ("Notebook", [])


def test_the_report_has_its_sections_in_order_and_the_runs_own_figures(run, run_folder):
    text = (run_folder / "report.html").read_text("utf-8")
    assert re.findall(r'<section id="(.*?)"', text) == SECTIONS
    assert text == ruleagent.load(run_folder).report()
    words = html.unescape(text)
    for expected in (
        run.summary["sentence"],
        run.rules.rules[0].when or run.rules.rules[0].by,
        run.actions[3]["reason"],
    ):
        assert expected in words


def test_curves_kinds_and_every_arm_are_shown_with_the_runs_figures(curved):
    text, summary = curved.report(), curved.summary
    assert "<img src=x" not in text
    words = html.unescape(re.sub("<[^>]*>", "", text))
    for expected in (
        "rated. Interactions with low rating count less: a tenth at 2 or less",
        "By age_days: 1 at 0, 0.25 at 5",
        "factor 30",
        f"Current rules{summary['test']['current']['ndcg@20']:.4f}",
        f"where it is {Margin(**summary['interval'][summary['best_baseline']['arm']])}",
        f"The mean weight of a pair is {curved.scores.ra_weight.mean():.3g}.",
        *(str(Margin(**summary["gain_by_kind"][kind])) for kind in ("noisy", "stale", "balance")),
    ):
        assert expected in words
    assert re.findall('alt="The factor against (.*?)"', text) == ["rating", "age_days"]
    assert "<polyline" not in text


def test_only_a_rule_that_reads_losses_brings_loss_curves():
    rules = RuleSet(rules=(Rule(id="1", when="loss_mean > p90", weight=0.5),))
    assert "<polyline" in ruleagent.check(rules, rated_log(users=40), model="ease").report()


def test_without_examples_no_id_is_left_in_a_curve_a_part_of_a_text_or_a_baseline(curved):
    def found_in(text):
        return set(re.findall(r"\b77,?\d{3}\b|someone\d+", re.sub(r"base64,[^\"]*|sha256-[^']*", "", text)))

    assert {"77003", "77110", "someone001"} <= found_in(curved.report())
    assert found_in(curved.report(examples=False)) == set()


def test_a_run_of_release_1_is_shown_as_it_was_measured():
    text = ruleagent.load(ROOT / "tests" / "saved_runs" / "1" / "reported").report()
    assert re.findall(r'<section id="(.*?)"', text) == [name for name in SECTIONS if name != "accounts"]
    assert "the lowest weight wins" in text
    assert "validation pairs, not on test" in text


def test_the_reports_command_repeats_the_run(run_folder, tmp_path, monkeypatch):
    (command,) = re.findall("<pre>(.*)</pre>", (run_folder / "report.html").read_text("utf-8"))
    monkeypatch.chdir(tmp_path)
    assert invoke(*shlex.split(html.unescape(command), posix=os.name != "nt")[1:]).exit_code == 0
    assert (tmp_path / "repeated-run" / "rules.yaml").read_bytes() == (run_folder / "rules.yaml").read_bytes()


def test_without_examples_no_id_is_left_even_where_a_rule_names_one(marked_up, tmp_path):
    ids = re.compile(r'\bi\d{1,3}\b|">00\d\d')

    def found_in(text):
        return set(ids.findall(html.unescape(re.sub(r"base64,[^\"]*|sha256-[^']*", "", text))))

    assert {"i107", "i108", '">0001'} <= found_in(marked_up.report())
    marked_up.save(tmp_path / "run")
    assert (
        invoke("report", tmp_path / "run", "--no-examples", "--out", tmp_path / "shared.html").exit_code == 0
    )
    assert found_in((tmp_path / "shared.html").read_text("utf-8")) == set()


def test_small_ids_go_from_conditions_and_labels_but_other_numbers_stay():
    rules = RuleSet(keep="user!=7", rules=(Rule(id="1", when="item in [1, 2, 'x9']", weight=0),))
    remover = IdRemover(rules, {"user": "user", "item": "item"}, None)
    assert remover("1: item in [1, 2, 'x9'] and rating <= 2, bot_x9") == "1: item in … and rating <= 2, bot_…"
    assert (remover("user!=7"), remover.from_prose("Item 2 at 0.2")) == ("user != …", "Item … at 0.2")


def test_without_examples_a_chart_names_only_the_values_that_its_rule_does(marked_up):
    def charts(text):
        return "".join(base64.b64decode(each).decode() for each in re.findall(r'base64,([^"]*)', text))

    assert "frac" in charts(marked_up.report())
    assert "frac" not in charts(marked_up.report(examples=False))


def test_a_run_with_no_rules_and_no_examples_says_what_was_tried_and_what_to_try(tmp_path):
    random = np.random.default_rng(0)
    pairs = random.integers(0, 40, (700, 2))
    (tmp_path / "log.txt").write_text("".join(f"someone{user} thing{item}\n" for user, item in pairs))
    words = [
        "--no-examples",
        "--max-actions",
        6,
        "--effort",
        "light",
        "--model",
        "mf",
        "--out",
        tmp_path / "run",
    ]
    assert invoke("discover", tmp_path / "log.txt", *words).exit_code == 0
    text = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert re.findall(r'<section id="(.*?)"', text) == SECTIONS
    for expected in (
        "No rule earned its place",
        "loss_mean &gt; p95",
        "--target",
        "Guessed from its position",
    ):
        assert expected in text
    assert not re.search(r"someone\d|thing\d", text + (tmp_path / "run" / "evidence.json").read_text())


def test_lists_are_cut_until_the_page_is_within_its_size(marked_up, monkeypatch):
    limit = len(marked_up.report().encode()) // 2
    monkeypatch.setattr(report_page, "MOST_BYTES", limit)
    assert len(marked_up.report().encode()) < limit


def test_who_pays_counts_weight_by_activity():
    owners = np.repeat([0, 1, 2, 3, 4], [1, 1, 2, 2, 4])
    paying = _who_pays(owners, np.array([0, 1, 1, 1, 0.5, 0.5, 1, 1, 1, 1]))
    groups = [(group["most"], group["count"], group["removed"]) for group in paying["groups"]]
    assert (groups, paying["left_with_nothing"]) == ([(1, 2, 0.5), (2, 2, 0.25), (4, 1, 0)], 1)


def test_a_plain_training_has_no_report():
    run = ruleagent.train(rated_log(users=40), target=TARGET, effort="light")
    assert run._repr_html_() is None
    with pytest.raises(InputError, match="has no report"):
        run.report()
