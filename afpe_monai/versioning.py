"""The version of each stored format."""

from pathlib import Path
from typing import Any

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
}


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
