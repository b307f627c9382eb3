"""Tiny random checkpoints that see or hear, made-up media, and what Transformers makes of them."""

import base64
import io
import json
from copy import deepcopy
from functools import cache

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE as SMOLVLM_TEMPLATE
from transformers.video_utils import VideoMetadata

from tests.tiny import _HYBRID, _LLAMA, _SHARED, _randomize, _tokenizer

RATE = 16000
# In the manner of LLaVA's, this reads only lists of parts.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% for part in message.content %}{{ part.text or MARKS[part.type] }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOKENS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "audio_token": "<audio>",
    "boi_token": "<|vision_start|>",
    "eoi_token": "<|vision_end|>",
    "fake_image_token": "<fake_token_around_image>",
    "end_of_utterance_token": "<end_of_utterance>",
}
_ALIASES = {
    "start_image_token": "<|vision_start|>",
    "end_image_token": "<|vision_end|>",
    "context_image_token": "<image>",
}
_WHISPER_TOKENS = ("startoftranscript", "en", "fr", "transcribe", "startofprev", "notimestamps")
IMAGE, VIDEO, AUDIO, BEGIN, END = range(384, 389)
_TEXT = _LLAMA | {"vocab_size": 400, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
_VIT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}
_SQUARE = {"size": {"height": 32, "width": 32}}
_PINPOINTS = [[32, 64], [64, 32], [64, 64]]


def _plain(text, **more):
    return {"text_config": _TEXT | {"model_type": text}, "vision_config": _VIT} | more


