"""Spark frames: their columns, and a sample of whole users. No other user's rows reach the driver."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pyarrow as pa

from ruleagent.core.errors import InputError
from ruleagent.core.settings import Settings
from ruleagent.logs.formats.records import Leaf, find_leaves
from ruleagent.logs.formats.table import RawTable
from ruleagent.logs.inference import Hints
from ruleagent.logs.roles import Roles, find_roles

# The range of users' hashes. It is fine enough for any share, and a double holds it exactly.
_BUCKETS = 2**40
SPARK_FRAME = "the Spark frame"


def with_plain_names(frame: Any) -> tuple[Any, dict[str, str]]:
    """The frame with its columns renamed c0, c1, ..., and each old name's new one."""
    # Spark reads dots and quotes in a name as syntax, and ignores its case.
    stored = {name: f"c{number}" for number, name in enumerate(frame.columns)}
    if len(stored) < len(frame.columns):
        raise InputError(f"Two columns of {SPARK_FRAME} share a name. Give each its own.")
    return frame.toDF(*stored.values()), stored


def roles_of(frame: Any, settings: Settings) -> tuple[Roles, list[str]]:
    """Finds a Spark frame's user, item and time columns from names and types alone, with notes on guesses."""
    return find_roles(*_schema_as_table(frame, settings), settings, is_whole=False)


def _schema_as_table(frame: Any, settings: Settings) -> tuple[RawTable, dict[str, Leaf]]:
    """A table with a Spark frame's columns and no rows, and all its columns and nested fields by name."""

    def arrow_type(own: Any) -> pa.DataType:
        if own.typeName() == "struct":
            return pa.struct({field.name: arrow_type(field.dataType) for field in own})
        if own.typeName() == "array":
            return pa.list_(arrow_type(own.elementType))
        return pa.timestamp("us") if own.typeName().startswith("timestamp") else pa.string()

    empty = [pa.array([], arrow_type(field.dataType)) for field in frame.schema]
    head = RawTable.of(pa.table(empty, list(with_plain_names(frame)[1])), SPARK_FRAME)
    named = filter(None, (settings.user_col, settings.item_col, settings.time_col))
    unlisted = dict.fromkeys(_fields_outside_schema(frame, named), Leaf(pa.array([], pa.string())))
    return head, find_leaves(head) | unlisted


def _fields_outside_schema(frame: Any, names: Iterable[str]) -> list[str]:
    """Those of `names` that could be fields of a map or of JSON text, which no schema lists."""
    records = tuple(f"{name}." for name, kind in frame.dtypes if kind.startswith(("string", "map")))
    return [name for name in names if name.startswith(records) and name not in frame.columns]


def unnested_frame(frame: Any, settings: Settings, hints: Hints) -> Any:
    """The frame with the lists and records unnested that hold the roles, or a field that rules read."""
    from pyspark.sql import functions

    roles, leaves = roles_of(frame, settings)[0], _schema_as_table(frame, settings)[1]
    in_lists = {name for role in roles.names for name in leaves[role].lists}
    paths, depth = [leaves[name].path for name in roles.names], len(leaves[roles.item].lists)
    for name in (name for name in hints.tested if name in leaves):
        # No row is at hand to show which lists are parallel.
        parallel = name not in hints.searched and len(leaves[name].lists) == depth
        if parallel or {*leaves[name].lists} <= in_lists:
            paths.append(leaves[name].path)
    for names in zip_longest(*paths):
        plain, stored = with_plain_names(frame)
        opened = dict.fromkeys(filter(None, names))
        if lists := [stored[name] for name in opened if frame.schema[name].dataType.typeName() == "array"]:
            sizes = functions.array_distinct(functions.array(*map(functions.array_size, lists)))
            problem = f"The lists in {' and '.join(opened)} differ in length. Make them agree."
            checked = functions.when(functions.size(sizes) > 1, functions.raise_error(problem))
            element = functions.explode_outer(checked.otherwise(functions.arrays_zip(*lists)))
            plain = plain.withColumn("ra_element", element)
            cells = (plain["ra_element"][own].alias(own) if own in lists else own for own in stored.values())
            plain = plain.select(*cells)
        columns: dict[str, Any] = {}
        for name, own in stored.items():
            fields = getattr(plain.schema[own].dataType, "names", None) if name in opened else None
            columns |= {f"{name}.{key}": plain[own][key] for key in fields} if fields else {name: plain[own]}
        frame = plain.select(*columns.values()).toDF(*columns)
    for name in _fields_outside_schema(frame, (*roles.names, *hints.tested)):
        plain, stored = with_plain_names(frame)
        record = next(column for column in stored if name.startswith(f"{column}."))
        own = stored[record]
        text = functions.get_json_object(functions.to_json(functions.struct(own)), f"$.{own}")
        path = "".join(f"['{key}']" for key in name.removeprefix(f"{record}.").split("."))
        frame = plain.select("*", functions.get_json_object(text, f"${path}")).toDF(*stored, name)
    return frame


@dataclass(frozen=True)
class UserSample:
    """A random share of a Spark frame's users. It goes by hash, so held-out frames give the same users."""

    roles: Roles
    seed: int
    share: float

    @classmethod
    def of(cls, frame: Any, settings: Settings) -> "UserSample":
        """The sample that holds about `max_search_pairs` of the frame's pairs."""
        from pyspark.sql import functions

        (roles, _), (plain, stored) = roles_of(frame, settings), with_plain_names(frame)
        pair = functions.struct(stored[roles.user], stored[roles.item])
        pairs = plain.agg(functions.approx_count_distinct(pair, 0.02)).first()[0]
        return cls(roles, settings.seed, min(settings.max_search_pairs / max(pairs, 1), 1))

    def collect(self, frame: Any) -> pa.Table:
        """Brings the sampled users' rows to the driver, sorted by user, item and time."""
        plain, stored = with_plain_names(frame)
        if absent := [name for name in (self.roles.user, self.roles.item) if name not in stored]:
            raise InputError(f"There is no column {absent[0]!r} in {SPARK_FRAME}. Give it the log's columns.")
        keys = [stored[name] for name in self.roles.names if name in stored]
        sample = plain.where(self._is_sampled(plain[stored[self.roles.user]])).orderBy(*keys)
        return sample.toArrow().rename_columns(list(stored))

    def rest(self, frame: Any) -> Any:
        """The other users' rows, which stay on the cluster."""
        plain, stored = with_plain_names(frame)
        return plain.where(~self._is_sampled(plain[stored[self.roles.user]])).toDF(*stored)

    def _is_sampled(self, user: Any) -> Any:
        """A Spark condition on a user column: whether that user is in the sample."""
        from pyspark.sql import functions

        hashed = functions.xxhash64(functions.trim(user.cast("string")), functions.lit(self.seed))
        return functions.pmod(hashed, functions.lit(_BUCKETS)) < self.share * _BUCKETS
