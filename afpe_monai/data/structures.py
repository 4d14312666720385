"""Which structures a data set's label maps hold, and which value stands for which."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage
from tqdm import tqdm

from afpe_monai.data.cases import Case
from afpe_monai.data.identity import scan_digest
from afpe_monai.data.readers import read_mask
from afpe_monai.data.readers.formats import mask_files, split_suffix
from afpe_monai.data.readers.guards import name_a_few
from afpe_monai.data.readers.tensors import is_2d_image, read_label_image
from afpe_monai.data.scan import Scan
from afpe_monai.data.scan_types import MASK
from afpe_monai.data.sources.columns import UNLABELLED_NAMES
from afpe_monai.data.sources.splits import Listed
from afpe_monai.errors import InputError, Problems, caveat, unknown_name
from afpe_monai.files import cache_file, cache_root, digest_of, read_json, write_json
from afpe_monai.tables import class_key, is_missing, name_key
from afpe_monai.tasks import Task
from afpe_monai.tasks.segmentation import BACKGROUND, MAX_STRUCTURES, UNLABELLED, Segmentation
from afpe_monai.version import __version__

_WHITE = (255, 65535)  # What image editors save a binary mask's foreground as.
_FEWEST_BLENDS = 3
_MANY_FILES = 10

Structures = dict[str, tuple[int, ...]]  # Each structure's values, by its name.


class Contents(NamedTuple):
    """Of one label map: how many voxels have each value but 0, and the names that it gives.

    The values of separate masks, as in a folder or in overlapping layers, only number them, and mean nothing.
    """

    source: str
    counts: dict[int, int]
    names: dict[int, str]
    is_2d: bool
    are_masks: bool = False

    def structures(self, task: Segmentation) -> dict[int, Collection[int]]:
        """The places in the task's outputs of those that each value lies in, but for the unlabelled value."""
        if self.are_masks:
            named = _by_name(task, self.names)
            return {value: [named[value]] if value in named else [] for value in self.counts}
        classes, owners = classes_of_values(task, self.names), task.owners
        return {v: owners[classes.get(v, 0)] for v in self.counts if classes.get(v) != UNLABELLED}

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

    That count is NaN for a structure that the case has `unlabelled`.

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
    named = {
        name: own for name, values in named.items() if (own := tuple(v for v in values if v != unlabelled))
    }
    unstated: list[str] = []
    if isinstance(task, Segmentation):
        task, unstated = _on_other_values(task, named, unlabelled, stated=bool(structures))
    else:
        unit = "ml" if not files[0].is_2d else "mm2" if isinstance(pixel_size, int | float) else "px"
        task = _with_values(
            Segmentation((), (), unlabelled, unit), named or find_structures(files, unlabelled)
        )
    _check_values(task, files, were_found=not named)
    others = {*read_structures(labels), *(file.name(value) for file in files for value in file.counts)}
    task, cases = _with_unlabelled(task, [case for _, case in listed], others, unstated, source)
    return task, [
        (split, replace(case, target=_count_voxels(task, file, case.unlabelled)))
        for (split, _), case, file in zip(listed, cases, files, strict=True)
    ]


def unknown_in(task: Segmentation, unlabelled: Collection[str]) -> list[int]:
    """The places in the task's outputs of a case's `unlabelled` structures."""
    return [place for place, name in enumerate(task.outputs) if name in unlabelled]


def read_label_map(source: Path | Scan, task: Segmentation, unknown: Collection[int] = ()) -> MetaTensor:
    """What `read_mask` gives in one layer, also for a `Scan` and for a folder with a mask for each structure.

    A folder's masks are named by their files. Of those, and of segments that overlap, only the structures of
    `task` are read, but for the `unknown` ones, and they get its values.
    """
    if files := mask_files(source):
        places = _by_name(task, dict(enumerate(split_suffix(file.name)[0] for file in files)))
        wanted = {files[number]: place for number, place in places.items() if place not in unknown}
        first = read_mask(next(iter(wanted), files[0]))
        masks = _masks_of_files(wanted, first)
    elif len(first := MASK.load(source)) > 1:
        places, layers = _by_name(task, first.meta["label_names"]), first.as_tensor().numpy()
        masks = ((p, (layers == value).any(axis=0)) for value, p in places.items() if p not in unknown)
    else:
        return first
    labels = _join_masks(masks, first.shape[1:], task, unknown, source)[None]
    meta = first.meta | {"label_names": {}, "filename_or_obj": str(source)}
    return MetaTensor(labels if labels.dtype == np.uint8 else labels.astype(np.int32), meta=meta)


