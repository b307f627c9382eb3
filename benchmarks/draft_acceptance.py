"""The tokens a step that the engine accepts from a draft head, on the held-out prompts.

Decoding is greedy, and drafts keep their full width. The run fails if the default tree is below
1.8 tokens a step.
"""

import argparse
import sys

from draft_prompts import all_prompts

from headrace import Engine

GOAL = 1.8
DRAFTS = {
    "default tree": {},
    "chain of 3": {
        "speculative_num_steps": 3,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 4,
    },
}


def accept_length(flags: argparse.Namespace, name: str) -> float:
    with Engine(
        flags.model,
        speculative_algorithm="EAGLE3",
        speculative_draft_model_path=flags.folder,
        disable_adaptive_speculation=True,
        # Neither changes what is accepted, and the engine starts sooner.
        disable_cuda_graph=True,
        skip_server_warmup=True,
        **DRAFTS[name],
    ) as engine:
        replies = engine.generate(
            input_ids=encode(flags.model, all_prompts(held_out=True)[: flags.prompts]),
            sampling_params={"temperature": 0, "max_new_tokens": flags.max_new_tokens},
        )
    metas = [reply["meta_info"] for reply in replies]
    steps = sum(meta["spec_verify_ct"] for meta in metas)
    pooled = sum(meta["spec_accept_length"] * meta["spec_verify_ct"] for meta in metas) / steps
    lengths = sorted(meta["spec_accept_length"] for meta in metas)
    print(
        f"{name}: {pooled:.2f} tokens a step over {steps} steps of {len(metas)} prompts "
        f"(by prompt: least {lengths[0]:.2f}, median {lengths[len(lengths) // 2]:.2f}, "
        f"most {lengths[-1]:.2f})"
    )
    return pooled


def encode(model: str, prompts: list[str]) -> list[list[int]]:
    from transformers import AutoTokenizer

    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="what `headrace train-draft` saved")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, help="use only this many")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    flags = parser.parse_args()
    measured = {name: accept_length(flags, name) for name in DRAFTS}
    if measured["default tree"] < GOAL:
        sys.exit(f"Missed the goal of {GOAL} tokens a step with the default tree.")
