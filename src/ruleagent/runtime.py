"""Release 1 documented these two under this path."""

from ruleagent.core.random_streams import generator, stream

__all__ = ["generator", "stream"]
