"""Typed columns. Everything that a condition can test is either numbers or text."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.core.arrays import Floats, Ints, Mask, renumbered
from ruleagent.logs.formats.cells import MISSING_OR_INVALID, as_text, plain_array

# A double holds every integer below this exactly.
_EXACT_BELOW = 2**53


@dataclass(frozen=True, eq=False)
class Numbers:
    """A numeric column: doubles, NaN where missing. Booleans are 0 and 1."""

    values: Floats
    boolean: bool = False

    @property
    def missing(self) -> Mask:
        return np.isnan(self.values)

    def take(self, rows: Ints) -> "Numbers":
        return Numbers(self.values[rows], self.boolean)

    def concat(self, other: "Values") -> "Numbers":
        """These values and then the other's. If the other is text, it must be all missing."""
        more = other.values if isinstance(other, Numbers) else np.full(len(other.codes), np.nan)
        return Numbers(np.concatenate([self.values, more]), self.boolean)


@dataclass(frozen=True, eq=False)
class Texts:
    """A text column, dictionary-encoded: codes into sorted, distinct labels, and -1 where missing."""

    codes: Ints
    labels: pa.Array
    # Of numbers that were kept as text: how they are written.
    spelling: str | None = None

    @classmethod
    def encode(cls, text: pa.Array) -> "Texts":
        found = text.dictionary_encode()
        order, ranks = pc.sort_indices(found.dictionary), np.full(len(found.dictionary) + 1, -1, np.int32)
        ranks[order.to_numpy()] = np.arange(len(order))
        return cls(ranks[found.indices.fill_null(-1).to_numpy()], found.dictionary.take(order))

    @property
    def missing(self) -> Mask:
        return self.codes < 0

    def take(self, rows: Ints) -> "Texts":
        return Texts(self.codes[rows], self.labels, self.spelling)

    def concat(self, other: "Values") -> "Texts":
        """These values and then the other's. If the other is numeric, it must be all missing."""
        more = other.decode() if isinstance(other, Texts) else pa.nulls(len(other.values), self.labels.type)
        return replace(Texts.encode(pa.concat_arrays([self.decode(), more])), spelling=self.spelling)

    def drop_unused_labels(self) -> "Texts":
        """The same values, with the labels that no longer occur removed. None may be missing."""
        codes, used = renumbered(self.codes, len(self.labels))
        return Texts(codes, self.labels.filter(used))

    def decode(self) -> pa.Array:
        return self.labels.take(pa.array(self.codes, mask=self.missing))


class LazyTexts(Texts):
    """Texts that are only made when first read. Times are slow to sort as text, and rarely tested so."""

    def __init__(self, make: Callable[[], Texts]) -> None:
        self._make = make

    @cached_property
    def _made(self) -> Texts:
        return self._make()

    @property
    def codes(self) -> Ints:
        return self._made.codes

    @property
    def labels(self) -> pa.Array:
        return self._made.labels

    def take(self, rows: Ints) -> Texts:
        return super().take(rows) if "_made" in vars(self) else LazyTexts(partial(Texts.take, self, rows))


Values = Numbers | Texts


def differs_from(column: Values, rows: Ints) -> Mask:
    """Whether each value differs from the one in the row that `rows` gives for it. Missing equals missing."""
    values, missing = column.codes if isinstance(column, Texts) else column.values, column.missing
    return np.asarray((values != values[rows]) & ~(missing & missing[rows]))


def digest_parts(columns: Mapping[str, Values]) -> Iterator[object]:
    """Yields the columns' names and contents, to be hashed into a cache key."""
    for name, column in columns.items():
        parts = (column.codes, column.labels.to_pylist()) if isinstance(column, Texts) else (column.values,)
        yield from (name, *parts)


def to_values(array: pa.Array | pa.ChunkedArray, missing: tuple[str, ...] = MISSING_OR_INVALID) -> Values:
    """An Arrow array as `Numbers` if its type is numeric, boolean or a duration, and otherwise as `Texts`."""
    kind = array.type
    if pa.types.is_duration(kind):
        return Numbers(_finite_doubles(array.cast(pa.duration("us"), safe=False).cast(pa.int64())) / 1e6)
    if pa.types.is_float32(kind) or getattr(kind, "scale", 0) > 0:
        # Through text, so that a stored 0.1 equals the 0.1 in a rule.
        return Numbers(_finite_doubles(array.cast(pa.string())))
    numeric = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    if any(test(kind) for test in numeric):
        values, whole = _finite_doubles(array), pa.types.is_integer(kind) or getattr(kind, "scale", None) == 0
        # Integers that a double would round are codes, as they are in a text file.
        if not (whole and ((values >= _EXACT_BELOW) | (values <= -_EXACT_BELOW)).any()):
            return Numbers(values, pa.types.is_boolean(kind))
    return Texts.encode(as_text(plain_array(array), missing))


def _finite_doubles(array: pa.Array | pa.ChunkedArray) -> Floats:
    """The array as doubles, with NaN for a null or an infinity."""
    values, start = np.empty(len(array)), 0
    for chunk in getattr(array, "chunks", [array]):
        part = values[start : (start := start + len(chunk))]
        part[:] = chunk.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        part[np.isinf(part)] = np.nan
    return values


def format_number(value: float) -> str:
    """The shortest text that reads back as the same number."""
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e15 else repr(float(value))


def round_significant(value: float, digits: int) -> float:
    """Rounds to so many significant digits, but never rounds away digits of the whole part."""
    return float(round(value)) if abs(value) >= 10**digits else float(f"{value:.{digits}g}")
