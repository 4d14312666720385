"""From what a scanner exports to what a heart model takes: a study's cine, an upright echo, a body's size."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from afpe_monai.data.readers.dicom.series import Series, list_series
from afpe_monai.data.readers.formats import looks_like_dicom
from afpe_monai.data.readers.guards import name_a_few, reading
from afpe_monai.data.transforms.base import ImageTransform, Sample, regridded
from afpe_monai.errors import InputError
from afpe_monai.tables import is_missing, name_key, parse_number

logger = logging.getLogger(__name__)

FEWEST_SLICES = 5
# The apex points to the left, the front and the feet (LPS). An axial stack is 60° off, a long-axis one 90°.
LONG_AXIS = np.array([0.66, -0.56, -0.5])
MOST_DEGREES_OFF = 45


def choose_cines(scans: Sequence[Path], named: Collection[Path] = ()) -> list[Path]:
    """`scans`, with only the short-axis cines of each DICOM study that has several series among them.

    A study without one keeps its `named` files. Else it gives its folder, whose reader lists what it holds.
    """
    studies: dict[object, dict[Path, Series]] = defaultdict(dict)
    for scan in scans:
        found = []
        with suppress(InputError), reading(scan):  # Its reader reports it.
            found = list_series(scan) if scan.is_dir() or looks_like_dicom(scan) else []
        if not found:
            studies[scan] = {}
        for series in found:
            path = scan if len(found) == 1 else scan / series.file.relative_to(scan.absolute())
            studies[series.first.study or series.file.parent, "DICOM"][path] = series
    chosen: list[Path] = []
    for key, study in studies.items():
        chosen += [key] if isinstance(key, Path) else _choose_in(study, named) if len(study) > 1 else study
    return list(dict.fromkeys(chosen))


def _choose_in(study: Mapping[Path, Series], named: Collection[Path]) -> list[Path]:
    cines = [path for path, each in study.items() if each.is_cine and len(each.planes) >= FEWEST_SLICES]
    least = math.cos(math.radians(MOST_DEGREES_OFF))
    # Where none lies as usual, the heart may not, and the outlines must tell.
    kept = [
        path for path in cines if abs(LONG_AXIS @ (study[path].first.normal or (0, 0, 0))) > least
    ] or cines
    paths = study if len({path.is_absolute() for path in study}) == 1 else map(Path.absolute, study)
    folder = Path(os.path.commonpath(list(paths)))
    if kept:
        if others := [each.first.description or each.file.name for p, each in study.items() if p not in kept]:
            skipped = f"{len(others)} other series of its study are skipped ({name_a_few(others)})"
            logger.warning("%s is taken for the short-axis cine, and %s.", kept[0], skipped)
        return kept
    if own := [path for path in study if path in named]:
        return own
    if named:  # Otherwise that folder was given, and the reader's error says enough.
        logger.warning("%s: none of its series is an MR cine of %d slices or more.", folder, FEWEST_SLICES)
    return [folder]


WIDENING = 1.4
LEAST_CHANGE = 0.05  # of that of the liveliest pixels


class ApexUpd(ImageTransform):
    """Flip a video whose sector opens upward, as paediatric labs store apical views. Stills pass."""

    def apply(self, image: MetaTensor, sample: Sample) -> MetaTensor:
        if "timestamps" not in image.meta:
            return image
        change = image.as_tensor()[0, :: image.shape[1] // 32 + 1].float().std(dim=0).numpy()
        widths = (change > LEAST_CHANGE * np.percentile(change, 95)).sum(axis=1)
        top, *_, bottom = (part.sum() for part in np.array_split(widths, 3))
        if top <= WIDENING * bottom:
            return image
        return regridded(image, image.as_tensor().flip(2), [0, image.shape[2] - 1, 0], [1, -1, 1])


_COLUMNS = (("heightcm", "heightm", "height", "patientsize"), ("weightkg", "weight", "patientweight"))
METRES, BODY_MASS_INDEX = (0.3, 2.5), (8, 80)


def body_surface(stated: Sequence[float], cells: Mapping[str, str]) -> tuple[float, str]:
    """Mosteller's area in m², or NaN and perhaps why. A manifest's `cells` go before a header's values."""
    known = {name_key(name).translate(str.maketrans("", "", "()[]")): text for name, text in cells.items()}
    values = list(stated)
    for index, names in enumerate(_COLUMNS):
        if text := next((known[name] for name in names if not is_missing(known.get(name, ""))), None):
            if (value := parse_number(text)) is None:
                return math.nan, f"Nothing is indexed: {text!r} is no number of cm or kg"
            values[index] = value
    height, weight = values
    if math.isnan(height + weight):
        return math.nan, ""
    metres = height / 100 if height > METRES[1] else height  # Both get typed, also into DICOM's field.
    if not (
        METRES[0] <= metres <= METRES[1] and BODY_MASS_INDEX[0] <= weight / metres**2 <= BODY_MASS_INDEX[1]
    ):
        return (
            math.nan,
            f"Nothing is indexed: a height of {height:g} and a weight of {weight:g} are no body's",
        )
    return math.sqrt(100 * metres * weight / 3600), ""
