"""A typed query as a dbt model: its SQL, and a YAML file with its sources, documentation and tests."""

import re
import secrets
from collections.abc import Iterator
from math import inf, prod
from pathlib import Path
from typing import Any

import yaml
from sqlglot import exp

from ruleagent.core.errors import InputError
from ruleagent.logs.dialects import Aliases, Sql, column, comment_safe, is_filled, literal, sql
from ruleagent.logs.formats.writing import atomic_write, check_writable
from ruleagent.logs.inference import spellings_of_missing
from ruleagent.rules.schema import DropRule, Rule, factors_of, paths
from ruleagent.scoring.sql.export import ExportedQuery, parse_table
from ruleagent.scoring.sql.source import is_field
from ruleagent.scoring.sql.typed import TypedSource

_QUOTED = r"""\s*(?:'[\w.-]+'|"[\w.-]+")\s*"""
# A call of ref() or source() with nothing but names, with or without Jinja's braces.
_CALL = re.compile(
    rf"(?:\{{\{{\s*)?((?:ref\({_QUOTED}(?:,{_QUOTED})?|source\({_QUOTED},{_QUOTED})\))(?:\s*\}}\}})?"
)
# Each with the folder that dbt takes if the project names none.
_FOLDERS = {"model-paths": "models", "seed-paths": "seeds"}
_Yaml = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    """Writes a list of values on one line, and a text of several lines as a block."""

    def represent_sequence(
        self, tag: str, sequence: Any, flow_style: bool | None = None
    ) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(own, dict) for own in sequence))

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


class DbtModel:
    """The model that weights one table. Build its query with `refer`, and then `write` it.

    If `folder` is a dbt project, the files go into its folder of models.
    """

    def __init__(self, folder: Path, table: str) -> None:
        models, seeds = _project_folders(folder)
        self._folder = models[0] if models else folder
        self._built = {file.stem for own in (*models, *seeds) for file in own.rglob("*") if _is_node(file)}
        call = _CALL.fullmatch(table.strip())
        own = re.findall(r"[\w.-]+", call[1])[-1] if call else parse_table(table).name
        self.name = f"weighted_{_plain(own)}"
        # The Jinja for each name that holds a table's place in the query, and the sources by their schema.
        self._calls, self._sources = dict[str, str](), dict[tuple[str, str], _Yaml]()

    def refer(self, name: str) -> exp.Table:
        """A stand-in for a table, as wide as the Jinja that will replace it."""
        jinja = f"{{{{ {self._call(name)} }}}}"
        stand_in = f"t{secrets.token_hex(len(jinja))}"[: len(jinja)]
        self._calls[stand_in] = jinja
        return exp.Table(this=exp.var(stand_in))

    def write(self, query: ExportedQuery, overwrite: bool, notes: list[str]) -> str:
        """Writes both files, says so in `notes`, and returns the model's SQL."""
        assert isinstance(query.log, TypedSource)
        model = _escape_jinja(query.text)
        for stand_in, jinja in self._calls.items():
            model = model.replace(stand_in, jinja)
        content: _Yaml = {"version": 2}
        content |= {"sources": list(self._sources.values())} if self._sources else {}
        content["models"] = [_properties(self.name, query.log)]
        properties = yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=inf)
        files = {self._folder / f"{self.name}.sql": model, self._folder / f"{self.name}.yml": properties}
        check_writable(self._folder)
        for file in files:
            if file.exists() and not overwrite:
                raise InputError(f"{file} already exists. Choose another --dbt, or pass --overwrite.")
        for file, text in files.items():
            with atomic_write(file) as opened:
                opened.write(text.encode())
        notes.append(f"Wrote {' and '.join(map(str, files))}. Run dbt build --select +{self.name}.")
        return model

    def _call(self, name: str) -> str:
        """The `ref` or `source` for a table. One that dbt does not know yet becomes a source of the model."""
        if call := _CALL.fullmatch(name.strip()):
            return call[1]
        if re.search(r"[{}]|^\s*(ref|source)\s*\(", name):
            raise InputError(
                f"dbt cannot read {name!r}. Write a table's name, ref('model') or source('a', 'b')."
            )
        table = parse_table(name)
        if not table.db and table.name in self._built:
            return f"ref({table.name!r})"
        place = {"database": table.catalog, "schema": table.db or "{{ target.schema }}"}
        # It is named for the model, as dbt refuses two sources of one name.
        own = f"{self.name}_{len(self._sources) + 1}" if self._sources else self.name
        new = {"name": own, **{key: value for key, value in place.items() if value}, "tables": []}
        source = self._sources.setdefault((table.catalog, table.db), new)
        if {"name": table.name} not in source["tables"]:
            source["tables"].append({"name": table.name})
        return f"source({source['name']!r}, {table.name!r})"


