"""`report.html`: a run as one page, for a person who was not there."""

from typing import Any

Json = dict[str, Any]
