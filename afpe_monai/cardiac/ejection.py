"""The ejection fraction (EF) of a segmented heart. Trained to other labels, these read like any `Readout`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from afpe_monai.analysis.label_maps import (
    Reading,
    Readout,
    Seen,
    keep_largest_components,
    mask_of,
    measure_sizes,
)
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.cardiac.beats import (
    Beat,
    Chambers,
    area_length_volume,
    check_ventricle,
    draw_volume_curve,
    ejection_fraction,
    find_beats,
    smooth_curve,
    write_beats,
    write_contour_video,
)
from afpe_monai.data.geometry import Source, stack_order
from afpe_monai.data.readers import read_video
from afpe_monai.data.readers.pixels import stretch
from afpe_monai.tasks import Regression, Segmentation

EF = Regression(("ef",))
MOST_DOUBTFUL = 0.25  # of a video's frames, or of a beat's
LEAST_CERTAINTY = 0.73
WIDEST_SPREAD = 15  # EF points between beats


@dataclass
class StackEjection(Readout):
    """For a short-axis cine: the sizes at end-diastole, and the EF from the fullest and emptiest time.

    Args:
        ventricle: The structure whose EF it is.
    """

    ventricle: str

    def read(self, task: Segmentation, labels: np.ndarray, source: Source, seen: Seen) -> Reading:
        if len(labels) == 1 or self.ventricle not in task.outputs:
            return super().read(task, labels, source, seen)
        volumes = np.array([self.summarize(task, stack, source) for stack in labels])
        diastole, systole = int(volumes.argmax()), int(volumes.argmin())
        sizes = super().read(task, labels[diastole, None], source, seen).values
        ef = ejection_fraction(volumes[diastole], volumes[systole])
        note = f"ED is time {diastole} and ES time {systole}, counted from 0"
        return Reading(
            sizes | {"ef": ef}, f"No EF: time {systole} shows no ventricle" if math.isnan(ef) else note
        )

    def summarize(self, task: Segmentation, stack: np.ndarray, source: Source) -> float:
        if self.ventricle not in task.outputs:
            return math.nan
        return float(measure_sizes(task, stack, source)[task.outputs.index(self.ventricle)])

    def derive(self, cases: Predictions, summaries: np.ndarray) -> Mapping[str, Predictions]:
        return _by_patient(cases, summaries, "")


@dataclass
class BeatEjection(Readout):
    """For an apical video: the mean EF of its whole beats, by area and length.

    Args:
        ventricle: The cavity's name among the structures. `wall` and `atrium` show whether it is one.
        view: In an evaluation, only the pictures with this in their path give an EF.
    """

    ventricle: str
    wall: str
    atrium: str
    view: str = ""

    needs_certainty = True

    def read(self, task: Segmentation, labels: np.ndarray, source: Source, seen: Seen) -> Reading:
        if not {self.ventricle, self.wall, self.atrium} <= set(task.outputs):
            return super().read(task, labels, source, seen)
        if source.timestamps is None:
            return Reading({"ef": math.nan}, "No EF: it is one picture, and an EF takes a video")
        seconds, stack = np.array(source.timestamps), labels[0]
        volumes = np.array([self.summarize(task, stack[..., i, None], source) for i in range(len(seconds))])
        faults = self._find_faults(task, stack, seen.image)
        doubtful = np.array(faults) != ""
        beats, note = _choose_beats(seconds, volumes, faults, seen.certainty)
        ef = float(np.mean([beat.ef for beat in beats])) if beats else math.nan
        return Reading(
            {"ef": ef}, note, partial(_write_checks, source, seen, stack, volumes, doubtful, beats)
        )

    def summarize(self, task: Segmentation, stack: np.ndarray, source: Source) -> float:
        if self.ventricle not in task.outputs:
            return math.nan
        inside = mask_of(stack[..., 0], task.members[task.outputs.index(self.ventricle)])
        cavity = keep_largest_components(inside.astype(np.uint8), [1])
        return area_length_volume(cavity, source.spacing[:2])

    def derive(self, cases: Predictions, summaries: np.ndarray) -> Mapping[str, Predictions]:
        return _by_patient(cases, summaries, self.view)

    def _find_faults(self, task: Segmentation, stack: np.ndarray, image: np.ndarray) -> list[str]:
        """On the network's grid, so that a limit means the same at any resolution of the video."""
        places = [task.members[task.outputs.index(name)] for name in (self.ventricle, self.wall, self.atrium)]
        faults, previous = [], None
        for labels, frame in zip(np.moveaxis(stack, -1, 0), np.moveaxis(image, -1, 0), strict=True):
            small = np.asarray(Image.fromarray(labels).resize(frame.shape[::-1], Image.Resampling.NEAREST))
            chambers = Chambers(*(mask_of(small, place) for place in places))
            faults.append(check_ventricle(frame, chambers, chambers.cavity if previous is None else previous))
            previous = chambers.cavity
        return faults


