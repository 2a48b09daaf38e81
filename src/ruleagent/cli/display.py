"""How the smaller commands' results look. Modules that are slow to load are imported where they are used."""

import sys
from typing import TYPE_CHECKING

from rich.table import Table

from ruleagent.cli.layout import decay_sparkline, print_table, rule_list, sparkline
from ruleagent.cli.terminal import console, plain, print_line
from ruleagent.core.settings import DEFAULT_DROPS
from ruleagent.report import Json

if TYPE_CHECKING:
    import pyarrow as pa

# These keep a list to about a screen. Files and --json have the rest.
_MAX_ACCOUNT_LINES, _MAX_APPLIED_RULES = 20, 50


def show_audit(audit: Json) -> None:
    """Prints each finding of `audit` with its evidence, examples and advice, and then the totals."""
    from ruleagent.auditing.listing import audit_headline

    for finding in audit["findings"]:
        issue, examples = finding["issue"], finding["examples"]
        print_line(issue + f" ({finding['rows']:,} of the rows)" * bool(finding["rows"]), "bold")
        print_line(finding["evidence"])
        advice = finding["advice"]
        if examples:
            print_table(examples[0], (row.values() for row in examples), text_columns=len(examples[0]))
            by_default = " By default, discover drops these rows."
            advice += by_default if issue in DEFAULT_DROPS else f" To drop them, pass --drop default,{issue}."
        console().print(plain("What to do: ", "bold") + plain(advice), end="\n\n")
    print_line(audit_headline(audit), "bold")


def show_accounts(table: "pa.Table", file: str) -> None:
    """Prints the first flagged accounts, and then their count. `file` is where the rest are."""
    from ruleagent.auditing.listing import HEADINGS, count_accounts, finding_lines, headline

    screen, (lines, omitted) = console(), finding_lines(table, _MAX_ACCOUNT_LINES)
    if lines:
        shown = Table(box=None, pad_edge=False)
        # A ring's list of IDs would leave its reason no room.
        for heading, width in zip(HEADINGS, (None, 24, None, None), strict=True):
            shown.add_column(heading, overflow="fold", max_width=width if screen.is_terminal else None)
        for line in lines:
            shown.add_row(*map(plain, line))
        screen.print(shown)
    rest = f" {omitted:,} of them are only in {file}." * (omitted > 0)
    screen.print(plain(headline(count_accounts(table)), "bold") + plain(rest))


def show_applied_rules(summary: Json) -> None:
    """Prints the result of `apply`: each rule's share of pairs before and now, and counts of rows."""
    if dropping := summary["drop"]:
        cells = (
            [rule["id"], rule["issue"], *_share_cells(rule), "drifted" * rule["drifted"]] for rule in dropping
        )
        print_table(["Drop rule", "Issue", "Rows before", "Rows now", ""], cells, text_columns=2)
        print_line()
    rules = [
        rule for place, rule in enumerate(summary["rules"]) if place < _MAX_APPLIED_RULES or rule["drifted"]
    ]
    has_curves = any(rule["by"] for rule in rules)
    labels, rows = {}, []
    for rule in rules:
        tested = " ".join(filter(None, (rule["when"], rule["by"] and f"by {rule['by']}")))
        labels[rule["id"]] = plain(rule["label"] or tested)
        weight = "" if rule["weight"] is None else f"{rule['weight']:g}"
        if rule["curve"]:
            weight = sparkline(rule["curve"]) or "curve"
        if rule["half_life"]:
            weight = decay_sparkline(rule["floor"]) or "decay"
        shares, means = _share_cells(rule), (rule["mean_factor_before"], rule["mean_factor_now"])
        change = " -> ".join(f"{mean:.3f}" for mean in means if mean is not None)
        rows.append([rule["id"], weight, *shares, *[change] * has_curves, "drifted" * rule["drifted"]])
    if rules:
        console().print(rule_list(labels), "")
        print_table(["Rule", "Weight", "Pairs before", "Pairs now", *["Mean factor"] * has_curves, ""], rows)
    if others := len(summary["rules"]) - len(rules):
        print_line(f"{others:,} more rules have not drifted. --json lists them all.")
        print_line()
    counts = (
        "{rows:,} rows: {removed_rows:,} at weight 0, {down_weighted_rows:,} down-weighted, "
        "{skipped_rows:,} skipped."
    )
    print_line(counts.format(**summary), "bold")


def _share_cells(rule: Json) -> list[str]:
    return ["-" if share is None else f"{share:.1%}" for share in (rule["before"], rule["now"])]


def warn_of_drift(summary: Json) -> None:
    """Prints a warning that names the drifted rules in the result of `apply`, if there are any."""
    if drifted := [rule["id"] for rule in (*summary["drop"], *summary["rules"]) if rule["drifted"]]:
        text = (
            f"Warning: The share or mean factor of rule(s) {', '.join(drifted)} has drifted. "
            "See whether the logging changed, and test the rules on this log with check."
        )
        print_line(text, "yellow", stderr=True)


def show_query(query: str) -> None:
    """Prints an SQL query: exactly to a pipe, and with any control codes in it escaped to a terminal."""
    if sys.stdout.isatty():
        query = "\n".join(plain(line).plain for line in query.split("\n"))
    sys.stdout.buffer.write(query.encode())


def show_inspection(report: Json) -> None:
    """Prints the result of `inspect` as labelled lines, followed by its notes."""
    from ruleagent.api.inspection import inspection_lines

    lines = inspection_lines(report)
    width = max(len(name) for name, _ in lines) + 2
    for name, value in lines:
        console().print(plain(name.ljust(width), "bold") + plain(value))
    for note in report["notes"]:
        print_line(f"Note: {note}", "yellow")


def show_recommendations(rows: list[Json]) -> None:
    if not rows:
        print_line("Note: No item is left to recommend to this user.", "yellow", stderr=True)
        return
    names = ["item", "title"] if "title" in rows[0] else ["item"]
    cells = ([*(row[name] for name in names), f"{row['score']:.4f}"] for row in rows)
    print_table([*map(str.capitalize, names), "Score"], cells, len(names))
    if rows[0]["fallback"]:
        print_line("Fallback: these come from a list, as the model has no rows from this user.", "yellow")
