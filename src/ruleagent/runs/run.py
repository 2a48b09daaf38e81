"""A finished run: rules, the scored log, a recommender and a verdict."""

import html
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ruleagent.backtest.verdict import Verdict
from ruleagent.core.errors import InputError
from ruleagent.core.settings import ApplyOptions, Settings
from ruleagent.logs.formats import frames
from ruleagent.logs.formats.cells import null_unless, plain_array
from ruleagent.logs.side_tables import TITLE, Titles
from ruleagent.rules.schema import Columns, RuleSet, check_format_version, count_rules
from ruleagent.runs.folder import check_destination, locked, new_folder
from ruleagent.runs.migrations import upgrade_evidence, upgrade_summary
from ruleagent.runs.recommender import Recommender, spellings_of_id
from ruleagent.runs.rows import Rows, RowsOnDisk, account_table, has_id, read_rows

FORMAT_VERSION = 3
_TITLES, _ACCOUNTS = "titles.parquet", "accounts.parquet"


@dataclass(eq=False)
class Run:
    """What `discover`, `check`, `train` and `load` return; not constructed directly.

    Tables come back as the kind of frame that went in: pandas, Polars or Arrow. For a path they are Arrow. In
    a notebook, a run shows as its report.

    Attributes:
        rules: The `RuleSet`, as in `rules.yaml`.
        verdict: The `Verdict`.
        summary: The verdict's figures and how the run was made, as in `summary.json`.
        actions: A record of each step of the search, as in `actions.jsonl`.
        exchanges: A record of each call to a language model, as in `llm.jsonl`.
    """

    rules: RuleSet
    summary: dict[str, Any]
    actions: list[dict[str, Any]]
    exchanges: list[dict[str, Any]]
    verdict: Verdict = field(init=False)
    _rows: Rows | RowsOnDisk
    _recommender: Recommender
    _evidence: dict[str, Any] | None
    _titles: Titles | None
    _accounts: pa.Table | None

    def __post_init__(self) -> None:
        self.verdict = Verdict(self.summary["verdict"])

    def __repr__(self) -> str:
        return f"<Run with {count_rules(self.rules.rules)} rule(s). {self.summary['sentence']}>"

    def _repr_html_(self) -> str | None:
        """The report for a notebook, in an iframe so that neither's styles or scripts reach the other."""
        if self._evidence is None:
            return None
        # Without a base of its own, a link to a section would load the notebook into the frame.
        page = html.escape(self.report().replace("<head>", '<head><base href="about:srcdoc">', 1))
        style = "width: 100%; height: 80vh; min-height: 30rem; border: 0"
        attributes = f'title="RuleAgent report" sandbox="allow-scripts" style="{style}"'
        return f'<iframe {attributes} srcdoc="{page}"></iframe>'

    def report(self, *, examples: bool = True) -> str:
        """The HTML of `report.html`. Without `examples`, it holds no IDs and no rows."""
        # Matplotlib is slow to load, and most uses of a run never need it.
        from ruleagent.report.page import render_report

        if self._evidence is None:
            raise InputError(
                "This run has no report, as it has no evidence.json. Only discover and check write one; "
                "to report on rules that you have, run check with them."
            )
        examples = examples and self._evidence["examples"] is not None
        return render_report(self.rules, self.summary, self.actions, self._evidence, examples)

    @cached_property
    def scores(self) -> Any:
        """Every input row in order, plus `ra_confidence`, `ra_weight`, `ra_rule`, `ra_reason`, `ra_issue`."""
        return self._rows.scores()

    @cached_property
    def clean(self) -> Any:
        """The rows with a weight above 0, and `ra_weight`."""
        return self._rows.clean()

    @cached_property
    def accounts(self) -> Any:
        """What `ruleagent.accounts` gives for the log, or None for a run folder of format 1."""
        return None if self._accounts is None else account_table(self._rows.frame, self._accounts)

    def recommend(self, user: object, k: int = 10) -> Any:
        """Up to `k` items, best first, as a table of `item`, `score` and `fallback`.

        They come from the model, blended with a trending or buy-again list by a share that was tuned on
        validation. They meet the run's `candidates`, and are new to the user unless the run had `repeats`.
        An unknown user, or one whose rows were all removed, gets the list alone, with `fallback` true.
        If the run's item table had titles, there is also `title`.
        """
        return self._with_titles(self._recommender.recommend(user, k))

    def recommend_for_items(self, items: Iterable[object], k: int = 10) -> Any:
        """What `recommend` gives, for a new user who has these items.

        It averages the model's scores for the 50 users whose cleaned histories are most alike; `ease` scores
        the items directly. That is blended with the list. Items that the log lacks are passed over with a
        warning. If none is left, it gives the trending list, with `fallback` true.
        """
        return self._with_titles(self._recommender.recommend_for_items(items, k))

    def recommend_all(self, k: int = 10, *, threads: int | None = None) -> Any:
        """What `recommend` gives for each user of the log, in one table that also has `user`."""
        count = Settings.from_options({"threads": threads}, ApplyOptions).thread_count
        return self._with_titles(self._recommender.recommend_all(k, count))

    def _with_titles(self, table: pa.Table) -> Any:
        """Recommendations with their items' titles, if the run has any, as the caller's kind of frame."""
        if self._titles is not None:
            table = table.append_column(TITLE, self._titles.of(table["item"]))
        return frames.to_frame_like(self._rows.frame, table)

    def explain(self, user: object, item: object = None) -> Any:
        """The rows of `scores` that belong to one user and item, or with no item, all of the user's.

        If the run has titles, they follow as `title`, or as `ra_title` where the log has such a column.
        """
        roles = self.summary["data"]["columns"]
        wanted = {"user": user} if item is None else {"user": user, "item": item}
        spellings = {role: spellings_of_id(value) for role, value in wanted.items()}
        rows = self._rows.holding([(roles[role], text) for role in wanted for text in spellings[role]])
        table, found = rows.table, np.ones(len(rows.table), bool)
        for role, value in wanted.items():
            masks = (has_id(table[roles[role]], text) for text in spellings[role])
            if (own := next((mask for mask in masks if mask.any()), None)) is None:
                raise InputError(f"The log has no {role} {value!r}. IDs are text, so 007 is not 7.")
            found &= own
        if not found.any():
            raise InputError(f"User {user!r} has no row with item {item!r}. Choose a pair from the log.")
        if self._titles is None:
            return rows.scores(found)
        titles = self._titles.of(null_unless(plain_array(table[roles["item"]]), found))
        return rows.scores(found, **{f"ra_{TITLE}" if TITLE in table.column_names else TITLE: titles})

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the run folder. An earlier run there is replaced only with `overwrite`."""
        out = Path(path).expanduser()
        check_destination(out, overwrite)
        with locked(out), new_folder(out, overwrite) as folder:
            write_run(self, folder)


def scored_table(run: Run) -> tuple[pa.Table, Columns]:
    """The run's scored rows as an Arrow table, and the roles of its columns."""
    return run._rows.table, run.rules.columns or Columns(**run.summary["data"]["columns"])


