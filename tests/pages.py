"""Reading a report as its reader would."""

import base64
import html
import re

from helpers import ROOT

RELEASE_1 = ROOT / "tests" / "saved_runs" / "1" / "reported"
ATTACK = '<img src=x onerror="document.title=1">'
COLUMN = "</td><script>document.title=2</script>"


def words_of(page, section=None):
    if section:
        page = page.partition(f'<section id="{section}">')[2].partition("</section>")[0]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())


def charts_of(page):
    return "".join(base64.b64decode(each).decode() for each in re.findall(r'base64,([^"]*)', page))


def without_images(page):
    return html.unescape(re.sub(r"base64,[^\"]*|sha256-[^']*", "", page))
