"""Writing a folder so that a reader never sees half of one."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from afpe_monai.errors import InputError, list_problems
from afpe_monai.files import writing


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty scratch folder, which replaces `folder` once the block has succeeded."""
    target = folder.resolve()
    with writing(folder):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield new
            try:
                if target.is_dir():
                    target.rename(old)
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Make `folder` hold exactly `contents`, whose keys are relative paths."""
    with atomic_folder(folder) as scratch:
        for name, content in contents.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)


def holds(folder: Path, contents: Mapping[str, bytes]) -> bool:
    present = files_in(folder)
    return all(name in present and present[name].read_bytes() == data for name, data in contents.items())


def check_nothing_is_lost(folder: Path, contents: Mapping[str, bytes]) -> None:
    if others := [name for name in files_in(folder) if name not in contents]:
        heading = f"Replacing {folder} would delete these. Move them away first:"
        raise InputError(list_problems(heading, others))


def files_in(folder: Path) -> dict[str, Path]:
    """Each file under `folder` by its relative path, in order, without Python's caches."""
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: found[name] for name in sorted(found) if "__pycache__" not in name.split("/")}
