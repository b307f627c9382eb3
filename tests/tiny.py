"""Tiny random checkpoints saved by Transformers, and the answers that Transformers gives.

Import from here with `from tests.tiny import ...`. Transformers is imported on first use.
"""

from copy import deepcopy
from functools import lru_cache
from pathlib import Path

import torch

END_TOKEN = "<|im_end|>"
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", END_TOKEN)  # ids 0, 1 and 2
END_ID = SPECIAL_TOKENS.index(END_TOKEN)
VOCAB_SIZE = 384
CONTEXT_TOKENS = 1024
WINDOW = 24

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)

_CORPUS = """
A headrace is the channel that carries water to a mill wheel, and the tailrace takes it away.
The user asks a question, the system sets the rules, and the assistant gives an answer.
Once upon a time there was a small model that could count: one, two, three, 10, 20, 100.
Hello world! What is the capital of France? The quick brown fox jumps over the lazy dog.
{"name": "value", "items": [true, false, null], "number": 12} café 你好 你好 🙂 🙂
"""

_LLAMA = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_TOKENS,
}
_GEMMA = _LLAMA | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": WINDOW}
_GLM_DENSE = _LLAMA | {"head_dim": 32, "pad_token_id": 0}
_GEMMA4 = _LLAMA | {"head_dim": 32, "global_head_dim": 64, "sliding_window": WINDOW}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 24,
    "final_logit_softcapping": 9.0,
}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}
_QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED = _QWEN_MOE | {"shared_expert_intermediate_size": 112}
_HYBRID = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_LATENT = _LLAMA | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
}
_GLM = _LLAMA | {
    "head_dim": 48,
    "attention_bias": True,
    "use_qk_norm": True,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}
_FEW_EXPERTS = _LLAMA | {"head_dim": 32, "intermediate_size": 48, "num_local_experts": 5}
_GPT_OSS = _FEW_EXPERTS | {"sliding_window": WINDOW, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
_LLAMA4 = _FEW_EXPERTS | {
    "intermediate_size_mlp": 96,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": WINDOW,
    "floor_scale": 20,
}

# By family: Transformers' model type, and a configuration that shows what is particular to it.
_CONFIGS = {
    "llama": ("llama", _LLAMA),
    "mistral": ("mistral", _LLAMA | {"sliding_window": WINDOW}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 64, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT_TOKENS}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 9.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "gemma4": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4_unified": (
        "gemma4_unified_text",
        _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "glm": ("glm", _GLM_DENSE),
    "glm4": ("glm4", _GLM_DENSE),
    "phi3": ("phi3", _LLAMA | {"partial_rotary_factor": 0.75, "pad_token_id": 0}),
    "smollm3": ("smollm3", _LLAMA | {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "deepseek_v2": ("deepseek_v2", _LATENT | {"q_lora_rank": None}),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"q_lora_rank": 40}),
    "mixtral": ("mixtral", _LLAMA | {"intermediate_size": 64, "num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", _LLAMA | _SHARED),
    "qwen3_moe": ("qwen3_moe", _LLAMA | _QWEN_MOE | {"norm_topk_prob": True}),
    "glm4_moe": ("glm4_moe", _GLM),
    "gpt_oss": ("gpt_oss", _GPT_OSS),
    "llama4": ("llama4_text", _LLAMA4),
    "qwen3_next": ("qwen3_next", _HYBRID | _SHARED | {"mlp_only_layers": [0, 2]}),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _SHARED),
}
HYBRIDS = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
FAMILIES = tuple(name for name in _CONFIGS if name not in HYBRIDS)


def tiny_checkpoint(folder, family="llama", *, seed=0, **config):
    """Save a float32 model and its tokenizer, and return the folder as a `Path`.

    `config` overrides fields of the family's Transformers configuration. Any other model type of
    Transformers may stand for a family.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, shape = _CONFIGS.get(family, (family, _LLAMA | {"pad_token_id": 0}))
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": END_ID}
    settings = AutoConfig.for_model(model_type, **deepcopy(tokens | shape | config))
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
        torch.manual_seed(seed)
        _randomize(model, norm_offset=float(family in ("gemma2", "gemma3", *HYBRIDS)))
    model.save_pretrained(folder)
    _tokenizer(min(settings.vocab_size, VOCAB_SIZE)).save_pretrained(folder)
    reference_model.cache_clear()
    return Path(folder)


@torch.no_grad()
def _randomize(model, norm_offset):
    """Weights so large that a mistake anywhere changes the greedy tokens."""
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.2)
        elif name.endswith("A_log"):
            # From heads that forget in a few tokens to heads that remember a whole prompt.
            weight.copy_(torch.linspace(-6, 0, len(weight)))
        elif name.endswith("conv1d.weight"):
            weight.normal_(std=0.5)
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            weight.normal_(std=len(weight) ** -0.5)  # its scores have no other scale
        elif weight.ndim == 1:
            # Mixed signs keep a tied head from always repeating its input.
            signs = torch.randint(2, weight.shape) * 2 - 1
            weight.normal_(1.0, 0.2).mul_(signs).sub_(norm_offset)
        else:
            weight.normal_(std=1.5 * model.config.hidden_size**-0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.2)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)


def _tokenizer(vocab_size):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END_TOKEN,
        pad_token=SPECIAL_TOKENS[0],
        chat_template=CHAT_TEMPLATE,
    )


@lru_cache(maxsize=2)
def reference_model(folder, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    # Only the eager attention of Transformers applies Gemma's softcap.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    if model.config.model_type == "gpt_oss":  # Transformers 5.17 ignores this field
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model.eval()


@torch.no_grad()
def reference_logprobs(folder, tokens):
    """float32 [tokens, vocabulary]: row i is the distribution of the token after `tokens[i]`."""
    ids = torch.tensor([[int(token) for token in tokens]])
    return reference_model(str(folder))(ids, use_cache=False).logits[0].log_softmax(-1)


@torch.no_grad()
def reference_greedy(folder, prompt, count):
    """The `count` greedy tokens after the token ids `prompt`. An end token does not stop it."""
    model, ids = reference_model(str(folder)), [int(token) for token in prompt]
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def is_greedy(folder, prompt, tokens):
    """Whether `tokens` are those of `reference_greedy`, found out in one pass."""
    likeliest = reference_logprobs(folder, [*prompt, *tokens[:-1]])[len(prompt) - 1 :].argmax(1)
    return likeliest.tolist() == list(tokens)
