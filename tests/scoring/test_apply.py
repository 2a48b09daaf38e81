import gzip
import json
from contextlib import nullcontext
from datetime import date

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import ruleagent
from helpers import in_small_pieces, invoke, rated_log
from ruleagent import DriftError, DriftWarning, InputError, RuleSet
from ruleagent.logs.formats.reading import open_log
from ruleagent.logs.inference import RESULT_COLUMNS
from ruleagent.rules.schema import Found


def rules_of(*rules, **keys):
    numbered = [{"id": str(number), "weight": 0.25} | rule for number, rule in enumerate(rules, 1)]
    return RuleSet.model_validate({"rules": numbered, **keys})


LOW = rules_of({"when": "rating <= 2", "found": {"share": 0.5}})


def test_a_runs_rules_reproduce_its_rows(run, run_folder, ratings_file, tmp_path):
    result = invoke("apply", run_folder / "rules.yaml", ratings_file, "--out", tmp_path / "out.parquet")
    assert result.exit_code == 0
    assert "Pairs before" in result.stdout
    applied = pq.read_table(tmp_path / "out.parquet")
    assert (
        applied.drop_columns("ra_confidence").to_pylist()
        == run.scores.drop_columns("ra_confidence").to_pylist()
    )
    assert ((np.array(applied["ra_confidence"]) < 0.5) == (np.array(run.scores["ra_confidence"]) < 0.5)).all()


@pytest.fixture(scope="module")
def pushed():
    log = rated_log(pushed=True)
    return log.assign(**{"my.rating": log.rating}).reset_index(names="row")


@pytest.fixture(scope="module")
def trained(pushed):
    """One run with every kind of rule that needs something from it. `only` picks some of them."""
    rules = rules_of(
        {"when": "loss_exceeds(p80) >= 3"},
        {"when": "loss_vs_user > p70", "weight": 0.6},
        {"when": "fit < p20"},
        {"by": "fit", "curve": [[0, 0.6], [1, 1]], "weight": None},
        {"when": "rating <= p50"},
        {"when": "any(rating > p75)", "weight": 0.5},
        {"when": '"my.rating" < 3', "weight": 0.5},
        format_version=2,
    )
    return ruleagent.train(pushed, rules=rules, seed=3, effort="light", split="random")


def only(run, *ids):
    return run.rules.model_copy(update={"rules": tuple(rule for rule in run.rules.rules if rule.id in ids)})


def test_rules_on_losses_and_on_fit_give_a_runs_rows(trained, pushed):
    pd.testing.assert_frame_equal(ruleagent.apply(trained.rules, pushed), trained.scores)


def test_a_run_remembers_which_dots_belong_to_a_name(trained, pushed):
    assert "my.rating" in trained.rules.columns.dotted
    with duckdb.connect() as engine:
        query = ruleagent.export(only(trained, "7"), dialect="duckdb")
        found = engine.register("events", pushed).execute(query).df().sort_values("row")
    assert found.ra_weight.tolist() == np.where(pushed.rating < 3, 0.5, 1).tolist()


def test_rules_on_losses_train_the_runs_reference_model_again_and_say_so(trained, pushed):
    notes = []
    applied = ruleagent.apply(only(trained, "1", "2"), pushed, progress=notes.append)
    assert set(applied["ra_weight"]) == {0.15, 0.25, 0.6, 1}
    assert any("mf is first trained" in note.text for note in notes if note.kind == "note")


