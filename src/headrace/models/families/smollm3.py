"""SmolLM3: Llama in which every few layers go without RoPE."""

from headrace.layers.decoder import Decoder
from headrace.layers.ranges import AboveOne, Count
from headrace.layers.weights import Scope
from headrace.models.families.llama import WindowedConfig, attention, llama_with
from headrace.models.registry import architecture


class SmolLM3Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Count = 128256
    hidden_size: Count = 2048
    num_hidden_layers: Count = 36
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    rope_theta: AboveOne = 2_000_000.0
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    no_rope_layers: tuple[int, ...] | None = None  # despite the name, 1 where a layer rotates
    no_rope_layer_interval: Count = 4

    def __post_init__(self) -> None:
        self.check_each_layer("no_rope_layers", self.no_rope_layers)
        super().__post_init__()

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers is None:
            return (layer + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[layer])

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and not self.rotates(layer)


@architecture("SmolLM3ForCausalLM", "smollm3", SmolLM3Config)
def smollm3(c: SmolLM3Config, scope: Scope) -> Decoder:
    return llama_with(
        c,
        scope,
        lambda at, i: attention(c, at, i)(rotary=c.rotary(i) if c.rotates(i) else None),
    )