def _qwen(vision, sections, **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    shape = {"depth": 3, "num_heads": 2, "patch_size": 4, "hidden_size": 32}
    return {
        "text_config": _TEXT | {"rope_parameters": rope} | text,
        "vision_config": shape | vision,
        "video_token_id": VIDEO,
        "vision_start_token_id": BEGIN,
        "vision_end_token_id": END,
    }


_QWEN35_VISION = {"intermediate_size": 32, "out_hidden_size": 128, "num_position_embeddings": 16}
_QWEN3_VISION = _QWEN35_VISION | {"deepstack_visual_indexes": [0, 1]}
_QWEN25_VISION = {"intermediate_size": 32, "out_hidden_size": 128, "window_size": 16}
_IDEFICS = _plain("llama", scale_factor=2, pad_token_id=0)
CONFIGS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "llava": _plain("mistral", vision_config=_VIT | {"model_type": "clip_vision_model"}),
    "llava_onevision": _plain(
        "qwen2",
        vision_config=_VIT | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_grid_pinpoints=_PINPOINTS,
        video_token_id=VIDEO,
        tie_word_embeddings=True,
    ),
    "qwen2_vl": _qwen({"embed_dim": 32, "hidden_size": 128}, [4, 6, 6]),
    "qwen2_5_vl": _qwen(_QWEN25_VISION | {"fullatt_block_indexes": [1]}, [4, 6, 6]),
    "qwen3_vl": _qwen(_QWEN3_VISION, [8, 4, 4], head_dim=32),
    "qwen3_vl_moe": _qwen(
        _QWEN3_VISION, [8, 4, 4], num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    ),
    "qwen3_5": _qwen(_QWEN35_VISION, [2, 1, 1], **_HYBRID),
    "qwen3_5_moe": _qwen(_QWEN35_VISION, [2, 1, 1], **_HYBRID | _SHARED),
    "gemma3": {
        "text_config": _TEXT
        | {"head_dim": 32, "sliding_window": 24}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _VIT,
        "mm_tokens_per_image": 16,
    },
    "internvl": _plain("qwen2"),
    "janus": _plain(
        "llama",
        vision_config=_VIT | {"projection_dim": 128},
        vq_config={"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}
        | {"latent_channels": 8, "num_embeddings": 8, "projection_dim": 8}
        | {"image_token_embed_dim": 8},
    ),
    "deepseek_vl": _plain("llama"),
    "mllama": {
        # Its image token is the first of eight that only the embedding has.
        "text_config": _TEXT
        | {"vocab_size": IMAGE, "num_hidden_layers": 4, "cross_attention_layers": [1, 3]},
        "vision_config": {"hidden_size": 32, "intermediate_size": 32, "attention_heads": 2}
        | {"num_hidden_layers": 2, "num_global_layers": 1, "image_size": 16, "patch_size": 4}
        | {"intermediate_layers_indices": [0], "vision_output_dim": 64},
    },
    "phi4_multimodal": _TEXT
    | {
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 2048,
        # Its processor counts on 32 patches across.
        "vision_config": _VIT | {"patch_size": 1, "crop_size": 32, "image_token_id": IMAGE},
        "audio_config": {"hidden_size": 32, "intermediate_size": 32, "num_blocks": 1}
        | {"num_attention_heads": 2, "ext_pw_out_channel": 32, "nemo_conv_channels": 8}
        | {"depthwise_separable_out_channel": 32, "audio_token_id": AUDIO},
    },
}


def _processor(family, tokenizer):
    marks = {"image": "<image>", "video": "<video>", "audio": "<audio>"}
    if family.startswith("qwen"):
        marks = {kind: f"<|vision_start|>{mark}<|vision_end|>" for kind, mark in marks.items()}
    marks |= {"image": "<|vision_start|>"} if family == "gemma3" else {}
    given = {"tokenizer": tokenizer, "chat_template": TEMPLATE.replace("MARKS", repr(marks))}
    if family == "smolvlm":  # for a video Transformers swaps in this, as the real one drops them
        given["chat_template"] = SMOLVLM_TEMPLATE.replace("'video'", "'unknown'")
    tiles = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    patches = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    match family:
        case "idefics3":
            return hf.Idefics3Processor(
                hf.Idefics3ImageProcessor(**tiles), image_seq_len=16, **given
            )
        case "smolvlm":
            given["video_processor"] = hf.SmolVLMVideoProcessor(**tiles)
            return hf.SmolVLMProcessor(hf.SmolVLMImageProcessor(**tiles), image_seq_len=16, **given)
        case "llava":
            images = hf.CLIPImageProcessor(size=32, crop_size=32)
            given |= {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
            return hf.LlavaProcessor(images, patch_size=4, **given)
        case "llava_onevision":
            images = hf.LlavaOnevisionImageProcessor(image_grid_pinpoints=_PINPOINTS, **_SQUARE)
            given["video_processor"] = hf.LlavaOnevisionVideoProcessor(**_SQUARE)
            return hf.LlavaOnevisionProcessor(images, num_image_tokens=64, **given)
        case "qwen2_vl" | "qwen2_5_vl":
            kind = hf.Qwen2VLProcessor if family == "qwen2_vl" else hf.Qwen2_5_VLProcessor
            given["video_processor"] = hf.Qwen2VLVideoProcessor(**patches)
            return kind(hf.Qwen2VLImageProcessor(**patches), **given)
        case "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe":
            given["video_processor"] = hf.Qwen3VLVideoProcessor(**patches)
            return hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessor(**patches), **given)
        case "gemma3":
            images = hf.Gemma3ImageProcessor(**_SQUARE)
            return hf.Gemma3Processor(images, image_seq_length=16, **given)
        case "internvl":
            images = hf.GotOcr2ImageProcessor(max_patches=2, **_SQUARE)
            given["video_processor"] = hf.InternVLVideoProcessor(**_SQUARE)
            return hf.InternVLProcessor(images, image_seq_length=16, **given)
        case "janus":
            given |= {"num_image_tokens": 64, "use_default_system_prompt": True}
            return hf.JanusProcessor(hf.JanusImageProcessor(**_SQUARE), **given)
        case "mllama":
            tokenizer.bos_token = "<|endoftext|>"
            given["chat_template"] = "{{ bos_token }}" + given["chat_template"]
            return hf.MllamaProcessor(
                hf.MllamaImageProcessor(size={"height": 16, "width": 16}), **given
            )
        case "deepseek_vl":
            images = hf.DeepseekVLImageProcessor(**_SQUARE)
            return hf.DeepseekVLProcessor(images, num_image_tokens=64, **given)
    images = hf.Phi4MultimodalImageProcessor(patch_size=1, dynamic_hd=1, **_SQUARE)
    return hf.Phi4MultimodalProcessor(images, hf.Phi4MultimodalFeatureExtractor(), **given)


@cache
def _base_tokenizer():
    tokenizer = _tokenizer(384)
    tokenizer.add_tokens(list(_TOKENS.values()), special_tokens=True)
    return tokenizer.backend_tokenizer


def tiny_seer(folder, family):
    """Save a float32 model with its processor, and return Transformers' own of both."""
    named = _TOKENS | _ALIASES
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=deepcopy(_base_tokenizer()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=named,
    )
    config = hf.AutoConfig.for_model(family, **deepcopy(CONFIGS[family]))
    if family != "phi4_multimodal":
        config.image_token_id = IMAGE
    auto = hf.AutoModelForCausalLM if "phi" in family else hf.AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]):
        model = auto.from_config(config, dtype=torch.float32).eval()
        torch.manual_seed(0)
        model.config, whole = config.get_text_config(), model.config
        _randomize(model, norm_offset=float(family.startswith(("gemma3", "qwen3_5"))))
        model.config = whole
    model.save_pretrained(folder)
    (made := _processor(family, tokenizer)).save_pretrained(folder)
    processor = hf.AutoProcessor.from_pretrained(folder)
    processor.chat_template = made.chat_template  # Phi's is not read back
    return as_published(model), processor