def test_rules_on_fit_train_no_other_model(trained, pushed, tmp_path):
    rules, said = only(trained, "3", "4"), []
    applied = ruleagent.apply(rules, pushed, signals_out=tmp_path / "s.csv", progress=said.append)
    trusted = applied[applied.ra_weight > 0.5]
    assert np.allclose((trusted.ra_confidence - 0.5) / 0.5, (trusted.ra_weight - 0.6) / 0.4)
    assert "Recording loss history" not in [message.text for message in said]
    assert list(pd.read_csv(tmp_path / "s.csv")) == ["ra_user", "ra_item", "fit", "ra_evidence"]

    edited = rules.rules[0].model_copy(update={"found": Found(share=0.2, percentiles={"fit p20": 0.25})})
    frozen = ruleagent.apply(rules.model_copy(update={"rules": (edited,)}), pushed, freeze=True)
    under = (pd.read_csv(tmp_path / "s.csv").fit < 0.25).sum()
    assert (frozen.ra_rule == "3").sum() == under > 0.21 * len(pushed)


def test_omitting_the_models_rules_leaves_the_other_factors(ratings):
    on_fit = {"by": "fit * 2", "curve": [[0, 0], [1, 1]], "weight": None}
    rules, said = rules_of(on_fit, {"when": "rating > 3", "weight": 3}, {"when": "loss_mean > p5"}), []
    applied = ruleagent.apply(rules, ratings, omit_loss_rules=True, progress=said.append)
    assert applied.ra_weight.tolist() == np.where(ratings.rating > 3, 3, 1).tolist()
    assert "Left out, as they rest on a trained model: rule(s) 1, 3." in [message.text for message in said]


DAYS = pd.DataFrame({"user": "u", "item": list("abc"), "time": ["2024-01-01", "2024-01-11", "2024-01-21"]})
DECAY = rules_of({"by": "age_days", "curve": [[-10, 2], [0, 1], [40, 0]], "weight": None})


@pytest.mark.parametrize(
    ("as_of", "weights"),
    [
        (None, [0.5, 0.75, 1]),
        ("2024-01-31", [0.25, 0.5, 0.75]),
        (date(2024, 1, 31), [0.25, 0.5, 0.75]),
        (pd.Timestamp("2024-01-31 02:00+02:00"), [0.25, 0.5, 0.75]),
        ("2024-01-11", [0.75, 1, 1]),
    ],
)
def test_ages_count_from_the_given_date_and_a_later_pair_has_none(as_of, weights):
    said = []
    assert ruleagent.apply(DECAY, DAYS, as_of=as_of, progress=said.append).ra_weight.tolist() == weights
    assert any("1 row(s) are later than --as-of" in message.text for message in said) == (weights[1] == 1)


def test_as_of_on_the_command_line_is_used_refused_or_said_to_be_idle(tmp_path):
    DAYS.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "decay.yaml").write_text(DECAY.to_yaml())
    (tmp_path / "other.yaml").write_text(rules_of({"when": "user_age_days > 1"}).to_yaml())

    def apply(rules, as_of):
        out = ["--out", tmp_path / "out.csv", "--overwrite"]
        return invoke("apply", tmp_path / rules, tmp_path / "log.csv", *out, "--as-of", as_of)

    assert apply("decay.yaml", "2024-01-31").exit_code == 0
    assert pd.read_csv(tmp_path / "out.csv").ra_weight.tolist() == [0.25, 0.5, 0.75]
    assert "changes nothing" in apply("other.yaml", "2024-01-31").stderr
    for wrong in ("01/02/2024", "2024-02-30", "yesterday"):
        refused = apply("decay.yaml", wrong)
        assert (refused.exit_code, f"Cannot read --as-of '{wrong}'" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("before", "now", "drifted"),
    [(0.5, 0.55, False), (0.5, 0.7, True), (0.03, 0.04, False), (0.03, 0.09, True), (0.99, 0.93, True)],
)
def test_a_curve_drifts_by_its_mean_factor_though_it_covers_every_pair(before, now, drifted, tmp_path):
    found = {"share": 1, "mean_factor": before}
    rules = rules_of({"by": "x", "curve": [[0, 0], [1, 1]], "weight": None, "found": found})
    log = pd.DataFrame({"user": range(2000), "item": "a", "x": now})
    expectation = pytest.raises(DriftError, match=f"mean factor of {now}, against {before}")
    with expectation if drifted else nullcontext():
        ruleagent.apply(rules, log, fail_on_drift=True)


