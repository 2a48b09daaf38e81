"""Rule files as plain dicts and lists: their YAML, and the conversion of formats 1 and 2 to the newest.

The YAML has no aliases or repeated keys, and each curve stands on one line.
"""

import io
import os
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from ruleagent.core.errors import InputError, Private
from ruleagent.logs.formats.text import TextFile
from ruleagent.rules.conditions import conditions_within, signals_in
from ruleagent.rules.parser import parse_condition, quote_names
from ruleagent.rules.signals.behaviour import ITEM_AGES, RECENT_SHARE
from ruleagent.rules.signals.catalogue import FIT

# A whole rule file, or one of its rules.
Document = dict[str, Any]

# In characters, of up to 4 bytes each. It stops a log that was passed by mistake from being parsed.
_LARGEST_FILE = 2_000_000
_TEXT_KEYS = ("id", "label", "why", "user", "item", "time")
# For each format, the bare names that are columns there, and signals in the newest.
_COLUMNS_IN_FORMAT = {1: (FIT.name, *ITEM_AGES), 2: ITEM_AGES, 3: ()}
_KEYS_OF_FORMAT_3 = ("drop", "horizon", "repeats", "value", "candidates")


class _RuleLoader(yaml.SafeLoader):
    """A YAML loader that refuses aliases and repeated keys, and keeps ids, labels and names as text."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few aliases can expand to billions of rules.
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases (*name) are not supported; write the value out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, value in node.value:
            # Or the id 1.10 would be 1.1, and the column no would be false.
            if key.value in _TEXT_KEYS and value.id == "scalar" and not value.tag.endswith(":null"):
                value.tag = "tag:yaml.org,2002:str"
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.YAMLError(f"a key is repeated in the block at line {node.start_mark.line + 1}")
        return mapping


class _RuleDumper(yaml.SafeDumper):
    """A YAML dumper that writes a tuple on one line."""


_RuleDumper.add_representer(
    tuple, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)


def read_rule_text(path: str | os.PathLike[str]) -> str:
    """The text of a rule file, in whichever encoding it has. A file that is too large is not read whole."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(4 * _LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read the rule file {path} ({error}). Check the path.") from None
    text = TextFile(partial(io.BytesIO, data), str(path)).detect_encoding()
    return "".join(block for _, block in text.blocks())


def load_yaml(text: str, name: str) -> Document:
    """Parses the text of a rule file into a dict that has `format_version` and `rules`."""
    if len(text) > _LARGEST_FILE:
        raise InputError(
            f"{name} has over {_LARGEST_FILE:,} characters, the limit for rules. Check the path."
        )
    try:
        document = yaml.load(text, _RuleLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        # It quotes the file, which may be a log that was passed by mistake.
        problem = Private(" ".join(str(error).replace('in "<unicode string>", ', "at ").split()))
        tabs = " Indent with spaces, not tabs." * ("'\\t'" in problem.text)
        raise InputError(f"{name} is not valid YAML: ", problem, tabs) from None
    if not isinstance(document, dict) or not {"rules", "drop"} & document.keys():
        raise InputError(f"{name} is not a rule file. It needs 'format_version: 3' and a list of 'rules'.")
    if document.setdefault("format_version", 1) == 1:
        # In format 1, a child does not take its parent's kind.
        for rule in _walk_rules(document.get("rules")):
            rule.setdefault("kind", "noisy")
    return document


def line_number_of(text: str, path: tuple[int | str, ...]) -> int:
    """The line of YAML that has the value at these keys and indices, or else its nearest written parent."""
    node: Any = yaml.compose(text, _RuleLoader)
    for step in path:
        if isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == step), node)
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
    return int(node.start_mark.line) + 1


def dump_yaml(document: Document) -> str:
    """Writes a rule file's content as YAML, with each curve and each list of side columns on one line."""
    for table in document.get("side_tables", {}).values():
        table["columns"] = tuple(table["columns"])
    document["rules"] = [_compact_rule(rule, "noisy") for rule in document.pop("rules", ())]
    return yaml.dump(document, Dumper=_RuleDumper, sort_keys=False, allow_unicode=True, width=110)


