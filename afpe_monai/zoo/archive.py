"""The zip file in which a bundle travels: one top folder, named after the bundle."""

import hashlib
import re
import stat
import zipfile
import zlib
from collections.abc import Mapping
from io import BytesIO

from afpe_monai.errors import InputError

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
