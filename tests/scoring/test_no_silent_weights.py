"""Where a weight could be wrong with no error, it is right, or something is said."""

import re
import shlex
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ruleagent
from awkward import as_a_run_judges
from helpers import ROOT, invoke
from ruleagent import InputError, Rule, RuleSet

NOW = 1_700_000_000


def rules_of(*conditions, **keys):
    rules = tuple(Rule(id=str(n), when=when, weight=0.5) for n, when in enumerate(conditions, 1))
    return RuleSet(format_version=3, rules=rules, **keys)


def applied(rules, log, **options):
    said = []
    scored = pa.table(ruleagent.apply(rules, log, progress=said.append, threads=1, **options))
    return scored["ra_weight"].to_pylist(), " ".join(note.text for note in said if note.kind == "note")


def everywhere(rules, log):
    """The weights, once a run, `apply` and the exported query are seen to agree on them."""
    weights, _ = applied(rules, log)
    assert [row[0] for row in as_a_run_judges(rules, log)] == weights
    with duckdb.connect() as engine:
        table = engine.from_arrow(log) if isinstance(log, pa.Table) else engine.read_csv(log, header=True)
        table.create("events")
        rows = engine.execute(ruleagent.export(rules, dialect="duckdb")).fetchall()
    found = {row[1]: row[-2] for row in rows}
    assert [found[item] for item in sorted(found)] == weights
    return weights


def table(**columns):
    rows = len(next(iter(columns.values())))
    return pa.table({"user_id": ["u"] * rows, "item_id": range(rows), **columns})


def test_a_rule_that_needs_history_says_so_on_one_day():
    days = pd.DataFrame({"user": "u", "item": range(240), "time": range(NOW, NOW + 240 * 3600, 3600)}).assign(
        x=1
    )
    past, today, rules = (
        days[:-24],
        days[-24:],
        rules_of("age_days > p50", "x > 0", "user_pairs > 30", "age_days > 3"),
    )
    assert "two days, but rule(s) 1, 3, 4 need the earlier ones" in applied(rules, today)[1]
    assert "rule(s) 1, 3 need" in applied(rules, today, as_of="2023-11-26")[1]
    assert "earlier ones" not in applied(rules, today, history=past)[1] + applied(rules, days)[1]


@pytest.mark.parametrize("term", ["item_age_days", "item_idle_days", "item_recent_share(1)"])
def test_the_notes_on_dates_and_short_logs_cover_an_items_recency(term):
    log, rules = table(timestamp=range(NOW, NOW + 240 * 3600, 3600)), rules_of(f"{term} > 0.5")
    notes = applied(rules, log, as_of="2023-11-20")[1]
    assert "later than --as-of" in notes and "changes nothing" not in notes
    assert "rule(s) 1 need the earlier ones" in applied(rules, log[-24:], as_of="2023-11-26")[1]


def test_a_log_that_is_shorter_than_a_recent_share_looks_back_says_so():
    log, rules = table(timestamp=range(NOW, NOW + 240 * 3600, 3600)), rules_of("item_recent_share(7) > 0.5")
    assert "item_recent_share(7), so it is about 1" in applied(rules, log[-100:])[1]
    assert "about 1" not in applied(rules, log[-100:], history=log[:-100])[1]


@pytest.mark.parametrize(("before", "drifted"), [(0.5, False), (0.9, True)])
def test_a_decay_drifts_by_its_mean_factor_and_the_command_shows_it(before, drifted, tmp_path):
    rule = Rule(id="1", by="x", half_life=2, found={"share": 1, "mean_factor": before})
    (tmp_path / "rules.yaml").write_text(RuleSet(rules=(rule,)).to_yaml())
    pd.DataFrame({"user": range(500), "item": "a", "x": 2}).to_csv(tmp_path / "log.csv", index=False)
    files = (tmp_path / "rules.yaml", tmp_path / "log.csv", "--out", tmp_path / "out.csv")
    shown = invoke("apply", *files).stdout
    assert f"{before:.3f} -> 0.500" in shown and ("drifted" in shown) == drifted


