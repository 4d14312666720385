"""Synthetic echocardiograms of a beating left ventricle, in the layout of EchoNet-Dynamic."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from afpe_monai.data.phantoms.planar import ellipse, split_names
from afpe_monai.data.sources.echonet import FRAME_SIZE
from afpe_monai.files import atomic_path
from afpe_monai.tables import write_table

_COLUMNS = ("FileName", "EF", "ESV", "EDV", "FrameHeight", "FrameWidth", "FPS", "NumberOfFrames", "Split")
_CM_PER_PIXEL = 0.17
# The long axis goes with this power of the volume and each short axis with half of the rest.
_LONG_AXIS_POWER = 0.2
_POSES = 48  # Drawing these once is quicker than drawing each frame.
_SPECKLE_PATTERNS = 8
_Y = np.arange(FRAME_SIZE, dtype=np.float32)[:, None]  # From the probe, at the middle of the top edge.
_X = _Y.T - FRAME_SIZE / 2
_SECTOR = (np.abs(np.arctan2(_X, _Y)) < math.radians(41)) & (np.hypot(_X, _Y) < FRAME_SIZE - 4)


@dataclass(frozen=True)
class _Ventricle:
    """An ellipsoid. Lengths are in pixels, at end-diastole; no field depends on `ef`."""

    ef: float
    half_length: float
    half_width: float
    wall: float
    x: float
    y: float
    tilt: float
    beats_per_minute: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "_Ventricle":
        half_length = rng.uniform(22, 29)
        return cls(
            ef=round(rng.uniform(15, 80), 2),
            half_length=half_length,
            half_width=half_length * rng.uniform(0.5, 0.62),
            wall=rng.uniform(6, 8),
            x=rng.uniform(-6, 6),
            y=rng.uniform(59, 69),
            tilt=math.radians(rng.uniform(-15, 15)),
            beats_per_minute=rng.uniform(55, 110),
        )

    @property
    def end_diastolic_ml(self) -> float:
        return 4 / 3 * math.pi * self.half_length * self.half_width**2 * _CM_PER_PIXEL**3

    def contraction(self, seconds: np.ndarray) -> np.ndarray:
        """The share of the stroke volume that is out: ejection, rapid filling, a pause, the atrial kick."""
        period = 60 / self.beats_per_minute
        systole = 0.5 - 0.002 * self.beats_per_minute  # It shortens far less than diastole does.
        seconds = seconds % period
        diastole = (seconds - systole) / (period - systole)
        return _ease(seconds / systole) - 0.75 * _ease(diastole / 0.5) - 0.25 * _ease((diastole - 0.7) / 0.25)

    def poses(self) -> np.ndarray:
        """Echo strength at `_POSES` even steps of volume, from end-diastole to end-systole."""
        volume = np.linspace(1, 1 - self.ef / 100, _POSES, dtype=np.float32)[:, None, None]
        length = self.half_length * volume**_LONG_AXIS_POWER
        width = self.half_width * volume ** ((1 - _LONG_AXIS_POWER) / 2)
        wall = self.wall * volume**-0.25
        cos, sin = math.cos(self.tilt), math.sin(self.tilt)
        across = (_X - self.x) * cos + (_Y - self.y) * sin
        along = (_Y - self.y) * cos - (_X - self.x) * sin
        cavity = ellipse(across, along, width, length, edge=1.5)
        muscle = ellipse(across, along, width + wall, length + wall, edge=3)
        return (35 + 165 * muscle) * (1 - cavity) + 5 * cavity


def write_echo_phantoms(folder: Path, count: int, seed: int) -> None:
    """Write `count` AVI files and FileList.csv, for `read_echonet`."""
    rows = []
    for index, split in enumerate(split_names(count)):
        rng = np.random.default_rng([seed, index])
        ventricle = _Ventricle.draw(rng)
        fps = int(rng.integers(30, 71))
        seconds = rng.uniform(0, 10) + np.arange(math.ceil(rng.uniform(1.5, 2.95) * fps)) / fps
        name = f"phantom_{index:05d}"
        _write_avi(folder / "Videos" / f"{name}.avi", _render(ventricle, seconds, rng), fps)
        edv = ventricle.end_diastolic_ml
        volumes = round(edv * (1 - ventricle.ef / 100), 4), round(edv, 4)
        rows.append((name, ventricle.ef, *volumes, FRAME_SIZE, FRAME_SIZE, fps, len(seconds), split.upper()))
    write_table(folder / "FileList.csv", _COLUMNS, rows)


def _ease(progress: np.ndarray) -> np.ndarray:
    return (1 - np.cos(np.pi * progress.clip(0, 1))) / 2


def _render(ventricle: _Ventricle, seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pose = np.rint(ventricle.contraction(seconds) * (_POSES - 1)).astype(int)
    noise = rng.standard_normal((1 + _SPECKLE_PATTERNS, FRAME_SIZE, FRAME_SIZE), dtype=np.float32)
    noise = gaussian_filter(noise, (0, 0.6, 1.1))
    noise /= noise.std()
    # Most of the speckle stays put and some flickers.
    speckle = np.exp(0.25 * noise[0] + 0.15 * noise[1:]) * _SECTOR * rng.uniform(0.85, 1.15)
    frames = ventricle.poses()[pose] * speckle[rng.integers(_SPECKLE_PATTERNS, size=len(pose))]
    return frames.clip(0, 255).astype(np.uint8)


def _write_avi(path: Path, frames: np.ndarray, fps: int) -> None:
    import av

    # Grey as full-range YUV 4:2:0, which spares a conversion: the picture, then half as many neutral rows.
    planes = np.pad(frames, ((0, 0), (0, FRAME_SIZE // 2), (0, 0)), constant_values=128)
    with atomic_path(path) as scratch, av.open(str(scratch.absolute()), "w") as container:
        stream = container.add_stream(
            "mjpeg", rate=fps, options={"qmin": "4", "qmax": "4", "huffman": "default"}
        )
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width = codec.height = FRAME_SIZE
        codec.pix_fmt = "yuvj420p"
        codec.thread_count = 1
        for picture in planes:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="yuvj420p")))
        container.mux(stream.encode())
