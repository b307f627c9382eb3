"""How many replies to varied JSON schemas finish and validate: `python benchmarks/schemas.py`.

The schemas are generated from a seed. The run fails unless 90% finish and all of those validate.
"""

import argparse
import json
import random
import sys
import time

import jsonschema
from transformers import AutoTokenizer

from headrace import Engine

NAMES = (
    *("name", "title", "city", "country", "email", "age", "price", "count", "rating", "status"),
    *("tags", "notes", "author", "colour", "size", "owner", "date", "score", "address", "items"),
    *("category", "enabled", "language", "code", "summary", "weight"),
)
PATTERNS = ("^[A-Z]{2}-[0-9]{3}$", "^[a-z]{3,8}$", "^#[0-9a-f]{6}$", r"^v\d\.\d{1,2}$")
FORMATS = ("date", "time", "date-time", "email", "uuid", "ipv4")
TREE = {
    "type": "object",
    "properties": {
        "label": {"type": "string"},
        "children": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2},
    },
    "required": ["label"],
    "additionalProperties": False,
}


def scalar(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "string"},
            {"type": "string", "minLength": 2, "maxLength": rng.randint(5, 40)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "format": rng.choice(FORMATS)},
            {"type": "integer"},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(1, 500)},
            {"type": "integer", "multipleOf": rng.choice([2, 5, 10])},
            {"type": "number"},
            {"type": "number", "exclusiveMinimum": low, "maximum": low + 2.5},
            {"type": "boolean"},
            {"type": ["string", "null"]},
            {"enum": [*rng.sample(NAMES, 3), low]},
            {"const": rng.choice(NAMES)},
        ]
    )


def value(rng, depth):
    kind = rng.choices(range(7), [12, 2, 2, 1, 1, 0.5, 0.5])[0] if depth else 0
    if kind == 1:
        return record(rng, depth - 1)
    if kind == 2:
        bounds = rng.choice([{}, {"minItems": 1}, {"minItems": 2, "maxItems": 4}])
        return {"type": "array", "items": value(rng, depth - 1), **bounds}
    if kind == 3:
        return {"anyOf": [scalar(rng), record(rng, 0)]}
    if kind == 4:
        return {"type": "array", "prefixItems": [scalar(rng), scalar(rng)], "items": False}
    if kind == 5:
        return {"type": "object", "additionalProperties": scalar(rng)}
    return {"$ref": "#/$defs/tree"} if kind == 6 else scalar(rng)


def record(rng, depth):
    names = rng.sample(NAMES, rng.randint(1, 3 + depth))
    closed = {"additionalProperties": False} if rng.random() < 0.8 else {}
    return {
        "type": "object",
        "properties": {name: value(rng, depth) for name in names},
        "required": [name for name in names if rng.random() < 0.8],
        **closed,
    }


def make_schema(seed):
    schema = record(random.Random(seed), 2)
    return schema | {"$defs": {"tree": TREE}} if "$ref" in json.dumps(schema) else schema


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    args = parser.parse_args()
    schemas = [make_schema(seed) for seed in range(args.count)]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts, params = [], []
    for seed, schema in enumerate(map(json.dumps, schemas)):
        chat = [{"role": "user", "content": f"Give an example in JSON of this schema:\n{schema}"}]
        prompts.append(
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        )
        limits = {"max_new_tokens": args.max_new_tokens, "temperature": 1, "sampling_seed": seed}
        params.append({"json_schema": schema, **limits})

    with Engine(args.model) as engine:
        start = time.perf_counter()
        replies = engine.generate(prompts, params)
        seconds = time.perf_counter() - start
    finished = valid = 0
    for schema, reply in zip(schemas, replies, strict=True):
        if reply["meta_info"]["finish_reason"]["type"] == "stop":
            finished += 1
            try:
                checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
                jsonschema.validate(json.loads(reply["text"]), schema, format_checker=checker)
                valid += 1
            except (ValueError, jsonschema.ValidationError) as error:
                print(f"invalid: {reply['text']!r}\n  {str(error).splitlines()[0]}")
        else:
            print(f"unfinished: ...{reply['text'][-100:]!r}")
    tokens = sum(reply["meta_info"]["completion_tokens"] for reply in replies)
    print(f"{finished} of {args.count} finished and {valid} of those are valid")
    print(f"{tokens} tokens in {seconds:.0f} s")
    if valid < finished or finished < 0.9 * args.count:
        sys.exit("Missed the goal: that 90% finish, and that all of those are valid.")


if __name__ == "__main__":
    main()
