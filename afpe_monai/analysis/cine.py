"""What lets a reader check an ejection fraction by eye: the beats, the volume curve and the contours."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from afpe_monai.analysis.beats import Beat
from afpe_monai.analysis.canvas import BLUE, GREY, ORANGE, PAGE_WIDTH, new_panels
from afpe_monai.analysis.contours import colour_of
from afpe_monai.files import atomic_path
from afpe_monai.tables import write_table

LEAST_HEIGHT = 336  # Below this, a contour would hide what it outlines.


def write_beats(path: Path, seconds: np.ndarray, beats: Sequence[Beat]) -> None:
    rows = (
        (number, beat.diastole, beat.systole, *seconds[[beat.diastole, beat.systole]].round(3), beat.ef)
        for number, beat in enumerate(beats, start=1)
    )
    write_table(path, ("beat", "ed_frame", "es_frame", "ed_seconds", "es_seconds", "ef"), rows)


def draw_volume_curve(
    path: Path, seconds: np.ndarray, volumes: np.ndarray, doubtful: np.ndarray, beats: Sequence[Beat]
) -> None:
    figure, [panel] = new_panels(1, columns=1, size=(0.7 * PAGE_WIDTH, 3))
    scale = 100 / (max(beat.full for beat in beats) if beats else volumes.max() or 1)
    panel.plot(seconds, volumes * scale, color=BLUE)
    if doubtful.any():
        panel.plot(seconds[doubtful], volumes[doubtful] * scale, "x", color=GREY, label="No ventricle")
        panel.legend(frameon=False)
    for beat in beats:
        times, ends = seconds[[beat.diastole, beat.systole]], np.array([beat.full, beat.emptied]) * scale
        panel.plot(times, ends, "o", color=ORANGE)
        label: dict = {"xytext": (0, -14), "textcoords": "offset points", "ha": "center", "fontsize": 9}
        panel.annotate(f"EF {beat.ef:.0f}%", (times[1], ends[1]), **label)
    panel.set(xlabel="Seconds", ylabel="Volume, % of the greatest", ylim=(0, None))
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=120)


def draw_contours(frame: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A grey frame of 8 bits in RGB, enlarged if it is small, with even sides as codecs want them."""
    zoom = max(LEAST_HEIGHT / len(frame), 1)
    size = tuple(2 * round(side * zoom / 2) for side in frame.shape[::-1])
    picture = np.array(Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC).convert("RGB"))
    enlarged = np.asarray(Image.fromarray(labels).resize(size, Image.Resampling.NEAREST))
    for place in range(int(labels.max()), 0, -1):
        inside = enlarged == place
        picture[inside & ~ndimage.binary_erosion(inside, iterations=2)] = np.multiply(colour_of(place), 255)
    return picture


def write_contour_video(path: Path, frames: np.ndarray, labels: np.ndarray, seconds: np.ndarray) -> None:
    """`frames` and `labels` are `(frames, rows, columns)`."""
    import av

    rate = Fraction((len(seconds) - 1) / float(np.ptp(seconds))).limit_denominator(100)
    with atomic_path(path) as scratch, av.open(str(scratch.absolute()), "w") as container:
        stream = container.add_stream("mpeg4", rate=rate, options={"qmin": "2", "qmax": "3"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.height, codec.width = draw_contours(frames[0], labels[0]).shape[:2]
        for picture in map(draw_contours, frames, labels):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
