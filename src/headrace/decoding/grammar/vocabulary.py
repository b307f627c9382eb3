"""A tokenizer as grammars see it: the bytes of each token, and a way to cut text into tokens.

llguidance can read a tokenizer by itself, but it takes every added token like `<tool_call>` for a
special one, and a matcher dies when a grammar forces such a token's spelling. Here only tokens
that are marked special, or end the output, are anything but text.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download, try_to_load_from_cache
from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from headrace import gguf
from headrace.core.arrays import Ints
from headrace.core.end_tokens import end_tokens
from headrace.core.mirror import local_folder
from headrace.core.options import ServerArgs

_CONFIG_FILES = ("config.json", "generation_config.json")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*tokens*.json", "*.model")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def mask_words(vocab_size: int) -> int:
    """The length of a mask, with room for the bit after the model's tokens."""
    return vocab_size // 32 + 1


def _byte_level_table() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 on."""
    hidden = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
    return {0x100 + index: byte for index, byte in enumerate(hidden)}


def _steps(component: Any) -> list[Any]:
    """The steps of one of a tokenizer's components, which may be a sequence or None."""
    is_sequence = isinstance(component, normalizers.Sequence | pre_tokenizers.Sequence)
    return list(component) if is_sequence else [component]


def _text_pieces(tokenizer: Tokenizer, size: int) -> list[bytes]:
    decoder = str(tokenizer.decoder)
    spellings = [tokenizer.id_to_token(token) or "" for token in range(size)]
    if "ByteLevel" in decoder:
        table = _byte_level_table()
        return [text.translate(table).encode("latin-1", "ignore") for text in spellings]
    if "▁" not in decoder:
        raise ValueError("only byte-level and SentencePiece tokenizers are supported")
    return [
        bytes.fromhex(byte[1])
        if (byte := _BYTE_TOKEN.fullmatch(text))
        else text.replace("▁", " ").encode()
        for text in spellings
    ]


def _for_continuations(tokenizer: Tokenizer) -> None:
    """Make it encode text from the middle of a reply: nothing in front, specials spelled out."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    steps = _steps(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(
        [step for step in steps if isinstance(step, normalizers.Replace)]
    )
    for step in _steps(tokenizer.pre_tokenizer):
        if isinstance(step, pre_tokenizers.Metaspace):
            step.prepend_scheme = "never"
        elif isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = False


@dataclass(frozen=True)
class _Table:
    """What llguidance asks of a tokenizer."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class Vocabulary:
    """The model's `size` tokens, and one more, with id `size`, that means "may end here"."""

    def __init__(self, tokenizer: Tokenizer, size: int, ends: tuple[int, ...]) -> None:
        _for_continuations(tokenizer)
        self._tokenizer = tokenizer
        self.size = size
        self.end_tokens = tuple(token for token in ends if 0 <= token < size)
        self.pieces = _text_pieces(tokenizer, size)
        special = set(self.end_tokens)
        for token, added in tokenizer.get_added_tokens_decoder().items():
            if token < size:
                self.pieces[token] = added.content.encode()
                if added.special:
                    special.add(token)
        self._special = special
        self.byte_tokens = {
            piece[0]: token
            for token, piece in enumerate(self.pieces)
            if len(piece) == 1 and token not in special
        }
        self.special_ids = {self.pieces[token].decode(errors="replace"): token for token in special}
        self.special_ids.pop("", None)

        # The same keys and separators are forced over and over.
        encode = lru_cache(4096)(self._encode)
        table = _Table([*self.pieces, b"<|may end|>"], [*special, size], size, encode)
        self.trie = LLTokenizer(TokenizerWrapper(table))

    def mask_of(self, tokens: Iterable[int]) -> Ints:
        flags = np.zeros(32 * mask_words(self.size), bool)
        flags[list(tokens)] = True
        return np.packbits(flags, bitorder="little").view(np.int32)

    def _encode(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        spelled = (self.pieces[t] for t in tokens if t < self.size and t not in self._special)
        if b"".join(spelled) == text.encode():
            return tokens
        # The tokenizer changes this text, as by swallowing the spaces around an added token.
        return [self.byte_tokens[byte] for byte in text.encode() if byte in self.byte_tokens]


def _folder(path: str, revision: str | None, download_dir: str | None, file: str) -> Path:
    if (folder := Path(local_folder(path, download_dir))).is_dir():
        return folder
    # The API process has usually fetched that file, and the Hub may have moved on since.
    cached = try_to_load_from_cache(path, file, download_dir, revision)
    if isinstance(cached, str):
        return Path(cached).parent
    files = [*_CONFIG_FILES, *_TOKENIZER_FILES]
    return Path(
        snapshot_download(path, revision=revision, cache_dir=download_dir, allow_patterns=files)
    )


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _configurations(args: ServerArgs) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and that of generation, wherever the tokenizer comes from."""
    source = args.model_path, args.revision, args.download_dir
    if header := gguf.open_gguf(*source):
        config, generation = {}, gguf.generation_config(header)
    else:
        folder = _folder(*source, "config.json")
        config, generation = (_read_json(folder / name) for name in _CONFIG_FILES)
    return config | (args.json_model_override_args or {}), generation


def _load_tokenizer(args: ServerArgs) -> tuple[Tokenizer, str | None]:
    """From a folder, a GGUF file or a Hub name. With the text of its end token."""
    path = args.tokenizer_path or args.model_path
    source = path, args.revision if path == args.model_path else None, args.download_dir
    if header := gguf.open_gguf(*source):
        return gguf.build_tokenizer(header), gguf.tokenizer_settings(header).get("eos_token")
    folder = _folder(*source, "tokenizer.json")
    if (folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    else:
        from transformers import AutoTokenizer  # takes seconds to import

        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    end = _read_json(folder / "tokenizer_config.json").get("eos_token")
    return tokenizer, end["content"] if isinstance(end, dict) else end


def load_vocabulary(args: ServerArgs, size: int) -> Vocabulary:
    tokenizer, end = _load_tokenizer(args)
    ends = end_tokens(*_configurations(args), tokenizer.token_to_id(end) if end else None)
    return Vocabulary(tokenizer, size, tuple(sorted(ends)))