def test_progress_false_means_none(ratings):
    rules = RuleSet.from_yaml("rules: [{id: '1', when: rating < 3, weight: 0}]")
    assert ruleagent.apply(rules, ratings, progress=False).ra_weight.sum() == (ratings.rating >= 3).sum()


def test_a_frame_comes_back_as_its_own_kind(ratings):
    indexed = ratings.set_axis(ratings.index + 100)
    assert ruleagent.apply(LOW, indexed).index.equals(indexed.index)
    assert ruleagent.apply(LOW, pl.from_pandas(ratings)).columns == [*ratings.columns, *RESULT_COLUMNS]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            rules_of({"when": "loss_mean > p95"}, {"when": "ratng < 3"}),
            "no column 'ratng'. Did you mean 'rating'",
        ),
        (rules_of({"when": "share < 1"}, derive=["share = rating / most"]), "no column 'most'"),
        (rules_of({"when": "loss_mean > p95 and gap_after < 2"}), "gap_after needs a time column"),
    ],
)
def test_what_is_missing_is_named_before_any_work(rules, message, ratings, tmp_path):
    steps = []
    with pytest.raises(InputError, match=message):
        ruleagent.apply(
            rules, ratings.drop(columns="timestamp"), out=tmp_path / "o.csv", progress=steps.append
        )
    assert [step.text for step in steps] == ["Reading the log"]
    assert not list(tmp_path.iterdir())


def test_columns_that_only_the_target_used_may_be_absent(ratings):
    rules = rules_of({"when": "rating <= 2"}, target="share > 1", derive=["share = later / 2"])
    assert ruleagent.apply(rules, ratings)["ra_weight"].mean() == 0.625


def test_percentiles_are_taken_afresh_unless_frozen(ratings, trained):
    rules = rules_of({"when": "rating <= p50"}, {"when": "any(rating > p75)", "weight": 0.5})
    with pytest.raises(InputError, match="--freeze needs the value that rating p50 had"):
        ruleagent.apply(rules, ratings, freeze=True)
    found = only(trained, "5", "6")
    shifted = ratings.assign(rating=ratings.rating + 10)
    assert ruleagent.apply(rules, shifted)["ra_weight"].equals(ruleagent.apply(rules, ratings)["ra_weight"])
    with pytest.warns(DriftWarning):
        assert set(ruleagent.apply(found, shifted, freeze=True)["ra_weight"]) == {0.5}


def test_drift_warns_or_fails_and_the_file_is_written_either_way(ratings, tmp_path):
    (tmp_path / "rules.yaml").write_text(LOW.to_yaml())
    ratings.assign(rating=ratings.rating + 1).to_csv(tmp_path / "day.csv", index=False)
    words = ["apply", tmp_path / "rules.yaml", tmp_path / "day.csv", "--out"]
    warned = invoke(*words, tmp_path / "a.csv")
    assert (warned.exit_code, "has drifted" in warned.stderr, "50.0%" in warned.stdout) == (0, True, True)
    failed = invoke(*words, tmp_path / "b.csv", "--fail-on-drift", "--json")
    assert (failed.exit_code, json.loads(failed.stdout)["drifted"]) == (1, True)
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    with pytest.raises(InputError, match="rule 1 has none"):
        ruleagent.apply(rules_of({"when": "rating <= 2"}), ratings, fail_on_drift=True)


def test_a_shift_that_a_tiny_log_shows_by_chance_is_no_drift(ratings):
    ruleagent.apply(LOW, ratings[ratings.rating > 2][:4], fail_on_drift=True)
    with pytest.raises(DriftError, match=r"covers 0\.0% of the pairs, against 50\.0%"):
        ruleagent.apply(LOW, ratings[ratings.rating > 2][:40], fail_on_drift=True)


