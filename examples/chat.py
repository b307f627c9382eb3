"""Stream a conversation with OpenAI's client. The second turn finds the first in the cache.

pip install openai
headrace serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/chat.py http://localhost:30000
"""

import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="-")
messages = []

for question in ("What is the capital of France?", "Name two things to see there."):
    messages.append({"role": "user", "content": question})
    answer = ""
    for chunk in client.chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=48,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and (text := chunk.choices[0].delta.content):
            answer += text
            print(text, end="", flush=True)
    messages.append({"role": "assistant", "content": answer})
    print(f"\n[{chunk.usage.prompt_tokens_details.cached_tokens} prompt tokens were cached]")
