"""What each release promised. It wrote its files under `releases/` itself, so never rewrite them."""

import shutil
from pathlib import Path

import pytest

import ruleagent
from helpers import TARGET
from ruleagent.cli.main import app
from surface import surface

RELEASES = Path(__file__).parent / "releases"


def lost():
    pinned = {line for path in RELEASES.glob("*/surface.txt") for line in path.read_text().splitlines()}
    today = set(surface())
    return {line for line in pinned - today if not any(needs_no_more(each, line) for each in today)}


def needs_no_more(line, pinned):
    """What was required may become optional."""
    (name, found, needs), (then, _, needed) = (each.partition(" needs only:") for each in (line, pinned))
    return bool(found) and name == then and needed.startswith(needs)


def test_every_name_argument_command_and_flag_of_a_release_is_still_there():
    assert lost() == set()


def test_a_lost_name_attribute_argument_or_command_is_noticed(monkeypatch):
    monkeypatch.setattr(ruleagent, "__all__", [name for name in ruleagent.__all__ if name != "Shop"])
    monkeypatch.delattr(ruleagent.Run, "clean")
    monkeypatch.setattr(ruleagent.Run, "recommend", lambda self, user, count=10: None)
    monkeypatch.setattr(ruleagent.Run, "save", lambda self, path, *, overwrite: None)
    monkeypatch.setattr(app, "registered_commands", [])
    assert "Run.save() needs only: path" in lost()
    assert lost() >= {"Shop", "Run.clean", "Run.recommend(k=)", "$ ruleagent discover --target <str>"}


def test_the_import_paths_in_release_1s_docs_still_work():
    from ruleagent.runtime import generator, stream

    assert stream(0, "split") == 8002339936503433115
    assert generator(0, "split").integers(10**9) == 897457282


def test_a_run_that_release_1_left_unfinished_is_refused_with_advice_and_kept(tmp_path):
    folder = shutil.copytree(RELEASES / "1" / "unfinished", tmp_path / "copy")
    before = sorted(folder.rglob("*"))
    request = {"target": TARGET, "max_actions": 6, "effort": "light", "out": folder / "run"}
    with pytest.raises(ruleagent.InputError, match=r"has changed: the release.*start again"):
        ruleagent.discover(folder / "log.csv", **request, resume=True)
    assert set(before) <= set(folder.rglob("*"))
    assert ruleagent.discover(folder / "log.csv", **request, overwrite=True).summary["search"]["actions"] == 6
