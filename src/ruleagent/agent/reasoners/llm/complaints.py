"""What an endpoint's error means. Services agree on neither status nor shape, so the words decide."""

import re

_REJECTED = (400, 422)
# llama.cpp reports as a 500 whatever its chat template or its parser raises.
_WORDED = (*_REJECTED, 500, 501)
# The first that matches holds: the cause, the statuses that it comes with, and its words.
_CAUSES = (
    ("length", _REJECTED, r"output limit was reached"),
    # llama.cpp's requests share one cache, so this may be no fault of the prompt.
    ("crowded", (500,), r"context size has been exceeded"),
    ("overflow", _REJECTED, r"context[ _](length|size|window)|(prompt|input) is too long"),
    ("overflow", _REJECTED, r"exceeds the maximum number of tokens|greater than max_model_len"),
    ("overflow", _REJECTED, r"max_(completion_)?tokens\W* (is too large|must be less than)"),
    ("content_filter", _REJECTED, r"content_filter"),
    ("no_system", _WORDED, r"system (role|message|prompt)s? (is |are )?not supported|roles must alternate"),
    ("no_system", _WORDED, r"developer instruction is not enabled|does not support \W*system"),
    ("no_system", _WORDED, r"only user(,| and) assistant .{0,20}roles are supported"),
)
_CAUSES_WITH_TOOLS = (
    ("broken_call", _WORDED, r"tool_use_failed|(failed to parse|error parsing) tool call"),
    ("no_tools", (*_WORDED, 404), r"\btools?\b|tool_c|function[ _]?(call|declaration)"),
)


def cause_of(status: int, complaint: str, with_tools: bool) -> str | None:
    """A completion's ending, or "no_system". None if no other request would fare better."""
    if status == 413:
        return "overflow"
    for cause, statuses, words in (*_CAUSES, *(_CAUSES_WITH_TOOLS if with_tools else ())):
        if status in statuses and re.search(words, complaint, re.IGNORECASE):
            return cause
    return "rejected" if status in _REJECTED else None


def quota_is_spent(complaint: str) -> bool:
    """By OpenAI's code or Gemini's daily quota. Gemini says "exceeded your quota" of a minute's too."""
    return bool(re.search(r"insufficient_quota|quotaId\W+\w*PerDay", complaint))
