"""What the model may reply: the schemas that are sent, and the checks on what comes back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from ruleagent.core.errors import first_problem, one_line
from ruleagent.rules.reviews import TOP_SCORE

_MOST_RULES_IN_REPLY = 50
_MOST_OPENINGS_TRIED = 20
_BOUNDS = ("minItems", "maxItems", "minLength", "maxLength", "minimum", "maximum")
# Some chat templates write the opening tag themselves, so the reply has only the closing one.
_THOUGHTS = re.compile(r"\A.*</(?:think|thinking|thought)>|\A\s*<(?:think|thinking|thought)>.*", re.DOTALL)

_Label = Annotated[str, AfterValidator(lambda text: one_line(text, 60))]
_Prose = Annotated[str, AfterValidator(lambda text: one_line(text, 300))]


class Reply(BaseModel):
    """Lenient where the meaning is plain, as not every server enforces a schema."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Greeting(Reply):
    ready: bool


class Opinion(Reply):
    # Before the action, so that the model reasons and then chooses.
    reason: _Prose
    action: _Label


class Planning(Reply):
    confidence: Opinion
    rules: Opinion
    history: Opinion
    decision: Opinion


class ListedRule(Reply):
    """Hierarchy is by parent id, as some endpoints refuse a recursive schema."""

    id: _Label
    parent: _Label = ""
    when: Annotated[str, Field(max_length=1000)] = ""
    weight: float = 1
    kind: Literal["noisy", "malicious"] = "noisy"
    label: _Label = ""
    why: _Prose = ""


class RuleReflection(Reply):
    analysis: _Prose = ""
    rules: Annotated[list[ListedRule], Field(max_length=_MOST_RULES_IN_REPLY)]


class PairScore(Reply):
    pair: int
    reason: _Prose
    score: Annotated[float, Field(ge=0, le=TOP_SCORE)]


class ConfidenceReflection(Reply):
    reviews: list[PairScore]


ReplyT = TypeVar("ReplyT", bound=Reply)


def schema_of(
    kind: type[Reply], choices: Mapping[str, Sequence[object]], most_items: int | None = None
) -> dict[str, Any]:
    """JSON Schema, inlined and with all keys required.

    `choices` lists the values allowed for keys of the given names, and `most_items` bounds lists.
    Without them a small model copies stray numbers, and writes until it is cut off.
    """
    whole = kind.model_json_schema()

    def plain(node: dict[str, Any], name: str = "") -> dict[str, Any]:
        if "$ref" in node:
            node = whole["$defs"][node["$ref"].rpartition("/")[2]]
        result: dict[str, Any] = {key: node[key] for key in ("type", "enum") if key in node}
        if name in choices:
            result["enum"] = list(choices[name])
        if "items" in node:
            result["items"] = plain(node["items"])
            result |= {} if most_items is None else {"maxItems": most_items}
        if "properties" in node:
            properties = {key: plain(value, key) for key, value in node["properties"].items()}
            result |= {"properties": properties, "required": list(properties), "additionalProperties": False}
        return result

    return plain(whole)


def portable(schema: dict[str, Any]) -> dict[str, Any]:
    """Less what some endpoints refuse: bounds, and choices that are not text."""
    refused = _BOUNDS if schema.get("type") == "string" else (*_BOUNDS, "enum")
    result = {key: value for key, value in schema.items() if key not in refused}
    if "anyOf" in schema:
        result["anyOf"] = [portable(option) for option in schema["anyOf"]]
    if "items" in schema:
        result["items"] = portable(schema["items"])
    if "properties" in schema:
        result["properties"] = {name: portable(inner) for name, inner in schema["properties"].items()}
    return result


def without_thoughts(content: str) -> str:
    return _THOUGHTS.sub("", content, count=1).strip()


def mended(value: Any) -> Any:
    """JSON less any half characters, as a reply that was cut off may end in. They cannot be encoded."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def objects_in(content: str) -> Iterator[dict[str, Any] | None]:
    """The JSON objects in a reply, past any thoughts, code fence or chatter. None for each broken one."""
    text = without_thoughts(content)
    start = text.find("{")
    for _ in range(_MOST_OPENINGS_TRIED):
        if start < 0:
            break
        try:
            found, end = json.JSONDecoder(strict=False).raw_decode(text, start)
            found = mended(found)
        except (ValueError, RecursionError):
            found, end = None, start + 1
        yield found
        start = text.find("{", end)


def parse_reply(content: str, kind: type[ReplyT]) -> ReplyT:
    """The first object of this kind in a reply. Raises `ValueError` with why there is none."""
    problem = None
    for found in objects_in(content):
        if found is None:
            problem = problem or "it is not valid JSON"
            continue
        try:
            return kind.model_validate(found)
        except ValidationError as error:
            problem = problem or first_problem(error)
    raise ValueError(problem or "it holds no JSON object")
