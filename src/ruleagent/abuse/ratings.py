"""Which column of a log holds ratings, if any does."""

import re

import numpy as np

from ruleagent.core.errors import InputError, no_such_column
from ruleagent.core.settings import NO_COLUMN, Settings
from ruleagent.data.events import Events
from ruleagent.data.values import Numbers
from ruleagent.io.column_names import squeeze

_PLAIN = re.compile("ratings?|stars?|score|overall")
# As the last word of a longer name, unless it is a summary of many.
_ENDING = re.compile(r"(?:[\W_](?i:ratings?|stars)|[a-z](?:Ratings?|Stars))$")
_SUMMARY = re.compile("avg|average|mean|median|count|num|total|age")
# Steps of a scale: where the name says that it is one, and where the columns have no names.
_MOST_STEPS, _MOST_UNNAMED_STEPS = 101, 11


def rating_column(events: Events, settings: Settings, has_header: bool) -> str | None:
    if (name := settings.rating_col) is not None:
        if name != NO_COLUMN and name not in events.columns:
            raise no_such_column(name, events.columns)
        if name != NO_COLUMN and not isinstance(events.columns[name], Numbers):
            raise InputError(
                f"{name} holds text, so it is no rating. Pass another --rating-col, or '' for none."
            )
        return name or None
    others = (*events.roles.names, *events.origins, *events.ignored(settings.ignore))
    plain = [name for name in events.columns if not has_header or _PLAIN.fullmatch(squeeze(name))]
    longer = [name for name in events.columns if _ENDING.search(name) and not _SUMMARY.search(squeeze(name))]
    scales = (
        name
        for name in (*plain, *longer)
        if name not in others
        and isinstance(values := events.columns[name], Numbers)
        and 1 < len(np.unique(values.values)) <= (_MOST_STEPS if has_header else _MOST_UNNAMED_STEPS)
    )
    return next(scales, None)
