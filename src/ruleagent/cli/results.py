"""The commands that read a run folder."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.table import Table
from rich.text import Text
from typer import Option, Typer

import ruleagent
from ruleagent.cli import display
from ruleagent.cli import options as opt
from ruleagent.cli.display import hanging, print_table, rule_lines
from ruleagent.cli.terminal import announce, console, plain, print_json
from ruleagent.logs.formats.writing import check_file_destination, new_file

if TYPE_CHECKING:
    from ruleagent import Rule, Run


# MERGED How `explain` shows a pair, or all of a user's rows.

_MOST_COLUMNS = 3


def _factors_in(reason: str, decider: str, rules: dict[str, "Rule"]) -> dict[str, str]:
    """By rule id. A saved run holds a varying factor only in the words of `ra_reason`."""
    details = reason.removeprefix(f"Rule {decider} {rules[decider].label}".strip())
    quoted, ids = "'[^']*'|\"[^\"]*\"", "|".join(map(re.escape, rules))
    stated, name = {decider: ""}, decider
    for found in re.finditer(rf"{quoted}|; rule ({ids}): |\(x(<?[0-9.e+-]+)\)", details):
        name = found[1] or name
        stated[name] = found[2] or stated.get(name, "")
    return {name: text or f"{rules[name].weight:g}" for name, text in stated.items()}


def show_pair(run: "Run", rows: list[dict[str, Any]]) -> None:
    from ruleagent.rules.schema import paths

    screen = console()
    judged = next((row for row in rows if row["ra_weight"] is not None), rows[0])
    if judged["ra_weight"] is not None:
        screen.print(
            plain(f"Weight {judged['ra_weight']:.4g}, confidence {judged['ra_confidence']:.2f}", "bold")
        )
    screen.print(plain(judged["ra_reason"]))
    lineages = {path[-1].id: path for path in paths(run.rules.rules)}
    if judged["ra_rule"] in lineages:
        rules = {name: path[-1] for name, path in lineages.items()}
        table = Table("Factor", "Rule", box=None, pad_edge=False)
        for name, factor in _factors_in(judged["ra_reason"], judged["ra_rule"], rules).items():
            *above, rule = lineages[name]
            lines = [rule_lines(rule), *[plain(rule.why, "dim")] * bool(rule.why)]
            lines += [plain(f"Within {each.id}: ") + plain(each.when, "cyan") for each in above if each.when]
            table.add_row(plain(factor), hanging([(plain(name, "bold"), Text("\n").join(lines))]))
        screen.print()
        screen.print(table)
    screen.print()
    _print_rows(rows, [name for name in rows[0] if name not in ("ra_confidence", "ra_rule", "ra_reason")])


def show_user(run: "Run", rows: list[dict[str, Any]]) -> None:
    screen, roles = console(), run.summary["data"]["columns"]
    weights = [row["ra_weight"] for row in rows if row["ra_weight"] is not None]
    mean = f", with a mean weight of {sum(weights) / len(weights):.3g}" if weights else ""
    screen.print(plain(f"User {rows[0][roles['user']]} has {len(rows):,} row(s){mean}.", "bold"), "")
    names = list(rows[0])
    own, titles = names[: names.index("ra_confidence")], names[names.index("ra_reason") + 1 :]
    others = [name for name in own if name not in (roles["user"], roles["item"])]
    # A reason quotes the values that counted, so a wide log's other columns can go.
    others = others if len(others) <= _MOST_COLUMNS else list(filter(None, [roles["time"]]))
    rules = {rule.id: rule for rule in run.rules.walk()}
    brief = [row | {"ra_reason": _without_label(row, rules)} for row in rows]
    _print_rows(brief, [roles["item"], *titles, *others, "ra_weight", "ra_reason"])
    ruled = (row for row in rows if row["ra_rule"] in rules)
    used = {name for row in ruled for name in _factors_in(row["ra_reason"], row["ra_rule"], rules)}
    if used:
        screen.print()
        screen.print(
            hanging((plain(name, "bold"), rule_lines(rules[name])) for name in rules if name in used)
        )


def _without_label(row: dict[str, Any], rules: dict[str, "Rule"]) -> str:
    if (rule := rules.get(row["ra_rule"])) is None:
        return str(row["ra_reason"])
    return f"rule {rule.id}" + str(row["ra_reason"]).removeprefix(f"Rule {rule.id} {rule.label}".strip())


def _print_rows(rows: list[dict[str, Any]], names: list[str]) -> None:
    rows = [row | {"ra_weight": row["ra_weight"] and f"{row['ra_weight']:.4g}"} for row in rows]
    print_table(
        names, (["" if row[name] is None else row[name] for name in names] for row in rows), len(names)
    )


app = Typer()


@opt.command(app)
def explain(
    folder: opt.RunFolder,
    user: Annotated[str, Option(metavar="ID", help="A user ID, as in the log.")],
    item: Annotated[
        str | None, Option(metavar="ID", help="An item ID. By default, all of the user's.")
    ] = None,
    as_json: opt.AsJson = False,
) -> None:
    """Show one user's rows and weights, or in full why those with one item got theirs."""
    run = ruleagent.load(folder)
    rows = run.explain(user, item).to_pylist()
    if as_json:
        print_json(rows)
    else:
        (show_user if item is None else show_pair)(run, rows)


@opt.command(app, "threads")
def recommend(
    folder: opt.RunFolder,
    user: Annotated[str | None, Option(metavar="ID", help="For this user of the log.")] = None,
    item: Annotated[
        list[str] | None, Option(metavar="ID", help="For a new user who has this item. Repeatable.")
    ] = None,
    everyone: Annotated[bool, Option("--all", help="For every user of the log. It needs --out.")] = False,
    k: Annotated[int, Option("-k", metavar="N", help="How many items.")] = 10,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .parquet, .csv or .tsv file to write.")
    ] = None,
    *,
    overwrite: opt.Overwrite = False,
    as_json: opt.AsJson = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Recommend items from a run, by its model blended with its best list: for one user, a new user, or all.

    Pass one of --user, --item and --all. A run with titles adds the column `title` to every list.
    """
    from ruleagent.logs.formats.writing import is_parquet, write_file

    if (user is not None) + bool(item) + everyone != 1:
        raise ruleagent.InputError("Say for whom, with one of --user, --item and --all.")
    if everyone and out is None:
        raise ruleagent.InputError("--all writes a file. Name it with --out.")
    if out is not None:
        is_parquet(out.name)
        check_file_destination(out, overwrite, folder.rglob("*"))
    run = ruleagent.load(folder)
    with display.showing_warnings():
        if everyone:
            table = run.recommend_all(k, **settings)
        else:
            table = run.recommend_for_items(item, k) if item else run.recommend(user, k)
    if out is None:
        (print_json if as_json else display.show_recommendations)(table.to_pylist())
    else:
        for note in write_file([table], out):
            announce(f"Note: {note}", quiet=False)
        announce(f"Wrote {table.num_rows:,} recommendations to {out}.", quiet)


@opt.command(app, "examples")
def report(
    folder: opt.RunFolder,
    out: Annotated[Path, Option(metavar="FILE", help="The HTML file to write.")],
    *,
    overwrite: opt.Overwrite = False,
    quiet: opt.Quiet = False,
    **settings: Any,
) -> None:
    """Write a run's report again, such as with no IDs or rows, to share."""
    check_file_destination(out, overwrite, (each for each in folder.rglob("*") if each.suffix != ".html"))
    page = ruleagent.load(folder).report(**settings)
    with new_file(out) as file:
        file.write(page.encode())
    announce(f"Wrote {out}.", quiet)
