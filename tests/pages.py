"""Making runs and reports cheaply, and reading a report as its reader would."""

import base64
import html
import re
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from unittest.mock import patch

import ruleagent
from helpers import ROOT
from ruleagent.backtest.verdict import Margin
from ruleagent.report import charts
from ruleagent.runs.steps.search import SearchContext

SAVED_RUNS = ROOT / "tests" / "saved_runs"
RELEASE_1 = SAVED_RUNS / "1" / "reported"
ATTACK = '<img src=x onerror="document.title=1">'
COLUMN = "</td><script>document.title=2</script>"


@contextmanager
def without_recipe():
    """Runs get no recipe arm, whose tuning is most of the cost of a small check. Also a decorator."""
    with patch.object(SearchContext, "recipe", None):
        yield


@contextmanager
def without_charts():
    """Reports get empty images, as drawing them is most of their cost. Also a decorator."""

    def blank(*_):
        return ""

    with patch.multiple(charts, search_chart=blank, numeric_chart=blank, category_chart=blank):
        yield


@without_recipe()
def quick_check(rules, log, **options):
    """`check` with no recipe arm and, unless told otherwise, the quickest model and effort."""
    return ruleagent.check(rules, log, **{"model": "ease", "effort": "light", "threads": 1} | options)


@cache
def report_of(run, examples=True):
    """The run's report, rendered once for all tests."""
    return run.report(examples=examples)


def words_of(page, section=None):
    if section:
        page = page.partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def running_text(page):
    """The words that a reader sees without opening a disclosure."""
    return words_of(re.sub(r"(?s)</summary>.*?</details>|<(script|style)>.*?</\1>", " ", page))


def with_margins(run, verdict, **scores):
    """A copy of a run with another verdict, whose margins are `margins_of` these scores."""
    margins = {name: asdict(margin) for name, margin in margins_of(**scores).items()}
    return replace(run, summary=run.summary | {"verdict": verdict, "interval": margins})


def margins_of(**others):
    """The weights score 1, and each interval reaches 0.05 to either side."""
    scores = {"plain": 0.5, "shuffled": 0.5} | others
    return {name: Margin(1 - score, 0.95 - score, 1.05 - score, score) for name, score in scores.items()}


def charts_of(page):
    return "".join(base64.b64decode(image).decode() for image in re.findall(r'base64,([^"]*)', page))


def without_images(page):
    return html.unescape(re.sub(r"base64,[^\"]*|sha256-[^']*", "", page))
