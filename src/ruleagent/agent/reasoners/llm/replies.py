"""What the model may reply: the schemas that are sent, and the checks on what comes back."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from ruleagent.core.errors import first_problem, one_line
from ruleagent.rules.reviews import TOP_SCORE

# Bounds on the work that a runaway reply can cause.
_MOST_RULES_IN_REPLY, _MOST_OBJECTS_TRIED = 50, 20
# Some chat templates write the opening tag themselves, so the reply has only the closing one.
_THOUGHTS = re.compile(r"\A.*</(?:think|thinking|thought)>|\A\s*<(?:think|thinking|thought)>.*", re.DOTALL)

_Label = Annotated[str, AfterValidator(lambda text: one_line(text, 60))]
_Prose = Annotated[str, AfterValidator(lambda text: one_line(text, 300))]


class Reply(BaseModel):
    """The base of a model's JSON replies. It is lenient, as not every server enforces a schema."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


class Greeting(Reply):
    """The reply to the first call, which only checks the connection."""

    ready: bool


class ActionChoice(Reply):
    # Before the action, so that the model reasons and then chooses.
    reason: _Prose
    action: _Label


class Planning(Reply):
    confidence: ActionChoice
    rules: ActionChoice
    history: ActionChoice
    decision: ActionChoice


class ListedRule(Reply):
    """A rule as the model lists it. It names its parent, as some endpoints refuse a recursive schema."""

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


def reply_schema(
    kind: type[Reply], choices: Mapping[str, Sequence[object]], most_items: int | None = None
) -> dict[str, Any]:
    """The JSON Schema of a kind of reply, with no references and with all keys required.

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
            result |= strict_object({key: plain(value, key) for key, value in node["properties"].items()})
        return result

    return plain(whole)


def strict_object(properties: dict[str, Any]) -> dict[str, Any]:
    """The JSON Schema of an object that must have all these properties, and no others."""
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def portable_schema(schema: dict[str, Any]) -> Any:
    """The schema without what some endpoints refuse: bounds on lists, and choices that are not text."""

    def stripped(node: dict[str, Any]) -> dict[str, Any]:
        refused = ("maxItems",) if node.get("type") == "string" else ("maxItems", "enum")
        return {key: value for key, value in node.items() if key not in refused}

    return json.loads(json.dumps(schema), object_hook=stripped)


def without_thoughts(content: str) -> str:
    """The reply without a reasoning model's <think> block."""
    return _THOUGHTS.sub("", content, count=1).strip()


def without_surrogates(value: Any) -> Any:
    """The JSON value with lone surrogates replaced. A cut-off reply may end in one, which UTF-8 rejects."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def json_objects_in(content: str) -> Iterator[dict[str, Any] | None]:
    """Yields the JSON objects in a reply, past any thoughts, code fence or chatter; None for a broken one."""
    text = without_thoughts(content)
    start = text.find("{")
    for _ in range(_MOST_OBJECTS_TRIED):
        if start < 0:
            break
        try:
            found, end = json.JSONDecoder(strict=False).raw_decode(text, start)
            found = without_surrogates(found)
        except (ValueError, RecursionError):
            found, end = None, start + 1
        yield found
        start = text.find("{", end)


def parse_reply(content: str, kind: type[ReplyT]) -> ReplyT:
    """The first object of this kind in a reply. Raises `ValueError` with why there is none."""
    problem = None
    for found in json_objects_in(content):
        try:
            return kind.model_validate(found)
        except ValidationError as error:
            problem = problem or ("it is not valid JSON" if found is None else first_problem(error))
    raise ValueError(problem or "it holds no JSON object")