def test_history_neither_hides_todays_drift_nor_fakes_it_for_rules_on_age(ratings):
    ordered = ratings.sort_values("timestamp")
    past, today = ordered[:-300], ordered[-300:]
    old = rules_of({"when": "age_days > p50", "found": {"share": 0.5}})
    assert set(ruleagent.apply(old, today, history=past, fail_on_drift=True)["ra_weight"]) == {1}
    with pytest.raises(DriftError):
        ruleagent.apply(LOW, today.assign(rating=5), history=past, fail_on_drift=True)


def test_the_rule_file_remembers_how_its_log_was_read(tmp_path):
    (tmp_path / "day.csv").write_text("a,b,c,d,seen\nu,x,1,2,01/02/2024\nu,y,1,2,02/02/2024\n")
    columns = {"user": "a", "item": "b", "time": "seen", "date_order": "dmy"}
    rules = rules_of({"when": "gap_before = 86400"}, columns=columns)
    assert ruleagent.apply(rules, tmp_path / "day.csv")["ra_weight"].to_pylist() == [1, 0.25]
    other = pd.DataFrame({"user": ["u"] * 2, "item": ["x", "y"], "time": [1_700_000_000, 1_700_086_400]})
    assert ruleagent.apply(rules, other)["ra_weight"].tolist() == [1, 0.25]


def test_a_day_whose_codes_all_look_like_numbers_is_still_tested_against_words(tmp_path):
    (tmp_path / "day.csv").write_text("user,item,code,empty\nu,x,12,\nu,y,13,\n")
    rules = rules_of({"when": "code in ['POST', '12']"}, {"when": "sum(empty) > 1 or empty is not null"})
    assert ruleagent.apply(rules, tmp_path / "day.csv")["ra_rule"].to_pylist() == ["1", None]


