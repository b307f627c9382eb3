"""The file that ranks each KV head's channels for double sparsity.

It is one JSON object: `version`, and under `model.layers.N.self_attn.KIND_proj` a list for each
KV head of its channels, the heaviest first. SGLang's files are the same without a version.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.layers.attention import Attention

VERSION = 1


def _key(layer: int, kind: str) -> str:
    return f"model.layers.{layer}.self_attn.{kind}_proj"


def write_channels(path: Path, orders: Mapping[tuple[int, str], Tensor]) -> None:
    """`orders` is by layer and kind. A failure leaves an earlier file as it was."""
    entries = {_key(*place): order.tolist() for place, order in orders.items()}
    draft = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        draft.write_text(json.dumps({"version": VERSION} | entries))
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise LaunchError(f"cannot write {path}: {error.strerror}") from None


def read_channels(path: Path, kind: str, layers: Mapping[int, Attention]) -> dict[int, Tensor]:
    """For each of these layers, int32 [all KV heads, head dim]."""
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"cannot read the channels in {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"{path} is no JSON object: {error}") from None
    if not isinstance(stored, dict):
        raise LaunchError(f"{path} is no JSON object; make it with `headrace calibrate-channels`")
    if stored.get("version", VERSION) != VERSION:
        raise LaunchError(f"{path} is not of version {VERSION}; a later Headrace may read it")
    orders = {}
    for number, layer in layers.items():
        heads, dim = layer.group.all_kv_heads, layer.group.head_dim
        order = stored.get(key := _key(number, kind))
        fits = isinstance(order, list) and len(order) == heads
        if not fits or not all(_is_order(head, dim) for head in stored[key]):
            raise LaunchError(
                f"{path} does not fit this model: {key} must order the {dim} channels of each of "
                f"{heads} KV heads. Make it with `headrace calibrate-channels`"
            )
        orders[number] = torch.tensor(order, dtype=torch.int32)
    return orders


def _is_order(channels: object, dim: int) -> bool:
    if not isinstance(channels, list) or any(type(each) is not int for each in channels):
        return False
    return sorted(channels) == list(range(dim))