def test_a_value_that_matches_nothing_is_named_with_the_nearest():
    log = table(source=["autoplay", "search", "home"], stars=[1, 3, 5])
    notes = applied(rules_of("none(source = 'Autoplai')", "stars in [3, 6]", "source contains 'ear'"), log)[1]
    assert "No cell of source is 'Autoplai'. The nearest values are 'autoplay'" in notes
    assert "No cell of stars is 6. The nearest values are 5, 3, 1." in notes
    assert notes.count("No cell") == 2
    for flag in ("keep", "target"):
        notes = ruleagent.inspect(log, **{flag: "source != 'serch'"})["notes"]
        assert "No cell of source is 'serch'. The nearest values are 'search'" in notes[0]
    with pytest.raises(InputError, match="nearest values are 'search'"):
        ruleagent.inspect(log, keep="source = 'serch'")


def test_a_cell_that_a_rule_names_is_not_missing(tmp_path):
    (tmp_path / "log.csv").write_text("user_id,item_id,country\na,1,NA\nb,2,DE\nc,3,\nnull,4,DE\nNone,5,DE\n")
    assert everywhere(rules_of("country is null"), tmp_path / "log.csv") == [0.5, 1, 0.5, None, None]
    rules = rules_of("country = 'NA'")
    assert applied(rules, tmp_path / "log.csv")[0] == [0.5, 1, 1, None, None]
    query = ruleagent.export(rules, dialect="duckdb")
    with duckdb.connect() as engine:
        engine.read_csv(tmp_path / "log.csv").create("events")
        assert engine.sql(query).filter("ra_weight = 0.5").select("item_id").fetchall() == [(1,)]
    assert ruleagent.inspect(tmp_path / "log.csv", keep="country = 'NA'")["pairs"] == 1


@pytest.mark.parametrize(
    ("times", "weights"),
    [
        ([45352.5, 45352.5001, 45353.0], [1, 0.5, 1]),
        ([5, 45352, 45360, 90_000], [1, 1, 0.5, 1]),
        ([NOW * 1000, NOW + 10, NOW * 1000 + 99_000], [1, 0.5, 1]),
        ([*range(NOW, NOW + 3000, 100), 45352], [*[1] * 30, None]),
    ],
)
def test_the_query_reads_numbers_as_the_same_times(times, weights):
    assert everywhere(rules_of("gap_before < 30"), table(timestamp=times)) == weights


def test_the_query_reads_booleans_and_intervals_as_numbers():
    log = table(paid=[True, False, True], stay=pa.array([30, 90_000, None], pa.duration("s")))
    assert everywhere(rules_of("sum(paid) > 0", "stay > 60"), log) == [0.5, 0.5, 0.5]


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64(), pa.string()])
@pytest.mark.parametrize(
    ("test", "weights"), [("=", [1, 1, 0.5, 1]), (">=", [1, 1, 0.5, 0.5]), ("!=", [0.5, 0.5, 1, 0.5])]
)
def test_large_integers_are_compared_exactly(kind, test, weights):
    codes = pa.array([99, 2**62, 2**62 + 1, 2**62 + 2]).cast(kind)
    assert everywhere(rules_of(f"code {test} {2**62 + 1}"), table(code=codes)) == weights


def test_formulas_that_double_stay_small():
    derive = ("z0 = x + x", *(f"z{n + 1} = z{n} + z{n}" for n in range(30)))
    rules, log = rules_of(f"z30 > {2**31}", derive=derive), table(x=[1, 2])
    assert len(ruleagent.export(rules, dialect="duckdb")) < 20_000
    assert applied(rules, log)[0] == [1, 0.5]
    with pytest.raises(InputError, match="formulas in keep"):
        ruleagent.export(rules_of(keep="z30 > 1", derive=derive), dialect="duckdb")


def test_a_table_with_stale_results_fails_in_the_query():
    with (
        duckdb.connect() as engine,
        pytest.raises(duckdb.Error, match=r"Ambiguous .*ra_weight"),
    ):
        engine.register("events", table(x=[1], ra_weight=[0.1]))
        engine.sql(ruleagent.export(rules_of("x > 0"), dialect="duckdb"))


def test_every_name_in_the_table_of_signals_is_quoted():
    query = ruleagent.export(rules_of("loss_mean > 1"), dialect="snowflake")
    assert all(f'("{name}"' in query for name in ("ra_user", "ra_item", "loss_mean"))