def _compact_rule(rule: Document, parent_kind: str) -> Document:
    """A rule as it is written: without a kind that it would inherit, and with whole numbers as integers."""
    kind = rule.pop("kind", "noisy")
    if "curve" in rule:
        rule["curve"] = tuple([_int_if_whole(number) for number in point] for point in rule["curve"])
    if "half_life" in rule:
        rule["half_life"] = _int_if_whole(rule["half_life"])
    if "children" in rule:
        rule["children"] = [_compact_rule(child, kind) for child in rule["children"]]
    return rule if kind == parent_kind else {"id": rule["id"], "kind": kind} | rule


def _int_if_whole(number: float) -> float:
    return int(number) if float(number).is_integer() else float(number)


def _walk_rules(rules: object) -> Iterator[Document]:
    """Every rule, each parent before its children. What is malformed is left for validation to find."""
    for rule in rules if isinstance(rules, list | tuple) else ():
        if isinstance(rule, dict):
            yield rule
            yield from _walk_rules(rule.get("children"))


def upgrade_rules(document: Document) -> list[Document]:
    """Converts the validated rules of a file of format 1 or 2 to the newest format, with the same weights."""
    version, rules = document["format_version"], list(document.get("rules", ()))
    _refuse_features_of_later_formats(document)
    names = _COLUMNS_IN_FORMAT[version]
    for rule in _walk_rules(rules):
        rule |= {key: quote_names(rule[key], names) for key in ("when", "by") if rule.get(key)}
        if found := rule.get("found"):
            values = found.get("percentiles", {})
            found["percentiles"] = {quote_names(key, names): value for key, value in values.items()}
    # Format 1 takes the lowest weight of all the trees. That is their product, unless two have fractions.
    fractional = (any(0 < (rule.get("weight") or 0) < 1 for rule in _walk_rules([tree])) for tree in rules)
    if version > 1 or sum(fractional) <= 1:
        return rules
    taken = {rule["id"] for rule in _walk_rules(rules)}
    group_id = next(name for n in count(1) if (name := "all" if n == 1 else f"all{n}") not in taken)
    return [{"id": group_id, "label": "The lowest weight of these decides", "children": rules}]


def _refuse_features_of_later_formats(document: Document) -> None:
    version = document["format_version"]
    needed, feature = next(_features_after_format_1(document), (1, ""))
    if needed > version:
        now, then = _COLUMNS_IN_FORMAT[version], _COLUMNS_IN_FORMAT[needed]
        names = " or ".join(name for name in now if name not in then)
        multiply = "The factors of top-level rules then multiply, where now the lowest decides, and a bare"
        raise ValueError(
            f"{feature}, which needs format {needed}. {'Add' if version == 1 else 'Write'} "
            f"'format_version: {needed}'. {multiply if version == 1 else 'Then a bare'} {names} is the "
            "signal, not a column"
        )


def _features_after_format_1(document: Document) -> Iterator[tuple[int, str]]:
    """What a file uses that format 1 lacks, each with the format that it needs. The newest come first."""
    rules = list(_walk_rules(document.get("rules")))
    for rule in rules:
        tests = (rule.get("when"), rule.get("by") and f"{rule['by']} > 0")
        signals = signals_in(map(parse_condition, filter(None, tests)))
        if rule.get("half_life"):
            yield 3, f"rule {rule['id']} has a half_life"
        if rule.get("by") and not (rule.get("half_life") or rule.get("curve")):
            yield 3, f"rule {rule['id']} has 'by' but no curve"
        if rule.get("kind") == "weak":
            yield 3, f"rule {rule['id']} is of the kind weak"
        if any(map(conditions_within, signals)):
            yield 3, f"rule {rule['id']} has a condition in count(...)"
        if any(signal.name == RECENT_SHARE for signal in signals):
            yield 3, f"rule {rule['id']} reads {RECENT_SHARE}"
    yield from ((3, f"there is the key {key}") for key in _KEYS_OF_FORMAT_3 if document.get(key))
    for rule in rules:
        if rule.get("curve"):
            yield 2, f"rule {rule['id']} has a curve"
        if rule.get("kind") in ("stale", "balance"):
            yield 2, f"rule {rule['id']} is of the kind {rule['kind']}"
        if (rule.get("weight") or 0) > 1:
            yield 2, f"rule {rule['id']} has a weight above 1"
        if (rule.get("found") or {}).get("mean_factor") is not None:
            yield 2, f"rule {rule['id']} has a mean_factor"