def _masks_of_files(places: Mapping[Path, int], first: MetaTensor) -> Iterator[tuple[int, np.ndarray]]:
    for number, (file, place) in enumerate(places.items()):
        mask = read_mask(file) if number else first
        if mask.shape != first.shape or not torch.allclose(mask.affine, first.affine, atol=1e-3):
            raise InputError(f"{file} lies on another grid than the masks beside it. Save all on the scan's.")
        yield place, mask.as_tensor().numpy()[0] != 0


def _join_masks(
    masks: Iterable[tuple[int, np.ndarray]],
    shape: Sequence[int],
    task: Segmentation,
    unknown: Collection[int],
    source: object,
) -> np.ndarray:
    """One label map from each structure's mask. A structure also gets those that it is stated to contain."""
    numbers, found = np.zeros(shape, np.uint8), [tuple[int, ...]()]  # Each voxel's number in `found`.
    for place, inside in masks:
        before, start = np.unique(numbers[inside]), len(found)
        found += [(*found[number], place) for number in before]
        following = np.zeros(start, np.min_scalar_type(len(found) - 1))
        following[before] = range(start, len(found))
        numbers = numbers.astype(following.dtype, copy=False)
        numbers[inside] = following[numbers[inside]]
    classes = [task.class_within(own, unknown) for own in found]
    for number, own in enumerate(found):
        if classes[number] is None and (numbers == number).any():
            *others, last = (task.outputs[place] for place in own)
            fault = (
                f"{last} overlaps {' and '.join(others)}" if others else f"some of {last} is in no part of it"
            )
            raise InputError(
                f"{source}: {fault}. Leave one out of --structures, or say how they overlap, as "
                "liver=[1,2],tumour=2 does for a tumour within the liver."
            )
    values = np.array([0, *task.values], np.min_scalar_type(max(task.values)))
    return values[[index or 0 for index in classes]][numbers]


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
        return Contents(str(source), counts, names, is_2d=False, are_masks=True)
    known = cache_file(cache_root() / "label_maps", f"{digest_of(__version__, scan_digest(source))}.json")
    if not known.is_file():
        _, counts, names, *flags = _read_contents(source)
        write_json(known, [list(counts.items()), list(names.items()), *flags])
    counted, named, *flags = read_json(known)
    return Contents(str(source), dict(counted), dict(named), *flags)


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
    values, counts = np.unique(labels[labels != 0], return_counts=True)
    if (are_masks := len(labels) > 1) and not names.keys() >= set(values.tolist()):
        raise InputError(f"{source}: its segments overlap. Name each, or give each voxel one label.")
    if not names and len(values) > _FEWEST_BLENDS and _is_interpolated(labels[0]):
        raise InputError(
            f"{source} has {len(values)} values, most of them only along edges, as after resizing with "
            "interpolation. Resize the original with nearest neighbours, or threshold it."
        )
    if len(values) > MAX_STRUCTURES:
        raise InputError(f"{source} looks like an image, not a label map: it holds {len(values)} values.")
    counted = dict(zip(map(int, values), counts.tolist(), strict=True))
    return Contents(str(source), counted, names, is_2d, are_masks)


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
        numbers = list(map(int, values))
        if any(numbers) and not all(numbers):
            raise InputError(
                f"The structure {name!r} has the value 0, which is the background's. Leave it out."
            )
        if any(numbers):
            structures[name] = tuple(dict.fromkeys((*structures.get(name, ()), *numbers)))
    names: dict[frozenset[int], str] = {}
    for name, own in structures.items():
        if (same := names.setdefault(frozenset(own), name)) != name:
            raise InputError(f"The structures {same} and {name} have the same values. Give each its own.")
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
    indices = {value: index for index, value in enumerate(task.values, start=1)}
    indices |= {alias: indices[same] for alias, same in task.aliases}
    places, by_name = _by_name(task, names), {}
    # Beside a region's name, a file has others for the region's parts, so its values count if they agree.
    if not task.regions or any(indices.get(value) not in task.regions[p] for value, p in places.items()):
        by_name = {value: task.class_within([place]) or 0 for value, place in places.items()}
    by_value = {
        value: index
        for value, index in indices.items()
        # A file that calls one structure by our name does not mean another of ours by a name of its own.
        if index not in by_name.values() and not (by_name and value in names)
    }
    return by_value | by_name | ({} if task.unlabelled is None else {task.unlabelled: UNLABELLED})


