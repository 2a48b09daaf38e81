"""What `explain` prints. Modules that are slow to load are imported where they are used."""

import re
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from ruleagent.cli.layout import describe_rule, print_table, rule_list
from ruleagent.cli.terminal import console, plain, print_line
from ruleagent.report import Json

if TYPE_CHECKING:
    from ruleagent import Rule, Run

# More would not fit on a line beside a row's reason.
_MAX_OTHER_COLUMNS = 3


def explain_pair(run: "Run", rows: list[Json]) -> None:
    """Prints one user-item pair's weight, each rule's factor in it, and then the pair's scored `rows`."""
    from ruleagent.rules.schema import paths

    # Of a pair's rows, those that were neither skipped nor dropped have its weight.
    judged = max(rows, key=lambda row: -1 if row["ra_weight"] is None else row["ra_weight"])
    if judged["ra_weight"] is not None:
        print_line(f"Weight {judged['ra_weight']:.4g}, confidence {judged['ra_confidence']:.2f}", "bold")
    print_line(judged["ra_reason"])
    rules = {rule.id: rule for rule in run.rules.walk()}
    if factors := _parse_factors(judged, rules):
        ancestors = {path[-1].id: path[:-1] for path in paths(run.rules.rules)}
        table = Table("Factor", "Rule", box=None, pad_edge=False)
        for name, factor in factors.items():
            lines = [describe_rule(rule := rules[name]), *[plain(rule.why, "dim")] * bool(rule.why)]
            parents = (parent for parent in ancestors[name] if parent.when)
            lines += [plain(f"Within {parent.id}: ") + plain(parent.when, "cyan") for parent in parents]
            table.add_row(plain(factor), rule_list({name: Text("\n").join(lines)}))
        print_line()
        console().print(table)
    print_line()
    hidden = (
        "ra_confidence",
        "ra_rule",
        "ra_reason",
        *["ra_issue"] * (not any(row.get("ra_issue") for row in rows)),
    )
    _print_rows(rows, [name for name in rows[0] if name not in hidden])


def explain_user(run: "Run", rows: list[Json]) -> None:
    """Prints one user's scored `rows` with their weights and reasons, and then the rules that those name."""
    roles = run.summary["data"]["columns"]
    weights = [row["ra_weight"] for row in rows if row["ra_weight"] is not None]
    mean = f", with a mean weight of {sum(weights) / len(weights):.3g}" if weights else ""
    console().print(plain(f"User {rows[0][roles['user']]} has {len(rows):,} row(s){mean}.", "bold"), "")
    names = list(rows[0])
    own, titles = names[: names.index("ra_confidence")], names[names.index("ra_reason") + 1 :]
    titles = [name for name in titles if name != "ra_issue"]
    others = [name for name in own if name not in (roles["user"], roles["item"])]
    # A reason quotes the values that counted, so a wide log's other columns can go.
    others = others if len(others) <= _MAX_OTHER_COLUMNS else list(filter(None, [roles["time"]]))
    rules = {rule.id: rule for rule in run.rules.walk()}
    brief = [row | {"ra_reason": _reason_without_label(row, rules)} for row in rows]
    _print_rows(brief, [roles["item"], *titles, *others, "ra_weight", "ra_reason"])
    if used := {name for row in rows for name in _parse_factors(row, rules)}:
        print_line()
        console().print(rule_list({name: describe_rule(rules[name]) for name in rules if name in used}))


def _parse_factors(row: Json, rules: dict[str, "Rule"]) -> dict[str, str]:
    """Each rule's factor in a row's weight, by rule ID. A saved run has those only within `ra_reason`."""
    _, name, details = _parts_of_reason(row, rules)
    if name is None:
        return {}
    quoted, ids = "'[^']*'|\"[^\"]*\"", "|".join(map(re.escape, rules))
    stated = {name: ""}
    for found in re.finditer(rf"{quoted}|; rule ({ids}): |\(x(<?[0-9.e+-]+)\)", details):
        name = found[1] or name
        stated[name] = found[2] or stated.get(name, "")
    return {name: text or f"{rules[name].weight:g}" for name, text in stated.items()}


def _reason_without_label(row: Json, rules: dict[str, "Rule"]) -> str:
    """A scored row's `ra_reason`, shortened by leaving out the label of its first rule."""
    finding, name, details = _parts_of_reason(row, rules)
    return finding if name is None else f"{finding}rule {name}{details}"


def _parts_of_reason(row: Json, rules: dict[str, "Rule"]) -> tuple[str, str | None, str]:
    """A reason in parts: any finding of the audit, the ID of its first rule, and what follows that label."""
    from ruleagent.rules.reasons import heading

    reason = str(row["ra_reason"])
    for rule in rules.values() if row["ra_rule"] in rules else ():
        finding, found, details = reason.partition(f"{heading(rule)}:")
        if found and (not finding or row.get("ra_issue")):
            return finding, rule.id, f":{details}"
    return reason, None, ""


def _print_rows(rows: list[Json], columns: list[str]) -> None:
    """Prints these columns of scored rows as a table, with their weights rounded."""
    rows = [row | {"ra_weight": row["ra_weight"] and f"{row['ra_weight']:.4g}"} for row in rows]
    print_table(columns, ([row[name] for name in columns] for row in rows), len(columns))
