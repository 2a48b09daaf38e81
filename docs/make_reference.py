"""Writes reference.md from the package's signatures, docstrings and help. Run by `make reference`.

Griffe reads the source as it is written, so the page does not depend on the version of Python.
"""

import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import griffe
from typer.main import get_command

import ruleagent
from ruleagent.cli.main import app
from ruleagent.core.settings import Settings

PAGE = Path(__file__).with_name("reference.md")
_GENERAL = "General"
# The functions behind each command that has none of its own name.
_IN_PYTHON = {
    "demo": ["simulate_shop"],
    "handover": ["to_matrix", "to_recbole"],
    "explain": ["Run.explain"],
    "recommend": ["Run.recommend", "Run.recommend_for_items", "Run.recommend_all"],
    "report": ["Run.report"],
}
# Members that no docstring describes.
_MEMBERS = {
    "DriftError.result": "What `apply` would have returned.",
    "DropRule.id": "Unique text, which appears in `ra_rule`.",
    "DropRule.issue": "A kind of the audit's, or `other`. It appears in `ra_issue`.",
    "DropRule.label": "What is wrong with the rows, for their `ra_reason`.",
    "DropRule.when": "The condition, on single rows.",
    "DropRule.why": "The reason for it, for the reader.",
    "DropRule.author": "Names the language model that wrote it, if one did.",
    "DropRule.found": "What a run measured: the `share` of rows that it took.",
    "DropRule.condition": "`when`, parsed. Its form is private.",
    "LlmError.run": "The `Run` with the best rules up to then.",
    "Progress.kind": "`doing`, `result` or `note`.",
    "Progress.text": "The report, in words.",
    "Rule.id": "Unique text, which appears in `ra_rule`.",
    "Rule.kind": "Only `noisy` and `malicious` lower confidence. A child that names none has its parent's.",
    "Rule.label": "The rule in words.",
    "Rule.when": "The condition.",
    "Rule.weight": "The factor for the pairs that meet `when`. 0 removes the pair.",
    "Rule.by": "The column, signal or arithmetic that `curve` follows, or that is the factor.",
    "Rule.curve": "Points of `(value, factor)`, with rising values.",
    "Rule.half_life": "The factor halves each time `by` grows by this much.",
    "Rule.floor": "The least factor that `half_life` falls to.",
    "Rule.why": "The reason for it, for the reader.",
    "Rule.found": "What a run measured: `share`, `mean_factor` and `percentiles`.",
    "Rule.children": "The rules that it holds.",
    "RuleSet.format_version": "The format of the rule file.",
    "RuleSet.target": "The run's `target`.",
    "RuleSet.keep": "The run's `keep`.",
    "RuleSet.derive": "The run's `derive`.",
    "RuleSet.horizon": "The run's `horizon`, if one was passed.",
    "RuleSet.repeats": "The run's `repeats`.",
    "RuleSet.value": "The run's `value`.",
    "RuleSet.candidates": "The run's `candidates`.",
    "RuleSet.columns": "The user, item and time columns, and how dates and decimals were written.",
    "RuleSet.side_tables": "Each side table's ID and columns, and how its dates and decimals were written.",
    "RuleSet.reference": "The unweighted training from which loss signals are read.",
    "RuleSet.drop": "The drop rules, in the order in which they run.",
    "RuleSet.rules": "The top-level rules.",
    "RuleSet.to_yaml": "The text of the rule file.",
    "RuleSet.from_yaml": "The rules in the text of a rule file.",
    "RuleSet.read": "The rules in a rule file.",
    "Shop.log": "The product views.",
    "Shop.truth": "For each row: `real`, or the kind of noise that was planted, such as `misclick` or `fee`.",
    "Shop.target": "A `target` for this log, which does not give away the planted noise.",
    "Shop.items": "With `hidden`, each product's title. Pass it as `items`.",
    "TrainingData.weights": "Users by items. The weights have mean 1, and a pair of weight 0 has no entry.",
    "TrainingData.user_ids": "The ID of each row, as text. They differ from fit to fit.",
    "TrainingData.item_ids": "The ID of each column, likewise.",
    "TrainingData.seed": "For any randomness in the fit.",
    "simulate_shop.users": "How many shoppers there are, 20 or more.",
    "simulate_shop.items": "How many products there are, 50 or more.",
    "simulate_shop.seed": "The same seed gives the same shop.",
    "simulate_shop.hidden": "Add the two kinds of noise that the learner misses, and the table `items`.",
}


class UndescribedError(Exception):
    """Something public has no description."""


def described(name: str, text: str | None) -> str:
    if not (text and text.strip()):
        raise UndescribedError(f"{name} has no description. Give it a docstring or a help text.")
    return text


