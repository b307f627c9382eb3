"""A conversation in no API's dialect, and what its tools and reasoning ask of a request.

The routes only translate: their requests into a `Conversation`, and the parser's events into their
replies. A turn with no tools and no reasoning gets neither a grammar nor a parser.
"""

from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from headrace.core.errors import RequestError
from headrace.core.options import ServerArgs
from headrace.core.request import Grammar
from headrace.text.chat import Chat, ChatTemplate
from headrace.text.intake import Intake, Job, Order
from headrace.text.output import TextRules
from headrace.text.params import SamplingParams
from headrace.text.parsers import Turn
from headrace.text.pieces import Pieces
from headrace.text.tokenizer import Tokenizer

_PROMPT_END_TOKENS = 48  # enough to spell any marker byte by byte, with blanks after it
_SCHEMA_EFFORT = 10_000  # tools are checked by another process, for which the loop must not wait


class Conversation(Struct, frozen=True, kw_only=True):
    """Messages, tools and the choice of a tool are in the form that chat templates read."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None
    budget_tokens: int | None = None
    separate_reasoning: bool = True
    variables: dict[str, Any] = {}  # for the template, where they outrank `thinking` and `effort`
    continue_final_message: bool = False

    def chat(self) -> Chat:
        variables: dict[str, Any] = {}
        thinking = self.thinking
        if self.effort is not None:
            thinking = self.effort != "none" if thinking is None else thinking
            variables = {"reasoning_effort": self.effort} if self.effort != "none" else {}
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        return Chat(
            messages=self.messages,
            tools=None if self.tool_choice == "none" else self.tools or None,
            variables=variables | self.variables,
            continue_final_message=self.continue_final_message,
        )


class ConversationJob(Job, frozen=True, kw_only=True):
    """Its prompt is `conversation.chat()`, or token ids that stand for it."""

    conversation: Conversation

    @property
    def effort(self) -> int:
        return super().effort + (_SCHEMA_EFFORT if self.conversation.tools else 0)


class Conversations:
    """Adds to the orders of an `Intake` what the model's tools and reasoning need."""

    def __init__(
        self, args: ServerArgs, tokenizer: Tokenizer, template: ChatTemplate, intake: Intake
    ) -> None:
        self._args = args
        self._tokenizer = tokenizer
        self._template = template
        self._intake = intake
        self._parsers = template.parsers
        self._pieces_with = cache(self._pieces_with_markers)

    def accept(self, job: Job) -> list[Order]:
        if not isinstance(job, ConversationJob):
            return self._counting_reasoning(self._intake.accept(job))
        conversation = job.conversation
        orders = self._intake.accept(self._with_turn_ends(job))
        first = orders[0]
        if not (conversation.tools or conversation.tool_choice or self._parsers.reasoning_parser):
            return orders
        turn = self._turn(first, conversation)
        if not (turn.tools or turn.has_markup):
            return orders
        grammar = self._grammar(turn, first.request.grammar, conversation.budget_tokens)
        rules = self._rules(turn, first.rules)
        own = {"rules": rules, "grammar_field": first.grammar_field or "tools"}
        return [replace(o, request=replace(o.request, grammar=grammar), **own) for o in orders]

    def _counting_reasoning(self, orders: list[Order]) -> list[Order]:
        """The output of a raw prompt is not parsed, but its reasoning is counted."""
        if not self._parsers.reasoning_parser:
            return orders
        span = self._parsers.turn(self._prompt_end(orders[0])).reasoning_span
        return [replace(order, rules=replace(order.rules, reasoning=span)) for order in orders]

    def _prompt_end(self, order: Order) -> str:
        tokens = order.request.tokens[-_PROMPT_END_TOKENS:].tolist()
        return b"".join(self._tokenizer.pieces[token] for token in tokens).decode(errors="replace")

    def _with_turn_ends(self, job: Job) -> Job:
        if not self._template.turn_ends:
            return job
        given = SamplingParams.merge(self._args.preferred_sampling_params or {}, job.params)
        if given.ignore_eos:
            return job
        texts = [given.stop] if isinstance(given.stop, str) else [*given.stop]
        ids = [*given.stop_token_ids]
        for end in self._template.turn_ends:
            if end in self._parsers.tokens.added:
                ids.append(self._parsers.tokens.added[end])
            else:
                texts.append(end)
        return replace(job, params=job.params | {"stop": texts, "stop_token_ids": ids})

    def _turn(self, order: Order, conversation: Conversation) -> Turn:
        rendered = isinstance(order.job.prompt, Chat)  # and so the messages have been checked
        messages, chat = conversation.messages if rendered else [], conversation.chat()
        variables = self._template.variables(chat)
        if not order.request.grammar and conversation.tool_choice in (None, "auto", "none"):
            # Only a grammar can keep a model from thinking if its template ignores the switch.
            variables = {k: on for k, on in variables.items() if on or self._template.reads(k)}
        return self._parsers.turn(
            self._prompt_end(order),
            variables=variables,
            continued=chat.continued() if rendered else "",
            tools=conversation.tools,
            tool_choice=conversation.tool_choice,
            parallel_tool_calls=conversation.parallel_tool_calls,
            earlier_calls=sum(len(message.get("tool_calls") or ()) for message in messages),
            separate_reasoning=conversation.separate_reasoning,
        )

    def _grammar(self, turn: Turn, answer: Grammar | None, budget: int | None) -> Grammar | None:
        if self._args.grammar_backend != "none":
            return turn.grammar(answer, budget)
        budgeted = budget is not None and turn.may_reason
        if turn.required or budgeted or any(tool.strict for tool in turn.tools.values()):
            raise RequestError(
                "a required or named tool_choice, a strict tool and a thinking budget need a "
                "grammar, but this server has --grammar-backend none"
            )
        return None

    def _rules(self, turn: Turn, rules: TextRules) -> TextRules:
        pieces = self._pieces_with(turn.markers) if rules.skip_special_tokens else None
        return replace(rules, turn=turn, pieces=pieces, reasoning=turn.reasoning_span)

    def _pieces_with_markers(self, markers: frozenset[str]) -> Pieces:
        """The parser must see its markers, even those that are special tokens."""
        plain, added = (
            self._tokenizer.pieces_of(skip_special_tokens=True),
            self._parsers.tokens.added,
        )
        ids = (added[marker] for marker in markers & added.keys())
        hidden = {token: self._tokenizer.pieces[token] for token in ids if not plain[token]}
        return plain | hidden if hidden else plain
