"""Synthetic data sets, which let every bundle run without a download."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.sources.published import EXTENT_MM, FRAME_SIZE, LT_FILES, LT_LABELS
from afpe_monai.data.sources.splits import SHARES
from afpe_monai.errors import InputError
from afpe_monai.files import atomic_path
from afpe_monai.tables import write_table
from afpe_monai.tasks import Multiclass, Task

CHEST_SIZE, SITE_SIZE, SHAPE_SIZE = 224, 28, 48
# Finding i is look i // 7 in zone i % 7. A zone is (distance from the midline, distance below the centre) in
# half-widths, on either side. The outer ones are 45 degrees apart, so rotating by 15 does not confuse them.
ZONES = ((0.62, 0.0), (0.44, -0.44), (0.44, 0.44), (0.0, -0.62), (0.0, 0.62), (0.0, -0.2), (0.0, 0.2))
_LOOKS = ((1.0, 1.0), (0.0, 0.0), (0.0, 1.0))  # Brightness of core and rim: a disc, a hole, a ring.
_CHANCE_PER_ZONE = 0.25
_FINDINGS = len(LT_LABELS) - 1
_CHEST_Y, _CHEST_X = np.meshgrid(
    *[np.linspace(-1, 1, CHEST_SIZE, dtype=np.float32)] * 2, indexing="ij", sparse=True
)

_ECHO_COLUMNS = (
    "FileName",
    "EF",
    "ESV",
    "EDV",
    "FrameHeight",
    "FrameWidth",
    "FPS",
    "NumberOfFrames",
    "Split",
)
_CM_PER_PIXEL = 0.17
# The long axis goes with this power of the volume and each short axis with half of the rest.
_LONG_AXIS_POWER = 0.2
_POSES = 48  # Drawing these once is quicker than drawing each frame.
_SPECKLE_PATTERNS = 8
_ECHO_Y = np.arange(FRAME_SIZE, dtype=np.float32)[:, None]  # From the probe, at the middle of the top edge.
_ECHO_X = _ECHO_Y.T - FRAME_SIZE / 2
_SECTOR = (np.abs(np.arctan2(_ECHO_X, _ECHO_Y)) < math.radians(41)) & (
    np.hypot(_ECHO_X, _ECHO_Y) < FRAME_SIZE - 4
)

# Eleven sites in the axial plane, from −1 to 1: rows of four, three and four.
SITES = [(x, y) for y in (-0.6, 0.6) for x in (-0.72, -0.24, 0.24, 0.72)] + [(-0.55, 0), (0, 0), (0.55, 0)]

STRUCTURES = {1: "shell", 4: "core"}
SIDE = 96


def write_chest_phantoms(folder: Path, count: int, seed: int) -> None:
    """Write `count` PNGs and their three label tables, in NIH-CXR-LT's layout and with its names."""
    rows: dict[str, list[list[object]]] = {split: [] for split in LT_FILES}
    for index, split in enumerate(split_names(count)):
        rng = np.random.default_rng([seed, index])
        findings = _draw_findings(rng)
        patient = f"{index + 1:08d}"
        name = f"{patient}_000.png"
        with atomic_path(folder / "images" / name) as scratch:
            Image.fromarray(_render_chest(findings, rng)).save(scratch, compress_level=1)
        flags = [int(finding in findings) for finding in range(_FINDINGS)]
        rows[split].append([name, *flags, int(not findings), patient])
    for split, name in LT_FILES.items():
        write_table(folder / name, ("id", *LT_LABELS, "subj_id"), rows[split])


def _draw_findings(rng: np.random.Generator) -> list[int]:
    """At most one in each zone, so that none hides another."""
    zones = np.flatnonzero(rng.random(len(ZONES)) < _CHANCE_PER_ZONE)
    return [int(rng.choice(range(zone, _FINDINGS, len(ZONES)))) for zone in zones]


