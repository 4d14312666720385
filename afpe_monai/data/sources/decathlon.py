"""The Decathlon's and nnU-Net's dataset.json, read as the table that a manifest would be."""

import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from afpe_monai.data.readers.formats import list_folder
from afpe_monai.data.sources.problems import Problems
from afpe_monai.data.sources.splitting import SPLIT_NAMES
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.tables import Row, Table, is_missing, name_key, parse_number
from afpe_monai.tasks.cells import is_mark
from afpe_monai.tasks.findings import NO_FINDING

logger = logging.getLogger(__name__)

_FURTHER_IMAGE = re.compile(r"image \d+")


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
    if not lists and "file_ending" in _object(content):
        lists = _nnunet_lists(path.parent, str(content["file_ending"]))
    if not lists or not all(isinstance(entries, list) for entries in lists.values()):
        raise InputError(
            f'{path} is not a Decathlon list. It needs "training": [{{"image": ..., "label": ...}}].'
        )
    names = _label_names(content.get("labels")) if labelled and name_classes else {}
    listed = [(SPLIT_NAMES[name_key(key)], entry) for key, entries in lists.items() for entry in entries]

    rows = []
    problems = Problems()
    for number, (split, entry) in enumerate(listed, start=1):
        with problems.collect():
            cells = _cells(entry, names, f"{path.name}, entry {number}")
            rows.append(Row(number, cells | {"split": cells.get("split") or split}))
    problems.raise_if_any(path)

    rows = _without_unlabelled_test(path, rows) if labelled else rows
    columns = list(dict.fromkeys(column for row in rows for column in row.cells))
    if all(row["split"] == "train" for row in rows):
        columns = [column for column in columns if column != "split"]
    return _Entries(path, columns, [Row(r.line, {c: r.cells.get(c, "") for c in columns}) for r in rows])


def listed_images(table: Table, column: str) -> list[str]:
    """`column`, and after it those that the rest of an entry's list of images went to."""
    further = filter(_FURTHER_IMAGE.fullmatch, table.columns)
    return [column, *further] if isinstance(table, _Entries) and column == "image" else [column]


def _nnunet_lists(folder: Path, ending: str) -> dict[str, list[dict[str, Any]]]:
    """nnU-Net lists no files. A case is imagesTr/CASE_0000, with further channels, and labelsTr/CASE."""
    lists: dict[str, list[dict[str, Any]]] = {}
    for split, part in (("training", "Tr"), ("test", "Ts")):
        cases = defaultdict(list)
        for file in list_folder(images)[0] if (images := folder / f"images{part}").is_dir() else ():
            if match := re.fullmatch(rf"(.+)_\d{{4}}{re.escape(ending)}", file.name):
                cases[f"labels{part}/{match[1]}{ending}"].append(f"{images.name}/{file.name}")
        lists[split] = [
            {"image": files} | ({"label": label} if part == "Tr" or (folder / label).exists() else {})
            for label, files in cases.items()
        ]
    return lists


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


def _without_unlabelled_test(path: Path, rows: list[Row]) -> list[Row]:
    """The Decathlon's own test lists hold bare images, which cannot be scored."""
    bare = [row for row in rows if all(map(_FURTHER_IMAGE.fullmatch, row.cells.keys() - {"image", "split"}))]
    if len(bare) == len(rows):
        return rows
    left_out = {row.line for row in bare if row["split"] == "test"}
    if left_out:
        logger.warning("%s: left out %d test images that have no label.", path.name, len(left_out))
    return [row for row in rows if row.line not in left_out]
