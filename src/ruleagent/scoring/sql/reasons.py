"""`ra_reason` and `ra_confidence` in SQL, as a run writes them."""

from collections import defaultdict
from functools import cache
from itertools import pairwise

from sqlglot import exp

from ruleagent.core.settings import NOISY_BELOW
from ruleagent.logs.dialects import Dialect, Sql, column, concat, literal, sql
from ruleagent.rules import reasons
from ruleagent.rules.amounts import TIE_BREAKER
from ruleagent.rules.conditions import Junction
from ruleagent.rules.judgement import FIT_COEFFICIENT, NOISE_COEFFICIENT
from ruleagent.rules.reasons import FACTOR_SCALE, MOST_NAMED, NO_RULE_REASON, TINY_FACTOR, Piece, TermValue
from ruleagent.rules.schema import Rule
from ruleagent.rules.signals.terms import Term
from ruleagent.scoring.sql.conditions import Translator
from ruleagent.scoring.sql.factors import Columns, TreeSql, sum_or_product

# The column with the id of the rule that opens a pair's reason.
OPENER = "ra_opener"


def confidence(noise: Sql, fit: Sql) -> Sql:
    """The SQL for `ra_confidence`, from the product of a pair's noise factors and its fit."""
    return sql(
        f"CASE WHEN noise < {NOISY_BELOW} THEN {NOISE_COEFFICIENT} * noise + {FIT_COEFFICIENT} * fit "
        f"ELSE {NOISY_BELOW} + {1 - NOISY_BELOW} * fit END",
        noise=noise,
        fit=sql("CAST(x AS DOUBLE)", x=fit),
    )


def count_of_factors(trees: list[TreeSql]) -> Sql:
    """The SQL for the number of top-level rules whose factor for a pair is not 1."""
    counts: list[Sql] = [exp.var(f"CASE WHEN {tree.factor.name} <> 1 THEN 1 ELSE 0 END") for tree in trees]
    return sum_or_product("+", counts or [literal(0)])


def reason(trees: list[TreeSql], count: Sql, pairs: Translator) -> tuple[Sql, Columns]:
    """The SQL for `ra_reason`, and the helper columns that it reads. `count` is of the factors not at 1."""
    dialect, shared = pairs.dialect, Columns()
    # For each column of a term's value: the rules that show it, by their tree's place.
    shown_by = defaultdict[str, dict[int, list[str]]](lambda: defaultdict(list))

    def as_column(value: Sql) -> Sql:
        shared[name := f"ra_for_reasons_{len(shared)}"] = value
        return column(name)

    @cache
    def value_column(piece: TermValue) -> Sql:
        """A column with a term's value as text, which all the rules on this term share."""
        forms = exp.case()
        for cast in piece.casts:
            value = pairs.value(piece.term, cast)
            quoted = concat("'", sql("REPLACE(x, '''', '''''')", x=value), "'")
            text = quoted if cast == "text" else _format_amount(value, piece.term, dialect)
            forms.when(sql("x IS NOT NULL", x=value), text, copy=False)
        return as_column(forms)

    def render(piece: Piece, place: int, rule: Rule) -> Sql | str:
        match piece:
            case TermValue():
                shown_by[value_column(piece).name][place].append(rule.id)
                return value_column(piece)
            case (term, percentile):
                return _format_amount(pairs.percentile(term, percentile), term, dialect)
            case Junction(_, branches):
                case = exp.case()
                for branch in branches:
                    texts = (
                        render(part, place, rule) for part in reasons.condition_pieces(branch, pairs.roles)
                    )
                    case.when(pairs.condition(branch), concat(*texts), copy=False)
                return dialect.on_one_line(case)
            case Rule():
                return dialect.on_one_line(_format_factor(trees[place].factor))
        return piece

    if not trees:
        return literal(NO_RULE_REASON), shared
    # The opening rule comes first, then its weight if there are other factors, and then those.
    first, others, last_named = exp.case(column(OPENER)), list[Sql](), None
    if len(trees) > MOST_NAMED:
        places = (f"CASE WHEN {tree.factor.name} <> 1 THEN {place} END" for place, tree in enumerate(trees))
        nth = dialect.template("nth", exp.Array(expressions=list(map(exp.var, places))), n=str(MOST_NAMED))
        last_named = as_column(sql("COALESCE(x, y)", x=nth, y=literal(len(trees))))
    weights = defaultdict[str, list[str]](list)
    for place, tree in enumerate(trees):
        brief = list[Sql]()
        for path in tree.paths:
            rule, weight = path[-1], reasons.weight_suffix(path[-1])
            texts = [render(piece, place, rule) for piece in reasons.rule_pieces(path, pairs.roles)]
            first.when(literal(rule.id), concat(reasons.reason_opening(rule, True), *texts), copy=False)
            brief.append(concat(reasons.reason_opening(rule, False), *texts, weight))
            weights[weight].append(rule.id)
        named = f"{last_named.name} >= {place} AND " if last_named else ""
        further = exp.NEQ(
            this=exp.var(f"{named}{tree.factor.name} <> 1 AND {OPENER}"), expression=tree.setter.copy()
        )
        others.append(exp.Case(ifs=[exp.If(this=further, true=tree.pick_by_setter(brief))]))
    # Numbers are slow to format, so that is only done for the pairs whose reason may show them.
    for name, by_place in shown_by.items():
        shown = (dialect.is_in(trees[place].setter.copy(), ids) for place, ids in by_place.items())
        shared[name] = exp.case().when(exp.or_(*shown), shared[name], copy=False)
    stated = exp.case().when(sql("x < 2", x=count), literal(""))
    for weight, names in weights.items():
        stated.when(dialect.is_in(column(OPENER), names), literal(weight), copy=False)
    in_all = concat("; ", sql("CAST(x AS TEXT)", x=count), reasons.IN_ALL)
    others += [sql(f"CASE WHEN x > {MOST_NAMED} THEN y END", x=count, y=in_all)] if last_named else []
    first.else_(literal(NO_RULE_REASON), copy=False)
    parts = [first, stated, *others] if len(trees) > 1 else [first]
    # CONCAT_WS passes over nulls.
    return dialect.on_one_line(exp.Anonymous(this="CONCAT_WS", expressions=[literal(""), *parts])), shared


