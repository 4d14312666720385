"""`afpe-monai feret`: from masks to a table of exact diameters."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from afpe_monai.data.feret import feret_diameters
from afpe_monai.data.masks import Labels, note_empty_masks, separate_parts
from afpe_monai.data.readers.guards import reading
from afpe_monai.data.readers.oriented import as_mask, read_stored
from afpe_monai.data.readers.search import find_inputs
from afpe_monai.data.scan import with_spacing
from afpe_monai.errors import InputError, out_of_memory, unusable_inputs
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
    named, rows, empty, problems = set(map(Path, masks)), [], [], []
    for file in tqdm(files, "Measuring", leave=False, delay=2, disable=None):
        try:
            if measured := _measure(file, edges, spacing, may_be_empty=file not in named):
                rows += measured
            else:
                empty.append(file)
        except InputError as error:
            problems.append(str(error))
        except MemoryError:
            problems.append(str(out_of_memory(file)))
    note_empty_masks(empty, len(files))
    if rows:
        width = len(COLUMNS) if any(name for *_, name in rows) else len(COLUMNS) - 1
        printed = [
            (file, str(label), f"{low:.2f}", f"{high:.2f}", name) for file, label, low, high, name in rows
        ]
        print_rows(COLUMNS[:width], [row[:width] for row in printed])
        write_table(output, COLUMNS[:width], [row[:width] for row in rows])
        logger.info("Wrote %d row(s) to %s.", len(rows), output)
    if problems:
        raise unusable_inputs(problems, len(files))


def _measure(file: Path, edges: bool, spacing: Any, may_be_empty: bool) -> list[tuple[Any, ...]]:
    with reading(file):
        mask = as_mask(read_stored(file, holds_labels=True))
    affine = mask.affine.astype(float)
    if not mask.meta["has_spacing"]:
        affine = with_spacing(affine, [0, 1, 2], spacing, str(file))
    labels, rows = Labels(mask.values, str(file)), []
    for label in labels.labels() if labels.boxes or not may_be_empty else ():
        marked = labels.region(label).marked
        if message := separate_parts(marked, f"Label {label} of {file}"):
            logger.warning("%s", message)
        diameters = feret_diameters(marked, affine, edges)
        rows.append((str(file), label, *diameters, mask.meta["label_names"].get(label, "")))
    return rows


def _holds_diameters(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).strip().decode(errors="replace") in (
            ",".join(COLUMNS),
            ",".join(COLUMNS[:-1]),
        )
