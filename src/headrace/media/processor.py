"""A checkpoint's own processor, applied to one medium at a time."""

import hashlib
from typing import Any

import safetensors.torch
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig
from transformers.video_utils import VideoMetadata

from headrace.core.media import FAMILIES
from headrace.core.mirror import local_folder
from headrace.core.options import ServerArgs
from headrace.media import decode
from headrace.media.messages import Greeting, Item, Task, is_signal
from headrace.media.originals import Original, original_of

_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_VIDEO_FPS, _VIDEO_FRAMES = 2.0, 32


def hub_options(args: ServerArgs) -> dict[str, Any]:
    return {"revision": args.revision, "cache_dir": args.download_dir, "trust_remote_code": False}


class Processor:
    def __init__(self, args: ServerArgs) -> None:
        path = local_folder(args.model_path, args.download_dir)
        fields, _ = PreTrainedConfig.get_config_dict(path, **hub_options(args))
        self._family = family = FAMILIES[fields["model_type"]]
        self._options = args.mm_process_config or {}
        self._original = original_of(fields)
        self._settings = b""  # beyond config.json, which a store's identity covers
        if self._original is not None:
            self.greeting = Greeting(self._original.placeholders, "")
            return
        self._config = AutoConfig.from_pretrained(path, **hub_options(args))
        self._reference = reference = AutoProcessor.from_pretrained(path, **hub_options(args))
        self._settings = hashlib.sha256(reference.to_json_string().encode()).digest()
        kinds = () if family.transcribes else family.kinds
        preamble = ""
        if getattr(reference, "use_default_system_prompt", False):
            from transformers.models.janus import processing_janus

            preamble = processing_janus.DEFAULT_SYSTEM_PROMPT
        self.greeting = Greeting({k: getattr(reference, f"{k}_token") for k in kinds}, preamble)

    def process(self, task: Task) -> list[Item]:
        """Write the encoder's inputs to the task's file, each under its item's digest."""
        task = replace(task, digest=hashlib.sha256(task.digest + self._settings).digest())
        if self._family.transcribes:
            made = self._clips(task)
        elif self._original is not None:
            made = [self._cut(self._original, task)]
        else:
            made = [self._apart(task) if self._family.apart else self._placed(task)]
        dtype = getattr(torch, task.dtype)
        tensors = {
            f"{item.digest.hex()}.{name}": _compact(name, tensor, dtype)
            for item, inputs in made
            for name, tensor in inputs.items()
        }
        with open(task.path, "wb") as file:
            file.write(safetensors.torch.save(tensors))
        return [item for item, _ in made]

    def _cut(self, original: Original, task: Task) -> tuple[Item, dict[str, Tensor]]:
        given = self._arguments(task)
        pictures = given.get("images") or [*map(Image.fromarray, given["videos"][0])]
        cut = original.cut(task.kind, pictures, task.varied, **given.get("images_kwargs", {}))
        item = Item(digest=task.digest, text=cut.text, token=cut.token, count=cut.tokens)
        return item, cut.inputs

    def _apart(self, task: Task) -> tuple[Item, dict[str, Tensor]]:
        """Mllama's placeholder does not grow. Only the tiles that are not padding count."""
        given, vision = self._arguments(task), self._config.vision_config
        process = self._reference.image_processor
        inputs = dict(process([given["images"]], return_tensors="pt", **given["images_kwargs"]))
        each = (vision.image_size // vision.patch_size) ** 2 + 1
        count = each * int(inputs.pop("num_tiles")[0][0])
        text = self.greeting.placeholders["image"]
        return Item(digest=task.digest, text=text, token=text, count=count), inputs

    def _placed(self, task: Task) -> tuple[Item, dict[str, Tensor]]:
        kind, given = task.kind, self._arguments(task)
        copies = len(given.get("images", [None]))
        inputs = dict(
            self._reference(
                text=[self.greeting.placeholders[kind] * copies],
                return_text_replacement_offsets=True,
                return_tensors="pt",
                **given,
            )
        )
        text = inputs.pop("text_replacement_offsets")[0][0]["replacement"]
        # Phi keeps a token with each encoder. Some families give frames the image's token.
        owner = getattr(self._config, "audio_config" if kind == "audio" else "vision_config")
        named = (getattr(each, f"{kind}_token_id", None) for each in (self._config, owner))
        token = next((each for each in named if each is not None), None)
        token = self._config.image_token_id if token is None else token
        count = int((inputs["input_ids"] == token).sum()) // copies
        tensors = {
            name: value[: 1 if copies > 1 else None]
            for name, value in inputs.items()
            if isinstance(value, Tensor) and name not in _TEXT_OUTPUTS
        }
        if kind == "audio":
            tensors["beside_image"] = torch.tensor([task.varied])
        grid = self._grid(tensors[f"{kind}_grid_thw"], tensors) if self._family.axes else {}
        return Item(digest=task.digest, text=text, token=token, count=count, **grid), tensors

    def _arguments(self, task: Task) -> dict[str, Any]:
        options = dict(self._options.get(task.kind) or {})
        if task.kind == "image":
            # LLaVA-OneVision tiles only an image that is alone, so give this one company.
            images = [decode.decode_image(task.data)] * (1 + task.varied)
            return {"images": images, "images_kwargs": options}
        if task.kind == "audio":
            rate = self._reference.audio_processor.sampling_rate
            samples = decode.decode_audio(task.data, rate)
            return {"audio": [samples], "audio_kwargs": options | {"sampling_rate": rate}}
        fps, most = options.pop("fps", _VIDEO_FPS), options.pop("max_frames", _VIDEO_FRAMES)
        video = decode.decode_video(task.data, fps, most)
        metadata = VideoMetadata(
            total_num_frames=video.total_frames,
            fps=video.fps,
            duration=video.total_frames / video.fps,
            frames_indices=video.indexes,
        )
        options |= {"video_metadata": [metadata], "do_sample_frames": False}
        return {"videos": [video.frames], "videos_kwargs": options}

    def _grid(self, patches: Tensor, inputs: dict[str, Tensor]) -> dict[str, Any]:
        vision = self._config.vision_config
        _, height, width = (patches[0] // vision.spatial_merge_size).tolist()
        seconds = inputs.get("second_per_grid_ts")
        gap = 1.0 if seconds is None else float(vision.tokens_per_second * seconds[0])
        return {"grid": (height, width), "frame_gap": gap}

    def _clips(self, task: Task) -> list[tuple[Item, dict[str, Tensor]]]:
        extractor = self._reference.feature_extractor
        rate = extractor.sampling_rate
        samples = decode.decode_audio(task.data, rate)
        made = []
        for clip in decode.split_at_pauses(samples, rate, extractor.n_samples):
            item = Item(
                digest=hashlib.sha256(task.digest + b"%d" % clip.start).digest(),
                text="",
                token=self._config.decoder_start_token_id,
                count=self._config.max_source_positions,
                seconds=(clip.start / rate, clip.stop / rate),
            )
            own = samples[clip.start : clip.stop]
            made.append((item, dict(extractor(own, sampling_rate=rate, return_tensors="pt"))))
        return made


def _compact(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if name == "pixel_attention_mask":
        tensor = tensor.bool()
    elif is_signal(name):
        tensor = tensor.to(dtype)
    return tensor.contiguous()
