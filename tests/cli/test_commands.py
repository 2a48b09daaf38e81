import json
import shutil
import textwrap
from functools import partial

import pytest
from rich.text import Text

import ruleagent
from helpers import TARGET, invoke
from pages import without_charts, without_recipe

CHEAP = ("--split", "random", "--effort", "light")


def test_discover_prints_the_rules_their_shares_and_the_verdict(ratings_file, tmp_path):
    out = tmp_path / "run"
    result = invoke("discover", ratings_file, "--target", TARGET, "--out", out, "--max-actions", 4, *CHEAP)
    assert result.exit_code == 0
    assert "Lowers 50% of rows" in result.stdout
    assert result.stdout.startswith("The weights helped")
    assert "user = user_id, item = item_id, time = timestamp" in result.stderr
    names = {"rules.yaml", "scores.parquet", "clean.csv", "summary.json", "actions.jsonl", "model"}
    names |= {"report.html", "evidence.json", "accounts.parquet"}
    assert {path.name for path in out.iterdir()} == names
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["format_version"], summary["data"]["split"]["kind"]) == (3, "random")
    assert list(summary["test"]["cleaned"]) == ["recall@10", "recall@20", "ndcg@10", "ndcg@20"]


def test_train_as_json(ratings_file, tmp_path):
    result = invoke(
        "train", ratings_file, "--out", tmp_path / "run", "--target", TARGET, "--json", "--quiet", *CHEAP
    )
    assert json.loads(result.stdout) == json.loads((tmp_path / "run" / "summary.json").read_text())
    assert json.loads(result.stdout)["test"]["plain"]["recall@20"] > 0.5
    assert result.stderr == ""


def test_inspect(ratings_file):
    report = json.loads(
        invoke("inspect", ratings_file, "--json", "--target", TARGET, "--keep", "user_id != '0000'").stdout
    )
    counts = [report[key] for key in ("rows", "skipped_rows", "users", "items", "pairs")]
    assert counts == [4320, 18, 239, 100, 4302]
    assert report["columns"] == {"user": "user_id", "item": "item_id", "time": "timestamp"}
    assert report["target"]["matching_pairs"] == 2151
    assert 'Try --target "rating >= ' in invoke("inspect", ratings_file).stdout
    assert "Nearly all" in invoke("inspect", ratings_file, "--target", "rating > 0").stdout


def test_explain_and_recommend(run, run_folder, ratings):
    row = ratings[ratings.rating == 1].iloc[0]
    explained = invoke("explain", run_folder, "--user", row.user_id, "--item", row.item_id)
    assert run.explain(row.user_id, row.item_id)["ra_reason"][0].as_py() in explained.stdout
    assert run.rules.rules[0].why in explained.stdout
    recommended = json.loads(invoke("recommend", run_folder, "--user", "0002", "-k", 3, "--json").stdout)
    assert recommended == run.recommend("0002", 3).to_pylist()
    assert "Fallback" in invoke("recommend", run_folder, "--user", "2").stdout


