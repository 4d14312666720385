"""`afpe-monai pack`: a bundle as release files, without what is private to the run that made it."""

import filecmp
import json
import logging
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from afpe_monai.analysis.cautions import SYNTHETIC_WARNING
from afpe_monai.bundle.folder import METADATA_KEY, Bundle, shipped_bundles
from afpe_monai.bundle.ood import read_detector
from afpe_monai.bundle.settings import settings_with
from afpe_monai.bundle.syntax import is_computed
from afpe_monai.errors import InputError, list_problems
from afpe_monai.files import atomic_path, check_format, read_json, stamp, write_json, write_text
from afpe_monai.workflow.predictor import load_bundle
from afpe_monai.zoo.archive import (
    CHECKSUM_SUFFIX,
    INDEX_NAME,
    check_nothing_is_lost,
    checksum,
    files_in,
    holds,
    write_archive,
    write_folder,
)

CARD_NAME = "README.md"
# The hub refuses a card whose licence it does not know. These are those of its identifiers that data carry.
HUB_LICENCES = {
    *("apache-2.0", "mit", "cc0-1.0", "odbl", "odc-by", "pddl", "cc-by-2.0", "cc-by-3.0", "cc-by-sa-3.0"),
    *(f"cc-by{terms}-4.0" for terms in ("", "-sa", "-nd", "-nc", "-nc-sa", "-nc-nd")),
}


def hub_card(bundle: Bundle) -> bytes:
    header = {**_licence(bundle), "library_name": "monai", "tags": ["medical", "monai"]}
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())  # JSON is also YAML
    card = bundle.root / "docs" / "README.md"
    return f"---\n{lines}---\n\n".encode() + (card.read_bytes() if card.is_file() else b"")


def _licence(bundle: Bundle) -> dict[str, str]:
    """LICENSE covers the configs. Weights follow their training data, whose terms only the user knows."""
    if bundle.weights_licence:
        name = "-".join(re.findall(r"[a-z0-9.]+", bundle.weights_licence.lower())) or "custom"
        return {"license": name} if name in HUB_LICENCES else _other(name, CARD_NAME)
    file = bundle.root / "LICENSE"
    if file.is_file() and file.read_bytes().split()[:4] != b"Apache License Version 2.0,".split():
        return _other("custom", file.name)
    return {"license": "apache-2.0" if file.is_file() and _owes_nothing(bundle) else "unknown"}


def _other(name: str, file: str) -> dict[str, str]:
    return {"license": "other", "license_name": name, "license_link": file}


def _owes_nothing(bundle: Bundle) -> bool:
    """Whether it has no weights, the package's own, or weights that saw only phantoms."""
    if not bundle.weights.is_file() or (bundle.synthetic and "backbone" not in bundle.metadata[METADATA_KEY]):
        return True
    shipped = [each.weights for each in shipped_bundles().values() if not each.weights_licence]
    return any(file.is_file() and filecmp.cmp(file, bundle.weights, shallow=False) for file in shipped)


logger = logging.getLogger(__name__)

# A list of what goes in, so that a file that nobody thought of stays out.
PUBLIC_FILES = (
    "configs/*.json",
    "configs/*.yaml",
    "configs/logging.conf",
    "models/model.pt",
    "models/familiarity.pt",
    "models/model.ts",
    "models/model.onnx",
    "docs/*.md",
    "docs/*.png",
    "docs/*.txt",
    "scripts/*.py",
    "LICENSE",
)
PRIVATE_SETTINGS = dict.fromkeys(settings_with("private")) | {"download": False, "bundle_root": "."}
ABSOLUTE_PATH = re.compile(r"/\w|~/|\\\\|[A-Za-z]:[\\/]|file:")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# MONAI cuts a file's name at the first dot, and an index entry at the first "_v".
NAME = re.compile(r"(?!.*_v)[A-Za-z0-9][A-Za-z0-9_-]*")
VERSION = re.compile(r"[0-9]+\.[0-9]+\.[0-9]+")


