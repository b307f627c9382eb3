"""Loading the MTP head that a checkpoint keeps beside its model."""

import re

from headrace.core.errors import LaunchError
from headrace.layers.decoder import Decoder
from headrace.layers.embedding import Vocabulary
from headrace.layers.prediction import PredictionHead
from headrace.layers.weights import Scope
from headrace.models.checkpoint import Checkpoint
from headrace.models.loading import fill_weights
from headrace.models.stored import list_tensors, model_tensors
from headrace.parallel import Mesh

# Copies of the model's tables, and heads for later tokens: the first one drafts at every depth.
_UNUSED = re.compile(r"\.(embed_tokens|shared_head\.head|rotary_emb)\.|^mtp\.layers\.[1-9]")


def load_prediction_head(source: Checkpoint, target: Decoder, context: int) -> PredictionHead:
    """A head is never divided, so it has its own copy of a table that this rank lacks in part."""
    names = source.config.prediction_names()
    assert names is not None

    def weight_name(name: str) -> str | None:
        return name if name.startswith(f"{names.root}.") and not _UNUSED.search(name) else None

    tensors = list_tensors(source, weight_name)
    if tensors is not None and not tensors:
        raise LaunchError(
            f"This checkpoint was saved without its MTP head, {names.root}. Use the original "
            "checkpoint, or another --speculative-algorithm."
        )
    scope = Scope(target.ops, Mesh(), context, ropes=target.ropes, codings=source.config.codings)

    def whole(table: Vocabulary) -> Vocabulary:
        if table.is_whole:
            return table
        place = scope / table.name.removesuffix(".weight")
        return Vocabulary(place, target.vocab_size, target.hidden_size)

    embedding = whole(target.embedding)
    tables = embedding, embedding if target.tied else whole(target.head)
    if tensors is not None and scope.weights:
        theirs = model_tensors(target, source) or {}
        tensors |= {copy.name: theirs[copy.name] for copy in scope.weights}
    head = PredictionHead(scope, names, target, tables)
    fill_weights(head, tensors)
    return head