@without_recipe()
@without_charts()
def test_demo_says_it_is_simulated_and_names_planted_kinds(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(ruleagent, "simulate_shop", partial(ruleagent.simulate_shop, users=500, items=200))
    monkeypatch.setattr(ruleagent, "discover", partial(ruleagent.discover, split="random", effort="light"))
    result = invoke("demo")
    assert "simulated-shop" in next(tmp_path.glob("*/run/report.html")).read_text("utf-8")
    assert result.exit_code == 0
    assert "simulated" in result.stdout
    assert sum(len(textwrap.wrap(line, 100)) or 1 for line in result.stdout.splitlines()) <= 44
    last = [line.split() for line in result.stdout.splitlines()[-6:]]
    assert [cells[0] for cells in last] == ["misclick", "bot", "autoplay", "duplicate", "return", "fee"]
    assert sum(cells[-1] != "-" and int(cells[-1].rstrip("%")) >= 70 for cells in last[:3]) >= 2
    assert min(int(share.rstrip("%")) for row in (1, 3, 4, 5) for share in last[row][-2:]) >= 90


def test_text_from_the_log_is_shown_as_text(tmp_path):
    (tmp_path / "log.csv").write_text("user,item,[bold]x[/bold]\x1b[2J\na,b,1\nc,d,2\n")
    assert "[bold]x[/bold]\\x1b[2J" in invoke("inspect", tmp_path / "log.csv").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("discover missing.csv --out new", "no file at missing.csv"),
        ("discover empty.csv --out new", "is empty"),
        ("discover tiny.csv --out new", "Too few rows to split"),
        ("discover log.csv --out new --user-col who", "no column 'who'"),
        ("discover log.csv --out new --target ratng>4", "Did you mean 'rating'"),
        ("discover log.csv --out new --target rating>9", "matches no pair. rating runs from 1 to 5"),
        ("discover log.csv --out new --target rating>", "Cannot read the condition"),
        ("discover log.csv --out new --test tiny.csv", "no column 'user_id' in tiny.csv"),
        ("discover log.csv --out new --threads 0", "threads"),
        ("discover log.csv --out new --review 30", "it is for a language model"),
        ("discover log.csv --out run", "--overwrite"),
        ("discover log.csv --out log.csv", "is a file"),
        ("discover run/clean.csv --out run --overwrite", "would lose the input"),
        ("train log.csv --out new --rules bad.yaml", "no column 'stars'"),
        ("train log.csv --out new --rules all.yaml", "every pair weight 0"),
        ("train log.csv --out new --rules missing.yaml", "Cannot read the rule file"),
        ("explain run --user 2 --item i1", "no user '2'"),
        ("explain run --user 0002 --item i1", "has no row with"),
        ("recommend . --user 1", "not a run folder"),
        ("recommend run --user 1 -k 0", "1 or more"),
    ],
)
def test_bad_input_exits_2_with_one_line(ratings_file, run_folder, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ratings_file, "log.csv")
    shutil.copytree(run_folder, "run")
    (tmp_path / "empty.csv").touch()
    (tmp_path / "tiny.csv").write_text("user,item\na,x\nb,y\n")
    (tmp_path / "bad.yaml").write_text("rules: [{id: a, when: stars < 2, weight: 0}]")
    (tmp_path / "all.yaml").write_text("rules: [{id: a, when: rating < 9, weight: 0}]")
    result = invoke(*command.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.splitlines()[-1].startswith("Error: ")
    assert message in result.stderr.splitlines()[-1]
    assert not (tmp_path / "new").exists()


def test_settings_come_from_toml_and_flags_win(ratings_file, tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text(
        f'target = "{TARGET}"\nsplit = "cutoff"\nseed = 3\nmax-rules = 2\nignore = "rating"\nout = "run"'
    )
    report = json.loads(invoke("inspect", ratings_file, "--config", config, "--json").stdout)
    assert (report["target"]["condition"], report["split"]["kind"]) == (TARGET, "cutoff")
    assert invoke("train", ratings_file, *CHEAP, "--config", config).exit_code == 0
    used = json.loads((tmp_path / "run" / "summary.json").read_text())["settings"]
    assert (used["split"], used["seed"], used["ignore"]) == ("random", 3, ["rating"])


@pytest.mark.parametrize(("flags", "repeats"), [((), True), (("--no-repeats",), False)])
def test_a_flag_that_is_left_out_leaves_what_the_rule_file_remembers(tmp_path, monkeypatch, flags, repeats):
    def execute(request, *_):
        raise ruleagent.InputError(f"repeats={request.settings.repeats}")

    monkeypatch.setattr("ruleagent.api.runs.execute", execute)
    (tmp_path / "rules.yaml").write_text(ruleagent.RuleSet(repeats=True).to_yaml())
    result = invoke("train", "log.csv", "--rules", tmp_path / "rules.yaml", "--out", tmp_path / "run", *flags)
    assert f"repeats={repeats}" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_ruels = 2", "unknown key 'max_ruels'. Did you mean 'max_rules'?"),
        ("seed = [1]", "gives seed the value [1]"),
        ("seed = ", "Cannot read the settings"),
        ('seed = "many"', "--seed"),
    ],
)
def test_bad_toml_is_refused(ratings_file, tmp_path, text, message):
    (tmp_path / "settings.toml").write_text(text)
    result = invoke("inspect", ratings_file, "--config", tmp_path / "settings.toml")
    assert result.exit_code == 2
    assert message in Text.from_ansi(result.stderr).plain
