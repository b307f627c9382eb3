"""The time for a reply of mostly fixed keys, with jump-forward and without.

Two engines take turns, and the median ratio of the rounds is reported. The run fails below 2.
"""

import argparse
import json
import statistics
import sys
import time

from headrace import Engine

FIELDS = {
    "customer_account_status": {"enum": ["active", "suspended", "closed"]},
    "subscription_plan_tier": {"enum": ["basic", "premium", "enterprise"]},
    "number_of_open_tickets": {"type": "integer", "minimum": 0, "maximum": 99},
    "preferred_contact_method": {"enum": ["email", "phone", "letter"]},
    "has_accepted_terms_of_service": {"type": "boolean"},
    "billing_country_code": {"type": "string", "pattern": "^[A-Z]{2}$"},
    "requires_manager_follow_up": {"type": "boolean"},
    "customer_first_name": {"type": "string", "maxLength": 12},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
PROMPT = (
    "<|im_start|>user\nMaria from Spain has an active premium account and 3 open tickets. She "
    "prefers email. Describe her in JSON.<|im_end|>\n<|im_start|>assistant\n"
)


def timed(engine):
    params = {"json_schema": json.dumps(SCHEMA), "temperature": 0, "max_new_tokens": 256}
    start = time.perf_counter()
    reply = engine.generate(PROMPT, params)
    return time.perf_counter() - start, reply


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    pool = {"max_total_tokens": 4096}
    with (
        Engine(args.model, **pool) as jumping,
        Engine(args.model, disable_jump_forward=True, **pool) as sampling,
    ):
        engines = {"on": jumping, "off": sampling}
        for name, engine in engines.items():
            _, reply = timed(engine)  # compiles the grammar and caches the prompt
            print(f"{name}: {reply['meta_info']['completion_tokens']} tokens: {reply['text']}")
        rounds = [[timed(engine)[0] for engine in engines.values()] for _ in range(args.rounds)]
    on_s, off_s = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(off / on for on, off in rounds)
    print(f"on {on_s:.3f} s, off {off_s:.3f} s: {ratio:.2f} times sooner")
    if ratio < 2:
        sys.exit("Missed the goal of twice as soon.")


if __name__ == "__main__":
    main()
