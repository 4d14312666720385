"""`afpe-monai get`: put a shipped or a packed bundle into a folder."""

import json
import logging
import re
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import urlopen

from afpe_monai.bundle.folder import Bundle, shipped_bundles
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.zoo.archive import (
    CHECKSUM_SUFFIX,
    INDEX_NAME,
    check_nothing_is_lost,
    check_size,
    checksum,
    files_in,
    holds,
    read_archive,
    write_folder,
)
from afpe_monai.zoo.pack import public_contents

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**20
SHA256 = re.compile(r"[0-9a-fA-F]{64}")


def get(source: str, folder: Path, sha256: str | None = None, overwrite: bool = False) -> None:
    """Write the bundle to `folder/NAME`, where `monai.bundle.load` looks for it. None of it is run."""
    if sha256 is not None and not SHA256.fullmatch(sha256):
        raise InputError(f"--sha256 must be 64 hexadecimal digits; got {sha256!r}.")
    if source in shipped_bundles():
        if sha256 is not None:
            raise InputError(f"{source} comes with the package, so it has no zip file. Leave out --sha256.")
        name, contents = source, public_contents(shipped_bundles()[source])
    else:
        name, contents = read_archive(_verified_download(source, sha256), source)
    target = folder / name
    if holds(target, contents):
        logger.info("%s is up to date.", target)
        return
    if files_in(target):
        _check_replaceable(target, overwrite)
        check_nothing_is_lost(target, contents)
    write_folder(target, contents)
    logger.info("Wrote the bundle %s.", target)


def _check_replaceable(target: Path, overwrite: bool) -> None:
    installed = Bundle(target.resolve())
    if not installed.config("metadata").is_file() or installed in shipped_bundles().values():
        raise InputError(f"{target} exists and is not a downloaded bundle. Choose another folder.")
    if not overwrite:
        version = installed.metadata["version"]
        raise InputError(
            f"{target} holds another bundle, of version {version}. To replace it, add --overwrite."
        )


def _verified_download(source: str, sha256: str | None) -> bytes:
    url = _as_url(source)
    archive = _fetch(url)
    if archive is None:
        raise InputError(f"{source} does not exist, or is not public. Check the address.")
    expected, actual = sha256 or _published_checksum(url), checksum(archive)
    if expected is None:
        raise InputError(
            f"Found no checksum beside {source}. Its SHA-256 is {actual}; if the publisher confirms that, "
            "give it as --sha256."
        )
    if actual != expected.lower():
        raise InputError(f"{source} has the SHA-256 {actual}, not {expected}. It is damaged, or was changed.")
    return archive


def _as_url(source: str) -> str:
    if re.match(r"(https?|file)://", source):
        return source
    if (file := Path(source).expanduser()).is_file():
        return file.absolute().as_uri()
    if re.fullmatch(r"\w+", source) and not file.exists():
        raise unknown_name("bundle", source, shipped_bundles())
    raise InputError(f"{source} is not a file. Give a zip file, its http(s) address, or a shipped name.")


def _published_checksum(url: str) -> str | None:
    """The hash in the side file, or else in the index, of the folder that `url` lies in."""
    file = urlsplit(url).path.rpartition("/")[2]
    side_file = (_fetch(urljoin(url, f"./{file}{CHECKSUM_SUFFIX}")) or b"").decode(errors="replace")
    if match := SHA256.match(side_file):
        return match[0]
    index = _fetch(urljoin(url, INDEX_NAME)) or b"{}"
    with suppress(ValueError, KeyError, TypeError):
        return str(json.loads(index)[unquote(file).removesuffix(".zip")]["sha256"])
    return None


def _fetch(url: str) -> bytes | None:
    """What is at `url`, or `None` if nothing is."""
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            check_size(int(response.headers.get("Content-Length", 0)), 1, url)
            content = bytearray()
            while chunk := response.read(CHUNK_BYTES):
                content += chunk
                check_size(len(content), 1, url)
            return bytes(content)
    except InputError:
        raise
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, FileNotFoundError) or (
            isinstance(error, HTTPError) and error.code in (403, 404)
        ):
            return None
        raise InputError(f"Cannot fetch {url}: {reason}. Check the address, or try again.") from error
