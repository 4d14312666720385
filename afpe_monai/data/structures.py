"""Which structures a data set's label maps hold, and which value stands for which."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from tqdm import tqdm

from afpe_monai.data.identity import scan_digest
from afpe_monai.data.readers import read_mask
from afpe_monai.data.readers.formats import mask_files, split_suffix
from afpe_monai.data.readers.guards import name_a_few
from afpe_monai.data.readers.tensors import is_2d_image, read_label_image
from afpe_monai.data.scan import Scan
from afpe_monai.data.scan_types import MASK
from afpe_monai.data.sources.splits import Listed
from afpe_monai.errors import InputError, Problems, caveat, unknown_name
from afpe_monai.files import cache_file, cache_root, digest_of, read_json, write_json
from afpe_monai.tables import name_key
from afpe_monai.tasks import Task
from afpe_monai.tasks.segmentation import BACKGROUND, MAX_STRUCTURES, UNLABELLED, Segmentation
from afpe_monai.version import __version__

logger = logging.getLogger(__name__)

_WHITE = (255, 65535)  # What image editors save a binary mask's foreground as.
_FEWEST_BLENDS = 3
_MANY_FILES = 10

Structures = dict[str, tuple[int, ...]]  # Each structure's values, by its name.


class Contents(NamedTuple):
    """Of one label map: how many voxels have each value but 0, and the names that it gives.

    The values of a folder of masks only number its files, and mean nothing.
    """

    source: str
    counts: dict[int, int]
    names: dict[int, str]
    is_2d: bool
    is_folder: bool = False

    def classes(self, task: Segmentation) -> dict[int, int]:
        return (_by_name if self.is_folder else classes_of_values)(task, self.names)

    def name(self, value: int) -> str:
        return self.names.get(value, str(value))


def measure_structures(
    listed: Listed,
    source: Path,
    task: Task | str | None,
    structures: Any,
    labels: Any,
    unlabelled: int | None,
    pixel_size: float | str | None,
) -> tuple[Segmentation, Listed]:
    """The task, and the cases with the count of voxels of each structure as their targets.

    Args:
        source: What lists the cases, for messages.
        labels: The structures that a dataset.json names. The other arguments are `load_cohort`'s.
    """
    files, problems = [], Problems()
    for _, case in tqdm(listed, "Finding the labels", leave=False, delay=2, disable=None):
        with problems.collect():
            files.append(survey(case.segmentation or Path()))
    problems.raise_if_any(source)
    if len(kinds := {file.is_2d: file.source for file in files}) > 1:
        raise InputError(f"{source} mixes volumes with 2D images, such as {kinds[True]}. List one kind.")

    named = read_structures(structures or labels)
    if unlabelled is None:  # nnU-Net's name for it
        unlabelled = next((values[0] for name, values in named.items() if name_key(name) == "ignore"), None)
    named = {name: values for name, values in named.items() if unlabelled not in values}
    if isinstance(task, Segmentation):
        task = _on_other_values(task, named, unlabelled, stated=bool(structures))
    else:
        unit = "ml" if not files[0].is_2d else "mm2" if isinstance(pixel_size, int | float) else "px"
        task = _with_values(
            Segmentation((), (), unlabelled, unit), named or find_structures(files, unlabelled)
        )
    _check_values(task, files, were_found=not named)
    return task, [
        (split, replace(case, target=_count_voxels(task, file)))
        for (split, case), file in zip(listed, files, strict=True)
    ]


def read_label_map(source: Path | Scan, task: Segmentation) -> MetaTensor:
    """What `read_mask` gives, also for a `Scan` and for a folder with one mask for each structure.

    A folder's masks are named by their files. Only those of `task` are read, and they get its values.
    """
    if not (files := mask_files(source)):
        return MASK.load(source)
    names = dict(enumerate(split_suffix(file.name)[0] for file in files))
    wanted = {files[number]: task.values[index - 1] for number, index in _by_name(task, names).items()}
    first = read_mask(next(iter(wanted), files[0]))
    labels = np.zeros(first.shape, np.min_scalar_type(max(task.values)))
    for number, (file, value) in enumerate(wanted.items()):
        mask = read_mask(file) if number else first
        if mask.shape != first.shape or not torch.allclose(mask.affine, first.affine, atol=1e-3):
            raise InputError(f"{file} lies on another grid than the masks beside it. Save all on the scan's.")
        if labels[inside := mask.as_tensor().numpy() != 0].any():
            other = task.outputs[task.values.index(labels[inside].max())]
            raise InputError(f"{file} overlaps {other}. Name --structures that do not overlap.")
        labels[inside] = value
    label_names = dict(zip(task.values, task.outputs, strict=True))
    meta = first.meta | {"label_names": label_names, "filename_or_obj": str(source)}
    return MetaTensor(labels if labels.dtype == np.uint8 else labels.astype(np.int32), meta=meta)


def survey(source: Path | Scan) -> Contents:
    """What a label map holds. Each file is read once, and its contents are kept in the cache."""
    if isinstance(source, Scan):
        return _read_contents(source)
    if files := mask_files(source):
        masks = dict(enumerate(map(survey, files), start=1))
        if several := [mask.source for mask in masks.values() if len(mask.counts) > 1]:
            raise InputError(f"{several[0]} holds several values. In a folder, each file is one structure.")
        counts = {number: sum(mask.counts.values()) for number, mask in masks.items() if mask.counts}
        names = {number: split_suffix(file.name)[0] for number, file in enumerate(files, start=1)}
        return Contents(str(source), counts, names, is_2d=False, is_folder=True)
    known = cache_file(cache_root() / "label_maps", f"{digest_of(__version__, scan_digest(source))}.json")
    if not known.is_file():
        contents = _read_contents(source)
        write_json(known, [list(contents.counts.items()), list(contents.names.items()), contents.is_2d])
    counted, named, is_2d = read_json(known)
    return Contents(str(source), dict(counted), dict(named), is_2d)


def _read_contents(source: Path | Scan) -> Contents:
    if isinstance(source, Scan):
        labels, names, is_2d = source.voxels, source.meta.get("label_names", {}), source.kind != "volume"
        if labels.dtype.kind == "f" and (labels % 1 != 0).any():
            raise InputError(f"{source} is no label map. Give each voxel one whole number.")
    elif is_2d := bool(is_2d_image(source)):
        labels, names = read_label_image(source)[None], {}
    else:
        mask = read_mask(source)
        labels, names = mask.as_tensor().numpy(), mask.meta["label_names"]
    if len(labels) > 1:
        raise InputError(f"{source}: its segments overlap. Give each voxel one label.")
    values, counts = np.unique(labels[labels != 0], return_counts=True)
    if not names and len(values) > _FEWEST_BLENDS and _is_interpolated(labels[0]):
        raise InputError(
            f"{source} has {len(values)} values, most of them only along edges, as after resizing with "
            "interpolation. Resize the original with nearest neighbours, or threshold it."
        )
    if len(values) > MAX_STRUCTURES:
        raise InputError(f"{source} looks like an image, not a label map: it holds {len(values)} values.")
    return Contents(str(source), dict(zip(map(int, values), counts.tolist(), strict=True)), names, is_2d)


def _is_interpolated(labels: np.ndarray) -> bool:
    """Whether, in the fullest slice, most values occur only between a lower and a higher neighbour."""
    plane = labels if labels.ndim == 2 else labels[..., np.count_nonzero(labels, axis=(0, 1)).argmax()]
    plane = plane.astype(np.int64)
    between = (ndimage.minimum_filter(plane, 3) < plane) & (plane < ndimage.maximum_filter(plane, 3))
    values = np.unique(plane[plane != 0])
    blends = len(np.setdiff1d(values, plane[~between]))
    # Thin layers, as of a retina, also lie between their neighbours, but have small numbers.
    return blends >= _FEWEST_BLENDS and blends > len(values) / 2 and values.max() >= 100


def read_structures(stated: Any) -> Structures:
    """From {"1": "liver"}, {"liver": 1}, {"liver": [1, 255]}, or a list of names from value 1."""
    stated = [stated] if isinstance(stated, str) else stated or {}
    structures: Structures = {}
    spellings: dict[str, str] = {}
    for first, second in enumerate(stated, start=1) if isinstance(stated, list | tuple) else stated.items():
        given, name = (first, second) if _is_whole(first) and isinstance(second, str) else (second, first)
        values = given if isinstance(given, list | tuple) else [given]
        if not values or not all(map(_is_whole, values)):
            raise InputError(f"The structure {name!r} needs whole numbers as its values; got {given!r}.")
        name = spellings.setdefault(name_key(str(name)), str(name).strip())
        for value in filter(None, map(int, values)):
            if any(value in taken for taken in structures.values()):
                raise InputError(f"Two structures share the value {value}. They may not overlap.")
            structures[name] = (*structures.get(name, ()), value)
    if BACKGROUND in map(name_key, structures):
        raise InputError("The background must have the value 0. In a list of names, start with value 1.")
    return dict(sorted(structures.items(), key=lambda pair: pair[1]))


def find_structures(files: Sequence[Contents], unlabelled: int | None) -> Structures:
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
    return {name: (value,) for value, name in sorted(structures.items())}


def classes_of_values(task: Segmentation, names: Mapping[int, str]) -> dict[int, int]:
    """From a file's values to class indices: by the file's `names` where they fit, else by value."""
    by_name = _by_name(task, names)
    indices = {value: index for index, value in enumerate(task.values, start=1)}
    by_value = {
        value: index
        for value, index in (indices | {alias: indices[same] for alias, same in task.aliases}).items()
        # A file that calls one structure by our name does not mean another of ours by a name of its own.
        if index not in by_name.values() and not (by_name and value in names)
    }
    return by_value | by_name | ({} if task.unlabelled is None else {task.unlabelled: UNLABELLED})


def _by_name(task: Segmentation, names: Mapping[int, str]) -> dict[int, int]:
    indices = {name_key(name): index for index, name in enumerate(task.outputs, start=1)}
    return {value: indices[name_key(name)] for value, name in names.items() if name_key(name) in indices}


def _with_values(task: Segmentation, structures: Structures) -> Segmentation:
    if not 0 < len(structures) <= MAX_STRUCTURES:
        raise InputError(
            f"The label maps hold {len(structures)} structures, where 1 to {MAX_STRUCTURES} are needed."
        )
    if (least := min(map(min, structures.values()))) < 0:
        raise InputError(f"A label is {least}. If it means not labelled, give it as --unlabelled.")
    return replace(
        task,
        outputs=tuple(structures),
        values=tuple(values[0] for values in structures.values()),
        aliases=tuple((alias, first) for first, *others in structures.values() for alias in others),
    )


def _on_other_values(
    task: Segmentation, named: Structures, unlabelled: int | None, *, stated: bool
) -> Segmentation:
    """A trained task, with the values that these label maps have for its structures."""
    outputs = {name_key(name): name for name in task.outputs}
    if stated and (unknown := [name for name in named if name_key(name) not in outputs]):
        raise unknown_name("structure", unknown[0], task.outputs)
    given = {outputs[name_key(name)]: values for name, values in named.items() if name_key(name) in outputs}
    taken = {value for values in given.values() for value in values}
    unlabelled = task.unlabelled if unlabelled is None and task.unlabelled not in taken else unlabelled
    taken |= set() if unlabelled is None else {unlabelled}
    spare = count(max(*taken, *task.values, UNLABELLED) + 1)  # for a structure whose value is taken
    structures = {}
    for name, value in zip(task.outputs, task.values, strict=True):
        own = [value, *(alias for alias, same in task.aliases if same == value)]
        structures[name] = given.get(name) or tuple(v for v in own if v not in taken) or (next(spare),)
    return _with_values(replace(task, unlabelled=unlabelled), structures)


def _count_voxels(task: Segmentation, contents: Contents) -> tuple[float, ...]:
    classes, sizes = contents.classes(task), np.zeros(UNLABELLED + 1)
    for value, voxels in contents.counts.items():
        sizes[classes.get(value, 0)] += voxels
    return tuple(sizes[1 : len(task.channels)].tolist())


def _check_values(task: Segmentation, files: Sequence[Contents], *, were_found: bool) -> None:
    """Refuse values that cannot mean what the task takes them to, and name a file for each stray one."""
    sources: dict[str, list[str]] = {}
    meanings: dict[str, int] = {}
    for file in files:
        classes = file.classes(task)
        for value in file.counts:
            if classes.get(value) != UNLABELLED:
                sources.setdefault(file.name(value), []).append(file.source)
                meanings[file.name(value)] = classes.get(value, 0)
    white = next((str(value) for value in _WHITE if str(value) in meanings), None)
    others = [name for name in meanings if white and name.isdecimal() and meanings[name] != meanings[white]]
    in_doubt = len(meanings) == 2 and (were_found or 0 in meanings.values())
    if in_doubt and white and others and set(sources[white]).isdisjoint(sources[others[0]]):
        raise InputError(
            f"{sources[others[0]][0]} has only the value {others[0]}, and {sources[white][0]} only {white}. "
            f"""If both mean one structure, give --structures "{{'NAME': [{others[0]}, {white}]}}"."""
        )
    if meanings and not any(meanings.values()):
        first = next(iter(sources.values()))[0]
        raise InputError(
            f"The label maps hold {name_a_few(list(meanings))}, as {first} does, and none of the structures' "
            f"""values. State theirs, such as --structures "{{{task.outputs[0]!r}: VALUE}}"."""
        )
    if stray := sorted(name for name, index in meanings.items() if not index):
        caveat(
            f"These labels are not among the structures, and count as background: {name_a_few(stray)}.",
            name_a_few([f"{name} is in {sources[name][0]}" for name in stray]) + ".",
        )
    if absent := [name for index, name in enumerate(task.outputs, 1) if index not in meanings.values()]:
        caveat(f"No label map holds {name_a_few(absent)}.")
    lone = [f"{name} in {own[0]}" for name, own in sources.items() if len(own) == 1 and meanings[name]]
    if were_found and lone and len(files) >= _MANY_FILES:
        logger.warning(
            "Labels of one file alone: %s. If they are stray, name the --structures.", name_a_few(lone)
        )


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer | str) and str(value).removeprefix("-").isdecimal()
