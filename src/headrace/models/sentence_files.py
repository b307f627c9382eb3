"""The files in which sentence-transformers says what is done around a model."""

import logging
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct, structs

from headrace.core.errors import LaunchError
from headrace.core.pooling import Dense, Function, Mode, Normalize, Pooling
from headrace.layers.ranges import Count
from headrace.models.repository import Repository, is_inside

logger = logging.getLogger(__name__)

Content = TypeVar("Content")

# Older files have a switch for each mode, in the order of `Mode`.
_SWITCHES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)


class _Module(Struct):
    type: str
    path: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Text(Struct):
    max_seq_length: Count | None = None
    model_max_length: float | None = None
    do_lower_case: bool | None = None


class _Model(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None


class _Reduction(Struct):
    pooling_mode: Mode | list[Mode] | None = None
    include_prompt: bool = True


class _Dense(Struct):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"


def with_sentence_files(pooling: Pooling, repository: Repository, hidden_size: int) -> Pooling:
    """`pooling`, changed by whatever the checkpoint's files say."""
    names = _top_files(repository)
    if "modules.json" not in names:
        return pooling
    model, text, tokenizer = (
        _read(repository, name, kind) if name in names else kind()
        for name, kind in (
            ("config_sentence_transformers.json", _Model),
            ("sentence_bert_config.json", _Text),
            ("tokenizer_config.json", _Text),
        )
    )
    assert isinstance(model, _Model) and isinstance(text, _Text) and isinstance(tokenizer, _Text)
    pooling = structs.replace(
        pooling,
        max_tokens=text.max_seq_length or int(min(tokenizer.model_max_length or 0, 2**31)) or None,
        lower_case=bool(text.do_lower_case),
        prefix=model.prompts.get(model.default_prompt_name or "") or "",
        squashed=pooling.squashed or str(model.activation_fn).endswith("Sigmoid"),
    )
    modules = _read(repository, "modules.json", list[_Module])
    kinds = [module.kind for module in modules]
    if pooling.labels and kinds == ["Transformer"]:
        return pooling
    usual = kinds[:2] == ["Transformer", "Pooling"] and {*kinds[2:]} <= {"Dense", "Normalize"}
    if pooling.labels or not usual or not all(is_inside(module.path) for module in modules):
        raise LaunchError(
            f"modules.json lists {', '.join(kinds)}. It can list a Transformer without a "
            "classifier, its Pooling, and then Dense and Normalize, all in the model's folder."
        )
    modes = _modes(repository, f"{modules[1].path}/config.json", pooling.prefix)
    pooling = structs.replace(pooling, modes=modes, stages=())
    for module in modules[2:]:
        inputs = pooling.width(hidden_size)
        stage = _dense(repository, module.path, inputs) if module.kind == "Dense" else Normalize()
        pooling = structs.replace(pooling, stages=(*pooling.stages, stage))
    return pooling


def dense_file(repository: Repository, folder: str) -> Path:
    try:
        return repository.fetch([f"{folder}/model.safetensors"])[0]
    except LaunchError:
        return repository.fetch([f"{folder}/pytorch_model.bin"])[0]


def _top_files(repository: Repository) -> list[str]:
    try:
        return repository.offered()
    except LaunchError as error:
        logger.warning("Using only the pooling files that were downloaded before: %s", error)
        return repository.present()


def _modes(repository: Repository, name: str, prefix: str) -> tuple[Mode, ...]:
    stated, switches = _read(repository, name, _Reduction), _read(repository, name, dict[str, Any])
    if prefix and not stated.include_prompt:
        raise LaunchError(f"{name} leaves the default prompt out, which is not supported.")
    if modes := stated.pooling_mode:
        return tuple(modes) if isinstance(modes, list) else (modes,)
    paired = zip(get_args(Mode), _SWITCHES, strict=True)
    return tuple(mode for mode, key in paired if switches.get(f"pooling_mode_{key}")) or ("mean",)


def _dense(repository: Repository, folder: str, inputs: int) -> Dense:
    name = f"{folder}/config.json"
    stated = _read(repository, name, _Dense)
    function: Any = stated.activation_function.rpartition(".")[2]
    residual = repository.read_json(name).get("use_residual")
    if function not in get_args(Function) or residual or stated.in_features != inputs:
        raise LaunchError(
            f"{name} must have {inputs} in_features, no use_residual, and an activation_function "
            f"out of {', '.join(get_args(Function))}."
        )
    return Dense(f"{folder}/linear", inputs, stated.out_features, function, stated.bias)


def _read(repository: Repository, name: str, kind: type[Content]) -> Content:
    try:
        return msgspec.convert(repository.read_value(name), kind)
    except msgspec.ValidationError as error:
        raise LaunchError(f"{name} is not as sentence-transformers writes it: {error}.") from error
