"""A checkpoint's vision and audio encoders: Transformers' own modules, without the decoder."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.core.request import Kind
from headrace.media.messages import is_signal
from headrace.media.originals import Original, original_of
from headrace.models import Checkpoint
from headrace.models.formats import open_tensors
from headrace.models.wrapped import unwrapped_name

# The language model under each family's names for it, and Janus's image generator.
_NOT_ENCODERS = (
    *("language_model", "text_model", "decoder", "layers", "embed_tokens", "norm"),
    *("lm_head", "proj_out"),
    *("vqmodel", "generation_embeddings", "generation_aligner", "generation_head"),
)


class Encoder:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._dtype = device, dtype
        if device.type == "cuda" and dtype == torch.float32:
            torch.backends.cudnn.allow_tf32 = False  # or its convolutions would keep only 10 bits
        fields = checkpoint.repository.read_json("config.json")
        self._model_type, self._original = fields["model_type"], original_of(fields)
        if self._original is None:
            self._model = _load(checkpoint, dtype).model.to(device)
        else:
            self._model = _load_original(self._original, checkpoint, dtype, device)

    @torch.inference_mode()
    def __call__(self, kind: Kind, inputs: dict[str, Tensor]) -> Tensor:
        """[tokens, hidden size]. With deepstack, what each early layer adds follows in a row."""
        model = self._model
        inputs = {
            name: tensor.to(self.device, self._dtype if is_signal(name) else None)
            for name, tensor in inputs.items()
        }
        if self._original is not None:
            return model(inputs)
        if self._model_type == "whisper":
            return _rows(model.encoder(inputs["input_features"]).last_hidden_state)
        if self._model_type == "mllama":
            states = model.vision_model(**_taken_by(model.vision_model.forward, inputs))[0]
            return model.multi_modal_projector(_rows(states)[: int(inputs["count"])])
        if self._model_type == "phi4_multimodal":
            return _phi(model, kind, inputs)
        method = getattr(model, f"get_{kind}_features", model.get_image_features)
        output = method(**_taken_by(method, inputs), return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.cat([_rows(level) for level in levels], 1)


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    folder, dummy = checkpoint.repository.folder, checkpoint.load_format == "dummy"
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Encoders are rarely quantized. The scales of one that is are refused below, as unused.
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    mappings = (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    whole = next(each[type(config)] for each in mappings if type(config) in each)

    def without_decoder(self: Any, config: Any) -> None:
        whole.__init__(self, config)  # on the meta device, so nothing is allocated
        for owner in (self, self.model):
            for name in owner._modules.keys() & _NOT_ENCODERS:
                delattr(owner, name)
        self.all_tied_weights_keys = {}

    # Transformers finds a class's older spellings of tensors by its name and module.
    members = {"__init__": without_decoder, "__module__": whole.__module__}
    encoders: Any = type(whole.__name__, (whole,), members)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list every tensor of the decoder
    transformers.logging.disable_progress_bar()
    try:
        model, report = encoders.from_pretrained(
            None if dummy else folder,
            config=config,
            state_dict={} if dummy else None,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    unused = (key for key in report["unexpected_keys"] if _is_encoders(key))
    faults = {*report["missing_keys"], *unused, *(key for key, *_ in report["mismatched_keys"])}
    if not dummy:
        _refuse(faults)
    return model


def _load_original(
    original: Original, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
) -> Any:
    with torch.device("meta"):
        model = original.encoder().to(dtype)
    weights = model.to_empty(device=device).eval().state_dict()
    if checkpoint.load_format == "dummy":
        for weight in weights.values():
            weight.normal_(std=0.02)
        return model
    faults = []
    for file in map(open_tensors, checkpoint.weight_files()):
        for stored in filter(lambda name: unwrapped_name(name) is None, file.shapes):
            values = file.read(stored, (slice(None),))
            assert isinstance(values, Tensor)
            for name, tensor in original.renamed(stored, values).items():
                if name in weights and weights[name].shape == tensor.shape:
                    weights.pop(name).copy_(tensor)
                else:
                    faults.append(stored)
        file.release()
    _refuse({*faults, *weights})
    return model


def _refuse(faults: Collection[str]) -> None:
    if faults:
        raise LaunchError(
            f"{len(faults)} tensors of the encoders are missing, unused or of the wrong shape: "
            f"{', '.join(sorted(faults)[:8])}. Download the model again, or --disable-multimodal."
        )


def _is_encoders(name: str) -> bool:
    return name.removeprefix("model.").partition(".")[0] not in (*_NOT_ENCODERS, "mtp")


def _taken_by(method: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    parameters = inspect.signature(method).parameters
    return {name: tensor for name, tensor in inputs.items() if name in parameters}


def _rows(features: Any) -> Tensor:
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([_rows(each) for each in features])


def _phi(model: Any, kind: Kind, inputs: dict[str, Tensor]) -> Tensor:
    """Its encoders only write into a prompt's embeddings, so give them one of placeholders."""
    encoder = getattr(model.embed_tokens_extend, f"{kind}_embed")
    given: dict[str, Any] = _taken_by(encoder.forward, inputs)
    if kind == "audio":
        token, count = model.config.audio_config.audio_token_id, inputs["audio_embed_sizes"]
        given["audio_projection_mode"] = "vision" if inputs["beside_image"] else "speech"
    else:
        token, count = model.config.vision_config.image_token_id, inputs["count"]
    ids = torch.full((1, int(count)), token, device=model.device)
    blank = torch.zeros(*ids.shape, model.config.hidden_size, dtype=model.dtype, device=ids.device)
    return encoder(ids, blank, **given)[0]