def _render_chest(findings: list[int], rng: np.random.Generator) -> np.ndarray:
    image = _thorax(rng)
    for finding in findings:
        (across, down), (core, rim) = ZONES[finding % len(ZONES)], _LOOKS[finding // len(ZONES)]
        x = _CHEST_X - across * (1 if rng.random() < 0.5 else -1) - rng.uniform(-0.02, 0.02)
        y = _CHEST_Y - down - rng.uniform(-0.02, 0.02)
        radius = rng.uniform(0.14, 0.17)
        for size, brightness in ((radius, rim), (0.6 * radius, core)):
            image += 0.9 * ellipse(x, y, size, size, edge=0.04) * (brightness - image)
    image += 0.015 * rng.standard_normal(image.shape, dtype=np.float32)
    return (255 * image.clip(0, 1)).astype(np.uint8)


def _thorax(rng: np.random.Generator) -> np.ndarray:
    """A grey chest, kept clear of black and white so that every finding stands out."""
    x = (_CHEST_X - rng.uniform(-0.03, 0.03)) / rng.uniform(0.94, 1.06)
    y = (_CHEST_Y - rng.uniform(-0.03, 0.03)) / rng.uniform(0.94, 1.06)
    body = ellipse(x, y - 0.3, 1.0, 1.45, edge=0.1)
    heart = ellipse(x - 0.12, y - 0.28, rng.uniform(0.28, 0.36), 0.3, edge=0.1)
    diaphragm = ellipse(np.abs(x) - 0.4, y - 0.95, 0.6, 0.4, edge=0.08)
    lungs = ellipse(np.abs(x) - 0.42, y - 0.05, 0.33, 0.78, edge=0.1) * (1 - heart) * (1 - diaphragm)
    ribs = np.sin(28 * (y + 0.5 * (np.abs(x) - 0.35) ** 2) + rng.uniform(0, 2 * np.pi))
    spine = ellipse(x, y, 0.07, 2.0, edge=0.05)
    return 0.15 + rng.uniform(0.37, 0.43) * body - lungs * (0.2 - 0.035 * ribs) + 0.05 * spine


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
        across = (_ECHO_X - self.x) * cos + (_ECHO_Y - self.y) * sin
        along = (_ECHO_Y - self.y) * cos - (_ECHO_X - self.x) * sin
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
        _write_avi(folder / "Videos" / f"{name}.avi", _render_echo(ventricle, seconds, rng), fps)
        edv = ventricle.end_diastolic_ml
        volumes = round(edv * (1 - ventricle.ef / 100), 4), round(edv, 4)
        rows.append((name, ventricle.ef, *volumes, FRAME_SIZE, FRAME_SIZE, fps, len(seconds), split.upper()))
    write_table(folder / "FileList.csv", _ECHO_COLUMNS, rows)


def _ease(progress: np.ndarray) -> np.ndarray:
    return (1 - np.cos(np.pi * progress.clip(0, 1))) / 2


def _render_echo(ventricle: _Ventricle, seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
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

    # Grey as full-range YUV 4:2:0, which spares a conversion: the image, then half as many neutral rows.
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
        for plane in planes:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(plane, format="yuvj420p")))
        container.mux(stream.encode())


def site_phantoms(count: int, seed: int) -> Cohort:
    """Noisy volumes with one bright rod. All rods look alike, so only its position tells the class."""
    random, grid, cases = np.random.default_rng(seed), _grid(SITE_SIZE), []
    for row in range(count):
        site = row % len(SITES)
        centre = np.array([*SITES[site], 0]) + random.uniform(-0.08, 0.08, 3)
        radii = np.array([0.2, 0.2, 0.8]) * random.uniform(0.8, 1.2, 3)
        inside = np.square((grid - centre) / radii).sum(axis=-1) < 1
        volume = random.normal(70, 15, inside.shape) + random.uniform(100, 160) * inside
        target = tuple(float(site == other) for other in range(len(SITES)))
        cases.append(_case(volume.clip(0, 255), target, row))
    return _cohort(Multiclass(tuple(f"site-{site + 1}" for site in range(len(SITES)))), cases)


