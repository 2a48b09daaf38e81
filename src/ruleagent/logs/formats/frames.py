"""pandas, Polars and Arrow: in, and back out as the same kind. Neither library is imported unasked."""

import sys
from typing import Any

import pyarrow as pa

from ruleagent.core.arrays import Mask
from ruleagent.core.errors import InputError


def _is_frame_of(library: str, frame: Any) -> bool:
    return library in sys.modules and isinstance(frame, sys.modules[library].DataFrame)


def is_spark(frame: Any) -> bool:
    return "pyspark" in sys.modules and hasattr(type(frame), "sparkSession")


def frame_to_arrow(frame: Any) -> pa.Table:
    if is_spark(frame):
        raise InputError("This would collect a whole Spark frame. If it is small enough, pass its toArrow().")
    if _is_frame_of("pandas", frame):
        # An index with a name is data, such as the ID.
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        columns = [
            *frame.items(),
            *((name, frame.index.get_level_values(name).to_series()) for name in levels),
        ]
        table = pa.table([_series_to_arrow(each) for _, each in columns], [str(name) for name, _ in columns])
    elif _is_frame_of("polars", frame):
        # Arrow has no integers of 128 bits.
        table = frame.cast(
            {name: str for name, kind in frame.schema.items() if "Int128" in str(kind.base_type())}
        ).to_arrow()
    elif hasattr(frame, "__arrow_c_stream__") and not hasattr(frame, "dtype"):
        table = pa.table(frame)
    else:
        raise InputError(
            f"A {type(frame).__name__} is not a log. Pass a path, or a pandas, Polars or Arrow table."
        )
    if len(set(table.column_names)) < table.num_columns:
        raise InputError("Two columns of the data frame share a name. Give each its own.")
    return table


def _series_to_arrow(series: Any) -> pa.Array:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Python objects of mixed types.
        return pa.array(list(map(str, series)), pa.string(), mask=series.isna().to_numpy())


def like(frame: Any, table: pa.Table) -> Any:
    """`table` as the same kind of frame as `frame`."""
    if _is_frame_of("pandas", frame):
        return table.to_pandas()
    if _is_frame_of("polars", frame):
        return sys.modules["polars"].from_arrow(table)
    return table


def extend(frame: Any, table: pa.Table, added: list[str], rows: Mask | None = None) -> Any:
    """Some rows of `table`, which is `frame` plus the columns `added`, as the caller's kind of frame."""
    if _is_frame_of("pandas", frame) and len(frame):
        # Built on the caller's frame, to keep its index and its types.
        own = frame[[name for name in frame.columns if str(name) in table.column_names]]
        result = own.assign(**{name: table[name].to_pandas().array for name in added})
        return result if rows is None else result[rows]
    return like(frame, table if rows is None else table.filter(rows))


def kind_only(frame: Any) -> Any:
    """For a table whose rows or columns are no longer the frame's."""
    return frame[:0] if _is_frame_of("pandas", frame) else frame


def snapshot(frame: Any) -> Any:
    """The frame as it is now, safe from the caller's later edits."""
    return frame.copy() if _is_frame_of("pandas", frame) else frame
