"""The query that weights a log: events, then signals, then each pair's factors and weight, then every row."""

from collections.abc import Callable

from sqlglot import exp

from ruleagent.logs.dialects import Sql, Steps, column, literal, select, sql, with_steps
from ruleagent.rules.conditions import signals_in
from ruleagent.rules.reasons import drop_reason
from ruleagent.rules.schema import DropRule, conditions_in, is_bare_group, own_conditions, paths
from ruleagent.rules.signals.behaviour import ITEM_RECENCY, RECENCY
from ruleagent.rules.signals.query import EVENTS, ITEM, SIGNALS, USER
from ruleagent.scoring.sql import reasons
from ruleagent.scoring.sql.conditions import NEUTRAL_FIT, PairTranslator
from ruleagent.scoring.sql.drops import DROP, MARKED, NEW
from ruleagent.scoring.sql.events import EventQuery
from ruleagent.scoring.sql.factors import Columns, Factors, Path, where_fires
from ruleagent.scoring.sql.source import LOG, EventSource

WEIGHTS = "ra_weights"
_STAGES = ("ra_factors", "ra_tree_factors", "ra_compared", "ra_judged")
# The results of a dropped row that are text. The others are 0.
_OF_DROP_RULE: dict[str, Callable[[DropRule], str]] = {
    "ra_rule": lambda rule: rule.id,
    "ra_reason": drop_reason,
    "ra_issue": lambda rule: rule.issue,
}


