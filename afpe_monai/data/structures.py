"""Which structures a data set's label maps hold, and which value stands for which."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from afpe_monai.data.identity import scan_digest
from afpe_monai.data.readers import read_mask
from afpe_monai.data.readers.notes import name_a_few
from afpe_monai.data.readers.planes import is_picture, read_label_picture
from afpe_monai.data.scan import Scan
from afpe_monai.errors import InputError
from afpe_monai.files import cache_root, read_json, write_json
from afpe_monai.tables import name_key
from afpe_monai.tasks.segmentation import BACKGROUND, MAX_STRUCTURES, UNLABELLED, Segmentation
from afpe_monai.version import __version__

logger = logging.getLogger(__name__)


class Contents(NamedTuple):
    """Of one label map: how many voxels have each value but 0, and the names that the file gives."""

    counts: dict[int, int]
    names: dict[int, str]
    is_picture: bool


def survey(path: Path | Scan) -> Contents:
    """Each file is read once, and its contents are kept in the cache."""
    if isinstance(path, Scan):
        return _read_contents(path)
    name = hashlib.sha256(f"{__version__} {scan_digest(path)}".encode()).hexdigest()[:32]
    if not (known := cache_root() / "label_maps" / name[:2] / f"{name}.json").is_file():
        counts, names, flat = _read_contents(path)
        write_json(known, [list(counts.items()), list(names.items()), flat])
    counted, named, flat = read_json(known)
    return Contents(dict(counted), dict(named), flat)


def _read_contents(path: Path | Scan) -> Contents:
    if isinstance(path, Scan):
        labels, names, flat = path.voxels, path.meta.get("label_names", {}), path.kind != "volume"
        if len(labels) > 1 or (labels.dtype.kind == "f" and (labels % 1 != 0).any()):
            raise InputError(f"{path} is no label map. Give each voxel one whole number.")
    elif flat := is_picture(path):
        labels, names = read_label_picture(path), {}
    else:
        mask = read_mask(path)
        if len(mask) > 1:
            raise InputError(f"{path}: its segments overlap. Give each voxel one label.")
        labels, names = mask.as_tensor().numpy(), mask.meta["label_names"]
    values, counts = np.unique(labels[labels != 0], return_counts=True)
    if len(values) > MAX_STRUCTURES:
        raise InputError(f"{path} looks like an image, not a label map: it holds {len(values)} values.")
    return Contents(dict(zip(map(int, values), counts.tolist(), strict=True)), names, flat)


def read_structures(stated: Any) -> dict[int, str]:
    """Names by value, from {"1": "liver"}, {"liver": 1}, or a list of names from value 1."""
    pairs = enumerate(stated, start=1) if isinstance(stated, list | tuple) else (stated or {}).items()
    structures: dict[int, str] = {}
    for first, second in pairs:
        value, name = (first, second) if _is_whole(first) else (second, first)
        if not _is_whole(value):
            raise InputError(f"The structure {name!r} needs one whole number as its value; got {value!r}.")
        if int(value) in structures or name_key(str(name)) in map(name_key, structures.values()):
            raise InputError(
                f"Two structures share the name {name!r} or the value {value}. Give each its own."
            )
        if int(value) != 0:
            structures[int(value)] = str(name).strip()
    if BACKGROUND in map(name_key, structures.values()):
        raise InputError("The background must have the value 0. In a list of names, start with value 1.")
    return dict(sorted(structures.items()))


def find_structures(files: Sequence[Contents], unlabelled: int | None) -> dict[int, str]:
    """Every structure that occurs. One that its files name may have another value in each of them."""
    unnamed = {value for file in files for value in file.counts.keys() - file.names.keys()}
    structures = {value: str(value) for value in unnamed - {unlabelled}}
    seen = set()
    named = Counter(
        (value, file.names[value]) for file in files for value in file.counts.keys() & file.names.keys()
    )
    for value, name in sorted(named, key=lambda pair: (-named[pair], pair)):
        if value != unlabelled and name_key(name) not in seen:
            seen.add(name_key(name))
            is_free = structures.get(value, str(value)) == str(value)
            structures[value if is_free else max(*structures, unlabelled or 0) + 1] = name
    return dict(sorted(structures.items()))


def place_values(task: Segmentation, names: Mapping[int, str]) -> dict[int, int]:
    """From a file's values to the task's channels: by the file's `names` where they fit, else by value."""
    places = {name_key(name): place for place, name in enumerate(task.outputs, start=1)}
    by_name = {value: places[name_key(name)] for value, name in names.items() if name_key(name) in places}
    by_value = {
        value: place
        for place, value in enumerate(task.values, start=1)
        # A file that calls one structure by our name does not mean another of ours by a name of its own.
        if place not in by_name.values() and not (by_name and value in names)
    }
    return by_value | by_name | ({} if task.unlabelled is None else {task.unlabelled: UNLABELLED})


def count_voxels(task: Segmentation, contents: Contents) -> tuple[float, ...]:
    places, sizes = place_values(task, contents.names), np.zeros(UNLABELLED + 1)
    for value, count in contents.counts.items():
        sizes[places.get(value, 0)] += count
    return tuple(sizes[1 : len(task.channels)].tolist())


def warn_of_other_labels(task: Segmentation, files: Sequence[Contents]) -> None:
    others = {
        file.names.get(value, str(value))
        for file in files
        for value in file.counts.keys() - place_values(task, file.names).keys()
    }
    if others:
        logger.warning(
            "These labels are not among the structures, and count as background: %s.",
            name_a_few(sorted(others)),
        )


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | str) and str(value).removeprefix("-").isdecimal()
