"""From what a user names to the files of one GGUF model."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from headrace.core.errors import LaunchError
from headrace.core.hub import download, hub_errors
from headrace.core.mirror import Mirror, is_remote
from headrace.gguf.header import MAGIC, Header, read_header

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+)|/(.+\.gguf))")


def open_gguf(
    model_path: str, revision: str | None = None, download_dir: str | None = None
) -> Header | None:
    """Downloads the files if need be. None if the name is not that of a GGUF model."""
    if is_remote(model_path):
        if not model_path.endswith(".gguf"):
            return None
        folder, _, first = model_path.rpartition("/")
        return read_header(list(map(Mirror(folder, download_dir).fetch, _parts(first))))
    paths = _local(model_path)
    if paths is None and (found := _ON_HUB.fullmatch(model_path)):
        hub_name, tag, file = found.groups()
        if file and Path(hub_name).is_dir():
            raise LaunchError(f"There is no file {model_path!r}.")
        first = file or _choose(_offered(hub_name, revision, download_dir), tag, hub_name)
        paths = [download(hub_name, name, revision, download_dir) for name in _parts(first)]
    if (
        paths is None
        and model_path.endswith(".gguf")
        and not Path(model_path).expanduser().exists()
    ):
        raise LaunchError(f"There is no file {model_path!r}.")
    return None if paths is None else read_header(paths)


def _local(model_path: str) -> list[Path] | None:
    path, tag = Path(model_path).expanduser(), None
    if path.is_file():
        if path.suffix != ".gguf" and not _has_magic(path):
            return None
        return [path.with_name(name) for name in _parts(path.name)]
    if not path.exists() and ":" in path.name:
        name, _, tag = path.name.rpartition(":")
        path = path.parent / name
    if not path.is_dir() or (tag is None and (path / "config.json").exists()):
        return None
    names = _files_in(path)
    if not names and tag is None:
        return None
    return [path / name for name in _parts(_choose(names, tag, str(path)))]


def _has_magic(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def _files_in(folder: Path) -> list[str]:
    found = *folder.glob("*.gguf"), *folder.glob("*/*.gguf")
    return [str(path.relative_to(folder)) for path in found]


def _offered(hub_name: str, revision: str | None, download_dir: str | None) -> list[str]:
    import huggingface_hub as hub

    try:
        with hub_errors(hub_name, "the list of files"):
            return hub.list_repo_files(hub_name, revision=revision)
    except LaunchError:
        with suppress(OSError, ValueError):  # a model that was served before needs no network
            cached = hub.snapshot_download(
                hub_name,
                revision=revision,
                cache_dir=download_dir,
                local_files_only=True,
                allow_patterns=[],
            )
            return _files_in(Path(cached))
        raise


def _choose(names: Iterable[str], tag: str | None, place: str) -> str:
    """The first part of the one model whose name ends in `tag`, or else has it as a word."""
    files = (name for name in names if name.endswith(".gguf") and "mmproj" not in name.lower())
    models = matches = sorted({_parts(name)[0] for name in files})
    if tag is not None:
        word = rf"(?i)(^|[-._/]){re.escape(tag)}"
        last = [x for x in models if re.search(rf"{word}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", x)]
        matches = last or [name for name in models if re.search(rf"{word}[-./]", name)]
    if len(matches) == 1:
        return matches[0]
    if not models:
        raise LaunchError(f"{place} has no GGUF files.")
    raise LaunchError(
        f"{place} has {len(matches) or 'no'} GGUF models{f' of type {tag}' if tag else ''}. "
        f"Name one of these as {place}/FILE: {', '.join(matches or models)}."
    )


def _parts(name: str) -> list[str]:
    if not (found := _PART.fullmatch(name)) or not int(found[3]):
        return [name]
    return [f"{found[1]}-{part + 1:05}-of-{found[3]}.gguf" for part in range(int(found[3]))]
