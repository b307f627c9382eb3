"""Chat templates for checkpoints that have none, under the names that SGLang gives them."""

from importlib.resources import files

# What ends a turn in each, where that need not be the checkpoint's own end token.
TURN_ENDS = {
    "chatml": "<|im_end|>",
    "deepseek-vl2": None,
    "gemma-it": "<end_of_turn>",
    "llama-2": None,
    "llama-3": "<|eot_id|>",
    "mistral": None,
    "vicuna_v1.1": None,
}


def built_in(name: str) -> str:
    return files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")