def test_cells_that_a_spreadsheet_would_run_are_kept_with_a_warning(tmp_path):
    log = pd.DataFrame({"user": "u", "item": ["=1+1", "b"], "x": ["-3", "+4.5"]})
    for rows, warned in ((log, True), (log[1:], False)):
        notes = ruleagent.apply(RuleSet(), rows, out=tmp_path / "out.csv", overwrite=True)["notes"]
        assert any("'=1+1' exactly" in note for note in notes) == warned
        assert pd.read_csv(tmp_path / "out.csv").item.tolist() == rows.item.tolist()


RULE_FILE = "rules:\n  - id: 1.10\n    label: Café\n    when: source = 'home'\n    weight: 0.1\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-8-sig"])
def test_a_rule_file_is_read_as_people_save_it(encoding, tmp_path):
    (tmp_path / "rules.yaml").write_bytes(RULE_FILE.replace("\n", "\r\n").encode(encoding))
    (rule,) = RuleSet.read(tmp_path / "rules.yaml").rules
    assert (rule.id, rule.label) == ("1.10", "Café")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    label", "\tlabel", "line 3, .* spaces, not tabs"),
        ("'home'", "\u2018home\u2019", "line 4.* curly quotes"),
        ("source", "sorce", "no column 'sorce'. Did you mean 'source'"),
    ],
)
def test_a_slip_in_a_rule_file_is_named(old, new, message):
    with pytest.raises(InputError, match=message):
        ruleagent.apply(RuleSet.from_yaml(RULE_FILE.replace(old, new)), table(source=["home"]))


def test_the_daily_job_ages_yesterdays_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "days").mkdir()
    (tmp_path / "run").mkdir()
    decay = RuleSet(rules=(Rule(id="1", by="age_days", curve=((0, 1), (4, 0))),))
    (tmp_path / "run" / "rules.yaml").write_text(decay.to_yaml())
    (line,) = re.findall(
        r"(?m)^ruleagent (apply .*days/.*)", (ROOT / "docs" / "production.md").read_text("utf-8")
    )
    weights = []
    for day in (1, 2):
        (tmp_path / "days" / f"{day}.csv").write_text(f"user,item,time\nu,i{day},2024-03-0{day}\n")
        result = invoke(*shlex.split(line.replace("$TODAY", f"2024-03-0{day + 1}")))
        assert (result.exit_code, "earlier ones" in result.stderr) == (0, False)
        weights.append(pd.read_parquet("weights.parquet").ra_weight.tolist())
    assert weights == [[0.75], [0.5, 0.75]]


def test_the_query_skips_the_written_times_that_apply_skips():
    times = [*(f"2024-03-01 10:{minute:02d}:00 -0500" for minute in range(40)), "0000-00-00", "2024-02-30"]
    assert everywhere(rules_of("gap_before = 60"), table(timestamp=times, p=times)) == [
        1,
        *[0.5] * 39,
        None,
        None,
    ]


def test_text_that_is_no_date_is_not_compared_with_one_letter_by_letter():
    rules = rules_of("month >= '2024-04-01'")
    assert everywhere(rules, table(month=["2024-05-01", "2024-06.csv", "unknown"])) == [0.5, 0.5, 1]
    assert everywhere(rules, table(month=["Mar 2024", "Apr 2024", "2024-04", "2024-03"])) == [1, 0.5, 0.5, 1]
    assert everywhere(rules, table(month=["2023", "2025", "2025", "May 2024"])) == [1, 0.5, 0.5, 0.5]
    with pytest.raises(InputError, match="month holds no dates"):
        applied(rules, table(month=["spring"]))


def test_digits_in_text_are_ordered_only_where_they_sort_as_numbers():
    rules = rules_of("starts < '10:00'")
    assert everywhere(rules, table(starts=["09:30", "10:15", "closed"])) == [0.5, 1, 1]
    with pytest.raises(InputError, match=r"starts holds text with other numbers of digits .* '9:30'"):
        applied(rules, table(starts=["9:30", "10:15"]))


