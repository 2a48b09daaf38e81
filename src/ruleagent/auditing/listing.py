"""An audit and a table of accounts for display: counts, headlines, and a line for each flagged group."""

from collections import Counter
from typing import Any

import pyarrow as pa

from ruleagent.rules.signals.accounts import KINDS

# More would crowd the line of a group.
_IDS_SHOWN = 3
HEADINGS = ("Kind", "Account IDs", "Suspicion", "Evidence")


def audit_headline(audit: dict[str, Any]) -> str:
    """A line on how many of a log's rows the audit names and for what, and how many it could not use."""
    rows, by_issue = audit["rows"], Counter[str]()
    for finding in audit["findings"]:
        by_issue[finding["issue"].replace("_", " ")] += finding["rows"]
    unusable = f" {audit['skipped_rows']:,} row(s) could not be used at all." * bool(audit["skipped_rows"])
    if not (named := by_issue.total()):
        return f"The audit names none of the {rows:,} rows.{unusable}"
    kinds = ", ".join(f"{issue} {count:,}" for issue, count in by_issue.most_common() if count)
    return f"The audit names {named:,} of the {rows:,} rows ({named / rows:.1%}): {kinds}.{unusable}"


def count_accounts(accounts: pa.Table) -> dict[str, Any]:
    """The numbers of accounts, of flagged ones in all and by kind, of groups, and of unusual ones."""
    kinds = Counter(accounts["ra_kind"].drop_null().to_pylist())
    return {
        "accounts": len(accounts),
        "flagged": kinds.total(),
        "by_kind": {name: kinds[name] for name in KINDS if name in kinds},
        "groups": len(accounts["ra_group"].drop_null().unique()),
        "unusual": len(accounts["ra_reason"].drop_null()) - kinds.total(),
    }


def headline(counts: dict[str, Any]) -> str:
    """A line on how many accounts are flagged, and for what."""
    unusual = f" Unusual, but not flagged: {counts['unusual']:,}." * bool(counts["unusual"])
    if not counts["flagged"]:
        return f"None of the {counts['accounts']:,} accounts is flagged.{unusual}"
    kinds = ", ".join(f"{count:,} {KINDS[name].words}" for name, count in counts["by_kind"].items())
    verb = "is" if counts["flagged"] == 1 else "are"
    return f"{counts['flagged']:,} of the {counts['accounts']:,} accounts {verb} flagged: {kinds}.{unusual}"


def finding_lines(accounts: pa.Table, most: int) -> tuple[list[list[str]], int]:
    """A line of cells under `HEADINGS` for each of `finding_groups`, and how many accounts they leave out."""
    shown, name = finding_groups(accounts, most), accounts.column_names[0]
    omitted = len(accounts["ra_reason"].drop_null()) - sum(map(len, shown))
    return [finding_line(rows, name) for rows in shown], omitted


def finding_groups(accounts: pa.Table, most: int) -> list[list[dict[str, Any]]]:
    """The rows of up to `most` flagged groups or lone accounts.

    The kinds take turns, so that none crowds out another. Accounts that are only unusual are one more kind.
    """
    flagged = accounts.filter(accounts["ra_reason"].is_valid())
    findings: dict[object, list[dict[str, Any]]] = {}
    for place, row in enumerate(flagged.to_pylist()):
        findings.setdefault(row["ra_group"] or (place if row["ra_flagged"] else row["ra_reason"]), []).append(
            row
        )
    seen, turns = Counter[str](), []
    for place, rows in enumerate(findings.values()):
        seen[kind := "group" if rows[0]["ra_group"] else rows[0]["ra_kind"]] += 1
        turns.append((seen[kind], place, rows))
    return [rows for _, _, rows in sorted(sorted(turns)[:most], key=lambda turn: turn[1])]


def finding_line(rows: list[dict[str, Any]], id_name: str) -> list[str]:
    """The cells under `HEADINGS` for the accounts of one group, or for one account."""
    ids = ", ".join(str(row[id_name]) for row in rows[:_IDS_SHOWN])
    more = f" and {len(rows) - _IDS_SHOWN:,} more" * (len(rows) > _IDS_SHOWN)
    # A member may have reasons of its own as well.
    plainest = min(rows, key=lambda row: len(row["ra_reason"]))
    kind = plainest["ra_group"] or plainest["ra_kind"] or "unusual"
    return [kind, ids + more, f"{plainest['ra_suspicion']:.2f}", plainest["ra_reason"]]
