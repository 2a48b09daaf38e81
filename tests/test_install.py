"""The package as a user gets it: outside the checkout, and with no extras. Run by `make test-install`."""

import re
import subprocess
import sys

import pytest

from helpers import ROOT

pytestmark = pytest.mark.install


def output_of(*words, folder):
    done = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_and_a_git_url_install_the_same_files_and_each_runs_the_demo(tmp_path):
    tools = tmp_path / "environment" / "bin"
    output_of(sys.executable, "-m", "venv", tools.parent, folder=tmp_path)

    def pip(*words):
        return output_of(tools / "pip", "--quiet", *words, folder=tmp_path)

    def installed_files():
        (package,) = tools.parent.glob("lib/*/site-packages/ruleagent")
        return {file.relative_to(package) for file in package.rglob("*.*") if "__pycache__" not in file.parts}

    def run_the_demo(out):
        output_of(tools / "ruleagent", "demo", "--out", out, folder=tmp_path)
        report = (tmp_path / out / "report.html").read_text("utf-8")
        _, found, rest = report.partition('<section id="verdict">')
        assert found
        assert re.search(r'class="([^"]* )?helped[ "]', rest.partition("</section>")[0])

    pip("wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    pip("install", "--no-compile", *tmp_path.glob("dist/*.whl"))
    run_the_demo("run")
    assert "ra_weight" in output_of(
        tools / "ruleagent", "export", "run/rules.yaml", "--dialect", "duckdb", folder=tmp_path
    )

    from_wheel = installed_files()
    pip("install", "--no-deps", "--force-reinstall", f"git+{ROOT.as_uri()}")
    assert installed_files() == from_wheel
    run_the_demo("run-from-git")
