"""The package as a whole: its public names, its layers, and what each command loads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ruleagent
from helpers import ROOT

SLOW_TO_LOAD = {"numba", "scipy", "pandas", "matplotlib", "torch", "openai", "ruleagent.models"}


def test_each_public_name_gives_the_documented_thing_of_that_name():
    names = [name for name in ruleagent.__all__ if name != "__version__"]
    assert [getattr(ruleagent, name).__name__ for name in names] == names
    assert [name for name in names if not getattr(ruleagent, name).__doc__] == []
    with pytest.raises(AttributeError, match="attribute Settings"):
        _ = ruleagent.Settings


@pytest.mark.parametrize(
    ("command", "says", "needless"),
    [
        ("apply --help", "Give every row", {"numpy", "pyarrow", "duckdb"}),
        ("inspect log.csv --target rating>3", "rating>3 matches 6 pairs", {"duckdb", "sqlglot"}),
        ("apply rules.yaml log.csv --out scored.parquet", "10 rows: 0 at weight 0, 3 down-weighted", set()),
    ],
)
def test_a_quick_command_loads_only_what_it_needs(command, says, needless, tmp_path):
    (tmp_path / "log.csv").write_text(
        "user,item,rating\n" + "".join(f"u{n % 2},i{n},{n}\n" for n in range(10))
    )
    (tmp_path / "rules.yaml").write_text(
        "rules: [{id: '1', when: rating < 3 and user_pairs > 1, weight: 0.5}]"
    )
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import ruleagent.__main__"
    line = [sys.executable, "-c", code, *command.split()]
    output = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    loaded = set(output.splitlines()[-1].split())
    assert says in output
    assert "ruleagent.cli.main" in loaded
    assert loaded & (SLOW_TO_LOAD | needless) == set()


@pytest.mark.parametrize(
    ("file", "imported", "complaint"),
    [
        (
            "core/settings.py",
            "ruleagent.models.own",
            "ruleagent.core is not allowed to import ruleagent.models",
        ),
        (
            "rules/schema.py",
            "ruleagent.models.base",
            "ruleagent.rules is not allowed to import ruleagent.models",
        ),
        ("logs/formats/text.py", "ruleagent.logs.formats.reading", "No import cycles BROKEN"),
        ("stray.py", "os", "- ruleagent.stray"),
    ],
)
def test_the_linter_fails_on_a_break_of_the_layers(file, imported, complaint, tmp_path):
    package = shutil.copytree(ROOT / "src" / "ruleagent", tmp_path / "ruleagent")
    with (package / file).open("a") as source:
        source.write(f"\nimport {imported}\n")
    line = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200", "NO_COLOR": "1"}
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert complaint in done.stdout


def test_ctrl_c_during_start_up_shows_no_traceback():
    interrupt = "lambda event, said: event == 'import' and said[0] == 'pyarrow' and signal.raise_signal(2)"
    code = f"import signal, sys; signal.signal(2, signal.default_int_handler); sys.addaudithook({interrupt})"
    line = [sys.executable, "-c", f"{code}; import ruleagent.__main__", "inspect", "log.csv"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
