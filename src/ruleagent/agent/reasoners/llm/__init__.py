"""A language model as the agent's reasoner. Importing this loads the OpenAI SDK."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ruleagent.agent.reasoner import ReasonerContext
from ruleagent.agent.reasoners.llm.paper import PaperReasoner
from ruleagent.agent.reasoners.llm.reasoner import LlmReasoner


@contextmanager
def opened(context: ReasonerContext) -> Iterator[LlmReasoner]:
    """The endpoint is tried here, before any training."""
    settings = context.settings
    with closing((PaperReasoner if settings.preset == "paper" else LlmReasoner)(context)) as reasoner:
        reasoner.connect((context.facts, settings.model_dump(mode="json", exclude={"threads"})))
        yield reasoner