def _by_name(task: Segmentation, names: Mapping[int, str]) -> dict[int, int]:
    """From the values that are named as a structure, to its place in the task's outputs."""
    places = {name_key(name): place for place, name in enumerate(task.outputs)}
    return {value: places[name_key(name)] for value, name in names.items() if name_key(name) in places}


def _with_values(task: Segmentation, structures: Structures) -> Segmentation:
    """Values that lie in the same structures are one class. The innermost one's first is written for it."""
    owners: dict[int, frozenset[str]] = {}
    for name in sorted(structures, key=lambda name: len(structures[name])):
        owners |= {value: owners.get(value, frozenset()) | {name} for value in structures[name]}
    classes = {own: [value for value in owners if owners[value] == own] for own in set(owners.values())}
    task = replace(task, outputs=tuple(structures))
    if all(len(own) == 1 for own in classes):
        return _with_classes(task, list(structures.values()))
    order = sorted(classes, key=classes.__getitem__)
    regions = tuple(tuple(index for index, own in enumerate(order, 1) if name in own) for name in structures)
    return _with_classes(replace(task, regions=regions), [classes[own] for own in order])


def _with_classes(task: Segmentation, classes: Sequence[Sequence[int]]) -> Segmentation:
    if not 0 < len(classes) <= MAX_STRUCTURES:
        raise InputError(
            f"The label maps hold {len(classes)} structures, where 1 to {MAX_STRUCTURES} are needed."
        )
    if (least := min(map(min, classes))) < 0:
        raise InputError(f"A label is {least}. If it means not labelled, give it as --unlabelled.")
    return replace(
        task,
        values=tuple(values[0] for values in classes),
        aliases=tuple((alias, first) for first, *others in classes for alias in others),
    )


def _on_other_values(
    task: Segmentation, named: Structures, unlabelled: int | None, *, stated: bool
) -> tuple[Segmentation, list[str]]:
    """A trained task, with the values that these label maps have for its structures.

    Also the structures that are not `named` but overlap one that is, and whose values are thus unknown.
    """
    places = {name_key(name): place for place, name in enumerate(task.outputs)}
    if stated and (unknown := [name for name in named if name_key(name) not in places]):
        raise unknown_name("structure", unknown[0], task.outputs)
    given = {places[name_key(name)]: values for name, values in named.items() if name_key(name) in places}
    unstated = {place for own in task.owners if own & given.keys() for place in own} - given.keys()
    taken = dict.fromkeys(v for values in sorted(given.values(), key=len) for v in values)
    classes: list[list[int]] = [[] for _ in task.channels]
    for value in taken:
        inside = [place for place, values in given.items() if value in values]
        if (index := task.class_within(inside, unstated)) is None:
            names = " and ".join(task.outputs[place] for place in inside)
            raise InputError(
                f"The value {value} is stated to lie in just {names}, and the model has no such class. "
                f"It has: {', '.join(task.channels[1:])}."
            )
        classes[index].append(value)
    unlabelled = task.unlabelled if unlabelled is None and task.unlabelled not in taken else unlabelled
    used = {*taken, *([] if unlabelled is None else [unlabelled])}
    spare = count(max(*used, *task.values, UNLABELLED) + 1)  # for a class that has no value here
    for index, value in enumerate(task.values, start=1):
        own = [value, *(alias for alias, same in task.aliases if same == value)]
        free = [] if task.owners[index] & given.keys() else [each for each in own if each not in used]
        classes[index] = classes[index] or free or [next(spare)]
    unscored = [task.outputs[place] for place in sorted(unstated)]
    return _with_classes(replace(task, unlabelled=unlabelled), classes[1:]), unscored


