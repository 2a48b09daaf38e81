"""Runs that are killed, interrupted or out of disk, and the folders that releases have written."""

import html
import json
import signal
import subprocess
import sys
import time

import pytest

import ruleagent
from helpers import ROOT, TARGET, invoke, rated_log
from pages import without_charts, words_of
from ruleagent import InputError, RuleSet
from ruleagent.runs.folder import locked
from ruleagent.runs.rows import Rows

SAME_FILES = ("rules.yaml", "scores.parquet", "actions.jsonl", "model/user_factors.npy")
SAVED_RUNS = ROOT / "tests" / "saved_runs"
QUICKEST = {"model": "als", "split": "random", "max_actions": 3, "max_rules": 1, "effort": "light"}
OPTIONS = {"target": TARGET, "threads": 1, **QUICKEST}


@pytest.fixture(scope="module")
@without_charts()
def uninterrupted(tmp_path_factory):
    """A small log's file, and the folder of a run on it that nothing stopped."""
    root = tmp_path_factory.mktemp("uninterrupted")
    rated_log(users=100).to_csv(root / "log.csv", index=False)
    ruleagent.discover(root / "log.csv", out=root / "run", **OPTIONS)
    return root / "log.csv", root / "run"


def assert_same_run(first, second):
    for name in SAME_FILES:
        assert (first / name).read_bytes() == (second / name).read_bytes()
    assert ruleagent.load(first).summary["test"] == ruleagent.load(second).summary["test"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@without_charts()
def test_a_process_that_is_killed_and_then_interrupted_resumes_to_the_same_run(uninterrupted, tmp_path):
    (log, run_folder), out, work = uninterrupted, tmp_path / "run", tmp_path / "run.partial"
    arguments = ["discover", log, "--out", out, "--resume"]
    arguments += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]

    def results():
        return len(list(work.glob("results/[!.]*")))

    def stopped(when, how):
        # A test runner in the background may have inherited an ignored Ctrl-C.
        process = subprocess.Popen(
            [sys.executable, "-m", "ruleagent", *arguments],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while not when():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        process.send_signal(how)
        said = process.communicate()[1]
        assert not out.exists()
        return process.returncode, said

    stopped(lambda: results() >= 4, signal.SIGKILL)
    later = results() + 1
    status, said = stopped(lambda: results() >= later and (work / "rules.yaml").exists(), signal.SIGINT)
    assert status == 130
    assert f"The best rules so far are in {work / 'rules.yaml'}" in said
    assert "Traceback" not in said
    assert "rating" in RuleSet.read(work / "rules.yaml").rules[0].when
    assert invoke(*arguments).exit_code == 0
    assert_same_run(out, run_folder)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@without_charts()
def test_after_a_full_disk_it_resumes_without_searching_again(uninterrupted, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    (ratings_file, run_folder), out = uninterrupted, tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(OSError, match="--resume"):
        patch.setattr(Rows, "write", fail)
        ruleagent.discover(ratings_file, out=out, **OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == ["run.partial"]

    edited = tmp_path / "edited.csv"
    edited.write_text(ratings_file.read_text().replace(",5,", ",4,", 1))
    for log, changes, message in [
        (ratings_file, {}, "unfinished run. Pass --resume"),
        (ratings_file, {"resume": True, "seed": 1, "max_drop": 0.1}, "has changed: seed, max_drop"),
        (edited, {"resume": True}, "has changed: the log"),
    ]:
        with pytest.raises(InputError, match=message):
            ruleagent.discover(log, out=out, **OPTIONS | changes)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"the release\..*start again"):
        patch.setattr("ruleagent.runs.steps.execute.__version__", "99")
        ruleagent.discover(ratings_file, out=out, resume=True, **OPTIONS)
    with pytest.raises(InputError, match="would lose the input"):
        ruleagent.train(ratings_file, rules=tmp_path / "run.partial" / "rules.yaml", out=out, overwrite=True)

    for name in (
        "learning.descent._descend",
        "backtest.trials.rough_ranks",
        "models.tuning.validate",
        "backtest.arms.fit_and_score",
        "runs.steps.comparison.fit_and_score",
    ):
        monkeypatch.setattr(f"ruleagent.{name}", fail)
    ruleagent.discover(ratings_file, out=out, resume=True, **OPTIONS)
    assert_same_run(out, run_folder)

    verdict = ruleagent.load(run_folder).verdict
    monkeypatch.setattr(Rows, "from_judgement", fail)
    assert ruleagent.discover(ratings_file, out=out, resume=True, **OPTIONS).verdict == verdict
    with pytest.raises(InputError, match="finished run of another log"):
        ruleagent.discover(edited, out=out, resume=True, **OPTIONS)


@without_charts()
def test_two_runs_cannot_write_to_one_folder(run, ratings, tmp_path):
    with locked(tmp_path / "run"):
        with pytest.raises(InputError, match="Another run is writing"):
            ruleagent.train(ratings, out=tmp_path / "run", overwrite=True)
        with pytest.raises(InputError, match="Another run is writing"):
            run.save(tmp_path / "run")
    run.save(tmp_path / "run")


@without_charts()
def test_a_run_that_was_moved_aside_by_a_killed_overwrite_comes_back(run, tmp_path):
    run.save(tmp_path / ".run.writing" / "old")
    with pytest.raises(InputError, match="already holds a run"):
        run.save(tmp_path / "run")
    assert ruleagent.load(tmp_path / "run").verdict == run.verdict


def test_a_users_own_folder_is_never_taken_for_unfinished_work(ratings, tmp_path):
    (tmp_path / "run.partial").mkdir()
    (tmp_path / "run.partial" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        ruleagent.train(ratings, out=tmp_path / "run", overwrite=True)
    assert (tmp_path / "run.partial" / "notes.txt").exists()


@pytest.mark.parametrize(
    "folder", sorted(SAVED_RUNS.glob("*/*/")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_runs_of_every_format_version_open_whole(folder, tmp_path):
    """These folders were written by a release. Never rewrite them: add a new version beside them."""
    expected = json.loads(folder.with_suffix(".json").read_text())
    run = ruleagent.load(folder)
    assert run.summary["format_version"] == int(folder.parent.name)
    # Each format added two keys.
    keys = ["id", "when", "weight", "by", "curve", "half_life", "floor"][: 1 + 2 * int(folder.parent.name)]
    run.save(tmp_path / "again")
    for opened in (run, ruleagent.load(tmp_path / "again")):
        assert opened.verdict == expected["verdict"]
        rules = [rule.model_dump(mode="json") for rule in opened.rules.walk()]
        assert [[rule[key] for key in keys] for rule in rules] == expected["rules"]
        assert [rule.when for rule in opened.rules.drop] == expected.get("drop", [])
        assert [len(opened.scores), len(opened.clean), len(opened.actions)] == expected["counts"]
        assert opened.recommend("0002", 3)["item"].to_pylist() == expected["recommended"]
        assert opened.explain(*expected["pair"])["ra_reason"].to_pylist() == expected["reasons"]
    if (folder / "evidence.json").exists():
        page = (tmp_path / "again" / "report.html").read_text("utf-8")
        with without_charts():
            again, shared = opened.report(), opened.report(examples=False)
        assert (rules[0]["when"] or rules[0]["by"]) in html.unescape(page)
        assert words_of(again) == words_of(page)
        assert "This report leaves out all IDs and rows." in shared