def prose(text: str) -> str:
    """Each paragraph and each item of a list on one line, with flags as code."""
    unwrapped = re.sub(r"(?<!\n)\n(?!\n|- ) *", " ", inspect.cleandoc(text))
    return re.sub(r"`[^`]*`|(--[a-z]+(?:-[a-z]+)*)", lambda at: f"`{at[1]}`" if at[1] else at[0], unwrapped)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if there are no rows."""
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", *lines]) if lines else ""


def link(text: str, heading: str) -> str:
    return f"[{text}](#{re.sub(r'[^a-z0-9_ -]', '', heading.lower()).replace(' ', '-')})"


def links(names: Iterable[str]) -> str:
    return ", ".join(link(f"`{name}`", name) for name in names)


def group_link(group: str) -> str:
    return link(group, f"Options: {group}")


@dataclass(frozen=True)
class Flag:
    """A command's option or argument."""

    name: str
    spellings: tuple[str, ...]
    value: str
    default: str
    required: bool
    help: str
    group: str

    @classmethod
    def all_of(cls, command: Any) -> list["Flag"]:
        declared = inspect.signature(command.callback).parameters
        # Each is `Annotated`, with its type first.
        return [cls._of(flag, get_args(declared[flag.name].annotation)[0]) for flag in command.params]

    @classmethod
    def _of(cls, given: Any, hint: Any) -> "Flag":
        spellings = () if given.param_type_name == "argument" else (*given.opts, *given.secondary_opts)
        choices = [get_args(kind) for kind in (hint, *get_args(hint)) if get_origin(kind) is Literal]
        value = given.metavar or "|".join(choices[0] if choices else ())
        if hint is bool:
            default = "on" if given.default else ""
        else:
            default = "" if given.default is None else f"`{given.default}`"
        text = prose(described(spellings[0] if spellings else value, given.help))
        return cls(
            given.name, spellings, value, default, given.required, text, given.rich_help_panel or _GENERAL
        )

    @property
    def label(self) -> str:
        """Of a switch that is on by default, the spelling that turns it off."""
        return self.spellings[-1 if self.default == "on" else 0]

    @property
    def usage(self) -> str:
        return f"{', '.join(self.spellings)} {self.value}".strip()


def flag_table(flags: Iterable[Flag]) -> str:
    rows = [(f"`{flag.usage}`", flag.default, flag.help) for flag in flags]
    if any(default for _, default, _ in rows):
        return table(("Option", "Default", "Meaning"), rows)
    return table(("Option", "Meaning"), [(usage, text) for usage, _, text in rows])


@dataclass(frozen=True)
class Docstring:
    """Its text, and the sections of Google's style."""

    text: str
    # Of `Args` and `Attributes`.
    names: dict[str, str]
    closing: list[str]

    @classmethod
    def of(cls, member: griffe.Object | griffe.Alias) -> "Docstring":
        texts, names, closing = [], dict[str, str](), []
        sections = (
            member.docstring.parse("google", returns_multiple_items=False, returns_named_value=False)
            if member.docstring
            else []
        )
        for section in sections:
            if isinstance(section, griffe.DocstringSectionText):
                texts.append(prose(section.value))
            elif isinstance(section, griffe.DocstringSectionReturns):
                closing += [f"**Returns:** {prose(entry.description)}" for entry in section.value]
            elif isinstance(section, griffe.DocstringSectionRaises):
                closing += [
                    f"**Raises** {links([str(entry.annotation)])}: {prose(entry.description)}"
                    for entry in section.value
                ]
            else:
                names |= {entry.name: prose(entry.description) for entry in section.value}
        return cls("\n\n".join(texts), names, closing)


def signature(name: str, function: Any, returns: object) -> str:
    """Without the arguments' types, most of which are private aliases."""
    given = [
        argument for argument in inspect.signature(function).parameters.values() if argument.name != "self"
    ]
    bare = inspect.Signature([argument.replace(annotation=argument.empty) for argument in given])
    line = f"{name}{bare}" + ("" if str(returns) in ("Any", "None", "object") else f" -> {returns}")
    return f"```python\n{textwrap.fill(line, 96, subsequent_indent='    ', break_on_hyphens=False)}\n```"


