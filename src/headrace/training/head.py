"""The EAGLE3 head as a trainable module, whose parts are named as in published checkpoints.

At position t it reads the model's features at t and the token at t + 1, and drafts the token at
t + 2. Each further draft reads the head's own last output in place of the features.
"""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from headrace.models.eagle_checkpoint import VERSION, VERSION_FIELD


@dataclass(frozen=True)
class Shape:
    """Fields are named as in `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 500_000.0

    @classmethod
    def like(cls, config: Any) -> "Shape":
        """The size of one layer of the model with this Transformers configuration."""
        hidden, heads = config.hidden_size, config.num_attention_heads
        return cls(
            vocab_size=config.vocab_size,
            hidden_size=hidden,
            intermediate_size=getattr(config, "intermediate_size", 4 * hidden),
            num_attention_heads=heads,
            num_key_value_heads=getattr(config, "num_key_value_heads", heads),
            head_dim=getattr(config, "head_dim", None) or hidden // heads,
            max_position_embeddings=config.max_position_embeddings,
        )


class Head(nn.Module):
    """`vocabulary` lists the model's tokens that it can draft, in ascending order."""

    vocabulary: Tensor
    feature_scale: Tensor

    def __init__(self, shape: Shape, vocabulary: Tensor, taps: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape, self.taps = shape, taps
        self.fc = _linear(3 * shape.hidden_size, shape.hidden_size)
        self.midlayer = _Layer(shape)
        self.norm = _norm(shape)
        self.lm_head = _linear(shape.hidden_size, len(vocabulary))
        self.register_buffer("vocabulary", vocabulary, persistent=False)
        # Features differ in size a hundredfold. Training evens them out; saving folds that in.
        self.register_buffer("feature_scale", torch.ones(self.fc.in_features), persistent=False)

    def unroll(self, features: Tensor, embeddings: Tensor) -> list[Tensor]:
        """For each step, the [rows, length, hidden] outputs of chains begun at every position.

        `features` is [rows, length, 3 * hidden]. `embeddings` are of the tokens from position 1
        on, and are longer by one for each step after the first.
        """
        length = features.shape[1]
        hidden = functional.linear(features, self.fc.weight * self.feature_scale).float()
        embeddings = self.midlayer.input_layernorm(embeddings.float())
        turns = _turns(self.shape, embeddings.shape[1], features.device)
        history: list[tuple[Tensor, Tensor]] = []
        outputs = []
        for step in range(embeddings.shape[1] - length + 1):
            span = slice(step, step + length)
            hidden = self.midlayer(hidden, embeddings[:, span], turns[:, span], history)
            outputs.append(hidden)
        return outputs

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.norm(hidden))

    def published(self, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The contents of `config.json` and of `model.safetensors`."""
        config = asdict(self.shape) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            "torch_dtype": str(dtype).removeprefix("torch."),
            "draft_vocab_size": len(self.vocabulary),
            "eagle_config": {
                "use_aux_hidden_state": True,
                # The layout names the layers whose outputs are read, not those whose inputs are.
                "eagle_aux_hidden_state_layer_ids": [layer - 1 for layer in self.taps],
            },
            VERSION_FIELD: VERSION,
        }
        weights = self.state_dict() | {"fc.weight": self.fc.weight.detach() * self.feature_scale}
        tensors = {name: weight.to("cpu", dtype) for name, weight in weights.items()}
        vocabulary = self.vocabulary.cpu()
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(self.shape.vocab_size), vocabulary)
        return config, tensors


class _Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.hidden_norm = _norm(shape)
        self.input_layernorm = _norm(shape)  # the same for every step, so `unroll` applies it
        self.self_attn = _Attention(shape)
        self.post_attention_layernorm = _norm(shape)
        self.mlp = _MLP(shape)

    def forward(
        self,
        hidden: Tensor,
        embeddings: Tensor,
        turns: Tensor,
        history: list[tuple[Tensor, Tensor]],
    ) -> Tensor:
        both = torch.cat([embeddings, self.hidden_norm(hidden)], -1)
        hidden = hidden + self.self_attn(both, turns, history)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class _Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._head_dim = shape.head_dim
        self._group = shape.num_attention_heads // shape.num_key_value_heads
        width = shape.num_attention_heads * shape.head_dim
        self.q_proj = _linear(2 * shape.hidden_size, width)
        self.k_proj = _linear(2 * shape.hidden_size, width // self._group)
        self.v_proj = _linear(2 * shape.hidden_size, width // self._group)
        self.o_proj = _linear(width, shape.hidden_size)

    def forward(self, x: Tensor, turns: Tensor, history: list[tuple[Tensor, Tensor]]) -> Tensor:
        """`history` holds the keys and values of earlier steps, and gains this one's."""
        weight = torch.cat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight])
        heads = functional.linear(x, weight).unflatten(-1, (-1, self._head_dim)).transpose(1, 2)
        kv_heads = self.k_proj.out_features // self._head_dim
        queries, keys, values = heads.split([kv_heads * self._group, kv_heads, kv_heads], 1)
        history.append((_rotate(keys, turns), values))
        # The fused attention that takes a mask does not take grouped heads.
        keys, values = (
            torch.cat(steps, 2).repeat_interleave(self._group, 1)
            for steps in zip(*history, strict=True)
        )
        mask = _chain_mask(x.shape[1], len(history), x.device)
        mixed = functional.scaled_dot_product_attention(_rotate(queries, turns), keys, values, mask)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class _MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = _linear(shape.hidden_size, shape.intermediate_size)
        self.up_proj = _linear(shape.hidden_size, shape.intermediate_size)
        self.down_proj = _linear(shape.intermediate_size, shape.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


def _chain_mask(length: int, steps: int, device: torch.device) -> Tensor:
    """A chain sees the first step up to where it began, and of later steps only itself."""
    positions = torch.arange(length, device=device)
    before, itself = positions[:, None] >= positions, positions[:, None] == positions
    return torch.cat([before] + [itself] * (steps - 1), 1)


def _turns(shape: Shape, length: int, device: torch.device) -> Tensor:
    """[2, length, head_dim]: RoPE's factors for a vector, and for it with its halves swapped."""
    pairs = shape.head_dim // 2
    rates = torch.logspace(0, 1 / pairs - 1, pairs, shape.rope_theta, device=device)
    angles = torch.arange(length, device=device)[:, None] * rates
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)])


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    cos, sin = turns.to(x.dtype)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def _norm(shape: Shape) -> nn.RMSNorm:
    return nn.RMSNorm(shape.hidden_size, shape.rms_norm_eps)
