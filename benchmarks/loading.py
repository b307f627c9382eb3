"""How fast safetensors reach the device.

    python benchmarks/loading.py [--layers 8] [--folder FOLDER] [--cold]

Writes that many layers of Llama 8B's shape, 0.44 GB each, to a temporary folder inside FOLDER, and
fills a model from them. Prints GB/s for each of three loads: the first also pins its buffers. With
`--cold`, the files leave the page cache before each. On a GPU it also tries other numbers of
threads, and mapped files without pinned memory. It exits with 1 if a weight differs from its file.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from shapes import SHAPES

from headrace.engine.fitting.devices import choose_ops
from headrace.models import build_model, load_weights, loading, open_checkpoint
from headrace.parallel import Mesh

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE, FILES = torch.bfloat16, 2
VARIANTS = {"usual": {"_GPU_THREADS": loading._GPU_THREADS}}
if DEVICE.type == "cuda":
    VARIANTS |= {f"{count} threads": {"_GPU_THREADS": count} for count in (1, 4, 16)}
    VARIANTS |= {"mapped, 4 threads": {"_GPU_THREADS": 4, "_pinned": None}}


def write_files(folder, model):
    for number in range(FILES):
        tensors = {
            weight.name: torch.rand(weight.stored_shape, dtype=DTYPE, device=DEVICE).cpu()
            for weight in model.weights[number::FILES]
        }
        save_file(tensors, folder / f"{number}.safetensors")
    return sorted(folder.glob("*.safetensors"))


def forget(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def matches(model, paths):
    stored = {name: x for path in paths for name, x in load_file(path).items()}

    def held(weight):
        if isinstance(weight.target, torch.Tensor):
            return weight.target
        return weight.target.read(weight.first_row, weight.stored_shape[0])

    return all(torch.equal(held(x).to(DTYPE).cpu(), stored[x.name]) for x in model.weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--folder")
    parser.add_argument("--cold", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        config = SHAPES["llama-8b"] | {"num_hidden_layers": args.layers, "vocab_size": 8192}
        Path(scratch, "config.json").write_text(json.dumps(config))
        checkpoint = open_checkpoint(scratch)
        model = build_model(checkpoint.config, choose_ops(DEVICE, DTYPE, False), Mesh(), 16)
        paths = write_files(Path(scratch), model)
        size_gb = sum(path.stat().st_size for path in paths) / 1e9

        def rate():
            for path in paths * args.cold:
                forget(path)
            start = time.perf_counter()
            load_weights(model, checkpoint)
            return round(size_gb / (time.perf_counter() - start), 2)

        for name, changes in VARIANTS.items():
            with patch.multiple(loading, **changes):
                figures = {"variant": name, "gb_per_s": [rate() for _ in range(3)]}
            print(
                json.dumps({"device": DEVICE.type, "gb": round(size_gb, 2)} | figures), flush=True
            )
            if name == "usual" and not matches(model, paths):
                sys.exit("A weight differs from its file.")


if __name__ == "__main__":
    main()
