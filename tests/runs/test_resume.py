"""Runs that are killed, interrupted or out of disk, and the folders that releases have written."""

import html
import json
import signal
import subprocess
import sys
import time

import pytest

import ruleagent
from helpers import QUICK, ROOT, TARGET
from ruleagent import InputError, RuleSet
from ruleagent.runs.folder import locked
from ruleagent.runs.rows import Rows

SAME_FILES = ("rules.yaml", "scores.parquet", "actions.jsonl", "model/user_factors.npy")
SAVED_RUNS = ROOT / "tests" / "saved_runs"


def assert_same_run(first, second):
    for name in SAME_FILES:
        assert (first / name).read_bytes() == (second / name).read_bytes()
    assert ruleagent.load(first).summary["test"] == ruleagent.load(second).summary["test"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_process_killed_again_and_again_resumes_to_the_same_run(ratings_file, run_folder, tmp_path):
    out, work = tmp_path / "run", tmp_path / "run.partial"
    command = [sys.executable, "-m", "ruleagent", "discover", ratings_file, "--target", TARGET, "--out", out]
    command += ["--max-actions", str(QUICK["max_actions"]), "--threads", "1", "--resume"]

    def results():
        return len(list(work.glob("results/[!.]*")))

    def stopped(when, how):
        # A test runner in the background may have inherited an ignored Ctrl-C.
        process = subprocess.Popen(
            command,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while not when():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.send_signal(how)
        said = process.communicate()[1]
        assert not out.exists()
        return process.returncode, said

    for count in (1, 12):
        stopped(lambda count=count: results() >= count, signal.SIGKILL)
    later = results() + 1
    status, said = stopped(lambda: results() >= later and (work / "rules.yaml").exists(), signal.SIGINT)
    assert status == 130
    assert f"The best rules so far are in {work / 'rules.yaml'}" in said
    assert "Traceback" not in said
    assert "rating" in RuleSet.read(work / "rules.yaml").rules[0].when
    later = results() + 4
    stopped(lambda: results() >= later, signal.SIGKILL)
    subprocess.run(command, check=True, capture_output=True)
    assert_same_run(out, run_folder)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_after_a_full_disk_it_resumes_without_searching_again(
    ratings_file, run_folder, tmp_path, monkeypatch
):
    def fail(*_):
        raise OSError("No space left on device")

    out, options = tmp_path / "run", {"target": TARGET, **QUICK}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="--resume"):
        patch.setattr(Rows, "write", fail)
        ruleagent.discover(ratings_file, out=out, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["run.partial"]

    edited = tmp_path / "edited.csv"
    edited.write_text(ratings_file.read_text().replace(",5,", ",4,", 1))
    for log, changes, message in [
        (ratings_file, {}, "unfinished run. Pass --resume"),
        (ratings_file, {"resume": True, "seed": 1, "max_drop": 0.1}, "has changed: seed, max_drop"),
        (edited, {"resume": True}, "has changed: the log"),
    ]:
        with pytest.raises(InputError, match=message):
            ruleagent.discover(log, out=out, **options | changes)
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
    ruleagent.discover(ratings_file, out=out, resume=True, **options)
    assert_same_run(out, run_folder)

    monkeypatch.setattr(Rows, "from_judgement", fail)
    assert ruleagent.discover(ratings_file, out=out, resume=True, **options).verdict == "helped"
    with pytest.raises(InputError, match="finished run of another log"):
        ruleagent.discover(edited, out=out, resume=True, **options)


def test_two_runs_cannot_write_to_one_folder(run, ratings, tmp_path):
    with locked(tmp_path / "run"):
        with pytest.raises(InputError, match="Another run is writing"):
            ruleagent.train(ratings, out=tmp_path / "run", overwrite=True)
        with pytest.raises(InputError, match="Another run is writing"):
            run.save(tmp_path / "run")
    run.save(tmp_path / "run")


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
    for each in (run, ruleagent.load(tmp_path / "again")):
        assert each.verdict == expected["verdict"]
        rules = [rule.model_dump(mode="json") for rule in each.rules.walk()]
        assert [[rule[key] for key in keys] for rule in rules] == expected["rules"]
        assert [len(each.scores), len(each.clean), len(each.actions)] == expected["counts"]
        assert each.recommend("0002", 3)["item"].to_pylist() == expected["recommended"]
        assert each.explain(*expected["pair"])["ra_reason"].to_pylist() == expected["reasons"]
        if (folder / "evidence.json").exists():
            assert (rules[0]["when"] or rules[0]["by"]) in html.unescape(each.report())
