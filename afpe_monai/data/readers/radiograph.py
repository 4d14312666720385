"""Radiographs from picture files and DICOM."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from monai.data import MetaTensor
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from afpe_monai.data.readers import dicom
from afpe_monai.data.readers.formats import detect_format, unsupported
from afpe_monai.data.readers.guards import MAX_PIXELS, check_image_size, damaged, reading
from afpe_monai.data.readers.pixels import as_image, luma, stretch
from afpe_monai.errors import InputError

_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")
_WHITE_IS_ZERO = 0


def read_radiograph(path: Path) -> MetaTensor:
    """Read an upright (1, rows, columns) float32 image in 0..255, in which dense tissue is bright."""
    path = Path(path)
    with reading(path):
        file_format = detect_format(path)
        if file_format == "dicom":
            header = dicom.read_header(path)
            dicom.require_kind(header, "radiograph")
            check_image_size(header.Rows, header.Columns)
            values = dicom.read_display_frames(path, header, np.float32)[0]
            spacing = dicom.pixel_spacing(header)
        elif file_format == "picture":
            values, spacing = _read_picture(path), None
        else:
            raise unsupported("radiograph")
        affine = np.diag([*(spacing or (1, 1)), 1, 1])
        return as_image(values.astype(np.float32), affine, path, has_spacing=spacing is not None)


def _read_picture(path: Path) -> np.ndarray:
    with _open_picture(path) as picture:
        picture.verify()  # Decoding alone skips a PNG's checksums.
    with _open_picture(path) as picture:
        _check_single_image(picture)
        if _has_deep_colour(picture):
            return stretch(np.asarray(ImageOps.exif_transpose(_decode_deep_colour(path, picture))))
        upright = ImageOps.exif_transpose(picture)
        if not upright.mode.startswith(("I", "F")):
            # Through RGBA, which is the one mode that takes a palette's transparency without a warning.
            return np.asarray((upright.convert("RGBA") if upright.mode == "P" else upright).convert("L"))
        values = stretch(np.asarray(upright))
        # Pillow inverts such a TIFF only at 8 bits.
        negative = picture.getexif().get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
        return 255 - values if negative and picture.format == "TIFF" else values


@contextmanager
def _open_picture(path: Path) -> Iterator[ImageFile.ImageFile]:
    # Given a name, Pillow maps an uncompressed TIFF into memory, which scrambles a rotated one.
    with path.open("rb") as stream:
        try:
            picture = Image.open(stream, formats=_PILLOW_FORMATS)
        except Image.DecompressionBombError:
            raise InputError(f"its pixels are over the limit of {MAX_PIXELS:,}. Crop or shrink it.") from None
        except UnidentifiedImageError:
            raise damaged("its header cannot be read") from None
        check_image_size(picture.height, picture.width)
        yield picture


def _check_single_image(picture: Image.Image) -> None:
    """Refuse a stack or an animation. A smaller second image is a preview, as cameras and scanners add."""
    if getattr(picture, "is_animated", False) and picture.format != "MPO":
        width = picture.width
        picture.seek(1)
        if picture.width >= width:
            raise InputError("it holds several images, where one radiograph is needed. Save each on its own.")
        picture.seek(0)


def _has_deep_colour(picture: ImageFile.ImageFile) -> bool:
    """Whether it has several 16-bit channels, of which Pillow would keep only the high bytes."""
    return picture.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in picture.tile[:1])


def _decode_deep_colour(path: Path, picture: Image.Image) -> Image.Image:
    import av

    with (
        path.open("rb") as stream,
        av.open(stream, "r", format=f"{picture.format}_pipe".lower()) as container,
    ):
        container.streams.video[0].codec_context.thread_count = 1  # Forked workers can hang on threads.
        frame = next(container.decode(video=0))
        if frame.format.name.startswith("ya16"):
            values = frame.to_ndarray(format="gray16le", threads=1)
        else:
            values = luma(frame.to_ndarray(format="rgb48le", threads=1))
    grey = Image.fromarray(values.astype(np.float32))
    grey.getexif()[ExifTags.Base.Orientation] = picture.getexif().get(ExifTags.Base.Orientation, 1)
    return grey
