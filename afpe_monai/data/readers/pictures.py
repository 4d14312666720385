"""PNG, JPEG, TIFF, WebP and BMP files, through Pillow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from afpe_monai.data.readers.grid import Turn
from afpe_monai.data.readers.guards import MAX_PIXELS, check_image_size, damaged
from afpe_monai.data.readers.pixels import luma, stretch
from afpe_monai.errors import InputError

EXIF_TURNS: dict[int, Turn] = {
    1: ((0, 1), (1, 1)),
    2: ((0, 1), (1, -1)),
    3: ((0, -1), (1, -1)),
    4: ((0, -1), (1, 1)),
    5: ((1, 1), (0, 1)),
    6: ((1, -1), (0, 1)),
    7: ((1, -1), (0, -1)),
    8: ((1, 1), (0, -1)),
}
_PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")
_WHITE_IS_ZERO = 0


def read_picture(path: Path) -> tuple[np.ndarray, Turn]:
    """Upright grey values in 0..255, and the turn that made them upright."""
    with open_picture(path) as picture:
        picture.verify()  # Decoding alone skips a PNG's checksums.
    with open_picture(path) as picture:
        _check_single_image(picture)
        is_deep = _has_deep_colour(picture)  # First, since looking for EXIF decodes a PNG.
        turn = EXIF_TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1), EXIF_TURNS[1])
        return _upright_grey(_decode_deep_colour(path, picture) if is_deep else picture), turn


def read_colours(path: Path) -> np.ndarray | None:
    """Upright red, green and blue `(3, rows, columns)` in 0..255, or `None` for a grey picture."""
    with open_picture(path) as picture:
        if Image.getmodebase(picture.mode) == "L":
            return None
        return np.array(ImageOps.exif_transpose(picture).convert("RGBA"))[..., :3].transpose(2, 0, 1)


def _upright_grey(picture: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(picture)
    if not upright.mode.startswith(("I", "F")):
        # Through RGBA, which is the one mode that takes a palette's transparency without a warning.
        return np.asarray((upright.convert("RGBA") if upright.mode == "P" else upright).convert("L"))
    values = stretch(np.asarray(upright))
    # Pillow inverts such a TIFF only at 8 bits.
    negative = picture.getexif().get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return 255 - values if negative and picture.format == "TIFF" else values


@contextmanager
def open_picture(path: Path, formats: Sequence[str] = _PILLOW_FORMATS) -> Iterator[ImageFile.ImageFile]:
    # Given a name, Pillow maps an uncompressed TIFF into memory, which scrambles a rotated one.
    with path.open("rb") as stream:
        try:
            picture = Image.open(stream, formats=list(formats))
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
        if (frame := next(container.decode(video=0), None)) is None:
            raise damaged("no pixels")
        if frame.format.name.startswith("ya16"):
            values = frame.to_ndarray(format="gray16le", threads=1)
        else:
            values = luma(frame.to_ndarray(format="rgb48le", threads=1))
    grey = Image.fromarray(values.astype(np.float32))
    grey.getexif()[ExifTags.Base.Orientation] = picture.getexif().get(ExifTags.Base.Orientation, 1)
    return grey
