"""Tiny checkpoints as GGUF files, written and named by the `gguf` package."""

import json
import re
from collections import defaultdict

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

ARCHITECTURES = {"mixtral": "llama", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}


def write_gguf(folder, path, types=lambda name: "F32", tensors=(), metadata=(), parts=0):
    """`types` gives a matrix's type, and `parts` the most tensors of a split file's part."""
    config = json.loads((folder / "config.json").read_text())
    name = ARCHITECTURES.get(config["model_type"], config["model_type"].removesuffix("_text"))
    writer = gguf.GGUFWriter(path, name, split_max_tensors=parts)
    stated = {f"{name}.{key}": config.get(field) for field, key in KEYS.items() if field in config}
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    stated[f"{name}.rope.freq_base"] = float(rope["rope_theta"])
    if fraction := rope.get("partial_rotary_factor"):
        head_size = config["hidden_size"] // config["num_attention_heads"]
        stated[f"{name}.rope.dimension_count"] = int(head_size * fraction)
    for key, value in (stated | _vocabulary(folder, config) | dict(metadata)).items():
        if isinstance(value, int):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in (_tensors(folder, config, name) | dict(tensors)).items():
        kind = gguf.GGMLQuantizationType[types(key) if tensor.ndim > 1 else "F32"]
        writer.add_tensor(key, _blocks(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _blocks(values, kind):
    """The package cannot round to these two types, so they get random codes under small scales."""
    scales = {"Q4_K": slice(0, 4), "Q6_K": slice(-2, None)}.get(kind.name)
    if scales is None:
        return gguf.quantize(values, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (values.size // weights, size), np.uint8)
    blocks[:, scales].view(np.float16)[:] = 2**-14
    return blocks.reshape(len(values), -1)


def _vocabulary(folder, config):
    stored = json.loads((folder / "tokenizer.json").read_text())
    spelt = {index: token for token, index in stored["model"]["vocab"].items()}
    special = {token["id"] for token in stored["added_tokens"]}
    ids = range(config["vocab_size"])
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [spelt.get(i, f"[PAD{i}]") for i in ids],
        "tokenizer.ggml.token_type": [3 if i in special else 1 if i in spelt else 5 for i in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def _tensors(folder, config, architecture):
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    tensors, experts = {}, defaultdict(dict)
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for key, tensor in load_file(folder / "model.safetensors").items():
        if architecture in ("llama", "smollm3") and re.search(r"\.[qk]_proj\.", key):
            tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and key.endswith("norm.weight"):
            tensor = tensor + 1
        if found := re.search(r"(?<=\.experts)\.(\d+)", key):
            experts[key.replace(f"experts{found[0]}", "experts")][int(found[1])] = tensor
        else:
            tensors[key] = tensor
    tensors |= {key: torch.stack([x[i] for i in sorted(x)]) for key, x in experts.items()}
    return {names.get_name(key, (".weight", ".bias")): x for key, x in tensors.items()}