def _with_unlabelled(
    task: Segmentation, cases: Sequence[Case], others: Collection[str], unstated: Sequence[str], source: Path
) -> tuple[Segmentation, list[Case]]:
    """The task with its `mixtures`, and each case with the task's names for its `unlabelled` structures.

    Args:
        others: Further names that the data has.
        unstated: The structures that are unlabelled in all cases.
    """
    keys, found, problems = {class_key(name) for name in (*others, *task.outputs)}, [], Problems()
    for case in cases:
        stated = {class_key(name): name for name in _unlabelled_names(case, keys)}
        problems += [
            f"{case.id}: {unknown_name('unlabelled structure', name, task.outputs)}"
            for key, name in stated.items()
            if key not in keys
        ]
        found.append(tuple(name for name in task.outputs if class_key(name) in stated))
        if found[-1] == task.outputs:
            problems.append(
                f"{case.id}: all of its structures are unlabelled. Label one, or remove the case."
            )
    problems.raise_if_any(source)
    if counts := Counter(name for names in found for name in names):
        listed = name_a_few([f"{name} in {counts[name]}" for name in task.outputs if name in counts])
        caveat(f"A structure is not scored where it is unlabelled: {listed} of the {len(cases)} cases.")
    if unstated:
        caveat(
            f"These overlap a structure whose values are stated, and get no score: {name_a_few(unstated)}.",
            "State theirs too, with --structures.",
        )
    cases = [
        replace(case, unlabelled=tuple(name for name in task.outputs if name in (*names, *unstated)))
        for case, names in zip(cases, found, strict=True)
    ]
    groups = {
        group
        for names in {case.unlabelled for case in cases}
        for group in task.told_apart(unknown_in(task, names))
        if len(group) > 1
    }
    if len(groups) > (room := UNLABELLED - len(task.channels)):
        raise InputError(
            f"The cases leave {len(groups)} different sets of structures unlabelled, where {room} fit. "
            "Give cases with similar sets the same, larger one."
        )
    return replace(task, mixtures=tuple(sorted(groups, key=lambda group: (0 in group, group)))), cases


def _unlabelled_names(case: Case, known: Collection[str]) -> list[str]:
    """Those of the case, and of its row in a manifest. A comma divides names unless it is part of one."""
    cells = [cell for column, cell in case.cells.items() if name_key(column) in UNLABELLED_NAMES]
    parts = [part for cell in cells for part in cell.split("|")]
    names = [
        name for part in parts for name in ([part] if class_key(part) in known else re.split("[,;]", part))
    ]
    return [*case.unlabelled, *(bare for name in names if not is_missing(bare := name.strip("[]'\" ")))]


def _count_voxels(task: Segmentation, contents: Contents, unlabelled: Collection[str]) -> tuple[float, ...]:
    sizes = np.zeros(len(task.outputs))
    for value, places in contents.structures(task).items():
        sizes[list(places)] += contents.counts[value]
    sizes[unknown_in(task, unlabelled)] = np.nan
    return tuple(sizes.tolist())


def _check_values(task: Segmentation, files: Sequence[Contents], *, were_found: bool) -> None:
    """Refuse values that cannot mean what the task takes them to, and name a file for each stray one."""
    sources: dict[str, list[str]] = {}
    meanings: dict[str, Collection[int]] = {}
    for file in files:
        for value, places in file.structures(task).items():
            sources.setdefault(file.name(value), []).append(file.source)
            meanings[file.name(value)] = set(places)
    white = next((str(value) for value in _WHITE if str(value) in meanings), None)
    others = [name for name in meanings if white and name.isdecimal() and meanings[name] != meanings[white]]
    in_doubt = len(meanings) == 2 and (were_found or not all(meanings.values()))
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
    if stray := sorted(name for name, places in meanings.items() if not places):
        caveat(
            f"These labels are not among the structures, and count as background: {name_a_few(stray)}.",
            name_a_few([f"{name} is in {sources[name][0]}" for name in stray]) + ".",
        )
    held = {place for places in meanings.values() for place in places}
    if absent := [name for place, name in enumerate(task.outputs) if place not in held]:
        caveat(f"No label map holds {name_a_few(absent)}.")
    lone = {name: own[0] for name, own in sources.items() if len(own) == 1 and meanings[name]}
    if were_found and lone and len(files) >= _MANY_FILES:
        where = name_a_few([f"{name} is in {file}" for name, file in lone.items()])
        caveat(
            f"These labels are in one file alone: {name_a_few(list(lone))}.",
            f"{where}. If they are stray, name the --structures.",
        )


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer | str) and str(value).removeprefix("-").isdecimal()
