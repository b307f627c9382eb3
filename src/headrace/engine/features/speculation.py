"""Turns the speculative options into a drafter, and says what it needs of the capacity."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from headrace.core.capacity import MAX_WIDTH, KVGroup
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.decoding.drafting import (
    Costs,
    Drafter,
    DraftShape,
    EagleDrafter,
    NgramDrafter,
    Stage,
    StandaloneDrafter,
)
from headrace.engine.fitting import devices, memory, sizing
from headrace.kernels.reference import Ops
from headrace.layers.prediction import PredictionHead
from headrace.models import (
    Checkpoint,
    Decoder,
    build_model,
    load_weights,
    open_checkpoint,
    outline_model,
    weight_bytes,
)
from headrace.models.eagle import EagleHead
from headrace.models.eagle_checkpoint import load_eagle, open_eagle
from headrace.models.prediction_checkpoint import load_prediction_head
from headrace.models.repository import Repository
from headrace.parallel import Mesh

log = logging.getLogger(__name__)

DraftModel: TypeAlias = Decoder | EagleHead | PredictionHead

_CHAIN, _LLAMA_TREE = DraftShape(3, 1, 4), DraftShape(5, 4, 8)
_NGRAM_WIDTH = 12
_MAX_BRANCHES = 16
# The sizes of one family pad the same tokenizer differently.
_VOCABULARY_PADDING = 0.01


@dataclass(frozen=True)
class Needs:
    """What every rank must know of the drafter, which lives whole on the one that samples."""

    width: int
    margin_tokens: int = 0
    groups: tuple[KVGroup, ...] = ()
    taps: tuple[int, ...] = ()
    branching: bool = False
    reads_output: bool = False  # the last block's, at every token


@dataclass(frozen=True)
class Speculation:
    """A drafter whose weights are loaded, before the pools have a size."""

    drafter: Callable[[Stage], Drafter]
    needs: Needs
    weight_bytes: int = 0


def check(args: ServerArgs, checkpoint: Checkpoint) -> None:
    """Refuse what the options and the model's configuration rule out."""
    algorithm, path = args.speculative_algorithm, args.speculative_draft_model_path
    if algorithm is None:
        return
    if algorithm == "NEXTN" and checkpoint.config.prediction_names() is None:
        raise LaunchError(
            "--speculative-algorithm NEXTN cannot run: this model has no multi-token prediction "
            "head. Use EAGLE3, EAGLE, STANDALONE or NGRAM"
        )
    needs_path = algorithm not in ("NGRAM", "NEXTN")
    if needs_path == (path is None) and not _uses_own_head(args, checkpoint):
        need = "needs a" if path is None else "takes no"
        raise LaunchError(
            f"--speculative-algorithm {algorithm} {need} --speculative-draft-model-path"
        )
    if not 2 <= (args.speculative_num_draft_tokens or 2) <= MAX_WIDTH:
        raise LaunchError(f"--speculative-num-draft-tokens can be 2 to {MAX_WIDTH}")


def prepare(
    args: ServerArgs, model: Decoder, checkpoint: Checkpoint, context: int
) -> Callable[[], Speculation] | None:
    """Refuse a drafter that does not suit the still empty `model`, whose weights may take long.

    The result loads the drafter, once the model is filled.
    """
    algorithm, path = args.speculative_algorithm, args.speculative_draft_model_path
    if algorithm is None:
        return None
    costs = None
    if not args.disable_adaptive_speculation:
        costs = Costs(devices.defaults_for(model.ops.device).token_cost)
    if algorithm == "NGRAM":
        width = _fitting(args.speculative_num_draft_tokens or _NGRAM_WIDTH, model)
        return lambda: Speculation(partial(NgramDrafter, width=width, costs=costs), Needs(width))

    shape = _shape(args, checkpoint.config.architecture, model.is_recurrent)
    shape = replace(shape, width=_fitting(shape.width, model))
    if args.enable_return_routed_experts and shape.branches > 1:
        raise LaunchError("--enable-return-routed-experts needs --speculative-eagle-topk 1")
    load: Callable[[], DraftModel]
    if path is None or _uses_own_head(args, checkpoint):
        load = partial(load_prediction_head, checkpoint, model, context)
    elif algorithm == "STANDALONE":
        load = partial(_load_standalone, _open_standalone(args, path, model), model.ops, context)
    else:
        repository = Repository.open(path, None, args.download_dir)
        config, tensors = open_eagle(algorithm, repository, _draft_format(args), model)
        load = partial(load_eagle, config, tensors, model, context, checkpoint)
    return lambda: _with_draft(load(), model, shape, costs)


