"""Synthetic radiographs in the layout of NIH-CXR-LT. The findings borrow their names and nothing else."""

from pathlib import Path

import numpy as np
from PIL import Image

from afpe_monai.data.phantoms.planar import ellipse, split_names
from afpe_monai.data.sources.nih import LT_FILES, LT_LABELS
from afpe_monai.files import atomic_path
from afpe_monai.tables import write_table

SIZE = 224
# Finding i is look i // 7 in zone i % 7. A zone is (distance from the midline, distance below the centre) in
# half-widths, on either side. The outer ones are 45 degrees apart, so a turn of 15 does not confuse them.
ZONES = ((0.62, 0.0), (0.44, -0.44), (0.44, 0.44), (0.0, -0.62), (0.0, 0.62), (0.0, -0.2), (0.0, 0.2))
_LOOKS = ((1.0, 1.0), (0.0, 0.0), (0.0, 1.0))  # Brightness of core and rim: a disc, a hole, a ring.
_CHANCE_PER_ZONE = 0.25
_FINDINGS = len(LT_LABELS) - 1
_Y, _X = np.meshgrid(*[np.linspace(-1, 1, SIZE, dtype=np.float32)] * 2, indexing="ij", sparse=True)


def write_chest_phantoms(folder: Path, count: int, seed: int) -> None:
    """Write `count` PNGs and their three label tables, for `read_nih`."""
    rows: dict[str, list[list[object]]] = {split: [] for split in LT_FILES}
    for index, split in enumerate(split_names(count)):
        rng = np.random.default_rng([seed, index])
        findings = _draw_findings(rng)
        patient = f"{index + 1:08d}"
        name = f"{patient}_000.png"
        with atomic_path(folder / "images" / name) as scratch:
            Image.fromarray(_render(findings, rng)).save(scratch, compress_level=1)
        flags = [int(finding in findings) for finding in range(_FINDINGS)]
        rows[split].append([name, *flags, int(not findings), patient])
    for split, name in LT_FILES.items():
        write_table(folder / name, ("id", *LT_LABELS, "subj_id"), rows[split])


def _draw_findings(rng: np.random.Generator) -> list[int]:
    """At most one in each zone, so that none hides another."""
    zones = np.flatnonzero(rng.random(len(ZONES)) < _CHANCE_PER_ZONE)
    return [int(rng.choice(range(zone, _FINDINGS, len(ZONES)))) for zone in zones]


def _render(findings: list[int], rng: np.random.Generator) -> np.ndarray:
    image = _thorax(rng)
    for finding in findings:
        (across, down), (core, rim) = ZONES[finding % len(ZONES)], _LOOKS[finding // len(ZONES)]
        x = _X - across * (1 if rng.random() < 0.5 else -1) - rng.uniform(-0.02, 0.02)
        y = _Y - down - rng.uniform(-0.02, 0.02)
        radius = rng.uniform(0.14, 0.17)
        for size, brightness in ((radius, rim), (0.6 * radius, core)):
            image += 0.9 * ellipse(x, y, size, size, edge=0.04) * (brightness - image)
    image += 0.015 * rng.standard_normal(image.shape, dtype=np.float32)
    return (255 * image.clip(0, 1)).astype(np.uint8)


def _thorax(rng: np.random.Generator) -> np.ndarray:
    """A grey chest, kept clear of black and white so that every finding stands out."""
    x = (_X - rng.uniform(-0.03, 0.03)) / rng.uniform(0.94, 1.06)
    y = (_Y - rng.uniform(-0.03, 0.03)) / rng.uniform(0.94, 1.06)
    body = ellipse(x, y - 0.3, 1.0, 1.45, edge=0.1)
    heart = ellipse(x - 0.12, y - 0.28, rng.uniform(0.28, 0.36), 0.3, edge=0.1)
    diaphragm = ellipse(np.abs(x) - 0.4, y - 0.95, 0.6, 0.4, edge=0.08)
    lungs = ellipse(np.abs(x) - 0.42, y - 0.05, 0.33, 0.78, edge=0.1) * (1 - heart) * (1 - diaphragm)
    ribs = np.sin(28 * (y + 0.5 * (np.abs(x) - 0.35) ** 2) + rng.uniform(0, 2 * np.pi))
    spine = ellipse(x, y, 0.07, 2.0, edge=0.05)
    return 0.15 + rng.uniform(0.37, 0.43) * body - lungs * (0.2 - 0.035 * ribs) + 0.05 * spine
