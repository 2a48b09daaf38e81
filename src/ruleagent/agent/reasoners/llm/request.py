"""What is asked of an endpoint, whatever its dialect, and how much of a context that takes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruleagent.agent.reasoners.llm.prompting import count_tokens

Message = dict[str, Any]

# For the markup that a server's chat template puts around all the messages, and around each.
TEMPLATE_TOKENS = 64
_MARKUP_TOKENS = 6
# Signatures of thoughts are sent too, but are not read as text.
TEXT_KEYS = ("content", "reasoning", "reasoning_content")


@dataclass(frozen=True)
class Request:
    messages: Sequence[Message]
    # On the reply, before any raise for thinking.
    cap: int
    schema: dict[str, Any] | None = None
    tools: Sequence[dict[str, Any]] = ()

    @property
    def tokens(self) -> int:
        """Of the prompt and the longest reply together."""
        specs = count_tokens(json.dumps(self.tools)) if self.tools else 0
        return TEMPLATE_TOKENS + specs + sum(map(_tokens_in, self.messages)) + self.cap


def _tokens_in(message: Message) -> int:
    texts = [str(message.get(key) or "") for key in TEXT_KEYS]
    texts += [json.dumps(call["function"]) for call in message.get("tool_calls", ())]
    return _MARKUP_TOKENS + sum(map(count_tokens, texts))
