"""Get an answer that fits a Pydantic model, whatever the language model would rather say.

pip install openai
headrace serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/structured.py http://localhost:30000
"""

import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class City(BaseModel):
    name: str = Field(max_length=20)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]
    is_capital: bool


reply = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="-").chat.completions.parse(
    model="any",
    messages=[{"role": "user", "content": "Describe Paris in JSON."}],
    response_format=City,
    temperature=0,
)
print(reply.choices[0].message.parsed.model_dump_json())