def _with_draft(
    draft: DraftModel, model: Decoder, shape: DraftShape, costs: Costs | None
) -> Speculation:
    if costs is not None:
        # Stages read their weights one after another.
        share = _weights_read(draft) / _weights_read(model) / model.mesh.pp_size
        costs = replace(costs, draft_pass=share)

    def drafter(stage: Stage) -> Drafter:
        if isinstance(draft, Decoder):
            return StandaloneDrafter(stage, draft, shape, costs)
        return EagleDrafter(stage, draft, shape, costs)

    stored_bytes = round(sum(weight.held_bytes(model.ops.dtype) for weight in draft.weights))
    taps = () if isinstance(draft, Decoder) else draft.taps
    reads_output = not (isinstance(draft, Decoder) or taps)
    needs = Needs(shape.width, shape.slots, draft.kv_groups, taps, shape.branches > 1, reads_output)
    return Speculation(drafter, needs, stored_bytes)


def _uses_own_head(args: ServerArgs, checkpoint: Checkpoint) -> bool:
    """SGLang's users also ask for it as EAGLE, and by naming the model as its own drafter."""
    return (
        args.speculative_algorithm in ("NEXTN", "EAGLE")
        and args.speculative_draft_model_path in (None, args.model_path)
        and checkpoint.config.prediction_names() is not None
    )


def _shape(args: ServerArgs, architecture: str, is_recurrent: bool) -> DraftShape:
    is_tree = architecture == "LlamaForCausalLM" and args.speculative_algorithm != "STANDALONE"
    usual = _LLAMA_TREE if is_tree else _CHAIN
    depth, width = args.speculative_num_steps, args.speculative_num_draft_tokens
    branches = args.speculative_eagle_topk or usual.branches
    if args.enable_deterministic_inference and branches > 1:
        log.warning("Deterministic inference drafts chains: --speculative-eagle-topk is 1.")
        branches = 1
    if is_recurrent and branches > 1:
        log.warning("A model with recurrent layers drafts chains: --speculative-eagle-topk is 1.")
        branches = 1
    if branches == 1:
        depth = depth or (width - 1 if width else usual.depth)
        if width not in (None, depth + 1):
            log.warning("A chain of depth %d has %d tokens, not %d.", depth, depth + 1, width)
        shape = DraftShape(depth, 1, depth + 1)
    else:
        depth, width = depth or usual.depth, width or usual.width
        shape = DraftShape(depth, branches, min(width, 1 + branches + (depth - 1) * branches**2))
    if shape.slots > MAX_WIDTH or shape.width > MAX_WIDTH or branches > _MAX_BRANCHES:
        raise LaunchError(
            f"--speculative-num-steps can be at most {MAX_WIDTH - 1}, --speculative-eagle-topk "
            f"{_MAX_BRANCHES}, and their product {MAX_WIDTH}"
        )
    return shape


def _fitting(width: int, model: Decoder) -> int:
    if width > (widest := sizing.widest_tree(model.kv_groups)):
        raise LaunchError(
            f"A draft must fit in the model's window: set --speculative-num-draft-tokens "
            f"to {widest} or less"
        )
    return width


def _draft_format(args: ServerArgs) -> str:
    """Two formats say where the model's own weights are, and nothing of a drafter's."""
    return "auto" if args.load_format in ("gguf", "remote_instance") else args.load_format


def _open_standalone(args: ServerArgs, path: str, model: Decoder) -> Checkpoint:
    load_format = _draft_format(args)
    checkpoint = open_checkpoint(path, download_dir=args.download_dir, load_format=load_format)
    config = checkpoint.config
    if abs(config.vocab_size - model.vocab_size) > _VOCABULARY_PADDING * model.vocab_size:
        raise LaunchError(
            f"The draft model's vocabulary has {config.vocab_size} tokens and the model's "
            f"{model.vocab_size}. Choose a draft model with the same tokenizer"
        )
    if outline_model(config, model.ops.dtype, Mesh(), context_tokens=1).is_recurrent:
        raise LaunchError(
            "A draft model cannot have recurrent layers. Choose another, or use NGRAM"
        )
    return checkpoint


def _load_standalone(checkpoint: Checkpoint, ops: Ops, context: int) -> Decoder:
    config = checkpoint.config
    sizing.check_weights_fit(weight_bytes(config, ops.dtype, Mesh()), memory.measure(ops.device))
    draft = build_model(config, ops, Mesh(), context)
    load_weights(draft, checkpoint)
    return draft


def _weights_read(model: DraftModel) -> int:
    """In one pass: all but the embedding, with a head that may be shared."""
    tables, head = (model.embedding.matrix, model.head.matrix), model.head.matrix
    layers = sum(w.elements for w in model.weights if all(w.target is not t for t in tables))
    return layers + head.outputs * head.inputs
