"""A side table as steps of a query: one row for each ID, and the faults for which `apply` would stop."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlglot import exp

from ruleagent.core.settings import Side
from ruleagent.data.side_names import ROLE_OF
from ruleagent.io.dialects import Dialect, Sql, Steps, column, concat, select, sql
from ruleagent.sql.source import Lookup, Source

# Empty text is always missing, so it can stand for null.
_DIFFER = "COUNT(DISTINCT COALESCE(CAST(x AS TEXT), '')) > 1"


def alias_of(side: Side) -> str:
    return f"ra_{side}"


@dataclass(frozen=True, eq=False)
class SideQuery:
    side: Side
    table: exp.Table
    # As text: the table's ID, and the log's.
    own_id: Sql
    log_id: Sql

    def lookup(self) -> Lookup:
        name = alias_of(self.side)
        on = sql("x = y AND z = 1", x=column(f"{name}_id"), y=self.log_id, z=column(f"{name}_place"))
        return Lookup(name, on, exp.select("ra_faults").from_(f"{name}_checked").subquery().eq(0))

    def steps(self, dialect: Dialect, log: Source, read: Sequence[Sql], others: Sequence[exp.Table]) -> Steps:
        """`read` are the values that rules take from it, or perhaps from one of the `others`."""
        name, role = alias_of(self.side), ROLE_OF[self.side]
        key, keyed = column(f"{name}_id"), exp.alias_(exp.to_table(f"{name}_keyed"), name, table=True)

        repeated = concat(f"The {role} table repeats an ID with different values. Keep one row for ", key)
        conflicts = select({"ra_fault": repeated}, keyed.copy())
        for number, other in enumerate(others, 1):
            # It has no rows, so any of the values that are its own are null here.
            empty = exp.select("*").from_(other.copy()).limit(0).subquery(f"ra_other_{number}")
            conflicts = conflicts.join(empty, exp.true(), join_type="left")
        conflicts = conflicts.where(sql("x IS NOT NULL", x=key)).group_by(key.copy())
        unmatched = concat(
            f"No {role} of the log is in the {role} table. "
            "IDs are text, so 7 is not 7.0 or 007. The log has ",
            sql("MIN(x)", x=self.log_id),
        )
        strangers = log.under(
            exp.select(exp.alias_(unmatched, "ra_fault")), with_sides=False, with_joins=False
        )
        strangers = strangers.join(keyed.copy(), key.eq(self.log_id), join_type="left")
        faults = exp.union(
            conflicts.having(exp.or_(*(sql(_DIFFER, x=each) for each in read))),
            strangers.having(sql("COUNT(x) > 0 AND COUNT(y) = 0", x=self.log_id, y=key)),
            distinct=False,
        )
        verdict = sql(
            "CASE WHEN COUNT(*) = 0 THEN 0 ELSE x END", x=dialect.idiom("fail", sql("MIN(ra_fault)"))
        )
        place = sql("ROW_NUMBER() OVER (PARTITION BY x ORDER BY x)", x=key)
        return {
            f"{name}_keyed": exp.select("*", exp.alias_(self.own_id, key.name)).from_(
                exp.alias_(self.table, name, table=True)
            ),
            f"{name}_checked": select({"ra_faults": verdict}, faults.subquery(f"{name}_faults")),
            name: exp.select("*", exp.alias_(place, f"{name}_place")).from_(f"{name}_keyed"),
        }
