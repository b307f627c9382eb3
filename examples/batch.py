"""Complete several prompts at once, without a server.

python examples/batch.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import headrace

PROMPTS = ["The capital of France is", "Once upon a time", "def fibonacci(n):"]

with headrace.Engine(sys.argv[1], max_total_tokens=4096) as engine:
    replies = engine.generate(PROMPTS, {"temperature": 0, "max_new_tokens": 16})

for prompt, reply in zip(PROMPTS, replies, strict=True):
    print(f"{prompt!r} -> {reply['text']!r}")
