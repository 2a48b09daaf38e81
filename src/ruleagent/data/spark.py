"""Spark frames: their columns, and a sample of whole users. No other user's rows reach the driver."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.data.roles import Roles, find_roles
from ruleagent.io.nested import leaves_of
from ruleagent.io.table import RawTable

_BUCKETS = 2**40
SPARK_FRAME = "the Spark frame"


def with_plain_names(frame: Any) -> tuple[Any, dict[str, str]]:
    """Spark reads dots and quotes in a name as syntax, and ignores its case. So columns go by number."""
    stored = {name: f"c{number}" for number, name in enumerate(frame.columns)}
    if len(stored) < len(frame.columns):
        raise InputError(f"Two columns of {SPARK_FRAME} share a name. Give each its own.")
    return frame.toDF(*stored.values()), stored


def roles_of(frame: Any, settings: Settings) -> tuple[Roles, list[str]]:
    """From names and types alone."""
    kinds = [pa.timestamp("us") if kind.startswith("timestamp") else pa.string() for _, kind in frame.dtypes]
    empty = pa.table([pa.array([], kind) for kind in kinds], list(with_plain_names(frame)[1]))
    head = RawTable.of(empty, SPARK_FRAME)
    return find_roles(head, leaves_of(head), settings)


@dataclass(frozen=True)
class UserSample:
    """The users whose hash falls in a share of its range, to which held-out frames are cut too."""

    roles: Roles
    seed: int
    share: float

    @classmethod
    def of(cls, frame: Any, settings: Settings) -> "UserSample":
        from pyspark.sql import functions

        (roles, _), (plain, stored) = roles_of(frame, settings), with_plain_names(frame)
        pair = functions.struct(stored[roles.user], stored[roles.item])
        pairs = plain.agg(functions.approx_count_distinct(pair, 0.02)).first()[0]
        return cls(roles, settings.seed, min(settings.max_search_pairs / max(pairs, 1), 1))

    def collect(self, frame: Any) -> pa.Table:
        plain, stored = with_plain_names(frame)
        if absent := [name for name in (self.roles.user, self.roles.item) if name not in stored]:
            raise InputError(f"There is no column {absent[0]!r} in {SPARK_FRAME}. Give it the log's columns.")
        keys = [stored[name] for name in self.roles.names if name in stored]
        sample = plain.where(self._holds(plain[stored[self.roles.user]])).orderBy(*keys)
        return sample.toArrow().rename_columns(list(stored))

    def rest(self, frame: Any) -> Any:
        """The other users' rows, which stay on the cluster."""
        plain, stored = with_plain_names(frame)
        return plain.where(~self._holds(plain[stored[self.roles.user]])).toDF(*stored)

    def _holds(self, user: Any) -> Any:
        from pyspark.sql import functions

        hashed = functions.xxhash64(functions.trim(user.cast("string")), functions.lit(self.seed))
        return functions.pmod(hashed, functions.lit(_BUCKETS)) < self.share * _BUCKETS
