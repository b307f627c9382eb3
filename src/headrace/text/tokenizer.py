"""A checkpoint's text side: its tokenizer, its end tokens and its generation settings."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from headrace import gguf
from headrace.core.end_tokens import end_tokens
from headrace.core.errors import LaunchError, RequestError
from headrace.core.media import family_of
from headrace.core.mirror import local_folder
from headrace.core.options import ServerArgs
from headrace.text.pieces import Pieces, read_pieces, without_special_tokens
from headrace.text.templates import built_in

_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MISTRAL_TYPES = ("mistral", "ministral", "pixtral", "voxtral")


class Tokenizer:
    """Wraps the Transformers tokenizer, which is `reference`. Safe to use from any thread.

    With --skip-tokenizer-init, `reference` has no tokens, and so every id has no text.
    """

    def __init__(self, reference: Any, config: dict[str, Any], generation: dict[str, Any]) -> None:
        self.reference = reference
        self.config = config
        self.generation = generation
        self._sampling_defaults = {
            name: _default(name, generation[name])
            for name in _DEFAULTED
            if generation.get(name) is not None
        }
        self.end_ids = end_tokens(config, generation, reference.eos_token_id)

        self.loaded = len(reference) > 0
        self.pieces: Pieces = read_pieces(reference) if self.loaded else defaultdict(bytes)
        self._plain_pieces = without_special_tokens(self.pieces, reference)

    @classmethod
    def load(cls, args: ServerArgs) -> "Tokenizer":
        header = gguf.open_gguf(args.model_path, args.revision, args.download_dir)
        config = gguf.model_config(header) if header else _read_json(args, "config.json")
        config |= args.json_model_override_args or {}
        skips = args.skip_tokenizer_init
        reference = _no_tokens() if skips else _load_reference(args, config, header)
        if header:
            return cls(reference, config, gguf.generation_config(header))
        if (family := family_of(config)) and not args.tokenizer_path:
            own = _read_json(args, "chat_template.json").get("chat_template")  # knows of media
            reference.chat_template = own or reference.chat_template
        if family and family.template and not reference.chat_template:
            reference.chat_template = built_in(family.template)
        return cls(reference, config, _read_json(args, "generation_config.json"))

    def require(self, field: str) -> None:
        if not self.loaded:
            message = f"{field} needs a tokenizer, but this server has --skip-tokenizer-init"
            raise RequestError(message, field=field)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return self.reference.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: list[int], *, skip_special_tokens: bool) -> str:
        """A whole text, which unlike a continuation has no leading space."""
        return self.reference.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def pieces_of(self, *, skip_special_tokens: bool) -> Pieces:
        return self._plain_pieces if skip_special_tokens else self.pieces

    def chat_defaults(self, args: ServerArgs) -> dict[str, Any]:
        """The `sampling_params` of a chat that gives none."""
        own = self._sampling_defaults if args.sampling_defaults == "model" else {}
        return own | {"max_new_tokens": None}

    def token_text(self, token: int) -> str:
        return self.pieces[token].decode(errors="replace")


def _default(name: str, stated: Any) -> float:
    """Checked now, or a request that leaves the field out would be blamed for it."""
    try:
        return msgspec.convert(stated, int if name == "top_k" else float, strict=False)
    except msgspec.ValidationError:
        raise LaunchError(f"generation_config.json cannot have {stated!r} as its {name}") from None


def keep_torch_out() -> None:
    """Stop Transformers from importing torch, which takes seconds and half a gigabyte.

    It cannot be undone, so it is only for a process that Headrace owns.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def _load_reference(args: ServerArgs, config: dict[str, Any], header: gguf.Header | None) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if args.tokenizer_path not in (None, args.model_path):
        header = gguf.open_gguf(args.tokenizer_path, download_dir=args.download_dir)
    if header:
        backend, settings = gguf.build_tokenizer(header), gguf.tokenizer_settings(header)
        return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    path = local_folder(args.tokenizer_path or args.model_path, args.download_dir)
    # Some versions suspect Mistral's faulty pattern in any large tokenizer whose config is undated.
    mistral = str(config.get("model_type")).startswith(_MISTRAL_TYPES)
    revision = args.revision if args.tokenizer_path in (None, args.model_path) else None
    try:
        reference = AutoTokenizer.from_pretrained(
            path,
            revision=revision,
            cache_dir=args.download_dir,
            trust_remote_code=args.trust_remote_code,
            use_fast=args.tokenizer_mode != "slow",
            **{} if mistral else {"fix_mistral_regex": False},
        )
        has_tokens = bool(reference.encode("a", add_special_tokens=False))
    except Exception as error:  # Transformers raises a dozen kinds
        if not config:  # then the tokenizer is not what is wrong
            raise LaunchError(
                f"{args.model_path!r} is neither a folder with a config.json nor a model that the "
                "Hub gives. Check the name, --revision and the network; a gated or private model "
                "needs HF_TOKEN"
            ) from None
        _check_config(path, revision, args.download_dir)
        raise LaunchError(
            f"cannot load a tokenizer from {path!r}; check --model-path, or give "
            f"--tokenizer-path: {_faulty_file(Path(path)) or error}"
        ) from None
    if not has_tokens:
        raise LaunchError(f"{path!r} has no tokenizer files; give --tokenizer-path")
    if isinstance(reference.chat_template, str):  # Transformers would put the mark in each prompt
        reference.chat_template = reference.chat_template.removeprefix("\ufeff")
    return reference


def _check_config(path: str, revision: str | None, download_dir: str | None) -> None:
    """Transformers builds the model's configuration to choose a tokenizer."""
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(
            path, revision=revision, cache_dir=download_dir, trust_remote_code=False
        )
    except (OSError, ValueError):
        pass  # it is absent, unreadable or of an unknown family, and tokenizers load without it
    except Exception as error:
        raise LaunchError(f"config.json of {path!r} has a faulty value: {error}") from None


def _faulty_file(folder: Path) -> str | None:
    """Transformers names either the file or the fault, and reads no byte-order mark."""
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        try:
            json.loads((folder / name).read_text(encoding="utf-8"))
        except OSError:
            continue
        except ValueError as error:
            return f"{name} must be JSON in UTF-8 with no byte-order mark ({error})"
    return None


def _no_tokens() -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


def _read_json(args: ServerArgs, name: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    model = local_folder(args.model_path, args.download_dir)
    try:
        path = cached_file(model, name, revision=args.revision, cache_dir=args.download_dir)
    except OSError:
        return {}
    try:
        return dict(json.loads(Path(path).read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise LaunchError(f"{name} of {args.model_path!r} is not a JSON object: {error}") from None
