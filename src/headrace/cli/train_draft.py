"""`headrace train-draft`: learn an EAGLE3 head from a model's own answers."""

import argparse
import logging
import shlex
from collections.abc import Callable
from pathlib import Path

from headrace.core.options import ServerArgs
from headrace.engine.logs import show_logs
from headrace.training import folder
from headrace.training.answers import Answers, answer
from headrace.training.prompts import read_prompts

log = logging.getLogger(__name__)


def train_draft(words: list[str]) -> int:
    flags = _parser().parse_args(words)
    folder.check_free(flags.out)
    prompts = read_prompts(flags.prompts)
    args = ServerArgs(
        flags.model,
        device=flags.device,
        random_seed=flags.seed,
        grammar_backend="none",
        skip_server_warmup=True,
        log_level="warning",
    )
    show_logs(args.log_level)
    # This command's progress, without the status lines of the engine that it runs.
    for name in (__name__, "headrace.training"):
        logging.getLogger(name).setLevel(logging.INFO)
    log.info("Loading %s", flags.model)
    _learn(args, answer(args, prompts, flags.samples, flags.max_new_tokens), flags)
    return 0


def _learn(args: ServerArgs, answers: Answers, flags: argparse.Namespace) -> None:
    # Importing torch any sooner would delay the engine's start, and the refusal of bad input.
    from headrace.engine.fitting.devices import choose_device
    from headrace.training.batches import STEPS
    from headrace.training.teacher import Teacher
    from headrace.training.trainer import Trainer

    log.info("Training on %s tokens", f"{sum(len(each.reply) for each in answers.training):,}")
    teacher = Teacher(args.model_path, choose_device(args))
    trainer = Trainer(teacher, answers, flags.draft_vocab_size, flags.seed)
    score = trainer.fit(flags.epochs)
    folder.save(flags.out, *trainer.head.published(teacher.stored_dtype))
    drafting = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", flags.out]
    print(
        f"{score.accept_length:.2f} tokens a step on {len(answers.held_out)} held-out prompts "
        f"(greedy, a chain of {STEPS} drafts). To use the head:\n"
        f"  headrace serve {shlex.join([args.model_path, *map(str, drafting)])}"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "headrace train-draft", description="Learn an EAGLE3 head from a model's own answers."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hugging Face Hub id")
    add("--prompts", metavar="FILE", type=_path, required=True, help="plain lines, or JSONL")
    add("--out", metavar="FOLDER", type=_path, required=True, help="a new or empty folder")
    add("--device", choices=("cuda", "xpu", "cpu"), help="detected by default")
    for flag, default, least, most, text in (
        ("--epochs", 8, 1, 10_000, "passes over the answers"),
        ("--samples", 4, 1, 128, "answers to each prompt, of which the first is greedy"),
        ("--max-new-tokens", 256, 2, 8192, "most tokens in an answer"),
        ("--draft-vocab-size", 32_000, 2, 2**31, "how many of the commonest tokens to draft from"),
        ("--seed", 0, 0, 2**63 - 1, "for sampling, the first weights and the order of batches"),
    ):
        add(
            flag,
            metavar="N",
            type=whole_number(least, most),
            default=default,
            help=f"{text} [{default}]",
        )
    return parser


def _path(word: str) -> Path:
    return Path(word).expanduser()


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def convert(word: str) -> int:
        if not word.isdecimal() or not least <= int(word) <= most:
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}")
        return int(word)

    return convert
