"""The users who are left out of a sample, summed up by item.

A sample holds whole users, so only signals that look across users need them. `item_recent_share` stays the
sample's own.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ruleagent.core.arrays import Floats, Ints
from ruleagent.data.events import Pairs, positions
from ruleagent.data.log_end import DAY, end_of
from ruleagent.data.values import Numbers
from ruleagent.io.cells import plain_array
from ruleagent.signals.columns import rounded
from ruleagent.signals.terms import Column, Signal

OF_COLUMNS = ("count", "sum", "median")


@dataclass(frozen=True, eq=False)
class Rest:
    # The result of `item_query`, and the names of the columns that it was given.
    by_item: pa.Table
    columns: list[str]

    def joined(self, signal: Signal, own: Floats, pairs: Pairs) -> Floats:
        """From a signal's values among these pairs alone, to those among the rest as well."""
        items, times = pairs.interactions.items, pairs.events.times
        match signal:
            case Signal("item_pairs"):
                return np.asarray(own + self._of(pairs, "pairs")[0][items])
            case Signal("age_days") if times is not None:
                return self._days_since(times[pairs.last_event], times)
            case Signal("item_age_days") if times is not None:
                (first,) = self._of(pairs, "first", absent=np.inf)
                np.minimum.at(first, items, times[pairs.first_event].astype(float))
                return self._days_since(first, times)[items]
            case Signal("item_idle_days") if times is not None:
                (last,) = self._of(pairs, "last", absent=-np.inf)
                np.maximum.at(last, items, times[pairs.last_event].astype(float))
                return self._days_since(last, times)[items]
            case Signal("item_mean" | "vs_item", (Column(name),)) if name in self.columns:
                number, values = self.columns.index(name), pairs.events.columns[name]
                assert isinstance(values, Numbers)
                count, total, median = self._of(pairs, *(f"{how}_{number}" for how in OF_COLUMNS))
                latest = pairs.latest(values.values)
                own_count = np.bincount(items, ~np.isnan(latest))
                if signal.name == "vs_item":
                    # Medians cannot be added up. That of the larger part stands for the whole.
                    return np.where((count > own_count)[items], rounded(latest - median[items]), own)
                total, count = total + np.bincount(items, np.nan_to_num(latest)), count + own_count
                return np.where(count > 0, rounded(total / np.maximum(count, 1)), np.nan)[items]
        return own

    def _days_since(self, moments: Ints | Floats, own_times: Ints) -> Floats:
        end = end_of(np.append(own_times, self.by_item["last"].to_numpy()).astype(np.int64))
        return np.asarray(np.maximum(end - moments, 0) / DAY)

    def _of(self, pairs: Pairs, *names: str, absent: float = 0) -> list[Floats]:
        """For each of their items, with `absent` where the rest has nothing."""
        rows = positions(pairs.item_ids, plain_array(self.by_item.column(0)).cast(pairs.item_ids.type))
        # A stray time may be too large for a double to hold exactly.
        doubles = (self.by_item[name].cast(pa.float64(), safe=False) for name in names)
        return [np.append(values.fill_null(absent).to_numpy(), absent)[rows] for values in doubles]
