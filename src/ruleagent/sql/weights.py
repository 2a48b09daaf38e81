"""The query that judges a log: events, then signals, then each pair's rule and weight, then every row."""

from sqlglot import exp

from ruleagent.io import dialects
from ruleagent.io.dialects import Dialect, Names, Sql, Steps, column, literal, select, sql, with_steps
from ruleagent.rules.conditions import comparisons, join
from ruleagent.rules.schema import Rule, RuleSet, condition_of, paths
from ruleagent.signals.behaviour import RECENCY
from ruleagent.signals.query import EVENTS, ITEM, SIGNALS, TIME, USER
from ruleagent.signals.terms import Column, Signal
from ruleagent.sql import explanations
from ruleagent.sql.conditions import RowTranslator
from ruleagent.sql.needs import Needs
from ruleagent.sql.pairs import LOSSES, SUPPORT, PairTranslator
from ruleagent.sql.source import LOG, Source, Value

WEIGHTS = "ra_weights"
_ROWS, _NEW = "ra_rows", "ra_new"
_NEUTRAL_SUPPORT = 0.5


class WeightQuery:
    """With `history`, signals and percentiles cover its rows too. `losses` is a table of loss signals."""

    def __init__(
        self,
        rules: RuleSet,
        dialect: Dialect,
        log: Source,
        history: Source | None = None,
        losses: exp.Table | None = None,
    ) -> None:
        self._dialect, self._log, self._history, self._losses = dialect, log, history, losses
        self._needs, self._names, self._paths = Needs.of(rules), Names(), list(paths(rules.rules))
        self._values = log.with_derived(self._needs.formulas)
        aliased = {
            name: Value(column(self._names.of(Column(name), name)), value.kind)
            for name, value in self._values.items()
        }
        self._aliases = {name: value.sql.name for name, value in aliased.items()}
        self._rows = RowTranslator(_ROWS, self._names, aliased)
        self._keep = self._rows.condition(self._needs.keep) if self._needs.keep else None
        self._pairs = PairTranslator(dialect, log.time is not None, self._names, aliased)

    def event_steps(self) -> Steps:
        """Up to `ra_events`: the rows that are interactions."""
        every: exp.Query = self._read(self._log, new=True)
        if self._history is not None:
            every = every.union(self._read(self._history, new=False), distinct=False)
        whole = [
            sql("x IS NOT NULL", x=column(key))
            for key in (USER, ITEM, *[TIME] * (self._log.time is not None))
        ]
        rows = exp.select("*").from_("ra_read").where(*whole)
        if not self._rows.percentiles:
            return {"ra_read": every, EVENTS: rows.where(self._keep)}
        kept = self._rows.joined(exp.select(f"{_ROWS}.*").from_(_ROWS)).where(self._keep)
        return {"ra_read": every, _ROWS: rows, **self._rows.percentile_steps(), EVENTS: kept}

    def pair_steps(self, explained: bool = False, counted: bool = False) -> Steps:
        """Up to `ra_weights`. `explained` adds confidence and reason, and `counted` what `shares` needs."""
        deciding = [path for path in self._paths if path[-1].weight is not None and path[-1].weight < 1]
        deciding.sort(key=lambda path: path[-1].weight or 0)
        case = exp.case()
        for path in deciding:
            case.when(self._fires(path), dialects.commented(literal(path[-1].id), path[-1].label), copy=False)
        weights = {path[-1].id: path[-1].weight or 0.0 for path in deciding}
        weight = explanations.by_rule({name: literal(each) for name, each in weights.items()}, literal(1))
        outputs: dict[str, Sql] = {USER: column(USER), ITEM: column(ITEM)}
        if explained:
            support = literal(_NEUTRAL_SUPPORT)
            if self._losses is not None:
                known = sql("COALESCE(x, y)", x=column(SUPPORT, LOSSES), y=support)
                support = self._pairs.signals.output(SUPPORT, known)
            outputs["ra_confidence"] = explanations.confidence(weights, support)
        outputs |= {"ra_weight": sql("CAST(x AS DOUBLE)", x=weight), "ra_rule": column("ra_rule")}
        if explained:
            outputs["ra_reason"] = explanations.reason(deciding, self._pairs, self._dialect)
        if counted:
            outputs |= self._counts()
        rule = exp.alias_(case if deciding else sql("CAST(NULL AS TEXT)"), "ra_rule")
        judged = self._pairs.joined(exp.select("*", rule).from_(SIGNALS))
        last: Steps = {"ra_judged": judged, WEIGHTS: select(outputs, "ra_judged")}
        return self.event_steps() | self._pairs.steps(self._losses, self._log.exact_ids) | last

    def steps_for_rows(self) -> Steps:
        """What `rows` needs where `ra_weights` is a table: only percentiles of `keep`, if it has any."""
        return self.event_steps() if self._rows.percentiles else {}

    def rows(self, steps: Steps, results: list[str], *own: Sql) -> exp.Select:
        """Every row of the log, as `own` and then `results`. Those are null for a row that is skipped."""
        log = self._log
        usable = [each for each in (log.has_time, self._keep and self._in_place(self._keep)) if each]
        # Within the key, so that every engine sees a plain equality to join on.
        user = exp.case().when(exp.and_(*usable), log.user) if usable else log.user
        same = exp.and_(column(USER, WEIGHTS).eq(user), column(ITEM, WEIGHTS).eq(log.item))
        query = exp.select(*own, *(column(name, WEIGHTS) for name in results)).from_(_aliased(log))
        return with_steps(steps, self._rows.joined(query).join(WEIGHTS, same, join_type="left"))

    def shares(self, steps: Steps) -> exp.Select:
        """One row: the log's pairs and users, and then for each rule the share of them that it covers."""
        shares = [sql("AVG(x)", x=column(f"fires_{number}")) for number in range(len(self._paths))]
        counts = (sql(f"SUM({_NEW})"), sql(f"COUNT(DISTINCT CASE WHEN {_NEW} = 1 THEN {USER} END)"))
        return with_steps(steps, exp.select(*counts, *shares).from_(WEIGHTS))

    def _in_place(self, condition: Sql) -> Sql:
        """A condition on `ra_rows`, as one on the log's own table."""
        meanings = {self._aliases[name]: value.sql for name, value in self._values.items()}
        meanings |= {name: column(name, self._rows.percentile_step) for name in self._rows.percentiles}
        return condition.transform(
            lambda node: meanings[node.name].copy() if isinstance(node, exp.Column) else node
        )

    def _read(self, source: Source, new: bool) -> exp.Select:
        named = {USER: source.user, ITEM: source.item} | ({} if source.time is None else {TIME: source.time})
        values = source.with_derived(self._needs.formulas)
        named |= {alias: values[name].sql for name, alias in self._aliases.items()}
        return select(named | ({_NEW: literal(int(new))} if self._history else {}), _aliased(source))

    def _fires(self, path: tuple[Rule, ...]) -> Sql:
        if path[-1].when is None:
            # A bare group covers what its children cover.
            return exp.or_(*(self._fires((*path, child)) for child in path[-1].children))
        return self._pairs.condition(join("and", *filter(None, map(condition_of, path))))

    def _counts(self) -> dict[str, Sql]:
        signals, new = self._pairs.signals, literal(1)
        if self._history is not None:
            new = signals.output(_NEW, signals.fold("max", column(_NEW), "new"))
        counts = {_NEW: new}
        for number, path in enumerate(self._paths):
            fires = sql("CASE WHEN x THEN 1 ELSE 0 END", x=self._fires(path))
            # The newest rows are always recent, so such a rule's share is that of the history as well.
            of_all = self._history is None or _about_recency(path)
            counts[f"fires_{number}"] = fires if of_all else sql("CASE WHEN x = 1 THEN y END", x=new, y=fires)
        return counts


def _aliased(source: Source) -> Sql:
    return exp.alias_(source.table, LOG, table=True)


def _about_recency(path: tuple[Rule, ...]) -> bool:
    below = [each[-1] for each in paths(path[-1].children)] if path[-1].when is None else []
    conditions = filter(None, map(condition_of, (*path, *below)))
    terms = [each.term for condition in conditions for each in comparisons(condition)]
    return any(isinstance(term, Signal) and term.name in RECENCY for term in terms)
