"""Bundles as zip files and as folders, each written so that a reader never sees half of one."""

import hashlib
import re
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from afpe_monai.errors import InputError, list_problems
from afpe_monai.files import writing

INDEX_NAME = "model_info.json"
CHECKSUM_SUFFIX = ".sha256"
MAX_BYTES = 2**30
MAX_FILES = 1000


def checksum(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()


def check_size(size: int, files: int, source: str) -> None:
    if size > MAX_BYTES or files > MAX_FILES:
        raise InputError(f"{source} is past the limit for a bundle: {MAX_BYTES:,} bytes, {MAX_FILES} files.")


def write_archive(name: str, contents: Mapping[str, bytes]) -> bytes:
    """The same contents give the same bytes: nothing records a time, a user or a system."""
    check_size(sum(map(len, contents.values())), len(contents), name)
    stream = BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for path in sorted(contents):
            member = zipfile.ZipInfo(f"{name}/{path}")
            member.create_system = 3  # Unix, which gives the mode its meaning
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            # Not compressed: weights barely shrink, and builds of zlib differ in their output.
            archive.writestr(member, contents[path])
    return stream.getvalue()


def read_archive(content: bytes, source: str) -> tuple[str, dict[str, bytes]]:
    """The name of the top folder, and each file under it by its relative path."""
    try:
        with zipfile.ZipFile(BytesIO(content)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            check_size(sum(member.file_size for member in members), len(members), source)
            for member in members:
                _check_member(member, source)
            tops = {"".join(member.filename.partition("/")[:2]) for member in members}
            if len(tops) != 1 or f"{min(tops)}configs/metadata.json" not in archive.namelist():
                raise InputError(f"{source} is not one folder with a bundle. Make it with `afpe-monai pack`.")
            # Reading no more than the stated size keeps a member that lies about it from filling the memory.
            return tops.pop().removesuffix("/"), {
                member.filename.partition("/")[2]: archive.open(member).read(member.file_size + 1)
                for member in members
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise InputError(f"{source} is not a readable zip file. Fetch or pack it again.") from error


def _check_member(member: zipfile.ZipInfo, source: str) -> None:
    parts = member.filename.split("/")
    if stat.S_ISLNK(member.external_attr >> 16) or any(re.search(r"^\.*$|[\\:]", part) for part in parts):
        raise InputError(f"{source} is refused: {member.filename!r} could lead outside the target folder.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{source} uses an unusual compression. Make it with `afpe-monai pack`.")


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
