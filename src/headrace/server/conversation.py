"""What the three chat dialects share on the way in."""

import asyncio
from typing import Annotated, Any, TypeAlias

from msgspec import Meta

from headrace.engine.api.client import Client
from headrace.text.conversation import Conversation, ConversationJob
from headrace.text.intake import Job

Effort: TypeAlias = Annotated[str, Meta(max_length=16)]


def conversation_job(
    client: Client, conversation: Conversation, params: dict[str, Any], **fields: Any
) -> ConversationJob:
    """A job for `client.generate`. `fields` are those of `Job`; unset `params` may be None."""
    fields.setdefault("prompt", conversation.chat())
    fields.setdefault("field", "messages")
    return ConversationJob(
        conversation=conversation,
        params={name: value for name, value in params.items() if value is not None},
        defaults=client.tokenizer.chat_defaults(client.args),
        **fields,
    )


async def prompt_ids(client: Client, conversation: Conversation) -> list[int]:
    """The prompt that it makes, with the tokens of its media, even if that is too long to run."""
    job = Job(prompt=conversation.chat(), field="messages", params={}, rid="")
    [job] = await client.attachments.prepare([job])
    return await asyncio.to_thread(client.intake.ids, job)


def function_tool(
    name: str | None, description: str | None, parameters: Any, strict: bool | None
) -> dict[str, Any]:
    """A tool with its keys in the order that templates were trained on."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in fields.items() if v is not None}}


def function_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
