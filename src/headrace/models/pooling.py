"""Whether a checkpoint pools instead of generating, and how: by its architecture's name."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from headrace.core.errors import LaunchError
from headrace.core.pooling import Dense, Normalize, Pooling
from headrace.layers.ranges import Count
from headrace.models.config import DecoderConfig, architecture_names
from headrace.models.families.bert import BertConfig
from headrace.models.registry import ARCHITECTURES, parse_config
from headrace.models.repository import Repository
from headrace.models.sentence_files import with_sentence_files

_CLASSIFIER, _REWARD = "ForSequenceClassification", "ForRewardModel"


class _Head(Struct, frozen=True):
    """What `config.json` says beyond the body of the model."""

    id2label: dict[int, str] | None = None
    num_labels: Count = 2
    problem_type: str | None = None
    pad_token_id: int | None = None
    is_causal: bool = True
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None


def pools(fields: Mapping[str, Any]) -> bool:
    """Whether the checkpoint has no head to generate with."""
    families = [
        each for each in ARCHITECTURES.values() if each.model_type == fields.get("model_type")
    ]
    if any(issubclass(family.config, BertConfig) for family in families):
        return True
    return any(
        name.endswith((_CLASSIFIER, _REWARD))
        or (name.endswith("Model") and families and "LMHead" not in name)
        for name in architecture_names(fields)
    )


def parse_pooling(
    stored: Mapping[str, Any], overrides: Mapping[str, Any], repository: Repository
) -> tuple[DecoderConfig, Pooling]:
    # The body is that of the family. Tying spares it the memory for a head that is never used.
    config = parse_config(stored, {**overrides, "architectures": None, "tie_word_embeddings": True})
    fields = {**stored, **overrides}
    try:
        head = msgspec.convert(fields, _Head, strict=False)
    except msgspec.ValidationError as error:
        raise LaunchError(f"config.json does not describe a supported head: {error}.") from error
    pooling = Pooling(modes=("lasttoken",), stages=(Normalize(),), bidirectional=not head.is_causal)
    if isinstance(config, BertConfig):
        changes = {"modes": ("cls",), "bidirectional": True, "segments": config.type_vocab_size}
        pooling = structs.replace(pooling, **changes)
    if pooling.bidirectional and any(map(config.window, range(config.layers))):
        raise LaunchError("A model with sliding windows cannot be served with is_causal false.")
    name, *_ = [*architecture_names(fields), ""]
    _check_body(name, config.architecture)
    if name.endswith((_CLASSIFIER, _REWARD)):
        pooling = _classifier(pooling, config, head, name.endswith(_REWARD))
    return config, with_sentence_files(pooling, repository, config.hidden_size)


def _check_body(name: str, family: str) -> None:
    """A variant such as `LlamaBiModel` has its family's weights, but computes something else."""
    stem = re.sub(r"(For[A-Z]\w+|(LMHead)?Model)$", "", family)
    is_usual = re.fullmatch(rf"{stem}(Text)?((LMHead)?Model|For\w+)", name)
    if name.endswith(("Model", _CLASSIFIER)) and not is_usual:
        raise LaunchError(
            f"The architecture in config.json, {name!r}, is not supported: its model_type "
            f"is that of {family}."
        )


def _classifier(pooling: Pooling, config: DecoderConfig, head: _Head, reward: bool) -> Pooling:
    named = head.id2label or {n: f"LABEL_{n}" for n in range(1 if reward else head.num_labels)}
    labels, size = tuple(named[n] for n in sorted(named)), config.hidden_size
    stages: tuple[Dense, ...] = (Dense("score", size, len(labels), bias=False),)
    if isinstance(config, BertConfig):
        inner, outer = config.classifier_names
        stages = Dense(inner, size, size, "Tanh"), Dense(outer, size, len(labels))
    elif reward:
        stages = Dense("score.0", size, size, "ReLU"), Dense("score.2", size, len(labels))
    activation = head.sentence_transformers.get("activation_fn")
    return structs.replace(
        pooling,
        stages=stages,
        labels=labels,
        exclusive=len(labels) > 1 and head.problem_type != "multi_label_classification",
        squashed=str(activation or head.sbert_ce_default_activation_function).endswith("Sigmoid"),
        padding_id=None if pooling.bidirectional else head.pad_token_id,
    )
