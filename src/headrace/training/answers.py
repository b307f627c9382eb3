"""The model's own answers to the prompts, from the engine."""

import logging
import random
from dataclasses import dataclass

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.engine.api.engine import Engine
from headrace.gguf import open_gguf
from headrace.text.chat import Chat, ChatTemplate
from headrace.text.tokenizer import Tokenizer
from headrace.training.prompts import Prompt

log = logging.getLogger(__name__)

# With the limit on new tokens, this bounds the memory that one training batch takes.
MAX_PROMPT_TOKENS = 2048
_LEAST_ANSWER_TOKENS = 8
_TEMPERATURE = 0.8
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 128


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # the prompt's, then the reply's
    prompt_tokens: int

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_tokens :]


@dataclass(frozen=True)
class Answers:
    training: list[Answer]
    held_out: list[Answer]  # greedy, and to prompts that `training` lacks


def answer(args: ServerArgs, prompts: list[Prompt], samples: int, max_new_tokens: int) -> Answers:
    """Each prompt's first answer is greedy. The engine has left the device on return."""
    if open_gguf(args.model_path, args.revision, args.download_dir):
        raise LaunchError(
            "a head cannot be trained on a GGUF file. Name the checkpoint that it was converted "
            "from: the head then drafts for either"
        )
    with Engine(server_args=args) as engine:
        context = engine.get_server_info()["max_req_input_len"]
        encoded = _encode(args, prompts, min(MAX_PROMPT_TOKENS, context - _LEAST_ANSWER_TOKENS))
        random.Random(args.random_seed).shuffle(encoded)
        held_out = min(max(int(_HELD_OUT_SHARE * len(encoded)), 1), _MOST_HELD_OUT)
        temperatures = [0.0] + [_TEMPERATURE] * (samples - 1)
        jobs = [(prompt, 0.0) for prompt in encoded[:held_out]]
        jobs += [(prompt, heat) for prompt in encoded[held_out:] for heat in temperatures]
        log.info("Generating %d answers to %d prompts", len(jobs), len(encoded))
        replies = engine.generate(
            input_ids=[prompt for prompt, _ in jobs],
            sampling_params=[
                {"temperature": heat, "max_new_tokens": min(max_new_tokens, context - len(prompt))}
                for prompt, heat in jobs
            ],
        )
    answers = [
        Answer(prompt + reply["output_ids"], len(prompt))
        for (prompt, _), reply in zip(jobs, replies, strict=True)
    ]
    return Answers(training=answers[held_out:], held_out=answers[:held_out])


def _encode(args: ServerArgs, prompts: list[Prompt], most_tokens: int) -> list[list[int]]:
    """The distinct prompts that fit. A repeat could be both trained on and held out."""
    tokenizer = Tokenizer.load(args)
    template = ChatTemplate(tokenizer, args)
    distinct: dict[tuple[int, ...], None] = {}
    for prompt in prompts:
        try:
            text = _render(prompt, template)
            text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
        except ValueError as error:
            raise LaunchError(f"--prompts, line {prompt.line}: {error}") from None
        tokens = tokenizer.encode(text, add_special_tokens=not template.exists)
        if len(tokens) <= most_tokens:
            distinct[tuple(tokens)] = None
        else:
            log.warning("Skipping line %d, which has over %d tokens", prompt.line, most_tokens)
    if len(distinct) < 2:
        raise LaunchError("--prompts needs at least two different prompts, and better thousands")
    return [list(tokens) for tokens in distinct]


def _render(prompt: Prompt, template: ChatTemplate) -> str:
    if not isinstance(prompt.content, str):
        if not template.exists:
            raise ValueError('this model has no chat template, so give "prompt", not "messages"')
        return template.render(Chat(messages=prompt.content))
    if template.exists:
        return template.render(Chat(messages=[{"role": "user", "content": prompt.content}]))
    return prompt.content
