"""The Decathlon's and nnU-Net's dataset.json, read as the table that a manifest would be."""

import logging
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from afpe_monai.data.readers.formats import list_folder, portable, split_suffix
from afpe_monai.data.sources.labels import NO_FINDING, is_mark
from afpe_monai.data.sources.splits import SPLIT_NAMES
from afpe_monai.errors import InputError, Problems, caveat
from afpe_monai.files import read_json
from afpe_monai.tables import Row, Table, is_missing, name_key, parse_number

logger = logging.getLogger(__name__)

_FURTHER_IMAGE = re.compile(r"image \d+")
_CHANNEL_FILE = re.compile(r"(.+)_(\d{4})")
_MR_NAME = re.compile(r"(?<![a-z])(mri?|t1|t2|flair|adc|dwi)", re.IGNORECASE)

_Listed = list[tuple[str, Any]]  # Each entry after its split.


class _Entries(Table):
    """A table whose rows are counted through the file's lists, as JSON has no useful lines."""

    def where(self, row: Row) -> str:
        return f"{self.path.name}, entry {row.line}"


def read_decathlon(path: Path, *, labelled: bool, name_classes: bool) -> Table:
    """One row per entry. There is a `split` column unless all entries are under "training".

    With `name_classes`, a numbered label is replaced by its name under "labels". Unless `labelled`,
    labels are not checked, and test entries without one are kept.
    """
    content = read_json(path)
    lists = {key: value for key, value in _object(content).items() if name_key(key) in SPLIT_NAMES}
    if not lists and {"file_ending", "dataset"} & _object(content).keys():
        lists = _nnunet_lists(path.parent, content)
    if not lists or not all(isinstance(entries, list) for entries in lists.values()):
        raise InputError(
            f'{path} is not a Decathlon list. It needs "training": [{{"image": ..., "label": ...}}].'
        )
    names = _label_names(content.get("labels")) if labelled and name_classes else {}
    listed = [(SPLIT_NAMES[name_key(key)], entry) for key, entries in lists.items() for entry in entries]
    listed = _with_channel_files(path.parent, listed)
    listed = _with_nnunet_splits(path, listed) if labelled else listed

    rows = []
    problems = Problems()
    for number, (split, entry) in enumerate(listed, start=1):
        with problems.collect():
            cells = _cells(entry, names, f"{path.name}, entry {number}")
            rows.append(Row(number, cells | {"split": cells.get("split") or split}))
    problems.raise_if_any(path)

    rows = _without_unlabelled_test(rows) if labelled else rows
    columns = list(dict.fromkeys(column for row in rows for column in row.cells))
    if all(row["split"] == "train" for row in rows):
        columns = [column for column in columns if column != "split"]
    return _Entries(path, columns, [Row(r.line, {c: r.cells.get(c, "") for c in columns}) for r in rows])


def listed_images(table: Table, column: str) -> list[str]:
    """`column`, and after it those that the rest of an entry's list of images went to."""
    further = filter(_FURTHER_IMAGE.fullmatch, table.columns)
    return [column, *further] if isinstance(table, _Entries) and column == "image" else [column]


def listed_structures(path: Path) -> Any:
    """The "labels" of a dataset.json, without the background that a list starts with.

    A region starts with the value that "regions_class_order" has nnU-Net write for it.
    """
    content = _object(read_json(path)) if path.suffix.lower() == ".json" else {}
    labels: Any = content.get("labels")
    if isinstance(labels, list):
        return labels[1:]
    regions = [name for name, own in _object(labels).items() if name != "ignore" and own not in (0, [0])]
    for name, written in zip(regions, content.get("regions_class_order") or (), strict=False):
        if isinstance(own := labels[name], list) and written in own:
            labels[name] = [written, *own]
    return labels


def listed_modalities(path: Path, columns: list[str]) -> tuple[str, ...]:
    """ "CT", "MR" or "" for each channel that is read from `columns`, where a dataset.json names them."""
    content = _object(read_json(path)) if path.suffix.lower() == ".json" else {}
    named = _object(content.get("channel_names") or content.get("modality"))
    found = [
        "CT" if name_key(str(name)) == "ct" else "MR" if _MR_NAME.search(str(name)) else ""
        for _, name in sorted(named.items(), key=lambda pair: (len(pair[0]), pair[0]))
    ]
    if columns == ["image"]:  # One file may hold all channels.
        return tuple(found)
    by_column = {f"image {number}" if number > 1 else "image": each for number, each in enumerate(found, 1)}
    return tuple(by_column.get(column, "") for column in columns) if found else ()


