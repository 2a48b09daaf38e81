"""The query that judges a log: events, then signals, then each pair's factors and weight, then every row."""

from sqlglot import exp

from ruleagent.logs.dialects import Dialect, Names, Sql, Steps, column, literal, select, sql, with_steps
from ruleagent.rules.conditions import signals_in
from ruleagent.rules.schema import RuleSet, conditions_in, is_bare_group, needs_of, paths
from ruleagent.rules.signals.behaviour import ITEM_RECENCY, RECENCY
from ruleagent.rules.signals.query import EVENTS, ITEM, SIGNALS, USER
from ruleagent.scoring.sql import reasons as explanations
from ruleagent.scoring.sql.conditions import LOSSES, NEUTRAL_SUPPORT, SUPPORT, PairTranslator
from ruleagent.scoring.sql.events import NEW, EventQuery
from ruleagent.scoring.sql.factors import Columns, Factors, Path
from ruleagent.scoring.sql.needs import Needs
from ruleagent.scoring.sql.source import Source

WEIGHTS = "ra_weights"
_STAGES = ("ra_fired", "ra_factors", "ra_compared", "ra_judged")


class WeightQuery:
    """With `history`, signals and percentiles cover its rows too. `losses` is a table of a model's signals.

    With `as_of`, in microseconds, ages count from then.
    """

    def __init__(
        self,
        rules: RuleSet,
        dialect: Dialect,
        log: Source,
        history: Source | None = None,
        losses: exp.Table | None = None,
        as_of: int | None = None,
    ) -> None:
        self._history, self._losses = history, losses
        self._paths, names = list(paths(rules.rules)), Names()
        self._trees, self.events = rules.rules, EventQuery(Needs.of(rules), dialect, log, names, history)
        self._pairs = PairTranslator(self.events.translator(EVENTS), names, as_of)

    def pair_steps(self, explained: bool = False, counted: bool = False) -> Steps:
        """Up to `ra_weights`. `explained` adds confidence and reason, and `counted` what `shares` needs."""
        factors = Factors(self._trees, self._pairs)
        totals: Columns = {"ra_weight": factors.weight(), "ra_rule": factors.decider()}
        outputs: Columns = {name: column(name) for name in (USER, ITEM, *totals)}
        if explained:
            support = literal(NEUTRAL_SUPPORT)
            if self._losses is not None:
                known = sql("COALESCE(x, y)", x=column(SUPPORT, LOSSES), y=support)
                support = self._pairs.signals.output(SUPPORT, known)
            totals |= {"ra_noise": factors.noise(), "ra_count": explanations.count_of_factors(factors.trees)}
            outputs["ra_confidence"] = explanations.confidence(column("ra_noise"), support)
            outputs["ra_reason"], for_reasons = explanations.reason(
                factors.trees, column("ra_count"), self._pairs
            )
            totals |= for_reasons
        if counted:
            outputs |= self._counts(factors)
        last: Steps = {}
        for name, added in zip(_STAGES, (*factors.stages, totals), strict=True):
            if added:
                step = exp.select("*", *select(added, SIGNALS).selects).from_(
                    [SIGNALS, *last][-1], copy=False
                )
                last[name] = step if last else self._pairs.joined(step)
        last[WEIGHTS] = select(outputs, _STAGES[-1])
        return self.events.steps() | self._pairs.steps(self._losses) | last

    def rows(self, steps: Steps, results: list[str], *own: Sql) -> exp.Select:
        """Every row of the log, as `own` and then `results`. Those are null for a row that is skipped.

        They are named without their table, so that an engine refuses a log that has them already.
        """
        return with_steps(steps, self.events.beside(WEIGHTS, *own, *map(column, results)))

    def shares(self, steps: Steps) -> exp.Select:
        """One row: the log's pairs and users, each rule's share of them, and the mean factor of each `by`."""
        names = [f"ra_fires_{number}" for number in range(len(self._paths))]
        names += [f"ra_mean_{number}" for number, path in enumerate(self._paths) if path[-1].by]
        shares = [exp.var(f"AVG({name})") for name in names]
        counts = (sql(f"SUM({NEW})"), sql(f"COUNT(DISTINCT CASE WHEN {NEW} = 1 THEN {USER} END)"))
        return with_steps(steps, exp.select(*counts, *shares).from_(WEIGHTS))

    def _counts(self, factors: Factors) -> Columns:
        signals, new = self._pairs.signals, literal(1)
        if self._history is not None:
            new = signals.output(NEW, signals.fold("max", column(NEW), "new"))
        counts = {NEW: new}
        for number, path in enumerate(self._paths):
            fires = factors.fires(path)
            own: Columns = {
                f"ra_fires_{number}": exp.Case(ifs=[exp.If(this=fires, true=literal(1))], default=literal(0))
                if fires
                else literal(1)
            }
            own |= {f"ra_mean_{number}": factors.own(path)} if path[-1].by else {}
            # The newest rows are always recent, so such a rule's share is that of the history as well.
            of_all = self._history is None or _about_recency(path)
            for name, value in own.items():
                counts[name] = value if of_all else sql("CASE WHEN x = 1 THEN y END", x=new, y=value)
        return counts


def _about_recency(path: Path) -> bool:
    below = conditions_in(path[-1].children) if is_bare_group(path[-1]) else []
    conditions = [*(condition for rule in path for condition in needs_of(rule)), *below]
    return any(signal.name in (*RECENCY, *ITEM_RECENCY) for signal in signals_in(conditions))
