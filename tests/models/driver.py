"""Runs one sequence through a model on the reference operations, with no engine around it."""

import json

import torch
from safetensors.torch import load_file, save_file

from headrace.kernels.operands import Paging, Tokens
from headrace.kernels.reference import Ops
from headrace.layers.batch import Batch, GroupPages
from headrace.models import build_model, load_weights, open_checkpoint
from headrace.parallel import Mesh
from headrace.runner.state import heads_of
from tests.tiny import VOCAB_SIZE, reference_logprobs

CPU = torch.device("cpu")
PAGE_SIZE = 16
PROMPT = torch.randint(3, VOCAB_SIZE, (70,), generator=torch.Generator().manual_seed(0)).tolist()


def load(folder, *, ops=None, mesh=None, context_tokens=None, seed=0, **options):
    checkpoint = open_checkpoint(folder, **options)
    context_tokens = context_tokens or checkpoint.config.context_tokens
    ops = ops or Ops(CPU, torch.float32)
    model = build_model(checkpoint.config, ops, mesh or Mesh(), context_tokens)
    load_weights(model, checkpoint, seed)
    return model


def batches(model, ids, chunk=48, first_position=0, page_dtype=None):
    """The steps that compute `ids`, whose pages lie in reverse order."""
    count = -(-len(ids) // PAGE_SIZE)
    table = torch.arange(count, dtype=torch.int32).flip(0)[None]
    paging = Paging(table, PAGE_SIZE, torch.empty(0, dtype=torch.int32))
    groups = []
    for group in model.kv_groups:
        heads = heads_of(group)
        pools = [model.ops.pages(heads, count, PAGE_SIZE, page_dtype) for _ in range(group.layers)]
        groups.append(GroupPages(pools, paging))
    ids = torch.tensor(ids, dtype=torch.int32)
    for places in torch.arange(len(ids), dtype=torch.int32).split(chunk):
        rows, positions = torch.zeros_like(places), places + first_position
        yield Batch(Tokens(ids[places], rows, positions, places, places + 1, rows.long()), groups)


def logprobs(model, ids=PROMPT, **options):
    """Those after each token, or None on any stage but the last."""
    ops, mesh, outputs = model.ops, model.mesh, []
    for batch in batches(model, ids, **options):
        hidden = None
        if not mesh.is_first_stage:
            hidden = torch.empty(len(batch.tokens.ids), model.hidden_size, dtype=ops.activations)
            mesh.receive(ops, hidden)
        hidden = model.forward(batch, hidden)
        if mesh.is_last_stage:
            outputs.append(torch.empty(len(hidden), model.vocab_size))
            model.logits(hidden, outputs[-1])
        else:
            mesh.send(ops, hidden)
    return torch.cat(outputs).log_softmax(-1) if outputs else None


def assert_close(actual, expected):
    """Float32 sums in another order differ by about 1e-5; a wrong model, by about 1."""
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def assert_matches_transformers(folder, ids=PROMPT, **options):
    assert_close(logprobs(load(folder, **options), ids), reference_logprobs(folder, ids))


def edit_config(folder, *, drop=(), **fields):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | fields))


def edit_tensors(folder, edit):
    """Save the tensors again after `edit` has changed their dictionary."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()
    save_file(tensors, path, {"format": "pt"})
