"""A model's words for a rule. They are free, so long as its label states no number that the rule lacks."""

import re

from ruleagent.core.lines import one_line
from ruleagent.rules.editing import Tree, with_each
from ruleagent.rules.labels import Vocabulary, label_of
from ruleagent.rules.schema import Rule, factors_of, paths

_LONGEST_LABEL, _LONGEST_WHY = 120, 300
_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?")


def worded(
    path: tuple[Rule, ...], label: str | None, why: str | None, vocabulary: Vocabulary
) -> tuple[Rule, str | None]:
    """The path's last rule with these words; and a remark, if some were not taken."""
    rule, label, remark = path[-1], one_line(label or "", _LONGEST_LABEL), None
    own = [
        label_of(path, vocabulary),
        *(f"{each.when} {each.by} {each.curve} {each.half_life}" for each in path),
    ]
    true = {*_numbers_in(" ".join(own)), *factors_of(rule), *(1 - each for each in factors_of(rule))}
    if "?" in label or not _numbers_in(label) <= {round(each * by, 6) for each in true for by in (1, 100)}:
        label, remark = "", f"The label {label!r} was not taken, as its numbers are not the rule's."
    words = {"label": label, "why": one_line(why or "", _LONGEST_WHY)}
    return rule.model_copy(update={key: text for key, text in words.items() if text}), remark


def _numbers_in(text: str) -> set[float]:
    return {round(float(each.replace(",", "")), 6) for each in _NUMBER.findall(text)}


def with_words_of(tree: Tree, then: Tree, now: Tree) -> Tree:
    """`tree` was made from `then`, whose rules have since been given the words of `now`."""
    latest = {_own(old[-1]): new[-1] for old, new in zip(paths(then), paths(now), strict=True)}
    untouched = (path[-1] for path in paths(tree) if _own(path[-1]) in latest)
    return with_each(tree, {rule.id: latest[_own(rule)] for rule in untouched})


def _own(rule: Rule) -> str:
    return rule.model_dump_json(exclude={"children"})
