"""A report without examples holds no ID."""

import re

from helpers import invoke
from pages import charts_of, report_of, without_charts, without_images, words_of
from ruleagent.report.wording import percent


def test_without_examples_no_id_is_left_in_a_curve_a_part_of_a_text_or_a_baseline(curved):
    def found_in(text):
        return set(re.findall(r"(?<![.\d])77,?\d{3}\b|someone\d+", without_images(text) + charts_of(text)))

    assert {"77003", "77110", "someone001"} <= found_in(report_of(curved))
    assert found_in(report_of(curved, examples=False)) == set()


@without_charts()
def test_without_examples_no_id_is_left_even_where_a_rule_names_one(marked_up, tmp_path):
    ids = re.compile(r'\bi\d{1,3}\b|">00\d\d')

    def found_in(text):
        return set(ids.findall(without_images(text)))

    assert {"i77", "i108", '">0001'} <= found_in(marked_up.report())
    marked_up.save(tmp_path / "run")
    assert (
        invoke("report", tmp_path / "run", "--no-examples", "--out", tmp_path / "shared.html").exit_code == 0
    )
    assert found_in((tmp_path / "shared.html").read_text("utf-8")) == set()


def test_without_examples_a_chart_names_only_the_values_that_its_rule_does(marked_up):
    assert "frac" in charts_of(report_of(marked_up))
    assert "frac" not in charts_of(report_of(marked_up, examples=False))


def test_a_rule_that_names_an_id_keeps_its_picture_and_its_figures_without_the_id(marked_up):
    card = report_of(marked_up, examples=False).partition('id="rule-1"')[2].partition("</article>")[0]
    share = marked_up.summary["rules"][1]["share_of_rows"]
    assert "Item" not in words_of(card)
    assert "Covered" in charts_of(card) and "i77" not in charts_of(card)
    for expected in ("item_id = '…'", f"Lowers {percent(share)} of rows"):
        assert expected in words_of(card)