def pack(
    bundle: str,
    output: Path,
    name: str | None = None,
    version: str | None = None,
    url: str = "",
    overwrite: bool = False,
) -> None:
    """Write NAME_vVERSION.zip, its checksum, its entry in the index, and a folder for Hugging Face."""
    source = Bundle.find(bundle)
    name, version = name or source.root.name, version or source.metadata["version"]
    if not NAME.fullmatch(name):
        raise InputError(f"MONAI cannot download {name!r}. Give a --name without spaces, dots or '_v'.")
    if not VERSION.fullmatch(version):
        raise InputError(f"The version {version!r} is not three numbers. Give one such as --version 1.0.0.")
    _check_weights(source)
    contents = public_contents(source)
    if version != source.metadata["version"]:
        changelog = {version: source.metadata["description"], **source.metadata.get("changelog", {})}
        contents["configs/metadata.json"] = _dump(
            source.metadata | {"version": version, "changelog": changelog}
        )

    release = f"{name}_v{version}"
    archive, file = write_archive(name, contents), output / f"{release}.zip"
    index = _read_index(output / INDEX_NAME)
    if file.is_file() and file.read_bytes() != archive and not overwrite:
        raise InputError(f"{file} exists with other contents. Give a new --version, or add --overwrite.")
    _unpack_for_hub(output / "huggingface" / release, contents, hub_card(source), overwrite)
    with atomic_path(file) as scratch:
        scratch.write_bytes(archive)
    digest = checksum(archive)
    write_text(output / (file.name + CHECKSUM_SUFFIX), f"{digest}  {file.name}\n")
    address = f"{url.rstrip('/')}/{file.name}" if url else file.name
    index[release] = {**stamp("index"), "source": address, "sha256": digest}
    write_json(output / INDEX_NAME, dict(sorted(index.items())))

    if left_out := [path for path in files_in(source.root) if path not in contents and path != ".lock"]:
        logger.info("%s", list_problems("Left out:", left_out))
    logger.info("Wrote %s, with the SHA-256 %s.", file, digest)


def _unpack_for_hub(folder: Path, contents: dict[str, bytes], card: bytes, overwrite: bool) -> None:
    with_card = contents | {CARD_NAME: card}
    is_current, old = holds(folder, contents), folder / CARD_NAME
    if is_current and old.is_file():
        return
    if folder.exists() and not overwrite and not is_current:
        raise InputError(f"{folder} has been changed. Give a new --version, or add --overwrite.")
    # Users make a repository of this folder, and may write its card themselves.
    is_ours = old.is_file() and old.read_bytes() == hub_card(Bundle(folder))
    check_nothing_is_lost(folder, with_card if is_ours else contents)
    write_folder(folder, with_card)


def public_contents(bundle: Bundle) -> dict[str, bytes]:
    """The bundle's public files, with no path of this computer in their settings."""
    stale = None if read_detector(bundle) else bundle.ood_file
    return {
        name: _public_config(path, bundle) if name.startswith("configs/") else path.read_bytes()
        for name, path in files_in(bundle.root).items()
        if "/." not in name and path != stale and any(fnmatchcase(name, pattern) for pattern in PUBLIC_FILES)
    }


def _public_config(path: Path, bundle: Bundle) -> bytes:
    if path.suffix == ".conf":
        return path.read_bytes()
    config = read_json(path) if path.suffix == ".json" else ConfigParser.load_config_file(path)
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a config. Move it out of configs/.")
    public = {key: _public_value(key, value, bundle) for key, value in config.items()}
    for key, text in _texts(public):
        if ABSOLUTE_PATH.match(text):
            raise InputError(
                f"{path} holds the path {text} in {key}. Build it from @bundle_root, or drop it."
            )
    return path.read_bytes() if public == config else _dump(public)  # JSON is also YAML


def _public_value(key: str, value: Any, bundle: Bundle) -> Any:
    if key == "output_dir" and ABSOLUTE_PATH.match(str(value)):
        return f"runs/{bundle.name}"
    if is_computed(value) or (key == "finetune_from" and value in shipped_bundles()):
        return value
    if key == "backbone" and HUB_NAME.fullmatch(str(value)) and not Path(value).exists():
        return value
    return PRIVATE_SETTINGS.get(key, value)


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a config, with its id."""
    if isinstance(value, str):
        yield key.lstrip("#"), value
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{key}#{part}")


def _check_weights(bundle: Bundle) -> None:
    if not bundle.weights.is_file():
        logger.warning("%s has no weights, so it can only be trained.", bundle.root.name)
        return
    load_bundle(bundle.root)
    if bundle.synthetic:
        logger.warning(SYNTHETIC_WARNING)


def _read_index(path: Path) -> dict[str, Any]:
    index = read_json(path) if path.exists() else {}
    if not isinstance(index, dict):
        raise InputError(f"{path} is not an index of bundles. Choose another --output.")
    return {release: check_format("index", entry, path) for release, entry in index.items()}


def _dump(config: Any) -> bytes:
    return (json.dumps(config, indent=2) + "\n").encode()
