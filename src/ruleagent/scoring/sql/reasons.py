"""`ra_reason` and `ra_confidence` in SQL, as a run writes them."""

from collections import defaultdict
from functools import cache

from sqlglot import exp

from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.casts import Cast
from ruleagent.logs.dialects import Dialect, Sql, column, concat, literal, sql
from ruleagent.logs.values import format_number
from ruleagent.rules.conditions import Condition, Junction, OverEvents, join
from ruleagent.rules.judgement import NOISE_SAY, SUPPORT_SAY
from ruleagent.rules.reasons import (
    FACTOR_SCALE,
    IN_ALL,
    MOST_NAMED,
    NO_RULE_REASON,
    TINY_FACTOR,
    heading,
    whole_condition,
)
from ruleagent.rules.schema import term_of
from ruleagent.rules.signals.catalogue import write_term
from ruleagent.rules.signals.terms import Percentile, Term
from ruleagent.rules.types import typed
from ruleagent.scoring.sql.conditions import Translator
from ruleagent.scoring.sql.factors import Columns, Path, TreeSql, chain

Pieces = list[Sql | str]


def confidence(noise: Sql, support: Sql) -> Sql:
    return sql(
        f"CASE WHEN noise < {NOISY_BELOW} THEN {NOISE_SAY} * noise + {SUPPORT_SAY} * support "
        f"ELSE {NOISY_BELOW} + {1 - NOISY_BELOW} * support END",
        noise=noise,
        support=sql("CAST(x AS DOUBLE)", x=support),
    )


def count_of_factors(trees: list[TreeSql]) -> Sql:
    counts: list[Sql] = [exp.var(f"CASE WHEN {tree.factor.name} <> 1 THEN 1 ELSE 0 END") for tree in trees]
    return chain("+", counts or [literal(0)])


def reason(trees: list[TreeSql], count: Sql, pairs: Translator) -> tuple[Sql, Columns]:
    """And the columns that it reads. `count` is of the factors that are not 1."""
    dialect, shared = pairs.dialect, Columns()

    def as_column(value: Sql) -> Sql:
        shared[name := f"ra_for_reasons_{len(shared)}"] = value
        return column(name)

    @cache
    def written(term: Term, casts: tuple[Cast, ...]) -> Sql:
        """Once for all the rules on this term."""
        forms = exp.case()
        for cast in casts:
            value = pairs.value(term, cast)
            quoted = concat("'", sql("REPLACE(x, '''', '''''')", x=value), "'")
            forms.when(
                sql("x IS NOT NULL", x=value),
                quoted if cast == "text" else _shown(value, dialect),
                copy=False,
            )
        return as_column(forms)

    def as_seen(condition: Condition) -> Pieces:
        match condition:
            case Junction("and", parts):
                return [piece for part in parts for piece in (" and ", *as_seen(part))][1:]
            case Junction(_, parts):
                case = exp.case()
                for part in parts:
                    case.when(pairs.condition(part), concat(*as_seen(part)), copy=False)
                return [dialect.on_one_line(case)]
            case OverEvents():
                return [condition.brief]
        if not (casts := typed(condition, pairs.roles).shown):
            return [condition.brief]
        name = write_term(condition.term)
        pieces: Pieces = [f"{name} ", written(condition.term, casts), condition.brief.removeprefix(name)]
        if isinstance(condition.value, Percentile):
            pieces += [" (", _shown(pairs.percentile(condition.term, condition.value), dialect), ")"]
        return pieces

    def detail(path: Path, tree: TreeSql) -> tuple[Pieces, str]:
        """And a weight, which is stated only beside other factors."""
        clauses, term = whole_condition(path), term_of(path[-1])
        seen = as_seen(join("and", *clauses)) if clauses else []
        if term is None:
            return seen, f" (x{format_number(path[-1].weight or 0)})"
        value: Pieces = [f"{' and ' * bool(seen)}{write_term(term)} ", written(term, ("number",))]
        return [*seen, *value, " (x", dialect.on_one_line(_factor(tree.factor)), ")"], ""

    if not trees:
        return literal(NO_RULE_REASON), shared
    first, others, last_named = exp.case(column("ra_rule")), list[Sql](), None
    if len(trees) > MOST_NAMED:
        places = (f"CASE WHEN {tree.factor.name} <> 1 THEN {place} END" for place, tree in enumerate(trees))
        nth = dialect.template("nth", exp.Array(expressions=list(map(exp.var, places))), n=str(MOST_NAMED))
        last_named = as_column(sql("COALESCE(x, y)", x=nth, y=literal(len(trees))))
    weights = defaultdict[str, list[str]](list)
    for place, tree in enumerate(trees):
        brief = list[Sql]()
        for path in tree.paths:
            (pieces, weight), name = detail(path, tree), path[-1].id
            first.when(literal(name), concat(f"{heading(path[-1])}: ", *pieces), copy=False)
            brief.append(concat(f"; rule {name}: ", *pieces, weight))
            weights[weight].append(name)
        named = f"{last_named.name} >= {place} AND " if last_named else ""
        further = exp.NEQ(
            this=exp.var(f"{named}{tree.factor.name} <> 1 AND ra_rule"), expression=tree.setter.copy()
        )
        others.append(exp.Case(ifs=[exp.If(this=further, true=tree.of_setter(brief))]))
    stated = exp.case().when(sql("x < 2", x=count), literal(""))
    for weight, names in weights.items():
        stated.when(dialect.among(column("ra_rule"), names), literal(weight), copy=False)
    in_all = concat("; ", sql("CAST(x AS TEXT)", x=count), IN_ALL)
    others += [sql(f"CASE WHEN x > {MOST_NAMED} THEN y END", x=count, y=in_all)] if last_named else []
    first.else_(literal(NO_RULE_REASON), copy=False)
    # It passes over nulls.
    whole = exp.Anonymous(
        this="CONCAT_WS", expressions=[literal(""), first, *([stated, *others] if len(trees) > 1 else [])]
    )
    return dialect.on_one_line(whole), shared


def _factor(factor: Sql) -> Sql:
    """To three decimals, and a whole one without any."""
    scaled = sql(f"CAST(FLOOR(x * {FACTOR_SCALE} + 0.5) AS BIGINT)", x=factor)
    return sql(
        f"CASE WHEN x = 0 AND factor > 0 THEN '{TINY_FACTOR}' "
        f"WHEN x % {FACTOR_SCALE} = 0 THEN CAST(CAST(x / {FACTOR_SCALE} AS BIGINT) AS TEXT) "
        f"ELSE CAST(CAST(x AS DOUBLE) / {FACTOR_SCALE} AS TEXT) END",
        x=scaled,
        factor=factor,
    )


def _shown(number: Sql, dialect: Dialect) -> Sql:
    """Four significant digits, but the whole part in full."""
    x = sql("CAST(x AS DOUBLE)", x=number)
    return sql(
        "CASE WHEN ABS(x) >= 999.95 OR x = ROUND(x) THEN whole "
        "ELSE REGEXP_REPLACE(CAST(CAST(digits AS DOUBLE) AS TEXT), '[.]0$', '') END",
        x=x,
        whole=dialect.idiom("whole", sql("x + 0", x=x)),
        digits=dialect.idiom("four digits", x),
    )
