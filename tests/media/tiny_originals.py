"""Tiny random checkpoints in their makers' own layouts, with plain forward passes to check by.

Transformers has none of these models, so each pass is written from the published layout, tensor by
tensor. Where the language model is one that Transformers has, that is used.
"""

import json
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import transformers as hf
from PIL import ImageOps
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from tests.tiny import _LLAMA, _tokenizer, reference_model, tiny_checkpoint

SIZE, WIDTH, HIDDEN, VOCAB = 24, 32, 128, 400
ADDED = ["<img>", "</img>", "<IMG_CONTEXT>"], ["<image>", "<|User|>", "<|Assistant|>"]
CANVASES = [[24, 24], [48, 24], [24, 48], [48, 48], [72, 48]]
_TEXT = _LLAMA | {"vocab_size": VOCAB, "rms_norm_eps": 1e-5, "rope_theta": 500.0}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_PLAIN = {"use_mla": False, "kv_lora_rank": None, "qk_rope_head_dim": 0, "first_k_dense_replace": 1}
# By name: the family of its language model, and what is particular to its tower.
ORIGINALS = {
    "internvl-internlm2": ("internlm2", {"norm_type": "layer_norm", "qkv_bias": True}),
    "internvl-qwen2": ("qwen2", {"norm_type": "rms_norm", "qkv_bias": False}),
    "deepseek-vl2-tiny": ("deepseek", {}),
    "deepseek-vl2": ("deepseek_v3", {}),
}


class Drawer(dict):
    """Tensors by name, drawn as `tests.tiny` draws them."""

    def __init__(self):
        self._random = torch.Generator().manual_seed(0)

    def draw(self, name, *shape, mean=0.0, deviation=0.2):
        self[name] = mean + deviation * torch.randn(shape, generator=self._random)

    def linear(self, name, outputs, *inputs, bias=True):
        self.draw(f"{name}.weight", outputs, *inputs, deviation=1.2 * np.prod(inputs) ** -0.5)
        if bias:
            self.draw(f"{name}.bias", outputs)

    def norm(self, name, size, bias=True):
        self.draw(f"{name}.weight", size, mean=1.0)
        if bias:
            self.draw(f"{name}.bias", size)

    def vit_block(self, at, inner, centered=True, qkv_bias=True):
        self.linear(f"{at}.attn.qkv", 3 * WIDTH, WIDTH, bias=qkv_bias)
        self.linear(f"{at}.attn.proj", WIDTH, WIDTH)
        self.linear(f"{at}.mlp.fc1", inner, WIDTH)
        self.linear(f"{at}.mlp.fc2", WIDTH, inner)
        for half in "12":
            self.norm(f"{at}.norm{half}", WIDTH, centered)

    def mlp(self, at, inner, names=("gate_proj", "up_proj", "down_proj")):
        for name, shape in zip(names, [(inner, HIDDEN)] * 2 + [(HIDDEN, inner)], strict=True):
            self.linear(f"{at}.{name}", *shape, bias=False)


def _draw_internlm2(w):
    w.draw("model.tok_embeddings.weight", VOCAB, HIDDEN)
    for at in ("model.layers.0", "model.layers.1"):
        w.linear(f"{at}.attention.wqkv", 256, HIDDEN, bias=False)
        w.linear(f"{at}.attention.wo", HIDDEN, HIDDEN, bias=False)
        w.mlp(f"{at}.feed_forward", 192, ("w1", "w3", "w2"))
        for name in ("attention_norm", "ffn_norm"):
            w.norm(f"{at}.{name}", HIDDEN, False)
    w.norm("model.norm", HIDDEN, False)
    w.linear("output", VOCAB, HIDDEN, bias=False)
    return _TEXT | {"model_type": "internlm2", "bias": False}


def _draw_deepseek(w):
    w.draw("model.embed_tokens.weight", VOCAB, HIDDEN)
    for at in ("model.layers.0", "model.layers.1"):
        for name, outputs in zip("qkvo", (128, 64, 64, 128), strict=True):
            w.linear(f"{at}.self_attn.{name}_proj", outputs, HIDDEN, bias=False)
        for name in ("input_layernorm", "post_attention_layernorm"):
            w.norm(f"{at}.{name}", HIDDEN, False)
    w.mlp("model.layers.0.mlp", 192)
    w.linear("model.layers.1.mlp.gate", 4, HIDDEN, bias=False)
    w.mlp("model.layers.1.mlp.shared_experts", 64)
    for expert in range(4):
        w.mlp(f"model.layers.1.mlp.experts.{expert}", 32)
    w.norm("model.norm", HIDDEN, False)
    w.linear("lm_head", VOCAB, HIDDEN, bias=False)
    return _TEXT | _EXPERTS | _PLAIN | {"model_type": "deepseek_v2", "n_shared_experts": 2}