class WeightQuery:
    """Builds the SQL query that gives each pair of a log its weight and rule, and joins them to its rows.

    With `history`, signals and percentiles cover its rows too. `stored` is a table of the signals that SQL
    cannot compute. With `as_of`, in microseconds, ages count from then.
    """

    def __init__(
        self, log: EventSource, history: EventSource | None, stored: exp.Table | None, as_of: int | None
    ) -> None:
        self._rules, self._history, self._stored = log.needs.rules.rules, history, stored
        self._drop_rules = log.needs.rules.drop
        self._paths, self.events = list(paths(self._rules)), EventQuery(log, history, stored)
        self._pairs = PairTranslator(self.events.translator(EVENTS), as_of)

    def pair_steps(self, explained: bool = False, counted: bool = False) -> Steps:
        """The steps up to `ra_weights`. `explained` adds confidence and reason, and `counted` the shares."""
        factors = Factors(self._rules, self._pairs)
        totals: Columns = {"ra_weight": factors.weight(), "ra_rule": factors.deciding_rule()}
        outputs: Columns = {name: column(name) for name in (USER, ITEM, *totals)}
        if explained:
            fit = literal(NEUTRAL_FIT) if self._stored is None else self._pairs.stored_fit()
            totals |= {
                "ra_noise": factors.noise_weight(),
                reasons.OPENER: factors.opening_rule(),
                "ra_count": reasons.count_of_factors(factors.trees),
            }
            outputs["ra_confidence"] = reasons.confidence(column("ra_noise"), fit)
            outputs["ra_reason"], for_reasons = reasons.reason(factors.trees, column("ra_count"), self._pairs)
            totals |= for_reasons
        if counted:
            outputs |= self._drift_columns(factors)
        if not explained:
            # No output reads another, so one step gives them all.
            outputs, totals = outputs | totals, {}
        last: Steps = {}
        for name, added in zip(_STAGES, (*factors.stages, totals), strict=True):
            if added:
                previous = [SIGNALS, *last][-1]
                step = exp.select("*", *select(added, previous).selects).from_(previous, copy=False)
                last[name] = step if last else self._pairs.join_percentiles(step)
        weights = select(outputs, [SIGNALS, *last][-1])
        last[WEIGHTS] = weights if last else self._pairs.join_percentiles(weights)
        return self.events.steps() | self._pairs.steps(self._stored) | last

    def rows(self, steps: Steps, results: list[str], *own: Sql) -> exp.Select:
        """Selects every row of the log, as `own` and then `results`. Those are null for a skipped row.

        They are named without their table, so that an engine refuses a log that has them already.
        """
        return with_steps(steps, self.events.join_to_rows(WEIGHTS, *own, *map(self._result, results)))

    def whole_rows(self, results: list[str]) -> exp.Query:
        """Selects every row of the log with all its columns, and then `results`."""
        steps = self.pair_steps()
        if not self.events.carries_rows:
            return self.rows(steps, results, exp.column(exp.Star(), LOG))
        return with_steps(steps, self.events.unpack_rows(WEIGHTS, list(map(self._result, results))))

    def _result(self, name: str) -> Sql:
        """One of a row's results: that of the rule that drops it, or else that of its pair."""
        of_pair = column(name)
        if not (rules := self._drop_rules):
            return exp.alias_(sql("CAST(NULL AS TEXT)"), name) if name == "ra_issue" else of_pair
        dropped = self.events.dropped_by(WEIGHTS)
        if name not in _OF_DROP_RULE:
            return exp.alias_(sql("CASE WHEN x IS NULL THEN y ELSE 0 END", x=dropped, y=of_pair), name)
        case = exp.case(dropped)
        for number, rule in enumerate(rules, 1):
            case.when(literal(number), literal(_OF_DROP_RULE[name](rule)), copy=False)
        return exp.alias_(case if name == "ra_issue" else case.else_(of_pair), name)

    def drop_shares(self, steps: Steps) -> exp.Select:
        """Selects one row: the counts of the log's own rows and users, and the share that each rule drops."""
        numbers = range(1, len(self._drop_rules) + 1)
        shares = (sql(f"AVG(CASE WHEN {DROP} = {number} THEN 1e0 ELSE 0e0 END)") for number in numbers)
        counts = exp.select("COUNT(*)", f"COUNT(DISTINCT {USER})", *shares).from_(MARKED)
        return with_steps(steps, counts.where(None if self._history is None else f"{NEW} = 1"))

    def shares(self, steps: Steps) -> exp.Select:
        """Selects one row: the counts of pairs and users, each rule's share, and each `by`'s mean factor."""
        names = [f"ra_fires_{number}" for number in range(len(self._paths))]
        names += [f"ra_mean_{number}" for number, path in enumerate(self._paths) if path[-1].by]
        shares = [exp.var(f"AVG({name})") for name in names]
        counts = (sql(f"SUM({NEW})"), sql(f"COUNT(DISTINCT CASE WHEN {NEW} = 1 THEN {USER} END)"))
        return with_steps(steps, exp.select(*counts, *shares).from_(WEIGHTS))

    def _drift_columns(self, factors: Factors) -> Columns:
        """The columns that drift averages: whether each rule fires on a pair, and each `by`'s factor."""
        signals, new = self._pairs.signals, literal(1)
        if self._history is not None:
            new = signals.output(NEW, signals.fold("max", column(NEW), "new"))
        counts = {NEW: new}
        for number, path in enumerate(self._paths):
            own = {f"ra_fires_{number}": where_fires(factors.fires(path), literal(1), otherwise=0)}
            own |= {f"ra_mean_{number}": factors.rule_factor(path)} if path[-1].by else {}
            # The newest rows are always recent, so such a rule's share is that of the history as well.
            of_all = self._history is None or _reads_recency(path)
            for name, value in own.items():
                counts[name] = value if of_all else sql("CASE WHEN x = 1 THEN y END", x=new, y=value)
        return counts


def _reads_recency(path: Path) -> bool:
    """Whether the last rule of `path` depends on how old a pair or an item is."""
    below = conditions_in(path[-1].children) if is_bare_group(path[-1]) else []
    conditions = [*(condition for rule in path for condition in own_conditions(rule)), *below]
    return any(signal.name in (*RECENCY, *ITEM_RECENCY) for signal in signals_in(conditions))
