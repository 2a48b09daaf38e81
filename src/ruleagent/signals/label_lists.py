"""Text whose cells list a few labels each, such as `Action|Horror`."""

import re

from ruleagent.data.values import Texts

_SEPARATOR, _WRAPPING = re.compile("[|;,]"), " []{}'\""


def listed_labels(values: Texts, most: int) -> list[str]:
    """Those that `contains` can test. There are none unless at most so many make up all the cells."""
    labels: set[str] = set()
    for cell in values.labels:
        labels.update(filter(None, (part.strip(_WRAPPING) for part in _SEPARATOR.split(cell.as_py()))))
        if len(labels) > most:
            return []
    if len(labels) >= len(values.labels) or not any(
        _SEPARATOR.search(each.as_py()) for each in values.labels
    ):
        return []
    # Within another label, as 3 is in 39, one would match more than it says.
    alone = (label for label in labels if sum(label in other for other in labels) == 1)
    return sorted(label for label in alone if any(map(str.isalpha, label)))
