"""Finds rows whose user agent names a crawler, by the list of the package crawler-user-agents."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.auditing.check import AuditedLog, Finding, counted, listed, shown
from ruleagent.core.arrays import Floats, Ints
from ruleagent.logs.formats.column_names import normalize_name
from ruleagent.logs.values import Texts
from ruleagent.rules.conditions import Comparison, join
from ruleagent.rules.signals.terms import Column

_NAME = re.compile(".*useragent.*|ua|agent")
# Under any other name, a column holds user agents if this share of its filled rows are a browser's.
_BROWSERS = 0.3
# The list has these too, but people are behind them: libraries of mobile apps, and browsers within apps.
_PEOPLE = re.compile("okhttp|HttpUrlConnection|MetaIAB|Valve|Viber|Tumblr|Goodreads|Notion|Bluesky/|Fluid")
# An HTTP library with more of the rows is the site's own server, which logs for its users.
_OWN_SERVER = 0.2


def find(log: AuditedLog) -> Iterator[Finding]:
    """Finds the crawlers in each column of user agents. The rule names them, so any engine can run it."""
    for name, values in log.columns.items():
        if not isinstance(values, Texts):
            continue
        counts = np.bincount(values.codes[log.left] + 1, minlength=len(values.labels) + 1)[1:]
        browsers = counts[np.asarray(pc.starts_with(values.labels, "Mozilla/"))].sum()
        if not (_NAME.fullmatch(normalize_name(name)) or browsers > _BROWSERS * counts.sum()):
            continue
        crawlers, crawler_of = _crawlers(values.labels, counts / len(log.events))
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


def _crawlers(agents: pa.Array, shares: Floats) -> tuple[list[str], Ints]:
    """The crawlers' names as these user agents spell them, and for each agent the place of its own."""
    # It reads its whole list as it loads.
    from crawleruseragents import CRAWLER_USER_AGENTS_DATA

    known = [
        entry for entry in CRAWLER_USER_AGENTS_DATA if not _PEOPLE.match(entry["pattern"].replace("\\", ""))
    ]
    any_crawler = pc.match_substring_regex(agents, "|".join(entry["pattern"] for entry in known))
    suspects = np.flatnonzero(np.asarray(any_crawler) & (shares > 0))
    texts, names, place_of = agents.take(suspects), dict[str, int](), np.zeros(len(agents), np.int64)
    unnamed = np.ones(len(suspects), bool)
    for entry in known if len(suspects) else ():
        own = np.flatnonzero(unnamed & np.asarray(pc.match_substring_regex(texts, entry["pattern"])))
        if "http-library" not in entry.get("tags", ()) or shares[suspects[own]].sum() <= _OWN_SERVER:
            for place, text in zip(suspects[own], texts.take(own).to_pylist(), strict=True):
                part = found[0] if (found := re.search(entry["pattern"], text)) else text
                # A pattern may also say where the name stands, and elsewhere it may be innocent.
                innocent = (
                    pc.and_not(pc.match_substring(agents, part), any_crawler) if part not in names else None
                )
                name = text if innocent is not None and innocent.true_count else part
                place_of[place] = names.setdefault(name, len(names))
            unnamed[own] = False
    return list(names), place_of
