"""What items are called."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ruleagent.io.cells import as_text, plain_array

TITLE = "title"


@dataclass(frozen=True, eq=False)
class Titles:
    # `item`, as text, and `title`.
    table: pa.Table

    @classmethod
    def from_arrays(cls, ids: pa.Array, titles: pa.Array) -> "Titles":
        return cls(pa.table({"item": ids, TITLE: titles}).drop_null())

    def of(self, items: pa.Array | pa.ChunkedArray) -> pa.Array:
        """A title for each ID, of any type, and null where there is none."""
        places = pc.index_in(as_text(plain_array(items), missing=()), plain_array(self.table["item"]))
        return plain_array(self.table[TITLE]).take(places).cast(pa.string())

    def only(self, items: pa.Array) -> "Titles":
        return Titles.from_arrays(items, self.of(items))