def _draw_intern_vit(w, tower):
    large, at = tower["norm_type"] == "rms_norm", "vision_model.embeddings"
    w.draw(f"{at}.class_embedding", 1, 1, WIDTH)
    w.draw(f"{at}.position_embedding", 1, 37, WIDTH)
    w.linear(f"{at}.patch_embedding", WIDTH, 3, 4, 4)
    for layer in range(3):
        at = f"vision_model.encoder.layers.{layer}"
        w.vit_block(at, 48, not large, tower["qkv_bias"])
        for half, side in ("1q", "2k"):
            w.draw(f"{at}.ls{half}", WIDTH, mean=0.5)
            if large:
                w.norm(f"{at}.attn.{side}_norm", WIDTH, False)
    w.norm("mlp1.0", 4 * WIDTH)
    w.linear("mlp1.1", HIDDEN, 4 * WIDTH)
    w.linear("mlp1.3", HIDDEN, HIDDEN)
    vision = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 3}
    vision |= {"num_attention_heads": 2, "image_size": SIZE, "patch_size": 4}
    return {
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "model_type": "internvl_chat",
        "vision_config": vision | tower | {"qk_normalization": large},
        "select_layer": -2 if large else -1,
        "ps_version": "v2",
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "max_dynamic_patch": 6,
    }


def _draw_siglip(w):
    w.linear("vision.patch_embed.proj", WIDTH, 3, 7, 7)  # three patches across, and a remainder
    w.draw("vision.pos_embed", 1, 9, WIDTH)
    w.draw("vision.attn_pool.latent", 1, 1, WIDTH)
    for layer in range(2):
        w.vit_block(f"vision.blocks.{layer}", 55)
    w.norm("vision.norm", WIDTH)
    w.linear("projector.layers.0", HIDDEN, 4 * WIDTH)
    w.linear("projector.layers.2", HIDDEN, HIDDEN)
    w.draw("image_newline", HIDDEN)
    w.draw("view_seperator", HIDDEN)
    vision = {"image_size": SIZE, "patch_size": 7, "width": WIDTH, "layers": 2, "heads": 2}
    return {
        "model_type": "deepseek_vl_v2",
        "vision_config": vision | {"mlp_ratio": 1.7362},
        "projector_config": {"n_embed": HIDDEN},
        "candidate_resolutions": CANVASES,
        "tile_tag": "2D",
    }


def tiny_original(folder, name):
    """Save the checkpoint in `folder / "model"`, and return its plain forward pass."""
    (family, tower), intern = ORIGINALS[name], name.startswith("intern")
    language, weights, model = Drawer(), Drawer(), folder / "model"
    if draw := {"internlm2": _draw_internlm2, "deepseek": _draw_deepseek}.get(family):
        text = draw(language)
    else:
        tiny_checkpoint(folder / "text", family, vocab_size=VOCAB)
        language.update(load_file(folder / "text/model.safetensors"))
        text = json.loads((folder / "text/config.json").read_text())
        if not intern:
            text |= {"model_type": "deepseek_v2", "topk_method": "noaux_tc"}
    config = _draw_intern_vit(weights, tower) if intern else _draw_siglip(weights)
    config["llm_config" if intern else "language_config"] = text

    tokenizer = _tokenizer(384)
    tokenizer.add_tokens(ADDED[not intern], special_tokens=True)
    if not intern:
        tokenizer.chat_template, tokenizer.bos_token = None, "<|endoftext|>"
    tokenizer.save_pretrained(model)
    prefix = "language_model" if intern else "language"
    tensors = weights | {f"{prefix}.{key}": tensor for key, tensor in language.items()}
    save_file(tensors, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(config))
    kind = PlainInternVL if intern else PlainDeepseekVL2
    return kind(folder, config, family, tokenizer, weights | language)


