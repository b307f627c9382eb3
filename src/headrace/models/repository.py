"""A checkpoint's files, in a folder, on the Hugging Face Hub or at another address."""

import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from headrace.core.errors import LaunchError
from headrace.core.hub import download, hub_errors
from headrace.core.mirror import Mirror, is_remote

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DOWNLOAD_THREADS = 8


@dataclass(frozen=True)
class Repository:
    """With a `hub_name` or a `mirror`, `folder` is a snapshot of one version, filled on demand."""

    folder: Path
    hub_name: str | None = None
    download_dir: str | None = None
    implied: Mapping[str, Any] = field(default_factory=dict)  # JSON files that GGUF stands for
    mirror: Mirror | None = None

    @classmethod
    def open(cls, model_path: str, revision: str | None, download_dir: str | None) -> "Repository":
        if is_remote(model_path):
            mirror = Mirror(model_path, download_dir).with_settings()
            return cls(mirror.fetch("config.json").parent, mirror=mirror)
        path = Path(model_path).expanduser()
        if path.is_dir():
            if not (path / "config.json").is_file():
                raise LaunchError(f"{path} has no config.json. Name the folder that holds it.")
            return cls(path)
        if path.exists():
            raise LaunchError(f"{path} is a file, but not GGUF. Name the model's folder.")
        if not _HUB_NAME.fullmatch(model_path):
            raise LaunchError(
                f"There is no folder {model_path!r}. Give a model's folder, or a Hub name "
                "such as HuggingFaceTB/SmolLM2-360M-Instruct."
            )
        config = download(model_path, "config.json", revision, download_dir)
        return cls(config.parent, model_path, download_dir)

    def present(self) -> list[str]:
        """The files that are on this machine."""
        return sorted(path.name for path in self.folder.iterdir() if path.is_file())

    def offered(self) -> list[str]:
        """The files that `fetch` can give, outside subfolders."""
        if self.mirror is not None:
            return [name for name in self.mirror.names if "/" not in name]
        if self.hub_name is None:
            return self.present()
        from huggingface_hub import list_repo_files

        with hub_errors(self.hub_name, "the list of files"):
            names = list_repo_files(self.hub_name, revision=self.folder.name)
        return sorted(name for name in names if "/" not in name)

    def has(self, name: str) -> bool:
        """Whether `fetch` can give this file, which may lie in a subfolder."""
        if self.mirror is not None:
            return name in self.mirror.names
        if self.hub_name is None or (self.folder / name).is_file():
            return (self.folder / name).is_file()
        from huggingface_hub import file_exists

        with hub_errors(self.hub_name, name):
            return file_exists(self.hub_name, name, revision=self.folder.name)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        absent = [name for name in names if not (self.folder / name).is_file()]
        if absent and not (self.hub_name or self.mirror):
            raise LaunchError(f"{self.folder} lacks {', '.join(absent)}. Download the model again.")
        with ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
            list(pool.map(self.mirror.fetch if self.mirror else self._download, absent))
        return [self.folder / name for name in names]

    def read_value(self, name: str) -> Any:
        if name in self.implied:
            return self.implied[name]
        [path] = self.fetch([name])
        try:
            return json.loads(path.read_bytes())  # from bytes, it skips a byte-order mark
        except (OSError, ValueError, RecursionError) as error:
            raise LaunchError(f"Cannot read {path}: {error}.") from error

    def read_json(self, name: str) -> dict[str, Any]:
        if not isinstance(content := self.read_value(name), dict):
            raise LaunchError(f"{self.folder / name} must hold a JSON object.")
        return content

    def _download(self, name: str) -> None:
        assert self.hub_name is not None
        download(self.hub_name, name, self.folder.name, self.download_dir)


def is_inside(name: object) -> bool:
    return isinstance(name, str) and not PurePath(name).anchor and ".." not in PurePath(name).parts
