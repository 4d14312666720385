"""The ejection fraction (EF) of a segmented heart. Trained to other labels, these read like any `Readout`."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from nibabel.affines import voxel_sizes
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
from afpe_monai.cardiac.stacks import (
    check_beat,
    check_picture,
    check_stack,
    check_time,
    write_curves,
    write_sheet,
)
from afpe_monai.cardiac.studies import body_surface, choose_cines
from afpe_monai.data.geometry import Source, stack_order
from afpe_monai.data.readers import read_video
from afpe_monai.data.readers.guards import reading_again
from afpe_monai.data.readers.pixels import stretch
from afpe_monai.data.writing import write_dicom_as_nifti
from afpe_monai.tasks import Regression, Segmentation

EF = Regression(("ef",))
MOST_DOUBTFUL = 0.25  # of a video's frames, or of a beat's
WIDEST_SPREAD = 15  # EF points between beats
MUSCLE_DENSITY = 1.05  # g/ml
LEAST_RIGHT = 0.05  # of the left ventricle's cavity
POSSIBLE_ML = (2, 800)  # at end-diastole, from a newborn's


@dataclass
class StackEjection(Readout):
    """For a short-axis stack: the sizes at end-diastole, the mass, and from a cine each ventricle's function.

    Args:
        ventricle: The left ventricle's cavity among the structures. Its volume chooses the two times.
        wall, right: Its myocardium and the right ventricle. Either may be missing.
        widths: The least and the greatest outer diameter of a left ventricle, in mm.
    """

    ventricle: str
    wall: str = "myocardium"
    right: str = "rv"
    widths: Sequence[float] = (30, 130)

    def choose(self, scans: Sequence[Path], named: Collection[Path] = ()) -> list[Path]:
        return choose_cines(scans, named)

    def read(self, task: Segmentation, labels: np.ndarray, source: Source, seen: Seen) -> Reading:
        if self.ventricle not in task.outputs or not source.is_volume:
            return super().read(task, labels, source, seen)
        sizes = np.array([measure_sizes(task, stack, source) for stack in labels])
        curves, is_cine = dict(zip(task.outputs, sizes.T, strict=True)), len(labels) > 1
        diastole, systole = int(curves[self.ventricle].argmax()), int(curves[self.ventricle].argmin())
        ends = {"ED": diastole, "ES": systole} if is_cine else {}
        fault = self._find_fault(task, labels[diastole], source, seen, curves)
        notes = [f"ED is time {diastole} and ES time {systole}, counted from 0" * is_cine]
        if (right := curves.get(self.right)) is not None:
            is_lost = right[[diastole, systole]].min() < LEAST_RIGHT * curves[self.ventricle][systole]
            if is_lost or (is_cine and right[systole] >= right[diastole]):
                curves[self.right] = right * math.nan
                notes.append(f"The right ventricle {'is not found' if is_lost else 'does not empty'}")

        values = {
            column: curves[name][diastole] for column, name in zip(task.columns, task.outputs, strict=True)
        }
        for side, name in (("lv", self.ventricle), ("rv", self.right)):
            if is_cine and name in curves:
                values |= _function(side, curves[name][diastole], curves[name][systole])
        if self.wall in curves:
            values["lv_mass_g"] = MUSCLE_DENSITY * curves[self.wall][diastole]
        values |= {f"{name.lower()}_frame": frame for name, frame in ends.items()}
        values, unindexed = _with_indices(values, source, seen)
        write = partial(_write_stack, task, labels, source, seen, ends, None if fault else curves)
        if fault:
            return Reading(dict.fromkeys(values, math.nan), f"No volumes{' or EF' * is_cine}: {fault}", write)
        return Reading(values, ". ".join(filter(None, [*notes, unindexed])), write)

    def _find_fault(
        self,
        task: Segmentation,
        fullest: np.ndarray,
        source: Source,
        seen: Seen,
        curves: Mapping[str, np.ndarray],
    ) -> str:
        masks = {name: mask_of(fullest, own) for name, own in zip(task.outputs, task.members, strict=True)}
        cavity, wall, volumes = masks[self.ventricle], masks.get(self.wall), curves[self.ventricle]
        fault = check_time(source, seen.times) if len(volumes) > 1 else ""
        fault = fault or check_stack(cavity, wall, source.spacing, self.widths)
        if not fault and wall is not None and len(seen.times):
            fault = check_picture(seen.times[int(volumes.argmax())], wall)
        if not fault and len(volumes) > 1:
            fault = check_beat(volumes, curves.get(self.wall), source.trigger_times)
        return fault

    def tabulate(self, found: Predictions) -> list[list[str]]:
        """A line for each ventricle, and for each per m² of body surface."""
        if not any(name.startswith(("lv_mass", "lv_edv")) for name in found.task.outputs):
            return super().tabulate(found)
        rows = [["id", "ventricle", "ml", "EDV ml", "ESV ml", "SV ml", "EF %", "mass g", "note"]]
        for name, note, row in zip(found.ids, found.notes, found.predicted.tolist(), strict=True):
            values = {
                key: f"{x:.1f}" for key, x in zip(found.task.outputs, row, strict=True) if math.isfinite(x)
            }
            lines = []
            for title, side, own, ef in (
                ("left", "lv", self.ventricle, "ef"),
                ("right", "rv", self.right, "rv_ef"),
            ):
                for per, suffix in (("", ""), (", per m²", "_m2")):
                    still = f"{own}_ml" * ("ef" not in values)
                    keys = [
                        still,
                        *(f"{side}_{part}_ml" for part in ("edv", "esv", "sv")),
                        ef,
                        f"{side}_mass_g",
                    ]
                    if any(cells := [values.get(key + suffix, "") for key in keys]):
                        lines.append(["", title + per, *cells, ""])
            first, *others = lines or [[""] * len(rows[0])]
            rows += [[name, *first[1:-1], note], *others]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        return list(map(list, zip(*columns, strict=True)))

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
        least_certainty: The share of its outlines that the network must be sure of. It goes with the weights.
    """

    ventricle: str
    wall: str
    atrium: str
    view: str = ""
    least_certainty: float = 0.73

    needs_certainty = True

    def read(self, task: Segmentation, labels: np.ndarray, source: Source, seen: Seen) -> Reading:
        if not {self.ventricle, self.wall, self.atrium} <= set(task.outputs):
            return super().read(task, labels, source, seen)
        if source.timestamps is None:
            return Reading({"ef": math.nan}, "No EF: it is one picture, and an EF takes a video")
        seconds, stack = np.array(source.timestamps), labels[0]
        if source.has_spacing:  # The network was given pixels.
            source = source._replace(spacing=voxel_sizes(np.array(source.affine) @ source.to_stored).tolist())
        volumes = np.array([self.summarize(task, stack[..., i, None], source) for i in range(len(seconds))])
        faults = self._find_faults(task, stack, seen.image)
        doubtful = np.array(faults) != ""
        beats, note = _choose_beats(seconds, volumes, faults, seen.certainty, self.least_certainty)
        ef = float(np.mean([beat.ef for beat in beats])) if beats else math.nan
        write = partial(_write_checks, source, seen, stack, volumes, doubtful, beats)
        if not source.has_spacing:
            return Reading({"ef": ef}, note, write)
        full, emptied = np.mean([beat[2:] for beat in beats] or [(math.nan,) * 2], axis=0) / 1000
        if beats and not POSSIBLE_ML[0] <= full <= POSSIBLE_ML[1]:
            note = f"{note}. " * bool(note) + "No volumes: no ventricle is of this size. Check its spacing"
            full = emptied = math.nan
        values, unindexed = _with_indices(_function("lv", full, emptied) | {"ef": ef}, source, seen)
        return Reading(values, ". ".join(filter(None, [note, unindexed])), write)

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