def _format_factor(factor: Sql) -> Sql:
    """The SQL that writes a factor as text, to three decimals, and a whole one without any."""
    scaled = sql(f"CAST(FLOOR(x * {FACTOR_SCALE} + 0.5) AS BIGINT)", x=factor)
    return sql(
        f"CASE WHEN x = 0 AND factor > 0 THEN '{TINY_FACTOR}' "
        f"WHEN x % {FACTOR_SCALE} = 0 THEN CAST(CAST(x / {FACTOR_SCALE} AS BIGINT) AS TEXT) "
        f"ELSE CAST(CAST(x AS DOUBLE) / {FACTOR_SCALE} AS TEXT) END",
        x=scaled,
        factor=factor,
    )


def _format_amount(number: Sql, term: Term, dialect: Dialect) -> Sql:
    """The SQL that writes a term's value as text, in the unit that suits its size."""
    steps, x = reasons.steps_of(term), sql("CAST(x AS DOUBLE)", x=number)
    if not any(step.suffix for step in steps):
        return _format_rounded(number, dialect)

    def by_step(results: list[Sql]) -> Sql:
        case = exp.case()
        for step, (result, following) in zip(steps, pairwise(results), strict=False):
            if result != following:
                case.when(sql("x < y", x=x, y=literal(step.below)), result, copy=False)
        return case.else_(results[-1], copy=False) if case.args.get("ifs") else results[-1]

    scaled = by_step([x if step.times == 1 else sql("x * y", x=x, y=literal(step.times)) for step in steps])
    return concat(_format_rounded(scaled, dialect), by_step([literal(step.suffix) for step in steps]))


def _format_rounded(number: Sql, dialect: Dialect) -> Sql:
    """The SQL that writes a number as text, to four significant digits, but its whole part in full."""
    x = sql("CAST(x AS DOUBLE)", x=number)
    untied = sql("x * y", x=x, y=literal(TIE_BREAKER))
    return sql(
        "CASE WHEN x = ROUND(x) THEN whole WHEN ABS(x) >= 999.95 THEN large "
        "ELSE REGEXP_REPLACE(CAST(CAST(digits AS DOUBLE) AS TEXT), '[.]0$', '') END",
        x=x,
        whole=dialect.idiom("whole", sql("x + 0", x=x)),
        large=dialect.idiom("whole", untied),
        digits=dialect.idiom("four digits", untied),
    )
