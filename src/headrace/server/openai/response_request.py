"""A request to `/v1/responses`, as a conversation."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from headrace.core.errors import RequestError
from headrace.server.conversation import Effort, function_call, function_tool
from headrace.text.conversation import Conversation
from headrace.text.params import Priority, Seed, TokenCount, convert

Item: TypeAlias = dict[str, Any]

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")


class Tool(Struct, frozen=True, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedChoice(Struct, frozen=True):
    type: Literal["function"]
    name: str


class ReasoningOptions(Struct, frozen=True):
    effort: Effort | None = None


class Format(Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct, frozen=True):
    format: Format | None = None


class ResponsesBody(Struct, frozen=True, kw_only=True):
    input: str | list[Item] | None = None
    model: str | None = None
    lora_path: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    max_output_tokens: TokenCount | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: Annotated[dict[str, Any], Meta(max_length=16)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    # OpenAI has none of the rest.
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | list[str] | None = None
    seed: Seed | None = None
    max_thinking_tokens: TokenCount | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: Priority | None = None
    cache_salt: str | None = None
    extra_key: str | None = None

    def items(self) -> list[Item]:
        given = self.input
        return [{"role": "user", "content": given}] if isinstance(given, str) else given or []

    def conversation(self, items: list[Item]) -> Conversation:
        """`items` are this request's, after those of the responses that it follows."""
        if not items:
            raise RequestError("input is empty", field="input")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        try:
            for item in items:
                _add(messages, item)
        except RequestError as error:
            raise RequestError(f"input: {error}", field="input") from None
        for message in messages:
            if "reasoning_content" in message:  # joined once, since a turn may have any number
                message["reasoning_content"] = "".join(message["reasoning_content"])
        choice = self.tool_choice
        return Conversation(
            messages=messages,
            # The other kinds are run by OpenAI's servers, or are not JSON functions.
            tools=[
                function_tool(tool.name, tool.description, tool.parameters, tool.strict)
                for tool in self.tools or ()
                if tool.type == "function"
            ],
            tool_choice=(
                {"function": {"name": choice.name}} if isinstance(choice, NamedChoice) else choice
            ),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            effort=self.reasoning.effort if self.reasoning else None,
            budget_tokens=self.max_thinking_tokens,
            variables=self.chat_template_kwargs or {},
        )

    def params(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAMPLING} | {
            "max_new_tokens": self.max_output_tokens,
            "n": 1,
            "sampling_seed": self.seed,
            "json_schema": self._schema(),
        }

    def _schema(self) -> dict[str, Any] | None:
        wanted = self.text.format if self.text else None
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.schema is None:
            raise RequestError("text.format needs a schema", field="text")
        return wanted.schema


_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "stop",
)


class _Message(Struct, tag="message"):
    role: str
    content: str | list[Item]


class _Reasoning(Struct, tag="reasoning"):
    content: list[Item] | None = None


class _Call(Struct, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _CallOutput(Struct, tag="function_call_output"):
    call_id: str
    output: str | list[Item]


_ITEM: Any = _Message | _Reasoning | _Call | _CallOutput


def _add(messages: list[Any], item: Item) -> None:
    match convert(item | {"type": item.get("type") or "message"}, _ITEM):
        case _Message("assistant", content):
            _assistant(messages)["content"] += _parts(content)
        case _Message(role, content):
            messages.append({"role": role, "content": _parts(content)})
        case _Reasoning(content):
            texts = (part.get("text") for part in content or ())
            turn = _assistant(messages)
            if thought := "".join(text for text in texts if isinstance(text, str)):
                turn.setdefault("reasoning_content", []).append(thought)
        case _Call(call_id, name, arguments):
            calls = _assistant(messages).setdefault("tool_calls", [])
            calls.append(function_call(call_id, name, arguments))
        case _CallOutput(call_id, output):
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(output)})


def _assistant(messages: list[Any]) -> dict[str, Any]:
    """Reasoning, text and calls that follow one another are one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(content: str | list[Item]) -> list[Item]:
    """The template's renderer refuses those that are not text."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [p | {"type": "text"} if p.get("type") in _TEXT_PARTS else p for p in content]
