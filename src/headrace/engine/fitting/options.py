"""Fits the options to the model or refuses them, before its weights are read."""

import logging
from dataclasses import replace

import torch

from headrace.core.errors import LaunchError
from headrace.core.flags import flag_of
from headrace.core.media import family_of, why_text_only
from headrace.core.options import ServerArgs, node_ranks
from headrace.core.pooling import Pooling
from headrace.engine.fitting import devices, memory, sizing
from headrace.engine.fitting.devices import Defaults
from headrace.engine.ranks.participant import share_device
from headrace.engine.tiers import host_memory
from headrace.kernels.accelerator import detected, is_nvidia
from headrace.models import Checkpoint, Decoder, outline_model, weight_bytes
from headrace.parallel import Mesh
from headrace.runner.routes import log_routes

log = logging.getLogger(__name__)

# The steps whose pages may be held at once, with some to spare.
_STEPS_OF_PAGES = 4


def check_layout(args: ServerArgs, checkpoint: Checkpoint, device: torch.device) -> None:
    """Refuse ranks that the model cannot be divided among, or that their devices cannot hold."""
    config = checkpoint.config
    dtype = devices.choose_dtype(args, config.dtype)
    if args.ep_size > 1 or args.enable_two_batch_overlap:
        _check_experts(args, outline_model(config, dtype, Mesh.of(args), context_tokens=1))
    meshes = [Mesh.of(args, rank) for rank in range(node_ranks(args))]
    shares = [weight_bytes(config, dtype, mesh) - sizing.offload_bytes(args) for mesh in meshes]
    needed_bytes = sum(shares) if share_device(args, device) else max(shares)
    found = memory.measure(device)
    sizing.check_weights_fit(needed_bytes, found)
    sizing.check_fraction(args, needed_bytes, found)


def _check_experts(args: ServerArgs, model: Decoder) -> None:
    if args.ep_size > 1 and not model.has_experts:
        raise LaunchError("This model has no experts for --ep-size to divide; remove it")
    for name in ("enable_two_batch_overlap", "enable_eplb"):
        if getattr(args, name) and not any(block.experts for block in model.blocks):
            raise LaunchError(f"This model has no layers of experts alone; remove {flag_of(name)}")


def fit_options(args: ServerArgs, checkpoint: Checkpoint, defaults: Defaults) -> ServerArgs:
    if args.enable_lora:
        _check_lora(checkpoint)
    family = family_of(checkpoint.repository.read_json("config.json"))
    takes_media = not why_text_only(args, family, checkpoint.pooling is not None)
    if args.enable_pdmux:
        _check_multiplexing(checkpoint, takes_media)
        _require_gpu(args)
    if args.enable_return_routed_experts:
        log_routes(_outline(checkpoint), step_tokens=1)
    if args.enable_hierarchical_cache:
        free_bytes = memory.measure(torch.device("cpu")).free_bytes
        host_memory.check_fits(args.hicache_size * host_memory.GB, free_bytes)
    if checkpoint.falls_back:
        return _for_fallback(args, checkpoint.config.architecture)
    if args.enable_torch_compile:
        log.warning("Ignoring --enable-torch-compile: it is for the Transformers fallback")
    if checkpoint.pooling is not None:
        return _for_pooling(args, checkpoint.pooling, checkpoint.config.context_tokens, defaults)
    return args


def _check_lora(checkpoint: Checkpoint) -> None:
    if checkpoint.falls_back:
        raise LaunchError("LoRA is not supported with the Transformers fallback")
    if checkpoint.pooling is not None or checkpoint.config.architecture.startswith("Whisper"):
        raise LaunchError("LoRA is not supported for models that pool or transcribe")


def _outline(checkpoint: Checkpoint) -> Decoder:
    return outline_model(checkpoint.config, torch.float32, Mesh(), context_tokens=1)


def _check_multiplexing(checkpoint: Checkpoint, takes_media: bool) -> None:
    if takes_media:
        raise LaunchError("--enable-pdmux serves only text: add --disable-multimodal")
    if checkpoint.pooling or checkpoint.falls_back or _outline(checkpoint).is_recurrent:
        raise LaunchError(
            "--enable-pdmux is not for models that pool, have recurrent layers or run on the "
            "Transformers fallback"
        )


def _require_gpu(args: ServerArgs) -> None:
    if args.device == "cpu" or not is_nvidia(torch.device(detected())):
        raise LaunchError("--enable-pdmux needs an NVIDIA GPU")


def _for_fallback(args: ServerArgs, architecture: str) -> ServerArgs:
    if args.speculative_algorithm not in (None, "NGRAM"):
        raise LaunchError("With the Transformers fallback, --speculative-algorithm can be NGRAM")
    if args.cpu_offload_gb:
        raise LaunchError("The Transformers fallback cannot offload: remove --cpu-offload-gb")
    if args.enable_deterministic_inference:
        raise LaunchError(
            "The rounding of the Transformers fallback depends on the batch: "
            "remove --enable-deterministic-inference"
        )
    log.warning("%s runs on the model code of Transformers, without graphs.", architecture)
    return replace(args, disable_cuda_graph=True)


def _for_pooling(
    args: ServerArgs, pooling: Pooling, trained_tokens: int, defaults: Defaults
) -> ServerArgs:
    if args.speculative_algorithm is not None:
        raise LaunchError("This model pools and generates nothing: remove --speculative-algorithm")
    context = args.context_length or min(pooling.max_tokens or trained_tokens, trained_tokens)
    args = replace(args, context_length=context, grammar_backend="none")
    if pooling.resumable:
        return args
    given = max(args.chunked_prefill_size or args.max_prefill_tokens or 0, 0)
    step_tokens = given or max(defaults.step_tokens, context * pooling.bidirectional)
    # Pages are then only a step's scratch space, and a larger pool would hold nothing.
    step_slots = step_tokens + (args.max_running_requests or defaults.rows) * args.page_size
    return replace(
        args,
        disable_radix_cache=True,
        chunked_prefill_size=step_tokens,
        max_total_tokens=args.max_total_tokens or context + _STEPS_OF_PAGES * step_slots,
    )
