"""Finds the language model inside a checkpoint that also sees or hears."""

import re
from collections.abc import Mapping
from typing import Any

from headrace.core.media import family_of, language_fields

_ENCODERS = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|connector|multi_modal_projector|image_newline"
    r"|aligner|vqmodel|generation_\w+|embed_tokens_extend"
    r"|mlp1|vision|projector|view_seperator)\b"
)
_DECODER = re.compile(r"^(model\.)?(language_model|language|text_model)\.(model\.)?")


def unwrap(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The configuration of the language model, as if it stood alone."""
    family = family_of(stored)
    if family is None or family.transcribes:
        return stored
    text = dict(language_fields(stored))
    # Either may say so. A head of its own in the checkpoint outranks both.
    if stored.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    language = family.language or text.get("model_type") or "llama"
    if text.get("use_mla") is False:
        language = "deepseek"
    names = {"architectures": None, "model_type": language, "wrapped": True}
    return {**stored, **names, "text_config": text}


def unwrapped_name(stored_name: str) -> str | None:
    """What the language model alone would call a tensor, or None if it is an encoder's."""
    if _ENCODERS.match(stored_name):
        return None
    return _DECODER.sub("model.", stored_name).replace("model.lm_head.", "lm_head.")
