"""Transformers' model with an attention written from the maths, over a whole sequence at once."""

import torch
from transformers import AttentionInterface, AutoModelForCausalLM


@torch.no_grad()
def logprobs_with(folder, ids, scores_of, rotated=True):
    """`scores_of(layer, queries, keys)` gives [heads, tokens, keys], before the scale and mask."""

    def attend(module, query, key, value, mask, scaling, **_):
        key, value = (
            each[0].repeat_interleave(module.num_key_value_groups, 0) for each in (key, value)
        )
        scores = scores_of(module.layer_idx, query[0], key) * scaling
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        return (scores.softmax(-1) @ value).transpose(0, 1)[None], None

    AttentionInterface.register("plain", attend)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="plain").eval()
    positions = torch.arange(len(ids))[None] * rotated
    output = model(torch.tensor([ids]), position_ids=positions, use_cache=False)
    return output.logits[0].log_softmax(-1)


def assert_follows(answer, prompt, logprobs):
    """The answer is the greedy one, with the right log-probabilities."""
    best = logprobs[len(prompt) - 1 : -1].max(1)
    assert answer.tokens == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(answer.scores.logprobs), best.values, atol=2e-4, rtol=0)
