"""`headrace calibrate-channels`: find the channels on which double sparsity chooses keys."""

import argparse
import shlex
from pathlib import Path

from headrace.cli.train_draft import whole_number
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs

_LEAST_TOKENS = 256


def calibrate_channels(words: list[str]) -> int:
    flags = _parser().parse_args(words)
    source, out = flags.text.expanduser(), flags.out.expanduser()
    if out.exists() or not out.parent.is_dir():
        raise LaunchError(f"--out {out} must be a new file in a folder that exists")
    try:
        text = source.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise LaunchError(f"cannot read --text {source}: {reason}") from None
    _calibrate(ServerArgs(flags.model, device=flags.device), text, out, flags.tokens, flags.length)
    sparse = ["--enable-double-sparsity", "--ds-channel-config-path", str(out)]
    print(f"To use the channels:\n  headrace serve {shlex.join([flags.model, *sparse])}")
    return 0


def _calibrate(args: ServerArgs, text: str, out: Path, tokens: int, length: int) -> None:
    # Importing torch any sooner would delay the refusal of bad input.
    import torch

    from headrace.engine.fitting.devices import choose_device
    from headrace.engine.rank import open_model
    from headrace.kernels.reference import Ops
    from headrace.layers.sparsity import full_layers
    from headrace.models import build_model, load_weights
    from headrace.models.channels import write_channels
    from headrace.parallel import Mesh
    from headrace.text.tokenizer import Tokenizer
    from headrace.training.channels import calibrate

    checkpoint, device = open_model(args), choose_device(args)
    config, tokenizer = checkpoint.config, Tokenizer.load(args)
    ids = tokenizer.encode(text, add_special_tokens=False)[:tokens]
    if len(ids) < _LEAST_TOKENS:
        raise LaunchError(f"--text has {len(ids)} tokens; give it at least {_LEAST_TOKENS}")
    length = min(length, config.context_tokens)
    # Not every CPU multiplies 16-bit numbers quickly in PyTorch.
    ops = Ops(device, torch.float32 if device.type == "cpu" else config.dtype)
    model = build_model(config, ops, Mesh(), length)
    full_layers(model)  # refuses a model before its weights are read
    load_weights(model, checkpoint)
    texts = [ids[start : start + length] for start in range(0, len(ids), length)]
    write_channels(out, calibrate(model, texts))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "headrace calibrate-channels", description="Rank a model's channels for double sparsity."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hugging Face Hub id")
    add("--text", metavar="FILE", type=Path, required=True, help="UTF-8 text like that of prompts")
    add("--out", metavar="FILE", type=Path, required=True, help="the JSON file to write")
    add("--device", choices=("cuda", "xpu", "cpu"), help="detected by default")
    count = whole_number(_LEAST_TOKENS, 2**31)
    add("--tokens", metavar="N", type=count, default=32768, help="the most to read [32768]")
    add("--length", metavar="N", type=count, default=8192, help="tokens of one sequence [8192]")
    return parser
