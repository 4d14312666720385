"""NRRD and MetaImage files, and 3D Slicer's segmentations, through SimpleITK."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import from_matvec, voxel_sizes

from afpe_monai.data.readers import native
from afpe_monai.data.readers.formats import data_file, header_fields, text_header
from afpe_monai.data.readers.guards import check_compressed_voxels, check_volume_size, format_shape
from afpe_monai.data.readers.stored import LPS_TO_RAS, StoredVolume, lay_out, warn_of_assumed_axes
from afpe_monai.errors import InputError

_IMAGE_IO = {"nrrd": "NrrdImageIO", "metaimage": "MetaImageIO"}
_SPACING_FIELDS = {"space directions", "spacedirections", "spacings", "elementspacing", "elementsize"}
_ORIENTATION_FIELDS = {"transformmatrix", "orientation", "rotation"}
_PATIENT_SPACE = re.compile(r"(left|right)\W?(anterior|posterior)\W?superior|ras|las|lps", re.IGNORECASE)
_MM_PER_UNIT = {"m": 1e3, "meter": 1e3, "cm": 10.0, "centimeter": 10.0, "mm": 1.0, "millimeter": 1.0}
_MM_PER_UNIT |= {"um": 1e-3, "µm": 1e-3, "μm": 1e-3, "micron": 1e-3, "micrometer": 1e-3, "nm": 1e-6}
_NO_LENGTH = ("s", "sec", "seconds", "ms", "msec", "none", "unknown", "pixel", "pixels", "px")


def read_itk(path: Path, file_format: str) -> StoredVolume:
    data = data_file(path, file_format)  # Before ITK opens it.
    fields = dict(header_fields(path, file_format))
    if fields.get("encoding", "").lower() in ("bz2", "bzip2"):
        raise InputError("its compression (bzip2) cannot be read. Save it with gzip.")
    has_spacing = not _SPACING_FIELDS.isdisjoint(fields)
    if file_format == "nrrd":
        has_spacing = _check_nrrd_axes(fields)
    arguments = str(path.absolute()), _IMAGE_IO[file_format]
    header = native.call(native.read_itk_header, *arguments)
    size = header["size"]
    if len(size) < 3:
        raise InputError(f"it holds a flat image of {format_shape(size)}, where a 3D volume is needed.")
    if math.prod(size[3:]) > 1 and not has_spacing:
        raise InputError(
            f"it does not say which of its axes ({format_shape(size)}) are space. Save it as NIfTI."
        )
    check_volume_size(size[:3], header["components"] * math.prod(size[3:]))
    voxels = native.call(native.read_itk_voxels, *arguments)
    if _is_one_compressed_stream(fields):  # ITK stops before the checksum, and so takes wrong voxels.
        with (data or path).open("rb") as stream:
            stream.seek(0 if data else len(text_header(path, file_format)))
            check_compressed_voxels(stream, voxels.nbytes)
    by_slice = np.moveaxis(voxels.reshape(-1, *size[2::-1], header["components"]), -1, 1)
    channels = by_slice.reshape(-1, *size[2::-1]).transpose(0, 3, 2, 1)
    if _ORIENTATION_FIELDS.isdisjoint(fields) and not _PATIENT_SPACE.match(fields.get("space", "")):
        warn_of_assumed_axes(path)
    affine = _affine(header, fields)
    if not has_spacing:
        affine[:3, :3] /= voxel_sizes(affine)
    volume = StoredVolume(channels, affine, has_spacing, _modality(fields))
    segments = _segments(header["metadata"])
    return _with_segments(volume, segments) if segments else volume


def _check_nrrd_axes(fields: dict[str, str]) -> bool:
    """Refuse a time axis that ITK would take for space. True if each spatial axis has a spacing."""
    kinds = fields.get("kinds", "").lower().split()
    if "time" in kinds and ("time" in kinds[:3] or "none" in fields.get("space directions", "")):
        raise InputError(
            f"its axis {kinds.index('time') + 1} is time, which ITK would take for space. "
            "Save it as NIfTI with the axes x, y, z and then time."
        )
    spacings = fields.get("spacings", "").lower().split()
    pairs = zip(spacings, kinds or ["domain"] * len(spacings), strict=False)
    spatial = [size for size, kind in pairs if kind in ("domain", "space", "???", "none")][:3]
    return not _SPACING_FIELDS.isdisjoint(fields) and not any("nan" in size for size in spatial)


def _is_one_compressed_stream(fields: dict[str, str]) -> bool:
    skips = any(fields.get(key, "0") != "0" for key in ("line skip", "lineskip", "headersize"))
    is_gzip = fields.get("encoding", "").lower() in ("gz", "gzip")
    return not skips and (is_gzip or fields.get("compresseddata", "").startswith(("T", "t", "1")))


def _affine(header: dict[str, Any], fields: dict[str, str]) -> np.ndarray:
    axes = len(header["size"])
    steps = (np.reshape(header["direction"], (axes, axes)) * header["spacing"])[:3, :3]
    affine = LPS_TO_RAS @ from_matvec(steps, np.array(header["origin"][:3]))
    if units := _mm_per_unit(fields.get("space units") or fields.get("distanceunits") or ""):
        affine[:3] *= np.array(units)[:, None]
    elif units := _mm_per_unit(fields.get("units", "")):  # These belong to the array's axes.
        affine[:3, :3] *= units
    return affine


def _mm_per_unit(stated: str) -> list[float]:
    """One factor for all of the first three units that a field names, or one for each."""
    words = re.findall(r"\w+", stated.lower().replace("metre", "meter"))
    units = [word.removesuffix("s") for word in words if word not in _NO_LENGTH][:3]
    if unknown := [unit for unit in units if unit not in _MM_PER_UNIT]:
        raise InputError(f"its unit of length ({unknown[0]}) is not known. Save it in millimetres.")
    return [_MM_PER_UNIT[unit] for unit in (units if len(units) == 3 else units[:1])]


def _modality(fields: dict[str, str]) -> str:
    stated = fields.get("modality", "").lstrip("=").upper().removeprefix("MET_MOD_")
    return {"DWMRI": "MR", "MRI": "MR"}.get(
        stated, stated if stated in ("CT", "MR", "PT", "NM", "US") else ""
    )


def _segments(metadata: dict[str, str]) -> dict[tuple[int, int], str]:
    """The name of each of Slicer's segments, by layer and value. Before 4.11, each had a layer to itself."""
    indices = {int(found[1]) for key in metadata if (found := re.fullmatch(r"Segment(\d+)_(ID|Name)", key))}
    segments = {}
    for index in sorted(indices):
        layer = metadata.get(f"Segment{index}_Layer", index)
        value = metadata.get(f"Segment{index}_LabelValue", 1)
        name = metadata.get(f"Segment{index}_Name", "")
        segments[int(layer), int(value)] = name.encode(errors="surrogateescape").decode(errors="replace")
    return segments


def _with_segments(volume: StoredVolume, segments: dict[tuple[int, int], str]) -> StoredVolume:
    """Slicer counts from 1 in each layer. A value that an earlier layer has taken gets the next free one."""
    layers = volume.channels
    if len(layers) == 1:
        return replace(volume, label_names={value: name for (_, value), name in segments.items() if name})
    if layers.dtype.kind not in "iu":
        raise InputError("its segments hold fractions. Export them as a binary label map.")
    found = {(index, int(value)) for index, layer in enumerate(layers) for value in np.unique(layer) if value}
    keys = sorted(found | set(segments))
    highest = max(value for _, value in keys)
    voxels: dict[int, np.ndarray] = {}
    names = {}
    for layer, value in keys:
        label = max(highest, *voxels) + 1 if value in voxels else value
        voxels[label] = (
            np.flatnonzero(layers[layer] == value) if (layer, value) in found else np.empty(0, int)
        )
        if name := segments.get((layer, value)):
            names[label] = name
    return replace(volume, channels=lay_out(voxels, layers.shape[1:]), label_names=names)
