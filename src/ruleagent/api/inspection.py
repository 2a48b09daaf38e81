"""The public function that shows how a log is read."""

from typing import Any, Unpack

import yaml

from ruleagent.core.messages import revealed
from ruleagent.core.settings import LogOptions, Settings
from ruleagent.data.side_tables import side_sources
from ruleagent.io.reading import Source
from ruleagent.report.notebook import html_table
from ruleagent.signals.catalogue import write_term
from ruleagent.workflow.notes import notes_on_inputs
from ruleagent.workflow.reading import read_inputs
from ruleagent.workflow.splitting import split_inputs


class _Inspection(dict[str, Any]):
    def _repr_html_(self) -> str:
        return html_table([*inspection_lines(self), *(("Note", note) for note in self["notes"])])


# PyYAML goes by the exact type, and a program may dump what `inspect` gives.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    _dumper.add_representer(_Inspection, yaml.SafeDumper.represent_dict)


def inspect(
    log: Source, *, items: Source = None, users: Source = None, **options: Unpack[LogOptions]
) -> dict[str, Any]:
    """Show how a log will be read, without training anything.

    Args:
        log: A path, or a pandas, Polars or Arrow table. Of a Spark frame, only a sample of whole users is
            brought here.
        items: A table with a row for each item, as for `discover`.
        users: A table with a row for each user, likewise.
        **options: The command's flags, with underscores.

    Returns:
        The counts, the columns' roles, the range of times, skipped rows by cause, the split, the signals that
        a search would use, each column that it would not and why, and any notes. In a notebook, it shows as a
        table.
    """
    settings = Settings.from_options(options, LogOptions)
    inputs = read_inputs(log, settings, sides=side_sources(items, users))
    split = split_inputs(inputs, settings)
    report = inputs.facts() | {"split": split.facts()}
    if inputs.on_target is not None:
        report["target"] = {
            "condition": settings.target,
            "matching_pairs": int(inputs.on_target.sum()),
            "scored_users": report["split"]["test"]["scored_users"],
        }
    ignored = inputs.pairs.events.ignored(settings.ignore)
    signals = inputs.matcher.signals.searchable(ignored)
    report["unused_columns"] = inputs.matcher.signals.unused_columns(ignored)
    return _Inspection(
        report,
        signals=list(map(write_term, signals)),
        notes=list(map(revealed, notes_on_inputs(inputs, split, settings.horizon))),
    )


def inspection_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    """All but the notes, as a terminal and a notebook show it."""
    split = report["split"]
    skipped = ", ".join(f"{count:,} {cause}" for cause, count in report["skipped_by_cause"].items())
    lines = [("Rows", f"{report['rows']:,}"), ("Skipped", skipped or "0")]
    lines += [(name.capitalize(), f"{report[name]:,}") for name in ("users", "items", "pairs")]
    lines += [(f"{role.capitalize()} column", name or "none") for role, name in report["columns"].items()]
    if report["time_range"]:
        lines.append(("Times", " to ".join(report["time_range"])))
    for side, table in report.get("side_tables", {}).items():
        text = f"{table['name']}, by {table['id']}: {', '.join(table['columns']) or 'no other column'}"
        lines.append((f"{side.capitalize().removesuffix('s')} table", text))
    if target := report.get("target"):
        matching = target["matching_pairs"]
        lines.append(
            ("Target", f"{target['condition']} matches {matching:,} pairs ({matching / report['pairs']:.1%})")
        )
    in_validation, in_test = (split[part]["scored_users"] for part in ("validation", "test"))
    scored = f"{in_validation:,} users can be scored in validation, {in_test:,} in test"
    kind = split["kind"] + (f", with a horizon of {split['horizon']}" if split["horizon"] else "")
    kind += ", in place of a backtest" * split["fell_back"]
    lines += [("Split", f"{kind}: {scored}"), ("Signals", ", ".join(report["signals"]))]
    return lines + [("Not used", f"{name}: {why}") for name, why in report["unused_columns"].items()]
