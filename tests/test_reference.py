"""The generated reference: it is current, and it leaves out nothing that is public."""

import inspect
import re

import pytest
from make_reference import PAGE, Reference, UndescribedError

import ruleagent
from ruleagent.cli import results
from surface import surface


@pytest.fixture(scope="module")
def sections():
    parts = re.split(r"(?m)^#+ `?(.*?)`?\n", PAGE.read_text("utf-8"))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == str(Reference()), "Run `make reference`."


def test_every_public_name_argument_and_flag_is_in_its_own_section(sections):
    shared = "".join(text for heading, text in sections.items() if heading.startswith("Options: "))
    for line in surface():
        if found := re.match(r"\$ (ruleagent \w+) (-[\w-]+)", line):
            heading, flag = found.groups()
            # A switch is named by one of its spellings.
            assert flag.removeprefix("--no").lstrip("-") in sections[heading], line
            assert re.search(rf"(?m)^\| `[^`]*{flag}[ ,`].*\w.* \|$", sections[heading] + shared), line
        elif found := re.fullmatch(r"([\w.]+)\((\w+)=\)", line):
            heading, argument = found.groups()
            assert re.search(rf"\b{argument}\b", sections[heading]) or argument in ("message", "parts"), line
        elif found := re.fullmatch(r"(\w+)\.(\w+)( = \w+)?", line):
            assert line in sections or f"| `{found[2]}` |" in sections[found[1]], line
        elif line.isidentifier():
            assert line in sections or f"`{line}`" in sections["Functions"], line


def test_no_word_of_a_docstring_is_lost_in_parsing(sections):
    for name in set(ruleagent.__all__) & set(sections):
        docstring = inspect.getdoc(getattr(ruleagent, name))
        # These are said once for all functions.
        own = re.sub(r"(?m)^(Args|Attributes):|^    (progress|\*\*options): .*(\n {8}.*)*", "", docstring)
        assert set(re.findall(r"\w+", own)) <= set(re.findall(r"\w+", sections[name])), name


def test_a_command_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr(results.app.registered_commands[0].callback, "__doc__", None)
    with pytest.raises(UndescribedError, match="ruleagent explain has no description"):
        str(Reference())


def test_an_argument_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr("ruleagent.api.runs.load", lambda path, lazily=False: None)
    with pytest.raises(UndescribedError, match=r"load\(lazily\) has no description"):
        str(Reference())