def as_published(model):
    """Meta's Mllama shows a token no image that comes after it. That of Transformers does."""

    def blind(block, _, given):
        block.seeing = given["full_text_row_masked_out_mask"][:, 0]

    for block in model.modules():
        if hasattr(block, "cross_attn_attn_gate"):
            block.register_forward_pre_hook(blind, with_kwargs=True)
            block.cross_attn.register_forward_hook(
                lambda _, __, output, block=block: (output[0] * block.seeing, *output[1:])
            )
    return model


def with_phi_adapters(folder):
    """Save its two adapters beside a tiny Phi, and return PEFT's model of all three."""
    from tests.lora.adapters import Tuned

    targets = {"target_modules": r"model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"}
    ranks = {"vision-lora": 16, "speech-lora": 40}
    adapters = {name: targets | {"r": r, "lora_alpha": 2 * r} for name, r in ranks.items()}
    return Tuned(folder, folder, **adapters).model


def tiny_whisper(folder):
    """Its clips last a second. Returns Transformers' model and processor."""
    tokenizer = hf.WhisperTokenizer(
        vocab=(bpe := json.loads(_tokenizer(384).backend_tokenizer.to_str())["model"])["vocab"],
        merges=list(map(tuple, bpe["merges"])),
    )
    tokenizer.add_tokens([f"<|{name}|>" for name in _WHISPER_TOKENS], special_tokens=True)
    start, english, french, transcribe, _, plain = range(384, 390)
    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    shape = {"layers": 2, "attention_heads": 4, "ffn_dim": 96}
    config = hf.WhisperConfig(
        vocab_size=390,
        d_model=128,
        max_source_positions=50,
        max_target_positions=40,
        decoder_start_token_id=start,
        **{f"{half}_{name}": n for half in ("encoder", "decoder") for name, n in shape.items()},
        **ends,
    )
    with torch.random.fork_rng(devices=[]):
        model = hf.WhisperForConditionalGeneration(config).eval()
        torch.manual_seed(0)
        _randomize(model, norm_offset=0.0)
    model.generation_config = hf.GenerationConfig(
        decoder_start_token_id=start,
        lang_to_id={"<|en|>": english, "<|fr|>": french},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=plain,
        is_multilingual=True,
        suppress_tokens=[0, 1, 2, *range(384, 390)],
        max_length=40,
        **ends,
    )
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def continued(inputs, generated):
    """A processor's output, with all but the last of those tokens after its own."""
    inputs, more = dict(inputs), torch.tensor([generated[:-1]])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
    for name, value in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.full_like(more, value)], 1)
    if (mask := inputs.get("cross_attention_mask")) is not None:
        inputs["cross_attention_mask"] = torch.cat([mask, *[mask[:, -1:]] * more.shape[1]], 1)
    return inputs


@torch.no_grad()
def reference_logprobs(model, inputs, generated):
    """[len(generated), vocabulary]: the distribution from which each of those tokens came."""
    logits = model(**continued(inputs, generated), use_cache=False).logits
    return logits[0, -len(generated) :].log_softmax(-1)


def assert_greedy(answer, logprobs):
    assert answer.finish.reason == "length", answer.finish
    best = logprobs.max(-1)
    assert answer.tokens == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(answer.scores.logprobs), best.values, atol=2e-4, rtol=0)


def picture(seed, width=48, height=32):
    noise = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(noise)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part(kind, data):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": base64.b64encode(data).decode()}}


def film(frames, fps=2):
    """A lossless video of these pictures, and the processor's arguments for all of its frames."""
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream = container.add_stream("png", fps)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, "rgb24"
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))
    count = len(frames)
    metadata = VideoMetadata(count, fps, duration=count / fps, frames_indices=[*range(count)])
    options = {"video_metadata": [metadata], "do_sample_frames": False}
    return file.getvalue(), {"videos": [np.stack(frames)], "videos_kwargs": options}


def recording(samples, kind="wav", codec="pcm_f32le", rate=RATE):
    """`samples` are float32, [channels, time] or [time]."""
    samples = np.ascontiguousarray(np.atleast_2d(samples))
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate = rate
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def noise(seed, seconds):
    return np.random.default_rng(seed).normal(0, 0.1, int(seconds * RATE)).astype(np.float32)