@dataclass
class Plain:
    folder: object
    config: dict
    family: str
    tokenizer: hf.PreTrainedTokenizerBase
    stored: dict

    @torch.no_grad()
    def run(self, content, generated, dtype=torch.float32):
        """A user's texts, pictures and lists of frames: their ids, and the logits of the answer."""
        self.w = {name: tensor.to(dtype) for name, tensor in self.stored.items()}
        self.dtype = dtype
        text, token, features = self.prompt(content)
        ids = self.tokenizer.encode(text)
        table = next(t for name, t in self.w.items() if "_tokens" in name or "tok_emb" in name)
        x = table[ids + generated[:-1]]
        if features:
            places = torch.tensor(ids) == self.tokenizer.convert_tokens_to_ids(token)
            x[: len(ids)][places] = torch.cat(features)
        return ids, self.language(x)[-len(generated) :].float()

    def linear(self, name, x):
        return F.linear(x, self.w[f"{name}.weight"], self.w.get(f"{name}.bias"))

    def norm(self, name, x, eps):
        weight, bias = self.w[f"{name}.weight"], self.w.get(f"{name}.bias")
        if bias is None:
            return F.rms_norm(x, weight.shape, weight, eps)
        return F.layer_norm(x, weight.shape, weight, bias, eps)

    def patches(self, name, pictures, mean, deviation):
        pixels = (np.stack(pictures) / 255 - mean) / deviation
        pixels = torch.tensor(pixels, dtype=self.dtype).permute(0, 3, 1, 2)
        weight = self.w[f"{name}.weight"]
        return F.conv2d(pixels, weight, self.w[f"{name}.bias"], weight.shape[-1]).flatten(2).mT

    def vit_block(self, at, x, approximate):
        q, k, v = self.linear(f"{at}.attn.qkv", self.norm(f"{at}.norm1", x, 1e-6)).chunk(3, -1)
        if f"{at}.attn.q_norm.weight" in self.w:
            q, k = self.norm(f"{at}.attn.q_norm", q, 1e-6), self.norm(f"{at}.attn.k_norm", k, 1e-6)
        q, k, v = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in (q, k, v))
        mixed = ((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).flatten(2)
        x = x + self.linear(f"{at}.attn.proj", mixed) * self.w.get(f"{at}.ls1", 1)
        y = self.linear(f"{at}.mlp.fc1", self.norm(f"{at}.norm2", x, 1e-6))
        y = self.linear(f"{at}.mlp.fc2", F.gelu(y, approximate=approximate))
        return x + y * self.w.get(f"{at}.ls2", 1)

    def attend(self, q, k, v):
        """Each is [tokens, heads, 32]."""
        angles = torch.arange(len(q))[:, None, None] * 500.0 ** -(torch.arange(16) / 16)
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)

        def turned(x):
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        q, k, v = (each.transpose(0, 1) for each in (turned(q), turned(k), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed.transpose(0, 1).flatten(1)

    def mlp(self, at, x, names=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = (f"{at}.{name}" for name in names)
        return self.linear(down, F.silu(self.linear(gate, x)) * self.linear(up, x))

    def language(self, x):
        if self.family not in ("internlm2", "deepseek"):
            model = reference_model(str(self.folder / "text"), self.dtype)
            return model(inputs_embeds=x[None], use_cache=False).logits[0]
        for layer in range(2):
            x = self.block(f"model.layers.{layer}", x)
        head = "output" if self.family == "internlm2" else "lm_head"
        return self.linear(head, self.norm("model.norm", x, 1e-5))


def _squares(picture):
    corners = product(range(0, picture.height, SIZE), range(0, picture.width, SIZE))
    return [picture.crop((x, y, x + SIZE, y + SIZE)) for y, x in corners]


class PlainInternVL(Plain):
    def prompt(self, content):
        text, features = "", []
        for each in content:
            if isinstance(each, str):
                text += each
                continue
            for number, tiles in enumerate(self.tiled(each), 1):
                features.append(self.see(tiles))
                text += f"Frame{number}: " * isinstance(each, list)
                text += f"<img>{'<IMG_CONTEXT>' * len(features[-1])}</img>\n"
        text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        return text, "<IMG_CONTEXT>", features

    def tiled(self, medium):
        if isinstance(medium, list):
            return [[frame.resize((SIZE, SIZE))] for frame in medium]
        grids = [grid for grid in product(range(1, 7), repeat=2) if grid[0] * grid[1] <= 6]
        across, down = min(grids, key=lambda g: abs(g[0] / g[1] - medium.width / medium.height))
        tiles = _squares(medium.resize((across * SIZE, down * SIZE)))
        return [tiles + [medium.resize((SIZE, SIZE))] * (len(tiles) > 1)]

    def see(self, tiles):
        at, colours = "vision_model.embeddings", ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        x = self.patches(f"{at}.patch_embedding", tiles, *colours)
        x = torch.cat([self.w[f"{at}.class_embedding"].expand(len(x), 1, -1), x], 1)
        states = [x + self.w[f"{at}.position_embedding"]]
        for layer in range(3):
            states.append(
                self.vit_block(f"vision_model.encoder.layers.{layer}", states[-1], "none")
            )
        x = states[self.config["select_layer"]][:, 1:].reshape(-1, 6, 6, WIDTH)
        x = torch.cat([x[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1)
        x = self.linear("mlp1.1", self.norm("mlp1.0", x, 1e-5))
        return self.linear("mlp1.3", F.gelu(x)).flatten(0, 2)

    def block(self, at, x):
        qkv = self.linear(f"{at}.attention.wqkv", self.norm(f"{at}.attention_norm", x, 1e-5))
        qkv = qkv.view(len(x), 2, 4, 32)
        mixed = self.attend(qkv[:, :, :2].flatten(1, 2), qkv[:, :, 2], qkv[:, :, 3])
        x = x + self.linear(f"{at}.attention.wo", mixed)
        y = self.norm(f"{at}.ffn_norm", x, 1e-5)
        return x + self.mlp(f"{at}.feed_forward", y, ("w1", "w3", "w2"))


class PlainDeepseekVL2(Plain):
    def prompt(self, content):
        text, features = "", []
        crowded = sum(not isinstance(each, str) for each in content) > 2
        for each in content:
            if not isinstance(each, str):
                features.append(self.see(each, CANVASES[:1] if crowded else CANVASES))
                each = "<image>" * len(features[-1]) + "\n"
            text += each
        return f"<|endoftext|><|User|>: {text.strip()}\n\n<|Assistant|>:", "<image>", features

    def see(self, picture, canvases):
        def merit(canvas):
            scale = min(canvas[0] / picture.width, canvas[1] / picture.height)
            kept = int(picture.width * scale) * int(picture.height * scale)
            return min(kept, picture.width * picture.height), -canvas[0] * canvas[1]

        canvas = max(canvases, key=merit)
        whole, large = (ImageOps.pad(picture, s, color=(127,) * 3) for s in ((SIZE, SIZE), canvas))
        x = self.patches("vision.patch_embed.proj", [whole, *_squares(large)], 0.5, 0.5)
        x = x + self.w["vision.pos_embed"]
        for layer in range(2):
            x = self.vit_block(f"vision.blocks.{layer}", x, "tanh")
        x = F.pad(self.norm("vision.norm", x, 1e-6).mT.unflatten(2, (3, 3)), (0, 1, 0, 1))
        x = self.linear("projector.layers.0", F.unfold(x, 2, stride=2).mT)
        x = self.linear("projector.layers.2", F.gelu(x)).view(-1, 2, 2, HIDDEN)
        newline, across = self.w["image_newline"][None], canvas[0] // SIZE
        rows = [x[0, 0], newline, x[0, 1], newline, self.w["view_seperator"][None]]
        for first, line in product(range(1, len(x), across), (0, 1)):
            rows += [*x[first : first + across, line], newline]
        return torch.cat(rows)

    def block(self, at, x):
        y = self.norm(f"{at}.input_layernorm", x, 1e-5)
        qkv = (self.linear(f"{at}.self_attn.{n}_proj", y).view(len(x), -1, 32) for n in "qkv")
        x = x + self.linear(f"{at}.self_attn.o_proj", self.attend(*qkv))
        y = self.norm(f"{at}.post_attention_layernorm", x, 1e-5)
        if f"{at}.mlp.gate.weight" not in self.w:
            return x + self.mlp(f"{at}.mlp", y)
        chances = self.linear(f"{at}.mlp.gate", y).softmax(-1)
        chances = torch.zeros_like(chances).scatter(1, *reversed(chances.topk(2)))
        routed = sum(chances[:, [n]] * self.mlp(f"{at}.mlp.experts.{n}", y) for n in range(4))
        return x + routed + self.mlp(f"{at}.mlp.shared_experts", y)