def write_run(run: Run, folder: Path) -> None:
    """Writes all of the run's files into an empty folder."""
    (folder / "rules.yaml").write_bytes(run.rules.to_yaml().encode())
    _write_jsonl(folder / "actions.jsonl", run.actions)
    if run.exchanges:
        _write_jsonl(folder / "llm.jsonl", run.exchanges)
    run._rows.write(folder)
    run._recommender.write(folder / "model")
    if run._titles is not None:
        pq.write_table(run._titles.table, folder / _TITLES)
    if run._accounts is not None:
        pq.write_table(run._accounts, folder / _ACCOUNTS)
    if run._evidence is not None:
        (folder / "evidence.json").write_bytes(json.dumps(run._evidence).encode())
        (folder / "report.html").write_bytes(run.report().encode())
    # Last, as it is what marks a folder as a run.
    (folder / "summary.json").write_bytes((json.dumps(run.summary, indent=2) + "\n").encode())


def _write_jsonl(path: Path, records: list[dict[str, Any]]) -> None:
    path.write_bytes("".join(json.dumps(record) + "\n" for record in records).encode())


def _read_jsonl(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_run(folder: Path) -> Run:
    """Opens a run folder of any format version. One that is damaged or too new raises `InputError`."""
    if not (folder / "summary.json").is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no summary.json. Pass the --out of a finished run."
        )
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        check_format_version(summary["format_version"], FORMAT_VERSION, str(folder))
        rules = RuleSet.read(folder / "rules.yaml")
        upgrade_summary(summary, rules)
        actions = _read_jsonl(folder / "actions.jsonl")
        exchanges = _read_jsonl(folder / "llm.jsonl") if summary["llm"] else []
        evidence = titles = None
        if (folder / "evidence.json").exists():
            evidence = json.loads((folder / "evidence.json").read_bytes())
            upgrade_evidence(evidence, summary, rules)
        rows, recommender = read_rows(folder), Recommender.read(folder / "model")
        if (folder / _TITLES).exists():
            titles = Titles(pq.read_table(folder / _TITLES, columns=["item", TITLE], partitioning=None))
        accounts = pq.read_table(folder / _ACCOUNTS, partitioning=None) if summary["accounts"] else None
        return Run(rules, summary, actions, exchanges, rows, recommender, evidence, titles, accounts)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
        raise InputError(f"The run in {folder} is damaged ({error}). Restore it, or run it again.") from None
