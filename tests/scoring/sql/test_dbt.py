"""`export --dbt`. The tests that run dbt install it first, and are run by `make test-install`."""

import json
import os
import subprocess
import sys
import tomllib

import duckdb
import jinja2
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import yaml
from typed_cases import AWKWARD, SHOP, SIX_RULES, applied, assert_same, outcomes

import ruleagent
import sided
from awkward import ROLES
from generated import random_format_3
from helpers import ROOT, invoke
from ruleagent import InputError, Rule, RuleSet

JINJA = "{{ 1 / 0 }} {% if %} {# {{{"
JINJA_RULES = RuleSet(rules=[Rule(id=f"o'{JINJA}", label=JINJA, when=f"event != '{JINJA}'", weight=0.5)])


@pytest.fixture
def project(tmp_path):
    settings = {"name": "shop", "profile": "shop", "model-paths": ["transform"]}
    settings["flags"] = {"send_anonymous_usage_stats": False}
    output = {"type": "duckdb", "path": str(tmp_path / "shop.duckdb"), "threads": 1}
    (tmp_path / "dbt_project.yml").write_text(yaml.safe_dump(settings))
    (tmp_path / "profiles.yml").write_text(
        yaml.safe_dump({"shop": {"target": "a", "outputs": {"a": output}}})
    )
    (tmp_path / "transform").mkdir()
    return tmp_path


def export(rules, folder, **options):
    return ruleagent.export(rules, dialect="duckdb", dbt=folder, **options)


def properties(file):
    return yaml.safe_load(file.read_text("utf-8"))


def test_the_command_writes_a_model_and_replaces_it_only_if_told(tmp_path):
    (tmp_path / "rules.yaml").write_text(SIX_RULES.to_yaml(), "utf-8")
    words = ("export", tmp_path / "rules.yaml", "--dialect", "duckdb", "--dbt", tmp_path / "marts")
    result = invoke(*words)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "dbt build --select +weighted_events" in " ".join(result.stderr.split())
    model = tmp_path / "marts" / "weighted_events.sql"
    assert set(model.parent.iterdir()) == {model, model.with_suffix(".yml")}
    first = model.read_text("utf-8")
    assert len(first.splitlines()) <= 80 and max(map(len, first.splitlines())) <= 120

    model.write_text("edited")
    assert "pass --overwrite" in " ".join(invoke(*words).stderr.split())
    assert model.read_text() == "edited"
    assert invoke(*words, "--overwrite").exit_code == 0
    assert model.read_text("utf-8") == first


def test_each_table_is_a_ref_or_a_source(project):
    (project / "seeds").mkdir()
    (project / "seeds" / "users.csv").touch()
    tables = {"table": "raw.shop.Page Views", "history_table": "{{ source('old', 'views') }}"}
    model = export(sided.REMEMBERING, project, **tables, **sided.TABLES)
    for call in ("'weighted_page_views_2', 'Page Views'", "'old', 'views'", "'weighted_page_views', 'items'"):
        assert f"{{{{ source({call}) }}}}" in model
    assert "{{ ref('users') }}" in model
    assert properties(project / "transform" / "weighted_page_views.yml")["sources"] == [
        {"name": "weighted_page_views", "schema": "{{ target.schema }}", "tables": [{"name": "items"}]},
        {
            "name": "weighted_page_views_2",
            "database": "raw",
            "schema": "shop",
            "tables": [{"name": "Page Views"}],
        },
    ]
    assert "FROM {{ ref('stg_events') }}" in export(SIX_RULES, project, table="ref('stg_events')")
    assert "sources" not in properties(project / "transform" / "weighted_stg_events.yml")


@pytest.mark.parametrize("table", ["ref(events)", "{{ env_var('X') }}", "ref('a') }} {{ ref('b')"])
def test_any_other_jinja_is_no_table(project, table):
    with pytest.raises(InputError, match="dbt cannot read"):
        export(SIX_RULES, project, table=table)
    assert not any((project / "transform").iterdir())