def _nnunet_lists(folder: Path, content: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """nnU-Net's cases are under "dataset", or else imagesTr/CASE_0000, and so on, with labelsTr/CASE."""
    if cases := _object(content.get("dataset")):
        entries = [(name, _object(case)) for name, case in cases.items()]
        return {
            "training": [{"image": e.get("images"), "label": e.get("label"), "id": n} for n, e in entries]
        }
    lists: dict[str, list[dict[str, Any]]] = {"training": [], "test": []}
    for split, part in (("training", "Tr"), ("test", "Ts")):
        for name in _channel_numbers(folder / f"images{part}"):
            if name.endswith(str(content.get("file_ending"))):
                label = f"labels{part}/{name}"
                known = {"label": label} if part == "Tr" or (folder / label).exists() else {}
                lists[split].append({"image": f"images{part}/{name}"} | known)
    return lists


def _channel_numbers(folder: Path) -> dict[str, list[int]]:
    """For each CASE.nii.gz, the numbers of the files CASE_0000.nii.gz, and so on, that `folder` holds."""
    numbers = defaultdict(list)
    for file in list_folder(folder)[0] if folder.is_dir() else ():
        stem, suffix = split_suffix(file.name)
        if match := _CHANNEL_FILE.fullmatch(stem):
            numbers[match[1] + suffix].append(int(match[2]))
    return numbers


def _with_channel_files(folder: Path, listed: _Listed) -> _Listed:
    """nnU-Net names a case without its channels' numbers. Each gets all, so that a missing one is named."""
    numbers = {part: _channel_numbers(folder / part) for part in ("imagesTr", "imagesTs")}
    count = max((len(own) for cases in numbers.values() for own in cases.values()), default=0)

    def with_files(entry: Any) -> Any:
        image = entry.get("image") if isinstance(entry, dict) else entry
        part, _, name = portable(image).partition("/") if isinstance(image, str) else ("", "", "")
        if name not in numbers.get(part, ()) or (folder / part / name).exists():
            return entry
        stem, suffix = split_suffix(name)
        return _object(entry) | {"image": [f"{part}/{stem}_{number:04}{suffix}" for number in range(count)]}

    return [(split, with_files(entry)) for split, entry in listed]


def _with_nnunet_splits(path: Path, listed: _Listed) -> _Listed:
    """Follow splits_final.json: as folds if its validation sets are disjoint, or else its first split."""
    home = path.resolve().parent
    homes = (home, home.parent.parent / "nnUNet_preprocessed" / home.name)
    if not (file := next(filter(Path.is_file, (each / "splits_final.json" for each in homes)), None)):
        return listed
    try:
        splits = [
            {part: set(map(str, split[part])) for part in ("train", "val")} for split in read_json(file)
        ]
        known = splits[0]["train"] | splits[0]["val"]
    except (LookupError, TypeError) as error:
        raise InputError(f'{file} needs a list of {{"train": [...], "val": [...]}}. Or remove it.') from error
    are_folds = Counter(name for split in splits for name in split["val"]) == Counter(known)
    cells = {name: {"split": part} for part in ("train", "val") for name in splits[0][part]}
    if are_folds:
        cells = {name: {"fold": str(fold)} for fold, split in enumerate(splits) for name in split["val"]}
    logger.info("%s gives %s.", file, f"{len(splits)} folds" if are_folds else "the split")

    def with_cells(entry: dict[str, Any]) -> dict[str, Any]:
        name = entry.get("id") or split_suffix(portable(str(entry.get("label"))).rpartition("/")[2])[0]
        if name not in cells:
            raise InputError(f"{file} does not list the case {name}. Add it there, or remove that file.")
        return entry | cells[name]

    return [(split, with_cells(_object(entry)) if split != "test" else entry) for split, entry in listed]


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _label_names(labels: Any) -> dict[str, str]:
    """Names by number, from a list, from {"0": "name"} or from nnU-Net's {"name": 0}."""
    pairs = enumerate(labels) if isinstance(labels, list) else _object(labels).items()
    return dict((str(a), str(b)) if str(a).isdigit() else (str(b), str(a)) for a, b in pairs)


def _cells(entry: Any, names: dict[str, str], where: str) -> dict[str, str]:
    fields = dict(entry) if isinstance(entry, dict) else {"image": entry}
    images = image if isinstance(image := fields.get("image"), list) else [image]
    if not images or not all(isinstance(image, str) for image in images):
        raise InputError(f'{where}: "image" must be a path, or a list with a path for each channel.')
    fields |= {f"image {number}" if number > 1 else "image": image for number, image in enumerate(images, 1)}
    label = fields.get("label")
    if isinstance(label, list) and all(map(_is_name, label)):
        fields["label"] = "|".join(label) or NO_FINDING
    elif isinstance(label, list):
        if names and len(names) != len(label):
            raise InputError(f'{where}: "label" has {len(label)} values, but "labels" names {len(names)}.')
        columns = [names[key] for key in sorted(names, key=lambda key: (len(key), key))]
        fields |= zip(columns or [f"label_{i}" for i in range(len(label))], fields.pop("label"), strict=True)
    elif names and (number := str(label).removesuffix(".0")).removeprefix("-").isdigit():
        if number not in names:
            raise InputError(f'{where}: the label {label} is not among "labels". Add it there.')
        fields["label"] = names[number]
    return {key: "" if value is None else str(value).strip() for key, value in fields.items()}


def _is_name(value: Any) -> bool:
    return (
        isinstance(value, str) and not (is_missing(value) or is_mark(value)) and parse_number(value) is None
    )


def _without_unlabelled_test(rows: list[Row]) -> list[Row]:
    """The Decathlon's own test lists hold bare images, which cannot be scored."""
    bare = [row for row in rows if all(map(_FURTHER_IMAGE.fullmatch, row.cells.keys() - {"image", "split"}))]
    if len(bare) == len(rows):
        return rows
    left_out = {row.line for row in bare if row["split"] == "test"}
    if left_out:
        caveat(f"The list has {len(left_out)} test images without a label, which are left out.")
    return [row for row in rows if row.line not in left_out]
