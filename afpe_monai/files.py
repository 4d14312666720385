"""Stored files: writing them so that a reader never sees half of one, and their format versions."""

import hashlib
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from afpe_monai.errors import InputError

FORMAT_VERSIONS = {
    "checkpoint": 1,
    "comparison": 1,
    "crossval": 1,
    "embeddings": 1,
    "familiarity": 1,
    "fingerprint": 1,
    "history": 1,
    "index": 1,
    "metadata": 1,
    "metrics": 1,
    "result": 1,
    "search": 1,
    "study": 1,
    "worst_slices": 1,
}


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces `path` once the block has succeeded."""
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        with writing(path):
            if is_private := path.is_relative_to(_cache_path()):
                _make_private(path.parent)
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            if is_private:
                scratch.chmod(0o600)
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Word a full disk, or any other refusal by the system, for the user."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def claim(folder: Path, what: str) -> Iterator[None]:
    """Make `folder`, and keep any other `what` out of it. The lock ends with the process, however it ends."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(folder / ".lock", blocking=False).acquire()
        except Timeout as error:
            raise InputError(f"Another {what} is writing to {folder}. Choose another folder.") from error
    with lock:
        yield


def check_replaceable(output: Path, is_own: Callable[[Path], bool], option: str = "--output") -> None:
    """Let a command replace an earlier result of its own, but no other file."""
    if output.is_dir():
        raise InputError(f"{option} {output} is a folder. Name a file.")
    if output.is_file() and output.stat().st_size and not is_own(output):
        raise InputError(f"{output} exists and holds something else. Choose another {option}.")


def remove_scratch_files(folder: Path) -> None:
    """Remove what `atomic_path` left in `folder` when its process was killed."""
    for scratch in folder.glob(f".{'?' * 12}.partial*"):
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(*parts: object) -> str:
    """A hash of values that `repr` spells out in full. Stored splits hold such hashes, so keep the recipe."""
    return hashlib.sha256(repr(list(parts)).encode(errors="replace")).hexdigest()[:32]


def cache_file(folder: Path, name: str) -> Path:
    """Where a cache keeps the entry `name`. Subfolders by its first letters keep each listing short."""
    return folder / name[:2] / name


def cache_root() -> Path:
    """The folder for everything that can be computed again. It holds scans, so only its owner may enter."""
    root = _cache_path()
    with suppress(OSError):  # Writing reports it. Below another's folder, ours are private still.
        _make_private(root)
        if (mode := root.stat().st_mode) & 0o077 and not mode & stat.S_ISVTX:  # not one like /tmp
            root.chmod(0o700)
    return root


def _make_private(folder: Path) -> None:
    """Make `folder`, and those above it within the cache, for their owner alone."""
    if folder != _cache_path():
        _make_private(folder.parent)
    folder.mkdir(0o700, parents=True, exist_ok=True)


def _cache_path() -> Path:
    if folder := os.environ.get("AFPE_MONAI_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "afpe_monai"


def stamp(name: str) -> dict[str, int]:
    """What a file of that format starts with."""
    return {"format_version": FORMAT_VERSIONS[name]}


def check_format(name: str, content: Any, path: Path) -> dict[str, Any]:
    version = content.get("format_version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} states no format version, so afpe-monai did not write it.")
    if version > (newest := FORMAT_VERSIONS[name]):
        raise InputError(f"{path} has format version {version}; this afpe-monai reads {newest}. Upgrade it.")
    return content
