"""The echoes or phases of one DICOM series, as stacks of slices in a fixed order."""

import filecmp
import logging
from pathlib import Path

import numpy as np

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.slices import POSITION_TOLERANCE, Slice
from afpe_monai.errors import InputError

logger = logging.getLogger(__name__)

# Each element, and its functional group in an enhanced file. The first that differs decides.
_ORDER = {
    "EchoTime": "MREchoSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "EchoNumbers": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "TemporalPositionIdentifier": "FrameContentSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "TriggerTime": "CardiacSynchronizationSequence",
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "NominalPercentageOfCardiacPhase": "CardiacSynchronizationSequence",
    "FrameReferenceTime": "FrameContentSequence",
    "AcquisitionNumber": "FrameContentSequence",
    "FrameAcquisitionNumber": "FrameContentSequence",
    "AcquisitionDate": "FrameContentSequence",
    "AcquisitionTime": "FrameContentSequence",
}
_REPEATS = {"FrameReferenceTime", *(name for name in _ORDER if "Acquisition" in name)}
_MEND = "Keep one stack of slices in the folder."


def split_channels(groups: list[list[Slice]], name: Path) -> list[list[Slice]]:
    """One stack for each channel, from the slices at each position. Exact copies of a file are left out."""
    groups = [_without_copies(group) for group in groups]
    fullest, emptiest = max(groups, key=len), min(groups, key=len)
    if len(fullest) == 1:
        return [[group[0] for group in groups]]
    if len(emptiest) < len(fullest):
        raise InputError(
            f"{len(fullest)} slices lie at the position of {fullest[0].file.name}, "
            f"but {len(emptiest)} at that of {emptiest[0].file.name}, so a phase or an echo is incomplete. "
            "Export the whole series."
        )
    keys = _stated_keys([part for group in groups for part in group])
    if _find_tie(groups, keys):
        for part in keys:
            keys[part] += (dicom.number(part.header, "InstanceNumber") or 0, part.frame)
        if tie := _find_tie(groups, keys):
            raise InputError(
                f"two slices lie at one position ({tie[0].file.name} and {tie[1].file.name}), "
                f"and no echo, time or number tells them apart. {_MEND}"
            )
        logger.warning("%s: no echo or time tells its stacks apart, so they are ordered by number.", name)
    for group in groups:
        _check_same_place(group)
    return [
        list(stack) for stack in zip(*(sorted(group, key=keys.__getitem__) for group in groups), strict=True)
    ]


def split_acquisitions(groups: list[list[Slice]]) -> list[list[Slice]]:
    """The slices of each repeated acquisition, in order of time. Echoes or phases are one acquisition."""
    groups = [_without_copies(group) for group in groups]
    slices, repeats = [part for group in groups for part in group], [group for group in groups if group[1:]]
    if len(repeats) < 2 or any(len(set(map(_contrast, group))) > 1 for group in repeats):
        return [slices]
    header = slices[0].header
    if (dicom.number(header, "CardiacNumberOfImages") or 0) > 1 or "DIFFUSION" in _image_type(slices[0]):
        return [slices]
    keys = _stated_keys(slices)
    if _find_tie(groups, keys):
        return [slices]
    if len(set(map(len, groups))) == 1:
        return list(map(list, zip(*(sorted(group, key=keys.__getitem__) for group in groups), strict=True)))
    # They cover different lengths of the body, so only their numbers say which slices belong together.
    numbers: dict[Slice, tuple] = {
        part: (dicom.number(part.header, "AcquisitionNumber") or 0,) for part in slices
    }
    if _find_tie(groups, numbers):
        return [slices]
    return [[part for part in slices if numbers[part] == number] for number in sorted(set(numbers.values()))]


def _contrast(part: Slice) -> tuple:
    """What tells echoes, b-values, phases and Dixon images apart."""
    stated = (
        dicom.number(part.section(group), name) for name, group in _ORDER.items() if name not in _REPEATS
    )
    return (*stated, _image_type(part))


def _find_tie(groups: list[list[Slice]], keys: dict[Slice, tuple]) -> list[Slice] | None:
    return next((group for group in groups if len({keys[part] for part in group}) < len(group)), None)


def _without_copies(group: list[Slice]) -> list[Slice]:
    kept: list[Slice] = []
    for part in group:
        if not any(_is_copy(part, other) for other in kept):
            kept.append(part)
    return kept


def _is_copy(part: Slice, other: Slice) -> bool:
    return (
        part.frame == other.frame
        and part.header.get("SOPInstanceUID") == other.header.get("SOPInstanceUID")
        and filecmp.cmp(part.file, other.file, shallow=False)
    )


def _stated_keys(slices: list[Slice]) -> dict[Slice, tuple]:
    """What orders each slice: the elements that every slice states, then the type, as for Dixon images."""
    columns = [[dicom.number(part.section(group), name) for part in slices] for name, group in _ORDER.items()]
    complete = [column for column in columns if None not in column]
    return {
        part: (*(column[index] for column in complete), _image_type(part))
        for index, part in enumerate(slices)
    }


def _image_type(part: Slice) -> tuple[str, ...]:
    frame_type = dicom.words(part.section("MRImageFrameTypeSequence"), "FrameType")
    return tuple(frame_type or dicom.words(part.header, "ImageType"))


def _check_same_place(group: list[Slice]) -> None:
    tolerance = POSITION_TOLERANCE * min(group[0].spacing or (1,))
    for part in group:
        if np.linalg.norm(part.position - group[0].position) > tolerance:
            raise InputError(
                f"{part.file.name} and {group[0].file.name} are shifted within one plane. {_MEND}"
            )
