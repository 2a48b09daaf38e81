"""Spark frames: their columns, and a sample of whole users. No other user's rows reach the driver."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pyarrow as pa

from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.logs.formats.nested import Leaf, leaves_of
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.roles import Roles, find_roles
from ruleagent.logs.survey import Hints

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
    head, leaves = _columns_of(frame, settings)
    return find_roles(head, leaves, settings, is_whole=False)


def _columns_of(frame: Any, settings: Settings) -> tuple[RawTable, dict[str, Leaf]]:
    def kind(own: Any) -> pa.DataType:
        if own.typeName() == "struct":
            return pa.struct({field.name: kind(field.dataType) for field in own})
        if own.typeName() == "array":
            return pa.list_(kind(own.elementType))
        return pa.timestamp("us") if own.typeName().startswith("timestamp") else pa.string()

    names = list(with_plain_names(frame)[1])
    head = RawTable.of(
        pa.table([pa.array([], kind(field.dataType)) for field in frame.schema], names), SPARK_FRAME
    )
    leaves = leaves_of(head)
    named = (settings.user_col, settings.item_col, settings.time_col)
    return head, leaves | dict.fromkeys(
        _fields_in_text(frame, filter(None, named)), Leaf(pa.array([], pa.string()))
    )


def _fields_in_text(frame: Any, names: Iterable[str]) -> list[str]:
    """Those that could be fields of a map or of JSON text, which no schema lists."""
    records = tuple(f"{name}." for name, kind in frame.dtypes if kind.startswith(("string", "map")))
    return [name for name in names if name.startswith(records) and name not in frame.columns]


def unnested_frame(frame: Any, settings: Settings, hints: Hints) -> Any:
    """With the lists and records opened that hold the roles, and the columns that rules read beside them."""
    from pyspark.sql import functions

    roles, leaves = roles_of(frame, settings)[0], _columns_of(frame, settings)[1]
    in_lists = {name for role in roles.names for name in leaves[role].lists}
    tested = [name for name in hints.tested if name in leaves]
    # No row is at hand to show which lists run side by side.
    beside = [
        name
        for name in tested
        if name not in hints.searched and len(leaves[name].lists) == len(leaves[roles.item].lists)
    ]
    paths = [
        leaves[name].path
        for name in (*roles.names, *tested)
        if name in beside or {*leaves[name].lists} <= in_lists
    ]
    for names in zip_longest(*paths):
        plain, stored = with_plain_names(frame)
        opened = {name: plain[stored[name]] for name in names if name}
        if lists := [stored[name] for name in opened if frame.schema[name].dataType.typeName() == "array"]:
            sizes = functions.array_distinct(functions.array(*map(functions.array_size, lists)))
            uneven = functions.raise_error(
                f"The lists in {' and '.join(opened)} differ in length. Make them agree."
            )
            zipped = functions.when(functions.size(sizes) > 1, uneven).otherwise(functions.arrays_zip(*lists))
            plain = plain.withColumn("ra_element", functions.explode_outer(zipped))
            plain = plain.select(
                *(plain["ra_element"][own].alias(own) if own in lists else own for own in stored.values())
            )
        columns: dict[str, Any] = {}
        for name, own in stored.items():
            fields = getattr(plain.schema[own].dataType, "names", None) if name in opened else None
            columns |= (
                {f"{name}.{each}": plain[own][each] for each in fields} if fields else {name: plain[own]}
            )
        frame = plain.select(*columns.values()).toDF(*columns)
    for name in _fields_in_text(frame, (*roles.names, *hints.tested)):
        plain, stored = with_plain_names(frame)
        record = next(each for each in stored if name.startswith(f"{each}."))
        text = functions.get_json_object(
            functions.to_json(functions.struct(stored[record])), f"$.{stored[record]}"
        )
        path = "".join(f"['{each}']" for each in name.removeprefix(f"{record}.").split("."))
        frame = plain.select("*", functions.get_json_object(text, f"${path}")).toDF(*stored, name)
    return frame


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
