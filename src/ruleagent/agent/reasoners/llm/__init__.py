"""A language model as the agent's reasoner. Importing this loads the OpenAI SDK."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from ruleagent.agent.memory import Action, Memory, Plan, Proposal, View
from ruleagent.agent.profile import Profile
from ruleagent.agent.reasoner import HaltError, Proposer, ReasonerContext, ReasonerUsage
from ruleagent.agent.reasoners.builtin import BuiltinReasoner
from ruleagent.agent.reasoners.builtin.weights import ROUND_WEIGHTS
from ruleagent.agent.reasoners.llm import prompt_lines
from ruleagent.agent.reasoners.llm.client import Client, Question
from ruleagent.agent.reasoners.llm.edits import proposals_from
from ruleagent.agent.reasoners.llm.planning import PURPOSES, open_actions
from ruleagent.agent.reasoners.llm.privacy import withheld_columns
from ruleagent.agent.reasoners.llm.prompting import Prompt, Section, count_tokens, fill, one_line
from ruleagent.agent.reasoners.llm.replies import Planning, RuleReflection
from ruleagent.agent.reasoners.llm.reviewing import ReviewQueue, question_on
from ruleagent.agent.trials.screening import Screen
from ruleagent.core.errors import InputError
from ruleagent.core.progress import Reporter
from ruleagent.core.random_streams import stream
from ruleagent.core.settings import DEFAULT_REVIEW, Settings
from ruleagent.rules.reviews import Review
from ruleagent.rules.schema import paths

DEFAULT_CALLS = 60
# A review of more than the default number of pairs raises the default budget by this many of itself.
_LARGE_REVIEWS = 3
_NEW_RULES_AT_ONCE = 3
_ABOUT_SHARE_OF_CONTEXT = 8


class LlmReasoner:
    """Where the model's reply is unusable even after a repair, the built-in reasoner takes the step."""

    name = "llm"
    shown_losses = True
    withheld: tuple[str, ...] = ()

    def __init__(self, settings: Settings, training_pairs: int, reporter: Reporter) -> None:
        self._settings, self._reporter, self._model = settings, reporter, str(settings.llm)
        self._about = f"The log's owner says: {one_line(settings.about, 10**6)}" if settings.about else ""
        if count_tokens(self._about) > settings.llm_context // _ABOUT_SHARE_OF_CONTEXT:
            raise InputError("--about would crowd the prompts. Shorten it, or raise --llm-context.")
        self._queue = ReviewQueue(settings.review, training_pairs)
        self._client = Client(settings, self._call_budget(), reporter)
        self._builtin = BuiltinReasoner()
        self._fallbacks: list[str] = []

    def _call_budget(self) -> int:
        settings, calls = self._settings, self._queue.calls(self._settings.llm_context)
        if settings.review != "all" and settings.review <= DEFAULT_REVIEW:
            return settings.max_llm_calls or DEFAULT_CALLS
        budget = settings.max_llm_calls or DEFAULT_CALLS + _LARGE_REVIEWS * calls
        cost = f"Reviewing {self._queue.size:,} pairs takes {calls:,} calls at each confidence reflection"
        if calls + 2 > budget:
            raise InputError(f"{cost}, but --max-llm-calls is {budget:,}. Raise it, or lower --review.")
        self._reporter.note(f"{cost}. The run makes at most {budget:,} calls.")
        return budget

    def connect(self, run: object) -> None:
        """`run` is whatever tells this run from another, as JSON."""
        self._reporter.tell("doing", f"Checking {self._model}")
        self._client.greet(run)

    def close(self) -> None:
        self._client.close()

    def plan(self, profile: Profile, memory: Memory) -> Plan:
        options = open_actions(memory)
        if Action.TRAINING in options and not self._client.calls_left:
            # What has been paid for is still tried.
            options = [Action.TRAINING]
        if len(options) == 1:
            view = View(options[0], "No other action could change anything, so the model was not asked.")
            return Plan(view, view, view, view)
        waiting = f"{len(memory.rules.pending)} proposal(s) wait to be tried."
        if memory.confidence.scored_under != memory.rules.in_force:
            waiting += " The confidence scores come from other rules than these."
        prompt = Prompt(
            "planning",
            {"options": "\n".join(f"{each}: {PURPOSES[each]}" for each in options), "pending": waiting},
            {
                "rules": Section(prompt_lines.rule_lines(memory.rules.in_force).splitlines(), 0.4),
                "steps": Section(prompt_lines.step_lines(memory)[:10], 0.4),
                "confidence": Section(self._confidence_lines(memory)[:6], 0.2),
            },
        )

        def check(reply: Planning) -> str | None:
            views = (reply.confidence, reply.rules, reply.history)
            known = reply.decision.action in options and all(view.action in PURPOSES for view in views)
            return None if known else f"each action must be one of {', '.join(options)}"

        self._reporter.tell("doing", f"Asking {self._model} for the next action")
        [reply] = self._client.ask(
            [Question(self._system(profile), prompt, Planning, {"action": options}, check)]
        )
        if isinstance(reply, str):
            self._fallbacks.append(f"planning: {reply}")
            return self._builtin.plan(profile, memory)
        opinions = (reply.confidence, reply.rules, reply.history, reply.decision)
        return Plan(*(View(Action(opinion.action), opinion.reason) for opinion in opinions))

    def propose(self, profile: Profile, memory: Memory, screen: Screen, learner: Proposer) -> list[Proposal]:
        signals = screen.matcher.signals
        weights = (
            "always 0, which removes the pairs."
            if profile.removal_only
            else "how much those pairs still count, such as 0.5 or 0.25. "
            "Weight 0 removes them, and suits only a small share."
        )
        prompt = Prompt(
            "rule_reflection",
            {
                "rules": prompt_lines.rule_lines(memory.rules.in_force),
                "weights": weights,
                "most_new": str(_NEW_RULES_AT_ONCE),
            },
            {
                "trials": Section(prompt_lines.trial_lines(memory), 0.3),
                "columns": Section(prompt_lines.column_lines(signals, profile), 0.2),
                "catalogue": Section(prompt_lines.catalogue_lines(signals, profile), 0.25),
                "candidates": Section(prompt_lines.candidate_lines(screen, profile), 0.15),
                "confidence": Section(self._confidence_lines(memory), 0.1),
            },
        )
        in_force = [path[-1].id for path in paths(memory.rules.in_force)]
        most = len(in_force) + _NEW_RULES_AT_ONCE
        ids = list(dict.fromkeys([*in_force, *map(str, range(1, most + 1))]))
        offered = (0, 1) if profile.removal_only else (0, *ROUND_WEIGHTS, 1)
        choices: dict[str, Sequence[object]] = {"id": ids, "parent": ["none", *ids], "weight": offered}
        question = Question(self._system(profile), prompt, RuleReflection, choices, most_items=most)
        [reply] = self._client.ask([question])
        if isinstance(reply, str):
            self._fallbacks.append(f"rule reflection: {reply}")
            return self._builtin.propose(profile, memory, screen, learner)
        return proposals_from(reply.rules, self.name, profile, memory.rules, screen)

    def review(self, profile: Profile, memory: Memory) -> list[Review]:
        client = self._client
        if not client.calls_left and not memory.rules.pending:
            raise HaltError("call_budget")
        if self._queue.calls(client.context) > client.calls_left:
            self._reporter.note("Too few calls were left for a review, so it was passed over.")
            return []
        batches = self._queue.next_batches(memory, client.context)
        typical = prompt_lines.typical_losses(memory.confidence.sample(self._key(memory)))
        system, rules = self._system(profile), prompt_lines.rule_lines(memory.rules.in_force)
        replies = client.ask([question_on(batch, system, rules, typical) for batch in batches])
        if problems := [reply for reply in replies if isinstance(reply, str)]:
            self._fallbacks.append(f"review of {len(problems)} batch(es) of {len(batches)}: {problems[0]}")
        return [
            Review(batch[number - 1].user, batch[number - 1].item, scored.score, scored.reason, self._model)
            for batch, reply in zip(batches, replies, strict=True)
            if not isinstance(reply, str)
            for number, scored in {scored.pair: scored for scored in reply.reviews}.items()
        ]

    def take_fallbacks(self) -> tuple[str, ...]:
        fallbacks, self._fallbacks = tuple(self._fallbacks), []
        return fallbacks

    def usage(self) -> ReasonerUsage:
        return ReasonerUsage(self._client.usage(), tuple(self._client.exchanges))

    def _system(self, profile: Profile) -> str:
        return fill("profile", task=str(profile), about=self._about)

    def _confidence_lines(self, memory: Memory) -> list[str]:
        return list(prompt_lines.confidence_lines(memory.confidence.sample(self._key(memory))))

    def _key(self, memory: Memory) -> int:
        return stream(self._settings.seed, "sample", len(memory.actions.steps))


@contextmanager
def opened(context: ReasonerContext) -> Iterator[LlmReasoner]:
    """The endpoint is tried here, before any training."""
    settings, seen = context.settings, context.train_and_valid
    withheld = withheld_columns(seen)
    if unused := [name for name in withheld if name not in (*seen.events.roles.names, *settings.ignore)]:
        note = (
            f"Kept from the language model and the rules, as possible IDs or free text: {', '.join(unused)}."
        )
        context.reporter.note(note)
    with closing(LlmReasoner(settings, context.training_pairs, context.reporter)) as reasoner:
        reasoner.withheld = withheld
        reasoner.connect((context.facts, settings.model_dump(mode="json", exclude={"threads"})))
        yield reasoner
