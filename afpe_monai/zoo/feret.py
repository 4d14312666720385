"""`afpe-monai feret`: from masks to a table of exact diameters."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import ReadableCases
from afpe_monai.data.feret import feret_diameters
from afpe_monai.data.inputs import note_empty_masks
from afpe_monai.data.masks import separate_parts
from afpe_monai.data.readers import find_inputs
from afpe_monai.data.transforms.loading import LoadScand, label_map_of
from afpe_monai.errors import InputError
from afpe_monai.files import check_replaceable
from afpe_monai.tables import write_table
from afpe_monai.terminal import print_rows

logger = logging.getLogger(__name__)

COLUMNS = ("id", "label", "min_mm", "max_mm", "label_name")


def measure_feret(masks: Sequence[Path], output: Path, edges: bool = False, spacing: Any = None) -> None:
    """Print and write the exact diameters of each label of each mask, then raise if any was not readable."""
    check_replaceable(output, _holds_diameters)
    files = find_inputs(masks, "mask")
    if not files:
        raise InputError(
            f"Found no mask in {', '.join(map(str, masks))}." if masks else "Name a mask to measure."
        )
    load, named, empty = LoadScand("mask", spacing, needs_spacing=True), set(map(Path, masks)), []

    def measure(sample: dict[str, Any]) -> list[tuple[Any, ...]]:
        mask = load(sample)["image"]
        label_map, rows = label_map_of(mask, sample), []
        if not label_map.boxes and sample["path"] not in named:
            empty.append(sample["path"])
            return []
        for label in label_map.labels():
            marked = label_map.region(label).marked
            if message := separate_parts(marked, f"Label {label} of {sample['id']}"):
                logger.warning("%s", message)
            diameters = feret_diameters(marked, mask.affine.numpy(), edges)
            rows.append((sample["id"], label, *diameters, label_map.label_names.get(label, "")))
        return rows

    cases: Any = ReadableCases([Case(str(file), file) for file in files], measure)
    rows = [row for rows in cases for row in rows]
    note_empty_masks(empty, len(files))
    if rows:
        width = len(COLUMNS) if any(name for *_, name in rows) else len(COLUMNS) - 1
        printed = [
            (file, str(label), f"{low:.2f}", f"{high:.2f}", name) for file, label, low, high, name in rows
        ]
        print_rows(COLUMNS[:width], [row[:width] for row in printed])
        write_table(output, COLUMNS[:width], [row[:width] for row in rows])
        logger.info("Wrote %d row(s) to %s.", len(rows), output)
    cases.raise_problems()


def _holds_diameters(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).strip().decode(errors="replace") in (
            ",".join(COLUMNS),
            ",".join(COLUMNS[:-1]),
        )
