"""A request in Anthropic's form, as a conversation."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from headrace.core.errors import RequestError
from headrace.server.conversation import Effort, function_call, function_tool
from headrace.text.conversation import Conversation
from headrace.text.params import Priority, Stop, TokenCount, convert

Shape = TypeVar("Shape")


class Message(Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class Tool(Struct, frozen=True):
    name: str | None = None
    type: str | None = None  # anything but custom is a tool that Anthropic defines
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = None


class OutputFormat(Struct, frozen=True):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct, frozen=True):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(Struct, frozen=True, kw_only=True):
    """All that shapes the prompt."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    model: str | None = None
    system: str | list[dict[str, Any]] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for index, message in enumerate(self.messages):
            messages += _translated(message, f"messages[{index}]")
        last = messages[-1]
        choice, thinking = self.tool_choice or ToolChoice("auto"), self.thinking
        return Conversation(
            messages=messages,
            tools=[
                function_tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools or ()
                if tool.type in (None, "custom")
            ],
            tool_choice=_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=thinking is not None and thinking.type != "disabled",
            budget_tokens=thinking.budget_tokens if thinking else None,
            effort=self.output_config.effort if self.output_config else None,
            variables=self.chat_template_kwargs or {},
            continue_final_message=bool(last["content"]) and "tool_calls" not in last,
        )


class MessagesBody(CountBody, frozen=True, kw_only=True):
    max_tokens: TokenCount
    stream: bool | None = None
    stop_sequences: list[Stop] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    cache_salt: str | None = None
    extra_key: str | None = None
    lora_path: str | None = None
    priority: Priority | None = None

    def params(self) -> dict[str, Any]:
        wanted = (self.output_config.format if self.output_config else None) or self.output_format
        return {
            "max_new_tokens": self.max_tokens,
            "n": 1,
            "stop": self.stop_sequences,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "json_schema": wanted.schema if wanted else None,
        }


_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class _Thought(Struct):
    thinking: str


class _ToolUse(Struct):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[dict[str, Any]] | None = None
    is_error: bool | None = None


def _translated(message: Message, where: str) -> list[dict[str, Any]]:
    """Each tool result is a message of its own, ahead of whatever else the turn says."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, parts, thoughts, calls = [], [], [], []
    for block in message.content:
        match block.get("type"):
            case "tool_result":
                results.append(_result(_checked(block, _ToolResult, where)))
            case "tool_use":
                use = _checked(block, _ToolUse, where)
                calls.append(function_call(use.id, use.name, use.input))
            case "thinking":
                thoughts.append(_checked(block, _Thought, where).thinking)
            case "redacted_thinking":
                pass
            case _:
                parts.append(block)  # the template's renderer refuses all but text
    own: dict[str, Any] = {"role": message.role, "content": parts}
    own |= {"reasoning_content": "\n".join(thoughts)} if thoughts else {}
    own |= {"tool_calls": calls} if calls else {}
    return [*results, own] if parts or calls or not results else results


def _result(result: _ToolResult) -> dict[str, Any]:
    content = result.content or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if result.is_error:  # templates have no place for the flag
        parts = [{"type": "text", "text": "Error:"}, *parts]
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}


def _checked(block: dict[str, Any], shape: type[Shape], where: str) -> Shape:
    try:
        return convert(block, shape)
    except RequestError as error:
        raise RequestError(f"{where}, {block['type']} block: {error}", field="messages") from None
