"""Checkpoints at `s3://` and other addresses of fsspec, copied to a folder as they are needed.

Each state of the remote folder gets a local one, of links to files that are kept by version. So
files of two uploads are never mixed, and one that has not changed is not fetched again.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from headrace.core.errors import LaunchError

log = logging.getLogger(__name__)

_ADDRESS = re.compile(r"[a-z][a-z0-9+]+://")
_WITH_PASSWORD = re.compile(r"\w+://[^/@:]*:[^/]*@")
# What libraries look for in a model's folder by themselves. Weights are fetched by name.
_SETTINGS = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")


def is_remote(path: str) -> bool:
    return bool(_ADDRESS.match(path))


def local_folder(path: str, download_dir: str | None) -> str:
    """For libraries: where a model's settings and tokenizer are. A Hub name stays as it is."""
    if is_remote(path):
        return str(Mirror(path, download_dir).with_settings().folder)
    return os.path.expanduser(path)


class Mirror:
    """`names` are the files there, down to one subfolder."""

    def __init__(self, url: str, download_dir: str | None) -> None:
        if _WITH_PASSWORD.match(url):  # it would show in logs and replies
            raise LaunchError("A model's address must hold no password. Use fsspec's settings.")
        self.url = url = url.rstrip("/")
        with self._explained("open"):
            from fsspec import url_to_fs

            self._source, self._root = url_to_fs(url)
            self._versions = self._list()
        if not self._versions:
            raise LaunchError(f"There are no files at {url}. Check the address.")
        self.names = sorted(self._versions)
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace")
        self._cache = Path(download_dir or default).expanduser().absolute() / "remote-v1"
        self.folder = self._cache / _digest(url, sorted(self._versions.items()))

    def with_settings(self) -> "Mirror":
        for name in self.names:
            # An index would pass for a sign that its weights are those to use.
            if "/" not in name and name.endswith(_SETTINGS) and ".index." not in name:
                self.fetch(name)
        return self

    def fetch(self, name: str) -> Path:
        from filelock import FileLock

        if name not in self._versions:
            raise LaunchError(f"{self.url} lacks {name}.")
        link, kept = self.folder / name, self._cache / "files" / self._versions[name]
        if not link.exists():
            with self._explained(f"fetch {name} from"):
                for folder in (link.parent, kept.parent):
                    folder.mkdir(parents=True, exist_ok=True)
                with FileLock(kept.with_suffix(".lock")):  # every rank asks at once
                    if not kept.exists():
                        self._download(name, kept)
                with suppress(FileExistsError):
                    link.symlink_to(os.path.relpath(kept, link.parent))
        return link

    def _download(self, name: str, target: Path) -> None:
        if not name.endswith(_SETTINGS):
            log.info("Fetching %s from %s", name, self.url)
        part = target.with_suffix(".part")
        try:
            self._source.get_file(f"{self._root}/{name}", str(part))
            if self._list().get(name) != self._versions[name]:
                raise OSError("it changed meanwhile; try again")
            part.replace(target)
        finally:
            part.unlink(missing_ok=True)

    def _list(self) -> dict[str, str]:
        """Each file's version: a hash of its address and all that is said of it, as its ETag."""
        self._source.invalidate_cache()
        versions = {}
        for path, facts in self._source.find(self._root, maxdepth=2, detail=True).items():
            name = path.removeprefix(f"{self._root}/")
            parts = PurePosixPath(name).parts
            if name != path and parts and not {"/", ".."} & set(parts):
                versions[name] = _digest(self.url, name, sorted((k, str(facts[k])) for k in facts))
        return versions

    @contextmanager
    def _explained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except ImportError as error:
            extra = "headrace[s3]" if self.url.startswith("s3") else f"a package ({error})"
            raise LaunchError(f"{self.url} needs {extra}. Install it.") from None
        except Exception as error:  # each store's client has its own
            raise LaunchError(f"Cannot {doing} {self.url}: {error}") from None


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
