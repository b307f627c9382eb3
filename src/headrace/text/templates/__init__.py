"""Where a chat template comes from: the tokenizer, a file, or those here, under SGLang's names."""

import json
import os
from importlib.resources import files
from pathlib import Path

from headrace.core.errors import LaunchError

# What ends a turn in each, where that need not be the checkpoint's own end token.
TURN_ENDS = {
    "chatml": "<|im_end|>",
    "deepseek-vl2": None,
    "gemma-it": "<end_of_turn>",
    "llama-2": None,
    "llama-3": "<|eot_id|>",
    "mistral": None,
    "vicuna_v1.1": None,
}


def built_in(name: str) -> str:
    return files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


def source_of(chosen: str | None, own: str | dict[str, str] | None) -> str:
    """Of a tokenizer's named templates, any may be used unless one is chosen."""
    if isinstance(own, dict):
        return own.get(chosen, chosen) if chosen else "\n".join(own.values())
    return chosen or own or ""


def find_template(choice: str | None, own: str | dict[str, str] | None) -> str | None:
    named = own if isinstance(own, dict) else {}
    if choice is None or choice in named:
        return choice
    if choice in TURN_ENDS:
        return built_in(choice)
    try:
        source = Path(os.path.expanduser(choice)).read_text(encoding="utf-8-sig")
        if choice.lower().endswith(".json"):
            source = json.loads(source)["chat_template"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LaunchError(
            "--chat-template must be a UTF-8 Jinja file, a JSON file with a chat_template, or one "
            f"of {', '.join([*named, *TURN_ENDS])}: {error}"
        ) from None
    if not isinstance(source, str) or "messages" not in source:
        raise LaunchError(f"--chat-template {choice!r} never uses `messages`")
    # Blank lines after the last tag are an editor's, and would end every prompt.
    return source.rstrip() if source.rstrip().endswith("%}") else source