def messy(ratings):
    """Early rows hide that `code` is text and `price` has decimals. Some rows cannot be used."""
    log = ratings[:1500].assign(code="12", price="3", note="plain")
    log.loc[1400, ["code", "price"]] = ["POST", "3.5"]
    log.loc[::2, "note"] = 'two\nlines, "quoted"'
    log.loc[3, "note"] = "INCHES"
    log.loc[[5, 1234], "user_id"] = None
    return log


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "jsonl", "parquet", "parts"])
def test_a_log_that_is_read_in_pieces_gives_what_it_gives_whole(kind, ratings, tmp_path, monkeypatch):
    log, path = messy(ratings), tmp_path / f"log.{kind}"
    if kind == "parts":
        for day in range(3):
            (path / f"day={day}").mkdir(parents=True)
            log[day * 500 : day * 500 + 500].to_parquet(path / f"day={day}" / "0.parquet")
    elif kind == "parquet":
        log.to_parquet(path)
    elif kind == "jsonl":
        log.to_json(path, orient="records", lines=True)
    else:
        text = f"Export\n\n{log.to_csv(index=False)}too,few\n".replace("INCHES", '7" frame').encode()
        path.write_bytes(gzip.compress(text) if kind == "csv.gz" else text)
    rules = rules_of({"when": "code != '12'"}, {"when": "gap_after > p60 and price < 4"}, keep="rating != 2")
    whole = ruleagent.apply(rules, path)
    in_small_pieces(monkeypatch, 300)
    assert len(list(open_log(path)())) > 2
    summary = ruleagent.apply(rules, path, out=tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").equals(whole)
    assert summary["skipped_rows"] == whole["ra_weight"].null_count > 300
    assert summary["skipped_by_cause"]["no user"] == 2
    assert set(whole["ra_rule"].to_pylist()) == {"1", "2", None}


def test_text_goes_out_as_it_came_in(tmp_path):
    (tmp_path / "log.csv").write_text('user,item,rating,note\n007,x,1.50,"a,""b"""\n,y,4,\n')
    ruleagent.apply(rules_of({"when": "rating < 2"}), tmp_path / "log.csv", out=tmp_path / "new" / "out.csv")
    assert (tmp_path / "new" / "out.csv").read_text().splitlines() == [
        "user,item,rating,note,ra_confidence,ra_weight,ra_rule,ra_reason,ra_issue",
        '007,x,1.50,"a,""b""",0.245,0.25,1,Rule 1: rating is 1.5 (under 2),',
        ",y,4,,,,,Skipped: no user (line 3),",
    ]


def test_nothing_is_written_over_unasked_and_an_input_never(ratings_file, tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("mine")
    for options, message in [
        ({"out": out}, "already exists"),
        ({"out": ratings_file, "overwrite": True}, "would lose an input"),
        ({"out": tmp_path / "out.xlsx"}, "Cannot tell the format"),
        ({"signals_out": tmp_path / "s.parquet"}, "No rule reads loss history"),
    ]:
        with pytest.raises(InputError, match=message):
            ruleagent.apply(LOW, ratings_file, **options)
    assert out.read_text() == "mine"
    assert ruleagent.apply(LOW, ratings_file, out=out, overwrite=True)["down_weighted_rows"] == 2160


def test_export_prints_only_the_query_on_stdout(tmp_path):
    (tmp_path / "rules.yaml").write_text(LOW.to_yaml())
    result = invoke("export", tmp_path / "rules.yaml", "--dialect", "postgres", "--table", "shop.clicks")
    assert result.stdout == ruleagent.export(LOW, dialect="postgres", table="shop.clicks")
    assert 'FROM "shop"."clicks"' in result.stdout
    assert "takes user = user_id, item = item_id, time = none" in result.stderr
    wrong = invoke("export", tmp_path / "rules.yaml", "--dialect", "postgress")
    assert (wrong.exit_code, "Did you mean 'postgres'" in wrong.stderr) == (2, True)


def test_later_pieces_settle_the_order_of_dates_and_may_bring_a_field(tmp_path, monkeypatch):
    in_small_pieces(monkeypatch, 100)
    rows = [
        {"user": f"u{n % 9}", "item": f"i{n}", "date": f"{n // 100 + 1:02d}/01/2020"} for n in range(2000)
    ]
    rows[-1]["late"] = 1
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    scored = ruleagent.apply(
        rules_of({"when": "late = 1"}, {"when": "age_days = 19"}), tmp_path / "log.jsonl"
    )
    assert scored["ra_rule"].to_pylist() == ["2"] * 100 + [None] * 1899 + ["1"]
    with pytest.raises(InputError, match="no column 'never'"):
        ruleagent.apply(rules_of({"when": "never = 1"}), tmp_path / "log.jsonl")


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_file_that_apply_wrote_reads_as_its_log_did(ending, tmp_path):
    (tmp_path / "log.txt").write_text("u1,2020-01-01,a\nNA,2020-01-02,a\nu1,2020-01-03,b\n")
    rules, out = rules_of({"when": "gap_before > 0"}), tmp_path / f"out.{ending}"
    ruleagent.apply(rules, tmp_path / "log.txt", out=out)
    assert ruleagent.apply(rules, out)["ra_weight"].to_pylist() == [1, None, 0.25]


def test_ids_that_were_written_as_floats_match_a_rule_and_are_named_beside_a_history(tmp_path):
    (tmp_path / "past.csv").write_text("user,item\n1.0,a\n,b\n")
    assert ruleagent.apply(rules_of({"when": "user = 1"}), tmp_path / "past.csv")["ra_rule"][0].as_py() == "1"
    notes, today = [], pd.DataFrame({"user": [1], "item": ["a"]})
    ruleagent.apply(RuleSet(), today, history=tmp_path / "past.csv", progress=notes.append)
    assert [note.text[:27] for note in notes if note.kind == "note"] == ["The history shares no user "]
