"""Making runs and reports cheaply, and reading a report as its reader would."""

import base64
import html
import re
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import ruleagent
from helpers import ROOT
from ruleagent.report import charts
from ruleagent.runs.steps.search import SearchContext

RELEASE_1 = ROOT / "tests" / "saved_runs" / "1" / "reported"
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

    with (
        patch.multiple(charts, mean_weight_chart=blank, search_chart=blank),
        patch.multiple(charts, numeric_chart=blank, category_chart=blank),
    ):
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


def charts_of(page):
    return "".join(base64.b64decode(image).decode() for image in re.findall(r'base64,([^"]*)', page))


def without_images(page):
    return html.unescape(re.sub(r"base64,[^\"]*|sha256-[^']*", "", page))
