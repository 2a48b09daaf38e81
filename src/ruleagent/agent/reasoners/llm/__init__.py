"""A language model as the agent's reasoner. Importing this loads Pydantic AI and the OpenAI SDK."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from ruleagent.agent.reasoner import ReasonerContext
from ruleagent.agent.reasoners.llm.paper import PaperReasoner
from ruleagent.agent.reasoners.llm.reasoner import LlmReasoner


@contextmanager
def open_llm_reasoner(context: ReasonerContext) -> Iterator[LlmReasoner]:
    """Opens the reasoner, and tries its endpoint at once, so that a wrong key fails before any training."""
    settings = context.settings
    reasoner = (PaperReasoner if settings.preset == "paper" else LlmReasoner)(context)
    with closing(reasoner.client):
        context.reporter.tell("doing", f"Checking {settings.llm}")
        reasoner.client.greet((context.facts, settings.model_dump(mode="json", exclude={"threads"})))
        yield reasoner