def _choose_beats(
    seconds: np.ndarray, volumes: np.ndarray, faults: Sequence[str], certainty: float
) -> tuple[list[Beat], str]:
    """The beats that can be trusted, and what a reader must know."""
    doubtful = np.array(faults) != ""
    if doubtful.mean() > MOST_DOUBTFUL:
        [(commonest, _)] = Counter(filter(None, faults)).most_common(1)
        return (
            [],
            f"No EF: {doubtful.mean():.0%} of its frames show no plausible ventricle: {commonest}",
        )
    if certainty < LEAST_CERTAINTY:
        return (
            [],
            f"No EF: no plausible ventricle: the network is sure of only {certainty:.0%} of its outlines",
        )
    bridged = np.interp(seconds, seconds[~doubtful], volumes[~doubtful])
    found = find_beats(seconds, smooth_curve(seconds, bridged))
    beats = [beat for beat in found if _is_seen(beat, doubtful)]
    if not found:
        return [], f"No EF: its {len(seconds)} frames show no whole beat"
    if not beats:
        return [], "No EF: in each beat, the ventricle is lost at end-diastole or end-systole"
    efs = [beat.ef for beat in beats]
    if np.ptp(efs) > WIDEST_SPREAD:
        return beats, f"Its beats range from {min(efs):.0f} to {max(efs):.0f}%, so check the contours"
    return beats, ""


def _is_seen(beat: Beat, doubtful: np.ndarray) -> bool:
    """A doubtful frame at or beside an end of the beat may hide the true end."""
    ends = [doubtful[max(frame - 1, 0) : frame + 2] for frame in (beat.diastole, beat.systole)]
    return not any(map(np.any, ends)) and doubtful[slice(*sorted(beat[:2]))].mean() <= MOST_DOUBTFUL


def _write_checks(
    source: Source,
    seen: Seen,
    stack: np.ndarray,
    volumes: np.ndarray,
    doubtful: np.ndarray,
    beats: list[Beat],
    stem: Path,
) -> None:
    seconds, has_timing = np.array(source.timestamps), True
    if Path(source.path).is_file():
        video = read_video(Path(source.path))
        frames, has_timing = video.as_tensor()[0].numpy(), video.meta["has_timing"]
        stack = Source.of(video, stack_order(video), in_mm=False).stack_in(source.as_stored(stack))
    else:  # An array's contours are drawn on what the network saw.
        frames = stretch(np.moveaxis(seen.image, -1, 0)).astype(np.uint8)
    stated = seconds if has_timing else None
    write_beats(Path(f"{stem}.beats.csv"), stated, beats)
    draw_volume_curve(Path(f"{stem}.volume.png"), stated, volumes, doubtful, beats)
    write_contour_video(Path(f"{stem}.contours.mp4"), frames, np.moveaxis(stack, -1, 0), seconds)


def _by_patient(cases: Predictions, volumes: np.ndarray, view: str) -> dict[str, Predictions]:
    """The EF of each patient who has two cases. That with the greater true volume is end-diastole."""
    rows = defaultdict(list)
    for name, patient, pair in zip(cases.ids, cases.groups or (), volumes, strict=False):
        if patient and view in name and pair[1] != 0:  # It is NaN for a case that got no label map.
            rows[patient].append(pair)
    pairs = {
        patient: sorted(own, key=lambda pair: -pair[1]) for patient, own in rows.items() if len(own) == 2
    }
    efs = np.array([list(map(ejection_fraction, *own)) for own in pairs.values()]).reshape(-1, 2)
    if np.isnan(efs[:, 1]).all():
        return {}
    notes = ["No EF: no ventricle is outlined at one of the two times" * math.isnan(ef) for ef in efs[:, 0]]
    facts = {"note": notes} if any(notes) else {}
    found = Predictions(EF, list(pairs), efs[:, :1], efs[:, 1:], synthetic=cases.synthetic, facts=facts)
    return {"ejection_fraction": found}
