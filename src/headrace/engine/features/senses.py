"""What a rank needs for a model that sees or hears: encoders, their cache, adapters and M-RoPE."""

import logging

from headrace.core.adapters import CONFIG_FILE, WEIGHT_FILES, AdapterSource, parse_sources
from headrace.core.capacity import Capacity
from headrace.core.errors import LaunchError
from headrace.core.media import family_of, why_text_only
from headrace.core.options import ServerArgs
from headrace.models import Checkpoint, Decoder
from headrace.runner.axes import Axes, axis_of_pairs
from headrace.runner.encodings import Encodings
from headrace.runner.sights import Sights
from headrace.runner.spans import Spans

log = logging.getLogger(__name__)

# On a GPU, left free for an encoder's activations.
_ENCODER_BYTES = 4 * 2**30


def media_adapters(args: ServerArgs, checkpoint: Checkpoint) -> list[AdapterSource]:
    """Those that the checkpoint brings for its media, downloaded if need be."""
    repository, found = checkpoint.repository, []
    family = family_of(repository.read_json("config.json"))
    if family is None or why_text_only(args, family, checkpoint.pooling is not None):
        return []
    replaced = {source.lora_name for source in parse_sources(args.lora_paths)}
    for kind, name in family.adapters:
        if name in replaced:
            continue
        if repository.has(f"{name}/{CONFIG_FILE}"):
            repository.fetch([f"{name}/{CONFIG_FILE}", f"{name}/{WEIGHT_FILES[0]}"])
            found.append(AdapterSource(name, str((repository.folder / name).absolute())))
        else:
            log.warning("The checkpoint has no %s, which it needs for %s unless merged", name, kind)
    return found


class Senses:
    """With a model that takes only text, this loads nothing and imports nothing."""

    def __init__(self, args: ServerArgs, checkpoint: Checkpoint, model: Decoder) -> None:
        self.spare_bytes = 0
        self.takes_media = False
        self._model, self.levels = model, 1
        self._encodings: Encodings | None = None
        self._axes: list[int] | None = None
        self._apart = False
        fields = checkpoint.repository.read_json("config.json")
        family, ops, mesh = family_of(fields), model.ops, model.mesh
        reason = why_text_only(args, family, checkpoint.pooling is not None)
        if reason or family is None:
            if family is not None and mesh.rank == 0:
                log.warning("Media will be refused: %s", reason)
            return
        self.takes_media, self._apart = True, family.apart
        if family.axes is not None:
            self.levels += len(fields["vision_config"].get("deepstack_visual_indexes", ()))
            if any(group.window for group in model.kv_groups):
                raise LaunchError("M-RoPE cannot be combined with use_sliding_window")
            text = fields.get("text_config") or fields
            rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
            sections = rope.get("mrope_section") or family.sections
            [self._rope] = model.ropes.values()
            pairs = self._rope.table.shape[1] // 2
            self._axes = axis_of_pairs(sections, pairs, family.axes == "interleaved")
        if mesh.rank > 0:
            return
        if len(model.own_layers) < self.levels - 1:
            raise LaunchError(f"The first stage needs {self.levels - 1} layers: lower --pp-size")
        from headrace.media.encoder import Encoder

        token_bytes = self.levels * model.hidden_size * ops.activations.itemsize
        encoder = Encoder(checkpoint, ops.device, ops.activations)
        self._encodings = Encodings(encoder, ops.device, args.mm_cache_mb * 2**20 // token_bytes)
        self.spare_bytes = _ENCODER_BYTES

    def spans(self, capacity: Capacity) -> Spans:
        model = self._model
        if self._apart:
            return Spans(model, self.levels, self._encodings, Sights(model.ops, capacity))
        axes = Axes(model.ops, capacity, self._rope.table, self._axes) if self._axes else None
        return Spans(model, self.levels, self._encodings, axes)
