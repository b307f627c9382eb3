"""Which tokens end a reply. Stopping and grammars must agree, though they are processes apart."""

from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.core.errors import LaunchError
from headrace.core.media import language_fields


def end_tokens(
    config: Mapping[str, Any], generation: Mapping[str, Any], tokenizer_end: int | None
) -> frozenset[int]:
    """All that the model's two configurations and its tokenizer name."""
    stated = [each.get("eos_token_id") for each in (config, language_fields(config), generation)]
    listed = (ids if isinstance(ids, list) else [ids] for ids in (*stated, tokenizer_end))
    tokens = [token for ids in listed for token in ids if token is not None]
    try:
        return msgspec.convert(tokens, frozenset[int], strict=False)
    except msgspec.ValidationError:
        raise LaunchError(f"the model's eos_token_id must hold numbers, not {tokens}") from None
