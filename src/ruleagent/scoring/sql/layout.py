"""Writes a query as a person would lay it out: a clause on each line, filled to a width, with comments."""

import textwrap
from collections.abc import Iterable, Iterator
from itertools import pairwise

import sqlglot
from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

from ruleagent.logs.dialects import Dialect, Sql, comment_safe

WIDTH = 120
_INDENT = "  "
# A line breaks at the least depth of brackets, and there before the first of these that it has.
_BREAKS_BEFORE = (
    (TokenType.FROM, TokenType.WHERE),
    (TokenType.GROUP_BY, TokenType.HAVING, TokenType.ORDER_BY, TokenType.ON, TokenType.WHEN, TokenType.ELSE),
    (TokenType.THEN,),
    (TokenType.OR,),
    (TokenType.AND,),
)
_OPENING = (TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.CASE)
_CLOSING = (TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.END)
_OPERATORS = (TokenType.PLUS, TokenType.DASH, TokenType.STAR, TokenType.SLASH)


def lay_out(query: exp.Query, dialect: Dialect, heading: Iterable[str]) -> str:
    """The query's text. Only a name or a constant that is itself too long makes a line over `WIDTH`."""
    layout, lines = _Layout(dialect), [line for text in heading for line in _comment(text, "")]
    for number, step in enumerate(query.ctes):
        kind = "AS MATERIALIZED" if dialect.materializes(step) else "AS"
        purpose = " ".join(step.comments or ())
        lines.append(f"{'),' if number else 'WITH'} {step.alias} {kind} (  -- {purpose}")
        lines += layout.query(step.this, _INDENT)
    return "\n".join([*lines, ")", *layout.query(query, ""), ""])


def _comment(text: str, indent: str) -> list[str]:
    start = f"{indent}-- "
    return textwrap.wrap(comment_safe(text), WIDTH, initial_indent=start, subsequent_indent=start)


def _comments_within(node: Sql, indent: str) -> list[str]:
    return [line for part in node.walk() for text in part.comments or () for line in _comment(text, indent)]


class _Layout:
    """Gives the lines of the parts of a query."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def query(self, query: exp.Query, indent: str) -> list[str]:
        if isinstance(query, exp.Union):
            union = indent + ("UNION" if query.args.get("distinct") else "UNION ALL")
            return [*self.query(query.this, indent), union, *self.query(query.expression, indent)]
        lines = [line for text in query.comments or () for line in _comment(text, indent)]
        lines += self._outputs(query, indent)
        joins = query.args.get("joins") or ()
        clauses = [query.args["from_"], *joins, *map(query.args.get, ("where", "group", "having", "limit"))]
        texts = [self._text(clause) for clause in clauses if clause]
        if query.selects == [exp.Star()] and len(line := " ".join([lines[-1], *texts])) <= WIDTH:
            return [*lines[:-1], line]
        if len(line := indent + " ".join(texts)) <= WIDTH:
            return [*lines, line]
        return lines + [line for text in texts for line in self._wrap(text, indent)]

    def _outputs(self, query: exp.Query, indent: str) -> list[str]:
        """The SELECT clause. Outputs share a line while they fit, unless they have a comment."""
        lines, inner = (
            [indent + ("SELECT DISTINCT" if query.args.get("distinct") else "SELECT")],
            indent + _INDENT,
        )
        is_open = True
        for number, output in enumerate(query.selects, 1):
            comma, comments = "," * (number < len(query.selects)), _comments_within(output, inner)
            text = self._text(output) + comma
            if is_open and not comments and len(line := f"{lines[-1]} {text}") <= WIDTH:
                lines[-1] = line
                continue
            case = output.unalias().find(exp.Case)
            if case and sum(bool(branch.args["true"].comments) for branch in case.args["ifs"]) > 1:
                own = list(self._branches(text, case, inner))
            else:
                own = [*comments, *self._wrap(text, inner)]
            lines += own
            is_open = len(own) == 1
        return lines

    def _branches(self, text: str, case: exp.Case, indent: str) -> Iterator[str]:
        """The lines of an output whose `case` has a rule in each branch, under its comment."""
        opening, _, closing = text.partition(self._text(case))
        yield f"{indent}{opening}CASE"
        for branch in case.args["ifs"]:
            yield from _comments_within(branch, indent + _INDENT)
            written = f"WHEN {self._text(branch.this)} THEN {self._text(branch.args['true'])}"
            yield from self._wrap(written, indent + _INDENT)
        yield f"{indent}END{closing}"

    def _text(self, node: Sql) -> str:
        return self._dialect.write(node, pretty=False).strip()

    def _wrap(self, text: str, indent: str) -> list[str]:
        """Breaks SQL between its tokens, so never within a name or a constant."""
        if len(indent + text) <= WIDTH:
            return [indent + text]
        costs, depth = dict[int, tuple[int, int]](), 0
        for before, token in pairwise(sqlglot.tokenize(text, self._dialect.name)):
            depth += (before.token_type in _OPENING) - (before.token_type in _CLOSING)
            if text[before.end + 1] == " " or before.token_type == TokenType.L_PAREN:
                costs[before.end + 1] = _cost_of_break(before, token, depth)
        return _fill(text, 0, len(text), costs, indent)


def _cost_of_break(before: Token, token: Token, depth: int) -> tuple[int, int]:
    """Orders the places at which a line may break. The lower, the better."""
    for rank, kinds in enumerate(_BREAKS_BEFORE):
        if token.token_type in kinds:
            return depth, rank
    if before.token_type == TokenType.COMMA:
        return depth, len(_BREAKS_BEFORE)
    if token.token_type in _OPERATORS and before.token_type not in _OPENING:
        return depth, len(_BREAKS_BEFORE) + 1
    if token.token_type == TokenType.OVER:
        return depth, len(_BREAKS_BEFORE) + 2
    # Anywhere else is a last resort.
    return depth + WIDTH, int(before.token_type != TokenType.L_PAREN)


def _fill(text: str, start: int, end: int, costs: dict[int, tuple[int, int]], indent: str) -> list[str]:
    """The lines of a span of the text: it is cut at its best places, and the pieces fill each line."""
    inside = {place: cost for place, cost in costs.items() if start < place < end}
    if not inside or len(indent + text[start:end].strip()) <= WIDTH:
        return [indent + text[start:end].strip()]
    least, lines, is_open = min(inside.values()), list[str](), False
    for first, last in pairwise([start, *(place for place in inside if inside[place] == least), end]):
        if is_open and len(lines[-1] + text[first:last]) <= WIDTH:
            lines[-1] += text[first:last]
        else:
            own = _fill(text, first, last, inside, indent + _INDENT * bool(lines))
            lines, is_open = lines + own, len(own) == 1
    return lines
