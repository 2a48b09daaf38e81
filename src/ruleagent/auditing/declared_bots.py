"""Finds rows whose user agent names a crawler, by the list of the package crawler-user-agents."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.auditing.check import AuditedLog, Finding, codes_of, listed, shown
from ruleagent.core.arrays import Ints, Mask
from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.values import Texts
from ruleagent.rules.amounts import counted
from ruleagent.rules.conditions import Comparison, join
from ruleagent.rules.signals.terms import Column

_NAME = re.compile(".*useragent.*|ua|browser(name|family)?")
# Under any other name, a column holds user agents if this share of its filled rows are a browser's.
_BROWSERS = 0.3
# A crawler that the list does not have yet.
_UNLISTED = r"[A-Za-z]+(?:[Bb]ot|[Cc]rawler|[Ss]pider)(?:/|$)"
# The list matches these too, but people are behind them: mobile apps, and browsers within apps.
_PEOPLE = (
    "(?i)okhttp|HttpUrlConnection|HttpClient/UNAVAILABLE|Overcast|SogouM(SE|obileBrowser)"
    "|Mozilla.*(WhatsApp|MetaIAB|Valve|Viber|Tumblr|Goodreads|Notion|Fluid)"
)
# An HTTP library is the site's own server with this share of the rows, or of those of one kind of event.
_OWN_SERVER, _OF_ONE_EVENT, _MOST_EVENT_TYPES = 0.2, 0.8, 20


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds the crawlers in each column of user agents. The rule names them, so any engine can run it."""
    for name, values in log.columns.items():
        if not isinstance(values, Texts):
            continue
        counts = np.bincount(values.codes[log.left] + 1, minlength=len(values.labels) + 1)[1:]
        browsers = counts[np.asarray(pc.starts_with(values.labels, "Mozilla/", ignore_case=True))].sum()
        if not (_NAME.fullmatch(normalize_name(name)) or browsers > _BROWSERS * counts.sum()):
            continue
        crawlers, crawler_of = _crawlers(log, values, counts > 0)
        if crawlers:
            when = join("or", *(Comparison(Column(name), "contains", crawler) for crawler in crawlers))
            rows = log.name_rows(when)
            own = crawler_of[values.codes[rows]]
            sizes = np.bincount(own, minlength=len(crawlers))
            most = listed(f"{shown(crawlers[n])} ({sizes[n]:,})" for n in np.argsort(-sizes, kind="stable"))
            accounts = counted(len(np.unique(log.events.users.codes[rows])), "account")
            evidence = f"{name} names {most}, in the rows of {accounts}{log.dates(rows)}."
            reasons = tuple(f"its user agent names the crawler {shown(crawler)}" for crawler in crawlers)
            yield Finding("its user agent names a crawler", evidence, when, rows, reasons, own)


def _crawlers(log: AuditedLog, column: Texts, used: Mask) -> tuple[list[str], Ints]:
    """The crawlers' names as this column spells them, and for each of its agents the place of its own."""
    # It reads its whole list as it loads.
    from crawleruseragents import CRAWLER_USER_AGENTS_DATA

    agents, entries = column.labels, [*CRAWLER_USER_AGENTS_DATA, {"pattern": _UNLISTED}]
    # Case tells a crawler from a word in a phone's name, unless the log has lost it.
    flags = "" if _matching(agents, "[A-Z]").any() else "(?i)"
    is_crawler = _matching(agents, flags + "|".join(entry["pattern"] for entry in entries))
    is_crawler &= used & ~_matching(agents, _PEOPLE)
    suspects, parts = np.flatnonzero(is_crawler), dict[int, str]()
    texts, unnamed = agents.take(suspects), np.ones(len(suspects), bool)
    for entry in entries if len(suspects) else ():
        own = np.flatnonzero(unnamed & _matching(texts, flags + entry["pattern"]))
        unnamed[own] = False
        if (
            len(own)
            and "http-library" in entry.get("tags", ())
            and _is_own_server(log, column, suspects[own])
        ):
            is_crawler[suspects[own]] = False
            continue
        for place, text in zip(suspects[own].tolist(), texts.take(own).to_pylist(), strict=True):
            parts[place] = found[0] if (found := re.search(flags + entry["pattern"], text)) else text
    # A name may also stand in an innocent agent. The rule then quotes the crawler's whole one.
    innocent = agents.filter(used & ~is_crawler)
    unsafe = {part for part in set(parts.values()) if pc.match_substring(innocent, part).true_count}
    names, place_of = dict[str, int](), np.zeros(len(agents), np.int64)
    for place, part in parts.items():
        place_of[place] = names.setdefault(agents[place].as_py() if part in unsafe else part, len(names))
    return list(names), place_of


def _is_own_server(log: AuditedLog, column: Texts, agents: Ints) -> bool:
    """Whether these agents log for the site's users: many of the rows, or nearly all of one kind of event."""
    theirs, users = np.isin(column.codes, agents), log.events.users.codes
    if theirs.mean() > _OWN_SERVER:
        return True
    others = (codes_of(values, _MOST_EVENT_TYPES) for values in log.columns.values() if values is not column)
    shares = (
        np.bincount(codes + 1, theirs) / np.bincount(codes + 1).clip(1) for codes, _ in filter(None, others)
    )
    for_real_users = np.isin(users[theirs], users[~theirs]).mean() > 0.5
    return bool(for_real_users) and any(own.max() >= _OF_ONE_EVENT for own in shares)


def _matching(texts: pa.Array, pattern: str) -> Mask:
    return np.array(pc.match_substring_regex(texts, pattern), bool)