def shape_phantoms(count: int, seed: int, task: Task) -> Cohort:
    """Masks of ellipsoids of random size, position and direction."""
    random, grid, cases = np.random.default_rng(seed), _grid(SHAPE_SIZE), []
    for row in range(count):
        shifted = grid - random.uniform(-0.1, 0.1, 3)
        rotated = shifted @ Rotation.from_quat(random.normal(size=4)).as_matrix()
        inside = np.square(rotated / random.uniform(0.15, 0.85, 3)).sum(axis=-1) < 1
        cases.append(_case(inside, None, row))
    return _cohort(task, cases)


def _case(volume: np.ndarray, target: tuple[float, ...] | None, row: int) -> Case:
    return Case(volume.astype(np.uint8), target, id=str(row), spacing=(EXTENT_MM / len(volume),) * 3)


def _grid(size: int) -> np.ndarray:
    return np.stack(np.meshgrid(*[np.linspace(-1, 1, size)] * 3, indexing="ij"), axis=-1)


def _cohort(task: Task, cases: Sequence[Case]) -> Cohort:
    val, test = round(0.7 * len(cases)), round(0.85 * len(cases))
    splits = {"train": list(cases[:val]), "val": list(cases[val:test]), "test": list(cases[test:])}
    return Cohort("phantoms", task, splits)


def write_structure_phantoms(folder: Path, count: int, seed: int, spatial_dims: int = 3) -> None:
    """Thick slices or 2D images with a label map: a bright ball in a darker shell, at many spacings."""
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        spacing = np.array([*[random.uniform(0.8, 1.2)] * 2, random.uniform(4, 8)])
        shape = np.array([SIDE, SIDE, random.integers(8, 13)])
        centre = shape * spacing * random.uniform(0.4, 0.6, 3)
        distance = np.linalg.norm(np.moveaxis(np.indices(shape.tolist()), 0, -1) * spacing - centre, axis=-1)
        radius = random.uniform(14, 24)
        labels = np.select([distance < 0.65 * radius, distance < radius], [4, 1]).astype(np.uint8)
        image = np.select([labels == 4, labels == 1], [900, 500], 200) + random.normal(0, 40, shape)
        suffix = ".nii.gz" if spatial_dims == 3 else ".png"
        names = [f"{kind}_{index:04d}{suffix}" for kind in ("image", "labels")]
        if spatial_dims == 3:
            for name, values in zip(names, (image.astype(np.int16), labels), strict=True):
                nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1])), folder / name)
        else:
            middle = round(centre[2] / spacing[2])
            for name, values in zip(names, (image.clip(0) / 5, labels), strict=True):
                Image.fromarray(values[..., middle].astype(np.uint8)).save(folder / name)
        rows.append((*names, index))
    write_table(folder / "segmentation.csv", ("image", "segmentation", "patient_id"), rows)


def split_names(count: int) -> list[str]:
    """The split of each of `count` independent phantoms."""
    if count < len(SHARES):
        raise InputError(f"{count} phantoms cannot fill train, val and test. Ask for {len(SHARES)} or more.")
    val, test = (max(1, round(count * SHARES[split])) for split in ("val", "test"))
    return ["train"] * (count - val - test) + ["val"] * val + ["test"] * test


def ellipse(
    x: np.ndarray, y: np.ndarray, half_width: float | np.ndarray, half_height: float | np.ndarray, edge: float
) -> np.ndarray:
    """1 inside an ellipse around x = y = 0 and 0 outside, passing 0.5 on its outline over about `edge`."""
    radius = np.sqrt((x / half_width) ** 2 + (y / half_height) ** 2)
    return np.clip((1 - radius) * (half_width / edge) + 0.5, 0, 1)
