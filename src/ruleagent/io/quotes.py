"""Whether a text table quotes its cells. Many do not, and there a quote is a sign like any other."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from ruleagent.core.errors import InputError
from ruleagent.io.text import LONGEST_LINE

# A quoted cell has swallowed rows if more than this share of its lines are as wide as the table.
_ROW_LIKE = 0.7
_MOST_LINES_BY_CHANCE = 2

Blocks = Iterable[tuple[int, str]]


class Quotes:
    def __init__(self, separator: str, width: int) -> None:
        self._separator, self._width = separator, width
        opens, ends, inside = rf'"(?<![^{separator}\n]")', rf"(?= *[{separator}\n])", r'(?:[^"\n]++|"")*+'
        self._plain = re.compile(f'{opens}{inside}"{ends}')
        # It passes over the cells that are quoted within one line, to the next quote of any other kind.
        self._odd = re.compile(
            rf'(?:[^"]++|{self._plain.pattern})*+'
            rf'(?:(?P<odd>{opens}(?P<cell>(?:[^"]++|"")*+)(?P<closed>"(?P<whole>{ends})?)?|")|\Z)'
        )

    def are_used(self, sample: list[str], blocks: Blocks) -> bool:
        """A writer that quotes does so in most lines, or where a cell needs it; and leaves none astray."""
        if 2 * sum(bool(self._plain.search(line + "\n")) for line in sample) > len(sample):
            return True
        found: Counter[str] = Counter()
        for _, block, odd in self.whole_rows(blocks):
            found.update(self._kind_of(each) for each in odd)
            cells = self._plain.findall(block) if '"' in block else ()
            found["needed"] += sum(self._separator in cell or '""' in cell[1:-1] for cell in cells)
        stray = found["stray"] + found["unclosed"] + found["swallows rows"]
        if self._separator == "\t":
            return found["needed"] > stray or not stray + found["inches"]
        return bool(found["needed"]) or not stray

    def doubts(self, odd: list[re.Match[str]], first_line: int, name: str) -> list[str]:
        """In a file that quotes. A cell that has surely swallowed rows is an error."""
        suspects = [each for each in odd if self._kind_of(each) in ("unclosed", "swallows rows")]
        sure = [
            each
            for each in suspects
            if each["whole"] is None or each["cell"].count("\n") > _MOST_LINES_BY_CHANCE
        ]
        if not suspects:
            return []
        first = (sure or suspects)[0]
        line = first_line + first.string.count("\n", 0, first.start("odd"))
        if sure:
            raise InputError(
                f"{name} cannot be read from line {line} on. Close or remove the stray quote there."
            )
        return [f"A quoted cell holds what look like rows, at line {line} of {name}."]

    def _kind_of(self, odd: re.Match[str]) -> str:
        if odd["cell"] is None:
            return "inches"
        if odd["whole"] is None:
            return "unclosed" if "\n" in odd["cell"] else "stray"
        if '""' in odd["cell"]:
            return "needed"
        text = odd.string
        lines = text[text.rfind("\n", 0, odd.start("odd")) + 1 : text.find("\n", odd.end())].split("\n")
        rows = sum(line.count(self._separator) == self._width - 1 for line in lines)
        return "swallows rows" if rows > _ROW_LIKE * sum(map(bool, lines)) else "needed"

    def whole_rows(
        self, blocks: Blocks, quoted: bool = True
    ) -> Iterator[tuple[int, str, list[re.Match[str]]]]:
        """The blocks, cut again so that none ends within quotes, each with its odd quotes."""
        line, rest = 0, ""
        for first, block in blocks:
            line, text = line if rest else first, rest + block
            odd, cut = self._odd_in(text) if quoted else [], len(text)
            while odd and odd[-1].end() >= cut and len(odd[-1]["odd"]) < LONGEST_LINE:
                cut = text.rfind("\n", 0, odd.pop().start("odd")) + 1
            if cut:
                yield line, text[:cut], odd
            if rest := text[cut:]:
                line += text.count("\n", 0, cut)
        if rest:
            yield line, rest, self._odd_in(rest)

    def _odd_in(self, text: str) -> list[re.Match[str]]:
        return [each for each in self._odd.finditer(text) if each["odd"]] if '"' in text else []
