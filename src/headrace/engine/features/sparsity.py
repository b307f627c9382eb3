"""Turns `--enable-double-sparsity` into a change to the model."""

import logging
from pathlib import Path

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.layers.sparsity import full_layers, sparsify
from headrace.models import Decoder
from headrace.models.channels import read_channels

log = logging.getLogger(__name__)


def enable_sparsity(args: ServerArgs, model: Decoder) -> None:
    assert args.ds_channel_config_path is not None
    layers = full_layers(model)
    if args.ds_heavy_channel_num > (dim := min(each.heads.head_dim for each in layers.values())):
        raise LaunchError(f"--ds-heavy-channel-num can be at most a head's {dim} channels")
    path = Path(args.ds_channel_config_path).expanduser()
    orders = read_channels(path, args.ds_heavy_channel_type, layers)
    # A row with fewer keys would choose them all.
    sparse_from = max(args.ds_sparse_decode_threshold, args.ds_heavy_token_num + 1)
    sparsify(model, orders, args.ds_heavy_channel_num, args.ds_heavy_token_num, sparse_from)
    if model.mesh.rank == 0:
        log.warning(
            "Double sparsity is approximate: from %d tokens on, decoding attends to %d of them.",
            sparse_from,
            args.ds_heavy_token_num,
        )