class Reference:
    def __init__(self) -> None:
        root: Any = get_command(app)
        self._root = root
        self._flags = {name: Flag.all_of(command) for name, command in self._root.commands.items()}
        uses = Counter(flag for flags in self._flags.values() for flag in flags)
        # In the order of `discover --help`, and then of the other commands.
        self._shared = {
            flag.name: flag
            for flag in (*self._flags["discover"], *uses)
            if not flag.required and (uses[flag] > 1 or flag.name in Settings.model_fields)
        }
        self._groups = list(dict.fromkeys(flag.group for flag in self._shared.values()))
        self._package = griffe.load("ruleagent", search_paths=[Path(ruleagent.__file__).parents[1]])
        public = dir(ruleagent)
        self._functions = [name for name in public if inspect.isfunction(getattr(ruleagent, name))]
        self._classes = [name for name in public if inspect.isclass(getattr(ruleagent, name))]

    def __str__(self) -> str:
        blocks = (*self._contents(), *self._commands(), *self._options(), *self._python())
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _contents(self) -> Iterator[str]:
        yield "# Reference"
        yield "`make reference` generates this page from the docstrings and help texts. Edit those, not this."
        yield "The [glossary](glossary.md) defines terms such as pair, signal, target and arm."
        yield table(
            ("Command", "What it does", "In Python"),
            (
                (link(f"`{name}`", f"ruleagent {name}"), self._help(name).split("\n")[0], self._behind(name))
                for name in self._flags
            ),
        )
        listed = {
            "Shared options": ", ".join(map(group_link, self._groups)),
            "Functions": links(self._functions),
            "Classes": links(self._classes),
        }
        yield "\n".join(f"- {link(heading, heading)}: {names}" for heading, names in listed.items())

    def _help(self, command: str) -> str:
        return prose(described(f"ruleagent {command}", self._root.commands[command].help))

    def _behind(self, command: str) -> str:
        return links([command] if command in self._functions else _IN_PYTHON.get(command, ()))

    def _commands(self) -> Iterator[str]:
        yield "## Commands"
        yield prose(self._root.epilog)
        yield flag_table(Flag.all_of(self._root))
        for name, flags in self._flags.items():
            yield f"### `ruleagent {name}`"
            needed = " ".join(flag.usage for flag in flags if flag.required)
            yield f"```text\n{f'ruleagent {name} {needed}'.strip()} [OPTIONS]\n```"
            yield self._help(name)
            if behind := self._behind(name):
                yield f"See also {behind}."
            shared = [flag for flag in flags if flag in self._shared.values()]
            yield flag_table(flag for flag in flags if flag not in shared)
            yield self._by_group([(flag.group, flag.label) for flag in shared])

    def _by_group(self, options: list[tuple[str, str]]) -> str:
        """Shared options are only named, with a link to where they are described."""
        named = {group: [f"`{name}`" for its, name in options if its == group] for group in self._groups}
        lines = [f"- {group_link(group)}: {', '.join(names)}" for group, names in named.items() if names]
        return "\n".join(["Shared options:", "", *lines]) if lines else ""

    def _options(self) -> Iterator[str]:
        yield "## Shared options"
        yield (
            "Each command and function names those that it takes. In Python, `--max-rules 4` is "
            "`max_rules=4`, and a repeatable option takes a list. A frame can stand for a table's file, and "
            f"a {links(['RuleSet'])} for a rule file."
        )
        for group in self._groups:
            yield f"### Options: {group}"
            yield flag_table(flag for flag in self._shared.values() if flag.group == group)

    def _python(self) -> Iterator[str]:
        yield "## Functions"
        yield (
            "Import these and the classes from `ruleagent`, whose `__version__` is the release. Where a "
            f"function takes `progress`, it calls that with a {links(['Progress'])} as the work goes on."
        )
        for name in self._functions:
            yield from self._function(name)
        yield "## Classes"
        for name in self._classes:
            yield from self._class(name)

    def _function(self, name: str) -> Iterator[str]:
        function, source = getattr(ruleagent, name), self._package[name]
        docstring = Docstring.of(source)
        own, shared = [], list[str]()
        for argument in inspect.signature(function).parameters.values():
            text = docstring.names.get(argument.name) or _MEMBERS.get(f"{name}.{argument.name}")
            if argument.kind is argument.VAR_KEYWORD:
                shared += get_args(argument.annotation)[0].__annotations__
            elif argument.name in self._shared and argument.kind is argument.KEYWORD_ONLY and not text:
                shared.append(argument.name)
            elif argument.name != "progress":
                own.append((f"`{argument.name}`", described(f"{name}({argument.name})", text)))
        yield f"### `{name}`"
        yield signature(name, function, source.returns)
        yield described(name, docstring.text)
        yield table(("Argument", "Meaning"), own)
        order = list(self._shared)
        yield self._by_group([(self._shared[key].group, key) for key in sorted(shared, key=order.index)])
        yield from docstring.closing

    def _class(self, name: str) -> Iterator[str]:
        kind, source = getattr(ruleagent, name), self._package[name]
        docstring = Docstring.of(source)
        members = {key: member for key, member in source.members.items() if not key.startswith("_")}
        yield f"### `{name}`"
        yield described(name, docstring.text)
        if issubclass(kind, Exception):
            bases = [base.__name__ for base in kind.__bases__]
            shown = [links([base]) if base in self._classes else f"`{base}`" for base in bases]
            yield f"Subclass of {' and '.join(shown)}."
        if hasattr(kind, "__members__"):
            yield table(("Member", "Value"), ((f"`{member.name}`", f"`{member.value}`") for member in kind))
            return

        def text_of(key: str) -> str:
            text = (
                Docstring.of(members[key]).text or docstring.names.get(key) or _MEMBERS.get(f"{name}.{key}")
            )
            return described(f"{name}.{key}", text)

        attributes = [key for key, member in members.items() if member.is_attribute]
        yield table(("Attribute", "Holds"), ((f"`{key}`", text_of(key)) for key in attributes))
        for key in (key for key, member in members.items() if member.is_function):
            yield f"#### `{name}.{key}`"
            yield signature(key, getattr(kind, key), members[key].returns)
            yield text_of(key)


if __name__ == "__main__":
    PAGE.write_bytes(str(Reference()).encode())
