"""The tokens that a prompt and its reply may take, corrected by what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass

from ruleagent.agent.reasoners.llm.completion import Completion
from ruleagent.agent.reasoners.llm.endpoint import base_url
from ruleagent.agent.reasoners.llm.prompting import count_tokens
from ruleagent.agent.reasoners.llm.replies import without_thoughts
from ruleagent.agent.reasoners.llm.request import Request
from ruleagent.core.settings import LEAST_CONTEXT, Settings

LONGEST_REPLY = 4096
_LOCAL_CONTEXT, _HOSTED_CONTEXT = 4096, 32_768
# A reasoning model's thoughts count against the cap on its reply.
_THINKING_TOKENS = 12_000
# After an overflow: the most that is kept of the context, and of the size of the request.
_SHARE_OF_CONTEXT, _SHARE_OF_REQUEST = 0.6, 0.8


def starting_context(settings: Settings) -> int:
    local = (base_url(settings) or "").lower().startswith("http:")
    return settings.llm_context or (_LOCAL_CONTEXT if local else _HOSTED_CONTEXT)


@dataclass
class Allowance:
    context: int
    # Added to every cap, outside the context. The endpoint takes as much of it as it can.
    raise_of_cap: int = 0

    def adapt_to(self, outcomes: Sequence[tuple[Request, Completion]]) -> None:
        overflowed = [
            request.tokens for request, reply in outcomes if reply.ending in ("overflow", "crowded")
        ]
        if overflowed:
            smaller = min(self.context * _SHARE_OF_CONTEXT, min(overflowed) * _SHARE_OF_REQUEST)
            self.context = max(int(smaller), LEAST_CONTEXT)
        # A small model that runs on would fill any cap, at minutes for each thousand tokens.
        needed = [
            request.cap if _filled_with_answer(reply, request.cap + self.raise_of_cap) else _THINKING_TOKENS
            for request, reply in outcomes
            if reply.ending == "length"
        ]
        self.raise_of_cap = max([self.raise_of_cap, *needed])


def _filled_with_answer(reply: Completion, cap: int) -> bool:
    answer = without_thoughts(reply.content) + "".join(
        call["function"]["arguments"] for call in reply.tool_calls
    )
    return answer.startswith(("{", "```")) and count_tokens(answer) >= cap
