"""FreeSurfer's .mgh and .mgz files."""

from pathlib import Path

from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, header_dtype

from afpe_monai.data.readers.stored import StoredVolume, warn_of_assumed_axes
from afpe_monai.data.readers.voxels import read_start, read_voxels

_HAS_GEOMETRY = slice(28, 30)  # goodRASFlag, which nibabel sets once it has filled in its defaults.


def read_mgh(path: Path) -> StoredVolume:
    start = read_start(path, header_dtype.itemsize)
    header = MGHHeader(start.ljust(MGHHeader.template_dtype.itemsize, b"\0"), check=False)
    channels = read_voxels(path, header, DATA_OFFSET)
    if not (has_geometry := any(start[_HAS_GEOMETRY])):
        warn_of_assumed_axes(path, "left, feet, front (LIA)")
        header["Mdc"] = [[-1, 0, 0], [0, 0, -1], [0, 1, 0]]  # FreeSurfer's default.
    return StoredVolume(channels, header.get_affine().astype(float), has_geometry)
