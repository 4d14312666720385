"""Grey values from decoded pixels, and from PNG, JPEG, TIFF, WebP and BMP files through Pillow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from afpe_monai.data.readers.guards import MAX_PIXELS, check_image_size, damaged
from afpe_monai.data.readers.stored import Ornt
from afpe_monai.errors import InputError

_LUMA_PER_MILLE = np.array([299.0, 587.0, 114.0])  # ITU-R BT.601; whole numbers keep grey pixels exact.
_FEWEST_LEVELS = 16
_OUTLIER_REACH = 3  # Tukey's far fence, in interquartile ranges.
EXIF_ORIENTATIONS: dict[int, Ornt] = {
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


def luma(colours: np.ndarray) -> np.ndarray:
    """The brightness of RGB or RGBA pixels, with the channels last."""
    return colours[..., :3] @ _LUMA_PER_MILLE / 1000


def check_finite(values: np.ndarray) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        count = np.count_nonzero(~np.isfinite(values))
        raise InputError(
            f"NaN or infinity in {count:,} of {values.size:,} values. Replace them with numbers."
        )


def stretch(values: np.ndarray) -> np.ndarray:
    """Map an image of more than 8 bits to 0..255 by the range that it uses."""
    check_finite(values)
    levels = np.unique(values).astype(np.float64)
    values = values.astype(np.float64)
    # Editors widen 8 bits to 16 by repeating the byte. Undoing that gives back the very same image.
    if levels[0] >= 0 and levels[-1] < 2**16 and not (levels % 257).any():
        return values / 257
    low, high = _without_outliers(levels)[[0, -1]]
    return np.clip((values - low) / (high - low or 1) * 255, 0, 255)


def _without_outliers(levels: np.ndarray) -> np.ndarray:
    """Leave out a burnt-in marker or border. It takes up few of the levels, however many pixels it has."""
    if len(levels) < _FEWEST_LEVELS:
        return levels
    lower, upper = np.percentile(levels, [25, 75])
    reach = _OUTLIER_REACH * (upper - lower)
    gaps = np.flatnonzero(np.diff(levels) > upper - lower)
    # Only beyond a gap, so that the long tail of an image is kept.
    start = max((gap + 1 for gap in gaps if levels[gap] < lower - reach), default=0)
    stop = min((gap + 1 for gap in gaps if levels[gap + 1] > upper + reach), default=len(levels))
    return levels[start:stop] if stop - start >= len(levels) / 2 else levels


def to_grey_levels(values: np.ndarray) -> np.ndarray:
    """Whole numbers in 0..255 stay as they are, in any type. Other values are stretched."""
    fits = values.min() >= 0 and values.max() <= 255 and (values.dtype.kind != "f" or not (values % 1).any())
    return values if fits else stretch(values)


def read_grey(path: Path) -> tuple[np.ndarray, Ornt]:
    """Upright grey values in 0..255, and the rotation or flip that made them upright."""
    with open_image(path) as image:
        image.verify()  # Decoding alone skips a PNG's checksums.
    with open_image(path) as image:
        _check_single_image(image)
        is_deep = _has_deep_colour(image)  # First, since looking for EXIF decodes a PNG.
        ornt = EXIF_ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), EXIF_ORIENTATIONS[1])
        return _upright_grey(_decode_deep_colour(path, image) if is_deep else image), ornt


def read_colours(path: Path) -> np.ndarray | None:
    """Upright red, green and blue `(3, rows, columns)` in 0..255, or `None` for a grey image."""
    with open_image(path) as image:
        if Image.getmodebase(image.mode) == "L":
            return None
        return np.array(ImageOps.exif_transpose(image).convert("RGBA"))[..., :3].transpose(2, 0, 1)


def _upright_grey(image: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(image)
    if not upright.mode.startswith(("I", "F")):
        # Through RGBA, which is the one mode that takes a palette's transparency without a warning.
        return np.asarray((upright.convert("RGBA") if upright.mode == "P" else upright).convert("L"))
    values = stretch(np.asarray(upright))
    # Pillow inverts such a TIFF only at 8 bits.
    negative = image.getexif().get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return 255 - values if negative and image.format == "TIFF" else values


@contextmanager
def open_image(path: Path, formats: Sequence[str] = _PILLOW_FORMATS) -> Iterator[ImageFile.ImageFile]:
    # Given a name, Pillow maps an uncompressed TIFF into memory, which scrambles a rotated one.
    with path.open("rb") as stream:
        try:
            image = Image.open(stream, formats=list(formats))
        except Image.DecompressionBombError:
            raise InputError(f"its pixels are over the limit of {MAX_PIXELS:,}. Crop or shrink it.") from None
        except UnidentifiedImageError:
            raise damaged("its header cannot be read") from None
        check_image_size(image.height, image.width)
        yield image


def _check_single_image(image: Image.Image) -> None:
    """Refuse a stack or an animation. A smaller second image is a preview, as cameras and scanners add."""
    if getattr(image, "is_animated", False) and image.format != "MPO":
        width = image.width
        image.seek(1)
        if image.width >= width:
            raise InputError("it holds several images, where one radiograph is needed. Save each on its own.")
        image.seek(0)


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether it has several 16-bit channels, of which Pillow would keep only the high bytes."""
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile[:1])


def _decode_deep_colour(path: Path, image: Image.Image) -> Image.Image:
    import av

    with (
        path.open("rb") as stream,
        av.open(stream, "r", format=f"{image.format}_pipe".lower()) as container,
    ):
        container.streams.video[0].codec_context.thread_count = 1  # Forked workers can hang on threads.
        if (frame := next(container.decode(video=0), None)) is None:
            raise damaged("no pixels")
        if frame.format.name.startswith("ya16"):
            values = frame.to_ndarray(format="gray16le", threads=1)
        else:
            values = luma(frame.to_ndarray(format="rgb48le", threads=1))
    grey = Image.fromarray(values.astype(np.float32))
    grey.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return grey
