"""Converts pandas and Polars frames to Arrow, and results back. Neither library is imported unasked."""

import sys
from typing import Any

import pyarrow as pa

from ruleagent.core.arrays import Mask
from ruleagent.core.errors import InputError


def is_frame_of(library: str, frame: Any) -> bool:
    return library in sys.modules and isinstance(frame, sys.modules[library].DataFrame)


def is_spark(frame: Any) -> bool:
    return "pyspark" in sys.modules and hasattr(type(frame), "sparkSession")


def frame_to_arrow(frame: Any) -> pa.Table:
    """A frame in memory, such as pandas's or Polars's, as an Arrow table. Refuses a Spark frame."""
    if is_spark(frame):
        raise InputError("This would collect a whole Spark frame. If it is small enough, pass its toArrow().")
    if is_frame_of("pandas", frame):
        # An index with a name is data, such as the ID.
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        columns = [series for _, series in frame.items()]
        columns += [frame.index.get_level_values(name).to_series() for name in levels]
        table = pa.table(list(map(_series_to_arrow, columns)), list(map(str, [*frame.columns, *levels])))
    elif is_frame_of("polars", frame):
        # Arrow has no integers of 128 bits.
        too_wide = [name for name, kind in frame.schema.items() if "Int128" in str(kind.base_type())]
        table = frame.cast(dict.fromkeys(too_wide, str)).to_arrow()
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


def to_frame_like(frame: Any, table: pa.Table) -> Any:
    """Converts `table` to the kind of frame that `frame` is: pandas, Polars or else Arrow."""
    if is_frame_of("pandas", frame):
        return table.to_pandas()
    if is_frame_of("polars", frame):
        return sys.modules["polars"].from_arrow(table)
    return table


def to_extended_frame(frame: Any, table: pa.Table, added: list[str], rows: Mask | None = None) -> Any:
    """Converts `table`, which is `frame` plus the columns `added`, to that kind of frame. Keeps `rows`."""
    if is_frame_of("pandas", frame) and len(frame):
        # Built on the caller's frame, to keep its index and its types.
        own = frame[[name for name in frame.columns if str(name) in table.column_names]]
        result = own.assign(**{name: table[name].to_pandas().array for name in added})
        return result if rows is None else result[rows]
    return to_frame_like(frame, table if rows is None else table.filter(rows))