def _function(side: str, full: float, emptied: float) -> dict[str, float]:
    return {
        "ef" if side == "lv" else f"{side}_ef": ejection_fraction(full, emptied),
        f"{side}_edv_ml": full,
        f"{side}_esv_ml": emptied,
        f"{side}_sv_ml": full - emptied,
    }


def _with_indices(values: dict[str, float], source: Source, seen: Seen) -> tuple[dict[str, float], str]:
    """With each volume of the beat, and the mass, per m² of body surface where that is known."""
    area, note = body_surface(source.body_size, seen.cells)
    sizes = [name for name in values if name.endswith(("_edv_ml", "_esv_ml", "_sv_ml", "_mass_g"))]
    indices = {"bsa_m2": area} | {f"{name}_m2": values[name] / area for name in sizes}
    return values | ({} if math.isnan(area) else indices), note


def _write_stack(
    task: Segmentation,
    labels: np.ndarray,
    source: Source,
    seen: Seen,
    ends: Mapping[str, int],
    curves: Mapping[str, np.ndarray] | None,
    stem: Path,
) -> None:
    """Without `curves`, the times are only those with the most and the least of the cavity."""
    times = seen.times if len(seen.times) else [seen.image] * len(labels)
    titled = {f"{f'{name}, ' * bool(curves)}time {time}, ": time for name, time in ends.items()} or {"": 0}
    stacks = {title: (times[time], labels[time]) for title, time in titled.items()}
    write_sheet(Path(f"{stem}.overlay.png"), stacks, source, task.channels[1:])
    if curves and ends:
        write_curves(stem, source.trigger_times, curves, ends)
    else:  # They would be those of a label map that was replaced.
        for ending in (".volumes.csv", ".volume.png"):
            Path(f"{stem}{ending}").unlink(missing_ok=True)
    write_dicom_as_nifti(source, stem)


def _choose_beats(
    seconds: np.ndarray, volumes: np.ndarray, faults: Sequence[str], certainty: float, least: float
) -> tuple[list[Beat], str]:
    """The beats that can be trusted, and what a reader must know."""
    doubtful = np.array(faults) != ""
    if doubtful.mean() > MOST_DOUBTFUL:
        [(commonest, _)] = Counter(filter(None, faults)).most_common(1)
        return (
            [],
            f"No EF: {doubtful.mean():.0%} of its frames show no plausible ventricle: {commonest}",
        )
    if certainty < least:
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
        with reading_again():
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