def test_a_broken_project_file_is_named(project):
    (project / "dbt_project.yml").write_text("name: [")
    with pytest.raises(InputError, match=r"Cannot read .*dbt_project\.yml"):
        export(SIX_RULES, project)


def test_a_rules_text_never_runs_as_jinja(tmp_path):
    query = jinja2.Template(export(JINJA_RULES, tmp_path)).render(source=lambda _, table: table)
    with duckdb.connect() as engine:
        engine.register("events", pa.table({"user_id": [1, 2], "item_id": [1, 1], "event": [JINJA, "view"]}))
        rows = engine.sql(query).order("user_id").select("ra_weight, ra_rule").fetchall()
    assert rows == [(1, None), (0.5, f"o'{JINJA}")]


@pytest.fixture(scope="module")
def dbt_program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dbt")
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["dependency-groups"]["dbt"]
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    # The same DuckDB, as both open one file.
    install = ["install", "--quiet", "--no-compile", *packages, f"duckdb=={duckdb.__version__}"]
    subprocess.run([folder / "bin" / "pip", *install], check=True)
    return folder / "bin" / "dbt"


def dbt(program, project, *words):
    """Runs dbt in the project, and gives the status of each model and test by its name."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DBT_")}
    line = [program, *words, "--profiles-dir", project]
    done = subprocess.run(line, cwd=project, env=environment, capture_output=True, text=True, check=False)
    assert (project / "target" / "run_results.json").exists(), done.stdout + done.stderr
    assert "deprecat" not in done.stdout.lower(), done.stdout
    results = json.loads((project / "target" / "run_results.json").read_text("utf-8"))["results"]
    return {result["unique_id"].split(".")[2]: result["status"] for result in results}


@pytest.mark.install
def test_dbt_builds_the_models_and_their_tests_pass_until_the_rows_are_wrong(dbt_program, project):
    dropping = random_format_3(0)
    with duckdb.connect(project / "shop.duckdb") as warehouse:
        warehouse.execute("CREATE SCHEMA raw")
        for name, table in {"events": SHOP, "raw.awkward": AWKWARD, "raw.log": sided.LOG}.items():
            warehouse.register("rows", table).execute(f"CREATE TABLE {name} AS FROM rows")
    (project / "transform" / "stg_events.sql").write_text("select * from events")
    (project / "seeds").mkdir()
    sided.ITEMS.to_csv(project / "seeds" / "items.csv", index=False)
    sided.USERS.to_csv(project / "seeds" / "users.csv", index=False)
    export(SIX_RULES, project)
    export(JINJA_RULES, project, table="ref('stg_events')", time_col="timestamp")
    export(dropping, project, table="raw.awkward", **ROLES)
    export(sided.REMEMBERING, project, table="raw.log", **sided.TABLES)

    statuses = dbt(dbt_program, project, "build")
    assert set(statuses.values()) == {"success", "pass"}, statuses
    with duckdb.connect(project / "shop.duckdb") as warehouse:

        def built(name):
            return warehouse.table(f"weighted_{name}").to_arrow_table()

        assert_same(built("events"), outcomes(ruleagent.apply(SIX_RULES, SHOP)))
        assert_same(built("awkward"), applied(dropping))
        assert [weight for _, weight, _ in outcomes(built("log"))] == sided.WEIGHTS
        assert pc.unique(built("stg_events")["ra_rule"].drop_null()).to_pylist() == [f"o'{JINJA}"]
        faults = ["ra_weight = -1", "ra_weight = NULL", "ra_rule = '7'", "event = 'view '", "dwell = 'NaN'"]
        for row, fault in enumerate([*faults, "item_id = ''", "user_id = NULL"], 10):
            warehouse.execute(f'UPDATE weighted_events SET {fault} WHERE "row" = {row}')

    statuses = dbt(dbt_program, project, "test", "--select", "weighted_events")
    # The users are numbers, which cannot need cleaning.
    assert statuses.pop("weighted_events_user_id_needs_no_cleaning") == "pass"
    assert sorted(statuses.values()) == ["fail"] * 3 + ["warn"] * 3, statuses