def test_a_quoted_fraction_does_not_miss_its_number_in_silence():
    rules = rules_of("price = '4.5'")
    assert everywhere(rules, table(price=["4.5", "4.50", "3"])) == [0.5, 1, 1]
    with pytest.raises(InputError, match=r"written in another way, such as '4\.50'"):
        applied(rules, table(price=["4.50", "3.00"]))


def test_a_quoted_boolean_matches_its_other_spellings():
    assert everywhere(rules_of("paid = 'true'"), table(paid=["t", "f", "Yes", "0"])) == [0.5, 1, 0.5, 1]


def test_an_accent_matches_in_both_of_unicodes_forms():
    cells = ["caf\u00e9", "cafe\u0301", "cafe"]
    assert everywhere(rules_of("place = 'caf\u00e9'"), table(place=cells)) == [0.5, 0.5, 1]


def test_a_stored_decimal_equals_the_number_in_a_rule():
    prices = [Decimal(text) for text in ("19.90", "0.35", "19.91")]
    assert everywhere(rules_of("price = 19.9 or price = 0.35"), table(price=prices)) == [0.5, 0.5, 1]


YEARS = [946_684_800, 1_420_070_400, 1_420_106_400, 1_600_000_000]


@pytest.mark.parametrize(
    ("when", "cells", "rows"),
    [
        *((f"timestamp < {year}", YEARS, [0]) for year in ("2015", "'2015'", "'Jan 2015'", "20150101")),
        ("timestamp = '2015-01-01'", YEARS, [1, 2]),
        ("timestamp <= '2015-01-01'", YEARS, [0, 1, 2]),
        ("timestamp > '2015'", YEARS, [3]),
        ("timestamp != '2015-01'", YEARS, [0, 3]),
        ("timestamp < 2015", [1999, 2015, 2016], [0]),
        ("timestamp >= '2024'", ["13/03/2024", "25/12/2023"], [0]),
        ("x = '2015-01-01'", ["2015-01-01 10:00", "soon", "later"], [0]),
        ("x >= '8'", [10, 2, 8], [0, 2]),
        ("x = true", ["t", "f"], [0]),
        ("x != true", ["yes", "N"], [1]),
        ("x = 'f'", [True, False], [1]),
        ("x = 1234", ["01234", "1234", "POST"], [1]),
        ("x contains 'Drama'", [["Drama", "War"], ["Docu Drama"]], [0]),
    ],
)
def test_unlike_types_get_their_plain_meaning(when, cells, rows):
    weights = everywhere(rules_of(when), table(**{when.split()[0]: cells}))
    assert [row for row, weight in enumerate(weights) if weight < 1] == rows


@pytest.mark.parametrize(
    ("when", "cells", "message"),
    [
        ("x < 4", pa.nulls(2, pa.float64()), "x has no value in any row"),
        ("x < '2000-01-01'", ["01-Jan-59", "20-Jan-95", "", ""], "no clear century, such as .?01-Jan-59"),
        ("x < 20150101", YEARS, "write a date in quotes"),
        ("x = true", [1, 5], "column of booleans"),
        ("timestamp < 'last week'", YEARS, "write a real date"),
    ],
)
def test_other_comparisons_are_refused_in_apply_and_in_the_query(when, cells, message):
    log = table(**{when.split()[0]: cells})
    with pytest.raises(InputError, match=message):
        applied(rules_of(when), log)
    with (
        duckdb.connect() as engine,
        pytest.raises((InputError, duckdb.Error), match=message),
    ):
        engine.register("events", log).sql(ruleagent.export(rules_of(when), dialect="duckdb")).fetchall()


def test_cells_that_are_no_dates_are_counted():
    weights, notes = applied(rules_of("x < '2000-01-01'"), table(x=["20-Jan-95", "TBA", "TBA"]))
    assert weights == [0.5, 1, 1] and "such as 'TBA', in 2 row(s)" in notes


