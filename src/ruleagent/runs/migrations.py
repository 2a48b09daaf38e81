"""Converts the records of an older run folder as they are read, so that no other code knows of older formats.

They are changed in place. An old run that is saved again keeps its version, so each step may be repeated.
"""

import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from ruleagent.backtest.lists import log_counts
from ruleagent.report import Json
from ruleagent.rules.conditions import terms_in
from ruleagent.rules.schema import RuleSet, condition_of, count_rules
from ruleagent.rules.signals.catalogue import write_term


def upgrade_summary(summary: Json, rules: RuleSet) -> None:
    """Gives an older `summary.json` the keys that it lacks, with empty values."""
    _add_missing(summary, llm=None, audit=None, accounts=None, gain_by_kind={}, windows=[], unscored={})
    if summary["accounts"]:
        _add_missing(summary["accounts"], unusual=0)
    _add_missing(summary["data"]["split"], horizon=None, fell_back=False, share_of_users=1)
    _add_missing(summary["settings"], repeats=None, value=None, candidates=None)
    if summary["format_version"] == 1 and len(summary["rules"]) < count_rules(rules.rules):
        # Rules of format 1 may be read into one group, which their run did not measure.
        group = rules.rules[0].model_dump(mode="json", include={"id", "label", "when", "weight"})
        summary["rules"].insert(0, dict.fromkeys(summary["rules"][0]) | {"rows_decided": 0} | group)
    for rule in summary["rules"]:
        _add_missing(rule, share_changed=None, share_halved=None)


def upgrade_evidence(evidence: Json, summary: Json, rules: RuleSet) -> None:
    """Gives an older `evidence.json` the keys that the report reads, and says how its run was measured."""
    if (version := summary["format_version"]) < 3:
        evidence.update(one_gate=False, worth_on_test=version == 2, percentiles_of_all=version == 2)
    if "private_columns" not in evidence:
        # With no record of which columns are private, no text is trusted.
        roles, ignored = summary["data"]["columns"], summary["settings"]["ignore"]
        evidence.update(private_columns=[roles["user"], roles["item"], *ignored], text_is_private=True)
    _add_missing(evidence, bands={}, labels={}, notes=[])
    if examples := evidence["examples"]:
        _add_missing(examples, accounts=[], named=[])
        examples["accounts"] = [
            _account_of(*own) if isinstance(own, list) else own for own in examples["accounts"]
        ]
        for row in chain(examples["lowest"], *examples["of_rules"].values()):
            _add_missing(row, seen=None)
    for measured in summary["rules"]:
        if measured["share_changed"] is None:
            measured["share_changed"] = evidence["rules"].get(measured["id"], {}).get("share_changed")
    for rule in (rule for rule in rules.walk() if rule.id in evidence["rules"]):
        details = evidence["rules"][rule.id]
        _add_missing(details, along_curve=None, mean_factor=None)
        tested = set(map(write_term, terms_in(filter(None, [condition_of(rule)]))))
        for histogram in details["distributions"]:
            if "labels" in histogram:
                _add_missing(histogram, holds=histogram["covered"])
            # A column was written without quotes if no signal had its name then.
            if histogram["signal"] not in tested and f'"{histogram["signal"]}"' in tested:
                histogram["signal"] = f'"{histogram["signal"]}"'
        for histogram in filter(None, [*details["distributions"], details["along_curve"]]):
            _add_missing(histogram, unit="pairs")
            if histogram.get("logarithmic"):
                _add_missing(histogram, bend=1.0)
            elif version < 3 and (edges := histogram.get("edges")):
                whole_numbers = edges[0] % 1 == 0.5 and set(np.diff(edges)) == {1}
                _add_missing(histogram, one_value_each=whole_numbers)


def _account_of(kind: str, listed: str, suspicion: str, reason: str) -> Json:
    """An older line of accounts, whose IDs were one text, such as "7, 8, 9 and 12 more"."""
    found = re.fullmatch(r"(.*?)(?: and ([\d,]+) more)?", listed, re.DOTALL)
    assert found is not None
    ids = found[1].split(", ")
    count = len(ids) + int((found[2] or "0").replace(",", ""))
    return {"kind": kind, "ids": ids, "count": count, "suspicion": suspicion, "reason": reason}


def upgrade_model(ids: Json, load: Callable[[str], Any]) -> Callable[[str], Any]:
    """Gives an older `ids.json` its `serving`, and returns a loader that also has the arrays that it names.

    An older run serves its model unblended, and falls back on a list that counts the items' weights.
    """
    if "serving" in ids:
        return load
    ids["serving"] = {"share": 0.0, "repeats": False, "arrays": ["trending_levels"]}

    def load_or_count(name: str) -> Any:
        if name != "trending_levels":
            return load(name)
        counts = np.bincount(load("pair_items"), load("pair_weights"), len(ids["items"]))
        return log_counts(counts / len(ids["users"]))

    return load_or_count


def _add_missing(record: Json, **defaults: object) -> None:
    """Adds to the record those of the defaults whose keys it lacks."""
    record.update({key: value for key, value in defaults.items() if key not in record})
