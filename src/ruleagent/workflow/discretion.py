"""Errors and notes are written for a log's owner, and may quote its cells. A model gets them without."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ruleagent.agent.tools.privacy import LEAST_USERS, users_of_each_label, withheld_columns
from ruleagent.core.errors import InputError
from ruleagent.data.values import Texts
from ruleagent.io.reading import open_log
from ruleagent.workflow.reading import Inputs
from ruleagent.workflow.request import Request

_QUOTED = re.compile(r"""(?<!\w)'((?:[^'\\]|\\.|'')*)'|(?<!\w)"((?:[^"\\]|\\.)*)\"""")
_RANGE = re.compile(r"(\S+) runs from \S+ to \S+")
_OF_THE_CALLERS_OWN_TEXT = "Cannot read the condition"


class Discretion:
    """It lets through only the quotes that it knows: names of columns, categories, and the caller's words."""

    def __init__(self, request: Request, call_as_json: str) -> None:
        self._request, self._call = request, call_as_json
        self._known, self._shown_columns = set[str](), set[str]()

    def learn_from(self, inputs: Inputs) -> None:
        columns, hidden = inputs.pairs.events.columns, withheld_columns(inputs.pairs)
        self._known |= set(columns)
        self._shown_columns = set(columns) - {*hidden, *self._request.settings.ignore}
        for values in (columns[name] for name in self._shown_columns):
            if isinstance(values, Texts):
                common = users_of_each_label(values, inputs.pairs) >= LEAST_USERS
                self._known |= set(values.labels.filter(common).to_pylist())

    def without_cells(self, text: str) -> str:
        def vetted(quote: re.Match[str]) -> str:
            inner = quote[1] or quote[2] or ""
            as_given = re.escape(json.dumps(inner, ensure_ascii=False)[1:-1])
            if inner in self._known or re.search(rf"(?<!\w){as_given}(?!\w)", self._call):
                return quote[0]
            # Advice may quote a whole condition.
            is_condition = quote[2] and re.match(r"(any\()?(\w+) [<>!=]", inner)
            return quote[0] if is_condition and is_condition[2] in self._shown_columns else "'...'"

        text = _RANGE.sub(lambda found: found[0] if found[1] in self._shown_columns else "", text)
        return _QUOTED.sub(vetted, text)

    @contextmanager
    def over_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self._request.settings.show_rows or str(error).startswith(_OF_THE_CALLERS_OWN_TEXT):
                raise
            for source in (self._request.log, *self._request.sides.values()):
                with suppress(InputError):
                    self._known |= set(next(iter(open_log(source)())).cells.column_names)
            raise InputError(self.without_cells(str(error))) from None