@pytest.mark.parametrize("timed", [True, False])
def test_a_history_that_holds_the_log_counts_it_once(timed):
    whole = pd.DataFrame(
        {"user_id": "u", "item_id": list("abacc"), "timestamp": NOW + np.array([0, 1, 2, 3, 3])}
    )
    whole = whole if timed else whole.drop(columns="timestamp")
    rules, today = rules_of("count() = 2"), whole[1:]
    query = ruleagent.export(rules, dialect="duckdb", history_table="past", time_col="timestamp" * timed)
    for past in (whole, whole[:1], *[whole[:4]] * timed):
        weights, notes = applied(rules, today, history=past)
        assert weights == [1, 0.5, 0.5, 0.5] and ("count once" in notes) == (len(past) > 1)
        with duckdb.connect() as engine:
            found = engine.register("events", today).register("past", past).sql(query).df()
        assert found.sort_values("item_id").ra_weight.tolist() == [0.5, 1, 0.5, 0.5]


def test_rules_built_in_python_multiply_and_an_old_file_is_converted():
    rules = [Rule(id=str(n), when="x > 0", weight=0.5) for n in range(2)]
    assert applied(RuleSet(rules=rules), table(x=[1]))[0] == [0.25]
    assert applied(RuleSet(format_version=1, rules=rules), table(x=[1]))[0] == [0.5]


def test_a_log_that_only_grew_older_has_not_drifted_but_broken_logging_has():
    def rule(name, share, mean=None, **form):
        return Rule(id=name, found={"share": share, "mean_factor": mean}, **form)

    rules = (
        rule("age", 1, 0.9, by="age_days", half_life=5),
        rule("old", 0.01, when="age_days > 30", weight=0.5),
        rule("popular", 1, 0.95, by="item_pairs", curve=((1, 1), (50, 0.1))),
        rule("low", 0.5, when="x < 1", weight=0.5),
    )
    row = np.arange(1000)
    log = pd.DataFrame({"user": row // 2, "item": row % 20, "time": NOW + row, "x": row % 2})
    options = {"as_of": "2024-01-01", "fail_on_drift": True}
    ruleagent.apply(RuleSet(rules=rules), log, **options)
    with pytest.raises(
        ruleagent.DriftError, match=r"^Rule low [^.]*.0% of the pairs, against 50.0% where it was found.$"
    ):
        ruleagent.apply(RuleSet(rules=rules), log.assign(x=0), **options)
    fewer = rule("popular", 1, 0.2, by="item_pairs", curve=((1, 1), (50, 0.1)))
    with pytest.raises(ruleagent.DriftError, match="Rule popular"):
        ruleagent.apply(RuleSet(rules=(fewer,)), log.assign(item=row), item_col="item", fail_on_drift=True)


@pytest.mark.parametrize("other", ["age_days > 1", "user_pairs < 50"])
def test_an_age_or_a_count_in_a_rule_does_not_hide_a_broken_column(other):
    rule = Rule(id="1", when=f"x < 3 and {other}", weight=0.5, found={"share": 0.5})
    row = np.arange(1000)
    log = pd.DataFrame({"user": row // 2, "item": row % 20, "time": NOW + row, "x": 1 + 9 * (row % 2)})
    options = {"as_of": "2024-01-01", "fail_on_drift": True}
    ruleagent.apply(RuleSet(rules=(rule,)), log, **options)
    with pytest.raises(ruleagent.DriftError):
        ruleagent.apply(RuleSet(rules=(rule,)), log.assign(x=log.x * 1000), **options)


def test_reasons_stay_short_under_a_long_list_and_under_many_rules():
    listed = f"x in [{', '.join(repr(f'c{n}') for n in range(5000))}]"
    rules, log = rules_of(f"{listed} and any({listed})", *["item_id >= 1"] * 30), table(x=["c7", "c8"])
    first, second = reasons = ruleagent.apply(rules, log)["ra_reason"].to_pylist()
    assert first == (
        "Rule 1: x is 'c7' (one of 5,000 listed values) and the user has an event on the item where x is "
        "one of 5,000 listed values"
    )
    assert second.endswith("; rule 10: item id is 1 (at least 1) (x0.5); 31 rules apply in all")
    assert [row[2] for row in as_a_run_judges(rules, log)] == reasons


def test_divisions_nest_to_the_limit():
    assert everywhere(rules_of("x / (" * 30 + "x" + ")" * 30 + " > 1"), table(x=[2, 0, 1])) == [0.5, 1, 1]
