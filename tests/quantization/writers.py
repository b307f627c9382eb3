"""Quantized copies of a checkpoint. Each writer also yields the weights that its tensors mean."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

PROJECTION = re.compile(r"layers\..*(_proj\w*|\.w[123])\.weight$")
FP8 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def convert(source, target, writer, config, only=PROJECTION):
    """Returns two folders: the quantized checkpoint, in two files, and its dequantized twin."""
    tensors, meant = {}, load_file(source / "model.safetensors")
    for name, weight in dict(meant).items():
        if only.search(name):
            parts, decoded = writer(weight.float())
            meant[name] = decoded.float().contiguous()
            module = name.removesuffix("weight")
            tensors |= {module + leaf: x.detach().contiguous() for leaf, x in parts.items()}
        else:
            tensors[name] = weight
    folders = target / "quantized", target / "dequantized"
    for folder in folders:
        shutil.copytree(
            source,
            folder,
            ignore=lambda _, names: [
                n for n in names if "safetensors" in n or n in ("onnx", "runs")
            ],
        )
    for side in (True, False):
        part = {name: x for name, x in tensors.items() if ("scale" in name) == side}
        save_file(part, folders[0] / f"part-{side:d}.safetensors")
    save_file(meant, folders[1] / "model.safetensors", {"format": "pt"})
    fields = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folders[0] / "config.json").write_text(json.dumps(fields))
    return folders


def compressed_tensors(preset, **changes):
    """The writer and the configuration, both by the library's own code."""
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import (
        QuantizationConfig,
        fake_quantize,
        initialize_module_for_quantization,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = numbers = scheme.weights.model_copy(update=changes)

    def write(weight):
        module = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
        module.weight.copy_(weight)
        initialize_module_for_quantization(module, scheme)
        counts = (*module.weight_scale.shape, 1)[:2]
        block = numbers.block_structure or [
            n // c for n, c in zip(weight.shape, counts, strict=True)
        ]
        high, low = (torch.max_pool2d(x[None], block, ceil_mode=True)[0] for x in (weight, -weight))
        overall = None
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        scale, zero = calculate_qparams(-low, high, numbers, overall)
        module.weight_scale.data = scale.reshape(module.weight_scale.shape)
        module.weight_zero_point.data = zero.reshape(module.weight_zero_point.shape)
        meant = fake_quantize(weight, scale, zero, numbers, global_scale=overall)
        compress_module(module)
        return module.state_dict(), meant

    stored_as = infer_module_format(torch.nn.Linear, scheme).value
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=stored_as)
    return write, config.model_dump(mode="json")


def _spread(scales, block, shape):
    return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[
        : shape[0], : shape[1]
    ]


def fp8(block=None, leaf="weight_scale", **extras):
    """One scale for each block. A width of 0 stands for whole rows."""

    def write(weight):
        size = (block[0], block[1] or weight.shape[1]) if block else weight.shape
        scales = torch.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
        codes = (weight / _spread(scales, size, weight.shape)).to(FP8)
        parts = {"weight": codes, leaf: scales if block else scales[0, 0]}
        parts |= {name: torch.tensor(value) for name, value in extras.items()}
        return parts, codes.float() * _spread(scales, size, weight.shape)

    return write


def _words(numbers, bits, order=None):
    """Pack the last axis. Field i of a word holds its number `order[i]`."""
    fields = numbers.long().unflatten(-1, (-1, 32 // bits))
    return sum(fields[..., at] << bits * i for i, at in enumerate(order or range(32 // bits))).int()


def _unsigned(weight, bits, group, symmetric=False):
    groups, top = weight.unflatten(1, (-1, group)), 2**bits - 1
    low, high = groups.aminmax(dim=2)
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if symmetric else (low, high)
    scales = ((high - low) / top).half()
    zeros = (
        torch.full_like(low, (top + 1) // 2) if symmetric else (-low / scales).round().clamp(1, top)
    )
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    meant = (codes - zeros[..., None]) * scales[..., None]
    return codes.flatten(1), zeros, scales, meant.flatten(1)


def awq(group):
    def write(weight):
        codes, zeros, scales, meant = _unsigned(weight, 4, group)
        qweight, qzeros = (_words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, meant

    return write, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}


def gptq(bits, group, sym=False, desc_act=False, checkpoint_format="gptq", one_order=True):
    shuffler = torch.Generator().manual_seed(0)

    def write(weight):
        order = inputs = torch.arange(weight.shape[1])
        if desc_act:
            order = torch.randperm(
                len(inputs), generator=shuffler.manual_seed(0) if one_order else shuffler
            )
        size = group if group > 0 else len(inputs)
        codes, zeros, scales, meant = _unsigned(weight[:, order], bits, size, sym)
        back = order.argsort()
        return {
            "qweight": _words(codes[:, back], bits).T,
            "qzeros": _words(zeros.T - int(checkpoint_format == "gptq"), bits),
            "scales": scales.T,
            "g_idx": (inputs // size)[back].int(),
            "bias": torch.zeros(len(weight)),
        }, meant[:, back]

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    return write, config | {"desc_act": desc_act, "checkpoint_format": checkpoint_format}


def _nibbles(codes):
    return (codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4).to(torch.uint8)


def modelopt_nvfp4(weight):
    overall = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 / overall).to(FP8)
    each = scales.float().repeat_interleave(16, 1) * overall
    codes = ((weight / each)[..., None] - FP4).abs().argmin(2)
    parts = {"weight": _nibbles(codes), "weight_scale": scales, "weight_scale_2": overall}
    return parts | {"input_scale": torch.tensor(0.1)}, FP4[codes] * each


def w4afp8(weight):
    inputs = weight.shape[1]
    padded = torch.nn.functional.pad(weight, (0, -inputs % 128))
    codes, _, scales, meant = _unsigned(padded, 4, 128, symmetric=True)
    codes, meant = codes[:, :inputs], meant[:, :inputs]
    return {
        "weight": _nibbles(codes.long() - 8).view(torch.int8),
        "weight_scale_inv": scales,
    }, meant


def calibrated_kv(source, folder, texts, strategy="tensor"):
    """A copy with scales for an FP8 cache, named and computed by compressed-tensors; and those."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    caches = [model(torch.tensor([ids])).past_key_values for ids in texts]
    numbers = {"num_bits": 8, "type": "float", "strategy": strategy}
    config = QuantizationConfig(config_groups={}, kv_cache_scheme=numbers)
    apply_quantization_config(model, config)
    scales = {name: x for name, x in model.state_dict().items() if name.endswith("_scale")}
    scales = {name: x for name, x in scales.items() if not name.endswith("q_scale")}
    for name, scale in scales.items():
        layer, half = int(name.split(".")[2]), "keys" if "k_scale" in name else "values"
        seen = torch.cat([getattr(cache.layers[layer], half)[0] for cache in caches], 1)
        low, high = seen.reshape(scale.numel(), -1).aminmax(dim=1)
        scale.copy_(calculate_qparams(low, high, config.kv_cache_scheme)[0].view(scale.shape))
    plain = convert(source, folder, None, config.model_dump(mode="json"), re.compile("^$"))[0]
    save_file(scales, plain / "part-1.safetensors")
    return plain, scales
