"""What a page's values depend on beside its tokens. Servers share pages only if it is the same."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from headrace.engine.rank import RankParts
from headrace.engine.tiers.host_memory import HostSide
from headrace.kernels.accelerator import is_nvidia, runtime
from headrace.models import Checkpoint
from headrace.stores.entry import VERSION

# These depend on the served context.
_STRETCHED_ROPE = re.compile(r'"(dynamic|longrope|su|dual_chunk_attention_config)"')
_READERS = 8


def identify(checkpoint: Checkpoint, parts: RankParts, host: HostSide) -> bytes:
    """Reads all weights once more. Changing what goes in here orphans every stored entry."""
    args, ops, capacity = parts.args, parts.ops, parts.capacity
    config = checkpoint.repository.read_json("config.json"), args.json_model_override_args
    stretched = _STRETCHED_ROPE.search(json.dumps(config))
    facts: dict[str, object] = {
        "version": VERSION,
        "weights": _weights(checkpoint),
        "config": config,
        "context": capacity.context_tokens if stretched else None,
        "page_size": capacity.page_size,
        "shapes": host.memory.layout.shapes,
        "windows": [group.window for group in capacity.groups],
        "dtypes": host.dtypes,
        "precision": [str(ops.dtype), args.quantization, args.torchao_config],
        "transformers": checkpoint.falls_back,
    }
    if ops.deterministic:  # the bits of another server's pages depend on their batch
        facts["deterministic"] = _rounding(parts)
    if args.ds_channel_config_path is not None:  # it orders the channels of stored keys
        chosen = {name: value for name, value in vars(args).items() if name.startswith("ds_")}
        channels = _digest(Path(args.ds_channel_config_path).expanduser())
        facts["sparsity"] = chosen | {"ds_channel_config_path": channels}
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:16]


def _rounding(parts: RankParts) -> list[object]:
    """What still decides the last bits, once the batch does not."""
    args, device = parts.args, parts.ops.device
    chip = None if device.type == "cpu" else runtime(device).get_device_name(device)
    return [parts.ops.name, chip, is_nvidia(device), args.tp_size, args.pp_size, args.ep_size]


def _weights(checkpoint: Checkpoint) -> list[str]:
    if checkpoint.load_format == "dummy":
        return []
    with ThreadPoolExecutor(_READERS) as readers:
        return sorted(readers.map(_digest, checkpoint.weight_files()))


def _digest(path: Path) -> str:
    digest, block = xxhash.xxh3_128(), memoryview(bytearray(2**22))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()
