"""Loading an EAGLE or EAGLE3 head from any of the layouts in which they are published."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Scope
from headrace.models.checkpoint import Checkpoint
from headrace.models.config import respell
from headrace.models.eagle import Eagle, Eagle3, EagleConfig, EagleHead
from headrace.models.loading import fill_weights
from headrace.models.repository import Repository
from headrace.models.stored import Stored, list_tensors, model_tensors
from headrace.parallel import Mesh

VERSION_FIELD, VERSION = "headrace_format_version", 1  # of the heads that we train
_TAPS = "eagle_aux_hidden_state_layer_ids"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def open_eagle(
    algorithm: str, repository: Repository, load_format: str, target: Decoder
) -> tuple[EagleConfig, dict[str, Stored] | None]:
    """An EAGLE or EAGLE3 head's configuration and tensors, if it was made for `target`."""
    config = _parse(algorithm, repository.read_json("config.json"), target)
    tensors = list_tensors(Checkpoint(config, repository, load_format), _weight_name)
    if tensors is not None:
        found = "EAGLE3" if "midlayer.hidden_norm.weight" in tensors else "EAGLE"
        if "fc.weight" not in tensors:
            found = "STANDALONE"
        if found != algorithm:
            raise LaunchError(f"This draft model needs --speculative-algorithm {found}.")
    return config, tensors


def load_eagle(
    config: EagleConfig,
    tensors: dict[str, Stored] | None,
    target: Decoder,
    context_tokens: int,
    source: Checkpoint,
) -> EagleHead:
    """What the head's checkpoint leaves out is shared with `target`, which must be loaded.

    A head is never divided. What it needs of a target that is, it reads from that one's `source`.
    """
    offsets = tensors.pop("d2t", None) if tensors else None
    kind = Eagle3 if config.architecture == "EAGLE3" else Eagle
    tables = {_EMBEDDING: target.embedding, _HEAD: target.head}
    lacking = [x for x, table in tables.items() if not table.is_whole and x not in (tensors or ())]
    if tensors is not None and lacking:
        theirs = model_tensors(target, source) or {}
        tensors |= {name: theirs[tables[name].name] for name in lacking}
    head = kind(Scope(target.ops, Mesh(), context_tokens), config, target, tensors or lacking)
    if offsets is not None:
        head.vocabulary = _tokens_of_logits(offsets, head, target).to(target.ops.device)
    elif head.vocab_size != target.vocab_size:
        if tensors is not None:
            raise LaunchError("The draft model has a vocabulary of its own, but no d2t tensor.")
        head.vocabulary = torch.arange(head.vocab_size, dtype=torch.int32, device=head.ops.device)
    fill_weights(head, tensors)
    return head


def _weight_name(stored_name: str) -> str | None:
    if stored_name == "t2d" or stored_name.endswith(".rotary_emb.inv_freq"):
        return None
    return re.sub(r"^layers\.0\.", "midlayer.", stored_name.removeprefix("model."))


def _parse(algorithm: str, stored: Mapping[str, Any], target: Decoder) -> EagleConfig:
    if stored.get(VERSION_FIELD, VERSION) != VERSION:
        raise LaunchError(f"This head is not of version {VERSION}; a later Headrace may read it.")
    try:
        fields = respell({**stored, **(stored.get("transformer_layer_config") or {})})
        taps = _taps(fields, target.layers) if algorithm == "EAGLE3" else None
        fields |= {"architecture": algorithm, "taps": taps}
        config = msgspec.convert(fields, EagleConfig, strict=False)
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise LaunchError(
            f"The draft model's config.json is not that of a supported {algorithm} head: {error}. "
            "A whole model needs --speculative-algorithm STANDALONE."
        ) from error
    sizes, wanted = (config.hidden_size, config.vocab_size), (target.hidden_size, target.vocab_size)
    if sizes != wanted or (config.draft_vocab_size or 0) > target.vocab_size:
        raise LaunchError(
            f"This head was made for another model: its hidden size and vocabulary are {sizes}, "
            f"and the model's are {wanted}."
        )
    if not all(0 <= layer < target.layers for layer in config.taps or ()):
        raise LaunchError(
            f"The head reads the inputs of layers {config.taps}, but the model has "
            f"{target.layers} layers. Set {_TAPS} in the head's config.json."
        )
    return config


def _taps(fields: Mapping[str, Any], layers: int) -> list[int]:
    """In `eagle_config`, as SGLang reads it, a layer stands for its output; else for its input."""
    if outputs := (fields.get("eagle_config") or {}).get(_TAPS):
        return [layer + 1 for layer in outputs]
    return fields.get(_TAPS) or [2, layers // 2, layers - 3]


def _tokens_of_logits(offsets: Stored, head: EagleHead, target: Decoder) -> Tensor:
    """`d2t` holds how far each token lies beyond the index of its logit."""
    if offsets.shape == (head.vocab_size,):
        distances = offsets.file.read(offsets.name, (slice(None),))
        assert isinstance(distances, Tensor)
        tokens = distances + torch.arange(head.vocab_size)
        if tokens.min() >= 0 and tokens.max() < target.vocab_size:
            return tokens.int()
    raise LaunchError(
        f"The draft model's d2t must map {head.vocab_size} logits into the model's vocabulary."
    )
