"""Measures how far each quantized format moves a model's predictions.

Usage: python -m benchmarks.divergence [MODEL] [--formats NAME ...]

Prints the mean KL divergence from the unquantized model over 2,048 tokens of the reference manual
that comes with Python. Sums are float32 and activations are not rounded, so it is the weights'
share alone. The checkpoints are written here by plain rounding, without calibration. The `kv-`
formats round keys and values instead, and their scales are calibrated on other pages of the manual.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer

from headrace.models import open_checkpoint
from tests.models.driver import load, logprobs
from tests.quantization.writers import (
    awq,
    calibrated_kv,
    compressed_tensors,
    convert,
    fp8,
    gptq,
    modelopt_nvfp4,
    w4afp8,
)

TOPICS, TOKENS = ("assignment", "comparisons", "import", "types"), 512
OTHER_TOPICS = ("calls", "execmodel", "formatstrings", "specialnames")
KV = {"kv-e4m3": torch.float8_e4m3fn, "kv-e5m2": torch.float8_e5m2}
KV |= {"kv-e4m3-scaled": torch.float8_e4m3fn}
AT_LOAD = ("fp8", "w8a8_int8", "int4")
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
# Groups of 64, because 128 does not divide the widths of SmolLM2.
WRITTEN = {
    "fp8-tensor": lambda: compressed_tensors("FP8"),
    "fp8-channel": lambda: compressed_tensors("FP8_DYNAMIC"),
    "fp8-block": lambda: (fp8((128, 128), "weight_scale_inv"), BLOCKS),
    "w8a8": lambda: compressed_tensors("W8A8"),
    "w8a16": lambda: compressed_tensors("W8A16", group_size=64),
    "w4a16": lambda: compressed_tensors("W4A16", group_size=64),
    "w4a16-zeros": lambda: compressed_tensors("W4A16_ASYM", group_size=64),
    "w4a8": lambda: compressed_tensors("W4AFP8", group_size=64),
    "awq": lambda: awq(64),
    "gptq": lambda: gptq(4, 64, sym=True, desc_act=True),
    "gptq-8": lambda: gptq(8, 64, sym=True),
    "mxfp8": lambda: compressed_tensors("MXFP8"),
    "modelopt-nvfp4": lambda: (modelopt_nvfp4, MODELOPT),
    "w4afp8": lambda: (w4afp8, {"quant_method": "w4afp8"}),
    "nvfp4": lambda: compressed_tensors("NVFP4"),
    "mxfp4": lambda: compressed_tensors("MXFP4"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=[*AT_LOAD, *WRITTEN, *KV])
    args = parser.parse_args()
    checkpoint = open_checkpoint(args.model)
    checkpoint.weight_files()
    [words] = checkpoint.repository.fetch(["tokenizer.json"])
    texts, others = (
        [Tokenizer.from_file(str(words)).encode(topics[name]).ids[:TOKENS] for name in names]
        for names in (TOPICS, OTHER_TOPICS)
    )

    def predict(folder, kept=None, **options):
        model = load(folder, context_tokens=TOKENS, **options)
        return torch.cat([logprobs(model, ids, chunk=TOKENS, page_dtype=kept) for ids in texts])

    source = checkpoint.repository.folder
    expected = predict(source)
    for name in args.formats or [*AT_LOAD, *WRITTEN, *KV]:
        with tempfile.TemporaryDirectory() as scratch:
            if name in AT_LOAD:
                actual = predict(source, quantization=name)
            elif name.endswith("scaled"):
                folder, _ = calibrated_kv(source, Path(scratch), others)
                actual = predict(folder, KV[name], kv_scales=True)
            elif name in KV:
                actual = predict(source, KV[name])
            else:
                actual = predict(convert(source, Path(scratch), *WRITTEN[name]())[0])
        same = (actual.argmax(1) == expected.argmax(1)).float().mean()
        divergence = (expected - actual).mul_(expected.exp()).sum(1).mean()
        print(f"{name:12} KL {divergence:.4f}  same first choice {same:.1%}", flush=True)


if __name__ == "__main__":
    main()