def _project_folders(folder: Path) -> list[list[Path]]:
    """The folders of a dbt project's models, and those of its seeds. Any other folder has none."""
    if not (file := folder / "dbt_project.yml").is_file():
        return [[], []]
    try:
        project = yaml.safe_load(file.read_bytes())
        return [[folder / name for name in project.get(key) or [usual]] for key, usual in _FOLDERS.items()]
    except (yaml.YAMLError, AttributeError, TypeError):
        raise InputError(f"Cannot read {file}. Correct it, or pass its folder of models as --dbt.") from None


def _is_node(file: Path) -> bool:
    return file.suffix in (".sql", ".py", ".csv")


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "table"


def _escape_jinja(text: str) -> str:
    """The text as a template that gives it back, so that no name or constant in a rule runs as Jinja."""
    return re.sub(r"\{(?=[{%#])", "{{ '{' }}", text)


def _properties(model: str, log: TypedSource) -> _Yaml:
    """The model's documentation and tests. The tests are of dbt's own kinds, so they need no package."""
    rules = log.needs.rules

    def one_of(values: list[str]) -> list[_Yaml]:
        arguments: _Yaml = {"values": list(dict.fromkeys(values))}
        if not all(re.fullmatch(r"[\w .-]+", value) for value in values):
            # dbt's own quotes would not escape them.
            constants = (log.dialect.write(literal(value), pretty=False) for value in arguments["values"])
            arguments = {"values": list(map(_escape_jinja, constants)), "quote": False}
        return [{"accepted_values": {"arguments": arguments}}] if values else []

    def always(name: str, condition: Sql, **more: _Yaml) -> _Yaml:
        written = f"({log.dialect.write(condition, pretty=False)})"
        arguments = {"column_name": written, "values": [True], "quote": False}
        return {"accepted_values": {"name": name, "arguments": arguments, **more}}

    every: list[Rule | DropRule] = [*rules.drop, *rules.walk()]
    labels = [f"- {comment_safe(f'{rule.id}: {rule.label}')}" for rule in every if rule.label]
    deciding = "The rule that dropped the row, or else that changed its weight the most."
    columns: list[_Yaml] = [
        {
            "name": "ra_weight",
            "description": "How much the row's pair counts in training. Null if it is no interaction.",
        },
        {
            "name": "ra_rule",
            "description": "\n".join([deciding, *labels]),
            "data_tests": one_of([rule.id for rule in every]),
        },
    ]
    if issues := one_of([rule.issue for rule in rules.drop]):
        columns.append({"name": "ra_issue", "description": "Why the row was dropped.", "data_tests": issues})
    tests = [always(f"{model}_{name}", test) for name, test in _tests_of_weights(log).items()]
    names = Aliases()
    for name, test in _tests_of_cells(log):
        tests.append(
            always(f"{model}_{names.of(name, name)}_needs_no_cleaning", test, config={"severity": "warn"})
        )
    return {
        "name": model,
        "description": "Each row of the log with its weight. To change it, edit the rules and export again.",
        # A view would compute every signal for each of its readers.
        "config": {"materialized": "table"},
        "data_tests": tests,
        "columns": columns,
    }


def _tests_of_weights(log: TypedSource) -> dict[str, Sql]:
    """What must hold of each row's weight, by name."""
    rules, weight = log.needs.rules, column("ra_weight")
    trees = ([factor for path in paths((tree,)) for factor in factors_of(path[-1])] for tree in rules.rules)
    # A little more, for rounding.
    most = min(prod(max([1, *factors]) for factors in trees), 1e300) * 1.001
    tests = {"weights_are_in_range": sql("x BETWEEN 0 AND y", x=weight, y=sql(f"{most:.4g}"))}
    if rules.keep is None and not any(map(is_field, log.roles.names)):
        usable = exp.and_(*(is_filled(column(name)) for name in log.roles.names))
        tests["interactions_have_weights"] = exp.paren(usable).eq(exp.paren(is_filled(weight)))
    return tests


def _tests_of_cells(log: TypedSource) -> Iterator[tuple[str, Sql]]:
    """For each column of the log, that it has no cell which `apply` would trim, or read as missing."""
    ids = (log.roles.user, log.roles.item)
    for name in dict.fromkeys((*ids, *log.own_columns("text"))):
        missing = spellings_of_missing(name in ids, False, log.needs.hints.named.get(name, ()))
        if not is_field(name):
            text = sql("CAST(x AS TEXT)", x=column(name))
            yield name, sql("x = TRIM(x) AND NOT y", x=text, y=log.dialect.is_in(text, missing))
    for name in log.own_columns("number"):
        if not is_field(name) and name not in ids:
            yield name, sql("ABS(CAST(x AS DOUBLE)) < 1e308", x=column(name))
