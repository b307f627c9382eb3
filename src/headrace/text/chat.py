"""Conversations as prompts, through the checkpoint's own template and Transformers' sandbox."""

import inspect
import json
import re
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError
from msgspec import Struct

from headrace.core.errors import LaunchError, RequestError
from headrace.core.media import KINDS, family_of
from headrace.core.options import ServerArgs
from headrace.core.request import Kind
from headrace.text.deadline import RESERVED_NAMES, deadline_variables, with_deadline
from headrace.text.marks import as_parts, marked
from headrace.text.parsers import Parsers, Tokens
from headrace.text.parsers.detect import detect_tool_parser
from headrace.text.plain_tools import TAGGED, spelt_out, with_tagged_calls
from headrace.text.templates import TURN_ENDS, find_template, source_of
from headrace.text.tokenizer import Tokenizer

_PROBE = "a probe"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Chat(Struct, frozen=True, kw_only=True):
    """A conversation in OpenAI's form."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = {}
    continue_final_message: bool = False

    @property
    def resumes(self) -> bool:
        return self.continue_final_message and self.messages[-1].get("role") == "assistant"

    def continued(self) -> str:
        """The text that the model is to go on from."""
        content = self.messages[-1].get("content") if self.resumes else None
        return _text_of(content or "", "the last message")


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, args: ServerArgs) -> None:
        self._reference = tokenizer.reference
        own = self._reference.chat_template
        self._chosen = find_template(args.chat_template, own)
        self._source = source_of(self._chosen, own)
        self._words = frozenset(re.findall(r"\w+", self._source))
        self._variables = args.default_chat_template_kwargs or {}
        # These would steer the renderer, as `chat_template` does, rather than reach the template.
        parameters = inspect.signature(self._reference.apply_chat_template).parameters
        self._reserved = {*parameters, *RESERVED_NAMES, "messages", "conversations"}
        if taken := self._reserved.intersection(self._variables):
            raise LaunchError(f"--default-chat-template-kwargs cannot set {min(taken)!r}")
        self._sees = family_of(tokenizer.config) is not None
        self._placed: list[Kind] = []  # it has words for these; other media stay marks in the text
        self._needs_parts = False
        if self.exists:
            self._compile()
        part = {"type": "text", "text": _PROBE}
        if self._sees and (alone := self._shown([part])):
            self._needs_parts = not self._shown(_PROBE)
            self._placed = [
                kind for kind in KINDS if self._shown([part, {"type": kind}]) not in (None, alone)
            ]

        knows_tools = "tool" in self._source
        tool_parser, model_type = args.tool_call_parser, str(tokenizer.config.get("model_type"))
        if tool_parser in (None, "auto") and not knows_tools:
            tool_parser = detect_tool_parser(self._source, model_type) or "json"
        self.parsers = Parsers(
            tool_parser,
            args.reasoning_parser,
            template=self._source,
            model_type=model_type,
            tokens=Tokens.of(self._reference, tokenizer.end_ids),
        )
        self._spells_tools = not knows_tools and self.parsers.tool_parser == "json"
        # SmolLM3's template offers tools, but would drop the calls that were made to them.
        self._tags_calls = self.parsers.tool_parser in TAGGED and not self.reads("tool_calls")
        # What ends a turn, beside the checkpoint's end tokens.
        self.turn_ends = self.parsers.end_markers
        if self._chosen != args.chat_template and (end := TURN_ENDS.get(args.chat_template or "")):
            self.turn_ends += (end,)

    @property
    def exists(self) -> bool:
        return bool(self._source)

    def variables(self, chat: Chat) -> dict[str, Any]:
        return self._variables | chat.variables

    def reads(self, variable: str) -> bool:
        return variable in self._words

    def render(self, chat: Chat) -> str:
        if not self.exists:
            raise RequestError(
                "this model has no chat template: use /v1/completions, or launch with "
                "--chat-template and a file or a built-in name such as chatml",
                field="messages",
            )
        if taken := self._reserved.intersection(chat.variables):
            field = "chat_template_kwargs"
            raise RequestError(f"{field} cannot set {min(taken)!r}", field=field)
        given, media = marked(chat.messages) if self._sees else (chat.messages, [])
        messages = [self._plain(message, n) for n, message in enumerate(given)]
        if self._spells_tools and (chat.tools or any("tool_calls" in m for m in messages)):
            messages = spelt_out(messages, chat.tools)
        elif self._tags_calls:
            messages = [*map(with_tagged_calls, messages)]
        messages = self._shaped(messages, has_media=bool(media))
        try:
            return self._apply(
                messages,
                chat.tools,
                chat.variables,
                add_generation_prompt=not chat.resumes,
                continue_final_message=chat.resumes,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"the chat template refused these messages: {error}"
            raise RequestError(message, field="messages") from None

    def _apply(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        return self._reference.apply_chat_template(
            messages,
            tools=tools,
            chat_template=with_deadline(self._reference.get_chat_template(self._chosen, tools)),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tokenize=False,
            **self._variables | (variables or {}) | deadline_variables(),
        )

    def _shaped(self, messages: list[dict[str, Any]], *, has_media: bool) -> list[dict[str, Any]]:
        kinds = self._placed if has_media else []
        if not (kinds or self._needs_parts):
            return messages
        return [as_parts(message, kinds, self._needs_parts) for message in messages]

    def _shown(self, content: Any) -> str | None:
        """The prompt for such content, if it holds the probe as text and not as a repr."""
        try:
            text = self._apply([{"role": "user", "content": content}])
        except Exception:
            return None
        return text if _PROBE in text and repr(_PROBE) not in text else None

    def _compile(self) -> None:
        """Spare the first request the wait, and find a broken template at launch."""
        try:
            self._apply([{"role": "user", "content": "Hi"}])
        except TemplateSyntaxError as error:
            raise LaunchError(f"chat template, line {error.lineno}: {error.message}") from None
        except Exception:
            return  # it compiled, and only dislikes this conversation

    def _plain(self, message: dict[str, Any], index: int) -> dict[str, Any]:
        """The message as templates expect it: text for content, and no nulls."""
        where = f"messages[{index}]"
        plain = {name: value for name, value in message.items() if value is not None}
        plain["content"] = _text_of(plain.get("content", ""), where)
        plain["role"] = self._role(plain.get("role"), where)
        if self.parsers.reasoning_parser == "gpt-oss" and not plain["content"]:
            # Its template has this name for reasoning, and refuses it beside content.
            plain.setdefault("thinking", plain.get("reasoning_content", ""))
        if calls := plain.pop("tool_calls", None):
            try:
                plain["tool_calls"] = [self._plain_call(call) for call in calls]
            except (TypeError, KeyError, AttributeError):
                problem = f"{where}.tool_calls must be a list of objects, each with a function"
                raise RequestError(problem, field="messages") from None
        return plain

    def _role(self, role: Any, where: str) -> str:
        """Many templates silently drop a message whose role they do not name."""
        if isinstance(role, str) and role.lower() in _ROLES:
            role = role.lower()
            return "system" if role == "developer" and not self.reads(role) else role
        if isinstance(role, str) and self.reads(role):
            return role
        known = f"{', '.join(_ROLES)} or one that the chat template names"
        raise RequestError(f"{where}.role must be {known}", field="messages")

    def _plain_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments") or "{}"
        if not self._takes_mappings:
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str):
            arguments = _parsed_if_json(arguments)
        return call | {"function": call["function"] | {"arguments": arguments}}

    @cached_property
    def _takes_mappings(self) -> bool:
        """A template that wants arguments as JSON text fails on a mapping, or prints its repr."""
        arguments = {"probe": 1}
        function = {"name": "f", "arguments": arguments}
        call = {"id": "123456789", "type": "function", "function": function}
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return repr(arguments) not in self._apply(messages)
        except Exception as error:
            return not isinstance(error, TypeError)


def _parsed_if_json(text: str) -> Any:
    """A call that was cut short is still part of the history."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    match content:
        case [*parts] if all(isinstance(part, dict) for part in parts):
            if all(p.get("type") == "text" and isinstance(p.get("text"), str) for p in parts):
                return "\n".join(part["text"] for part in parts)
            problem = "has a part that is not text, and only text is supported"
        case _:
            problem = "must be a string or a list of parts"
    raise RequestError(f"{where}.content {problem}", field="messages")
